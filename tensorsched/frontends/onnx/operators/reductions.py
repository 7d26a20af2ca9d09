"""Reductions, running totals and rankings."""

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from tensorsched import ops
from tensorsched.frontends.numpy.reductions import reduced
from tensorsched.frontends.numpy.ufuncs import logaddexp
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
from tensorsched.language import Value, reductions, scan

Reduce = Callable[[Data, tuple[int, ...], bool], Data]


def _by(name: str) -> Reduce:
    """In the operand's own type, and with the identity for no elements, unlike NumPy."""
    return lambda x, axes, keep: reduced(name, tensor(x), axes, keep, getattr(reductions, name))


total, greatest, least = _by("sum"), _by("max"), _by("min")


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
    **{"Sum": total, "Prod": _by("prod"), "Max": greatest, "Min": least},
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


@operator("TopK")
def top_k(x: Data, k: Data, *, axis: int = -1, largest: int = 1, sorted: int = 1) -> Data:
    """The results are always sorted."""
    return ops.top_k(tensor(x), number(k, "k"), axis, largest=bool(largest))
