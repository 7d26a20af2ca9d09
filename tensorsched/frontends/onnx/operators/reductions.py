"""Reductions, running totals and rankings."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

import tensorsched as ts
from tensorsched.compute import Value
from tensorsched.errors import ComputeError
from tensorsched.frontends.numpy.reductions import reduced
from tensorsched.frontends.onnx.operators.registry import operator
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


def _by(name: str) -> Reduce:
    """In the operand's own type, and with the identity for no elements, unlike NumPy."""
    return lambda x, axes, keep: reduced(name, tensor(x), axes, keep, getattr(ts, name))


total, greatest = _by("sum"), _by("max")


def _floats(x: Data) -> Data:
    return widened(x) if is_float(x) else cast(x, np.float64)


def _log_sum_exp(x: Data, axes: tuple[int, ...], keep: bool) -> Data:
    x = _floats(x)
    peak = greatest(x, axes, True)
    peak = np.where(np.isfinite(peak), peak, 0)
    sums = total(np.exp(x - peak), axes, keep)
    return np.log(sums) + peak.reshape(sums.shape)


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


@operator("TopK", note="its time grows with the square of the axis, unless k is small")
def top_k(x: Data, k: Data, *, axis: int = -1, largest: int = 1, sorted: int = 1) -> Data:
    """The results are always sorted, ties by their position. A NaN is the greatest."""
    x, count, axis = tensor(x), number(k, "k"), normalize_axis_index(axis, x.ndim)
    if not 0 <= count <= x.shape[axis]:
        raise ComputeError(f"k is {count}, and the axis has {x.shape[axis]} elements")
    j = ts.reduce_axis(x.shape[axis], name="j")

    def rank(*i: Value) -> Value:
        own, other = x[i], x[replaced(i, axis, j)]
        high, low = (other, own) if largest else (own, other)
        is_ahead = (high > low) | (ts.isnan(high) & ~ts.isnan(low))
        is_tied = (own == other) | (ts.isnan(own) & ts.isnan(other))
        return ts.sum(is_ahead | (is_tied & (j < i[axis])), j, dtype="int32")

    ranks = ts.compute(x.shape, rank, name="top_k.rank")
    indices = ts.compute(
        replaced(x.shape, axis, count),
        lambda *i: ts.argmax(ranks[replaced(i, axis, j)] == i[axis], j),
        name="top_k",
    )
    return np.take_along_axis(x, indices, axis), indices
