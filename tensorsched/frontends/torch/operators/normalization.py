"""Variances and normalisations, all of which stand on `ops.normalization`."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from tensorsched import ops
from tensorsched.frontends.numpy.ufuncs import mapped
from tensorsched.frontends.torch.composites import RMS_NORM
from tensorsched.frontends.torch.operators.table import cast, lowers
from tensorsched.ops.elements import working_type
from tensorsched.ops.normalization import Moments, moments, rms_normalized


def _spread(
    is_root: bool,
    has_mean: bool,
    to: str,
    x: Any,
    dim: Sequence[int] | None = None,
    *,
    correction: Any = None,
    keepdim: bool = False,
) -> Any:
    """A variance or its root, alone or with the mean."""
    axes = sorted(n % x.ndim for n in dim) if dim and x.ndim else range(x.ndim)
    # A deviation may fit in float32 although its square does not. PyTorch works in float64.
    found = moments(cast(x, "float64") if is_root else x, axes, name="std" if is_root else "var")
    variance: Any = found.variance(correction=1 if correction is None else correction)
    results: list[Any] = [np.sqrt(variance) if is_root else variance]
    results += [found.mean()] if has_mean else []
    results = [cast(np.expand_dims(each, tuple(axes)) if keepdim else each, to) for each in results]
    return results if has_mean else results[0]


for _name in "var", "std", "var_mean", "std_mean":
    lowers(f"{_name}.correction")(partial(_spread, "std" in _name, "mean" in _name))


def _for_channels(vector: Any, x: Any) -> Any:
    """One number for each channel, in the shape that broadcasts to `x`."""
    return None if vector is None else vector.reshape(-1, *[1] * (x.ndim - 2))


@lowers("native_layer_norm")
def _layer_norm(_: str, x: Any, shape: Sequence[int], weight: Any, bias: Any, eps: float) -> Any:
    axes = tuple(range(x.ndim - len(shape), x.ndim))
    found = moments(x, axes, name="layer_norm")
    statistics = (np.expand_dims(each, axes) for each in _for_gradients(found, eps))
    return [found.normalized(weight, bias, eps=eps), *statistics]


def _for_gradients(found: Moments, eps: float) -> list[Any]:
    return [found.mean(), found.inverse_deviation(eps)]


@lowers(RMS_NORM)
def _rms_norm(_: str, x: Any, shape: Sequence[int], weight: Any, eps: float | None) -> Any:
    eps = float(np.finfo(working_type(x.dtype)).eps) if eps is None else eps
    return rms_normalized(x, range(x.ndim - len(shape), x.ndim), weight, eps=eps, name="rms_norm")


@lowers("native_group_norm")
def _group_norm(
    _: str,
    x: Any,
    weight: Any,
    bias: Any,
    batch: int,
    channels: int,
    pixels: int,
    groups: int,
    eps: float,
) -> Any:
    split = groups, channels // groups
    grouped = x.reshape(batch, *split, *x.shape[2:])
    weight, bias = (
        None if each is None else each.reshape(*split, *[1] * (x.ndim - 2))
        for each in (weight, bias)
    )
    found = moments(grouped, range(2, grouped.ndim), name="group_norm")
    return [
        ops.reshape(found.normalized(weight, bias, eps=eps), x.shape),
        *_for_gradients(found, eps),
    ]


@lowers("_native_batch_norm_legit_no_training")
def _frozen_batch_norm(
    dtype: str, x: Any, weight: Any, bias: Any, mean: Any, variance: Any, _: float, eps: float
) -> Any:
    """A scale and a shift, which the graph's passes fold into the weights before them."""
    work = working_type(dtype)
    deviation = np.sqrt(cast(variance, work) + eps)
    scale = (1 if weight is None else cast(weight, work)) / deviation
    shift = (0 if bias is None else cast(bias, work)) - cast(mean, work) * scale
    channels = _for_channels(scale, x), _for_channels(shift, x)
    result = mapped("batch_norm", lambda v, a, b: (v * a + b).astype(dtype), x, *channels)
    return [result, mean, 1 / deviation]


@lowers("_native_batch_norm_legit_functional")
def _batch_norm(
    dtype: str,
    x: Any,
    weight: Any,
    bias: Any,
    mean: Any,
    variance: Any,
    training: bool,
    momentum: float,
    eps: float,
) -> Any:
    """The last two results are the new running statistics. Those between are for gradients."""
    if not training:
        (result,) = _frozen_batch_norm(dtype, x, weight, bias, mean, variance, momentum, eps)
        return [result, None, None, *(cast(each, working_type(dtype)) for each in (mean, variance))]
    found = moments(x, [0, *range(2, x.ndim)], name="batch_norm")
    result = found.normalized(_for_channels(weight, x), _for_channels(bias, x), eps=eps)
    if mean is None:
        return [result, *_for_gradients(found, eps)]

    def updated(old: Any, new: Any) -> Any:
        return momentum * new + (1 - momentum) * cast(old, new.dtype)

    running = updated(mean, found.mean()), updated(variance, found.variance(correction=1))
    return [result, *_for_gradients(found, eps), *running]


@lowers("_native_batch_norm_legit.no_stats")
def _batch_norm_without_statistics(dtype: str, x: Any, weight: Any, bias: Any, *rest: Any) -> Any:
    """An instance norm also comes here, with its batch among the channels."""
    return _batch_norm(dtype, x, weight, bias, None, None, *rest)
