"""Reductions, running totals and rankings."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from tensorsched.errors import ComputeError
from tensorsched.frontends.numpy.reductions import reduced
from tensorsched.frontends.numpy.ufuncs import logaddexp
from tensorsched.frontends.onnx.operators.registry import operator, refuse_too_many_pairs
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
from tensorsched.language import Value, compute, reduce_axis, reducer, reductions, scan
from tensorsched.language import functions as f

Reduce = Callable[[Data, tuple[int, ...], bool], Data]
# A top-k narrows a row down to this many candidates, or to four for each result.
_FEW = 128


def _by(name: str) -> Reduce:
    """In the operand's own type, and with the identity for no elements, unlike NumPy."""
    return lambda x, axes, keep: reduced(name, tensor(x), axes, keep, getattr(reductions, name))


total, greatest = _by("sum"), _by("max")


def _floats(x: Data) -> Data:
    return widened(x) if is_float(x) else cast(x, np.float64)


def shifted_log_sum_exp(x: Data, axes: tuple[int, ...]) -> tuple[Data, Data]:
    """A shift, and the log-sum-exp of `x` less that. It keeps terms that 1 + term would lose."""
    peak = greatest(x, axes, True)
    peak = np.where(np.isfinite(peak), peak, 0)
    is_peak = x == peak
    others = total(np.where(is_peak, 0, np.exp(x - peak)), axes, True)
    return peak, np.log1p(others + (total(cast(is_peak, dtype_of(x)), axes, True) - 1))


def _log_sum_exp(x: Data, axes: tuple[int, ...], keep: bool) -> Data:
    y = np.add(*shifted_log_sum_exp(tensor(_floats(x)), axes))
    return y if keep else y.squeeze(axes)


_REDUCTIONS: dict[str, Reduce] = {
    **{"Sum": total, "Prod": _by("prod"), "Max": greatest, "Min": _by("min")},
    "Mean": lambda x, axes, keep: np.mean(tensor(x), axes, keepdims=keep),
    "L1": lambda x, axes, keep: total(abs(x), axes, keep),
    "L2": lambda x, axes, keep: np.sqrt(total(np.square(_floats(x)), axes, keep)),
    "SumSquare": lambda x, axes, keep: total(np.square(widened(x)), axes, keep),
    "LogSum": lambda x, axes, keep: np.log(total(_floats(x), axes, keep)),
    "LogSumExp": _log_sum_exp,
}


def reduced_axes(x: Data, axes: Data = None, noop_with_empty_axes: int = 0) -> tuple[int, ...]:
    chosen = [] if axes is None else integers(axes, "the axes")
    every = () if noop_with_empty_axes else range(x.ndim)
    return tuple(sorted({normalize_axis_index(axis, x.ndim) for axis in chosen or every}))


def _reduce(
    how: Reduce, x: Data, axes: Data = None, *, keepdims: int = 1, noop_with_empty_axes: int = 0
) -> Data:
    return cast(how(x, reduced_axes(x, axes, noop_with_empty_axes), bool(keepdims)), dtype_of(x))


reduce_mean = functools.partial(_reduce, _REDUCTIONS["Mean"])
reduce_log_sum_exp = functools.partial(_reduce, _log_sum_exp)
for _name, _how in _REDUCTIONS.items():
    operator(f"Reduce{_name}")(functools.partial(_reduce, _how))


def _position(
    find: Callable[..., Any],
    x: Data,
    *,
    axis: int = 0,
    keepdims: int = 1,
    select_last_index: int = 0,
) -> Data:
    if not select_last_index:
        return find(x, axis, keepdims=bool(keepdims))
    return x.shape[axis] - 1 - find(np.flip(x, axis), axis, keepdims=bool(keepdims))


operator("ArgMax")(functools.partial(_position, np.argmax))
operator("ArgMin")(functools.partial(_position, np.argmin))


def _running(
    function: Callable[..., Any],
    identity: int,
    x: Data,
    axis: Data,
    *,
    exclusive: int = 0,
    reverse: int = 0,
) -> Data:
    along = normalize_axis_index(number(axis, "the axis"), x.ndim)
    y = widened(np.flip(x, along) if reverse else x)
    # Each total is added to the last, so float32 would lose ever more of each term as they grow.
    y = function(y, along, np.float64 if is_float(x) and function is np.cumsum else dtype_of(y))
    if exclusive:
        widths = replaced([(0, 0)] * x.ndim, along, (1, 0))
        y = np.pad(y, widths, constant_values=identity)[(*[slice(None)] * along, slice(-1))]
    return cast(np.flip(y, along) if reverse else y, dtype_of(x))


