"""A graph's arithmetic on Python numbers, which Dynamo has made symbolic.

Plain integer arithmetic is traced, so that the compiler knows how the sizes relate to each other.
Any other number, such as `n ** 0.5` or `int(1.2 * n)`, is worked out by Python before each call.
"""

import functools
import math
import operator
from collections.abc import Callable
from typing import Any

import torch
from torch.fx import Graph, Node
from torch.utils._sympy.interp import sympy_interp
from torch.utils._sympy.reference import PythonReferenceAnalysis

from tensorsched.language.sizes import Size, at_least, at_most

aten = torch.ops.aten
SYMBOLIC = torch.SymInt, torch.SymFloat, torch.SymBool
_REMEMBERED_VALUES = 256


def _extreme(of_sizes: Callable[[Any, Any], Any], of_numbers: Any, a: Any, b: Any) -> Any:
    return of_sizes(a, b) if isinstance(a, Size) or isinstance(b, Size) else of_numbers(a, b)


_OPERATORS = operator.add, operator.sub, operator.mul, operator.floordiv, operator.mod, operator.neg
TRACED: dict[Any, Callable[..., Any]] = {
    **{each: each for each in _OPERATORS},
    aten.sym_size.int: lambda x, axis: x.shape[axis],
    aten.sym_numel.default: lambda x: math.prod(x.shape),
    torch.sym_max: functools.partial(_extreme, at_least, max),
    torch.sym_min: functools.partial(_extreme, at_most, min),
    torch.sym_sum: lambda *terms: sum(terms[0] if isinstance(terms[0], list | tuple) else terms),
}


def is_traced(node: Node) -> bool:
    return node.target in TRACED and isinstance(node.meta.get("val"), int | torch.SymInt)


class Formula:
    """A number as a function of the graph's symbols. It stands as the target of a node."""

    __name__ = "formula"

    def __init__(self, number: Any) -> None:
        expr, kind = number.node.expr, number.node.pytype
        self.symbols = symbols = sorted(expr.free_symbols, key=str)

        @functools.lru_cache(_REMEMBERED_VALUES)
        def value(*numbers: Any) -> Any:
            given = dict(zip(symbols, numbers, strict=True))
            return kind(sympy_interp(PythonReferenceAnalysis, given, expr))

        self._value = value

    def __call__(self, *numbers: Any) -> Any:
        return self._value(*numbers)


def write_as_formulas(graph: Graph) -> None:
    """A formula reads only the graph's inputs, even if the model took a size from a tensor that
    exists only inside our code."""
    sources: dict[Any, tuple[Node, int | None]] = {}
    for node in graph.find_nodes(op="placeholder"):
        value = node.meta.get("val")
        for axis, x in enumerate(value.shape) if torch.is_tensor(value) else [(None, value)]:
            if isinstance(x, SYMBOLIC):
                sources.setdefault(x.node._expr, (node, axis))

    def read(node: Node, axis: int | None) -> Node:
        if axis is None:
            return node
        size = graph.call_function(aten.sym_size.int, (node, axis))
        size.meta["val"] = node.meta["val"].shape[axis]
        return size

    for node in list(graph.nodes):
        value = node.meta.get("val")
        if node.op == "call_function" and isinstance(value, SYMBOLIC) and not is_traced(node):
            formula = Formula(value)
            if all(each in sources for each in formula.symbols):
                with graph.inserting_before(node):
                    symbols = tuple(read(*sources[each]) for each in formula.symbols)
                node.target, node.args, node.kwargs = formula, symbols, {}
