"""Attention with its projections, masks, caches and rotary embeddings."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from tensorsched import ops
from tensorsched.errors import ComputeError
from tensorsched.frontends.onnx.operators.attention import attended, in_heads, joined_heads
from tensorsched.frontends.onnx.operators.indexing import gather
from tensorsched.frontends.onnx.operators.microsoft.fused import plus
from tensorsched.frontends.onnx.operators.microsoft.quantized import matmul_to_float
from tensorsched.frontends.onnx.operators.normalization import rms_norm
from tensorsched.frontends.onnx.operators.registry import operator
from tensorsched.frontends.onnx.operators.shapes import parts_of, reshaped
from tensorsched.frontends.onnx.values import (
    Data,
    Unsupported,
    cast,
    dtype_of,
    extents,
    scalar,
    tensor,
    widened,
)
from tensorsched.language import Value, compute
from tensorsched.language import functions as f
from tensorsched.language.sizes import at_least
from tensorsched.ops import checks
from tensorsched.ops.elements import within

# What is added to the scores of padding, unless the node says otherwise.
_MASKED = -10000.0


def _refuse(**features: object) -> None:
    """Each is an attribute that is not 0, or an input that is not left out."""
    for name, value in features.items():
        if value is not None and not (isinstance(value, int) and not value):
            raise Unsupported(f"{name} is not supported")


def _counting(count: int) -> Data:
    return tensor(compute(count, lambda i: i, name="positions"))


def _is_token(mask: Data, batch: int, queries: int, keys: int) -> Data:
    """Which keys are no padding, from lengths, from ends and starts, or from a mask of ones."""
    mask = tensor(mask)
    if mask.ndim == 4:
        return mask[:, :, keys - queries : keys, :keys] > 0
    if mask.ndim > 1:
        return (mask[:, None, None] if mask.ndim == 2 else mask[:, None]) > 0
    is_before_end = _counting(keys) < mask[:batch, None, None, None]
    if mask.shape[0] == batch:
        return is_before_end
    if mask.shape[0] != 2 * batch:
        raise Unsupported(
            f"a mask of the shape {mask.shape} is not supported for a batch of {batch}"
        )
    return is_before_end & (_counting(keys) >= mask[batch:, None, None, None])


def _multi_head(
    q: Data,
    k: Data,
    v: Data,
    mask: Data,
    bias: Data,
    *,
    unidirectional: int = 0,
    scale: float = 0.0,
    mask_filter_value: float = _MASKED,
) -> Data:
    """The operands are in heads, and any cached keys come before those of the queries' tokens."""
    (batch, _, queries, _), keys = q.shape, k.shape[2]
    added = None if bias is None else widened(tensor(bias))
    if mask is not None:
        is_token = _is_token(mask, batch, queries, keys)
        added = plus(np.where(is_token, np.float32(0), np.float32(mask_filter_value)), added)
    has_past = unidirectional and queries != keys
    if has_past:
        is_seen = _counting(keys) <= _counting(queries)[:, None] + (keys - queries)
        added = is_seen if added is None else np.where(is_seen, added, -math.inf)
    is_causal = bool(unidirectional) and not has_past
    return joined_heads(attended(q, k, v, added, is_causal=is_causal, scale=scale or None))


