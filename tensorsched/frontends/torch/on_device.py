"""Runs a segment whose tensors are on a GPU. None of them passes through this machine's memory.

Weights are arguments, which the kernels read where they lie, so no change to one can be missed.
The few that must be packed, such as a convolution's filters, are packed on the GPU. All graphs
share that copy, until a tripwire says that its weight may have been written to.
"""

import weakref
from collections import Counter
from collections.abc import Hashable, Sequence
from itertools import takewhile
from typing import Any

import numpy as np
import torch
from torch.fx import GraphModule

from tensorsched.forks import ProcessLock
from tensorsched.frontends.jit import Jitted
from tensorsched.frontends.torch.constants import can_be_constant
from tensorsched.frontends.torch.nodes import REPLACES, example_of
from tensorsched.frontends.torch.programs import Program
from tensorsched.frontends.torch.tensors import (
    ReadOnly,
    as_array,
    inverse,
    numpy_type_of,
    on_device,
    order_of,
    tensor_from,
)
from tensorsched.frontends.torch.tripwires import is_flagged, tripwire_of
from tensorsched.frontends.trees import forms_of
from tensorsched.graph.compiled import Options, Part
from tensorsched.graph.gpu.weights import Packer, Recipe

_MOST_LOADED = 64


class DevicePrograms:
    """A GPU's code has fixed shapes, so each set of symbolic sizes has code of its own."""

    def __init__(self, module: GraphModule, options: Options, device: Any) -> None:
        self._module, self._options = module, options._replace(target=f"cuda:{device.index}")
        self._inputs = module.graph.find_nodes(op="placeholder")
        examples = [example_of(node) for node in module.graph.output_node().args[0]]
        self._results = [(inverse(order_of(x)), x.device) for x in examples]
        self._lock = ProcessLock()
        self._program: Program | None = None
        self._symbolic: list[int] = []
        self._loaded: dict[Hashable, _Loaded] = {}
        self._entries: object = None

    def run(self, values: Sequence[Any]) -> list[Any]:
        program, numbers = self._program or self._first(values), list[Any]()
        forms = forms_of(program.arguments.numbers(values), numbers)
        key = forms, *[values[n].shape for n in self._symbolic]
        if self._entries is not program.jitted._entries:  # Tuning has given it new records.
            self._loaded, self._entries = {}, program.jitted._entries
        loaded = self._loaded.get(key) or self._load(program, key, values)
        results = zip(loaded(values, numbers), self._results, strict=True)
        return [x if torch.is_tensor(x) else tensor_from(x, *layout) for x, layout in results]

    def call_for(self, values: Sequence[Any]) -> tuple[Jitted, list[Any]]:
        """For the profiler and the tuner, which take arrays in this machine's memory."""
        assert self._program is not None
        here = [x.detach().cpu() if isinstance(x, torch.Tensor) else x for x in values]
        return self._program.jitted, self._program.arguments.of(here)

    def _first(self, values: Sequence[Any]) -> Program:
        tensors = [n for n, x in enumerate(values) if isinstance(x, torch.Tensor)]
        weights = [can_be_constant(self._inputs[n]) and values[n].is_cuda for n in tensors]
        names = {self._inputs[n].name: position for position, n in enumerate(tensors)}
        replaced = (
            names.get(x.meta.get(REPLACES)) for x in self._module.graph.output_node().args[0]
        )
        options = self._options._replace(
            borrowed=tuple(np.flatnonzero(weights).tolist()),
            donated=tuple(takewhile(lambda n: n is not None, replaced)),  # type: ignore[arg-type]
        )
        with self._lock.held():
            shapes = {n: example_of(self._inputs[n]).shape for n in tensors}
            self._symbolic = [n for n in tensors if not all(type(x) is int for x in shapes[n])]
            self._program = self._program or Program(self._module, values, [], Counter(), options)
        return self._program

    def _load(self, program: Program, key: Hashable, values: Sequence[Any]) -> "_Loaded":
        with self._lock.held():
            if key not in self._loaded:
                orders = program.arguments.orders
                examples = [_example(values[n], order) for n, order in orders.items()]
                compiled = program.jitted.graph(*examples, *program.arguments.numbers(values))
                (part,) = compiled._parts
                kept = [*self._loaded.items()][1 - _MOST_LOADED :]
                self._loaded = dict([*kept, (key, _Loaded(part, [*orders.items()]))])
            return self._loaded[key]


