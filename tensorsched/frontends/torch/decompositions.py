"""The operators that are written out in simpler ones, nearly all by PyTorch itself."""

import math
from collections.abc import Sequence
from functools import cache, partial
from typing import Any

import torch
from torch._decomp import _core_aten_decompositions_post_autograd, get_decompositions
from torch.nn import functional

from tensorsched.frontends.torch import training
from tensorsched.frontends.torch.operators import lowering_of
from tensorsched.frontends.torch.operators.table import fits
from tensorsched.frontends.torch.tensors import TYPE_NAMES

# Beyond those that PyTorch takes apart to reach its core set.
_MORE = """
    _adaptive_avg_pool2d _batch_norm_no_update _batch_norm_with_update_functional _euclidean_dist
    addmv adaptive_max_pool2d elu hardtanh linalg_vector_norm native_batch_norm
    upsample_nearest1d upsample_nearest2d upsample_nearest3d _upsample_nearest_exact1d
    _upsample_nearest_exact2d _upsample_nearest_exact3d
"""
# These decompositions mask by multiplying with 0, which an infinity turns into NaN.
_FAULTY = "multi_margin_loss multilabel_margin_loss_forward"
# These have lowerings too, for what their decompositions leave whole.
_ADAPTIVE_POOLS = "_adaptive_avg_pool2d adaptive_max_pool2d"
_KEYS_OF_EACH_SEQUENCE = 1  # a type of mask


@cache
def decompositions() -> dict[Any, Any]:
    """Random operators stay whole, so that a seed gives the numbers that it gives without us."""
    table = _core_aten_decompositions_post_autograd() | _named(_MORE)
    mends: dict[str, Any] = {
        "upsample_bicubic2d linspace logspace": _of_floats,
        "grid_sampler_2d": _grid_sample,
        _ADAPTIVE_POOLS: _of_fixed_images,
    }
    for names, mend in mends.items():
        table |= {key: partial(mend, function) for key, function in _named(names).items()}
    for operator in _named(_FAULTY):
        table.pop(operator, None)
    fused = {
        torch.ops.aten._native_multi_head_attention.default: _attention,
        torch.ops.aten._transformer_encoder_layer_fwd.default: _encoder_layer,
    }
    pools = _named(_ADAPTIVE_POOLS)
    ours = fused | training.DECOMPOSITIONS
    return ours | {
        operator: partial(_if_numbers_fit, operator, function)
        for operator, function in table.items()
        if (lowering_of(operator) is None or operator in pools)
        and operator not in ours
        and torch.Tag.nondeterministic_seeded not in operator.tags
    }


def _named(names: str) -> dict[Any, Any]:
    return dict(get_decompositions([getattr(torch.ops.aten, name) for name in names.split()]))


def _of_floats(decomposition: Any, *args: Any, **kwargs: Any) -> Any:
    """For integers, PyTorch's kernels round at other steps than these decompositions do."""
    dtype = kwargs.get("dtype") or getattr(args[0], "dtype", torch.float32)
    return decomposition(*args, **kwargs) if dtype.is_floating_point else NotImplemented


def _of_fixed_images(decomposition: Any, x: Any, size: Sequence[Any], **kwargs: Any) -> Any:
    """These ask whether the windows are even, and Dynamo would capture again for each answer."""
    is_fixed = all(isinstance(each, int) for each in (*x.shape[-2:], *size))
    return decomposition(x, size, **kwargs) if is_fixed else NotImplemented


def _grid_sample(decomposition: Any, x: Any, grid: Any, *args: Any, **kwargs: Any) -> Any:
    """PyTorch's decomposition reads the first pixel, times 0, for every point outside the image.

    A NaN there would spread to all of those, so that pixel's share is added apart.
    """
    height, width = x.shape[2:]
    wide = x.to(torch.promote_types(x.dtype, torch.float32))
    grid = grid.to(wide.dtype)
    is_first = (torch.arange(height * width, device=x.device) == 0).view(height, width)
    marked = is_first.to(wide.dtype).expand(x.shape[0], 1, height, width)
    share = decomposition(marked, grid, *args, **kwargs)
    others = decomposition(wide.masked_fill(is_first, 0), grid, *args, **kwargs)
    return others.where(share == 0, others + share * wide[..., :1, :1]).to(x.dtype)


def _if_numbers_fit(operator: Any, decomposition: Any, *args: Any, **kwargs: Any) -> Any:
    """A decomposition would wrap a number that the kernel refuses, so the operator stays whole."""
    if args and getattr(args[0], "dtype", None) in TYPE_NAMES:
        parameters = operator._schema.arguments
        given = dict(zip((each.name for each in parameters), args, strict=False)) | kwargs
        numbers = [given.get(x.name) for x in parameters if isinstance(x.type, torch.NumberType)]
        if not all(fits(each, args[0].dtype) for each in numbers):
            return NotImplemented
    return decomposition(*args, **kwargs)


def _attention(
    query: Any,
    key: Any,
    value: Any,
    width: int,
    heads: int,
    in_weight: Any,
    in_bias: Any,
    out_weight: Any,
    out_bias: Any,
    mask: Any = None,
    need_weights: bool = True,
    average_weights: bool = True,
    mask_type: int | None = None,
) -> tuple[Any, Any]:
    """What `nn.MultiheadAttention` calls for inference. All that is not 0 in a mask hides a key."""
    projections = zip((query, key, value), in_weight.chunk(3), in_bias.chunk(3), strict=True)
    query, key, value = (
        functional.linear(*each).unflatten(-1, (heads, -1)).transpose(1, 2) for each in projections
    )
    scores = query @ key.mT * (width // heads) ** -0.5
    if mask is not None:
        hidden = mask[:, None, None] if mask_type == _KEYS_OF_EACH_SEQUENCE else mask
        scores = scores.masked_fill(hidden.bool(), -math.inf)
    weights = scores.softmax(-1)
    result = functional.linear((weights @ value).transpose(1, 2).flatten(2), out_weight, out_bias)
    if not need_weights:
        return result, result.new_empty(0)
    return result, weights.mean(1) if average_weights else weights


def _encoder_layer(x: Any, width: int, heads: int, *others: Any) -> Any:
    """What `nn.TransformerEncoderLayer` calls for inference."""
    projections, (use_gelu, norm_first, eps) = others[:4], others[4:7]
    norms, up, down = (others[7:9], others[9:11]), others[11:13], others[13:15]
    masking = dict(zip(("mask", "mask_type"), others[15:], strict=False), need_weights=False)
    activation = functional.gelu if use_gelu else functional.relu

    def attended(y: Any) -> Any:
        return _attention(y, y, y, width, heads, *projections, **masking)[0]

    def widened(y: Any) -> Any:
        return functional.linear(activation(functional.linear(y, *up)), *down)

    for block, (weight, bias) in zip((attended, widened), norms, strict=True):
        if norm_first:
            x = x + block(functional.layer_norm(x, (width,), weight, bias, eps))
        else:
            x = functional.layer_norm(x + block(x), (width,), weight, bias, eps)
    return x.contiguous()
