"""Operators that read or write at indices that come from data."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from tensorsched.errors import ComputeError
from tensorsched.frontends.numpy.indexing import take
from tensorsched.frontends.onnx.operators.registry import operator
from tensorsched.frontends.onnx.operators.shapes import broadcast, reshaped
from tensorsched.frontends.onnx.values import (
    Data,
    cast,
    dtype_of,
    integers,
    is_float,
    number,
    replaced,
    tensor,
    widened,
)
from tensorsched.language import Value, compute, update
from tensorsched.language import functions as f
from tensorsched.ops import checks


@operator("Gather")
def gather(x: Data, indices: Data, *, axis: int = 0) -> Data:
    if isinstance(indices, np.ndarray) and isinstance(x, np.ndarray):
        return np.take(x, indices, axis)
    if isinstance(indices, np.ndarray) and not indices.ndim:
        return x[(*[slice(None)] * normalize_axis_index(axis, x.ndim), int(indices), ...)]
    return take(x, indices, axis)


@operator("GatherElements")
def gather_elements(x: Data, indices: Data, *, axis: int = 0) -> Data:
    x, indices, axis = tensor(x), tensor(indices), normalize_axis_index(axis, x.ndim)
    return compute(indices.shape, lambda *i: x[replaced(i, axis, indices[i])], name="gather")


@operator("GatherND")
def gather_nd(x: Data, indices: Data, *, batch_dims: int = 0) -> Data:
    x, indices = tensor(x), tensor(indices)
    *picks, depth = indices.shape

    def element(*i: Value) -> Any:
        picked = [indices[(*i[: len(picks)], n)] for n in range(depth)]
        return x[(*i[:batch_dims], *picked, *i[len(picks) :])]

    return compute([*picks, *x.shape[batch_dims + depth :]], element, name="gather")


def _positions(indices: Data, size: int) -> Data:
    """Counted from the start. One that is out of range raises an IndexError, as in a gather."""
    return take(compute(size, lambda i: i, name="positions"), indices, 0)


def _scattered(
    x: Data, updates: Data, place: Callable[[Sequence[Value]], Sequence[Any]], reduction: str
) -> Data:
    """`place` gives the indices that each of the `updates` goes to."""
    checks.choice(reduction, ("none", "add", "mean", "mul", "max", "min"), "the reduction")
    x, updates = tensor(x), tensor(updates)

    def scatter(base: Data, values: Data, combine: str | None) -> Data:
        def point(*i: Value) -> Any:
            return place(i), 1 if values is None else values[i]

        return update(base, updates.shape, point, combine=combine, name="scatter")

    if reduction == "none":
        return scatter(x, updates, None)
    wide = cast(updates, np.int64) if reduction == "mean" and not is_float(x) else widened(updates)
    y = scatter(cast(x, dtype_of(wide)), wide, "add" if reduction == "mean" else reduction)
    if reduction == "mean":
        terms = scatter(np.ones_like(y), None, "add")
        y = y / terms if is_float(x) else y // terms
    return cast(y, dtype_of(x))


@operator("Scatter")
@operator("ScatterElements")
def scatter_elements(
    x: Data, indices: Data, updates: Data, *, axis: int = 0, reduction: str = "none"
) -> Data:
    indices, axis = tensor(indices), normalize_axis_index(axis, x.ndim)
    if indices.shape != updates.shape:
        raise ComputeError(f"the indices {indices.shape} and the updates {updates.shape} differ")
    return _scattered(x, updates, lambda i: replaced(i, axis, indices[i]), reduction)


@operator("ScatterND")
def scatter_nd(x: Data, indices: Data, updates: Data, *, reduction: str = "none") -> Data:
    indices = tensor(indices)
    *picks, depth = indices.shape
    if updates.shape != (expected := (*picks, *x.shape[depth:])):
        raise ComputeError(f"the updates must have shape {expected}, got {updates.shape}")

    def place(i: Sequence[Value]) -> Sequence[Any]:
        return *(indices[(*i[: len(picks)], n)] for n in range(depth)), *i[len(picks) :]

    return _scattered(x, updates, place, reduction)


@operator("MaxUnpool")
def max_unpool(
    x: Data,
    indices: Data,
    output_shape: Data = None,
    *,
    kernel_shape: Sequence[int],
    strides: Sequence[int] = (),
    pads: Sequence[int] = (),
) -> Data:
    rank = len(kernel_shape)
    padding = np.reshape(pads or [0] * 2 * rank, (2, rank)).sum(0)
    sizes = (np.array(x.shape[2:]) - 1) * (strides or 1) + kernel_shape - padding
    shape = [*x.shape[:2], *sizes] if output_shape is None else integers(output_shape, "the shape")
    zeros = broadcast(np.zeros((), dtype_of(x)), [math.prod(shape)])
    return reshaped(scatter_elements(zeros, indices.reshape(-1), x.reshape(-1)), shape)


@operator("TensorScatter")
def tensor_scatter(
    cache: Data, values: Data, starts: Data = None, *, axis: int = -2, mode: str = "linear"
) -> Data:
    checks.choice(mode, ("linear", "circular"), "the mode")
    cache, starts = tensor(cache), tensor(starts)
    axis = normalize_axis_index(axis, cache.ndim)
    size, count = cache.shape[axis], values.shape[axis]
    if not count:
        return cache
    if starts is not None and mode == "linear":
        starts = _positions(starts, size - count + 1)

    def place(i: Sequence[Value]) -> Sequence[Any]:
        position = i[axis] + (0 if starts is None else starts[i[0]])
        return replaced(i, axis, position % size if mode == "circular" else position)

    return _scattered(cache, values, place, "none")


@operator("OneHot")
def one_hot(indices: Data, depth: Data, values: Data, *, axis: int = -1) -> Data:
    size, axis = int(number(depth, "the depth")), normalize_axis_index(axis, indices.ndim + 1)
    indices, values = tensor(cast(indices, np.int64)), tensor(values)

    def element(*i: Value) -> Value:
        index = indices[replaced(i, axis)]
        return f.where((index == i[axis]) | (index + size == i[axis]), values[1], values[0])

    shape = *indices.shape[:axis], size, *indices.shape[axis:]
    return compute(shape, element, name="one_hot")
