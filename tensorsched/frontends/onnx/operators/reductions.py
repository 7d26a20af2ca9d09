"""Reductions, running totals and rankings."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

import tensorsched as ts
from tensorsched.compute import Value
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

Reduce = Callable[[Data, tuple[int, ...], bool], Data]
_MOST_ROUNDS = 64


def _by(name: str) -> Reduce:
    """In the operand's own type, and with the identity for no elements, unlike NumPy."""
    return lambda x, axes, keep: reduced(name, tensor(x), axes, keep, getattr(ts, name))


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


def _reduce(
    how: Reduce, x: Data, axes: Data = None, *, keepdims: int = 1, noop_with_empty_axes: int = 0
) -> Data:
    chosen = [] if axes is None else integers(axes, "the axes")
    every = () if noop_with_empty_axes else range(x.ndim)
    distinct = {normalize_axis_index(axis, x.ndim) for axis in chosen or every}
    return cast(how(x, tuple(distinct), bool(keepdims)), dtype_of(x))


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
    y = function(y, along, dtype_of(y))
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

    return cast(ts.scan(x.shape, step, axis=axis, init=-math.inf, name="logcumsumexp"), dtype_of(x))


def _is_ahead(largest: bool, a: Sequence[Value], b: Sequence[Value]) -> Value:
    """Of two elements with their positions. A NaN is the greatest, and the first wins a tie."""
    high, low = (a[0], b[0]) if largest else (b[0], a[0])
    is_tied = (high == low) | (ts.isnan(high) & ts.isnan(low))
    return (high > low) | (ts.isnan(high) & ~ts.isnan(low)) | (is_tied & (a[1] < b[1]))


@operator("TopK", note=f"for k over {_MOST_ROUNDS}, in time that grows with the square of the axis")
def top_k(x: Data, k: Data, *, axis: int = -1, largest: int = 1, sorted: int = 1) -> Data:
    """The results are always sorted."""
    count, axis = number(k, "k"), normalize_axis_index(axis, x.ndim)
    if not 0 <= count <= x.shape[axis]:
        raise ComputeError(f"k is {count}, and the axis has {x.shape[axis]} elements")
    in_rounds = 0 < count <= _MOST_ROUNDS and count * _MOST_ROUNDS <= x.shape[axis]
    find = _top_in_rounds if in_rounds else _top_by_rank
    indices = find(tensor(widened(x)), count, axis, bool(largest))
    return np.take_along_axis(tensor(x), indices, axis), indices


def _top_by_rank(x: Data, count: int, axis: int, largest: bool) -> Data:
    refuse_too_many_pairs(x.size * x.shape[axis])
    j = ts.reduce_axis(x.shape[axis], name="j")

    def rank(*i: Value) -> Value:
        is_ahead = _is_ahead(largest, (x[replaced(i, axis, j)], j), (x[i], i[axis]))
        return ts.sum(is_ahead, j, dtype="int32")

    ranks = ts.compute(x.shape, rank, name="top_k.rank")
    return ts.compute(
        replaced(x.shape, axis, count),
        lambda *i: ts.sum(ts.where(ranks[replaced(i, axis, j)] == i[axis], j, 0), j),
        name="top_k",
    )


def _top_in_rounds(x: Data, count: int, axis: int, largest: bool) -> Data:
    """Each round finds the best of the elements that come after the last round's."""
    j, dtype = ts.reduce_axis(x.shape[axis], name="j"), x._array.dtype
    worst = dtype.lowest if largest else math.nan if dtype.is_float else dtype.highest
    nothing = dtype.numpy.type(worst), np.int64(x.shape[axis])

    def either(test: Value, a: Sequence[Any], b: Sequence[Any]) -> tuple[Value, ...]:
        return tuple(ts.where(test, *pair) for pair in zip(a, b, strict=True))

    best = ts.reducer(lambda a, b: either(_is_ahead(largest, a, b), a, b), nothing)
    rounds: list[Any] = []

    def following(*i: Value) -> Any:
        own = x[replaced(i, axis, j)], j.astype("int64")
        if not rounds:
            return best(own, j)
        return best(
            either(_is_ahead(largest, [each[i] for each in rounds[-1]], own), own, nothing), j
        )

    for _ in range(count):
        rounds.append(ts.compute(replaced(x.shape, axis, 1), following, name="top_k"))
    return np.concatenate([positions for _, positions in rounds], axis)
