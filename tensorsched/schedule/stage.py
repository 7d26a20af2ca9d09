"""The handles that users hold for a stage and for its loops."""

from __future__ import annotations

import operator
from contextlib import suppress
from typing import Any, SupportsIndex

from tensorsched.errors import ScheduleError
from tensorsched.ir.printer import quote
from tensorsched.language.definition import Array
from tensorsched.language.ranges import ReduceAxis
from tensorsched.language.sizes import for_users
from tensorsched.language.tensor import Tensor
from tensorsched.language.value import Value
from tensorsched.schedule.custom_instruction import Instruction
from tensorsched.schedule.plan import Loop, Plan
from tensorsched.schedule.regions import extents_of
from tensorsched.schedule.state import State
from tensorsched.schedule.trace import live_stage, take_step


class Axis:
    """One loop of a stage."""

    __slots__ = ("_loop", "_state")

    def __init__(self, state: State, loop: Loop) -> None:
        self._state, self._loop = state, loop

    @property
    def name(self) -> str:
        return self._loop.name

    @property
    def is_reduction(self) -> bool:
        return self._loop.is_reduction

    @property
    def extent(self) -> int:
        """The number of iterations, as the stage is placed now. An empty axis counts as 1."""
        extents = extents_of(self._state, live_stage(self._state, self._loop.stage))
        if self._loop not in extents:
            raise ScheduleError(
                f"{self._state.describe(self._loop)} {self._state.removal_notes[self._loop]}."
            )
        return for_users((extents[self._loop],))[0]

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Axis) and other._loop is self._loop

    def __hash__(self) -> int:
        return hash(self._loop)

    def __repr__(self) -> str:
        return f"<{self._state.describe(self._loop)}>"


# What a primitive takes for a loop: a handle, or the value that `ts.reduce_axis` gave.
AxisLike = Axis | Value


