"""A stage as the rules see it: the loops that are still to be placed, and what they read."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import TypeVar

from tensorsched.caching import cached_property
from tensorsched.ir import index
from tensorsched.ir.expr import Buffer, Expr, Read, Var, is_op
from tensorsched.ir.walk import postorder, reads_in, substitute
from tensorsched.language.definition import Definition
from tensorsched.lowering.vectors import lanes_for
from tensorsched.schedule import Axis, Schedule, Stage
from tensorsched.schedule.regions import extents_of
from tensorsched.sketch import costs
from tensorsched.sketch.knobs import Knobs, Option
from tensorsched.target import Target

_Kind = TypeVar("_Kind", bound=Option)
# Below this many cycles a second thread costs about as much as it saves.
_PARALLEL_CYCLES = 16_000
# Operations that unrolling may write out for one statement. Compile time follows it.
_UNROLLED_OPERATIONS = 1_500


@dataclass
class Context:
    """What all rules share while they derive one schedule."""

    schedule: Schedule
    knobs: Knobs
    target: Target
    scheduled: set[int] = field(default_factory=set)
    constant: set[Buffer] = field(default_factory=set)  # known at build time

    def __post_init__(self) -> None:
        self.state = self.schedule._state
        self.constant.update(array for array in self.state.arrays if array.data is not None)
        for number in self.state.stages():
            definition = self.definition(number)
            if definition.inputs and self.constant.issuperset(definition.inputs):
                self.constant.update(definition.outputs)

    def stage(self, number: int) -> Stage:
        return Stage(self.state, number)

    def definition(self, number: int) -> Definition:
        return self.state.plans[number].definition

    def sources(self, number: int) -> list[int]:
        return list(dict.fromkeys(self.state.sources(self.state.plans[number])))

    def is_movable(self, number: int) -> bool:
        """Whether a stage is still free to run inside another, and would not be better early."""
        fixed = number in self.scheduled or self.state.is_output(number)
        return not fixed and self.definition(number).outputs[0] not in self.constant

    def knob(self, number: int, name: str, options: Iterable[_Kind], default: _Kind) -> _Kind:
        """Named by the stage's number, which a computation of another shape shares."""
        if self.definition(number).outputs[0] in self.constant:  # It takes no time of a call.
            return default
        return self.knobs(f"{number}.{name}", options, default)


@dataclass(frozen=True)
class Dim:
    """A loop, with the variables of the reads that it moves. The last moves by one a step."""

    axis: Axis
    vars: tuple[Var, ...]
    extent: int


def size_of(dims: Iterable[Dim]) -> int:
    return math.prod(dim.extent for dim in dims)


def moves(read: Read, dim: Dim) -> bool:
    return not read.vars.isdisjoint(dim.vars)


def stride(read: Read, dim: Dim) -> int | None:
    """In elements, or None where the steps are uneven."""
    return index.stride(index.flatten(read.indices, read.buffer.strides), dim.vars[-1])


