"""Moves a slice ahead of the layers that treat each row alone, so that no unused row is computed.

A classifier reads one token of each sequence, and so needs only that token's row of its last layer:

    norm(x + linear(x))[:, 0]         becomes         norm(x[:, :1] + linear(x[:, :1]))[:, 0]

This runs on Dynamo's graph, before AOTAutograd, so that the backward pass shrinks too. Afterwards
the cotangent of the unused rows would be a matrix of zeros like any other.
"""

import math
from collections import defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch.fx import GraphModule, Node, map_arg
from torch.fx.experimental.symbolic_shapes import statically_known_true

_ELEMENTWISE = (
    *("add", "sub", "mul", "div", "truediv", "neg", "pow", "square", "sqrt", "rsqrt", "exp", "erf"),
    *("tanh", "sigmoid", "gelu", "relu", "silu", "leaky_relu", "where", "masked_fill", "clamp"),
)
_COPIES = "to", "float", "type_as", "contiguous", "clone"
_PRODUCTS = "linear", "matmul"
_OWN_MODULES = "torch", "torch._C._nn", "torch.nn.functional", "_operator"

# For each argument that is cut, by its position or its keyword, the axis, counted from the end.
_Axes = dict[int | str, int]


class _Cut(NamedTuple):
    """The part of a tensor that is needed. `axis` counts from the end, as broadcasting does, and
    `position` from the start."""

    axis: int
    position: int
    rows: slice


def skip_unused_rows(module: GraphModule) -> None:
    for node in [*module.graph.nodes]:
        if (cut := _cut_by(node)) is None:
            continue
        shrunk = _shrinkable(node, cut)
        # Fusion already skips the unused rows of cheaper operators.
        if any(_name(each) in _PRODUCTS for each in shrunk):
            _shrink(shrunk, cut.rows)
            _index_what_is_left(node, cut)
            module.recompile()


def _name(node: Node) -> str:
    """It is empty unless the node calls a function or a method of PyTorch's."""
    if node.op == "call_method":
        return str(node.target)
    is_own = node.op == "call_function" and getattr(node.target, "__module__", "") in _OWN_MODULES
    return getattr(node.target, "__name__", "") if is_own else ""


def _example(node: Any) -> Any:
    """The tensor that stands for a node's value, or None if it is no plain one or is written to."""
    x = node.meta.get("example_value") if isinstance(node, Node) else None
    is_plain = isinstance(x, torch._subclasses.FakeTensor) and x.layout == torch.strided
    return x if x is not None and is_plain and not x.is_inference() and not x._version else None


def _argument(node: Node, position: int, keyword: str, default: Any = None) -> Any:
    return node.args[position] if position < len(node.args) else node.kwargs.get(keyword, default)


def _cut_by(node: Node) -> _Cut | None:
    """If the node indexes a tensor by numbers and slices, the first axis that it shortens."""
    if _name(node) != "getitem" or (x := _example(node.args[0])) is None:
        return None
    if len(node.args[0].users) > 1 or (y := _example(node)) is None or not _has_elements(y.shape):
        return None
    # The slice's strides will change, so nothing may see them.
    results = [_example(user) for user in node.users]
    if any(each is None or torch._C._is_alias_of(x, each) for each in results):
        return None
    for axis, key in enumerate(_keys(node), -x.ndim):
        rows = slice(key, key + 1 or None) if type(key) is int else key
        if not isinstance(rows, slice):
            break
        count = _length(rows)
        if count > 0 and statically_known_true(count < x.shape[axis]):
            return _Cut(axis, axis + x.ndim, rows)
    return None


def _keys(node: Node) -> list[Any]:
    return [*node.args[1]] if isinstance(node.args[1], tuple) else [node.args[1]]


def _length(rows: slice) -> int:
    """The most elements that a slice can have, or 0 if that depends on the extent."""
    start, stop = rows.start or 0, rows.stop or 0
    if type(start) is not int or type(stop) is not int or rows.step is not None or rows.stop == 0:
        return 0
    return 0 if start < 0 < stop else stop - start


def _shrinkable(last: Node, cut: _Cut) -> dict[Node, tuple[int, _Axes]]:
    """The nodes of which only the cut is read, each with its own axis and its arguments' axes."""
    reads = defaultdict[Node, dict[Node, set[int | None]]](dict)
    reads[last.args[0]][last], found = {cut.axis}, {}
    for node in reversed(last.graph.nodes):
        if node not in reads or len(reads[node]) < len(node.users):
            continue
        axis, *others = set().union(*reads[node].values())
        if others or axis is None or not (axes := _argument_axes(node, axis)):
            continue
        found[node] = axis, axes
        for key, argument in (*enumerate(node.args), *node.kwargs.items()):
            operands: list[Node] = []
            map_arg(argument, operands.append)
            for each in operands:
                reads[each].setdefault(node, set()).add(axes.get(key))
    return found


