"""A model's graph as plain steps, and how those run on traced tensors."""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Callable, Mapping, Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import numpy as np

from tensorsched.errors import ComputeError
from tensorsched.frontends.numpy.notes import notes
from tensorsched.frontends.numpy.variables import variable
from tensorsched.frontends.onnx import limits, precision, sub_byte
from tensorsched.frontends.onnx.precision import Handling, Unrounded, rounded
from tensorsched.frontends.onnx.shape_arithmetic import elements_of, is_table, table_of
from tensorsched.frontends.onnx.sub_byte import SubByte
from tensorsched.frontends.onnx.values import SMALL, Data, Unsupported, is_constant, is_small, known
from tensorsched.graph.devices import requested
from tensorsched.ir.printer import quote
from tensorsched.language import Tensor
from tensorsched.target import resolve_target

Scope = ChainMap[str, Data]
_nodes_run: ContextVar[int] = ContextVar("nodes_run", default=0)


@dataclass(frozen=True)
class Node:
    """`function` takes the inputs by position and the attributes by name.

    `is_standard` says that it is part of the definition of one of ONNX's own operators, which
    the user never wrote. Then it goes by that operator's name. `constant_inputs` are those on
    which the data in the model's inputs has no bearing.
    """

    name: str
    operator: str
    inputs: Sequence[str]
    outputs: Sequence[str]
    is_standard: bool
    constant_inputs: frozenset[str]
    handling: Handling
    function: Callable[..., Any]
    attributes: Mapping[str, Any]

    @property
    def has_body(self) -> bool:
        return any(isinstance(value, NodeGraph) for value in self.attributes.values())

    def __str__(self) -> str:
        return self.operator if self.is_standard else f"{self.operator} node {self.name!r}"


@dataclass(frozen=True)
class NodeGraph:
    """A graph, a subgraph or the body of a function. It gives a tuple of its outputs."""

    inputs: Sequence[str]
    outputs: Sequence[str]
    constants: Mapping[str, Data]
    nodes: Sequence[Node]

    def run(self, given: Mapping[str, Data], target: str = "cpu") -> tuple[Data, ...]:
        """As a whole model."""
        on_gpu = resolve_target(target).gpu is not None or requested.get().device_type == "GPU"
        counting, choosing = _nodes_run.set(0), precision.for_gpu.set(on_gpu)
        try:
            return tuple(map(rounded, self._within(ChainMap(), given)))
        finally:
            _nodes_run.reset(counting)
            precision.for_gpu.reset(choosing)

    def __call__(self, *values: Data) -> tuple[Data, ...]:
        """As a function, whose last inputs may be left out."""
        given = dict.fromkeys(self.inputs) | dict(zip(self.inputs, values, strict=False))
        return self._within(ChainMap(), given)

    def _within(self, outer: Scope, given: Mapping[str, Data]) -> tuple[Data, ...]:
        scope = outer.new_child({"": None, **self.constants, **given})
        for node in self.nodes:
            scope.update(zip(node.outputs, _results(node, scope), strict=False))
            scope[""] = None
        return tuple(_read(scope, name) for name in self.outputs)


@dataclass(frozen=True)
class Body:
    """A subgraph, which also sees the values around its node."""

    program: NodeGraph
    scope: Scope

    def __call__(self, *values: Data) -> tuple[Data, ...]:
        names = self.program.inputs
        if len(values) != len(names):
            raise ComputeError(f"its subgraph takes {len(names)} inputs, and gets {len(values)}")
        results = self.program._within(self.scope, dict(zip(names, values, strict=True)))
        return tuple(map(rounded, results))


def _read(scope: Scope, name: str) -> Data:
    value = scope[name]
    if isinstance(value, SubByte) and isinstance(value.held, Tensor):
        return SubByte(variable(value.held), value.type)
    return variable(value) if isinstance(value, Tensor) else value


def _results(node: Node, scope: Scope) -> list[Data]:
    if _nodes_run.get() >= limits.NODES:
        raise Unsupported(f"unrolled, the model has more than {limits.NODES:,} nodes, the limit")
    _nodes_run.set(_nodes_run.get() + 1)
    operands = [_read(scope, name) for name in node.inputs]
    attributes = {
        name: Body(value, scope) if isinstance(value, NodeGraph) else value
        for name, value in node.attributes.items()
    }

    def call(given: Sequence[Data]) -> list[Data]:
        found = node.function(*given, **attributes)
        results = found if isinstance(found, tuple) else (found,)
        if any(node.outputs[len(results) :]):
            raise Unsupported(f"only the first {len(results)} of its outputs can be computed")
        is_known = all(x is None or isinstance(x, np.ndarray) for x in given)
        if not is_known and all(
            x is None or isinstance(x, np.ndarray) or is_table(x) for x in given
        ):
            results = tuple(map(_written_out, results))
        return [_settled(each, is_known and not node.has_body) for each in results]

    def typed(given: Sequence[Data]) -> list[Data]:
        constants = [name in node.constant_inputs for name in node.inputs]
        return precision.applied(call, given, node.operator, node.handling, constants)

    gathered = notes.get()
    around = gathered.label
    gathered.label = around if node.is_standard else quote(node.name)
    try:
        with np.errstate(all="ignore"):
            return sub_byte.applied(typed, operands, node.operator, node.handling)
    except ComputeError as error:
        error.args = (f"{node}: {error}",)
        raise
    except MemoryError as error:
        raise ComputeError(f"{node} needs more memory than there is: {error}") from error
    except (ArithmeticError, AttributeError, LookupError, TypeError, ValueError) as error:
        given = ", ".join(_described(sub_byte.held(rounded(x))) for x in operands)
        raise ComputeError(f"{node} cannot take ({given}) with its attributes: {error}") from error
    finally:
        gathered.label = around


def _written_out(result: Data) -> Data:
    elements = elements_of(result) if isinstance(result, Tensor) else None
    return table_of(elements, result.shape) if elements else result


def _settled(result: Data, is_known: bool) -> Data:
    """An array if it is small and known, else a tensor."""
    if isinstance(result, Tensor):
        is_fixed = is_known and is_small(result.shape) and is_constant(result)
        return known(result, "a constant") if is_fixed else result
    if result is None or isinstance(result, list | Unrounded | SubByte):
        return result
    array = np.asarray(result)
    return array if array.size <= SMALL else variable(array)


def _described(x: Data) -> str:
    if x is None or isinstance(x, list):
        return "nothing" if x is None else f"a sequence of {len(x)}"
    return f"{x.dtype}{list(x.shape)}"
