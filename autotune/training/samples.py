"""Collects the training data: some schedules of each random program, with features and times.

Each program has a JSON file in the work folder, so collecting can stop and go on at any program.
Its schedules are first chosen and compiled into the kernel cache, which may share the machine with
other work. They are timed in a later step, which may not.
"""

import functools
import json
import random
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np

import tensorsched as ts
from autotune.cost_model.features import COSTS, TRAITS, Features
from autotune.measure import timing
from autotune.measure.inputs import example_inputs
from autotune.search.beam import Beam, Node
from autotune.search.moves import Moves
from autotune.search.space import Space
from autotune.training.programs import RandomProgram, random_program
from tensorsched.language.tensor import computation_of
from tensorsched.target import resolve_target

# All of these are set by hand.
# Of each program's schedules, so many are the model's own favourites after so many steps of the
# beam. Those show where the model is too hopeful. The others are random.
SCHEDULES, FAVOURITES, BEAM_STEPS = 16, 5, 20
# A random schedule is so many moves from the untuned one, or from a favourite.
MOVE_COUNTS = 1, 1, 2, 2, 3, 4, 6, 10
# A schedule is left out if it seems this many times slower than the untuned one, or has so much
# more code. The search would never choose it, and it takes long to compile or to time.
MOST_SLOWDOWN, MOST_CODE_GROWTH, SMALL_CODE = 8, 2, 400
# Every so many programs, one is too large for the caches.
LARGE_EVERY, LARGE_SECONDS = 3, (1.5e-3, 8e-3)
STAGES = 1, 6
ROUNDS, MOST_SECONDS = 5, 2.0


def training_program(seed: int) -> RandomProgram:
    if seed % LARGE_EVERY:
        return random_program(seed, stages=STAGES)
    return random_program(seed, stages=STAGES, seconds=LARGE_SECONDS)


@dataclass
class Sample:
    """One program. `seconds` has a time for each trace, or is empty if they are not timed yet."""

    seed: int
    target: str
    names: list[str]
    traces: list[Any]
    tables: list[Any]
    seconds: list[float]

    @classmethod
    def read(cls, path: Path) -> Self:
        sample = cls(**json.loads(path.read_text("utf-8")))
        if sample.names != [*COSTS, *TRAITS]:
            raise ts.Error(f"{str(path)!r} has other features than this release. Use a new folder.")
        return sample

    def write(self, path: Path) -> None:
        path.with_suffix(".part").write_text(json.dumps(asdict(self)), "utf-8")
        path.with_suffix(".part").replace(path)

    @property
    def features(self) -> list[Features]:
        return [Features(*map(np.array, tables)) for tables in self.tables]

    def kernels(self, program: RandomProgram) -> Iterator[Any]:
        for trace in self.traces:
            schedule = ts.Schedule(program.outputs, trace=trace)
            yield ts.build(program.inputs, program.outputs, target=self.target, schedule=schedule)


def compile_sample(seed: int, target: str, path: Path) -> None:
    program = training_program(seed)
    space = Space(computation_of(program.inputs, program.outputs), resolve_target(target), None)
    traces = [node.candidate.trace for node in _chosen(space, random.Random(seed))]
    tables = [[part.tolist() for part in space.features(trace)[0][0]] for trace in traces]
    sample = Sample(seed, target, [*COSTS, *TRAITS], [*map(json.loads, traces)], tables, [])
    for _ in sample.kernels(program):
        pass
    sample.write(path)


def time_sample(path: Path) -> None:
    sample = Sample.read(path)
    program = training_program(sample.seed)
    arrays = example_inputs(computation_of(program.inputs, program.outputs), sample.seed)
    calls = [functools.partial(kernel, *arrays) for kernel in sample.kernels(program)]
    sample.seconds = quiet_times(calls)
    sample.write(path)


def quiet_times(calls: Sequence[timing.Runnable]) -> list[float]:
    """Each call is made once before it is timed, since a first call takes page faults."""

    def timed(call: timing.Runnable) -> float:
        call()
        return min(timing.time_kernel(call, timing.ROUND_SECONDS))

    rounds = [[*map(timed, calls)]]
    count = min(max(int(MOST_SECONDS / (3 * sum(rounds[0]))), 2), ROUNDS)
    rounds += [[*map(timed, calls)] for _ in range(count - 1)]
    return [timing.quiet_seconds(times) for times in zip(*rounds, strict=True)]


def _chosen(space: Space, rng: random.Random) -> list[Node]:
    """The untuned schedule comes first."""
    untuned = space.untuned()
    estimate = space.estimate(untuned.trace)
    assert estimate is not None
    beam = Beam(space, estimate, rng)
    first = beam.add(untuned, estimate)
    assert first is not None

    def is_plausible(node: Node) -> bool:
        is_small = node.estimate.code <= max(MOST_CODE_GROWTH * estimate.code, SMALL_CODE)
        return is_small and node.estimate.seconds <= MOST_SLOWDOWN * estimate.seconds

    for _ in range(BEAM_STEPS):
        beam.step(lowers=True)
    best = sorted(filter(is_plausible, beam.nodes.values()), key=lambda node: node.score)
    chosen = dict.fromkeys([first, *best[:FAVOURITES]])
    starts = [first, first, *best[:1]]
    for _ in range(3 * SCHEDULES):
        parent = rng.choice(starts).candidate
        moves, point = Moves(parent, [parent], beam.weight_of, rng), dict(parent.overrides)
        for _ in range(rng.choice(MOVE_COUNTS)):
            point |= moves.draw()
        candidate = space.at(point)
        if candidate and (node := beam.add(candidate)) and is_plausible(node):
            chosen[node] = None
        if len(chosen) == SCHEDULES:
            break
    return list(chosen)
