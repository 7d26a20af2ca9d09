"""A kernel: some of a graph's operators, as a computation that is scheduled and tuned alone."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from tensorsched.caching import cached_property
from tensorsched.graph.ir import Graph
from tensorsched.graph.structure import can_fault, redirected
from tensorsched.ir.expr import Read, Var
from tensorsched.language import serial
from tensorsched.language.definition import Array, Computation, Definition
from tensorsched.language.elementwise import Values
from tensorsched.language.overlaps import reshaped_from


@dataclass(frozen=True, eq=False)
class FusedKernel:
    """`operators` has producers first. A cheap one may be repeated in several kernels."""

    graph: Graph
    operators: Sequence[Definition]
    outputs: Sequence[Array]
    may_run_in_place: bool = True

    @cached_property
    def reads(self) -> list[Array]:
        """The arrays that come from outside the kernel, in the order of their first use."""
        own = set(self.operators)
        arrays = dict.fromkeys(array for stage in self.operators for array in stage.inputs)
        return [array for array in arrays if array.producer not in own]

    @property
    def runs_at_load(self) -> bool:
        """Whether it runs once, when the graph is loaded."""
        return self.graph.known.issuperset(self.outputs)

    @property
    def is_update(self) -> bool:
        """A kernel has at most one update, which is its last operator."""
        return self.operators[-1].update is not None

    @cached_property
    def reshapes(self) -> Array | None:
        """If the kernel only reshapes an array, that array."""
        sources = [reshaped_from(stage) for stage in self.operators]
        return sources[0] if all(sources) and len(self.outputs) == 1 else None

    @property
    def labels(self) -> tuple[str, ...]:
        return tuple(map(self.graph.label, self.operators))

    def declared(self, values: Mapping[Array, Values]) -> tuple[Computation, list[Array]]:
        """The kernel as a computation of its own, and the graph's arrays for its arguments.

        Those are in the order of its inputs, constants and outputs. A constant that is not in
        `values` is filled with zeros, which makes no difference to a schedule.
        """
        own: dict[Array, Array] = {}
        for array in self.reads:
            data = values.get(array) if array in self.graph.known else None
            if data is None and array in self.graph.known:
                data = np.broadcast_to(np.zeros((), array.dtype.numpy), array.shape)
            own[array] = Array(array.name, array.shape, array.dtype, data=data)
        for stage in self.operators:
            copy = redirected(stage, own)
            if copy is not stage:
                own.update(zip(stage.outputs, copy.outputs, strict=True))
        inputs = [array for array in self.reads if own[array].data is None]
        outputs = _as_one_stage([own.get(array, array) for array in self.outputs])
        computation = Computation([own[array] for array in inputs], outputs)
        original = {copy: array for array, copy in own.items()}
        return computation, [
            *inputs,
            *map(original.__getitem__, computation.constants),
            *self.outputs,
        ]

    def key(self, computation: Computation) -> Hashable:
        """A key that is equal for kernels that can share their code.

        Names count only where an index can be out of range, because the error's message has them.
        """
        gathers = [stage for stage in self.operators if can_fault(stage)]
        ranges = [(size.lo, size.hi, size.typical) for size in computation.sizes]
        return serial.key_of(computation), *ranges, *(a.name for x in gathers for a in x.inputs)


def _as_one_stage(arrays: Sequence[Array]) -> Sequence[Array]:
    """Make sibling outputs the results of one new stage, into which they can be inlined."""
    if len({array.producer for array in arrays}) == 1 or len({a.shape for a in arrays}) > 1:
        return arrays
    axes = tuple(Var(f"i{n}", extent) for n, extent in enumerate(arrays[0].shape))
    copies = tuple(Read(array, axes) for array in arrays)
    return Definition("siblings", axes, copies).with_new_outputs().outputs
