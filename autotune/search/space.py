"""The search space: the schedules that a sketch can derive, one for each setting of its knobs."""

import contextlib
import json
import random
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace

from autotune.cost_model.features import Features, features_of
from autotune.cost_model.knob_features import KnobName, magnitude
from autotune.cost_model.model import Estimate, cost_model
from autotune.measure import TraceText
from autotune.measure.probes import Probe, probes_of
from autotune.search.versions import stand_ins, steps_at
from tensorsched.caching import cached_property
from tensorsched.errors import ScheduleError
from tensorsched.language.definition import Computation
from tensorsched.language.tensor import Tensor
from tensorsched.lowering.program import program_for
from tensorsched.lowering.unroll import refuse_huge_unrolling
from tensorsched.schedule import Schedule
from tensorsched.schedule.schedule import state_for
from tensorsched.sketch import Knob, Option, Sketch, derive
from tensorsched.target import Target

Point = Mapping[str, Option]


@dataclass(frozen=True, eq=False)
class Candidate:
    """A schedule to measure. It has no knobs if it did not come from this space's sketch."""

    trace: TraceText
    knobs: Sequence[Knob] = ()

    @cached_property
    def values(self) -> dict[str, Option]:
        return {knob.name: knob.value for knob in self.knobs}

    @cached_property
    def overrides(self) -> dict[str, Option]:
        """The knobs that are not at their defaults. The others follow if their defaults change."""
        return {knob.name: knob.value for knob in self.knobs if knob.value != knob.default}


def trace_text(steps: object) -> TraceText:
    return json.dumps(steps, separators=(",", ":"))


