"""Attention on a GPU as one operator of our own.

PyTorch would choose among several fused kernels there, each with its own padding, results and
backward operator. Ours has a body in PyTorch's own terms, in case a graph must leave it there.
"""

from typing import Any

import torch
from torch.nn import functional

from tensorsched.frontends.torch import training

ATTENTION = "tensorsched.attention"


def _attention(q: Any, k: Any, v: Any, mask: Any, is_causal: bool, scale: Any) -> Any:
    """It also gives the strides, which the rest of the graph may count on."""
    return functional.scaled_dot_product_attention(
        q, k, v, mask, is_causal=is_causal, scale=scale, enable_gqa=q.shape[1] != k.shape[1]
    )


def _save(ctx: Any, inputs: Any, output: Any) -> None:
    ctx.save_for_backward(*inputs[:4])
    ctx.options = inputs[4:]


def _backward(ctx: Any, g: Any) -> Any:
    gradients = torch.ops.tensorsched.attention_backward(g, *ctx.saved_tensors, *ctx.options)
    return *gradients, None, None, None


_whole = training.defined(
    ATTENTION,
    "(Tensor q, Tensor k, Tensor v, Tensor? mask, bool is_causal, float? scale) -> Tensor",
    _attention,
)
torch.library.register_autograd(_whole, _backward, setup_context=_save)


def attention_on_a_gpu(
    query: Any,
    key: Any,
    value: Any,
    attn_mask: Any = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Any:
    """For `scaled_dot_product_attention`'s arguments. None leaves the call to PyTorch."""
    if query.is_cuda and query.ndim == key.ndim == value.ndim == 3 and not enable_gqa:
        heads = query[None], key[None], value[None]
        found = attention_on_a_gpu(*heads, attn_mask, dropout_p, is_causal, scale=scale)
        return None if found is None else found[0].contiguous()
    if not query.is_cuda or dropout_p or any(x.ndim != 4 for x in (query, key, value)):
        return None
    learns_mask = attn_mask is not None and attn_mask.requires_grad
    is_regular = key.shape[1] == value.shape[1] and query.shape[0] == key.shape[0] == value.shape[0]
    if learns_mask or not is_regular or not (enable_gqa or query.shape[1] == key.shape[1]):
        return None
    return _whole(*map(_autocast, (query, key, value, attn_mask)), bool(is_causal), scale)


def _autocast(x: Any) -> Any:
    """What autocast would have done to an operand of PyTorch's own operator."""
    is_narrowed = x is not None and x.is_floating_point() and x.dtype is not torch.float64
    is_on = torch.is_autocast_enabled("cuda")
    return x.to(torch.get_autocast_dtype("cuda")) if is_narrowed and is_on else x
