"""Takes the work on a graph's weights out of its calls, so that it is done once for all shapes.

What calls read of that work becomes a constant of their graph, with a *recipe* that makes it:

    w2 = transpose(w * scale)             recipe for w2: transpose(w * scale)
    y = conv(x, w2)                       y = conv(x, w2)

A recipe of constants runs on the processor, and only its result goes to the GPU. Equal recipes of
equal constants share that copy. A *borrowed* weight is an input that lies on the GPU already and
seldom changes. Its recipes run there, and their results are further inputs.
"""

import hashlib
import weakref
from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from tensorsched.builder import build
from tensorsched.graph.gpu.operands import PACKED
from tensorsched.graph.ir import Editor, Graph
from tensorsched.graph.structure import redirected
from tensorsched.ir.expr import Read, is_op
from tensorsched.language import serial
from tensorsched.language.definition import Array, Computation, Definition, definitions_of
from tensorsched.language.elementwise import Values
from tensorsched.language.tensor import Tensor
from tensorsched.lowering.setup import is_cheap, may_run_at_load
from tensorsched.runtime.mapped import hand_back
from tensorsched.sketch.gpu.operands import viewed_by

# These are hand-set estimates. A cheap result with so many times the bytes of its sources, as a
# broadcast or unpacked weights have, takes longer to fetch than to compute, unless it is small.
_GROWTH, _SMALL_BYTES = 1.5, 1 << 14

# What loaded graphs hold on each GPU, by the recipe and the digests of its constants.
_resident: weakref.WeakValueDictionary[Hashable, Any] = weakref.WeakValueDictionary()


class Recipe(NamedTuple):
    """`computation` takes the `sources`, which are constants or borrowed weights.

    A constant that calls read as it is has no computation.
    """

    computation: Computation | None
    key: str
    sources: Sequence[Array]


class Packer:
    """Runs recipes on one target, and builds equal ones once."""

    def __init__(self, target: str) -> None:
        self._target, self._kernels = target, dict[str, Callable[..., Any]]()

    def __call__(self, recipe: Recipe, borrowed: Mapping[Array, Any]) -> Any:
        given = [borrowed[x] if x.data is None else x.data for x in recipe.sources]
        if (declared := recipe.computation) is None:
            return given[0]
        if recipe.key not in self._kernels:
            inputs, output = [*map(Tensor, declared.inputs)], Tensor(*declared.outputs)
            self._kernels[recipe.key] = build(inputs, output, target=self._target, log=False)
        return self._kernels[recipe.key](*given)


class Weights:
    """`graph` is what calls run. It takes the whole graph's inputs at `positions`, and then the
    results of the recipes in `packed`."""

    def __init__(self, whole: Graph, borrowed: Collection[int]) -> None:
        lent = {whole.inputs[n] for n in borrowed}
        prepared, on_device = _prepared(whole, lent)
        editor, originals = Editor(whole), dict[Array, Array]()
        for stage in whole.definitions:
            if stage.outputs[0] not in prepared:
                editor.current(stage)
                continue
            stand_ins = [_stand_in(x, x in on_device) for x in stage.outputs]
            originals.update(zip(stand_ins, stage.outputs, strict=True))
            editor.replace(stage, stand_ins)
        outputs = [editor.replacements.get(array, array) for array in whole.outputs]
        read = dict.fromkeys(x for stage in definitions_of(outputs) for x in stage.inputs)
        self.positions = [n for n, x in enumerate(whole.inputs) if x in read or x not in lent]
        made = [x for x in read if x in originals and x.data is None]
        self.graph = editor.finish([*(whole.inputs[n] for n in self.positions), *made])
        self.packed = [_recipe(originals[x]) for x in made]
        self._constants = [_recipe(originals.get(x, x)) for x in self.graph.constants]
        self.inputs = whole.inputs

    def arguments(self, inputs: Sequence[Any], packer: Packer) -> list[Any]:
        """Those of `graph`, with the borrowed weights packed afresh."""
        given = dict(zip(self.inputs, inputs, strict=True))
        return [*(inputs[n] for n in self.positions), *(packer(x, given) for x in self.packed)]

    def on_the_host(self) -> list[Values]:
        """The values of the constants of `graph`."""
        packer = Packer("cpu")
        return [packer(recipe, {}) for recipe in self._constants]

    def on_a_gpu(self, device: int) -> list[Any]:
        """The same in a GPU's memory. Only what is not there yet is computed and uploaded."""
        from tensorsched.runtime.cuda import resident_copy

        packer, found = Packer("cpu"), []
        digests = {x: _digest(x) for recipe in self._constants for x in recipe.sources}
        for recipe in self._constants:
            key = device, recipe.key, *map(digests.__getitem__, recipe.sources)
            if (held := _resident.get(key)) is None:
                held = _resident.setdefault(key, resident_copy(packer(recipe, {}), device))
                for array in recipe.sources:
                    hand_back(_values(array))
            found.append(held)
        return found


