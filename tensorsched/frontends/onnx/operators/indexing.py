"""Operators that read or write at indices that come from data."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from tensorsched.errors import ComputeError
from tensorsched.frontends.numpy.indexing import take
from tensorsched.frontends.onnx.operators.registry import operator, refuse_too_many_pairs
from tensorsched.frontends.onnx.operators.shapes import broadcast, reshaped
from tensorsched.frontends.onnx.values import (
    Data,
    cast,
    dtype_of,
    inputs_behind,
    integers,
    is_float,
    known,
    number,
    replaced,
    tensor,
    widened,
)
from tensorsched.language import Value, compute, reduce_axis, reductions
from tensorsched.language import functions as f
from tensorsched.ops import checks
from tensorsched.ops.elements import broadcast_read

_SLOW = "at indices from data, each element is compared with each index along the axis"
_CONSTANT = "only where constants and shapes decide the result's shape"
# For each reduction: of the updates, of that with the old element, and the value that is no update.
_REDUCTIONS: dict[str, tuple[Callable[..., Value], np.ufunc, Callable[[Any], Any]]] = {
    "add": (reductions.sum, np.add, lambda dtype: 0),
    "mean": (reductions.sum, np.add, lambda dtype: 0),
    "mul": (reductions.prod, np.multiply, lambda dtype: 1),
    "max": (reductions.max, np.maximum, lambda dtype: dtype.lowest),
    "min": (reductions.min, np.minimum, lambda dtype: dtype.highest),
}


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


def _scattered(x: Data, targets: Data, updates: Data, axis: int, reduction: str) -> Data:
    """`updates` go to `targets` along one axis, or for -1 nowhere. `targets` broadcasts."""
    checks.choice(reduction, ("none", *_REDUCTIONS), "the reduction")
    x, targets, updates = tensor(x), tensor(targets), tensor(updates)
    size, count = x.shape[axis], updates.shape[axis]
    if not updates.size:
        return x
    k, marks = reduce_axis(count), replaced(targets.shape, axis, size)

    def is_hit(i: Sequence[Value]) -> Value:
        return broadcast_read(targets, replaced(i, axis, k)) == i[axis]

    if reduction == "none":
        last: Data
        if inputs_behind(targets):
            refuse_too_many_pairs(math.prod(marks) * count)
            last = compute(
                marks, lambda *i: reductions.max(f.where(is_hit(i), k, -1), k), name="writer"
            )
        else:
            table = np.full(replaced(marks, axis, size + 1), -1)
            order = np.arange(count).reshape(replaced([1] * x.ndim, axis, count))
            np.put_along_axis(table, known(targets, "the indices"), order, axis)
            last = tensor(np.delete(table, size, axis))
        return np.where(last < 0, x, np.take_along_axis(updates, last, axis))
    refuse_too_many_pairs(x.size * count)
    reduce, combine, neutral = _REDUCTIONS[reduction]
    updates = (
        cast(updates, np.int64) if reduction == "mean" and not is_float(x) else widened(updates)
    )
    idle = dtype_of(updates).type(neutral(updates._array.dtype))

    def element(*i: Value) -> Value:
        return reduce(f.where(is_hit(i), updates[replaced(i, axis, k)], idle), k)

    y = combine(cast(x, dtype_of(updates)), compute(x.shape, element, name="scatter"))
    if reduction == "mean":
        terms = compute(
            marks, lambda *i: reductions.sum(is_hit(i), k, dtype=y.dtype) + 1, name="terms"
        )
        y = y / terms if is_float(x) else y // terms
    return cast(y, dtype_of(x))


@operator("Scatter", note=_SLOW)
@operator("ScatterElements", note=_SLOW)
def scatter_elements(
    x: Data, indices: Data, updates: Data, *, axis: int = 0, reduction: str = "none"
) -> Data:
    axis = normalize_axis_index(axis, x.ndim)
    if indices.shape != updates.shape:
        raise ComputeError(f"the indices {indices.shape} and the updates {updates.shape} differ")
    short = [(0, size - used) for size, used in zip(x.shape, indices.shape, strict=True)]
    short[axis] = 0, 0
    targets = np.pad(_positions(indices, x.shape[axis]), short, constant_values=-1)
    return _scattered(x, targets, np.pad(tensor(updates), short), axis, reduction)


@operator("ScatterND", note=_SLOW)
def scatter_nd(x: Data, indices: Data, updates: Data, *, reduction: str = "none") -> Data:
    *picks, depth = indices.shape
    count, rest = math.prod(picks), x.shape[depth:]
    if updates.shape != (*picks, *rest):
        raise ComputeError(f"the updates must have shape {(*picks, *rest)}, got {updates.shape}")
    flat = broadcast(np.zeros((), np.int64), picks)
    for n in range(depth):
        flat = flat * x.shape[n] + _positions(indices[..., n], x.shape[n])
    rows = reshaped(x, (math.prod(x.shape[:depth]), *rest))
    targets = reshaped(flat, (count, *[1] * len(rest)))
    return reshaped(
        _scattered(rows, targets, reshaped(updates, (count, *rest)), 0, reduction), x.shape
    )


@operator("MaxUnpool", note="each element is compared with each index")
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
    cache: Data, update: Data, starts: Data = None, *, axis: int = -2, mode: str = "linear"
) -> Data:
    checks.choice(mode, ("linear", "circular"), "the mode")
    cache, update, starts = tensor(cache), tensor(update), tensor(starts)
    axis = normalize_axis_index(axis, cache.ndim)
    size, count = cache.shape[axis], update.shape[axis]
    if not count:
        return cache
    if starts is not None and mode == "linear":
        starts = _positions(starts, size - count + 1)

    def element(*i: Value) -> Value:
        step = i[axis] - (0 if starts is None else starts[i[0]])
        step = step % size if mode == "circular" else step
        new = update[replaced(i, axis, f.minimum(f.maximum(step, 0), count - 1))]
        return f.where((step >= 0) & (step < count), new, cache[i])

    return compute(cache.shape, element, name="tensor_scatter")


@operator("OneHot")
def one_hot(indices: Data, depth: Data, values: Data, *, axis: int = -1) -> Data:
    size, axis = int(number(depth, "the depth")), normalize_axis_index(axis, indices.ndim + 1)
    indices, values = tensor(cast(indices, np.int64)), tensor(values)

    def element(*i: Value) -> Value:
        index = indices[replaced(i, axis)]
        return f.where((index == i[axis]) | (index + size == i[axis]), values[1], values[0])

    shape = *indices.shape[:axis], size, *indices.shape[axis:]
    return compute(shape, element, name="one_hot")


@operator("NonZero", note=_CONSTANT)
def non_zero(x: Data) -> Data:
    return np.argwhere(known(x, "the operand")).T


@operator("Compress", note=_CONSTANT)
def compress(x: Data, condition: Data, *, axis: int | None = None) -> Data:
    return take(x, np.flatnonzero(known(condition, "the condition")), axis)
