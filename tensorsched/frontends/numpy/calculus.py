"""Differences, integrals and convolutions of sampled values."""

import math
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index, normalize_axis_tuple

from tensorsched.errors import ComputeError
from tensorsched.frontends.numpy import joining, ufuncs
from tensorsched.frontends.numpy.operands import Table, array, by_name, floats, part
from tensorsched.frontends.numpy.variables import dtype_of, is_weak, size_as_operand
from tensorsched.language import Value, compute, where
from tensorsched.ops import checks
from tensorsched.ops.elements import running_over, total, widened
from tensorsched.ops.movement import inside


def diff(a: Any, n: int = 1, axis: int = -1, prepend: Any = None, append: Any = None) -> Any:
    if not n or (prepend is None and append is None):
        return joining.diff(a, n, axis)
    edge = [*np.shape(a)]
    edge[normalize_axis_index(axis, len(edge))] = 1
    parts = [array(each) for each in (prepend, a, append) if each is not None]
    parts = [each if each.ndim else np.broadcast_to(each, edge) for each in parts]
    return joining.diff(np.concatenate(parts, axis), n, axis)


def ediff1d(ary: Any, to_end: Any = None, to_begin: Any = None) -> Any:
    x = array(ary).ravel()
    parts = [array(each).ravel() for each in (to_begin, x[1:] - x[:-1], to_end) if each is not None]
    if not all(np.can_cast(dtype_of(each), dtype_of(x), "same_kind") for each in parts):
        raise ComputeError(f"ediff1d cannot write its ends into {x.dtype}. Use .astype() first.")
    return np.concatenate(parts, dtype=x.dtype)


def gradient(f: Any, *varargs: Any, axis: Any = None, edge_order: int = 1) -> Any:
    y = floats(f)
    axes = range(y.ndim) if axis is None else normalize_axis_tuple(axis, y.ndim)
    spacings = [*map(size_as_operand, varargs)] or [1.0]
    if len(spacings) == 1 and not np.ndim(spacings[0]):
        spacings *= len(axes)
    if len(spacings) != len(axes):
        raise ComputeError(f"gradient takes one spacing, or one for each of its {len(axes)} axes.")
    if edge_order not in (1, 2):
        raise ComputeError(f"gradient's edge_order must be 1 or 2, got {edge_order!r}.")
    slopes = [_slope(y, *pair, edge_order) for pair in zip(axes, spacings, strict=True)]
    return slopes[0] if len(slopes) == 1 else tuple(slopes)


def _slope(y: Any, axis: int, spacing: Any, edge_order: int) -> Any:
    """`spacing` is the one distance between all the points, or has the coordinate of each."""
    if y.shape[axis] <= edge_order:
        raise ComputeError(
            f"gradient needs more than {edge_order} points along axis {axis}, got {y.shape[axis]}."
        )
    before, here, after = part(y, axis, None, -2), part(y, axis, 1, -1), part(y, axis, 2, None)
    if np.ndim(spacing):
        gaps = _gaps(y, axis, spacing)
        left, right = part(gaps, axis, None, -1), part(gaps, axis, 1, None)
        ratio = left / right
        weighted = after * ratio + here * (1 / ratio - ratio) - before / ratio
        # Between even gaps the point itself has no weight, even if it is infinite or NaN.
        is_skipped = np.all(left == right) & ~np.isfinite(here)
        middle = np.where(is_skipped, after - before, weighted) / (left + right)
    else:
        gaps = spacing if is_weak(spacing) else array(spacing)
        middle = (after - before) / (2.0 * gaps)

    def nth(x: Any, n: int, inwards: int) -> Any:
        position = n if inwards > 0 else -1 - n
        return part(x, axis, position, position + 1 or None) if np.ndim(x) else x

    def at_edge(inwards: int) -> Any:
        """The slope of the line or the parabola through the outermost points."""
        points, gap = [nth(y, n, inwards) for n in range(edge_order + 1)], nth(gaps, 0, inwards)
        if edge_order == 1:
            return (points[1] - points[0] if inwards > 0 else points[0] - points[1]) / gap
        ratio = nth(gaps, 1, inwards) / gap if np.ndim(gaps) else 1.0
        weights = -(2 + ratio) / (1 + ratio), (1 + ratio) / ratio, -1 / (ratio * (1 + ratio))
        terms = [inwards * weight * point for weight, point in zip(weights, points, strict=True)]
        return (terms[0] + terms[1] + terms[2]) / gap

    pieces = at_edge(1), middle, at_edge(-1)
    return np.concatenate([each.astype(y.dtype) for each in pieces], axis)