def _self_attention(
    project: Callable[[slice], Data],
    width: int,
    mask: Data,
    past: Data,
    bias: Data,
    *,
    num_heads: int,
    qkv_hidden_sizes: Sequence[int] = (),
    do_rotary: int = 0,
    rotary_embedding_dim: int = 0,
    past_present_share_buffer: int = 0,
    outputs: Sequence[str],
    **options: Any,
) -> Data:
    """`project` gives some columns of the projection. The three parts are three products."""
    _refuse(do_rotary=do_rotary, past_present_share_buffer=past_present_share_buffer)
    ends = np.cumsum([0, *(qkv_hidden_sizes or [width // 3] * 3)]).tolist()
    if len(ends) != 4 or ends[-1] != width:
        raise ComputeError(f"its weights' {width} columns do not make a query, a key and a value")
    q, k, v = (in_heads(project(slice(*ends[n : n + 2])), num_heads) for n in range(3))
    if past is not None:
        k, v = (np.concatenate([tensor(past)[n], x], 2) for n, x in enumerate((k, v)))
    y = _multi_head(q, k, v, mask, bias, **options)
    return (y, np.stack([k, v])) if any(outputs[1:]) else y


@operator("com.microsoft.Attention", note="no rotary embedding or shared cache")
def attention(
    x: Data,
    weights: Data,
    bias: Data = None,
    mask: Data = None,
    past: Data = None,
    attention_bias: Data = None,
    past_length: Data = None,
    *,
    outputs: Sequence[str],
    **options: Any,
) -> Data:
    def project(part: slice) -> Data:
        return plus(tensor(x) @ tensor(weights)[:, part], bias if bias is None else bias[part])

    width = weights.shape[1]
    return _self_attention(project, width, mask, past, attention_bias, outputs=outputs, **options)


@operator("com.microsoft.QAttention", note="no rotary embedding or shared cache")
def quantized_attention(
    x: Data,
    weights: Data,
    bias: Data,
    x_scale: Data,
    scale: Data,
    mask: Data = None,
    x_zero: Data = None,
    zero: Data = None,
    past: Data = None,
    /,
    *,
    outputs: Sequence[str],
    **options: Any,
) -> Data:
    def project(part: slice) -> Data:
        own = [y if y is None or y.size == 1 else y[part] for y in (scale, zero, bias)]
        return matmul_to_float(x, tensor(weights)[:, part], x_scale, own[0], x_zero, *own[1:])

    return _self_attention(project, weights.shape[1], mask, past, None, outputs=outputs, **options)


@operator("com.microsoft.MultiHeadAttention", note="no shared cache or output of scores")
def multi_head_attention(
    query: Data,
    key: Data = None,
    value: Data = None,
    bias: Data = None,
    mask: Data = None,
    attention_bias: Data = None,
    past_key: Data = None,
    past_value: Data = None,
    past_length: Data = None,
    cache_indirection: Data = None,
    *,
    num_heads: int,
    **options: Any,
) -> Data:
    _refuse(past_sequence_length=past_length, cache_indirection=cache_indirection)
    given = [tensor(x) for x in (query, key, value) if x is not None]
    if (packed := given[-1]).ndim == 5:  # (batch, tokens, heads, 2 or 3, width)
        parts = (packed[:, :, :, n] for n in range(packed.shape[3]))
        given[-1:] = [x.reshape(*x.shape[:2], x.shape[2] * x.shape[3]) for x in parts]
    if len(given) != 3:
        raise ComputeError("it needs a key and a value, apart or packed")
    if bias is not None:  # A key or a value that is in heads already has had its bias.
        width = given[0].shape[2]
        biases = parts_of(bias, [width, width, bias.shape[0] - 2 * width], 0)
        given = [x if x.ndim == 4 else x + own for x, own in zip(given, biases, strict=True)]
    q, k, v = (in_heads(x, num_heads) for x in given)
    if past_key is not None:
        k, v = np.concatenate([past_key, k], 2), np.concatenate([past_value, v], 2)
    return _multi_head(q, k, v, mask, attention_bias, **options), k, v


def _rotated(
    x: Data, positions: Data, cos: Data, sin: Data, interleaved: int, width: int = 0
) -> Data:
    """`x` is (batch, tokens, heads, width), and `positions` is (batch or 1, tokens)."""
    half = (width or 2 * cos.shape[1]) // 2
    if 2 * half > x.shape[3] or half > cos.shape[1]:
        raise ComputeError(f"tables of {cos.shape} cannot turn {2 * half} of {x.shape[3]} features")
    cos, sin = (
        widened(tensor(gather(table, positions)))[:, :, None, :half] for table in (cos, sin)
    )
    wide = widened(tensor(x))
    if interleaved:
        a, b = wide[..., 0 : 2 * half : 2], wide[..., 1 : 2 * half : 2]
    else:
        a, b = wide[..., :half], wide[..., half : 2 * half]
    pair = [a * cos - b * sin, b * cos + a * sin]
    parts = [np.stack(pair, -1).reshape(*x.shape[:3], 2 * half)] if interleaved else pair
    rest = [wide[..., 2 * half :]] if 2 * half < x.shape[3] else []
    return cast(np.concatenate([*parts, *rest], -1), dtype_of(x))


def _positions(ids: Data, tokens: int) -> Data:
    """One number is the position of the first token."""
    ids = tensor(ids)
    return ids if ids.ndim == 2 else (scalar(ids) + _counting(tokens))[None]


@operator("com.microsoft.RotaryEmbedding", note="no ragged batches")
def rotary_embedding(
    x: Data,
    position_ids: Data,
    cos: Data,
    sin: Data,
    *,
    interleaved: int = 0,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
    scale: float = 1.0,
    is_packed_batching: int = 0,
) -> Data:
    """ONNX Runtime makes no use of `scale` either."""
    _refuse(is_packed_batching=is_packed_batching)
    if x.ndim == 4:
        heads = tensor(x).swapaxes(1, 2)
    else:
        count = num_heads or x.shape[2] // (2 * cos.shape[1])
        heads = tensor(x).reshape(*x.shape[:2], count, x.shape[2] // count)
    positions = _positions(position_ids, heads.shape[1])
    y = _rotated(heads, positions, cos, sin, interleaved, rotary_embedding_dim)
    return y.swapaxes(1, 2) if x.ndim == 4 else reshaped(y, x.shape)


def _cache(past: Data, new: Data, starts: Data, length: int) -> Data:
    """Each sequence's old rows up to its start, then the new ones, and then zeros."""
    batch, heads, tokens, width = new.shape

    def element(b: Value, h: Value, j: Value, d: Value) -> Value:
        step = j - starts[b]
        fresh = f.where(step < tokens, new[b, h, within(step, tokens), d], 0)
        old = 0 if past is None else f.where(j < past.shape[2], past[b, h, j, d], 0)
        return f.where(step < 0, old, fresh)

    return tensor(compute((batch, heads, length, width), element, name="cache"))


def _unusual_attention(
    q: Data, k: Data, v: Data, *, attn_mask: Data, scale: float | None, cap: float, sink: Data
) -> Data:
    """With the scores bounded by `cap`, or one more score for each head, which has no value."""
    scores = widened(q) @ widened(k).mT * (scale or q.shape[-1] ** -0.5)
    scores = (cap * np.tanh(scores / cap) if cap else scores) + attn_mask
    sink = -math.inf if sink is None else widened(tensor(sink)).reshape(*q.shape[1:-2], 1, 1)
    peak = np.maximum(scores.max(-1, keepdims=True), sink)
    powers = np.exp(scores - peak)
    return powers @ v / (powers.sum(-1, keepdims=True) + np.exp(sink - peak))


@operator("com.microsoft.GroupQueryAttention", note="no quantised or sliding cache")
def group_query_attention(
    query: Data,
    key: Data,
    value: Data,
    past_key: Data,
    past_value: Data,
    last_positions: Data,
    total_length: Data,
    cos: Data = None,
    sin: Data = None,
    position_ids: Data = None,
    attention_bias: Data = None,
    head_sink: Data = None,
    k_scale: Data = None,
    v_scale: Data = None,
    q_norm: Data = None,
    k_norm: Data = None,
    query_lengths: Data = None,
    *,
    num_heads: int,
    kv_num_heads: int,
    scale: float = 0.0,
    causal: int = 1,
    local_window_size: int = -1,
    softcap: float = 0.0,
    smooth_softmax: int = 0,
    do_rotary: int = 0,
    rotary_interleaved: int = 0,
    qk_norm_epsilon: float = 1e-6,
    q_norm_epsilon: float = 0.0,
    k_norm_epsilon: float = 0.0,
    qk_output: int = 0,
    sliding_window_cache: int = 0,
    kv_cache_bit_width: int = 0,
    k_quant_type: str = "NONE",
    v_quant_type: str = "NONE",
) -> Data:
    """Sequences are padded on the right. `last_positions` says where each ends after this step."""
    _refuse(k_scale=k_scale, v_scale=v_scale, query_seqlens=query_lengths, qk_output=qk_output)
    _refuse(sliding_window_cache=sliding_window_cache)
    for kind in k_quant_type, v_quant_type:
        checks.choice(kind, ("NONE",), "the quantisation of the cache")
    batch, tokens, width = query.shape
    counts = num_heads, kv_num_heads, kv_num_heads
    if key is None:
        query, key, value = parts_of(query, [width // sum(counts) * n for n in counts], 2)
    q, k, v = (
        tensor(x).reshape(batch, tokens, n, x.shape[2] // n)
        for x, n in zip((query, key, value), counts, strict=True)
    )
    if q_norm is not None:
        q = rms_norm(q, q_norm, epsilon=q_norm_epsilon or qk_norm_epsilon)
        k = rms_norm(k, k_norm, epsilon=k_norm_epsilon or qk_norm_epsilon)
    # A first prompt starts at 0, although padding may make it end before the last new token.
    ends = cast(tensor(reshaped(last_positions, (batch,))), np.int64) + 1
    starts = np.maximum(ends - tokens, 0)
    positions = starts[:, None] + _counting(tokens)
    if do_rotary:
        turns = positions if position_ids is None else _positions(position_ids, tokens)
        q, k = (_rotated(x, turns, cos, sin, rotary_interleaved) for x in (q, k))
    (length,) = extents(total_length, "the total length")
    room = length if past_key is None else at_least(length, past_key.shape[2])
    k, v = (
        _cache(tensor(past), x.swapaxes(1, 2), starts, room)
        for past, x in ((past_key, k), (past_value, v))
    )
    keys, own = _counting(length), positions[:, None, :, None]
    is_seen = keys <= (own if causal else ends[:, None, None, None] - 1)
    if local_window_size >= 0:
        is_seen &= keys > own - local_window_size
    how: Callable[..., Any] = ops.attention
    if softcap or smooth_softmax > 0 or head_sink is not None:
        sink = (
            np.zeros(num_heads, np.float32)
            if smooth_softmax > 0 and head_sink is None
            else head_sink
        )
        how = partial(_unusual_attention, cap=softcap, sink=sink)
    if attention_bias is not None or how is not ops.attention:
        added = np.float32(0) if attention_bias is None else widened(attention_bias)[..., :length]
        is_seen = np.where(is_seen, added, -math.inf)
    used = _first(k, length), _first(v, length)
    return joined_heads(attended(q.swapaxes(1, 2), *used, is_seen, how, scale=scale or None)), k, v


def _first(cache: Data, length: int) -> Data:
    return tensor(
        compute((*cache.shape[:2], length, cache.shape[3]), lambda *i: cache[i], name="used")
    )
