"""Runs an ATen graph on traced tensors."""

import math
import operator
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
from torch.fx import GraphModule, Node, map_arg

from tensorsched.errors import ComputeError
from tensorsched.frontends.numpy.variables import notes, variable
from tensorsched.frontends.torch.nodes import example_of, examples_of, is_arithmetic, line_of
from tensorsched.frontends.torch.operators import lowering_of
from tensorsched.frontends.torch.tensors import TYPE_NAMES, as_array

_SIZES: dict[Any, Callable[..., int]] = {
    torch.ops.aten.sym_size.int: lambda x, axis: x.shape[axis],
    torch.ops.aten.sym_numel.default: lambda x: math.prod(x.shape),
}


class Refusal(Exception):
    """An operator that we know has arguments that we cannot compile."""

    def __init__(self, node: Node, reason: str) -> None:
        self.reasons = {node.target: reason}


def interpret(module: GraphModule, inputs: Mapping[Node, Any]) -> list[Any]:
    values = dict(inputs)
    for node in module.graph.nodes:
        if node.op == "get_attr":
            values[node] = variable(as_array(operator.attrgetter(node.target)(module)))
        elif node.op == "call_function":
            notes.get().label = line_of(node) or node.name
            values[node] = _value_of(node, *map_arg((node.args, node.kwargs), values.__getitem__))
    return [values[node] for node in module.graph.output_node().args[0]]


def _value_of(node: Node, args: Any, kwargs: Any) -> Any:
    if node.target is operator.getitem:
        results, n = args
        if n >= len(results) and node.users:
            raise Refusal(node.args[0], f"its result {n} is not supported")
        return results[n] if node.users else None
    if is_arithmetic(node):
        return _SIZES.get(node.target, node.target)(*args, **kwargs)
    lowering, examples = lowering_of(node.target), examples_of(node)
    assert lowering is not None
    try:
        with np.errstate(all="ignore"):
            result = lowering(TYPE_NAMES[examples[0].dtype], *args, **kwargs)
        results = result if isinstance(example_of(node), list | tuple) else [result]
        for found, example in zip(results, examples, strict=False):
            _check(found, example)
    except (ComputeError, TypeError, ValueError, IndexError) as error:
        raise Refusal(node, str(error)) from error
    return result


def _check(found: Any, example: Any) -> None:
    """PyTorch has worked out each result's type and shape, so a misreading of ours shows."""
    sizes = zip(found.shape, example.shape, strict=False)
    fits = found.ndim == example.ndim and all(a == b for a, b in sizes if isinstance(b, int))
    if not fits or found.dtype != TYPE_NAMES[example.dtype]:
        raise ComputeError(f"these arguments are not supported: they would give {found!r}")
