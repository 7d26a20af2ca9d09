"""Simplifies arithmetic where that changes no result, even for NaN, infinity or a signed zero.

So `x * 1` and `-(-x)` become `x`, and `x / 4` becomes `x * 0.25`, but `x + 0.0` and `x * 0.0` stay.
"""

import math
from collections.abc import Sequence

from tensorsched.graph.ir import Graph
from tensorsched.graph.structure import as_defined, can_fault, changed
from tensorsched.ir import make
from tensorsched.ir.expr import Const, Expr, Op, is_op
from tensorsched.ir.operators import COMPARISONS
from tensorsched.ir.types import INDEX
from tensorsched.language.definition import Array, Definition
from tensorsched.language.overlaps import reshaped_from


def simplify(graph: Graph) -> Graph:
    return graph.rewritten(_simplified)


def _simplified(stage: Definition) -> Sequence[Array] | None:
    simpler = stage if can_fault(stage) else changed(stage, _simpler)
    source = reshaped_from(simpler)
    if source is not None and source.shape == stage.shape:
        return [source]
    return None if simpler is stage else simpler.outputs


def _simpler(node: Expr) -> Expr:
    if not isinstance(node, Op) or node.dtype is INDEX:
        return node
    if node.name in ("neg", "not") and is_op(inner := as_defined(node.args[0]), node.name):
        return inner.args[0]
    if len(node.args) != 2 or node.name in COMPARISONS:
        return node
    left, right = node.args
    if node.name in ("min", "max") and left is right:
        return left
    if node.name in ("add", "mul") and isinstance(left, Const):
        left, right = right, left
    return (_with_literal(node.name, left, right) if isinstance(right, Const) else None) or node


def _with_literal(name: str, x: Expr, literal: Const) -> Expr | None:
    value, dtype = literal.value, literal.dtype
    if value == 1 and name in ("mul", "div", "pow"):
        return x
    # Adding 0.0 would turn -0.0 into 0.0, so only `x + -0.0` and `x - 0.0` are identities.
    if name in ("add", "sub") and literal is Const(-0.0 if name == "add" else 0.0, dtype):
        return x
    if name == "mul" and value == 0 and dtype.is_integer:
        return literal
    if name == "div" and abs(math.frexp(value)[0]) == 0.5:
        inverse = Const(1 / value, dtype)
        return make.op("mul", x, inverse) if inverse.value * value == 1 else None
    return None
