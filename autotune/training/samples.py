"""Collects the training data: some schedules of each random program, with their times.

Each program has a JSON file in the work folder, so collecting can stop and go on at any program.
Its schedules are first chosen and compiled into the kernel cache, which may share the machine with
other work. They are timed in a later step, which may not. The features are
computed from the traces for each fit, so a folder still serves after the features have changed.
"""

import functools
import json
import math
import random
import sys
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, fields
from pathlib import Path
from typing import Any, Self

import tensorsched as ts
from autotune.cost_model.features import Features
from autotune.measure import TraceText, timing
from autotune.measure.inputs import example_inputs
from autotune.measure.process import Failure, Worker
from autotune.search.beam import Beam, Node
from autotune.search.moves import Moves
from autotune.search.space import Space, trace_text
from autotune.training.programs import RandomProgram, random_program
from tensorsched.builder import module_key
from tensorsched.codegen.module import Module
from tensorsched.language import serial
from tensorsched.language.definition import Computation
from tensorsched.language.tensor import computation_of
from tensorsched.runtime.cache import cached_module, decode_module
from tensorsched.target import resolve_target

# All of these are set by hand.
# Of each program's schedules, so many are the model's own favourites after so many steps of the
# beam. Those show where the model is too hopeful. The others are random.
SCHEDULES, FAVOURITES, BEAM_STEPS = 14, 3, 8
# A random schedule is so many moves from the untuned one, or from a favourite. This share
# of them lies anywhere in the space.
MOVE_COUNTS, ANYWHERE = (1, 1, 2, 2, 3, 4, 6), 0.4
# A schedule is left out if it seems this many times slower than the untuned one, or has so much
# more code. The search would never choose it, and it takes long to compile or to time.
MOST_SLOWDOWN, MOST_CODE_GROWTH, SMALL_CODE = 5, 2, 400
# Every so many programs, one is too large for the caches.
LARGE_EVERY, LARGE_SECONDS = 3, (1.5e-3, 8e-3)
# Three in seven are for photos, which have a few million pixels.
PHOTO_EVERY, PHOTO_TURNS, PHOTO_SECONDS = 7, (1, 3, 5), (3e-4, 2.5e-3)
# Most are short, since those compile quickly and leave less doubt about which stage took the time.
LONG_EVERY, LONG_STAGES, SHORT_STAGES = 5, (3, 5), (1, 3)
# The most processor time for one build. A program is timed in so many rounds, if they fit in this.
BUILD_SECONDS, ROUNDS, TIMING_SECONDS = 3.0, 7, 1.5


def training_program(seed: int) -> RandomProgram:
    stages = SHORT_STAGES if seed % LONG_EVERY else LONG_STAGES
    if seed % PHOTO_EVERY in PHOTO_TURNS:
        return random_program(seed, stages=stages, seconds=PHOTO_SECONDS, is_photo=True)
    if seed % LARGE_EVERY:
        return random_program(seed, stages=stages)
    return random_program(seed, stages=stages, seconds=LARGE_SECONDS)


@dataclass
class Sample:
    """One program. `seconds` has a time for each trace, or is empty if they are not timed yet."""

    seed: int
    target: str
    traces: list[Any]
    seconds: list[float]

    @classmethod
    def read(cls, path: Path) -> Self:
        try:
            found = json.loads(path.read_text("utf-8"))
            return cls(*(found[field.name] for field in fields(cls)))
        except (ValueError, KeyError, TypeError):
            raise ts.Error(f"{str(path)!r} is not a training sample. Delete it.") from None

    def write(self, path: Path) -> None:
        path.with_suffix(".part").write_text(json.dumps(asdict(self)), "utf-8")
        path.with_suffix(".part").replace(path)

    def features(self) -> list[Features]:
        program = training_program(self.seed)
        computation = computation_of(program.inputs, program.outputs)
        space = Space(computation, resolve_target(self.target), None)
        return [space.features(trace_text(trace))[0][0] for trace in self.traces]

    def kernels(self, program: RandomProgram) -> Iterator[Any]:
        for trace in self.traces:
            schedule = ts.Schedule(program.outputs, trace=trace)
            yield ts.build(program.inputs, program.outputs, target=self.target, schedule=schedule)


class Builders:
    """Compiles in a worker process, and starts another if that one hangs or crashes."""

    def __init__(self) -> None:
        self._worker: Worker | None = None

    def build(self, computation: Computation, target: str, trace: TraceText) -> Module:
        if self._worker is None or not self._worker.alive:
            self.close()
            self._worker = Worker()
        task = {"computation": serial.to_json(computation), "target": target, "instructions": []}
        code, _ = self._worker.ask("build", math.inf, **task, trace=trace, seconds=BUILD_SECONDS)
        return decode_module(code)

    def close(self) -> None:
        if self._worker:
            self._worker.close()


def compile_sample(seed: int, target_name: str, path: Path, builders: Builders) -> None:
    """A schedule that the compiler fails on is reported and left out."""
    program, target = training_program(seed), resolve_target(target_name)
    space = Space(computation := computation_of(program.inputs, program.outputs), target, None)
    sample = Sample(seed, target_name, [], [])
    for node in _chosen(space, random.Random(seed)):
        steps = json.loads(trace := node.candidate.trace)
        try:
            key = module_key(computation, steps, target, checked=False)
            cached_module(key, functools.partial(builders.build, computation, target_name, trace))
        except Failure as failure:
            print(f"Program {seed} with {node.candidate.overrides}: {failure}", file=sys.stderr)
            continue
        sample.traces.append(steps)
    sample.write(path)


def time_sample(path: Path) -> None:
    sample = Sample.read(path)
    program = training_program(sample.seed)
    arrays = example_inputs(computation_of(program.inputs, program.outputs), sample.seed)
    calls = [functools.partial(kernel, *arrays) for kernel in sample.kernels(program)]
    sample.seconds = quiet_times(calls) if calls else []
    sample.write(path)


def quiet_times(calls: Sequence[timing.Runnable]) -> list[float]:
    """Each call is made once before it is timed, since a first call takes page faults."""

    def timed(call: timing.Runnable) -> float:
        call()
        return min(timing.time_kernel(call, timing.ROUND_SECONDS))

    rounds = [[*map(timed, calls)]]
    count = min(max(int(TIMING_SECONDS / (3 * sum(rounds[0]))), 2), ROUNDS)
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
        candidate = space.unvisited(rng) if rng.random() < ANYWHERE else space.at(point)
        if candidate and (node := beam.add(candidate)) and is_plausible(node):
            chosen[node] = None
        if len(chosen) >= SCHEDULES:
            break
    return list(chosen)[:SCHEDULES]