class Stage:
    """One computed tensor, or a tuple of them, within a schedule: `s[C]`."""

    __slots__ = ("_number", "_state")

    def __init__(self, state: State, number: int) -> None:
        self._state, self._number = state, number

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Stage):
            return False
        return other._state is self._state and other._number == self._number

    def __hash__(self) -> int:
        return self._number

    def __repr__(self) -> str:
        return f"<stage {quote(self.name)}>"

    @property
    def _plan(self) -> Plan:
        return self._state.plans[live_stage(self._state, self._number)]

    @property
    def name(self) -> str:
        return self._state.stage_names[self._number]

    @property
    def inputs(self) -> tuple[Tensor, ...]:
        """The tensors that the stage reads, after the steps so far."""
        return tuple(map(Tensor, self._plan.definition.inputs))

    @property
    def outputs(self) -> tuple[Tensor, ...]:
        return tuple(map(Tensor, self._plan.definition.outputs))

    @property
    def axes(self) -> tuple[Axis, ...]:
        """The loops over the result's dimensions, as they were before any split."""
        return self._handles(self._plan.axes)

    @property
    def reduce_axes(self) -> tuple[Axis, ...]:
        return self._handles(self._plan.reduce_axes)

    @property
    def loops(self) -> tuple[Axis, ...]:
        """The loops as they are now, outermost first."""
        return self._handles(self._plan.loops)

    def _handles(self, loops: tuple[Loop, ...]) -> tuple[Axis, ...]:
        return tuple(Axis(self._state, loop) for loop in loops)

    def _own(self, axis: object) -> Loop:
        if isinstance(axis, Axis) and Stage(axis._state, axis._loop.stage) == self:
            return axis._loop
        if isinstance(axis, ReduceAxis) and (found := self._plan.loop_over(axis._var)):
            return found
        names = ", ".join(quote(loop.name) for loop in self._plan.loops) or "none"
        if isinstance(axis, ReduceAxis):
            plans = map(self._state.plans.__getitem__, self._state.stages())
            others = ", ".join(quote(plan.name) for plan in plans if plan.loop_over(axis._var))
            mend = f"Use it with a stage that does: {others}." if others else "No stage does now."
            raise ScheduleError(
                f"{quote(self.name)} does not reduce over this axis {axis!r}. {mend} "
                f"The loops of {quote(self.name)} are in its .loops: {names}."
            )
        raise ScheduleError(
            f"{axis!r} is not a loop of {quote(self.name)} in this schedule. Take one from its "
            f".axes, .reduce_axes or .loops: {names}."
        )

    def _host_loop(self, stage: object, axis: object) -> Loop:
        if not isinstance(stage, Stage) or stage._state is not self._state:
            raise ScheduleError(f"{stage!r} is not a stage of this schedule. Write s[tensor].")
        return stage._own(axis)

    def split(
        self,
        axis: AxisLike,
        factor: SupportsIndex | None = None,
        *,
        parts: SupportsIndex | None = None,
    ) -> tuple[Axis, Axis]:
        """Cut a loop into runs of `factor` iterations, or into `parts` runs. Neither need divide.

        for i in range(30):     ->     for io in range(4):
                                         for ii in range(8):     # i = io * 8 + ii, if i < 30
        """
        if (factor is None) == (parts is None):
            raise ScheduleError("split takes a factor or parts=. Give exactly one.")
        name, size = ("split", factor) if parts is None else ("split_into", parts)
        outer, inner = self._handles(take_step(self._state, name, self._own(axis), _whole(size)))
        return outer, inner

    def tile(
        self, x: AxisLike, y: AxisLike, x_factor: SupportsIndex, y_factor: SupportsIndex
    ) -> tuple[Axis, Axis, Axis, Axis]:
        """Split two loops, and put both outer parts outside both inner ones.

        for i: for j:     ->     for io: for jo: for ii: for ji:
        """
        with self._state.all_or_nothing():
            (xo, xi), (yo, yi) = self.split(x, x_factor), self.split(y, y_factor)
            self.reorder(xo, yo, xi, yi)
        return xo, yo, xi, yi

    def fuse(self, *axes: AxisLike) -> Axis:
        """Join neighbouring loops, given outermost first.

        for i in range(4): for j in range(8):     ->     for i_j in range(32):
        """
        return Axis(self._state, take_step(self._state, "fuse", [self._own(a) for a in axes]))

    def reorder(self, *axes: AxisLike) -> None:
        """Put these loops in this order, in the places that they hold among the others.

        for i: for j: for k:     reorder(k, j)     ->     for i: for k: for j:
        """
        if axes:
            take_step(self._state, "reorder", [self._own(axis) for axis in axes])

    def vectorize(self, axis: AxisLike) -> None:
        """Run a loop of any length on vector lanes, innermost, as many vectors as it takes.

        A reduction loop keeps a partial result in each lane, and combines them at the end.
        """
        take_step(self._state, "vectorize", self._own(axis))

    def unroll(self, axis: AxisLike) -> None:
        """Write out a loop's iterations.

        A reduction keeps the totals of its inner unrolled and vectorized loops in registers.
        """
        take_step(self._state, "unroll", self._own(axis))

    def parallel(self, axis: AxisLike) -> None:
        """Share a loop's iterations among threads. Inside another such loop, it runs in order."""
        take_step(self._state, "parallel", self._own(axis))

    def bind(self, axis: AxisLike, index: str) -> None:
        """Give each iteration to one block or thread of a GPU: "blockIdx.x" to "threadIdx.z".

        A reduction loop can take "threadIdx.x". Those threads then combine their totals.
        """
        take_step(self._state, "bind", self._own(axis), index)

    def tensorize(self, axis: AxisLike, instruction: Instruction | str) -> None:
        """Do the two innermost loops, from `axis` on, with one instruction, given or named.

        for ji in range(16):
          for ki in range(4):     ->     C[i, jo * 16 : +16] = instruction(...)

        On a target that lacks it, and at a reduction's ragged end, plain vector code runs.
        A GPU's tensor cores do three loops: "mma.float16" takes 16 rows, 8 columns and 16 terms.
        Each iteration of the loops on threads then takes a warp, or four for a "wgmma".
        """
        take_step(self._state, "tensorize", self._own(axis), instruction)

    def prefetch(self, tensor: Tensor, axis: AxisLike, distance: SupportsIndex = 1) -> None:
        """In each iteration of a loop, ask for what one `distance` later will read of `tensor`."""
        array = known_array(self._state, tensor)
        take_step(self._state, "prefetch", array, self._own(axis), _whole(distance))

    def stream(self) -> None:
        """Store whole vectors past the caches. This suits a result too large to stay in them."""
        take_step(self._state, "stream", self._number)

    def inline(self) -> None:
        """Store nothing: work each element out where it is read.

        P[i] = A[i] * 2;  C[i] = P[i] + 1     ->     C[i] = A[i] * 2 + 1

        A reduction merges into its only consumer, which gets its reduce axes.
        """
        take_step(self._state, "inline", self._number)

    def expand(self) -> None:
        """Write a short reduction out term by term, which makes the stage element-wise.

        P[i] = sum(A[i + k] for k in range(3))     ->     P[i] = 0 + A[i] + A[i + 1] + A[i + 2]

        It can then be inlined into any consumers, and neighbouring elements can share terms.
        """
        take_step(self._state, "expand", self._number)

    def compute_at(self, stage: Stage, axis: AxisLike) -> None:
        """In each iteration of another stage's loop, compute just what that iteration reads.

        for i: P[i] = ...                         for io:
        for io: for ii: C[i] = P[i]     ->          for i in range(8): P[i] = ...
                                                    for ii: C[i] = P[ii]

        The loop must enclose every stage that reads this one, so attach consumers first.
        """
        take_step(self._state, "compute_at", self._number, self._host_loop(stage, axis))

    def compute_root(self) -> None:
        """Compute the whole tensor, outside all other loops, as a stage does at first."""
        take_step(self._state, "compute_root", self._number)

    def store_at(self, stage: Stage, axis: AxisLike) -> None:
        """Keep the values from one iteration of the compute_at loop to the next.

        Where that loop slides a window along one dimension, each step then computes only what
        is new, in a ring of rows. A vectorized stage does not slide along its last dimension.
        """
        take_step(self._state, "store_at", self._number, self._host_loop(stage, axis))

    def online_softmax(self, size: SupportsIndex | None = None) -> tuple[Tensor, ...]:
        """Compute a softmax and its weighted sum, as in attention, in one pass over each row.

        This stage must be the weights `exp(x - max(x))`, summed both plain and times a factor.
        Rows are cut into pieces of `size`. Gives each piece's maximum, weights, sum and weighted
        sum. The stage of the weighted sum then reduces over pieces, and rescales as it goes.

        With no size it reduces over the row itself, which tensor cores can do a tile at a time.
        If the scores come from a reduction, that stage then keeps only its totals, and is given.
        """
        if size is None:
            made = take_step(self._state, "online_softmax_by_term", self._number)
        else:
            made = take_step(self._state, "online_softmax", self._number, _whole(size))
        return tuple(map(Tensor, made))

    def store_in(self, scope: str) -> None:
        """With "shared", an attached stage holds what all threads of a GPU's block read of it.

        They compute it together, as its own loops are bound, between barriers. With "warp", a
        stage on tensor cores keeps its results in the registers of the warp that is to read them.
        """
        take_step(self._state, "store_in", self._number, scope)

    def pad_rows(self, count: SupportsIndex) -> None:
        """Leave `count` elements after each row in shared memory, so that a column changes bank."""
        take_step(self._state, "pad_rows", self._number, _whole(count))

    def double_buffer(self) -> None:
        """The same as `pipeline(2)`."""
        take_step(self._state, "double_buffer", self._number)

    def pipeline(self, depth: SupportsIndex) -> None:
        """Keep `depth` shared buffers, and fill those of later iterations while one is read."""
        take_step(self._state, "pipeline", self._number, _whole(depth))

    def swizzle(self) -> None:
        """Permute the 16-byte pieces of each row in shared memory, so that a column changes bank.

        Unlike `pad_rows` it wastes no room, and it is the layout that "wgmma" reads.
        """
        take_step(self._state, "swizzle", self._number)

    def bulk_copy(self) -> None:
        """Let Hopper's copy engine fill this swizzled copy. On other chips, its own loops run."""
        take_step(self._state, "bulk_copy", self._number)


def known_array(state: State, tensor: object) -> Array:
    array = isinstance(tensor, Tensor) and state.resized_arrays.get(tensor._array, tensor._array)
    if not array or array not in state.array_numbers:
        raise ScheduleError(
            f"{tensor!r} is not a tensor of this schedule. Use one that its outputs depend on."
        )
    return array


def _whole(value: Any) -> Any:
    """Converts NumPy's integers to Python's. Anything else is left for the step to refuse."""
    with suppress(TypeError):
        return operator.index(value)
    return value
