"""Halves a convolution's multiplications, by Winograd's F(4, 3) along each row.

Four results of a three-tap filter take twelve products. Here the filter and six pixels are each
transformed into six values, which stand for the points 0, 1, -1, 2, -2 and infinity. The six
products of those values are summed over the channels, and then transformed into the four results.

The rounding error then follows the largest of six neighbouring pixels, and an infinity or a NaN
spoils all four results, so the pass runs only on request. It needs constant weights, three taps at
stride 1, the channels last, and floats of at least 32 bits.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial, reduce

import numpy as np

from tensorsched.graph.ir import Editor, Graph
from tensorsched.graph.structure import array_of, can_fault, declared, factors_of
from tensorsched.ir import index, make
from tensorsched.ir.expr import TRUE, Const, Expr, Read, Var
from tensorsched.ir.extents import ceil_div, smaller, typical
from tensorsched.ir.walk import substitute
from tensorsched.language.definition import Array, Definition
from tensorsched.language.elementwise import Values

_RESULTS, _TAPS = 4, 3
_POINTS = _RESULTS + _TAPS - 1
# Hand-set limits. With fewer channels, the transforms cost more than they save. With fewer pixels,
# the same is true of reading the transformed weights, which are twice as large.
_LEAST_CHANNELS, _LEAST_PIXELS = 32, 100


def _values_at_points(terms: int) -> Values:
    """The matrix that evaluates a polynomial at the points, given its coefficients.

    The value at infinity is the highest coefficient.
    """
    return np.vstack([np.vander([0, 1, -1, 2, -2], terms, increasing=True), np.eye(terms)[-1]])


_PIXEL_TRANSFORM = np.linalg.inv(_values_at_points(_POINTS)).T.round(15)
_FILTER_TRANSFORM, _RESULT_TRANSFORM = _values_at_points(_TAPS), _values_at_points(_RESULTS).T


def _row_times(matrix: Values, row: Expr, values: Sequence[Expr]) -> Expr:
    """The dot product of one row of a constant matrix with `values`."""
    dtype = values[0].dtype
    table = Array("winograd", matrix.shape, dtype, data=np.ascontiguousarray(matrix, dtype.numpy))
    factors = [Read(table, (row, index.as_index(n))) for n in range(len(values))]
    return reduce(partial(make.op, "add"), map(partial(make.op, "mul"), factors, values))


def use_winograd(graph: Graph) -> Graph:
    editor = Editor(graph)
    for old in graph.definitions:
        stage, factors = editor.current(old), factors_of(old) or ()
        known = [n for n, read in enumerate(factors) if read.buffer in graph.known]
        if len(known) == 1 and (now := factors_of(stage)) and not can_fault(stage):
            image, weights = now[1 - known[0]], now[known[0]]
            if found := _row_and_tap(stage, image, weights):
                editor.replace(old, _transformed(stage, image, weights, *found))
    return editor.finish()


def _row_and_tap(stage: Definition, image: Read, weights: Read) -> tuple[Var, Var] | None:
    """If the pass applies, the spatial axis that the filter slides along, and its tap axis."""
    if len(stage.axes) < 2 or len(image.indices) < 2 or image.dtype.bytes < 4:
        return None
    *_, column, channel = stage.axes
    tap = index.sub(image.indices[-2], column)
    if not isinstance(tap, Var) or tap not in stage.reduce_axes or tap.extent != _TAPS:
        return None
    others = *image.indices[:-2], image.indices[-1]
    is_plain = (
        image.dtype.is_float
        and all(x.vars.isdisjoint({column, channel, tap}) for x in others)
        and [x for x in weights.indices if tap in x.vars] == [tap]
        and len(stage.reduce_axes) > 1
        and index.at_most(column.extent + _TAPS - 1, image.buffer.shape[-2]) is TRUE
        and weights.buffer.shape[weights.indices.index(tap)] == _TAPS
        and channel in weights.vars
        and weights.vars <= {channel, *stage.reduce_axes}
    )
    is_worth_it = (
        typical(smaller(channel.extent, image.buffer.shape[-1])) >= _LEAST_CHANNELS
        and typical(column.extent) >= 2 * _RESULTS
        and typical(stage.outputs[0].size - _LEAST_PIXELS * channel.extent) >= 0
    )
    return (column, tap) if is_plain and is_worth_it else None


def _transformed(
    stage: Definition, image: Read, weights: Read, column: Var, tap: Var
) -> Sequence[Array]:
    assert stage.reduction is not None
    dtype, source, filters = image.dtype, array_of(image), array_of(weights)
    tile, point = Var("tile", ceil_div(column.extent, _RESULTS)), Var("point", _POINTS)

    def pixels(i: Sequence[Var]) -> Expr:
        places = [index.add(index.mul(i[-3], _RESULTS), n) for n in range(_POINTS)]
        reads = [Read(source, (*i[:-3], x, i[-1])) for x in places]
        inside = [index.less(x, column.extent + _TAPS - 1) for x in places]
        return _row_times(
            _PIXEL_TRANSFORM, i[-2], [*map(make.select, inside, reads, [Const(0, dtype)] * _POINTS)]
        )

    at = weights.indices.index(tap)

    def taps(i: Sequence[Var]) -> Expr:
        reads = [Read(filters, (*i[:at], index.as_index(n), *i[at + 1 :])) for n in range(_TAPS)]
        return _row_times(_FILTER_TRANSFORM, i[at], reads)

    shape = (*source.shape[:-2], tile.extent, _POINTS, source.shape[-1])
    left = declared(f"{stage.name}.tiles", shape, pixels)
    shape = (*filters.shape[:at], _POINTS, *filters.shape[at + 1 :])
    right = declared(f"{filters.name}.points", shape, taps)
    term = make.op(
        "mul",
        Read(left, (*image.indices[:-2], tile, point, image.indices[-1])),
        Read(right, substitute(weights.indices, {tap: point})),
    )
    over = tuple(axis for axis in stage.reduce_axes if axis is not tap)
    reduction = replace(stage.reduction, axes=over, terms=(term,))
    axes = (*stage.axes[:-2], tile, point, stage.axes[-1])
    products = Definition(f"{stage.name}.points", axes, reduction.state, kind=reduction)
    (sums,) = products.with_new_outputs().outputs
    *before, _, channel = stage.axes
    position = (*before, index.floordiv(column, _RESULTS))
    values = [Read(sums, (*position, index.as_index(n), channel)) for n in range(_POINTS)]
    total = _row_times(_RESULT_TRANSFORM, index.mod(column, _RESULTS), values)
    results = substitute(stage.results, {reduction.state[0]: total})
    return Definition(stage.name, stage.axes, results).with_new_outputs().outputs
