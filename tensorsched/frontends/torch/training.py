"""The operators that stand for some of PyTorch's in a graph that needs gradients.

Two of its backward operators read results that only they need: a max pool's indices and attention's
row sums. Ours compute those again, so that the forward kernels stay fused and store neither. Each
also has a body in PyTorch's own terms, in case a graph must leave it there.

Dropout draws its mask from a key, which each call takes from PyTorch's generator.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.fx import Graph

from tensorsched.frontends.torch.devices import gpu_of

aten = torch.ops.aten
ATTENTION_BACKWARD, MAX_POOL_BACKWARD = (
    "tensorsched.attention_backward",
    "tensorsched.max_pool_backward",
)
DROPOUT, BERNOULLI = "tensorsched.dropout", "tensorsched.bernoulli"
_KEYS = 2**62


def defined(name: str, schema: str, body: Callable[..., Any]) -> Any:
    made = torch.library.custom_op(name.replace(".", "::"), body, mutates_args=(), schema=schema)
    made.register_fake(body)
    return getattr(torch.ops.tensorsched, name.partition(".")[2]).default


def _attention_backward(
    g: Any, q: Any, k: Any, v: Any, mask: Any, is_causal: bool, scale: Any
) -> Any:
    if not q.is_cpu:
        return _attention_backward_by_products(g, q, k, v, mask, is_causal, scale)
    options = {"attn_mask": mask, "scale": scale}
    found = aten._scaled_dot_product_flash_attention_for_cpu(q, k, v, 0.0, is_causal, **options)
    backward = aten._scaled_dot_product_flash_attention_for_cpu_backward
    return backward(g, q, k, v, *found, 0.0, is_causal, **options)


def _attention_backward_by_products(
    g: Any, q: Any, k: Any, v: Any, mask: Any, is_causal: bool, scale: Any
) -> Any:
    dtype, heads, scale = q.dtype, k.shape[1], q.shape[-1] ** -0.5 if scale is None else scale
    g, q, k, v = (x.to(torch.promote_types(dtype, torch.float32)) for x in (g, q, k, v))
    k, v = (x.repeat_interleave(q.shape[1] // heads, 1) for x in (k, v))
    scores = q @ k.mT * scale
    if is_causal:
        mask = scores.new_ones(scores.shape[-2:], dtype=torch.bool).tril()
    if mask is not None:
        scores = scores.where(mask, -math.inf) if mask.dtype is torch.bool else scores + mask
    weights, spread = aten._safe_softmax(scores, -1), g @ v.mT
    slopes = weights * (spread - (weights * spread).sum(-1, keepdim=True)) * scale
    shared = (x.unflatten(1, (heads, -1)).sum(2) for x in (slopes.mT @ q, weights.mT @ g))
    return tuple(x.to(dtype) for x in (slopes @ k, *shared))


def _max_pool_backward(g: Any, x: Any, rank: int, *window: Any) -> Any:
    _, indices = getattr(aten, f"max_pool{rank}d_with_indices")(x, *window)
    return getattr(aten, f"max_pool{rank}d_with_indices_backward")(g, x, *window, indices)


_ATTENTION_BACKWARD = defined(
    ATTENTION_BACKWARD,
    "(Tensor g, Tensor q, Tensor k, Tensor v, Tensor? mask, bool is_causal, float? scale)"
    " -> (Tensor, Tensor, Tensor)",
    _attention_backward,
)
_MAX_POOL_BACKWARD = defined(
    MAX_POOL_BACKWARD,
    "(Tensor g, Tensor x, int rank, int[] size, int[] stride, int[] padding, int[] dilation,"
    " bool ceil_mode) -> Tensor",
    _max_pool_backward,
)
_WITH_A_KEY = {
    aten.native_dropout.default: defined(
        DROPOUT,
        "(Tensor key, int number, Tensor x, float p, bool? train) -> (Tensor, Tensor)",
        lambda key, number, *args: aten.native_dropout(*args),
    ),
    aten.bernoulli.p: defined(
        BERNOULLI,
        "(Tensor key, int number, Tensor x, float p) -> Tensor",
        lambda key, number, *args: aten.bernoulli.p(*args),
    ),
}


def _without_row_sums(
    g: Any, q: Any, k: Any, v: Any, _: Any, __: Any, dropout: float, is_causal: bool, **options: Any
) -> Any:
    if dropout:
        return NotImplemented
    return _ATTENTION_BACKWARD(
        g, q, k, v, options.get("attn_mask"), is_causal, options.get("scale")
    )


def _without_indices(rank: int) -> Callable[..., Any]:
    return lambda g, x, *rest: _MAX_POOL_BACKWARD(g, x, rank, *rest[:-1])


DECOMPOSITIONS: dict[Any, Any] = {
    aten._scaled_dot_product_flash_attention_for_cpu_backward.default: _without_row_sums,
    aten.max_pool2d_with_indices_backward.default: _without_indices(2),
    aten.max_pool3d_with_indices_backward.default: _without_indices(3),
}


def give_a_key(graph: Graph) -> Callable[[], Sequence[Any]]:
    """Has the graph's dropouts read one more input. Gives what draws it, for one call."""
    random = [x for x in graph.nodes if x.target in _WITH_A_KEY and not x.kwargs]
    device = gpu_of(graph) or torch.device("cpu")
    random = [x for x in random if x.args[0].meta["val"].device == device]
    if not random:
        return tuple
    with graph.inserting_after(graph.find_nodes(op="placeholder")[-1]):
        key = graph.placeholder("random_key")
    key.meta["val"] = random[0].args[0].meta["val"].new_empty((), dtype=torch.int64)
    for number, node in enumerate(random):
        node.target, node.args = _WITH_A_KEY[node.target], (key, number, *node.args)
    return lambda: [torch.randint(_KEYS, (), device=device)]
