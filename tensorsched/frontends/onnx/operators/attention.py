"""Attention. What `ops.attention` does not cover is left to the standard's definition."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tensorsched import ops
from tensorsched.frontends.onnx.operators.registry import operator
from tensorsched.frontends.onnx.operators.shapes import broadcast, reshaped
from tensorsched.frontends.onnx.program import Body
from tensorsched.frontends.onnx.values import (
    Data,
    cast,
    dtype_of,
    is_float,
    numpy_type,
    tensor,
    widened,
)


def in_heads(x: Data, count: int) -> Data:
    return (
        x
        if x.ndim == 4
        else x.reshape(*x.shape[:2], count, x.shape[2] // count).transpose(0, 2, 1, 3)
    )


def _in_groups(x: Data, count: int) -> Data:
    """With an axis for the key's heads, and one for the query's heads that share each."""
    count = min(count, x.shape[1])
    return tensor(reshaped(x, (x.shape[0], count, x.shape[1] // count, *x.shape[2:])))


def joined_heads(x: Data) -> Data:
    batch, heads, tokens, width = x.shape
    return tensor(x).transpose(0, 2, 1, 3).reshape(batch, tokens, heads * width)


def attended(
    q: Data, k: Data, v: Data, mask: Data, how: Callable[..., Any] = ops.attention, **options: Any
) -> Data:
    """Of operands with an axis of heads, of which the key and the value may have fewer."""
    operands = [
        q,
        k,
        v,
        mask if mask is None else reshaped(mask, (1,) * (4 - mask.ndim) + mask.shape),
    ]
    if q.shape[1] != k.shape[1]:
        operands = [x if x is None else _in_groups(x, k.shape[1]) for x in operands]
    *qkv, mask = map(tensor, operands)
    y = tensor(reshaped(how(*qkv, attn_mask=mask, **options), (*q.shape[:3], v.shape[3])))
    return cast(y, dtype_of(q))


@operator("Attention", is_partial=True)
def attention(
    query: Data,
    key: Data,
    value: Data,
    mask: Data = None,
    past_key: Data = None,
    past_value: Data = None,
    lengths: Data = None,
    *,
    is_causal: int = 0,
    scale: float | None = None,
    q_num_heads: int = 0,
    kv_num_heads: int = 0,
    qk_matmul_output_mode: int = 0,
    outputs: Sequence[str],
    **others: Any,
) -> Data:
    has_past = past_key is not None
    if others or any(outputs[3:]) or lengths is not None or (is_causal and has_past):
        return NotImplemented
    q = in_heads(query, q_num_heads)
    k, v = in_heads(key, kv_num_heads), in_heads(value, kv_num_heads)
    if has_past:
        k, v = np.concatenate([past_key, k], 2), np.concatenate([past_value, v], 2)
    if mask is not None and (
        mask.shape[-1:] != k.shape[2:3] or not (is_float(mask) or mask.dtype == "bool")
    ):
        return NotImplemented
    y = attended(q, k, v, mask, is_causal=bool(is_causal), scale=scale)
    return y if query.ndim == 4 else joined_heads(y), k, v


@operator("ai.onnx.preview.FlexAttention")
def flex_attention(
    query: Data,
    key: Data,
    value: Data,
    *,
    scale: float | None = None,
    softmax_precision: int = 0,
    score_mod: Body | None = None,
    prob_mod: Body | None = None,
) -> Data:
    def shared(x: Data) -> Data:
        shape = *x.shape[:2], query.shape[1] // x.shape[1], *x.shape[2:]
        return tensor(reshaped(broadcast(x[:, :, None], shape), (*query.shape[:2], *x.shape[2:])))

    scores = widened(query) @ widened(shared(key)).mT
    scores = scores * (query.shape[-1] ** -0.5 if scale is None else scale)
    scores = cast(scores, numpy_type(softmax_precision)) if softmax_precision else scores
    weights = ops.softmax(tensor(score_mod(scores)[0] if score_mod else scores))
    weights = prob_mod(weights)[0] if prob_mod else weights
    return cast(ops.matmul(tensor(weights), shared(value)), dtype_of(query))
