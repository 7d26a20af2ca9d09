"""Schedules for computations with sizes.

The rules need numbers. So they run on a *stand-in*, a copy of the computation with a number for
each size, and their steps are then replayed on the real one. Any schedule is right at any size.

No one schedule is fast at every size, though: a matmul with one row wants a wide, flat tile and no
packing. So the rules also run for a few other ranges of each size. Where `estimate.py` finds that
result clearly faster than the schedule that would otherwise serve the range, it becomes a version.
"""

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from tensorsched import limits
from tensorsched.errors import ScheduleError
from tensorsched.ir.expr import Buffer, SizeVar, Var
from tensorsched.ir.extents import evaluated, sizes_in
from tensorsched.language.ranges import is_unbounded
from tensorsched.lowering import costs
from tensorsched.lowering.vectors import lanes_for
from tensorsched.schedule import Schedule
from tensorsched.schedule.schedule import handle_of
from tensorsched.schedule.state import State
from tensorsched.schedule.trace import replay_step, specialize
from tensorsched.sketch.context import Context, Packing
from tensorsched.sketch.cpu import cpu_rules
from tensorsched.sketch.estimate import estimated_cycles
from tensorsched.sketch.knobs import Knobs
from tensorsched.sketch.maps import is_stencil
from tensorsched.target import Target

Trace = list[list[Any]]


class _Range(NamedTuple):
    least: int
    most: int
    aim: int


# These are hand-set. The ranges that may get a version: a size that is not there at all, less than
# two vectors, a few tiles, and several tasks.
_RANGES = (
    _Range(1, 1, 1),
    _Range(0, 16, 8),
    _Range(17, 127, 56),
    _Range(128, limits.TENSOR_ELEMENTS, 512),
)
# With no `typical`, the main schedule aims at the last range. It aims higher if the work there is
# below so many times what threads need, so that the rules divide it well.
_ENOUGH_WORK, _MAX_AIM = 16, 1 << 22
# A version must save this share of the time, and so many cycles, to be worth compiling.
_LEAST_GAIN, _LEAST_CYCLES = 0.08, 1_000
_MAX_VERSIONS = 4


class _Version(NamedTuple):
    size: SizeVar
    least: int
    most: int
    trace: Trace
    gain: float


def sized_rules(schedule: Schedule, knobs: Knobs, target: Target) -> None:
    state = schedule._state
    rules, aims = _Rules(state, knobs, target), _aims(state, target)
    large = {x: min(max(aim, _RANGES[-1].aim), x.hi) for x, aim in aims.items()}
    if large != aims and any(array.data is not None for array in state.arrays):
        rules.trace_for(large, "packing.")  # The layouts that suit many rows suit a few too.
    main = rules.trace_for(aims, "")
    # A size that only moves a place, as a loop's index may, makes no difference to a schedule.
    in_extents = sizes_in(costs.points(plan.definition) for plan in state.plans.values())
    extents = [size for size in aims if size in in_extents]
    # A stencil's code is long, and gains too little at small sizes to be compiled again.
    varied = [] if rules.has_stencils else extents
    versions = [found for size in varied for found in _versions(rules, aims, size, main)]
    kept = sorted(versions, key=lambda version: -version.gain)[:_MAX_VERSIONS]
    for size in extents:
        if size.lo == 0 and _leaves_no_work(state, aims, size):
            specialize(state, {size.name: (0, 0)})
    for version in sorted(kept, key=lambda version: version.most - version.least):
        ranges = {version.size.name: (version.least, version.most)}
        _replay(specialize(state, ranges), version.trace)
    _replay(state, main)


def _leaves_no_work(state: State, aims: Mapping[SizeVar, int], size: SizeVar) -> bool:
    """Whether plain loops will do where the size is 0. The others then need no test for that."""
    points = [costs.points(plan.definition) for plan in state.plans.values()]
    return evaluated(max(points, key=lambda each: evaluated(each, aims)), {size: 0}) == 0


