"""One stage as a rule sees it: the loops that are still to be placed, and what they read."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import TypeVar

from tensorsched.caching import cached_property
from tensorsched.ir import index
from tensorsched.ir.borders import interior, is_choice
from tensorsched.ir.expr import Buffer, Expr, Read, Var, is_op
from tensorsched.ir.walk import postorder, reads_in, substitute
from tensorsched.lowering import costs
from tensorsched.lowering.vectors import lanes_for
from tensorsched.schedule import Axis
from tensorsched.schedule.regions import extents_of
from tensorsched.sketch.context import Context
from tensorsched.sketch.knobs import Option

_Kind = TypeVar("_Kind", bound=Option)

# These are hand-set estimates.
# Within this factor of `costs.PARALLEL_CYCLES` the estimate may be wrong, so the tuner tries both.
_PARALLEL_UNCERTAINTY = 8
# The most operations that unrolling may write out for one statement, which bounds compile time.
_UNROLLED_OPERATIONS = 1_500


@dataclass(frozen=True)
class Dim:
    """A loop of the schedule, with the index variables that change as it runs.

    A fused loop has several variables. The last of them advances by one in each iteration.
    """

    axis: Axis
    vars: tuple[Var, ...]
    extent: int


def size_of(dims: Iterable[Dim]) -> int:
    return math.prod(dim.extent for dim in dims)


def varies_with(read: Read, dim: Dim) -> bool:
    """Whether the read's address changes along the loop. Otherwise it is invariant there."""
    return not read.vars.isdisjoint(dim.vars)


def stride(read: Read, dim: Dim) -> int | None:
    """How many elements the read advances in each iteration, or None if that is not constant."""
    return stride_in(read, dim.vars[-1])


def stride_in(read: Read, var: Var) -> int | None:
    """A clamp or a mirror does not count, since only the edge tiles have it."""
    indices = [interior(x) if var in x.vars else x for x in read.indices]
    return index.stride(index.flatten(indices, read.buffer.strides), var)


