"""Operators that scale elements by statistics of their neighbours."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from tensorsched import ops
from tensorsched.frontends.numpy.ufuncs import mapped
from tensorsched.frontends.onnx.operators.reductions import shifted_log_sum_exp
from tensorsched.frontends.onnx.operators.registry import operator
from tensorsched.frontends.onnx.operators.shapes import broadcast, flatten, reshaped
from tensorsched.frontends.onnx.values import (
    Data,
    Unsupported,
    along,
    cast,
    dtype_of,
    numpy_type,
    replaced,
    tensor,
    widened,
)
from tensorsched.language import Value, compute, reduce_axis, reductions
from tensorsched.language import functions as f


def _hardmax(x: Data, *, dim: int) -> Data:
    axis, best = normalize_axis_index(dim, x.ndim), tensor(np.argmax(x, dim, keepdims=True))
    return compute(
        x.shape, lambda *i: (best[replaced(i, axis, 0)] == i[axis]).astype(x.dtype), name="hardmax"
    )


def _log_softmax(x: Data, *, dim: int) -> Data:
    peak, rest = shifted_log_sum_exp(wide := widened(x), (dim,))
    return cast(wide - peak - rest, dtype_of(x))


def _along_axis(function: Callable[..., Any], x: Data, *, axis: int = -1) -> Data:
    return function(tensor(x), dim=axis)


def _from_axis_on(function: Callable[..., Any], x: Data, *, axis: int = 1) -> Data:
    """Before opset 13, a row is all that the axes from `axis` on hold."""
    if normalize_axis_index(axis, x.ndim) == x.ndim - 1:
        return function(tensor(x), dim=-1)
    return reshaped(function(tensor(flatten(x, axis=axis)), dim=-1), x.shape)


_ROWS: dict[str, Callable[..., Any]] = {
    "Softmax": ops.softmax,
    "LogSoftmax": _log_softmax,
    "Hardmax": _hardmax,
}
for _name, _function in _ROWS.items():
    operator(_name)(functools.partial(_from_axis_on, _function))
    operator(_name, since=13)(functools.partial(_along_axis, _function))


@operator("LayerNormalization")
def layer_norm(
    x: Data,
    scale: Data,
    bias: Data = None,
    *,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: int = 1,
    outputs: Sequence[str],
) -> Data:
    axes = tuple(range(normalize_axis_index(axis, x.ndim), x.ndim))
    x, row = tensor(x), x.shape[axis:]
    if scale.ndim <= len(row) and (bias is None or bias.ndim <= len(row)):
        factors = (tensor(each if each is None else broadcast(each, row)) for each in (scale, bias))
        y: Data = ops.layer_norm(x, row, *factors, eps=epsilon)
    else:
        y = ops.layer_norm(x, row, eps=epsilon) * scale
        y = y if bias is None else y + bias
    if not any(outputs[1:]):
        return y
    mean, variance = _moments(x, axes)
    return y, *(cast(v, numpy_type(stash_type)) for v in (mean, 1 / np.sqrt(variance + epsilon)))


def _moments(x: Data, axes: tuple[int, ...]) -> tuple[Data, Data]:
    mean = np.mean(x := widened(x), axes, keepdims=True)
    return mean, np.mean(np.square(x - mean), axes, keepdims=True)


def _standardized(x: Data, scale: Data, bias: Data, mean: Data, variance: Data, eps: float) -> Data:
    """Scale and bias are vectors along the channels. The others broadcast."""
    scale, bias = (along(widened(each), min(1, x.ndim - 1), x.ndim) for each in (scale, bias))
    factor = scale / np.sqrt(widened(variance) + eps)

    def element(v: Value, *others: Value) -> Value:
        centre, times, plus = (each.astype(dtype_of(factor)) for each in others)
        return ((v.astype(dtype_of(factor)) - centre) * times + plus).astype(v.dtype)

    return mapped("normalize", element, x, mean, factor, bias)


@operator("BatchNormalization")
def batch_norm(
    x: Data,
    scale: Data,
    bias: Data,
    mean: Data,
    variance: Data,
    *,
    epsilon: float = 1e-5,
    momentum: float = 0.9,
    training_mode: int = 0,
    spatial: int = 1,
) -> Data:
    if not spatial:
        raise Unsupported("spatial=0 is not supported")
    if not training_mode:
        given = (along(each, min(1, x.ndim - 1), x.ndim) for each in (mean, variance))
        return _standardized(x, scale, bias, next(given), next(given), epsilon)
    found = _moments(x, (0, *range(2, x.ndim)))
    running = [
        cast(old * momentum + new.reshape(-1) * (1 - momentum), dtype_of(old))
        for old, new in zip((mean, variance), found, strict=True)
    ]
    return _standardized(x, scale, bias, *found, epsilon), *running


@operator("InstanceNormalization")
def instance_norm(x: Data, scale: Data, bias: Data, *, epsilon: float = 1e-5) -> Data:
    return _standardized(x, scale, bias, *_moments(x, tuple(range(2, x.ndim))), epsilon)


@operator("LpNormalization")
def lp_norm(x: Data, *, axis: int = -1, p: int = 2) -> Data:
    norm = np.linalg.norm(wide := tensor(widened(x)), p, axis, keepdims=True)
    return cast(np.where(norm == 0, 0, wide / norm), dtype_of(x))


@operator("LRN")
def local_response_norm(
    x: Data, *, size: int, alpha: float = 1e-4, beta: float = 0.75, bias: float = 1.0
) -> Data:
    wide, k = tensor(widened(x)), reduce_axis(size)
    squares = ops.pad(wide * wide, replaced([(0, 0)] * x.ndim, 1, ((size - 1) // 2, size // 2)))
    sums = compute(
        x.shape, lambda *i: reductions.sum(squares[replaced(i, 1, i[1] + k)], k), name="lrn"
    )

    def element(v: Value, total: Value) -> Value:
        base = bias + alpha / size * total
        # The usual exponent, by roots, which cost far less than a power.
        power = f.sqrt(base) * f.sqrt(f.sqrt(base)) if beta == 0.75 else base**beta
        return (v / power).astype(x.dtype)

    return mapped("lrn", element, wide, sums)
