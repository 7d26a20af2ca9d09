"""Undoes the detours that PyTorch takes to suit its own kernels, which would hinder fusion."""

from collections.abc import Sequence
from typing import Any

import torch
from torch.fx import Graph, Node
from torch.fx.experimental.symbolic_shapes import statically_known_true

from tensorsched.frontends.torch.nodes import example_of
from tensorsched.frontends.torch.operators.layers import affine, linear
from tensorsched.frontends.torch.tensors import order_of

aten = torch.ops.aten
_RESHAPES = aten.view.default, aten._unsafe_view.default


def rewrite(graph: Graph) -> None:
    for node in list(graph.nodes):
        if node.target in _RESHAPES:
            _unflatten_product(node)
        elif node.target is aten.as_strided.default:
            _put_in_memory_order(node)
        elif node.target is aten._assert_tensor_metadata.default:  # which capture has checked
            graph.erase_node(node)
    for node in list(graph.nodes):
        if node.target in (affine, aten.mm.default, aten.addmm.default) and not node.kwargs:
            _read_weight_in_place(node)


def _read_weight_in_place(product: Node) -> None:
    """A product with one row reads each weight once, so a copy in another order gains nothing.

    A language model's steps then need no weights beside those that are packed for its prompts.
    """
    args = product.args
    x, weight, *bias = (*args[1:], args[0]) if product.target is aten.addmm.default else args
    if weight.target is aten.t.default and example_of(weight).ndim == 2:
        source, rows = weight.args[0], example_of(x).shape[:-1]
        if _same(rows, [1] * len(rows)) and order_of(example_of(source)) is None:
            product.target, product.args = linear, (x, source, *bias)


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


def _put_in_memory_order(node: Node) -> None:
    """`as_strided` sees only its source's memory, and we see only a contiguous one's."""
    source = node.args[0]
    if order := order_of(example_of(source)):
        with node.graph.inserting_before(node):
            permuted = node.graph.call_function(aten.permute.default, (source, order))
        permuted.meta["val"] = example_of(source).permute(order)
        node.replace_input_with(source, permuted)
