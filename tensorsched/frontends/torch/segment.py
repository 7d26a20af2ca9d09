"""A stretch of an ATen graph that is ours, as a function of PyTorch's tensors."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from contextvars import ContextVar
from typing import Any

import torch
from torch.fx import GraphModule, Node

from tensorsched.errors import ComputeError, Error, ScheduleError
from tensorsched.frontends.jit import Jitted
from tensorsched.frontends.torch.devices import gpu_of
from tensorsched.frontends.torch.interpret import Refusal
from tensorsched.frontends.torch.nodes import example_of
from tensorsched.frontends.torch.on_device import DevicePrograms
from tensorsched.frontends.torch.programs import Programs
from tensorsched.frontends.torch.tensors import as_tensor, inverse, order_of
from tensorsched.graph.compiled import Options

JittedCall = tuple[Jitted, list[Any]]
# Partitions a graph again, leaving these operators to PyTorch for these reasons.
Detour = Callable[[GraphModule, Mapping[Node, str]], Callable[..., Any]]

_ANY = "any sizes"
_calls: ContextVar[list[JittedCall] | None] = ContextVar("calls", default=None)


class Segment:
    def __init__(self, module: GraphModule, options: Options, detour: Detour) -> None:
        self._module, self._programs, self._detour = module, Programs(module, options), detour
        gpu = gpu_of(module.graph)
        self._on_device = None if gpu is None else DevicePrograms(module, options, gpu)
        results = module.graph.output_node().args[0]
        self._orders = [inverse(order_of(example_of(node))) for node in results]
        # Some refusals show only in tracing. They hold for the sizes with which they came.
        self._detours: dict[Hashable, Callable[..., Any]] = {}
        self._by_refusal: dict[frozenset[Node], Callable[..., Any]] = {}

    def run(self, *values: Any) -> Any:
        if self._detours and (
            detour := self._detours.get(_ANY) or self._detours.get(_sizes(values))
        ):
            return detour(*values)
        try:
            return (
                self._on_a_gpu(self._on_device, values) if self._on_device else self._here(values)
            )
        except (Refusal, ComputeError, ScheduleError) as error:
            every = dict.fromkeys(self._module.graph.nodes, str(error))
            self._leave(error.reasons if isinstance(error, Refusal) else every, values)
        return self.run(*values)

    def _here(self, values: Sequence[Any]) -> list[Any]:
        jitted, arguments = call = self._programs.call_for(values)
        try:
            results = jitted(*arguments)
        except IndexError:
            self._module.forward(*values)  # raises the error that the caller knows
            raise
        if (calls := _calls.get()) is not None:
            calls.append(call)
        return [*map(as_tensor, results, self._orders)]

    def _on_a_gpu(self, programs: DevicePrograms, values: Sequence[Any]) -> list[Any]:
        """A bad index raises our own error, since PyTorch's would leave the GPU unusable."""
        results = programs.run(values)
        if (calls := _calls.get()) is not None:
            calls.append(programs.call_for(values))
        return results

    def _leave(self, refused: Mapping[Node, str], values: Sequence[Any]) -> None:
        """Operators that are refused at a second size are left at all, or each would be traced."""
        sizes = _sizes(values)
        if (nodes := frozenset(refused)) not in self._by_refusal:
            self._by_refusal[nodes] = self._detour(self._module, refused)
        elif sizes not in self._detours:
            sizes = _ANY
        self._detours[sizes] = self._by_refusal[nodes]


def _sizes(values: Sequence[Any]) -> Hashable:
    return tuple(getattr(value, "shape", value) for value in values)


def calls_of(
    model: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]
) -> list[JittedCall]:
    """Calls a compiled model once, and gives each jitted function that ran, with its arguments."""
    calls: list[JittedCall] = []
    token = _calls.set(calls)
    try:
        with torch.no_grad():
            model(*args, **kwargs)
    finally:
        _calls.reset(token)
    if not calls:
        raise Error(
            "the call ran no code of tensorsched's. Give a function under @ts.jit, or what "
            'torch.compile(model, backend="tensorsched") returns.'
        )
    return calls
