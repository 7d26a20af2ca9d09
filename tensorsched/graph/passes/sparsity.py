"""Skips the zero weights of a pruned matmul, by keeping only the others, each with its row.

Vectors then run along the activation's rows, so that one weight serves a whole panel of them:

    y[i, j] = sum(x[i, k] * w[k, j])

    panels[b, k, r] = x[b * 32 + r, k]
    sums[b, j, r] = sum(values[p] * panels[b, rows[p], r]), for p from starts[j] to starts[j + 1]
    y[i, j] = sums[i // 32, j, i % 32]

With fewer rows than a panel holds, the lanes that are left take several weights at a time. Each
column is filled up with zeros for that. An infinity or a NaN that meets only zero weights no longer
spoils a result.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from tensorsched.graph.ir import Graph
from tensorsched.graph.passes.layers import Layer, with_layers_changed
from tensorsched.graph.structure import array_of, stored, values_of
from tensorsched.ir.expr import Read
from tensorsched.ir.extents import ceil_div, most
from tensorsched.language import Tensor, Value, compute, reduce_axis, where
from tensorsched.language.definition import Array
from tensorsched.language.elementwise import Values
from tensorsched.language.tensor import borrowed_constant
from tensorsched.ops import reshape
from tensorsched.ops.elements import running_over, total, within

# A kept weight costs about three times a dense one, since each multiplication needs its own load.
_MOST_DENSITY = 0.25
# The totals of one column. They fill enough vectors to hide the latency of an addition.
_TOTALS = 32
# Each column has a multiple of this many weights, so that all panels share one form of them.
_MOST_AT_A_TIME = 8


class _Compressed(NamedTuple):
    """The weights by columns. `starts` counts groups of `_MOST_AT_A_TIME`."""

    starts: Tensor
    rows: Tensor
    values: Tensor


def skip_zero_weights(graph: Graph) -> Graph:
    return with_layers_changed(graph, _sparse)


def _sparse(layer: Layer) -> Sequence[Array] | None:
    if (column := layer.column) is None:
        return None
    (term,), name = layer.stage.reduce_axes, layer.stage.name
    matrix = values_of(layer.weights, [column, term], array_of(layer.weights).size)
    if matrix is None or not 0 < np.count_nonzero(matrix) <= _MOST_DENSITY * matrix.size:
        return None
    x = Tensor(array_of(stored(f"{name}.rows", [*layer.rows, term], layer.activation)))
    flat = reshape(x, (math.prod(x.shape[:-1]), x.shape[-1]), name=f"{name}.rows")
    y = _product(flat, _compressed(matrix, name), layer.dtype.name, name)
    y = reshape(y, (*x.shape[:-1], column.extent), name=name)
    return layer.with_total(Read(y._array, (*layer.rows, column)))


def _compressed(matrix: Values, name: str) -> _Compressed:
    columns, rows = np.nonzero(matrix)
    counts = np.bincount(columns, minlength=len(matrix))
    starts = np.concatenate([[0], np.cumsum(-(-counts // _MOST_AT_A_TIME))])
    first = starts[:-1] * _MOST_AT_A_TIME - (np.cumsum(counts) - counts)
    places, size = first[columns] + np.arange(len(rows)), starts[-1] * _MOST_AT_A_TIME
    kept_rows = np.zeros(size, np.min_scalar_type(matrix.shape[1] - 1))
    values = np.zeros(size, matrix.dtype)
    kept_rows[places], values[places] = rows, matrix[columns, rows]
    arrays = {"starts": starts.astype(np.int32), "rows": kept_rows, "values": values}
    return _Compressed(*(borrowed_constant(x, name=f"{name}.{k}") for k, x in arrays.items()))


def _product(x: Tensor, weights: _Compressed, dtype: str, name: str) -> Tensor:
    (count, depth), columns = x.shape, weights.starts.shape[0] - 1
    height = min(_TOTALS, 1 << (max(most(x._array.shape[0]), 1) - 1).bit_length())
    at_a_time = min(_TOTALS // height, _MOST_AT_A_TIME)
    steps = _MOST_AT_A_TIME // at_a_time

    def packed(b: Value, k: Value, r: Value) -> Value:
        return where(b * height + r < count, x[b * height + r, k].astype(dtype), 0)

    panels = compute((ceil_div(count, height), depth, height), packed, name=f"{name}.panels")

    def partial_sum(b: Value, j: Value, u: Value, r: Value) -> Value:
        first, stop = (weights.starts[n] * steps for n in (j, j + 1))
        p = reduce_axis(stop - first, start=first, name="p")
        place = within(p, weights.rows.shape[0] // at_a_time) * at_a_time + u
        row = within(weights.rows[place], depth)
        return total(weights.values[place].astype(dtype) * panels[b, row, r], [p])

    sums = compute((panels.shape[0], columns, at_a_time, height), partial_sum, name=f"{name}.sums")
    (u,) = running_over({"u": at_a_time}).values()
    return compute(
        (count, columns), lambda i, j: total(sums[i // height, j, u, i % height], [u]), name=name
    )
