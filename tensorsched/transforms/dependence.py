"""Which arrays each array is made from, as differentiation sees it."""

from collections.abc import Sequence
from dataclasses import dataclass

from tensorsched.ir.expr import is_op
from tensorsched.ir.walk import postorder
from tensorsched.language.definition import Array, Definition
from tensorsched.language.derivatives import Derivative, stated


@dataclass(frozen=True)
class Stated:
    """An array whose operator has stated its derivative. It hides the array's definition."""

    result: Array
    derivative: Derivative

    @property
    def outputs(self) -> tuple[Array]:
        return (self.result,)


def maker_of(array: Array) -> Definition | Stated | None:
    return Stated(array, stated[array]) if array in stated else array.producer


def differentiable_operands(maker: Definition | Stated) -> Sequence[Array]:
    """Integers have no gradient. They are followed only from a bitcast, which is then refused."""
    if isinstance(maker, Stated):
        return maker.derivative.operands
    floats = [each for each in maker.inputs if each.dtype.is_float]
    if len(floats) == len(maker.inputs) or not any(x.dtype.is_float for x in maker.results):
        return maker.inputs
    nodes = postorder(maker.expressions, lambda node: node.dtype.is_float)
    return maker.inputs if any(is_op(node, "bitcast") for node in nodes) else floats
