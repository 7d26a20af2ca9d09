"""What can be told of a node of an ATen graph before anything runs."""

import operator
import os
import re
from typing import Any

import torch
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import has_free_unbacked_symbols, statically_known_true

from tensorsched.frontends.torch.arithmetic import Formula, is_traced
from tensorsched.frontends.torch.devices import wrong_device
from tensorsched.frontends.torch.operators import lowering_of
from tensorsched.frontends.torch.tensors import TYPE_NAMES, is_dense, order_of

# The key in an input's `meta` that says whether it is expected to stay the same between calls.
WEIGHT = "tensorsched.weight"
# The key in a result's `meta` that has the name of the input in whose memory it may be made.
REPLACES = "tensorsched.replaces"

_FRAME = re.compile(r'File "(.*)", line (\d+)')


def example_of(node: Node) -> Any:
    """A tensor with no data that stands for the node's value; a number; or a list of those."""
    return node.meta.get("val")


def examples_of(node: Node) -> list[Any]:
    value = example_of(node)
    return list(value) if isinstance(value, list | tuple) else [value]


def maker_of(node: Node) -> Node:
    """The operator whose result it is, or one of whose results."""
    return maker_of(node.args[0]) if node.target is operator.getitem else node


def name_of(node: Node) -> str:
    return str(
        getattr(node.target, "overloadpacket", getattr(node.target, "__name__", node.target))
    )


def line_of(node: Node) -> str:
    """Where the model calls it."""
    frames = _FRAME.findall(node.meta.get("stack_trace") or "")
    return f"{os.path.basename(frames[-1][0])}:{frames[-1][1]}" if frames else ""


def is_arithmetic(node: Node) -> bool:
    """Whether it works a number out of sizes and other numbers alone."""
    return is_traced(node) or is_formula(node)


def is_formula(node: Node) -> bool:
    return isinstance(node.target, Formula)


def is_view(node: Node) -> bool:
    target = maker_of(node).target
    return getattr(target, "is_view", False) or target is torch.ops.aten._unsafe_view.default


def bodies_of(node: Node) -> list[Any]:
    """The graphs of a branch or a loop."""
    if node.target not in (torch.ops.higher_order.cond, torch.ops.higher_order.while_loop):
        return []
    names = [x.target for x in node.all_input_nodes if x.op == "get_attr"]
    found = [operator.attrgetter(name)(node.graph.owning_module) for name in names]
    return [each for each in found if isinstance(each, torch.fx.GraphModule)]


def obstacle(node: Node, gpu: Any) -> str | None:
    """Why an operator cannot be ours, whatever the sizes are, in a graph that runs on `gpu`."""
    if gpu is not None and bodies_of(node):
        return "a GPU's code has no control flow"
    for inner in (
        x for body in bodies_of(node) for x in body.graph.nodes if x.op == "call_function"
    ):
        if inner.target is not operator.getitem and (reason := obstacle(inner, gpu)):
            return f"of {name_of(inner)} inside it, {reason}"
    if lowering_of(node.target) is None and not is_arithmetic(node) and not bodies_of(node):
        return "it is not supported"
    if node.target is torch.ops.aten.as_strided.default and not _has_known_memory(*node.args):
        return "it depends on where a tensor lies in memory"
    for value in (value for each in (*node.all_input_nodes, node) for value in examples_of(each)):
        if isinstance(value, torch.Tensor):
            if reason := wrong_device(node, value, gpu):
                return reason
            if value.layout != torch.strided:
                return f"a tensor is {value.layout}"
            if value.dtype not in TYPE_NAMES:
                return f"a tensor holds {value.dtype}"
        if value is not None and has_free_unbacked_symbols(value):
            return "a size or a number depends on data"
    return None


def _has_known_memory(source: Node, size: Any, stride: Any, offset: Any = None) -> bool:
    """An offset counts from the start of the storage, and an input may lie anywhere in that."""
    value = example_of(source)
    while source.target is torch.ops.aten.permute.default:
        source = source.args[0]
    is_whole = source.op == "call_function" and not is_view(source)
    is_placed = offset is None or (is_whole and statically_known_true(value.storage_offset() == 0))
    return is_placed and is_dense(value) and order_of(value) is None
