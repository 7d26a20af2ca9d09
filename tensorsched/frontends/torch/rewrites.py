"""Undoes the detours that PyTorch takes to suit its own kernels, which would hinder fusion."""

from collections.abc import Sequence
from typing import Any

import torch
from torch.fx import Graph, Node
from torch.fx.experimental.symbolic_shapes import statically_known_true

from tensorsched.frontends.torch.nodes import example_of
from tensorsched.frontends.torch.operators.layers import affine

aten = torch.ops.aten
_RESHAPES = aten.view.default, aten._unsafe_view.default


def rewrite(graph: Graph) -> None:
    for node in list(graph.nodes):
        if node.target in _RESHAPES:
            _unflatten_product(node)
        elif node.target is aten.as_strided.default and _moves_nothing(node):
            node.target, node.args, node.kwargs = aten.alias.default, node.args[:1], {}
        elif node.target is aten._assert_tensor_metadata.default:  # which capture has checked
            graph.erase_node(node)


def _same(first: Sequence[Any], second: Sequence[Any]) -> bool:
    pairs = zip(first, second, strict=False)
    return len(first) == len(second) and all(statically_known_true(a == b) for a, b in pairs)


def _unflatten_product(reshape: Node) -> None:
    """PyTorch merges the leading axes of a product's operands, and splits those of its result."""
    product, shape = reshape.args[0], example_of(reshape).shape
    if len(product.users) > 1 or product.kwargs:
        return
    if product.target in (aten.mm.default, aten.addmm.default):
        *bias, rows, weight = product.args
        source = _before_reshapes(rows, [*shape[:-1], example_of(rows).shape[-1]])
        if source is None or any(example_of(each).ndim > 1 for each in bias):
            return
        reshape.target, reshape.args = affine, (source, weight, *bias)
    elif product.target is aten.bmm.default and _same(shape[-2:], example_of(product).shape[1:]):
        sources = [_before_reshapes(x, shape[:-2] + example_of(x).shape[1:]) for x in product.args]
        if None in sources:
            return
        reshape.target, reshape.args = affine, tuple(sources)
    else:
        return
    reshape.graph.erase_node(product)


def _before_reshapes(node: Node, shape: Sequence[Any]) -> Node | None:
    while not _same(example_of(node).shape, shape):
        if node.target not in _RESHAPES:
            return None
        node = node.args[0]
    return node


def _moves_nothing(node: Node) -> bool:
    """Pooling restates the strides of axes that have one element."""
    old, new = example_of(node.args[0]), example_of(node)
    return _same([*old.shape, old.storage_offset()], [*new.shape, new.storage_offset()]) and all(
        _same([size], [1]) or _same([before], [after])
        for size, before, after in zip(old.shape, old.stride(), new.stride(), strict=True)
    )
