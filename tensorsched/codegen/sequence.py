"""What a graph's module does, as data: calls of its kernels' modules, and where buffers lie."""

from collections import abc, defaultdict
from dataclasses import dataclass
from typing import NamedTuple

from tensorsched.caching import cached_property
from tensorsched.codegen import arena
from tensorsched.codegen.module import Module
from tensorsched.ir import control
from tensorsched.ir.control import Loop, Region, Require, Step
from tensorsched.ir.expr import Buffer, Expr, SizeVar
from tensorsched.ir.extents import sizes_in
from tensorsched.ir.stmt import Program
from tensorsched.ir.types import INT64

NO_MEMORY = "MemoryError: there is not enough memory for an array whose size comes from data"


class PlannedCall(NamedTuple):
    """A call of one part's entry point, with the buffer for each of its slots."""

    part: int
    entry: str
    buffers: abc.Sequence[Buffer | None]
    sizes: abc.Sequence[Expr] = ()


class Block(NamedTuple):
    """Memory from the heap. It grows to `bytes` whenever the local size `size` gets a value."""

    size: SizeVar
    offsets: dict[Buffer, int]
    bytes: int


@dataclass(frozen=True)
class Sequence:
    """A graph's steps. A buffer may take over the memory of the one that it `overwrites`."""

    inputs: tuple[Buffer, ...]
    outputs: tuple[Buffer, ...]
    constants: tuple[Buffer, ...]
    parts: tuple[Module, ...]
    setup: abc.Sequence[PlannedCall]
    run: abc.Sequence[Step]
    overwrites: abc.Mapping[Buffer, Buffer]
    sizes: tuple[SizeVar, ...] = ()

    @cached_property
    def calls(self) -> list[PlannedCall]:
        """All those of `run`, at any depth."""
        return [step for step in control.steps_in(self.run) if control.is_work(step)]

    @cached_property
    def local_sizes(self) -> dict[SizeVar, int]:
        """Each with its place in the order in which they get their values."""
        bound = filter(None, map(control.size_bound_by, control.steps_in(self.run)))
        return {size: n for n, size in enumerate(bound)}

    def latest_size(self, extents: abc.Iterable[int | Expr]) -> SizeVar | None:
        """Of the local sizes in these, the one that gets its value last."""
        found = [size for size in sizes_in(extents) if size in self.local_sizes]
        return max(found, key=self.local_sizes.__getitem__, default=None)

    @cached_property
    def descriptors(self) -> dict[Buffer, Buffer]:
        """What a call gives in place of each output whose shape comes from data."""
        return {
            x: Buffer(x.name, (2 + len(x.shape),), INT64)
            for x in self.outputs
            if self.latest_size(x.shape)
        }

    @cached_property
    def own_faults(self) -> tuple[str, ...]:
        errors = [step.error for step in control.steps_in(self.run) if isinstance(step, Require)]
        return tuple(dict.fromkeys([*errors, NO_MEMORY])) if self.local_sizes or errors else ()

    @cached_property
    def program(self) -> Program:
        """A program that lists the buffers and the faults, and has no loops."""
        given = {None, *self.inputs, *self.outputs, *self.constants}
        in_setup, in_run = (
            dict.fromkeys(b for each in used for b in each if b and b not in given)
            for used in ([step.buffers for step in self.setup], self.uses.steps)
        )
        derived = tuple(buffer for buffer in in_setup if buffer in in_run)
        temporaries = (b for b in in_setup | in_run if (b in in_setup) != (b in in_run))
        return Program(
            self.inputs,
            tuple(self.descriptors.get(each, each) for each in self.outputs),
            self.constants,
            derived,
            tuple(b for b in temporaries if not self.latest_size(b.shape)),
            (),
            (),
            (*(fault for part in self.parts for fault in part.faults), *self.own_faults),
            self.sizes,
        )

    @cached_property
    def uses(self) -> "Uses":
        return Uses(self.run)

    @cached_property
    def placement(self) -> tuple[dict[Buffer, int], int]:
        """Where each temporary of `run` starts in the arena, and where the last of them ends."""
        return self.placed(self.uses.steps, set(self.program.temporaries))

    @cached_property
    def blocks(self) -> list[Block]:
        """The buffers that one local size decides share a block. An output has one to itself."""
        groups: defaultdict[tuple[SizeVar, Buffer | None], set[Buffer]] = defaultdict(set)
        for buffer in dict.fromkeys(buffer for used in self.uses.steps for buffer in used):
            if size := self.latest_size(buffer.shape):
                groups[size, buffer if buffer in self.descriptors else None].add(buffer)
        return [Block(size, *self.placed(self.uses.steps, x)) for (size, _), x in groups.items()]

    def placed(
        self, steps: abc.Sequence[abc.Sequence[Buffer | None]], buffers: abc.Container[Buffer]
    ) -> tuple[dict[Buffer, int], int]:
        used = [[each for each in step if each and each in buffers] for step in steps]
        return arena.place(used, self.overwrites)


class Uses:
    """The buffers that each step uses, with the bodies of regions written out in order.

    A loop has two more steps, before and after its body. They use all that must outlast a trip,
    which `lasting` has too.
    """

    def __init__(self, steps: abc.Sequence[Step]) -> None:
        self.steps: list[list[Buffer]] = []
        self.lasting: dict[Loop, list[Buffer]] = {}
        self._first_use: dict[Buffer, int] = {}
        self._add_all(steps)

    @staticmethod
    def of(loop: Loop) -> list[Buffer]:
        """All that a loop's body uses."""
        return [buffer for used in Uses(loop.bodies[0].steps).steps for buffer in used]

    def _add(self, buffers: abc.Iterable[Buffer | None]) -> None:
        self.steps.append([each for each in buffers if each])
        for buffer in self.steps[-1]:
            self._first_use.setdefault(buffer, len(self.steps) - 1)

    def _add_all(self, steps: abc.Sequence[Step]) -> None:
        for step in steps:
            if not isinstance(step, Region):
                self._add(step.buffers if control.is_work(step) else control.arrays_of(step))
                continue
            # A loop exchanges the memory of an output and of a result that is another buffer.
            results = [x for body in step.bodies for x in body.results if isinstance(step, Loop)]
            start = len(self.steps)
            self._add([*step.inits, *step.outputs, *results])
            for body in step.bodies:
                self._add_all(body.steps)
                self._add([*body.results, *step.outputs])
            if isinstance(step, Loop):
                inside = dict.fromkeys(x for used in self.steps[start + 1 :] for x in used)
                self.lasting[step] = [x for x in inside if self._first_use[x] <= start]
                self._add(self.lasting[step])
