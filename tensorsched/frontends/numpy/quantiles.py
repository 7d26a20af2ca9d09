"""Medians, quantiles and percentiles."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from tensorsched import ops
from tensorsched.frontends.numpy.operands import Table, array, failing_where
from tensorsched.frontends.numpy.variables import dtype_of, is_weak, variable
from tensorsched.language import Tensor, Value, compute
from tensorsched.language import functions as f
from tensorsched.ops.elements import widened
from tensorsched.ops.sorting.operators import as_rows, median_of_lowest, with_nans_of
from tensorsched.ops.sorting.selection import neighbours

# Where the quantile `q` lies among `n` sorted elements, counted from 0.
_Position = Callable[[Value, Value], Value]


def _continuous(alpha: float, beta: float) -> _Position:
    """Hyndman and Fan's family of estimates."""
    return lambda n, q: n * q + (alpha + q * (1 - alpha - beta)) - 1


def _averaged_inverted_cdf(n: Value, q: Value) -> Value:
    at = n * q - 1
    return f.where(at == f.floor(at), at + 0.5, f.ceil(at))


_POSITIONS: dict[str, _Position] = {
    "linear": lambda n, q: (n - 1) * q,
    "midpoint": lambda n, q: (f.floor((n - 1) * q) + f.ceil((n - 1) * q)) / 2,
    "averaged_inverted_cdf": _averaged_inverted_cdf,
    "interpolated_inverted_cdf": _continuous(0, 1),
    "hazen": _continuous(0.5, 0.5),
    "weibull": _continuous(0, 0),
    "median_unbiased": _continuous(1 / 3, 1 / 3),
    "normal_unbiased": _continuous(3 / 8, 3 / 8),
}
# These methods pick one element.
_WHOLE_POSITIONS: dict[str, _Position] = {
    "lower": lambda n, q: f.floor((n - 1) * q),
    "higher": lambda n, q: f.ceil((n - 1) * q),
    "nearest": lambda n, q: f.rint((n - 1) * q),
    "inverted_cdf": lambda n, q: f.ceil(n * q - 1),
    "closest_observation": lambda n, q: f.rint(n * q) - 1,
}


def _axes(x: Tensor, axis: Any) -> Any:
    return None if axis is None else normalize_axis_tuple(axis, x.ndim)


def median(
    a: Any, axis: Any = None, *, overwrite_input: bool = False, keepdims: bool = False
) -> Any:
    x = array(a)
    return ops.median(x, _axes(x, axis), keepdims=keepdims)


def nanmedian(
    a: Any, axis: Any = None, *, overwrite_input: bool = False, keepdims: bool = False
) -> Any:
    x = array(a)
    if "float" not in x.dtype:
        return median(x, axis, keepdims=keepdims)
    rows, shape = as_rows(x, _axes(x, axis), keepdims, "nanmedian")
    return ops.reshape(median_of_lowest(rows, _numbers_in(rows), "nanmedian"), shape)


def _numbers_in(rows: Any) -> Any:
    return np.sum(~np.isnan(rows), -1)


def _quantile(
    function: Callable[..., Any],
    a: Any,
    q: Any,
    axis: Any = None,
    *,
    overwrite_input: bool = False,
    method: str = "linear",
    keepdims: bool = False,
) -> Any:
    x, name = array(a), function.__name__
    fractions, dtype = _fractions_and_type(function, x, q, method)
    rows, shape = as_rows(x, _axes(x, axis), keepdims, name)
    skips_nans, length = name.startswith("nan"), rows.shape[-1]
    if not skips_nans and not length:
        raise IndexError(f"the shape {x.shape} has no element to take the {name} of")
    counts = _numbers_in(rows) if skips_nans else compute(rows.shape[:-1], lambda *_: length)

    def place(*i: Value) -> tuple[Value, Value, Value]:
        fraction, count = fractions[i[: fractions.ndim]], counts[i[fractions.ndim :]]
        position = (_POSITIONS | _WHOLE_POSITIONS)[method](count.astype(fraction.dtype), fraction)
        at = f.minimum(f.maximum(position, 0), count - 1)
        return at.astype("int64"), at - f.floor(at), count

    ranks, shares, totals = compute((*fractions.shape, *counts.shape), place, name=f"{name}.rank")
    low, high = neighbours(rows, ranks, name)

    def element(*i: Value) -> Value:
        found = low[i].astype(dtype)
        if "float" not in found.dtype:
            return found
        if method in _POSITIONS:
            above = f.where(ranks[i] + 1 < totals[i], high[i].astype(dtype), found)
            found = _between(found, above, shares[i])
        return f.where(totals[i] > 0, found, math.nan)

    found = compute(ranks.shape, element, name=name)
    found = found if skips_nans else with_nans_of(rows, found)
    return ops.reshape(found, (*fractions.shape, *shape))


def _fractions_and_type(function: Callable[..., Any], x: Tensor, q: Any, method: str) -> Any:
    """`q` as floats from 0 to 1, and the result's type. NumPy itself checks what it can."""
    given, whole = array(q), 100 if "percentile" in function.__name__ else 1
    stand_in = known = given._array.data
    if known is None:
        stand_in = np.zeros([1] * given.ndim, dtype_of(given))
    if is_weak(q):
        stand_in = stand_in.item()
    dtype = function(np.zeros(1, dtype_of(x)), stand_in, method=method).dtype
    if known is not None:
        return variable(known / whole), dtype
    fractions = given / whole
    is_wrong = ~((fractions >= 0) & (fractions <= 1))
    return failing_where(is_wrong, fractions, f"{function.__name__} out of range"), dtype


def _between(low: Value, high: Value, share: Value) -> Value:
    """Measuring from the nearer end keeps the result between the two, and exact at each."""
    a, b = widened(low), widened(high)
    from_low, from_high = share.astype(a.dtype), (1 - share).astype(a.dtype)
    found = f.where(share < 0.5, a + (b - a) * from_low, b - (b - a) * from_high)
    return found.astype(low.dtype)


FUNCTIONS: Table = {
    "median": median,
    "nanmedian": nanmedian,
    **{
        name: partial(_quantile, getattr(np, name))
        for name in ("quantile", "percentile", "nanquantile", "nanpercentile")
    },
}
