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
from tensorsched.frontends.onnx.values import (
    SMALL,
    Data,
    Known,
    dtype_of,
    integers,
    is_float,
    number,
    numpy_type,
    replaced,
    scalar,
    tensor,
)
from tensorsched.language import Tensor, Value, compute
from tensorsched.language import functions as f
from tensorsched.ops import checks


def reshaped(x: Data, shape: Sequence[int]) -> Data:
    if tuple(shape) == x.shape:
        return x
    return ops.reshape(x, shape) if isinstance(x, Tensor) else x.reshape(shape)


def broadcast(x: Data, shape: Sequence[int]) -> Data:
    """A large result is an expression, not an array."""
    if tuple(shape) == x.shape:
        return x
    is_small = not isinstance(x, Tensor) and math.prod(shape) <= SMALL
    return np.broadcast_to(x, shape) if is_small else full(shape, x, dtype_of(x))


@operator("Shape")
def shape_of(x: Data, *, start: int = 0, end: int | None = None) -> Data:
    return np.array(x.shape[start:end], np.int64)


@operator("Size")
def size_of(x: Data) -> Data:
    return np.array(x.size, np.int64)


@operator("Reshape")
def reshape(x: Data, shape: Data, *, allowzero: int = 0) -> Data:
    sizes = integers(shape, "the shape")
    return reshaped(x, [size if size or allowzero else x.shape[n] for n, size in enumerate(sizes)])


@operator("Flatten")
def flatten(x: Data, *, axis: int = 1) -> Data:
    if not -x.ndim <= axis <= x.ndim:
        raise ComputeError(f"the shape {x.shape} has no axis {axis}")
    return reshaped(x, [math.prod(x.shape[:axis]), math.prod(x.shape[axis:])])


@operator("Squeeze")
def squeeze(x: Data, axes: Data = None) -> Data:
    chosen = None if axes is None else tuple(integers(axes, "the axes"))
    return reshaped(x, np.empty(x.shape, []).squeeze(chosen).shape)


@operator("Unsqueeze")
def unsqueeze(x: Data, axes: Data) -> Data:
    return reshaped(x, np.expand_dims(np.empty(x.shape, []), integers(axes, "the axes")).shape)


@operator("Transpose")
def transpose(x: Data, *, perm: Sequence[int] | None = None) -> Data:
    return ops.transpose(x, perm) if isinstance(x, Tensor) else x.transpose(perm)


@operator("Expand")
def expand(x: Data, shape: Data) -> Data:
    return broadcast(x, np.broadcast_shapes(x.shape, integers(shape, "the shape")))


@operator("ConstantOfShape")
def constant_of_shape(shape: Data, *, value: Known | None = None) -> Data:
    fill = np.zeros((), np.float32) if value is None else scalar(value)
    return broadcast(fill, integers(shape, "the shape"))


@operator("Range")
def arange(start: Data, limit: Data, delta: Data, *, stash_type: int = 1) -> Data:
    first, last, step = (number(each, "the range") for each in (start, limit, delta))
    span, dtype = last - first, dtype_of(start)
    count = math.ceil(span / step) if is_float(start) else -(-span // step)
    return compute(max(count, 0), lambda i: (i * step + first).astype(dtype), name="range")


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
    return np.tile(tensor(x), integers(repeats, "the repeats"))


@operator("Slice")
def sliced(x: Data, starts: Data, ends: Data, axes: Data = None, steps: Data = None) -> Data:
    firsts, lasts = integers(starts, "the starts"), integers(ends, "the ends")
    chosen = range(len(firsts)) if axes is None else integers(axes, "the axes")
    strides = [1] * len(firsts) if steps is None else integers(steps, "the steps")
    key = [slice(None)] * x.ndim
    for axis, first, last, step in zip(chosen, firsts, lasts, strides, strict=True):
        # Going backwards from before the start, Python gives nothing and ONNX the first element.
        key[axis] = slice(max(first, -x.shape[axis]), last, step)
    return x[tuple(key)]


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
        return tuple(parts_of(x, integers(split, "the split"), axis))
    size, count = x.shape[axis], num_outputs or len(outputs)
    if count != len(outputs):
        raise ComputeError(f"num_outputs is {count}, and it has {len(outputs)} outputs")
    each = -(-size // count)
    return tuple(parts_of(x, [min(each, max(size - n * each, 0)) for n in range(count)], axis))


@operator("Pad")
def pad(
    x: Data, pads: Data, value: Data = None, axes: Data = None, *, mode: str = "constant"
) -> Data:
    amounts = integers(pads, "the pads")
    chosen = normalize_axis_tuple(range(x.ndim) if axes is None else integers(axes, "axes"), x.ndim)
    widths = [(0, 0)] * x.ndim
    for axis, *pair in zip(chosen, amounts[: len(chosen)], amounts[len(chosen) :], strict=True):
        widths[axis] = pair[0], pair[1]
    added = [(max(before, 0), max(after, 0)) for before, after in widths]

    def cropped(y: Data) -> Data:
        ends = [
            max(size + min(after, 0), 0) for size, (_, after) in zip(y.shape, widths, strict=True)
        ]
        return y if added == widths else sliced(y, [max(-each, 0) for each, _ in widths], ends)

    if mode != "constant":
        return ops.pad(tensor(cropped(x)), added, mode=mode)
    value = 0 if value is None or not np.size(value) else value
    if not isinstance(value, Tensor):
        return cropped(
            ops.pad(tensor(x), added, constant_values=np.asarray(value, dtype_of(x)).item())
        )
    is_inside, padded = (tensor(ops.pad(y, added)) for y in (full(x.shape, True), tensor(x)))
    return cropped(np.where(is_inside, padded, scalar(value)))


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
