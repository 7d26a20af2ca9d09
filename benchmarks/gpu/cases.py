"""What is timed on a GPU, the most telling first, and the aims as shares of PyTorch's speed."""

import functools
from dataclasses import dataclass
from typing import Any

import numpy as np

from benchmarks.cases import GPU_SUITE
from benchmarks.families.base import Array, Case, Way, Ways, mismatch
from benchmarks.families.contractions import Attention, Matmul

# Two roundings to float16, of softmax weights and of the result, with room to spare.
_FLOAT16_ERROR = 4e-3


class InFloat16(Case):
    """Operands and result are float16, as they are in PyTorch, and sums are float32."""

    @property
    def dtypes(self) -> dict[str, str]:
        return dict.fromkeys(self.shapes, "float16")

    @property
    def result_dtype(self) -> str:
        return "float16"

    def operands(self) -> dict[str, Array]:
        wide = super().operands()
        return {name: a.astype(np.float16).astype(np.float32) for name, a in wide.items()}


class HalfMatmul(InFloat16, Matmul):
    pass


@dataclass(frozen=True)
class HalfAttention(InFloat16, Attention):
    is_causal: bool = False

    def define(self, q: Any, k: Any, v: Any) -> Any:
        from tensorsched import ops

        return ops.attention(q, k, v, is_causal=self.is_causal)

    def numpy(self, q: Array, k: Array, v: Array) -> Ways:
        hidden = np.triu(np.full((self.tokens, self.tokens), -np.inf if self.is_causal else 0), 1)

        def attend(q: Array, k: Array, v: Array) -> Array:
            scores = q @ k.T * self.width**-0.5 + hidden
            weights = np.exp(scores - scores.max(-1, keepdims=True))
            return np.asarray(weights @ v / weights.sum(-1, keepdims=True))

        def by_heads(q: Array, k: Array, v: Array) -> Array:
            return np.stack([*map(attend, q[0], k[0], v[0])])[None]

        yield Way("by heads", by_heads, [q, k, v])

    def torch(self, q: Array, k: Array, v: Array) -> Ways:
        from torch.nn.functional import scaled_dot_product_attention

        fused = functools.partial(scaled_dot_product_attention, is_causal=self.is_causal)
        yield Way("scaled_dot_product_attention", fused, [q, k, v])


CASES: dict[str, Case] = {
    "half_matmul_4096": HalfMatmul(4096, 4096, 4096),
    "half_attention_64": HalfAttention(heads=32, tokens=2048, width=64),
    "half_causal_128": HalfAttention(heads=32, tokens=2048, width=128, is_causal=True),
    "matmul_4096": Matmul(4096, 4096, 4096),
    "half_matmul_ffn": HalfMatmul(2048, 3072, 768),
    "half_attention_128": HalfAttention(heads=32, tokens=2048, width=128),
    "half_causal_64": HalfAttention(heads=32, tokens=2048, width=64, is_causal=True),
    **GPU_SUITE,
}
_FUSED = "conv_stem", "conv_56", "conv_14", "conv_1x1", "dense_gelu", "add_layernorm", "blur"
AIMS = {
    **{name: 0.9 for name in CASES if name.startswith("matmul")},
    **{name: 0.85 for name in CASES if name.startswith(("half_matmul", "matmul_float16"))},
    **{name: 0.8 for name, case in CASES.items() if isinstance(case, Attention)},
    **dict.fromkeys(_FUSED, 1.3),
}


def problem_with(case: Case, result: Array, reference: Array) -> str | None:
    """Why our result is not the answer, or None if it is."""
    if (case.result_dtype, result.dtype, result.shape) != ("float16", "float16", reference.shape):
        return mismatch(result, reference, case.result_dtype)
    error = relative_error(result, reference)
    return None if error <= _FLOAT16_ERROR else f"differs from float64 by a relative {error:.2g}"


def relative_error(result: Array, reference: Array) -> float:
    """Cancellation leaves a small element with the absolute error of typical ones. In causal
    attention those are far larger in the first rows, so each row has its own."""
    squares = np.square(np.atleast_1d(reference))
    typical = np.sqrt(np.maximum(squares.mean(-1, keepdims=True), squares.mean()))
    return float(np.max(np.abs(result - reference) / (np.abs(reference) + typical)))
