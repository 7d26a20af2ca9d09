"""Which arrays each array is made from, as differentiation sees it, and walks along those edges."""

from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

from tensorsched.ir.expr import is_op
from tensorsched.ir.walk import postorder
from tensorsched.language.definition import Array, Definition
from tensorsched.language.derivatives import Derivative, stated

_Node = TypeVar("_Node", bound=Hashable)


@dataclass(frozen=True)
class Stated:
    """An array whose operator has stated its derivative. It hides the array's definition."""

    result: Array
    derivative: Derivative

    @property
    def outputs(self) -> tuple[Array]:
        return (self.result,)


def in_order(roots: Iterable[_Node], before: Callable[[_Node], Iterable[_Node]]) -> list[_Node]:
    """All that can be reached from the roots, each after those that come `before` it."""
    order, seen = list[_Node](), set[_Node]()
    stack: list[tuple[Any, Iterable[_Node]]] = [(None, iter(roots))]
    while stack:
        for node in stack[-1][1]:
            if node not in seen:
                seen.add(node)
                stack.append((node, iter(before(node))))
                break
        else:
            order.append(stack.pop()[0])
    return order[:-1]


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
