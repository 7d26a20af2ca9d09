"""Operators that scale elements by statistics of their neighbours."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from tensorsched import ops
from tensorsched.errors import ComputeError
from tensorsched.frontends.numpy.ufuncs import mapped
from tensorsched.frontends.onnx.operators.reductions import (
    reduce_mean,
    reduced_axes,
    shifted_log_sum_exp,
)
from tensorsched.frontends.onnx.operators.registry import operator
from tensorsched.frontends.onnx.operators.shapes import flatten, reshaped
from tensorsched.frontends.onnx.values import (
    Data,
    Unsupported,
    along,
    cast,
    dtype_of,
    is_float,
    numpy_type,
    replaced,
    tensor,
    widened,
)
from tensorsched.language import Value, compute, reduce_axis, reductions
from tensorsched.language import functions as f
from tensorsched.ops import checks
from tensorsched.ops.normalization import Moments, moments, rms_normalized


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
flattened_softmax = functools.partial(_from_axis_on, ops.softmax)


def _moments(x: Data, axes: Sequence[int], name: str) -> Moments:
    checks.floats(name, input=tensor(x))
    return moments(tensor(x), axes, name=name)


def _with_axes(statistic: Data, x: Data, axes: Sequence[int]) -> Data:
    """With an axis of one element for each that was reduced, so that it broadcasts."""
    shape = [1 if axis in axes else size for axis, size in enumerate(x.shape)]
    return tensor(reshaped(statistic, shape))


def _factor(operand: Data, x: Data) -> Data:
    """A scale or a bias, which must broadcast to the shape of `x`."""
    if operand is not None and checks.broadcast([x.shape, operand.shape], "the shapes") != x.shape:
        raise ComputeError(f"the shape {operand.shape} does not broadcast to {x.shape}")
    return tensor(operand)


def _per_channel(vector: Data, x: Data) -> Data:
    return _factor(along(vector, min(1, x.ndim - 1), x.ndim), x)


def _from_axis(axis: int, x: Data) -> range:
    return range(normalize_axis_index(axis, x.ndim), x.ndim)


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
    axes = _from_axis(axis, x)
    found = _moments(x, axes, "layer_norm")
    y = found.normalized(_factor(scale, x), _factor(bias, x), eps=epsilon)
    if not any(outputs[1:]):
        return y
    statistics = found.mean(), found.inverse_deviation(epsilon)
    return y, *(cast(_with_axes(each, x, axes), numpy_type(stash_type)) for each in statistics)


@operator("RMSNormalization", since=23)
def rms_norm(
    x: Data, scale: Data, *, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1
) -> Data:
    """The result has the type of `scale`."""
    x = tensor(x if dtype_of(x) == dtype_of(scale) else widened(x))
    y = rms_normalized(x, _from_axis(axis, x), _factor(scale, x), eps=epsilon, name="rms_norm")
    return cast(tensor(y), dtype_of(scale))


@operator("InstanceNormalization")
def instance_norm(x: Data, scale: Data, bias: Data, *, epsilon: float = 1e-5) -> Data:
    found = _moments(x, range(2, x.ndim), "instance_norm")
    return found.normalized(_per_channel(scale, x), _per_channel(bias, x), eps=epsilon)


@operator("GroupNormalization", since=18)
def group_norm(
    x: Data, scale: Data, bias: Data, *, num_groups: int, epsilon: float = 1e-5, stash_type: int = 1
) -> Data:
    """`scale` and `bias` have an element for each channel, or before opset 21 for each group."""
    batch, channels, *sizes = x.shape
    if num_groups < 1 or channels % num_groups:
        raise ComputeError(f"{channels} channels do not make {num_groups} equal groups")
    groups = reshaped(x, (batch, num_groups, channels // num_groups, *sizes))
    factors = (_factor(v.reshape(num_groups, -1, *[1] * len(sizes)), groups) for v in (scale, bias))
    found = _moments(groups, range(2, groups.ndim), "group_norm")
    return reshaped(found.normalized(*factors, eps=epsilon), x.shape)


@operator("MeanVarianceNormalization", since=9)
def mean_variance_norm(x: Data, *, axes: Sequence[int] = (0, 2, 3), epsilon: float = 1e-9) -> Data:
    """Unlike the others, it adds epsilon after the square root."""
    chosen = reduced_axes(x, axes)
    found = _moments(x, chosen, "normalize")
    deviation = np.sqrt(_with_axes(found.variance(), x, chosen))
    return cast(tensor(found.centred()) / (deviation + epsilon), dtype_of(x))


def centred(x: Data, axes: Data = None, *, keepdims: int = 1, **options: int) -> Data:
    """`x` less its mean, from the inputs and attributes of the ReduceMean node."""
    if not is_float(x):
        return x - reduce_mean(x, axes, **options)
    found = _moments(x, reduced_axes(x, axes, **options), "moments")
    return cast(tensor(found.centred()), dtype_of(x))


def variance(x: Data, axes: Data = None, *, keepdims: int = 1, **options: int) -> Data:
    """The mean of the squares of `centred`."""
    if not is_float(x):
        return reduce_mean(centred(x, axes, **options) ** 2, axes, keepdims=keepdims, **options)
    chosen = reduced_axes(x, axes, **options)
    found = tensor(_moments(x, chosen, "moments").variance())
    return cast(_with_axes(found, x, chosen) if keepdims else found, dtype_of(x))


def _standardized(x: Data, scale: Data, bias: Data, mean: Data, variance: Data, eps: float) -> Data:
    """By statistics that are given, as vectors along the channels like `scale` and `bias`."""
    scale, bias, mean, variance = (
        along(widened(each), min(1, x.ndim - 1), x.ndim) for each in (scale, bias, mean, variance)
    )
    factor = scale / np.sqrt(variance + eps)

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
        return _standardized(x, scale, bias, mean, variance, epsilon)
    found = _moments(x, (0, *range(2, x.ndim)), "batch_norm")
    running = [
        cast(widened(old) * momentum + tensor(new) * (1 - momentum), dtype_of(old))
        for old, new in ((mean, found.mean()), (variance, found.variance()))
    ]
    return found.normalized(_per_channel(scale, x), _per_channel(bias, x), eps=epsilon), *running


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