def _argument_axes(node: Node, axis: int) -> _Axes:
    """Where to cut the arguments to get a cut of the result. It is empty if that cannot be done."""
    known = {x: x.meta.get("example_value") for x in node.all_input_nodes}
    tensors = [x for x, value in known.items() if value is None or torch.is_tensor(value)]
    if any(_example(x) is None for x in (node, *tensors)) or not node.args:
        return {}
    given = dict((*enumerate(node.args), *node.kwargs.items()))
    return {
        key: own
        for key, own in _rule(node, axis).items()
        if (x := _example(given.get(key))) is not None and not _is_broadcast(x, own)
    }


def _is_broadcast(x: Any, axis: int) -> bool:
    return bool(x.ndim < -axis or statically_known_true(x.shape[axis] == 1))


def _rule(node: Node, axis: int) -> _Axes:
    name, x, y = _name(node), _example(node.args[0]), _example(node)
    if name in _ELEMENTWISE:
        return dict.fromkeys([*range(len(node.args)), *node.kwargs], axis)
    if x is None:
        return {}
    if name == "transpose" and len(node.args) == 3:
        a, b = (_from_the_end(each, x) for each in node.args[1:])
        return {0: {a: b, b: a}.get(axis, axis)} if a and b else {}
    if name in ("view", "reshape") and not node.kwargs and _has_a_shape(node):
        same = [n for n in range(-x.ndim, 0) if _is_same_axis(x.shape, n, y.shape, axis)]
        return {0: same[0]} if same else {}
    if name == "scaled_dot_product_attention":
        is_plain = not _argument(node, 5, "is_causal") and _may_drop(node, 4, "dropout_p", 0)
        return {0: axis, 3: axis, "attn_mask": axis} if axis == -2 and is_plain else {}
    return {0: axis} if _treats_rows_alone(node, axis, x) else {}


def _treats_rows_alone(node: Node, axis: int, x: Any) -> bool:
    """Whether each row of the result is made from that row of `x`, and from no other."""
    match _name(node):
        case "linear":
            weight, bias = (_example(_argument(node, *y)) for y in ((1, "weight"), (2, "bias")))
            return axis < -1 and weight.ndim == 2 and (bias is None or bias.ndim < 2)
        case "matmul":
            return axis == -2 and _example(_argument(node, 1, "other")).ndim > 1 and x.ndim > 1
        case "layer_norm" | "rms_norm":
            shape = _argument(node, 1, "normalized_shape")
            return isinstance(shape, Sequence) and axis < -len(shape)
        case "softmax" | "log_softmax" | "mean" | "sum":
            along = _from_the_end(_argument(node, 1, "dim"), x)
            return along not in (0, axis) and _example(node).ndim == x.ndim
        case "dropout":
            return not _argument(node, 2, "training", True) or _may_drop(node, 1, "p", 0.5)
        case name:
            return name in _COPIES


def _from_the_end(axis: Any, x: Any) -> int:
    """It is 0 if the axis is not one plain number."""
    return int(axis % x.ndim - x.ndim) if type(axis) is int else 0


def _has_a_shape(view: Node) -> bool:
    """`view` also takes a type."""
    return not isinstance(view.args[1], torch.dtype)


def _may_drop(node: Node, *rate: Any) -> bool:
    """Only in a graph that needs gradients may dropout's masks differ from eager PyTorch's."""
    return bool(_argument(node, *rate) == 0 or _example(node).requires_grad)


def _is_same_axis(old: Sequence[Any], old_axis: int, new: Sequence[Any], new_axis: int) -> bool:
    pairs = (old[old_axis], new[new_axis]), (math.prod(old[:old_axis]), math.prod(new[:new_axis]))
    return all(statically_known_true(a == b) for a, b in pairs) and _has_elements(old)


def _has_elements(shape: Sequence[Any]) -> bool:
    return all(statically_known_true(each > 0) for each in shape)


def _shrink(shrunk: dict[Node, tuple[int, _Axes]], rows: slice) -> None:
    for node, (axis, axes) in shrunk.items():
        for key, own in axes.items():
            operand = node.args[key] if isinstance(key, int) else node.kwargs[key]
            if operand not in shrunk:
                with node.graph.inserting_before(node):
                    part = node.graph.call_function(_part, (operand, own, rows))
                (node.update_arg if isinstance(key, int) else node.update_kwarg)(key, part)
        if _name(node) in ("view", "reshape"):
            x, *shape = node.args
            node.op, node.target, node.args = "call_function", _reshaped, (x, axes[0], shape, axis)
        del node.meta["example_value"]  # Its shape is out of date.


def _part(x: Any, axis: int, rows: slice) -> Any:
    return x[(..., rows, *[slice(None)] * (-1 - axis))]


def _reshaped(x: Any, old_axis: int, shape: Sequence[Any], new_axis: int) -> Any:
    extents = [*(shape[0] if isinstance(shape[0], Sequence) else shape)]
    extents[new_axis] = x.shape[old_axis]
    return x.reshape(extents)


def _index_what_is_left(node: Node, cut: _Cut) -> None:
    keys = _keys(node)
    keys[cut.position] = slice(None) if isinstance(keys[cut.position], slice) else 0
    node.update_arg(1, tuple(keys))
