"""Resizing, one axis at a time, by tables of positions and weights.

NumPy works out the tables of a fixed axis. Along one with sizes, the same formulas are traced.
"""

import functools
import math
from collections.abc import Callable, Sequence
from fractions import Fraction
from typing import Any, NamedTuple

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from tensorsched.errors import ComputeError
from tensorsched.frontends.numpy.measuring import WIDEST, measured
from tensorsched.frontends.onnx.operators.registry import operator
from tensorsched.frontends.onnx.values import (
    Data,
    Known,
    along,
    cast,
    dtype_of,
    extents,
    is_float,
    known,
    replaced,
    tensor,
    widened,
)
from tensorsched.language import Value, compute, reduce_axis, reductions
from tensorsched.language import functions as f
from tensorsched.language.sizes import at_least, at_most, extent_of, is_local, is_number, typical_of
from tensorsched.language.value import as_value
from tensorsched.ops import checks

# A scale that is a multiple of one over this multiplies an extent of any usual length exactly.
_EXACT_DENOMINATOR = 16
# An axis of this length has elements that are away from both of its ends.
_PROBED_LENGTH = 4


class _Axis(NamedTuple):
    """`start` and `end` are the region of interest, as parts of the whole."""

    old: int
    new: int
    scale: float
    start: float
    end: float

    def indices(self, dtype: str) -> Data:
        """Those of the result."""
        if is_number(self.old, self.new):
            return np.arange(self.new, dtype=dtype)
        return compute(self.new, lambda i: i.astype(dtype), name="resize.index")

    def is_unchanged(self) -> bool:
        if not is_number(self.old, self.new, self.scale):
            return is_number(self.scale) and self[2:] == (1, 0, 1)
        return self == (self.old, self.old, 1, 0, 1) or self.old == self.new == 0


def _cropped(i: Known, a: _Axis) -> Known:
    part = i / (a.new - 1) if a.new > 1 else i + 0.5
    return (a.start + part * (a.end - a.start)) * (a.old - 1)


