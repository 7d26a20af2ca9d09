"""Resizing, one axis at a time, by tables of positions and weights that NumPy works out."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from tensorsched.errors import ComputeError
from tensorsched.frontends.onnx.operators.registry import operator
from tensorsched.frontends.onnx.values import (
    Data,
    Known,
    along,
    cast,
    dtype_of,
    is_float,
    known,
    replaced,
    tensor,
    widened,
)
from tensorsched.language import Value, compute, reduce_axis, reductions
from tensorsched.ops import checks


class _Axis(NamedTuple):
    """`start` and `end` are the region of interest, as parts of the whole."""

    old: int
    new: int
    scale: float
    start: float
    end: float


def _cropped(i: Known, a: _Axis) -> Known:
    part = i / (a.new - 1) if a.new > 1 else i + 0.5
    return (a.start + part * (a.end - a.start)) * (a.old - 1)


# From the indices of a result to positions in the input.
_COORDINATES: dict[str, Callable[[Known, _Axis], Known]] = {
    "half_pixel": lambda i, a: (i + 0.5) / a.scale - 0.5,
    "half_pixel_symmetric": lambda i, a: (i + 0.5) / a.scale - 0.5 + (a.old - a.new / a.scale) / 2,
    "pytorch_half_pixel": lambda i, a: (i + 0.5) / a.scale - 0.5 if a.new > 1 else i,
    "align_corners": lambda i, a: i * (a.old - 1) / max(a.new - 1, 1),
    "asymmetric": lambda i, a: i / a.scale,
    "tf_half_pixel_for_nn": lambda i, a: (i + 0.5) / a.scale,
    "tf_crop_and_resize": _cropped,
}
_ROUNDINGS: dict[str, Callable[[Known], Known]] = {
    "round_prefer_floor": lambda x: np.ceil(x - 0.5),
    "round_prefer_ceil": lambda x: np.floor(x + 0.5),
    **{"floor": np.floor, "ceil": np.ceil},
}


def tap_weights(distance: Data, is_cubic: bool, a: float = -0.75) -> Data:
    """How much an element counts at this distance from a position."""
    d = abs(distance)
    if not is_cubic:
        return np.maximum(1 - d, 0)
    near, far = ((a + 2) * d - (a + 3)) * d * d + 1, a * (((d - 5) * d + 8) * d - 4)
    return np.where(d <= 1, near, np.where(d < 2, far, 0))


def _picked(x: Data, axis: int, positions: Known) -> Data:
    indices = np.clip(positions, 0, x.shape[axis] - 1).astype(np.int32)
    times = len(indices) // x.shape[axis]
    if np.array_equal(indices, np.arange(x.shape[axis]).repeat(times)):
        return x if times == 1 else np.repeat(x, times, axis)
    return np.take(x, indices, axis)


def _blended(x: Data, axis: int, taps: Known, weights: Known) -> Data:
    indices = tensor(np.clip(taps, 0, x.shape[axis] - 1).astype(np.int32))
    factors = tensor((weights / weights.sum(1, keepdims=True)).astype(dtype_of(x)))
    k = reduce_axis(taps.shape[1])

    def element(*i: Value) -> Value:
        return reductions.sum(x[replaced(i, axis, indices[i[axis], k])] * factors[i[axis], k], k)

    return compute(replaced(x.shape, axis, len(taps)), element, name="resize")


def _planned(old: Sequence[int], roi: Data, scales: Data, sizes: Data, policy: str) -> list[_Axis]:
    checks.choice(policy, ("stretch", "not_larger", "not_smaller"), "keep_aspect_ratio_policy")
    if sizes is not None and sizes.size:
        new = known(sizes, "the sizes")
        factors = new / old
        if policy != "stretch":
            factors[:] = factors.min() if policy == "not_larger" else factors.max()
            new = factors * old + 0.5
    else:
        factors = known(() if scales is None else scales, "the scales").astype(np.float32)
        new = factors * np.array(old, np.float32) if factors.size else factors
    if factors.shape != (len(old),) or not (new >= 0).all():
        raise ComputeError(f"it needs a positive scale or a size for each of {len(old)} axes")
    starts, ends = [0] * len(old), [1] * len(old)
    if roi is not None and roi.size:
        starts, ends = known(roi, "the region").reshape(2, len(old)).tolist()
    return list(map(_Axis, old, map(int, new), factors.tolist(), starts, ends))


@operator("Resize", since=11)
def resize(
    x: Data,
    roi: Data = None,
    scales: Data = None,
    sizes: Data = None,
    *,
    mode: str = "nearest",
    axes: Sequence[int] = (),
    antialias: int = 0,
    coordinate_transformation_mode: str = "half_pixel",
    cubic_coeff_a: float = -0.75,
    exclude_outside: int = 0,
    extrapolation_value: float = 0.0,
    keep_aspect_ratio_policy: str = "stretch",
    nearest_mode: str = "round_prefer_floor",
) -> Data:
    checks.choice(mode, ("nearest", "linear", "cubic"), "the mode")
    checks.choice(coordinate_transformation_mode, list(_COORDINATES), "the transformation")
    checks.choice(nearest_mode, list(_ROUNDINGS), "nearest_mode")
    crops, is_cubic = coordinate_transformation_mode == "tf_crop_and_resize", mode == "cubic"
    chosen = normalize_axis_tuple(axes or range(x.ndim), x.ndim)
    old = [x.shape[axis] for axis in chosen]
    plan = _planned(old, roi if crops else None, scales, sizes, keep_aspect_ratio_policy)
    y = tensor(x if mode == "nearest" else widened(x) if is_float(x) else cast(x, np.float64))
    outside = []
    for axis, a in zip(chosen, plan, strict=True):
        if a == (a.old, a.old, 1, 0, 1) or a.old == a.new == 0:
            continue
        coordinates = _COORDINATES[coordinate_transformation_mode]
        # Ties and edges are decided in float32, the scales' type, as ONNX Runtime decides them.
        rough = coordinates(np.arange(a.new, dtype=np.float32), a)
        outside += [along((rough < 0) | (rough > a.old - 1), axis, x.ndim)] * crops
        if mode == "nearest":
            y = _picked(y, axis, _ROUNDINGS[nearest_mode](rough))
            continue
        positions = coordinates(np.arange(a.new), a)
        shrink = min(a.scale, 1) if antialias else 1
        reach = math.ceil((1 + is_cubic) / shrink)
        taps = np.floor(positions)[:, None] + np.arange(1 - reach, reach + 1)
        weights = tap_weights((taps - positions[:, None]) * shrink, is_cubic, cubic_coeff_a)
        if exclude_outside:
            weights *= (taps >= 0) & (taps < a.old)
        y = _blended(y, axis, taps, weights)
    for mask in outside:
        y = np.where(mask, dtype_of(y).type(extrapolation_value), y)
    return cast(y if is_float(x) or mode == "nearest" else np.rint(y), dtype_of(x))


@operator("Resize")
@operator("Upsample")
def upsample(x: Data, scales: Data, *, mode: str = "nearest") -> Data:
    """The nearest element is the one before when enlarging, and the one after when shrinking."""
    factors = known(scales, "the scales")
    step: Callable[..., Any] = functools.partial(
        resize, mode=mode, coordinate_transformation_mode="asymmetric"
    )
    smaller = step(x, None, np.minimum(factors, 1), nearest_mode="ceil")
    return step(smaller, None, np.maximum(factors, 1), nearest_mode="floor")
