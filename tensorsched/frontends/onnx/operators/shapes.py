"""Operators that tell, make or change shapes, and that move elements by fixed rules."""

import itertools
import math
from collections.abc import Sequence

import numpy as np
from numpy.lib.array_utils import normalize_axis_index, normalize_axis_tuple

from tensorsched import ops
from tensorsched.errors import ComputeError
from tensorsched.frontends.numpy.ufuncs import full
from tensorsched.frontends.onnx.operators.registry import operator
from tensorsched.frontends.onnx.shape_arithmetic import table_of
from tensorsched.frontends.onnx.values import (
    Data,
    Known,
    cast,
    dtype_of,
    extents,
    integers,
    is_float,
    is_measured,
    is_small,
    number,
    numpy_type,
    replaced,
    scalar,
    tensor,
)
from tensorsched.ir.extents import ceil_div
from tensorsched.language import Tensor, Value, compute
from tensorsched.language import functions as f
from tensorsched.language.sizes import at_least, extent_of, in_order, is_local, is_number
from tensorsched.language.value import as_value
from tensorsched.ops import checks
from tensorsched.ops.movement import inside


def reshaped(x: Data, shape: Sequence[int]) -> Data:
    if _is_shape_of(x, shape):
        return x
    is_known = not isinstance(x, Tensor) and is_number(*shape)
    return x.reshape(shape) if is_known else ops.reshape(tensor(x), shape)


def _is_shape_of(x: Data, shape: Sequence[int]) -> bool:
    """At every size. Unlike `==`, this makes no guard."""
    return [*map(extent_of, shape)] == [*map(extent_of, x.shape)]


def broadcast(x: Data, shape: Sequence[int]) -> Data:
    """A large result is an expression, not an array."""
    if _is_shape_of(x, shape):
        return x
    is_known = not isinstance(x, Tensor) and is_small(shape)
    return np.broadcast_to(x, shape) if is_known else full(shape, x, dtype_of(x))


@operator("Shape")
def shape_of(x: Data, *, start: int = 0, end: int | None = None) -> Data:
    return _of_extents(x.shape[start:end], [len(x.shape[start:end])])


@operator("Size")
def size_of(x: Data) -> Data:
    return _of_extents([x.size], [])


def _of_extents(given: Sequence[int], shape: Sequence[int]) -> Data:
    if is_number(*given):
        return np.array(given, np.int64).reshape(shape)
    return table_of([as_value(each).astype("int64")._expr for each in given], shape)


@operator("Reshape")
def reshape(x: Data, shape: Data, *, allowzero: int = 0) -> Data:
    sizes = extents(shape, "the shape")
    for n, size in enumerate([] if allowzero else sizes):
        # A 0 copies the input's extent. A size that is that extent needs no guard.
        is_copy = n < x.ndim and extent_of(size) is extent_of(x.shape[n])
        sizes[n] = x.shape[n] if is_copy or (not is_local(size) and not size) else size
    return reshaped(x, sizes)


@operator("Flatten")
def flatten(x: Data, *, axis: int = 1) -> Data:
    if not -x.ndim <= axis <= x.ndim:
        raise ComputeError(f"the shape {x.shape} has no axis {axis}")
    return reshaped(x, [math.prod(x.shape[:axis]), math.prod(x.shape[axis:])])


@operator("Squeeze")
def squeeze(x: Data, axes: Data = None) -> Data:
    chosen = None if axes is None else tuple(integers(axes, "the axes"))
    found = [n for n, size in enumerate(x.shape) if size == 1] if chosen is None else chosen
    gone = normalize_axis_tuple(found, x.ndim)
    if any(x.shape[n] != 1 for n in gone):
        raise ComputeError(f"the axes {chosen} of the shape {x.shape} do not all have the size 1")
    return reshaped(x, [size for n, size in enumerate(x.shape) if n not in gone])


@operator("Unsqueeze")
def unsqueeze(x: Data, axes: Data) -> Data:
    chosen, shape = integers(axes, "the axes"), list(x.shape)
    for axis in sorted(normalize_axis_tuple(chosen, x.ndim + len(chosen))):
        shape.insert(axis, 1)
    return reshaped(x, shape)