class StageLoops:
    """The loops of the stage that a rule is scheduling. Making one marks the stage as scheduled.

    A rule splits and fuses the loops in `spatial` and `reducing`, places the outermost ones with
    `place_tasks`, and ends by placing all the others with `place_inner`.
    """

    def __init__(self, context: Context, number: int) -> None:
        context.scheduled.add(number)
        self.context, self.number, self.target = context, number, context.target
        self.stage, self.definition = context.stage(number), context.definition(number)
        definition, extents = self.definition, extents_of(context.state, number)

        def dims(axes: Sequence[Axis], variables: Sequence[Var]) -> list[Dim]:
            pairs = zip(axes, variables, strict=True)
            return [Dim(axis, (var,), extents[axis._loop]) for axis, var in pairs]

        spatial = dims(self.stage.axes, definition.axes)
        # The loops that have their place, outermost first. Those of one iteration start there.
        self.placed = [dim.axis for dim in spatial if dim.extent == 1]
        self.spatial = [dim for dim in spatial if dim.extent > 1]
        self.reducing = dims(self.stage.reduce_axes, definition.reduce_axes)
        self.exprs = definition.reduction.terms if definition.reduction else definition.results
        self.reads = reads_in(self.exprs)
        self.lanes = lanes_for(definition, self.target)
        # Only a root stage may start threads. Any other runs inside a loop that already has.
        self.is_root = context.state.plans[number].computed_at is None
        # Buffers that are computed inside the same nest. Each holds only a part of its tensor, so
        # the tensor's strides do not apply to it.
        self.local: set[Buffer] = set()
        # In a pipeline: the axis along which the stage's window slides and by how much in a step,
        # and whether the local buffers have a plane for each channel.
        self.sliding: tuple[Var, int] | None = None
        self.is_in_a_pipeline = self.is_planar = False
        self._bounded, self._outer = set[Axis](), set[Axis]()

    def knob(self, name: str, options: Iterable[_Kind], default: _Kind) -> _Kind:
        return self.context.knob(self.number, name, options, default)

    def choose_threads(self, cycles: float | None = None) -> int:
        """How many threads run the stage. This may ask for a knob, so call it only once."""
        cycles = costs.cycles(self.definition, self.lanes) if cycles is None else cycles
        if self.is_root and not self.context.stretchy.isdisjoint(self.definition.variables):
            return self.target.threads  # Each call then tests whether its sizes make them pay.
        is_small = cycles < costs.PARALLEL_CYCLES / _PARALLEL_UNCERTAINTY
        if not self.is_root or self.target.threads == 1 or is_small:
            return 1
        is_large = cycles > _PARALLEL_UNCERTAINTY * costs.PARALLEL_CYCLES
        if is_large or self.knob("parallel", [False, True], cycles >= costs.PARALLEL_CYCLES):
            return self.target.threads
        return 1

    @property
    def all_reads(self) -> list[Read]:
        return reads_in(self.definition.expressions)

    @cached_property
    def max_unroll(self) -> int:
        """How many copies of the stage's statement unrolling may make."""
        exprs = self.definition.expressions
        return max(_UNROLLED_OPERATIONS // (costs.arithmetic(exprs) + len(reads_in(exprs)) + 1), 1)

    def private_producers(self) -> list[int]:
        """The element-wise stages that only this one reads, and that are not scheduled yet."""
        context = self.context
        return [
            producer
            for producer in context.producers(self.number)
            if context.definition(producer).is_map
            and context.can_attach(producer)
            and context.state.consumers(producer) == [self.number]
            and costs.points(context.definition(producer))
        ]

    def stretches(self, dim: Dim) -> bool:
        """Whether the loop may run much longer than `dim.extent`, so must always be blocked."""
        if self.context.stretchy.isdisjoint(dim.vars):
            return False
        if dim.axis in self._bounded:
            return False
        return dim.extent == math.prod(var.extent for var in dim.vars) or dim.axis in self._outer

    def gains_by_fusing(self, dim: Dim) -> bool:
        """Whether the loop may leave lanes idle in its last vector, which a fused one would not.

        In an attached stage, the masks of a fused symbolic loop would divide in every lane.
        """
        if self.context.symbolic.isdisjoint(dim.vars):
            return bool(dim.extent % self.lanes)
        return self.is_root

    def split(self, dim: Dim, size: int) -> tuple[Dim, Dim]:
        """The outer and the inner loop. `stride` is meaningful only for the inner one."""
        outer, inner = self.stage.split(dim.axis, size)
        self._bounded.add(inner)
        (self._outer if self.stretches(dim) else self._bounded).add(outer)
        size = min(size, dim.extent)
        return Dim(outer, dim.vars, costs.ceil_div(dim.extent, size)), Dim(inner, dim.vars, size)

    def fuse(self, dims: Sequence[Dim]) -> Dim:
        """Fuse loops into one, after making them neighbours if they are not."""
        if len(dims) == 1:
            return dims[0]
        axes, order = [dim.axis for dim in dims], self.stage.loops
        at = order.index(axes[0])
        if list(order[at : at + len(axes)]) != axes:
            before = [axis for axis in order[:at] if axis not in axes]
            after = [axis for axis in order[at:] if axis not in axes]
            self.stage.reorder(*before, *axes, *after)
        variables = tuple(var for dim in dims for var in dim.vars)
        return Dim(self.stage.fuse(*axes), variables, size_of(dims))

    def has_border_along(self, dim: Dim) -> bool:
        """Whether a read's index is clamped, mirrored or guarded at the ends of the loop."""
        borders = filter(is_choice, postorder(self.exprs))
        return any(not each.vars.isdisjoint(dim.vars) for each in borders)

    def is_contiguous(self, outer: Dim, inner: Dim) -> bool:
        """Whether every read would keep a constant stride if the two loops were fused."""
        if inner.extent != math.prod(var.extent for var in inner.vars):
            return False
        if self.sliding and self.sliding[0] in outer.vars:
            return False
        if self.has_border_along(inner):
            return False
        for read in self.reads:
            inner_stride, outer_stride = stride(read, inner), stride(read, outer)
            if inner_stride is None or outer_stride != inner_stride * inner.extent:
                return False
            if outer_stride and read.buffer in self.local:
                return False
        return True

    def strip_mine(
        self, dims: Sequence[Dim], size: int, multiple: int = 1
    ) -> tuple[list[Dim], list[Dim]]:
        """Cut a nest into blocks of about `size` iterations, by splitting at most one loop.

        Gives the loops over the blocks and the loops within a block. If the last of `dims` is the
        one that is split, its part of a block is a multiple of `multiple`.
        """
        at = len(dims)

        def must_split(at: int) -> bool:
            """However long a loop gets, there must be blocks: of tasks, or of terms."""
            return self.stretches(dims[at - 1]) and (at == 1 or dims[at - 1].axis.is_reduction)

        while at and dims[at - 1].extent <= max(size, multiple) and not must_split(at):
            at -= 1
            size, multiple = size // dims[at].extent, 1
        if not at:
            return [], list(dims)
        part = costs.even_part(dims[at - 1].extent, size, multiple)
        if dims[at - 1].extent <= size:
            part = max(size // multiple, 1) * multiple
        if part == 1:
            return list(dims[:at]), list(dims[at:])
        outer, inner = self.split(dims[at - 1], part)
        return [*dims[: at - 1], outer], [inner, *dims[at:]]

    def keep_inner_parts(self, cut: Sequence[Dim], inner: Sequence[Dim]) -> None:
        """After `strip_mine`, replace the loops that were `cut` by what is left of them."""
        parts = {dim.vars[0]: dim for dim in inner}
        self.spatial = [
            parts.get(dim.vars[0], dim)
            for dim in self.spatial
            if dim not in cut or dim.vars[0] in parts
        ]

    def place_tasks(self, dims: Sequence[Dim], threads: int) -> Axis | None:
        """Fuse `dims` into the next loop of the nest, and make it parallel if `threads` > 1."""
        if not dims:
            return None
        tasks = self.fuse(dims)
        if threads > 1 and (tasks.extent > 1 or any(map(self.stretches, dims))):
            self.stage.parallel(tasks.axis)
        self.placed.append(tasks.axis)
        return tasks.axis

    def place_inner(self, dims: Iterable[Dim]) -> None:
        """Fix the order of the nest: the loops that were placed before, and then `dims`."""
        order = (*self.placed, *(dim.axis for dim in dims))
        if order != self.stage.loops:
            self.stage.reorder(*order)

    def split_divided_indices(self) -> None:
        """Where a read has `i // n`, split `i` by `n`, so that both parts have constant strides.

        A grouped convolution finds a channel's group in this way.
        """
        for node in postorder(self.reads):
            if not is_op(node, "floordiv"):
                continue
            dim = next((dim for dim in self.spatial if dim.vars == node.args[:1]), None)
            if dim is None or dim.extent != dim.vars[0].extent:
                continue
            divisor = node.args[1].lo
            if dim.extent % divisor == 0:
                parts = [
                    replace(each, vars=(Var(each.axis.name, each.extent),))
                    for each in self.split(dim, divisor)
                ]
                whole: Expr = index.add(index.mul(parts[0].vars[0], divisor), parts[1].vars[0])
                self.reads = reads_in(substitute(self.reads, {dim.vars[0]: whole}))
                at = self.spatial.index(dim)
                self.spatial[at : at + 1] = parts
