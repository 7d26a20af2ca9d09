"""Chooses which of a graph's weights become constants, and which are passed like any input."""

from collections.abc import Sequence
from typing import Any

import torch
from torch.fx import Graph, Node

from tensorsched.frontends.torch.nodes import WEIGHT, example_of
from tensorsched.frontends.torch.operators.layers import affine
from tensorsched.frontends.torch.tensors import is_dense
from tensorsched.frontends.torch.weights import SMALL_BYTES

aten = torch.ops.aten
_PRODUCTS = affine, aten.mm, aten.addmm, aten.bmm, aten.baddbmm, aten.mv, aten.convolution


def constant_positions(graph: Graph, values: Sequence[Any]) -> list[int]:
    """A large constant needs a tripwire, so it must have something to gain.

    A table is read in place either way. A buffer may be resized, which PyTorch cannot do under a
    tripwire, so it gets one only where it would otherwise be packed in every call.
    """
    inputs, packed = graph.find_nodes(op="placeholder"), _packed(graph)

    def gains(node: Node, value: Any) -> bool:
        # A file may leave a weight at an odd address. As an argument, each call would copy it.
        is_misaligned = value.const_data_ptr() % value.element_size()
        if value.nbytes <= SMALL_BYTES or node in packed or is_misaligned:
            return True
        is_table = all(user.target is aten.embedding.default for user in node.users)
        return type(value) is torch.nn.Parameter and not is_table

    return [n for n, x in enumerate(inputs) if can_be_constant(x) and gains(x, values[n])]


def can_be_constant(node: Node) -> bool:
    value = example_of(node)
    if not node.meta.get(WEIGHT, False) or not isinstance(value, torch.Tensor) or value.is_neg():
        return False
    return all(isinstance(size, int) for size in value.shape) and is_dense(value)


def _packed(graph: Graph) -> set[Node]:
    """The nodes that depend only on weights, and from which an operand of a product is made."""
    steady: dict[Node, None] = {}
    for node in graph.nodes:
        if node.op == "placeholder":
            is_steady = can_be_constant(node)
        else:
            is_steady = all(each in steady for each in node.all_input_nodes)
        if is_steady:
            steady[node] = None
    packed: set[Node] = set()
    for node in reversed(steady):
        if any(user in packed or _is_product(user) for user in node.users):
            packed.add(node)
    return packed


def _is_product(node: Node) -> bool:
    return getattr(node.target, "overloadpacket", node.target) in _PRODUCTS