@operator("Transpose")
def transpose(x: Data, *, perm: Sequence[int] | None = None) -> Data:
    return ops.transpose(x, perm) if isinstance(x, Tensor) else x.transpose(perm)


@operator("Expand")
def expand(x: Data, shape: Data) -> Data:
    return broadcast(
        x, checks.broadcast([x.shape, tuple(extents(shape, "the shape"))], "the shapes")
    )


@operator("ConstantOfShape")
def constant_of_shape(shape: Data, *, value: Known | None = None) -> Data:
    fill = np.zeros((), np.float32) if value is None else scalar(value)
    return broadcast(fill, extents(shape, "the shape"))


@operator("Range")
def arange(start: Data, limit: Data, delta: Data, *, stash_type: int = 1) -> Data:
    if any(map(is_measured, (start, limit, delta))) and (is_float(start) or is_measured(delta)):
        given = (tensor(scalar(each)) for each in (start, limit, delta))
        return np.arange(*given, dtype=dtype_of(start), like=tensor(start))
    first, last, step = (number(each, "the range") for each in (start, limit, delta))
    span, dtype = last - first, dtype_of(start)
    count = (
        math.ceil(span / step)
        if is_float(start)
        else ceil_div(span if step > 0 else -span, abs(step))
    )
    return compute(at_least(count, 0), lambda i: (i * step + first).astype(dtype), name="range")


@operator("EyeLike")
def eye_like(x: Data, *, dtype: int = 0, k: int = 0) -> Data:
    kind = numpy_type(dtype) if dtype else dtype_of(x)
    return compute(x.shape, lambda i, j: (j - i == k).astype(kind), name="eye")


@operator("Trilu")
def triangle(x: Data, k: Data = None, *, upper: int = 1) -> Data:
    x, offset = tensor(x), 0 if k is None else scalar(k)

    def element(*i: Value) -> Value:
        edge = offset[()] if isinstance(offset, Tensor) else int(offset)
        return f.where(i[-1] - i[-2] >= edge if upper else i[-1] - i[-2] <= edge, x[i], False)

    return compute(x.shape, element, name="triangle")


@operator("Concat")
def concat(*parts: Data, axis: int) -> Data:
    return parts[0] if len(parts) == 1 else np.concatenate(parts, axis)


@operator("Tile")
def tile(x: Data, repeats: Data) -> Data:
    return np.tile(tensor(x), extents(repeats, "the repeats"))


@operator("Slice")
def sliced(x: Data, starts: Data, ends: Data, axes: Data = None, steps: Data = None) -> Data:
    firsts, lasts = extents(starts, "the starts"), extents(ends, "the ends")
    chosen = range(len(firsts)) if axes is None else integers(axes, "the axes")
    strides = [1] * len(firsts) if steps is None else integers(steps, "the steps")
    key = [slice(None)] * x.ndim
    for axis, first, last, step in zip(chosen, firsts, lasts, strides, strict=True):
        # Going backwards from before the start, Python gives nothing and ONNX the first element.
        key[axis] = slice(first if step > 0 else in_order(first, -x.shape[axis])[1], last, step)
    return (x if is_number(*firsts, *lasts) else tensor(x))[tuple(key)]


def parts_of(x: Data, sizes: Sequence[int], axis: int) -> list[Data]:
    if sum(sizes) != x.shape[axis] or min(sizes, default=0) < 0:
        raise ComputeError(f"the sizes {sizes} do not split axis {axis} of the shape {x.shape}")
    edges = itertools.pairwise(itertools.accumulate(sizes, initial=0))
    return [sliced(x, [start], [end], [axis]) for start, end in edges]


@operator("Split")
def split(
    x: Data, split: Data = None, *, axis: int = 0, num_outputs: int = 0, outputs: Sequence[str]
) -> Data:
    if split is not None and np.size(split):
        return tuple(parts_of(x, extents(split, "the split"), axis))
    size, count = x.shape[axis], num_outputs or len(outputs)
    if count != len(outputs):
        raise ComputeError(f"num_outputs is {count}, and it has {len(outputs)} outputs")
    each = ceil_div(size, count)
    return tuple(parts_of(x, [min(each, max(size - n * each, 0)) for n in range(count)], axis))