def _versions(
    rules: "_Rules", aims: Mapping[SizeVar, int], size: SizeVar, main: Trace
) -> Iterator[_Version]:
    """Works outwards from the main aim. A version also serves the ranges beyond its own."""
    below = [each for each in reversed(_RANGES) if each.most < aims[size]]
    for ranges in below, [each for each in _RANGES if each.least > aims[size]]:
        serving = main
        for each in (x for x in ranges if size.lo <= x.aim <= size.hi):
            name = f"{[*aims].index(size)}:{each.aim}."
            trace = rules.trace_for(
                {**aims, size: each.aim}, name, size if ranges is below else None
            )
            # The estimates are taken at an odd size, so that both schedules pay for an edge.
            odd = {**aims, size: max(each.aim - 1, 1)}
            before, after = rules.cycles(serving, odd), rules.cycles(trace, odd)
            if before - after > max(_LEAST_GAIN * before, _LEAST_CYCLES):
                # It has no upper end, since a record may be replayed for a wider range.
                above = each.least, limits.TENSOR_ELEMENTS
                ends = (int(each.most == 1), each.most) if ranges is below else above
                yield _Version(size, *ends, trace, 1 - after / before)
                serving = trace


class _Rules:
    """Runs the rules on stand-ins of one computation."""

    def __init__(self, state: State, knobs: Knobs, target: Target) -> None:
        self._state, self._knobs, self._target = state, knobs, target
        self._has_run = self.has_stencils = False
        self._packings: dict[Buffer, Packing] = {}

    def trace_for(
        self, sizes: Mapping[SizeVar, int], name: str, small: SizeVar | None = None
    ) -> Trace:
        """`small` is the size that stays near its number in this version."""
        stand_in, symbolic, stretchy = self._state.resized(sizes), set[Var](), set[Var]()
        exact = {small} if small and sizes[small] == 1 else set()
        for number, plan in stand_in.plans.items():
            own = self._state.plans[number].definition.variables
            pairs = list(zip(own, plan.definition.variables, strict=True))
            symbolic.update(new for old, new in pairs if old.sizes - exact)
            stretchy.update(new for old, new in pairs if old.sizes - {small})
        unsteady = {n for n, plan in self._state.plans.items() if plan.definition.sizes}
        context = Context(
            handle_of(stand_in), self._knobs, self._target,
            symbolic=symbolic, stretchy=stretchy, unsteady=unsteady,
            packings=self._packings, version=name, follows=self._has_run,
        )  # fmt: skip
        cpu_rules(context)
        self._has_run = True
        self.has_stencils |= any(is_stencil(x.definition) for x in stand_in.plans.values())
        return stand_in.trace

    def cycles(self, trace: Trace, sizes: Mapping[SizeVar, int]) -> float:
        state = self._state.resized({})
        _replay(state, trace)
        return estimated_cycles(state, sizes, self._target)


def usual_aim(size: SizeVar, default: int = _RANGES[-1].aim) -> int:
    """At least a vector's worth, so that the rules do not take the size's loops for absent."""
    return min(max(size.typical or default, size.lo, _RANGES[1].aim), size.hi)


def _aims(state: State, target: Target) -> dict[SizeVar, int]:
    """The sizes that the main schedule is made for. Smaller ones get versions."""
    stages = [plan.definition for plan in state.plans.values()]
    stages = [each for each in stages if not any(map(is_unbounded, each.reduce_axes))]
    free = _RANGES[-1].aim
    while True:
        aims = {x: usual_aim(x, free) for x in state.sizes}
        cycles = sum(
            evaluated(costs.points(x), aims) * costs.operations_per_point(x) / lanes_for(x, target)
            for x in stages
        )
        if cycles >= _ENOUGH_WORK * costs.PARALLEL_CYCLES or free >= _MAX_AIM:
            return aims
        free *= 2


def _replay(state: State, trace: Trace) -> None:
    """A step that suits only the stand-in, such as unrolling a whole axis, is left out."""
    for step in trace:
        with contextlib.suppress(ScheduleError):
            replay_step(state, step)
