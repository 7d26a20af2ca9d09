"""Operators that interpolate an image at positions that come from data."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tensorsched.frontends.onnx.operators.registry import operator
from tensorsched.frontends.onnx.operators.resize import tap_weights
from tensorsched.frontends.onnx.operators.windows import slides
from tensorsched.frontends.onnx.values import (
    Data,
    Unsupported,
    along,
    cast,
    dtype_of,
    is_float,
    tensor,
    widened,
)
from tensorsched.language import Value, compute, reduce_axis, reductions
from tensorsched.language import functions as f
from tensorsched.ops import checks

_TAPS = {"nearest": 1, "linear": 2, "cubic": 4}


def _sampled(
    x: Data,
    positions: Sequence[Data],
    mode: str = "linear",
    folded: Callable[[Data, int], Data] = lambda taps, size: taps,
    reduce: Callable[..., Value] = reductions.sum,
) -> Data:
    """(N, C, ...) from an image (N, C, sizes) and for each axis positions of the shape (N, ...).

    An element that `folded` leaves outside the image is zero.
    """
    count, x, axes = _TAPS[mode], tensor(x), []
    for position, size in zip(map(tensor, positions), x.shape[2:], strict=True):
        position = position[..., None]
        offsets = (np.arange(count) - (count - 1) // 2).astype(dtype_of(position))
        taps = (np.rint(position) if count == 1 else np.floor(position)) + offsets
        weights = np.ones_like(taps) if count == 1 else tap_weights(taps - position, count == 4)
        taps = folded(taps, size)
        indices = np.clip(taps, 0, size - 1).astype(np.int32)
        axes.append((indices, weights, taps == indices.astype(taps.dtype), reduce_axis(count)))

    def element(n: Value, c: Value, *i: Value) -> Value:
        term = x[(n, c, *(indices[(n, *i, k)] for indices, _, _, k in axes))]
        for _, weights, is_inside, k in axes:
            term = f.where(is_inside[(n, *i, k)], term, False)
            term = term if count == 1 else term * weights[(n, *i, k)]
        return reduce(term, [k for *_, k in axes])

    return compute([*x.shape[:2], *positions[0].shape[1:]], element, name="sample")


@operator("GridSample")
def grid_sample(
    x: Data,
    grid: Data,
    *,
    mode: str = "linear",
    padding_mode: str = "zeros",
    align_corners: int = 0,
) -> Data:
    checks.choice(mode := mode.removeprefix("bi"), list(_TAPS), "the mode")
    checks.choice(padding_mode, ("zeros", "border", "reflection"), "padding_mode")
    margin = 0 if align_corners else 0.5

    def folded(position: Data, size: int) -> Data:
        if padding_mode == "reflection" and (span := size - 1 + 2 * margin):
            position = span - abs((position + margin) % (2 * span) - span) - margin
        return position if padding_mode == "zeros" else np.clip(position, 0, size - 1)

    positions = []
    for n, size in enumerate(x.shape[2:]):
        part = widened(grid)[..., -1 - n] + 1
        position = part / 2 * (size - 1) if align_corners else (part * size - 1) / 2
        positions.append(position if mode == "cubic" else folded(position, size))
    source = x if is_float(x) or mode == "nearest" else cast(x, np.float64)
    return cast(_sampled(widened(source), positions, mode, folded), dtype_of(x))


@operator("RoiAlign", since=16, note="sampling_ratio must be given")
def roi_align(
    x: Data,
    rois: Data,
    batch_indices: Data,
    *,
    mode: str = "avg",
    output_height: int = 1,
    output_width: int = 1,
    sampling_ratio: int = 0,
    spatial_scale: float = 1.0,
    coordinate_transformation_mode: str = "half_pixel",
) -> Data:
    checks.choice(mode, ("avg", "max"), "the mode")
    if sampling_ratio < 1:
        raise Unsupported("with no sampling_ratio, the number of samples depends on data")
    is_centred = coordinate_transformation_mode == "half_pixel"
    corners = tensor(widened(rois)) * spatial_scale - 0.5 * is_centred
    shape = len(rois), output_height * sampling_ratio, output_width * sampling_ratio
    positions = []
    for axis, size in zip((1, 2), x.shape[2:], strict=True):
        start, end = corners[:, 2 - axis, None, None], corners[:, 4 - axis, None, None]
        span = end - start if is_centred else np.maximum(end - start, 1)
        parts = ((np.arange(shape[axis]) + 0.5) / shape[axis]).astype(dtype_of(corners))
        position = start + along(parts, axis, 3) * span
        is_near = (position >= -1) & (position <= size)
        positions.append(
            np.broadcast_to(np.where(is_near, np.clip(position, 0, size - 1), -2), shape)
        )
    images = np.take(tensor(widened(x)), batch_indices, 0)
    samples = _sampled(
        images, positions, reduce=reductions.sum if mode == "avg" else reductions.max
    )
    bins = samples.reshape(*images.shape[:2], output_height, sampling_ratio, -1, sampling_ratio)
    return cast(bins.mean((3, 5)) if mode == "avg" else bins.max((3, 5)), dtype_of(x))


@operator("RoiAlign", note="sampling_ratio must be given")
def roi_align_from_corners(x: Data, rois: Data, batch_indices: Data, **options: Any) -> Data:
    return roi_align(x, rois, batch_indices, coordinate_transformation_mode="", **options)


@operator("DeformConv")
def deform_conv(
    x: Data,
    w: Data,
    offset: Data,
    b: Data = None,
    mask: Data = None,
    *,
    group: int = 1,
    offset_group: int = 1,
    kernel_shape: Sequence[int] = (),
    **window: Any,
) -> Data:
    found, (batch, channels), places = (
        slides(x, w.shape[2:], **window),
        x.shape[:2],
        offset.shape[2:],
    )
    rank, taps, images = len(found), math.prod(w.shape[2:]), batch * offset_group
    shifts = tensor(widened(offset)).reshape(images, taps, rank, *places)
    positions = []
    for n, (s, tap) in enumerate(zip(found, np.indices(w.shape[2:]), strict=True)):
        starts = along(np.arange(s.places) * s.stride - s.before, n + 1, rank + 1)
        usual = starts + along(tap.reshape(-1) * s.dilation, 0, rank + 1)
        positions.append(shifts[:, :, n] + usual.astype(dtype_of(shifts)))
    samples = _sampled(widened(x).reshape(images, -1, *x.shape[2:]), positions)
    if mask is not None:
        samples = samples * mask.reshape(images, 1, taps, *places)
    columns = samples.reshape(batch, group, channels // group * taps, -1)
    y = (tensor(w).reshape(group, w.shape[0] // group, -1) @ columns).reshape(batch, -1, *places)
    return cast(y if b is None else y + along(b, 1, y.ndim), dtype_of(x))
