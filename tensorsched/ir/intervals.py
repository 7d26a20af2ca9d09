"""Interval analysis of elements: the range that a value stays in, whatever memory holds.

A `uint8` that is cast to `int32` and tripled lies between 0 and 765. So it needs no check to index
a table of 1,024, and 16 bits can hold it. A constant tensor counts as unknown, because code is
shared between constants. The interval of a float says nothing about whether it is NaN.
"""

import math
import operator
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

from tensorsched.ir.expr import Const, Expr, Op, is_op
from tensorsched.ir.types import INDEX, DType
from tensorsched.ir.walk import postorder

# A float operation may round by this share of its result. It covers bfloat16, the coarsest type.
_ROUNDING = {16: 2.0**-6, 32: 2.0**-21, 64: 2.0**-50}
# Past this magnitude a float may have overflowed, and below its inverse it may have underflowed.
_LARGEST_FLOAT = {16: 2.0**14, 32: 2.0**100, 64: 2.0**100}


class Interval(NamedTuple):
    lo: float
    hi: float

    def fits(self, dtype: DType) -> bool:
        return dtype.lowest <= self.lo and self.hi <= dtype.highest


def intervals_of(roots: Iterable[Expr]) -> dict[Expr, Interval]:
    """The interval of each root, and of each node below it."""
    found: dict[Expr, Interval] = {}
    for node in postorder(roots):
        found[node] = interval_from(node, [found[arg] for arg in node.args])
    return found


def interval_of(expr: Expr) -> Interval:
    return intervals_of([expr])[expr]


def interval_from(node: Expr, args: Sequence[Interval]) -> Interval:
    """The interval of a node, given those of its operands."""
    dtype = node.dtype
    if dtype is INDEX:
        return Interval(node.lo, node.hi)
    anything = Interval(dtype.lowest, dtype.highest)
    if isinstance(node, Const):
        return Interval(node.value, node.value) if node.value == node.value else anything
    if not isinstance(node, Op) or dtype.kind == "bool":
        return anything
    if node.name == "cast" and node.args[0].dtype.is_float and dtype.is_integer:
        ends = 0, *(dtype.convert(float(end)) for end in args[0])  # NaN gives 0.
        return Interval(min(ends), max(ends))
    if (found := _exact(node, args)) is None:
        return anything
    if not dtype.is_float or node.name in ("min", "max", "select", "checked", "abs", "neg"):
        return found if found.fits(dtype) else anything
    largest, magnitude = _LARGEST_FLOAT[dtype.bits], max(-found.lo, found.hi)
    error = magnitude * _ROUNDING[dtype.bits] + 1 / largest
    return Interval(found.lo - error, found.hi + error) if magnitude < largest else anything


def unwidened(expr: Expr) -> Expr:
    """The integer that `expr` is a wider copy of, or else `expr`."""
    while is_op(expr, "cast") and (source := expr.args[0].dtype).is_integer:
        if not Interval(source.lowest, source.highest).fits(expr.dtype) or source is INDEX:
            break
        expr = expr.args[0]
    return expr


_MONOTONE: dict[str, Callable[[float, float], float]] = {
    **{"add": operator.add, "sub": operator.sub, "mul": operator.mul, "min": min, "max": max},
    **{"shl": operator.lshift, "shr": operator.rshift, "floordiv": operator.floordiv},
}


def _exact(node: Op, args: Sequence[Interval]) -> Interval | None:
    """As if nothing were rounded and nothing wrapped around."""
    name, a, b, is_integer = node.name, args[0], args[-1], node.dtype.is_integer
    if name in ("cast", "checked"):
        return a
    if name == "select":
        return Interval(min(args[1].lo, b.lo), max(args[1].hi, b.hi))
    if name in ("neg", "abs"):
        return Interval(-a.hi, -a.lo) if name == "neg" else Interval(0, max(-a.lo, a.hi))
    if name in ("floor", "ceil", "trunc", "rint"):
        return Interval(a.lo - 1, a.hi + 1)
    if name == "and" and max(a.lo, b.lo) >= 0:
        return Interval(0, min(each.hi for each in args if each.lo >= 0))
    if name in ("or", "xor") and min(a.lo, b.lo) >= 0:
        return Interval(0, (1 << int(max(a.hi, b.hi)).bit_length()) - 1)
    if name in ("floordiv", "mod") and not (is_integer and b.lo > 0):
        return None
    if name in ("shl", "shr") and not 0 <= b.lo <= b.hi < node.dtype.bits:
        return None
    if name == "mod":
        return Interval(0, b.hi - 1)
    if name not in _MONOTONE:
        return None
    corners = [_MONOTONE[name](x, y) for x in a for y in b]
    return None if any(map(math.isnan, corners)) else Interval(min(corners), max(corners))