@operator("Pad")
def pad(
    x: Data, pads: Data, value: Data = None, axes: Data = None, *, mode: str = "constant"
) -> Data:
    amounts = extents(pads, "the pads")
    chosen = normalize_axis_tuple(range(x.ndim) if axes is None else integers(axes, "axes"), x.ndim)
    widths = [(0, 0)] * x.ndim
    for axis, *pair in zip(chosen, amounts[: len(chosen)], amounts[len(chosen) :], strict=True):
        widths[axis] = pair[0], pair[1]
    value = 0 if value is None or not np.size(value) else value
    if mode == "constant" and not is_number(*amounts):
        return _shifted(tensor(x), widths, tensor(cast(tensor(value), dtype_of(x))))
    added = [(max(before, 0), max(after, 0)) for before, after in widths]

    def cropped(y: Data) -> Data:
        if all(width >= 0 for pair in widths for width in pair):
            return y
        ends = [
            max(size + min(after, 0), 0) for size, (_, after) in zip(y.shape, widths, strict=True)
        ]
        return sliced(y, [max(-each, 0) for each, _ in widths], ends)

    if mode != "constant":
        return ops.pad(tensor(cropped(x)), added, mode=mode)
    if not isinstance(value, Tensor):
        return cropped(
            ops.pad(tensor(x), added, constant_values=np.asarray(value, dtype_of(x)).item())
        )
    is_inside, padded = (tensor(ops.pad(y, added)) for y in (full(x.shape, True), tensor(x)))
    return cropped(np.where(is_inside, padded, scalar(value)))


def _shifted(x: Tensor, widths: Sequence[tuple[int, int]], fill: Tensor) -> Tensor:
    """Pads and cuts in one, so that no width is asked for its sign."""
    shape = [at_least(size + sum(pair), 0) for size, pair in zip(x.shape, widths, strict=True)]

    def element(*i: Value) -> Value:
        moved = [index - before for index, (before, _) in zip(i, widths, strict=True)]
        return f.where(inside(moved, x.shape), x[moved], fill[[0] * fill.ndim])

    return compute(shape, element, name="pad")


@operator("DepthToSpace")
def depth_to_space(x: Data, *, blocksize: int, mode: str = "DCR") -> Data:
    checks.choice(mode, ("DCR", "CRD"), "the mode")
    (batch, channels, height, width), b = x.shape, blocksize
    depth = channels // b**2
    blocks = x.reshape(batch, *((b, b, depth) if mode == "DCR" else (depth, b, b)), height, width)
    order = (0, 3, 4, 1, 5, 2) if mode == "DCR" else (0, 1, 4, 2, 5, 3)
    return blocks.transpose(order).reshape(batch, depth, height * b, width * b)


@operator("SpaceToDepth")
def space_to_depth(x: Data, *, blocksize: int, mode: str = "DCR") -> Data:
    checks.choice(mode, ("DCR", "CRD"), "the mode")
    (batch, channels, height, width), b = x.shape, blocksize
    blocks = x.reshape(batch, channels, height // b, b, width // b, b)
    order = (0, 3, 5, 1, 2, 4) if mode == "DCR" else (0, 1, 3, 5, 2, 4)
    return blocks.transpose(order).reshape(batch, channels * b * b, height // b, width // b)


@operator("ReverseSequence")
def reverse_sequence(x: Data, lengths: Data, *, batch_axis: int = 1, time_axis: int = 0) -> Data:
    x, lengths, time_axis = tensor(x), tensor(lengths), normalize_axis_index(time_axis, x.ndim)

    def element(*i: Value) -> Value:
        step, length = i[time_axis], lengths[i[batch_axis]]
        found: Value = x[replaced(i, time_axis, f.where(step < length, length - 1 - step, step))]
        return found

    return compute(x.shape, element, name="reverse_sequence")