class Space:
    """Which knobs exist depends on earlier choices, so the points are the leaves of a tree."""

    def __init__(
        self,
        computation: Computation,
        target: Target,
        sketch: Sketch | None,
        probes: Sequence[Probe] = (),
    ) -> None:
        self.probes = probes or probes_of(computation)
        self._frozen: set[str] = set()  # the versions whose knobs stay at their defaults
        self.computation, self.target, self._sketch = computation, target, sketch
        self._outputs = [Tensor(array) for array in computation.outputs]
        # A path lists the option taken at each knob. These are the hashes of the paths whose whole
        # subtree has been derived.
        self._visited: set[int] = set()
        self._latest: tuple[TraceText, Schedule] | None = None
        self.refusal: ScheduleError | None = None

    @property
    def exhausted(self) -> bool:
        return hash(()) in self._visited

    def untuned(self) -> Candidate:
        """What `build` uses when there is no record, whichever sketch is being tuned."""
        schedule, knobs = derive(self._outputs, self.target)
        self._latest = trace_text(schedule.trace), schedule
        return Candidate(self._latest[0], () if self._sketch else self._free(knobs))

    def freeze_unmeasured_versions(self) -> None:
        """Take out of the space the knobs of the rules' versions that no probe runs.

        The rules drop some versions after deriving them, and others serve only sizes that are not
        timed. Changing those would waste trials, and could slow those sizes unnoticed.
        """
        if self._sketch or not self.computation.sizes:
            return
        schedule, knobs = derive(self._outputs, self.target)
        measured = steps_at(state_for(self.computation, schedule), self.probes)
        for version in {_version_of(knob) for knob in knobs}:

            def changed(knob: Knob, version: str = version) -> Option:
                return adjacent_options(knob)[0] if _version_of(knob) == version else knob.default

            with contextlib.suppress(ScheduleError):
                other, _ = derive(self._outputs, self.target, changed)
                if steps_at(state_for(self.computation, other), self.probes) == measured:
                    self._frozen.add(version)

    def _free(self, knobs: Sequence[Knob]) -> list[Knob]:
        return [knob for knob in knobs if _version_of(knob) not in self._frozen]

    def choosing(self, position_of: Callable[[Knob], int]) -> Candidate | None:
        """Derive the schedule with option `position_of(knob)` at each knob, or None if illegal."""
        path: list[int] = []
        widths: list[int] = []

        def choose(knob: Knob) -> Option:
            if _version_of(knob) in self._frozen:
                return knob.default
            path.append(position_of(knob))
            widths.append(len(knob.options))
            return knob.options[path[-1]]

        try:
            schedule, knobs = derive(self._outputs, self.target, choose, self._sketch)
        except ScheduleError as error:
            self.refusal = error
            return None
        finally:
            self._visit(path, widths)
        self._latest = trace_text(schedule.trace), schedule
        return Candidate(self._latest[0], self._free(knobs))

    def at(self, point: Point) -> Candidate | None:
        return self.choosing(lambda knob: position_in(knob, point))

    def unvisited(self, rng: random.Random) -> Candidate | None:
        """A random candidate that was never derived, or any once the space is exhausted."""
        path: list[int] = []

        def position_of(knob: Knob) -> int:
            every = range(len(knob.options))
            path.append(rng.choice([n for n in every if not self._seen(*path, n)] or every))
            return path[-1]

        return self.choosing(position_of)

    def schedule(self, trace: TraceText) -> Schedule:
        if self._latest and self._latest[0] == trace:
            return self._latest[1]
        return Schedule(self._outputs, trace=json.loads(trace))

    def features(self, trace: TraceText) -> list[tuple[Features, float]]:
        """Those of each version that some probes run, with its weight. Raises `ScheduleError`."""
        found = []
        for state, share in stand_ins(
            state_for(self.computation, self.schedule(trace)), self.probes
        ):
            program = program_for(self.computation, state, self.target, False)
            for nest in program.all_nests:
                refuse_huge_unrolling(nest.body)
            found.append((features_of(program, self.target), share))
        return found

    def estimate(self, trace: TraceText) -> Estimate | None:
        """What the cost model expects of a schedule, or None if it cannot be lowered."""
        try:
            estimate = cost_model(self.target.gpu is not None).estimate(self.features(trace))
        except ScheduleError:
            return None
        # A stage that is inlined, or merged with its producer, runs in a neighbour's nest.
        nests = dict(estimate.nests)
        for stage, neighbours in self._neighbours:
            if hosts := [nests[each] for each in neighbours if each in nests]:
                nests.setdefault(stage, hosts[0])
        return replace(estimate, nests=nests)

    @cached_property
    def _neighbours(self) -> list[tuple[int, list[int]]]:
        """Each stage with its consumers, from the outputs back, and then with its producers."""
        state = state_for(self.computation, Schedule(self._outputs))
        consumers = [(stage, state.consumers(stage)) for stage in reversed(state.stages())]
        return consumers + [(stage, state.sources(state.plans[stage])) for stage in state.stages()]

    def _seen(self, *path: int) -> bool:
        return hash(path) in self._visited

    def _visit(self, path: Sequence[int], widths: Sequence[int]) -> None:
        self._visited.add(hash(tuple(path)))
        for depth in reversed(range(len(path))):
            if not all(self._seen(*path[:depth], n) for n in range(widths[depth])):
                return
            self._visited.add(hash(tuple(path[:depth])))


def _version_of(knob: Knob) -> str:
    return KnobName.of(knob.name).version


def is_ordered(knob: Knob) -> bool:
    return all(type(option) is int for option in knob.options)


def position_in(knob: Knob, point: Point) -> int:
    """The position of the option that `point` gives a knob.

    If the knob lacks that option, it is the nearest number, or else the default.
    """
    wanted = point.get(knob.name, knob.default)
    if wanted in knob.options:
        return knob.options.index(wanted)
    if type(wanted) is not int or not is_ordered(knob):
        return knob.options.index(knob.default)
    gaps = [abs(magnitude(int(option)) - magnitude(wanted)) for option in knob.options]
    return gaps.index(min(gaps))


def adjacent_options(knob: Knob) -> list[Option]:
    """One step up and down, or every other option where they have no order."""
    here = knob.options.index(knob.value)
    reach = 1 if is_ordered(knob) else len(knob.options)
    return [option for n, option in enumerate(knob.options) if 0 < abs(n - here) <= reach]
