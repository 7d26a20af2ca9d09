"""Users' own passes: functions that see each operator, and may give a tensor to take its place."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Sequence

from tensorsched.errors import ComputeError
from tensorsched.graph.ir import Graph
from tensorsched.graph.structure import redirected
from tensorsched.language.definition import Array, Definition, meaning_of
from tensorsched.language.tensor import Tensor, arrays_of, placeholder


class Operator:
    """One operator of a graph, as a pass sees it."""

    __slots__ = ("_stage",)

    def __init__(self, stage: Definition) -> None:
        self._stage = stage

    @property
    def name(self) -> str:
        return self._stage.name

    @property
    def inputs(self) -> tuple[Tensor, ...]:
        """The distinct tensors that it reads. Numbers are part of the operator itself."""
        return tuple(map(Tensor, self._stage.inputs))

    @property
    def output(self) -> Tensor:
        return Tensor(self._stage.outputs[0])

    def match(self, pattern: Callable[..., Tensor]) -> tuple[Tensor, ...] | None:
        """If this output is `pattern(*tensors)` for some tensors of the graph, those tensors."""
        output = self._stage.outputs[0]
        # The parameters' shapes are not known yet. Running the pattern on tensors of one element
        # gives its structure, which leads to the arrays that the parameters would be.
        probes = [
            placeholder((1,) * len(output.shape), output.dtype.name)
            for _ in inspect.signature(pattern).parameters
        ]
        if (outline := _declared(pattern, probes)) is None:
            return None
        reached = _side_by_side(outline, output)
        if not all(probe._array in reached for probe in probes):
            return None
        found = [reached[probe._array] for probe in probes]
        tensors = tuple(map(Tensor, found))
        exact = _declared(pattern, tensors)
        return tensors if exact and _is_same(exact, output, found) else None

    def __repr__(self) -> str:
        return f"<Operator {self.name!r}>"


UserPass = Callable[[Operator], object]


def run_user_pass(function: UserPass, graph: Graph) -> Graph:
    def rule(stage: Definition) -> Sequence[Array] | None:
        result = function(Operator(stage)) if len(stage.outputs) == 1 else None
        return None if result is None else arrays_of([result], "a pass's results")

    return graph.rewritten(rule)


def _declared(pattern: Callable[..., Tensor], tensors: Sequence[Tensor]) -> Array | None:
    try:
        result = pattern(*tensors)
    except (ComputeError, ValueError, IndexError):  # These shapes or types do not suit it.
        return None
    return arrays_of([result], "a pattern's results")[0]


def _side_by_side(pattern: Array, actual: Array, ends: Sequence[Array] = ()) -> dict[Array, Array]:
    """Walk both graphs towards their inputs, and pair the arrays in the same positions."""
    pairs, pending = {pattern: actual}, [pattern]
    for own in pending:
        mine, theirs = own.producer, pairs[own].producer
        if mine and theirs and own not in ends and len(mine.inputs) == len(theirs.inputs):
            pending += [array for array in mine.inputs if array not in pairs]
            pairs = dict(zip(mine.inputs, theirs.inputs, strict=True)) | pairs
    return pairs


def _is_same(pattern: Array, actual: Array, parameters: Sequence[Array]) -> bool:
    pairs = _side_by_side(pattern, actual, parameters)

    def agree(own: Array, other: Array) -> bool:
        if own in parameters or not (own.producer and other.producer):
            return own is other
        is_same_part = own.producer.outputs.index(own) == other.producer.outputs.index(other)
        mine = meaning_of(redirected(own.producer, pairs))
        return is_same_part and mine == meaning_of(other.producer)

    return all(agree(*pair) for pair in pairs.items())
