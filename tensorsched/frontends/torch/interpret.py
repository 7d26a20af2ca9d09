"""Runs an ATen graph on traced tensors."""

import operator
from collections.abc import Mapping
from functools import partial
from typing import Any

import numpy as np
import torch
from torch.fx import GraphModule, Node, map_arg

from tensorsched.errors import ComputeError
from tensorsched.frontends.numpy.notes import notes
from tensorsched.frontends.numpy.ufuncs import full
from tensorsched.frontends.numpy.variables import variable
from tensorsched.frontends.regions.functions import cond, while_loop
from tensorsched.frontends.torch.arithmetic import TRACED
from tensorsched.frontends.torch.nodes import (
    example_of,
    examples_of,
    is_arithmetic,
    line_of,
    maker_of,
    name_of,
)
from tensorsched.frontends.torch.operators import lowering_of
from tensorsched.frontends.torch.operators.table import cast
from tensorsched.frontends.torch.tensors import TYPE_NAMES, as_array


class Refusal(Exception):
    """Operators that we know have arguments that we cannot compile."""

    def __init__(self, reasons: Mapping[Node, str]) -> None:
        self.reasons = reasons

    def __str__(self) -> str:
        node, reason = next(iter(self.reasons.items()))
        return f"{name_of(node)} at {line_of(node) or node.name}: {reason}"


def interpret(module: GraphModule, inputs: Mapping[Node, Any]) -> list[Any]:
    """What follows a refused operator cannot be traced. The same operator is refused there too,
    so that a network of many equal layers is not traced once more for each."""
    values = dict(inputs)
    refused: dict[Node, str] = {}
    reasons: dict[Any, str] = {}  # by operator
    for node in module.graph.nodes:
        if node.op == "get_attr":
            found = operator.attrgetter(node.target)(module)
            is_body = isinstance(found, GraphModule)
            values[node] = partial(_run_body, found) if is_body else variable(as_array(found.cpu()))
        elif refused and not all(each in values for each in node.all_input_nodes):
            if node.target in reasons:
                refused[node] = reasons[node.target]
        elif node.op == "call_function":
            notes.get().label = line_of(node) or node.name
            args, kwargs = map_arg((node.args, node.kwargs), values.__getitem__)
            try:
                values[node] = _value_of(node, args, kwargs)
            except (ComputeError, TypeError, ValueError, IndexError, ArithmeticError) as error:
                maker = maker_of(node)
                refused[maker] = reasons[maker.target] = str(error)
    if refused:
        raise Refusal(refused)
    results = module.graph.output_node().args[0]
    return [values[node] for node in ([results] if isinstance(results, Node) else results)]


def _run_body(module: GraphModule, *operands: Any) -> list[Any]:
    try:
        return interpret(
            module, dict(zip(module.graph.find_nodes(op="placeholder"), operands, strict=True))
        )
    except Refusal as refusal:
        raise ComputeError(str(refusal)) from None


def _while_loop(test: Any, body: Any, state: Any, others: Any) -> Any:
    return while_loop(lambda x: test(*x, *others)[0], lambda x: body(*x, *others), [*state])


def _value_of(node: Node, args: Any, kwargs: Any) -> Any:
    if node.target is torch.ops.higher_order.cond:
        return cond(*args[:3], *args[3])
    if node.target is torch.ops.higher_order.while_loop:
        return _while_loop(*args)
    if node.target is operator.getitem:
        results, n = args
        result = results[n] if n < len(results) else None
        if result is None and node.users:
            raise ComputeError(f"its result {n} is not supported")
        return result
    if is_arithmetic(node):
        return TRACED[node.target](*args, **kwargs)
    lowering, examples = lowering_of(node.target), examples_of(node)
    assert lowering is not None
    with np.errstate(all="ignore"):
        result = lowering(
            TYPE_NAMES[next(x for x in examples if x is not None).dtype], *args, **kwargs
        )
    if not isinstance(example_of(node), list | tuple):
        _check(result, examples[0])
        return result
    used = {user.args[1] for user in node.users if user.users}
    pairs = enumerate(zip(result, examples, strict=False))
    return [_fitted(found, example) if n in used else found for n, (found, example) in pairs]


def _fitted(found: Any, example: Any) -> Any:
    """A norm's statistics are float32 or of its operand's type, by rules of PyTorch's own.

    On a CPU, a frozen batch norm has empty ones.
    """
    if example is None:
        return None
    if example.ndim == 1 and isinstance(example.shape[0], int) and not example.shape[0]:
        return full((0,), 0, TYPE_NAMES[example.dtype])
    if found is None:
        is_empty = any(isinstance(size, int) and not size for size in example.shape)
        return full(example.shape, 0, TYPE_NAMES[example.dtype]) if is_empty else None
    if "float" in found.dtype and example.dtype.is_floating_point:
        found = cast(found, TYPE_NAMES[example.dtype])
    _check(found, example)
    return found


def _check(found: Any, example: Any) -> None:
    """PyTorch has worked out each result's type and shape, so a misreading of ours shows."""
    sizes = zip(found.shape, example.shape, strict=False)
    fits = found.ndim == example.ndim and all(a == b for a, b in sizes if isinstance(b, int))
    if not fits or found.dtype != TYPE_NAMES[example.dtype]:
        raise ComputeError(f"these arguments are not supported: they would give {found!r}")