operator("CumSum")(functools.partial(_running, np.cumsum, 0))
operator("CumProd")(functools.partial(_running, np.cumprod, 1))


@operator("LogCumSumExp")
def log_cum_sum_exp(x: Data, *, axis: int = 0) -> Data:
    wide = tensor(widened(x))

    def step(previous: Value, *i: Value) -> Value:
        return logaddexp(previous.astype(wide.dtype), wide[i])

    return cast(scan(x.shape, step, axis=axis, init=-math.inf, name="logcumsumexp"), dtype_of(x))


def _is_ahead(largest: bool, a: Sequence[Any], b: Sequence[Any]) -> Value:
    """Of two elements with their positions. A NaN is the greatest, and the first wins a tie."""
    high, low = (a[0], b[0]) if largest else (b[0], a[0])
    is_tied = (high == low) | (f.isnan(high) & f.isnan(low))
    is_above: Value = (high > low) | (f.isnan(high) & ~f.isnan(low))
    is_first: Value = is_tied & (a[1] < b[1])
    return is_above | is_first


@operator("TopK", note="in time that grows with the square of k")
def top_k(x: Data, k: Data, *, axis: int = -1, largest: int = 1, sorted: int = 1) -> Data:
    """The results are always sorted."""
    count, axis = number(k, "k"), normalize_axis_index(axis, x.ndim)
    if not 0 <= count <= x.shape[axis]:
        raise ComputeError(f"k is {count}, and the axis has {x.shape[axis]} elements")
    rows = np.moveaxis(tensor(widened(x)), axis, -1)
    indices = np.moveaxis(_top(rows, count, bool(largest)), -1, axis)
    return np.take_along_axis(tensor(x), indices, axis), indices


def _top(x: Data, count: int, largest: bool) -> Data:
    """Positions in each row. The `count` best lie in the `count` groups with the best leaders."""
    *lead, size = x.shape
    width, dtype = max(_FEW // max(count, 1), 4), x._array.dtype
    if size <= 2 * width * count or not count:
        return _top_by_rank(x, lambda *i: i[-1], count, largest)
    worst = dtype.lowest if largest else math.nan if dtype.is_float else dtype.highest
    padded = np.pad(x, [*[(0, 0)] * len(lead), (0, -size % width)], constant_values=worst)
    best = reducer(
        lambda a, b: f.where(_is_ahead(largest, (a, 0), (b, 0)), a, b), dtype.numpy.type(worst)
    )
    j, groups = reduce_axis(width, name="j"), padded.shape[-1] // width
    leaders = compute(
        (*lead, groups), lambda *i: best(padded[(*i[:-1], i[-1] * width + j)], j), name="top_k.best"
    )
    chosen = _top(leaders, count, largest)
    places = compute(
        (*lead, count * width),
        lambda *i: chosen[(*i[:-1], i[-1] // width)] * width + i[-1] % width,
        name="top_k.places",
    )
    candidates = np.take_along_axis(padded, tensor(places), -1)
    return _top_by_rank(candidates, lambda *i: places[i], count, largest)


def _top_by_rank(x: Data, place: Callable[..., Value], count: int, largest: bool) -> Data:
    """`place` gives the position that an element of `x` stands for."""
    refuse_too_many_pairs(x.size * x.shape[-1])
    j = reduce_axis(x.shape[-1], name="j")

    def rank(*i: Value) -> Value:
        other = *i[:-1], j
        is_ahead = _is_ahead(largest, (x[other], place(*other)), (x[i], place(*i)))
        return reductions.sum(is_ahead, j, dtype="int32")

    def ranked(*i: Value) -> Value:
        return reductions.sum(f.where(ranks[(*i[:-1], j)] == i[-1], place(*i[:-1], j), 0), j)

    ranks = compute(x.shape, rank, name="top_k.rank")
    return tensor(compute((*x.shape[:-1], count), ranked, name="top_k"))
