"""The backward operators of layers, each of which is the pullback of our own forward operator."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
import torch

from tensorsched import ops
from tensorsched.frontends.numpy.ufuncs import full
from tensorsched.frontends.torch import training
from tensorsched.frontends.torch.operators import layers
from tensorsched.frontends.torch.operators.table import Lowering, cast, lowering_of, lowers
from tensorsched.frontends.transforms.gradients import vjp
from tensorsched.ops.elements import working_type
from tensorsched.ops.pooling import first_maxima


def _forward(name: str) -> Lowering:
    """This looks the operator up late, since the modules enter theirs in any order."""

    def lowering(*args: Any, **options: Any) -> Any:
        found = lowering_of(getattr(torch.ops.aten, name).default)
        assert found is not None
        return found(*args, **options)

    return lowering


@lowers("convolution_backward")
def _convolution(dtype: str, g: Any, x: Any, weight: Any, _: Any, *rest: Any) -> Any:
    *geometry, wanted = rest
    found = vjp(lambda a, b: _forward("convolution")(dtype, a, b, None, *geometry), x, weight)[1](g)
    found = *found, np.sum(g, (0, *range(2, g.ndim)))
    return [each if is_wanted else None for each, is_wanted in zip(found, wanted, strict=True)]


@lowers(training.ATTENTION_BACKWARD)
def _attention(
    dtype: str, g: Any, q: Any, k: Any, v: Any, mask: Any, is_causal: bool, scale: Any
) -> Any:
    forward = _forward("_scaled_dot_product_flash_attention_for_cpu")
    options = {"is_causal": is_causal, "attn_mask": mask, "scale": scale}
    return vjp(lambda *given: forward(dtype, *given, **options)[0], q, k, v)[1](g)


@lowers(training.MAX_POOL_BACKWARD)
def _max_pool(dtype: str, g: Any, x: Any, rank: int, size: Any, stride: Any, *rest: Any) -> Any:
    """In PyTorch, the first of several equal maxima gets all of the gradient."""
    options = dict(zip(("padding", "dilation", "ceil_mode"), rest, strict=True))
    x = np.maximum(x, torch.finfo(getattr(torch, dtype)).min)  # so that padding never ties
    return vjp(lambda a: layers.pooled(first_maxima, rank, a, size, stride, **options), x)[1](g)[0]


def _of_one_operand(forward: Lowering, dtype: str, g: Any, x: Any, *rest: Any) -> Any:
    return vjp(lambda a: forward(dtype, a, *rest), x)[1](g)[0]


for _name in "avg_pool2d", "avg_pool3d", *(f"replication_pad{n}d" for n in (1, 2, 3)):
    lowers(f"{_name}_backward.default")(partial(_of_one_operand, _forward(_name)))


@lowers("_adaptive_avg_pool2d_backward.default")
def _adaptive_avg_pool(dtype: str, g: Any, x: Any) -> Any:
    return _of_one_operand(_forward("_adaptive_avg_pool2d"), dtype, g, x, g.shape[-2:])


@lowers(training.DROPOUT)
def _dropout(dtype: str, key: Any, number: int, x: Any, p: float, train: bool | None) -> Any:
    if train is False:
        return x, full(x.shape, True)
    is_kept = _drawn(key, number, x.shape) >= p
    scaled = cast(x, working_type(dtype)) * is_kept * (1 / (1 - p) if p < 1 else 0.0)
    return cast(scaled, dtype), is_kept


@lowers(training.BERNOULLI)
def _bernoulli(dtype: str, key: Any, number: int, x: Any, p: float) -> Any:
    return cast(_drawn(key, number, x.shape) < p, dtype)


def _drawn(key: Any, number: int, shape: Sequence[int]) -> Any:
    return ops.uniform((key, number), shape, name="dropout")
