"""Functions that find the bin of each value, and those that count the values in each bin."""

import operator
from typing import Any

import numpy as np

from tensorsched.errors import ComputeError
from tensorsched.frontends.numpy import ufuncs
from tensorsched.frontends.numpy.measuring import as_length
from tensorsched.frontends.numpy.operands import Table, by_name
from tensorsched.frontends.numpy.variables import Variable, dtype_of, variable
from tensorsched.frontends.numpy.views import reshape
from tensorsched.language import Tensor, Value, compute, update
from tensorsched.language import functions as f
from tensorsched.language.sizes import is_number
from tensorsched.ops import checks
from tensorsched.ops.searching import count_leading


def _row(a: Any, what: str) -> Variable:
    if (x := variable(a)).ndim != 1:
        raise ComputeError(f"{what} must have one dimension, got the shape {x.shape}.")
    return x


def _is_before(a: Value, b: Value) -> Value:
    """In NumPy's order, which has NaN last."""
    return (a < b) | (f.isnan(b) & ~f.isnan(a)) if "float" in a.dtype else a < b


def searchsorted(a: Any, v: Any, side: str = "left") -> Variable:
    checks.choice(side, ("left", "right"), "searchsorted's side")
    row, values = _row(a, "the sorted array"), variable(v)
    dtype = np.result_type(dtype_of(row), dtype_of(values))

    def position(value: Value) -> Value:
        def precedes(at: Value) -> Value:
            other, own = row[at].astype(dtype), value.astype(dtype)
            return _is_before(other, own) if side == "left" else ~_is_before(own, other)

        return count_leading(row.shape[0], precedes)

    return ufuncs.mapped("searchsorted", position, values)


def digitize(x: Any, bins: Any, right: bool = False) -> Any:
    edges, side = _row(bins, "digitize's bins"), "left" if right else "right"
    if not edges.shape[0]:
        return searchsorted(edges, x, side)
    falling = edges.shape[0] - searchsorted(edges[::-1], x, side)  # type: ignore[index, operator]
    return ufuncs.where(edges[0] > edges[-1], falling, searchsorted(edges, x, side))


def interp(x: Any, xp: Any, fp: Any, left: Any = None, right: Any = None) -> Any:
    points, knots, heights = (ufuncs.astype(each, "float64") for each in (x, xp, fp))
    if _row(knots, "interp's xp").shape != heights.shape or not knots.shape[0]:
        raise ComputeError(
            f"interp's xp {knots.shape} and fp {heights.shape} need one length, above 0."
        )
    last = knots.shape[0] - 1

    def between(at: Value, count: Value, below: Value, above: Value) -> Value:
        j, k = f.maximum(count - 1, 0), f.minimum(count, last)
        slope = (heights[k] - heights[j]) / (knots[k] - knots[j])
        # An infinite height makes a NaN from one end of the segment, but perhaps not from both.
        found = slope * (at - knots[j]) + heights[j]
        found = f.where(f.isnan(found), slope * (at - knots[k]) + heights[k], found)
        # On a knot or a flat segment the line is kept if it is right, since it has the gradient.
        is_level = (knots[j] == at) | (heights[j] == heights[k])
        found = f.where(is_level & (found != heights[j]), heights[j], found)
        found = f.where(count == 0, below, f.where(at > knots[k], above, found))
        return f.where(f.isnan(at) & (last > 0), at, found)

    ends = heights[0] if left is None else left, heights[-1] if right is None else right
    return ufuncs.mapped("interp", between, points, searchsorted(knots, points, "right"), *ends)


def _counted(name: str, length: int, bins: Tensor, weights: Any, dtype: Any) -> Variable:
    shares = None if weights is None else reshape(weights, -1)
    if shares is not None and shares.shape != bins.shape:
        raise ComputeError(f"{name} needs one weight for each value.")

    def point(i: Value) -> tuple[Value, Any]:
        return bins[i], 1 if shares is None else shares[i].astype(dtype)

    zeros = ufuncs.full(length, 0, dtype)
    return variable(update(zeros, bins.shape, point, combine="add", name=name))


