"""One graph may serve many modules. Each has a jitted function, with its weights as constants."""

import weakref
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.fx import GraphModule

from tensorsched.frontends.entries import Entries
from tensorsched.frontends.generalization import Names
from tensorsched.frontends.jit import Jitted, Signature
from tensorsched.frontends.numpy.variables import fresh
from tensorsched.frontends.torch.arguments import Arguments
from tensorsched.frontends.torch.constants import constant_positions
from tensorsched.frontends.torch.interpret import interpret
from tensorsched.frontends.torch.nodes import example_of
from tensorsched.frontends.torch.tensors import inverse, order_of, permuted
from tensorsched.frontends.torch.weights import Weights
from tensorsched.graph.compiled import Compiled, Options
from tensorsched.language.tensor import borrowed_constant

# A weight that has changed this often, each time within so many calls, becomes an argument.
_MOST_CHANGES = 2
_FEW_CALLS = 100


class Programs:
    """A module is known by its parameters, and its program goes when one of them does."""

    def __init__(self, module: GraphModule, options: Options) -> None:
        self._module, self._options = module, options
        self._weights: list[int] = []
        self._parameters: list[int] | None = None
        self._programs: dict[tuple[int, ...], Program] = {}

    def call_for(self, values: Sequence[Any]) -> tuple[Jitted, list[Any]]:
        if self._parameters is None:
            self._weights = constant_positions(self._module.graph, values)
            self._parameters = [n for n in self._weights if type(values[n]) is torch.nn.Parameter]
        key = tuple([id(values[n]) for n in self._parameters])
        program = self._programs.get(key)
        changed = [] if program is None else program.weights.changed(values)
        if program is None or changed:
            new = self._new(values, program, changed)
            if self._programs.get(key) is not program:  # Another thread was first. Share its work.
                return self.call_for(values)
            program = self._programs[key] = new
            _unload_superseded(new)
            program.watchers += [
                weakref.ref(values[n], lambda _: self._programs.pop(key, None))
                for n in self._parameters
            ]
        program.calls += 1
        return program.jitted, program.arguments.of(values)

    def _new(self, values: Sequence[Any], old: "Program | None", changed: list[int]) -> "Program":
        changes = Counter[int]() if old is None else old.changes.copy()
        if old is not None and old.calls < _FEW_CALLS:
            changes.update(changed)
        steady = [n for n in self._weights if changes[n] < _MOST_CHANGES]
        # Tuning may have given the old function a log.
        options = self._options if old is None else old.jitted._options
        return Program(self._module, values, steady, changes, options)


class Program:
    """The axes of its function's arguments and results are in the order of their memory."""

    def __init__(
        self,
        module: GraphModule,
        values: Sequence[Any],
        steady: Sequence[int],
        changes: Counter[int],
        options: Options,
    ) -> None:
        self.changes, self.calls = changes, 0
        self.watchers: list[weakref.ref[Any]] = []
        inputs = module.graph.find_nodes(op="placeholder")
        is_tensor = [isinstance(value, torch.Tensor) for value in values]
        orders = {n: order_of(example_of(x)) for n, x in enumerate(inputs) if is_tensor[n]}
        self.weights = weights = Weights(values, {n: orders[n] for n in steady})
        passed = {n: orders[n] for n in orders if n not in weights.arrays}
        self.arguments = arguments = Arguments(inputs, values, passed)

        def model(*given: Any) -> tuple[Any, ...]:
            known = arguments.traced(given)
            for n, array in weights.arrays.items():
                constant = borrowed_constant(array, name=inputs[n].name)
                known[inputs[n]] = permuted(constant, inverse(orders[n]))
            results = zip(interpret(module, known), module.graph.output_node().args[0], strict=True)
            return tuple(
                fresh(permuted(x, order_of(example_of(node)))).as_array() for x, node in results
            )

        model.__name__ = "tensorsched's part of a PyTorch graph"  # for warnings
        self.jitted = _Function(model, options, arguments.axis_names)


# Those of all graphs. Unlike a WeakSet, this can be copied while other threads add to it.
_programs: set[weakref.ref[Program]] = set()


def _unload_superseded(new: Program) -> None:
    """Dynamo keeps the graph for a model's first shapes, but turns to a more general one first.

    The old graph's packed weights are freed, since their layout may differ from the new one's.
    Should it be called after all, it is loaded again.
    """
    for old in [each for reference in [*_programs] if (each := reference())]:
        is_same_model = new.weights.addresses and old.weights.addresses == new.weights.addresses
        if is_same_model and new.arguments.includes(old.arguments):
            old.jitted.unload()
    _programs.add(weakref.ref(new, _programs.discard))


class _Function(Jitted):
    """Only the axes with a name are sizes, and those are from the first call."""

    def __init__(self, function: Callable[..., Any], options: Options, names: Names) -> None:
        super().__init__(function, (), options._replace(dynamic=True))
        self._symbols = names

    def _axis_names(self, signature: Signature) -> Names:
        return self._symbols

    def _prepared(self, args: Sequence[Any], kwargs: dict[str, Any]) -> tuple[Compiled, list[Any]]:
        """The profiler and the tuner get the code that serves the call, with its sizes."""
        arrays: list[Any] = []
        return self._entry(self._signature(args, kwargs, arrays)).compiled, arrays

    def unload(self) -> None:
        self._entries = Entries()