# From the indices of a result to positions in the input.
_COORDINATES: dict[str, Callable[[Known, _Axis], Known]] = {
    "half_pixel": lambda i, a: (i + 0.5) / a.scale - 0.5,
    "half_pixel_symmetric": lambda i, a: (i + 0.5) / a.scale - 0.5 + (a.old - a.new / a.scale) / 2,
    "pytorch_half_pixel": lambda i, a: ((i + 0.5) / a.scale - 0.5) * at_most(a.new - 1, 1),
    "align_corners": lambda i, a: i * (a.old - 1) / at_least(a.new - 1, 1),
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


def _held_inside(positions: Data, old: int) -> Callable[..., Value]:
    """Reads a table of whole positions as indices along an axis of `old` elements."""
    if isinstance(positions, np.ndarray):
        table = tensor(np.clip(positions, 0, old - 1).astype(np.int32))
        return lambda *i: table[i]
    table = positions.astype(np.int32)
    return lambda *i: f.minimum(f.maximum(table[i], 0), old - 1)


def _picked(x: Data, axis: int, a: _Axis, nearest: Callable[[_Axis], Data], is_even: bool) -> Data:
    if (is_even or is_number(a.old, a.new)) and (times := _repeats(a, nearest)):
        return x if times == 1 else np.repeat(x, times, axis)
    if is_number(a.old, a.new):
        return np.take(x, np.clip(nearest(a), 0, a.old - 1).astype(np.int32), axis)
    index, shape = _held_inside(nearest(a), a.old), replaced(x.shape, axis, a.new)
    return compute(shape, lambda *i: x[replaced(i, axis, index(i[axis]))], name="resize")


def _repeats(a: _Axis, nearest: Callable[[_Axis], Data]) -> int:
    """How many times each element is picked, if that is the same for all, and else 0."""
    if not is_number(a.old, a.new):
        if not is_number(a.scale) or a.scale % 1:
            return 0
        # With a whole scale, the positions have the same pattern at every length.
        a = a._replace(old=_PROBED_LENGTH, new=_PROBED_LENGTH * int(a.scale))
    indices, times = np.clip(nearest(a), 0, a.old - 1), a.new // a.old
    return times if np.array_equal(indices, np.arange(a.old).repeat(times)) else 0


def _blended(x: Data, axis: int, taps: Data, weights: Data) -> Data:
    index = _held_inside(taps, x.shape[axis])
    factors = tensor((weights / weights.sum(1, keepdims=True)).astype(dtype_of(x)))
    k = reduce_axis(taps.shape[1])

    def element(*i: Value) -> Value:
        return reductions.sum(x[replaced(i, axis, index(i[axis], k))] * factors[i[axis], k], k)

    return compute(replaced(x.shape, axis, taps.shape[0]), element, name="resize")


def _scaled(old: int, scale: np.float32) -> Any:
    """The product is taken in float32, which may round it up to the next whole number."""
    if is_number(old):
        return int(scale * np.float32(old))
    ratio = Fraction(float(scale))
    if is_local(old) and ratio.denominator > _EXACT_DENOMINATOR:
        length = tensor(compute((), lambda: as_value(old).astype("float32") * scale, name="length"))
        return measured(length.astype("int64"), 0, WIDEST, int(typical_of(old) * scale))
    new = old * ratio.numerator // ratio.denominator
    if ratio.denominator <= _EXACT_DENOMINATOR:
        return new
    return new + f.where(as_value(old).astype("float32") * scale >= new + 1, 1, 0)


def _ratio(old: int, new: int) -> float:
    """A number, if it is the same whole one at every size."""
    if is_number(old, new):
        return float(np.divide(new, old))
    times = typical_of(new) // max(typical_of(old), 1)
    if times and extent_of(old * times) == extent_of(new):
        return float(times)
    return at_least(new, 1) / at_least(old, 1)


def _planned(old: Sequence[int], roi: Data, scales: Data, sizes: Data, policy: str) -> list[_Axis]:
    checks.choice(policy, ("stretch", "not_larger", "not_smaller"), "keep_aspect_ratio_policy")
    has_sizes = sizes is not None and sizes.size
    given: Any = (
        extents(sizes, "the sizes")
        if has_sizes
        else known(() if scales is None else scales, "the scales").astype(np.float32).reshape(-1)
    )
    if len(given) != len(old) or not all(0 <= each < math.inf for each in given if is_number(each)):
        raise ComputeError(f"it needs a positive scale or a size for each of {len(old)} axes")
    if not has_sizes:
        new, factors = [*map(_scaled, old, given)], given.tolist()
    elif policy == "stretch":
        new, factors = given, [*map(_ratio, old, given)]
    else:
        old, ratios = [*map(int, old)], np.array([*map(int, given)]) / [*map(int, old)]
        factors = [float(ratios.min() if policy == "not_larger" else ratios.max())] * len(old)
        new = [int(factors[0] * each + 0.5) for each in old]
    starts, ends = [0] * len(old), [1] * len(old)
    if roi is not None and roi.size:
        starts, ends = known(roi, "the region").reshape(2, len(old)).tolist()
    return list(map(_Axis, old, new, factors, starts, ends))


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
    outside, coordinates = [], _COORDINATES[coordinate_transformation_mode]

    def rough(a: _Axis) -> Data:
        """Ties and edges are decided in float32, the scales' type, as ONNX Runtime decides them."""
        return coordinates(a.indices("float32"), a)

    for axis, a in zip(chosen, plan, strict=True):
        if a.is_unchanged():
            continue
        if crops:
            outside.append(along((rough(a) < 0) | (rough(a) > a.old - 1), axis, x.ndim))
        if mode == "nearest":
            # Where the corners meet, the pattern follows the length even if the scale is whole.
            is_even = not crops and coordinate_transformation_mode != "align_corners"
            y = _picked(y, axis, a, lambda a: _ROUNDINGS[nearest_mode](rough(a)), is_even)
            continue
        positions = coordinates(a.indices("int64"), a)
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