def bincount(x: Any, /, weights: Any = None, minlength: int = 0) -> Variable:
    values = _row(x, "bincount's values")
    if dtype_of(values).kind not in "iub":
        raise TypeError(f"bincount counts integers, got {values.dtype}")
    if (known := values._array.data) is not None:
        minlength = len(np.bincount(known, minlength=minlength))
    elif is_number(minlength := as_length(minlength)) and not minlength:
        highest: Any = np.max(ufuncs.astype(values, "int64"), initial=-1)  # type: ignore[call-overload]
        minlength = as_length(highest + 1)
    bins: Tensor = ufuncs.astype(values, "uint8") if values.dtype == "bool" else values
    if dtype_of(values).kind == "i":  # A negative value must not count from the end.
        bins = ufuncs.mapped("bins", lambda n: f.where(n < 0, minlength, n.astype("int64")), values)
    return _counted("bincount", minlength, bins, weights, "int64" if weights is None else "float64")


def _equal_edges(values: Variable, count: int, limits: Any) -> Any:
    if limits is not None and not any(isinstance(each, Tensor) for each in limits):
        return variable(np.histogram_bin_edges(np.empty(0, dtype_of(values)), count, limits))
    if limits is None:
        limits = (np.min(values), np.max(values)) if values.shape[0] else (0, 1)  # type: ignore[call-overload]
    dtype = ufuncs.result_type(*limits, values)
    first, last = (ufuncs.astype(x, dtype if dtype.kind == "f" else "float64") for x in limits)

    def edge(i: Value) -> Value:
        margin = f.where(first[()] == last[()], 0.5, 0).astype(first.dtype)
        low, high = first[()] - margin, last[()] + margin
        return f.where(i == count, high, low + (high - low) / count * i)

    return variable(compute(count + 1, edge, name="edges"))


def _bin_among_equal(value: Value, edges: Tensor) -> Value:
    """Rounding may put the estimate one bin off, so the edges themselves have the last word."""
    count, value = edges.shape[0] - 1, value.astype(edges.dtype)
    estimate = (value - edges[0]) / (edges[count] - edges[0]) * count
    at = f.minimum(f.maximum(estimate.astype("int32"), 0), count - 1)
    is_above = (value >= edges[at + 1]) & (at < count - 1)
    return f.where(value < edges[at], at - 1, f.where(is_above, at + 1, at))


def histogram(
    a: Any, bins: Any = 10, range: Any = None, density: bool = False, weights: Any = None
) -> tuple[Any, Any]:
    values = reshape(a, -1)
    values = ufuncs.astype(values, "uint8") if values.dtype == "bool" else values
    if isinstance(bins, str):
        raise ComputeError("the number of bins would depend on data. Give a number or the edges.")
    if is_equal := not np.ndim(bins):
        edges = _equal_edges(values, checks.integer(operator.index(bins), "bins", 1), range)
    else:
        if not isinstance(bins, Tensor):
            np.histogram_bin_edges([], bins)  # NumPy checks that they rise.
        edges = _row(bins, "a histogram's edges")
    count = edges.shape[0] - 1

    def bin_of(value: Value) -> Value:
        """Values outside the edges go to one more bin, which is dropped."""
        if is_equal:
            at = _bin_among_equal(value, edges)
        else:
            at = f.minimum(count_leading(count + 1, lambda n: edges[n] <= value), count) - 1
        return f.where((value >= edges[0]) & (value <= edges[count]), at, count)

    dtype = np.dtype("int64") if weights is None else dtype_of(variable(weights))
    wide = "float64" if dtype.kind == "f" else "int64"
    counts = _counted("histogram", count + 1, ufuncs.mapped("bins", bin_of, values), weights, wide)
    kept: Any = ufuncs.astype(counts[:count], dtype)  # type: ignore[index]
    if density:
        kept = kept / np.diff(edges).astype("float64") / kept.sum()
    return kept, edges


FUNCTIONS: Table = by_name(bincount, digitize, histogram, interp, searchsorted)