def _gaps(y: Any, axis: int, coordinates: Any) -> Any:
    x = floats(coordinates)
    if x.shape != (y.shape[axis],):
        raise ComputeError(
            f"gradient needs {y.shape[axis]} coordinates for axis {axis}, got the shape {x.shape}."
        )
    return _along(np.diff(x), axis, y.ndim)


def _along(vector: Any, axis: int, rank: int) -> Any:
    return vector[tuple(slice(None) if n == axis else None for n in range(rank))]


def trapezoid(y: Any, x: Any = None, dx: Any = 1.0, axis: int = -1) -> Any:
    heights = array(y)
    along = normalize_axis_index(axis, heights.ndim)
    if x is not None:
        x = array(x)
        dx = _along(np.diff(x), along, heights.ndim) if x.ndim == 1 else np.diff(x, axis=axis)
    return np.sum(dx * (part(heights, along, 1, None) + part(heights, along, None, -1)) / 2.0, axis)


def unwrap(p: Any, discont: Any = None, axis: int = -1, *, period: Any = 2 * math.pi) -> Any:
    x = array(p)
    along, steps = normalize_axis_index(axis, x.ndim), np.diff(x, axis=axis)
    dtype = ufuncs.result_type(steps, period)
    half = period // 2 if dtype.kind in "iu" else period / 2
    wrapped = (steps + half) % period - half
    # A step of exactly half a period keeps its sign.
    wrapped = np.where((wrapped == -half) & (steps > 0) & (2 * half == period), half, wrapped)
    jumps = np.where(abs(steps) < (period / 2 if discont is None else discont), 0, wrapped - steps)
    pieces = part(x, along, None, 1), part(x, along, 1, None) + jumps.cumsum(axis)
    return np.concatenate([each.astype(dtype) for each in pieces], axis)


def convolve(a: Any, v: Any, mode: str = "full") -> Any:
    x, y = _signals("convolve", mode, np.atleast_1d(array(a)), np.atleast_1d(array(v)))
    x, y = (x, y) if x.shape[0] >= y.shape[0] else (y, x)
    return _correlated("convolve", x, y[::-1], mode)


def correlate(a: Any, v: Any, mode: str = "valid") -> Any:
    x, y = _signals("correlate", mode, array(a), array(v))
    if x.shape[0] >= y.shape[0]:
        return _correlated("correlate", x, y, mode)
    return _correlated("correlate", y, x, mode)[::-1]


def _signals(name: str, mode: str, x: Any, y: Any) -> tuple[Any, Any]:
    checks.choice(mode, ("full", "same", "valid"), f"{name}'s mode")
    if x.ndim != 1 or y.ndim != 1 or not x.shape[0] or not y.shape[0]:
        raise ComputeError(
            f"{name} takes two vectors that are not empty, got the shapes {x.shape} and "
            f"{y.shape}. For more axes, use ts.ops.conv."
        )
    return x, y


def _correlated(name: str, signal: Any, window: Any, mode: str) -> Any:
    """The window must not be the longer of the two."""
    (length,), (width,), dtype = signal.shape, window.shape, ufuncs.result_type(signal, window)
    lead = {"full": width - 1, "same": width // 2, "valid": 0}[mode]
    count = {"full": length + width - 1, "same": length, "valid": length - width + 1}[mode]
    (k,) = running_over({"k": width}).values()

    def element(i: Value) -> Value:
        at = i + k - lead
        product = widened(signal[at].astype(dtype)) * widened(window[k].astype(dtype))
        # Padding the signal with zeros instead would turn an infinite weight into NaN.
        return total(where(inside([at], [length]), product, False), [k]).astype(dtype)

    return compute(count, element, name=name)


FUNCTIONS: Table = by_name(diff, ediff1d, gradient, trapezoid, unwrap, convolve, correlate)
