"""Bounds the rows that a resampling reads, where a constant table or float arithmetic gives them.

Bounds inference knows no constant's values, since code is shared between constants. But all values
of such an index are known when it is declared. If they stay near a line, the index is written as
that line plus a small remainder, and so a few rows of the result need only a few of the producer:

    P[rows[y], x]            P[y * 3 // 2 - 1 + clamp(rows[y] - (y * 3 // 2 - 1), 4), x]

The clamp changes no value. It keeps the remainder's range in the computation, and so in its key.
"""

from fractions import Fraction

import numpy as np

from tensorsched.ir import index, make
from tensorsched.ir.expr import Expr, Read, is_op
from tensorsched.ir.extents import is_fixed
from tensorsched.ir.types import INDEX, INT64
from tensorsched.ir.walk import postorder
from tensorsched.language.definition import Array
from tensorsched.language.elementwise import Values
from tensorsched.language.interpret import Memory, interpret

# These are hand-set limits. The first bounds the time that a declaration takes.
_MOST_POINTS = 1 << 17
# A shorter axis is not worth computing in parts. Nor is one of which a row needs this share.
_LEAST_EXTENT, _WIDEST_SHARE = 64, 1 / 8
# A window slides only by whole rows, so the slope's denominator is the least of these that fits.
_DENOMINATORS = 1, 2, 4, 8, 16, 64, 1024


def near_a_line(position: Expr, extent: int) -> Expr | None:
    """An index with the same values as the int64 `position`, if they are known and near a line."""
    nodes, variables = postorder([position]), sorted(position.vars, key=lambda var: -var.hi)
    tables = {node.buffer for node in nodes if isinstance(node, Read)}
    memory: Memory = {x: x.data for x in tables if isinstance(x, Array) and x.data is not None}
    if len(memory) < len(tables) or position.sizes or any(is_op(x, "checked") for x in nodes):
        return None
    if not variables or any(x.dtype is not INDEX or not is_fixed(x.extent) for x in variables):
        return None
    shape = [var.extent for var in variables]
    if not is_fixed(extent) or extent < _LEAST_EXTENT or shape[0] < 2:
        return None
    if not 0 < np.prod(shape, dtype=float) <= _MOST_POINTS:
        return None
    points = dict(zip(variables, np.indices(shape, sparse=True), strict=True))
    values = np.broadcast_to(interpret([position], points, memory)[0], shape).reshape(shape[0], -1)
    if values.min() < 0 or values.max() >= extent:
        return None
    slope, low, high = _line_through(values.min(axis=1), values.max(axis=1))
    if any(node.dtype.is_float for node in nodes):  # A fused multiply-add may round the other way.
        low, high = low - 1, high + 1
    if slope <= 0 or high - low > _WIDEST_SHARE * extent:
        return None
    line = index.floordiv(index.mul(variables[0], slope.numerator), slope.denominator)
    start = index.add(line, low)
    rest = make.op("sub", position, make.cast(start, INT64))
    found = index.add(start, make.op("clamp", rest, index.as_index(high - low + 1)))
    return index.minimum(index.maximum(found, 0), extent - 1)


def _line_through(least: Values, most: Values) -> tuple[Fraction, int, int]:
    """A simple slope, and how far below and above its line the values lie."""
    steps, lines = np.arange(len(least)), []
    middle = steps - steps.mean()
    exact = Fraction(float((middle * (least + most)).sum() / (2 * middle * middle).sum()))
    for slope in map(exact.limit_denominator, _DENOMINATORS):
        line = steps * slope.numerator // slope.denominator
        lines.append((slope, int((least - line).min()), int((most - line).max())))
    return min(lines, key=lambda each: each[2] - each[1])
