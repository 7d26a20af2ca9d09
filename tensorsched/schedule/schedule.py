"""The handle that users hold for a whole schedule."""

import copy
from collections.abc import Callable, Sequence
from typing import Any

from tensorsched.errors import ScheduleError
from tensorsched.ir.printer import quote
from tensorsched.language.definition import Computation
from tensorsched.language.promotion import element_type
from tensorsched.language.tensor import Tensor, arrays_of, output_arrays
from tensorsched.language.value import Value, as_value
from tensorsched.schedule.display import format_schedule
from tensorsched.schedule.layout import digits_of
from tensorsched.schedule.operands import AS_IT_IS, UINT4, checked_part
from tensorsched.schedule.stage import Axis, AxisLike, Stage, known_array
from tensorsched.schedule.state import State
from tensorsched.schedule.trace import replay, specialize, take_step
from tensorsched.schedule.versions import split_ranges

StageKey = Tensor | Stage | str | Sequence[Tensor]


class Schedule:
    """How to compute `outputs`: at first with plain loops, one stage after another.

    `trace` replays another schedule's steps. A step that is refused changes nothing.
    """

    __slots__ = ("_given", "_state")

    def __init__(
        self, outputs: Tensor | Sequence[Tensor], *, trace: Sequence[Sequence[Any]] = ()
    ) -> None:
        self._given = arrays_of(outputs, "outputs")
        self._state = State(output_arrays(outputs))
        replay(self._state, trace)

    def __str__(self) -> str:
        return format_schedule(self._state)

    def __repr__(self) -> str:
        names = ", ".join(quote(array.name) for array in self._given)
        return f"<Schedule of {names}, {len(self._state.trace)} steps>"

    def __getitem__(self, key: StageKey) -> Stage:
        state = self._state
        if isinstance(key, list | tuple) and key:  # the tensors of a stage that yields a tuple
            key = key[0]
        if isinstance(key, Stage) and key._state is state:
            return key
        if isinstance(key, str):
            found = [number for number, name in enumerate(state.stage_names) if name == key]
            if len(found) == 1:
                return Stage(state, found[0])
            names = ", ".join(map(quote, dict.fromkeys(state.stage_names[:50])))
            raise ScheduleError(
                f"{len(found) or 'no'} stages are named {key!r}. Use the tensor itself, or an "
                f"item of .stages: {names}."
            )
        array = known_array(state, key)
        if array not in state.producers:
            raise ScheduleError(
                f"{quote(array.name)} is given, not computed, so it has no loops. "
                "Use s.cache_read to get a stage that copies it."
            )
        return Stage(state, state.producers[array])

    @property
    def stages(self) -> tuple[Stage, ...]:
        """The stages that are not inlined, producers first."""
        return tuple(Stage(self._state, number) for number in self._state.stages())

    @property
    def trace(self) -> list[list[Any]]:
        """The steps so far, as plain JSON data."""
        return copy.deepcopy(self._state.trace)

    def cache_read(
        self,
        tensor: Tensor,
        *,
        scope: str = "local",
        layout: Callable[..., Any] | None = None,
        readers: Sequence[StageKey | Axis] = (),
    ) -> Tensor:
        """Add a stage that copies `tensor`, and make its `readers` (all, if none) read the copy.

        `layout` maps an element's indices to its place in the copy, which is padded with zeros
        as needed: `lambda k, j: (j // 32, k, j % 32)`. The new stage's axes are the copy's.

        A stage that reads `tensor` in several ways may be named by some of its axes. Then only
        its reads whose indices use all those axes go to the copy.
        """
        array = known_array(self._state, tensor)
        listed: Sequence[Any] = readers if isinstance(readers, list | tuple) else [readers]
        named = [
            self[Stage(x._state, x._loop.stage)]._own(x) if isinstance(x, Axis) else self[x]._number
            for x in listed
        ]
        made = take_step(self._state, "cache_read", array, scope, digits_of(layout, array), named)
        return Stage(self._state, made).outputs[0]

    def cache_operand(
        self,
        stage: StageKey,
        tensors: Tensor | Sequence[Tensor],
        *,
        dtype: object = None,
        layout: Callable[..., Any] | None = None,
    ) -> Tensor:
        """Add a stage that computes one operand of a reduction's terms, and give its tensor.

        The operand is the largest part of the terms that reads `tensors` and nothing else, and that
        `dtype` is known to hold exactly, perhaps with an offset. `layout` is as in `cache_read`,
        and gets the operand's indices in the order of the stage's own axes.

        With the dtype "uint4", the 2, 4 or 8 elements along the layout's last axis share a word.
        """
        state, number = self._state, self[stage]._number
        listed = tensors if isinstance(tensors, list | tuple) else [tensors]
        arrays = [known_array(state, each) for each in listed]
        is_nibble = isinstance(dtype, str) and dtype == UINT4.name
        stored = AS_IT_IS if dtype is None else (UINT4 if is_nibble else element_type(dtype)).name
        digits = digits_of(
            layout, checked_part(state.plans[number].definition, arrays, stored).array
        )
        made = take_step(state, "cache_operand", number, arrays, stored, digits)
        return Stage(state, made).outputs[0]

    def cache_write(self, tensor: StageKey, *, scope: str = "local") -> Any:
        """Add a stage that computes `tensor`, which then only copies from it. Gives its tensor."""
        return self._tensors(take_step(self._state, "cache_write", self[tensor]._number, scope))

    def rfactor(self, tensor: StageKey, axis: AxisLike | Sequence[AxisLike]) -> Any:
        """Add a stage with one partial result for each iteration of a reduction loop.

        C[i] = sum over ko, ki     ->     F[i, ki] = sum over ko;  C[i] = sum over ki of F[i, ki]

        Gives `F`, whose last axis is not a reduction, and so may run in parallel. An update
        with a combiner becomes a reduction too, and `F` an update with the loops that it had.

        The loops of a list become the first axes of `F` instead, as in F[ki, i].
        """
        own = self[tensor]._own
        loops = [*map(own, axis)] if isinstance(axis, list | tuple) else own(axis)
        return self._tensors(take_step(self._state, "rfactor", loops))

    def specialize(self, condition: Value) -> "Schedule":
        """Add a version of this schedule, which runs when the sizes meet `condition`. Gives it.

        The condition limits single sizes, as in `(n <= 8) & (m == 1)`. The version starts with the
        steps taken so far, and later steps change only the schedule that they are called on.
        """
        ranges, others = split_ranges(as_value(condition)._expr)
        if others or not ranges or any(lo > hi for lo, hi in ranges.values()):
            raise ScheduleError(
                f"cannot specialize on {condition}. Compare single sizes with numbers, in a way "
                "that some sizes meet and others do not, and join the comparisons with &."
            )
        return handle_of(specialize(self._state, ranges))

    def _tensors(self, stage: int) -> Tensor | tuple[Tensor, ...]:
        made = Stage(self._state, stage).outputs
        return made if len(made) > 1 else made[0]


def handle_of(state: State) -> Schedule:
    schedule = object.__new__(Schedule)
    schedule._given, schedule._state = list(state.outputs), state
    return schedule


def state_for(computation: Computation, schedule: object) -> State:
    """The schedule's state, once it is known to be for these outputs."""
    if not isinstance(schedule, Schedule):
        raise ScheduleError(f"schedule= takes a ts.Schedule, got {type(schedule).__name__}.")
    if schedule._state.is_version:
        raise ScheduleError("this is one version. Build the schedule that it was specialized from.")
    if tuple(schedule._state.outputs) == computation.outputs:
        return schedule._state
    # An output that is also an input, or is listed twice, is replaced by a copy. The schedule and
    # the computation each made their own, so compare what they are copies of.
    ours = zip(schedule._given, schedule._state.outputs, computation.outputs, strict=False)
    if len(schedule._given) == len(computation.outputs) and all(
        theirs is made
        or (given is not made and theirs.producer and theirs.producer.inputs == (given,))
        for given, made, theirs in ours
    ):
        return schedule._state
    raise ScheduleError(
        f"{schedule!r} was made for other outputs, or another order of them. "
        "Make it from the same tensors: ts.Schedule(outputs, trace=s.trace) replays one."
    )