def _prepared(graph: Graph, borrowed: set[Array]) -> tuple[set[Array], set[Array]]:
    """The arrays to make before any call, and all that depend on a borrowed weight."""
    # For each array that depends only on weights, the stored ones from which a call would get it.
    behind = {array: {array} for array in (*graph.constants, *borrowed)}
    prepared, on_device, outputs = set[Array](), set(borrowed), set(graph.outputs)
    for stage in graph.definitions:
        if not outputs.isdisjoint(stage.outputs) or not may_run_at_load(stage, behind):
            continue
        sources = set[Array]().union(*(behind[array] for array in stage.inputs))
        is_lent = not on_device.isdisjoint(stage.inputs)
        on_device.update(stage.outputs if is_lent else ())
        if _grows(stage, sources) or (is_lent and _is_read_in_place(stage)):
            behind.update(dict.fromkeys(stage.outputs, sources))
        else:
            behind.update({array: {array} for array in stage.outputs})
            prepared.update(stage.outputs)
    return prepared, on_device


def _grows(stage: Definition, sources: Collection[Array]) -> bool:
    made, read = stage.outputs[0], sum(array.bytes for array in sources)
    # A tensor core needs its integers narrow, however few they are.
    is_large = made.bytes > _SMALL_BYTES or made.dtype.is_integer or not sources
    return is_cheap(stage) and is_large and made.bytes >= _GROWTH * read


def _is_read_in_place(stage: Definition) -> bool:
    """A copy of a borrowed weight takes memory beside it, which only a convolution's repays."""
    first = stage.results[0]
    if is_op(first, "cast") and isinstance(read := first.args[0], Read):
        return stage.is_map and first.dtype.bytes >= read.dtype.bytes
    return viewed_by(stage) is not None and not stage.name.endswith(PACKED)


def _stand_in(array: Array, is_input: bool) -> Array:
    """The rules never look at a constant's values, so zeros serve for them."""
    zeros = np.broadcast_to(np.zeros((), array.dtype.numpy), array.shape)
    return Array(array.name, array.shape, array.dtype, data=None if is_input else zeros)


def _recipe(array: Array) -> Recipe:
    if array.producer is None:
        return Recipe(None, "", [array])
    stages = definitions_of([array])
    sources = [*dict.fromkeys(x for stage in stages for x in stage.inputs if x.producer is None)]
    own = {x: Array(x.name, x.shape, x.dtype) for x in sources}
    for stage in stages:
        own.update(zip(stage.outputs, redirected(stage, own).outputs, strict=True))
    computation = Computation([own[x] for x in sources], [own[array]])
    return Recipe(computation, serial.key_of(computation), sources)


def _values(array: Array) -> Values:
    assert array.data is not None
    return array.data


def _digest(array: Array) -> bytes:
    """An address would not do, since a caller may change a weight in place and trace again."""
    flat = np.ascontiguousarray(_values(array)).reshape(-1).view(np.uint8)
    digest = hashlib.sha256(flat.data).digest()
    hand_back(_values(array))
    return digest