def _example(tensor: Any, order: Any) -> Any:
    """An array with the tensor's type and shape, which takes no memory."""
    shape = [tensor.shape[axis] for axis in order or range(tensor.ndim)]
    return np.broadcast_to(np.zeros((), numpy_type_of(tensor)), shape)


class _Loaded:
    """The code for one set of shapes. `tensors` has each one's position and order of axes."""

    def __init__(self, part: Part, tensors: Sequence[tuple[int, Any]]) -> None:
        assert part.weights is not None
        weights, self._kernel = part.weights, part.kernel()
        self._passed = [tensors[n] for n in weights.positions if n < len(tensors)]
        places = dict(zip(weights.inputs, tensors, strict=False))
        donors = enumerate(part.module.donors)
        self._in_place = {n: self._passed[donor][0] for n, donor in donors if donor >= 0}
        packer = Packer(part.target.name)
        self._packings = [_Packing(recipe, places, packer) for recipe in weights.packed]

    def __call__(self, values: Sequence[Any], numbers: Sequence[Any]) -> Any:
        tensors = [_argument(values[n], order) for n, order in self._passed]
        # A CUDA graph packs in each replay. It could not know when our copy is replaced.
        is_captured = bool(self._packings) and torch.cuda.is_current_stream_capturing()
        packed = [x.afresh(values) if is_captured else x.current(values) for x in self._packings]
        results = [*self._kernel(*tensors, *numbers, *packed)]
        for n, position in self._in_place.items():
            results[n] = values[position]
        return results


def _argument(tensor: Any, order: Any) -> Any:
    return on_device(tensor, order) if tensor.is_cuda else as_array(tensor, order)


class _Packed:
    """A recipe's result, and the state in which its weights were when it was made."""

    def __init__(self, tensors: Sequence[Any]) -> None:
        self._wires = [*map(tripwire_of, tensors)]
        self._epochs = [wire.arm(x, 1) for wire, x in zip(self._wires, tensors, strict=True)]
        self._addresses = [x.const_data_ptr() for x in tensors]
        self.result: Any = None

    def is_current(self, tensors: Sequence[Any]) -> bool:
        states = zip(tensors, self._wires, self._epochs, self._addresses, strict=True)
        return all(
            wire.epoch == epoch and is_flagged(x) and x.const_data_ptr() == address
            for x, wire, epoch, address in states
        )


# Those of all graphs, by the recipe and the places and layouts of its weights.
_shared: weakref.WeakValueDictionary[Hashable, _Packed] = weakref.WeakValueDictionary()


class _Packing:
    """One graph may serve many modules, so this keeps a result for each set of weights."""

    def __init__(self, recipe: Recipe, places: Any, packer: Packer) -> None:
        self._recipe, self._packer = recipe, packer
        self._places = {x: places[x] for x in recipe.sources if x.data is None}
        self._constants = tuple(x.data.tobytes() for x in recipe.sources if x.data is not None)
        self._by_weights: dict[Hashable, tuple[_Packed, list[Any]]] = {}

    def afresh(self, values: Sequence[Any]) -> Any:
        given = {array: ReadOnly(values[n], order) for array, (n, order) in self._places.items()}
        return self._packer(self._recipe, given)

    def current(self, values: Sequence[Any]) -> Any:
        tensors = [values[n] for n, _ in self._places.values()]
        found = self._by_weights.get(key := tuple([id(x) for x in tensors]))
        if found is None or not found[0].is_current(tensors):
            by_weights = self._by_weights
            watchers = [weakref.ref(x, lambda _: by_weights.pop(key, None)) for x in tensors]
            found = by_weights[key] = self._packed(tensors, values), watchers
        return found[0].result

    def _packed(self, tensors: Sequence[Any], values: Sequence[Any]) -> _Packed:
        layouts = [(x.const_data_ptr(), x.stride()) for x in tensors]
        key = self._recipe.key, self._constants, *layouts
        if (packed := _shared.get(key)) is None or not packed.is_current(tensors):
            packed = _Packed(tensors)
            packed.result = self.afresh(values)
            _shared[key] = packed
        return packed