class Work:
    """A rule takes loops out of `dims` and `terms`, and ends by calling `arrange`."""

    def __init__(self, context: Context, number: int) -> None:
        context.scheduled.add(number)
        self.context, self.number, self.target = context, number, context.target
        self.stage, self.definition = context.stage(number), context.definition(number)
        definition, extents = self.definition, extents_of(context.state, number)

        def dims(axes: Sequence[Axis], variables: Sequence[Var]) -> list[Dim]:
            pairs = zip(axes, variables, strict=True)
            return [Dim(axis, (var,), extents[axis._loop]) for axis, var in pairs]

        spatial = dims(self.stage.axes, definition.axes)
        self.outer = [dim.axis for dim in spatial if dim.extent == 1]
        self.dims = [dim for dim in spatial if dim.extent > 1]
        self.terms = dims(self.stage.reduce_axes, definition.reduce_axes)
        self.exprs = definition.reduction.terms if definition.reduction else definition.results
        self.reads = reads_in(self.exprs)
        self.lanes = lanes_for(definition, self.target)
        # Whether threads may still be given out: not inside a loop that has done so.
        self.is_root = context.state.plans[number].computed_at is None
        # Buffers that are made inside the same nest, and so have another shape than their tensor.
        self.local: set[Buffer] = set()

    def knob(self, name: str, options: Iterable[_Kind], default: _Kind) -> _Kind:
        return self.context.knob(self.number, name, options, default)

    def threads(self, cycles: float | None = None) -> int:
        """How many to share the work among. Ask once."""
        cycles = costs.cycles(self.definition, self.lanes) if cycles is None else cycles
        if not self.is_root or self.target.threads == 1 or cycles < _PARALLEL_CYCLES / 8:
            return 1
        if cycles > 8 * _PARALLEL_CYCLES or self.knob(
            "parallel", [False, True], cycles >= _PARALLEL_CYCLES
        ):
            return self.target.threads
        return 1

    @cached_property
    def most_copies(self) -> int:
        """Of the stage's statement, for unrolling."""
        exprs = self.definition.expressions
        return max(_UNROLLED_OPERATIONS // (costs.arithmetic(exprs) + len(reads_in(exprs)) + 1), 1)

    def feeders(self) -> list[int]:
        """The element-wise stages that only this one reads, and that are not placed yet."""
        context = self.context
        return [
            source
            for source in context.sources(self.number)
            if not (context.definition(source).reduction or context.definition(source).scan)
            and context.is_movable(source)
            and context.state.consumers(source) == [self.number]
            and costs.points(context.definition(source))
        ]

    def split(self, dim: Dim, size: int) -> tuple[Dim, Dim]:
        """The outer part's variables only tell which reads it moves."""
        outer, inner = self.stage.split(dim.axis, size)
        size = min(size, dim.extent)
        return Dim(outer, dim.vars, costs.ceil_div(dim.extent, size)), Dim(inner, dim.vars, size)

    def join(self, dims: Sequence[Dim]) -> Dim:
        if len(dims) == 1:
            return dims[0]
        axes, loops = [dim.axis for dim in dims], self.stage.loops
        at = loops.index(axes[0])
        if list(loops[at : at + len(axes)]) != axes:
            before, after = (
                [x for x in part if x not in axes] for part in (loops[:at], loops[at:])
            )
            self.stage.reorder(*before, *axes, *after)
        variables = tuple(var for dim in dims for var in dim.vars)
        return Dim(self.stage.fuse(*axes), variables, size_of(dims))

    def is_one_run(self, outer: Dim, inner: Dim) -> bool:
        """Whether each read goes on in `outer` just where `inner` ends."""
        if inner.extent != math.prod(var.extent for var in inner.vars):
            return False
        for read in self.reads:
            near, far = stride(read, inner), stride(read, outer)
            if near is None or far != near * inner.extent or (far and read.buffer in self.local):
                return False
        return True

    def carve(
        self, dims: Sequence[Dim], size: int, granule: int = 1
    ) -> tuple[list[Dim], list[Dim]]:
        """Loops over pieces of about `size` iterations, and those within a piece.

        The last of `dims` is cut only at multiples of `granule`.
        """
        at = len(dims)
        while at and dims[at - 1].extent <= max(size, granule):
            at -= 1
            size, granule = size // dims[at].extent, 1
        if not at:
            return [], list(dims)
        part = costs.even_part(dims[at - 1].extent, size, granule)
        if part == 1:
            return list(dims[:at]), list(dims[at:])
        outer, inner = self.split(dims[at - 1], part)
        return [*dims[: at - 1], outer], [inner, *dims[at:]]

    def share(self, dims: Sequence[Dim], threads: int) -> Axis | None:
        """Place `dims` next, as one loop whose iterations are the threads' tasks."""
        if not dims:
            return None
        tasks = self.join(dims)
        if threads > 1 and tasks.extent > 1:
            self.stage.parallel(tasks.axis)
        self.outer.append(tasks.axis)
        return tasks.axis

    def arrange(self, dims: Iterable[Dim]) -> None:
        order = (*self.outer, *(dim.axis for dim in dims))
        if order != self.stage.loops:
            self.stage.reorder(*order)

    def split_at_periods(self) -> None:
        """Where reads divide an index, as groups do, give quotient and remainder a loop each."""
        for node in postorder(self.reads):
            found = [d for d in self.dims if is_op(node, "floordiv") and d.vars == node.args[:1]]
            if not found or found[0].extent != found[0].vars[0].extent:
                continue
            dim, period = found[0], node.args[1].lo
            if dim.extent % period == 0:
                parts = [
                    replace(each, vars=(Var(each.axis.name, each.extent),))
                    for each in self.split(dim, period)
                ]
                whole: Expr = index.add(index.mul(parts[0].vars[0], period), parts[1].vars[0])
                self.reads = reads_in(substitute(self.reads, {dim.vars[0]: whole}))
                at = self.dims.index(dim)
                self.dims[at : at + 1] = parts
