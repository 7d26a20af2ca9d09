"""Normalisations that are joined with the sum or the embeddings before them."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from tensorsched import ops
from tensorsched.errors import ComputeError
from tensorsched.frontends.onnx.operators import normalization
from tensorsched.frontends.onnx.operators.indexing import gather
from tensorsched.frontends.onnx.operators.microsoft.fused import on_channels_first, plus
from tensorsched.frontends.onnx.operators.quantized import dequantize
from tensorsched.frontends.onnx.operators.registry import operator
from tensorsched.frontends.onnx.values import Data, cast, dtype_of, tensor, widened
from tensorsched.language import compute

_EPSILON = 1e-12


def _inverse_root_mean_square(x: Data, axis: int, epsilon: float) -> Data:
    axes = tuple(range(axis % x.ndim, x.ndim))
    return 1 / np.sqrt(np.mean(np.square(widened(tensor(x))), axes, keepdims=True) + epsilon)


# ONNX Runtime puts this one in the standard's domain.
@operator("SimplifiedLayerNormalization")
def simplified_layer_norm(
    x: Data, scale: Data, *, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1
) -> Data:
    y = normalization.rms_norm(x, scale, axis=axis, epsilon=epsilon)
    return y, _inverse_root_mean_square(x, axis, epsilon)


@operator("com.microsoft.SkipLayerNormalization")
def skip_layer_norm(
    x: Data,
    skip: Data,
    scale: Data,
    shift: Data = None,
    bias: Data = None,
    *,
    epsilon: float = _EPSILON,
    outputs: Sequence[str],
) -> Data:
    total = plus(x, bias, skip)
    found = normalization.layer_norm(total, scale, shift, epsilon=epsilon, outputs=outputs[:3])
    return *(found if any(outputs[1:3]) else (found, None, None)), total


@operator("com.microsoft.SkipSimplifiedLayerNormalization")
def skip_simplified_layer_norm(
    x: Data, skip: Data, scale: Data, bias: Data = None, *, epsilon: float = _EPSILON
) -> Data:
    y, inverse = simplified_layer_norm(total := plus(x, bias, skip), scale, epsilon=epsilon)
    return y, np.zeros_like(inverse), inverse, total


def _embedded(rows: Sequence[Data], scale: Data, shift: Data, mask: Data, epsilon: float) -> Data:
    """The normalised sum of the rows, each sequence's length, and that sum itself."""
    total = plus(*(x if x is None else widened(x) for x in rows))
    y = normalization.layer_norm(total, scale, shift, epsilon=epsilon, outputs=())
    if mask is None:
        return y, compute(total.shape[:1], lambda _: np.int32(0), name="lengths"), total
    return y, np.sum(tensor(mask) == 1, 1, np.int32), total


def _first_rows(table: Data, ids: Data) -> Data:
    """A gather and no slice, so that a sequence which is too long raises an IndexError."""
    return gather(table, tensor(compute(ids.shape[1], lambda i: i, name="positions")))


@operator("com.microsoft.EmbedLayerNormalization")
def embed_layer_norm(
    ids: Data,
    segment_ids: Data,
    words: Data,
    positions: Data,
    segments: Data,
    scale: Data,
    shift: Data,
    mask: Data = None,
    position_ids: Data = None,
    *,
    epsilon: float = _EPSILON,
    mask_index_type: int = 1,
) -> Data:
    rows = [
        gather(words, ids),
        _first_rows(positions, ids) if position_ids is None else gather(positions, position_ids),
        None if segment_ids is None else gather(segments, segment_ids),
    ]
    y, lengths, total = _embedded(rows, scale, shift, mask, epsilon)
    if dtype_of(words).itemsize == 2:  # Its other inputs are integers or weights.
        return cast(tensor(y), dtype_of(words)), lengths, cast(total, dtype_of(words))
    return y, lengths, total


@operator("com.microsoft.QEmbedLayerNormalization")
def quantized_embed_layer_norm(
    ids: Data, segment_ids: Data, *others: Data, epsilon: float = _EPSILON
) -> Data:
    """`others` are three tables, a scale and a shift; the mask; their scales; their zero points."""
    if len(others) != 16:
        raise ComputeError(f"it takes 18 inputs, got {len(others) + 2}")
    words, positions, segments, scale, shift, mask = others[:6]
    picked = None if segment_ids is None else gather(segments, segment_ids)
    codes = gather(words, ids), _first_rows(positions, ids), picked, scale, shift
    *rows, scale, shift = (
        x if x is None else dequantize(x, step, zero)
        for x, step, zero in zip(codes, others[6:11], others[11:], strict=True)
    )
    return _embedded(rows, scale, shift, mask, epsilon)[:2]


@operator("com.microsoft.GroupNorm")
def group_norm(
    x: Data,
    scale: Data,
    shift: Data,
    *,
    groups: int,
    activation: int,
    channels_last: int = 1,
    epsilon: float = 1e-5,
) -> Data:
    def normalized(image: Data) -> Data:
        return normalization.group_norm(image, scale, shift, num_groups=groups, epsilon=epsilon)

    y = on_channels_first(normalized, x, channels_last)
    return ops.silu(tensor(y)) if activation else y


@operator("com.microsoft.SkipGroupNorm")
def skip_group_norm(
    x: Data, scale: Data, shift: Data, skip: Data, bias: Data = None, **options: Any
) -> Data:
    is_last = options.get("channels_last", 1)
    terms = [skip[:, None, None] if is_last and skip.ndim == 2 else skip, bias]
    if not is_last:
        terms = [y[..., None, None] if y is not None and y.ndim < 4 else y for y in terms]
    return group_norm(total := plus(x, *terms), scale, shift, **options), total
