"""Reads what the tuning logs know that helps a run: earlier winners, and training data."""

import contextlib
import math
import os
import random
import time
import warnings
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from autotune.cost_model.model import Estimate
from autotune.measure.probes import Probe
from autotune.search.space import Candidate, Space, trace_text
from tensorsched import records
from tensorsched.caching import cached_property
from tensorsched.errors import Error
from tensorsched.ir.extents import typical
from tensorsched.language import serial
from tensorsched.language.definition import Computation
from tensorsched.records import Record, files
from tensorsched.records.choose import type_filter
from tensorsched.records.log import contents_of, load
from tensorsched.records.record import ranges_of
from tensorsched.sketch import Knob
from tensorsched.target import Target

# These limits are set by hand, so that a run starts quickly however long the logs are.
# Other computations' records are taken only from this much of the end of each log.
RECENT_BYTES = 2 << 20
# The winners of this many other shapes of the same computation are tried at the start.
NEAR_SHAPES = 2
# A run with fewer trials says little about what makes one schedule faster than another.
FEWEST_PER_RUN, MOST_PER_RUN = 6, 24
MOST_TRAINING_RECORDS = 400


@dataclass(frozen=True)
class TrainingRecord:
    """An earlier measurement. It has knobs only if its computation has the same structure."""

    knobs: Sequence[Knob]
    estimate: Estimate
    seconds: float


class History:
    def __init__(self, computation: Computation, target: Target, log: records.Log) -> None:
        self._computation, self._target = computation, target
        self._key, self._family = serial.key_of(computation), serial.family_of(computation)
        self._ranges = ranges_of(computation.distinct_sizes)
        self._paths: list[Path] = []
        self._own: list[Record] = []
        output_type = type_filter(computation.outputs[0])
        for path in records.log_paths(log):
            try:
                self._own += [r for r in load(path, [output_type]).records if r.key == self._key]
                self._paths.append(path)
            except Error as error:
                warnings.warn(f"{error} Going on without it.", records.LogWarning, stacklevel=2)

    def tried(self, probes: Sequence[Probe]) -> list[Record]:
        """What was measured in the same way on a machine like this one, or was wrong on any."""

        def is_alike(record: Record) -> bool:
            same_sizes = record.ranges == self._ranges and _values(record.probes) == _values(probes)
            return same_sizes and records.standing(record, self._target) == "own"

        return [record for record in self._own if is_alike(record) or record.status == "wrong"]

    def best(self, count: int) -> list[Record]:
        distinct: dict[str, Record] = {}
        for record in records.ranked(self._own, self._target, self._ranges):
            distinct.setdefault(record.steps, record)
        return list(distinct.values())[:count]

    def near(self) -> list[Record]:
        """The best record of each of the nearest shapes of this computation.

        A size counts as its typical value, so fixed shapes and ranges learn from each other.
        """
        best: dict[str, Record] = {}
        for record in records.ranked(self._others, self._target):
            if record.family == self._family and record.knobs:
                best.setdefault(record.key, record)
        return sorted(best.values(), key=self._distance)[:NEAR_SHAPES]

    def training_records(self, seconds: float, seed: int) -> Iterator[list[TrainingRecord]]:
        """The records of each earlier run, most similar first, until `seconds` have passed."""
        end, rng, count = time.thread_time() + seconds, random.Random(seed), 0
        runs: dict[object, list[Record]] = defaultdict(list)
        for record in reversed([*self._own, *self._others]):
            if not record.final and records.standing(record, self._target) == "own":
                runs[record.key, record.run].append(record)
        groups = [group for group in runs.values() if len(group) >= FEWEST_PER_RUN]
        for group in sorted(groups, key=lambda group: self._distance(group[0])):
            # The fastest matter most, so they are always taken. The rest are a random sample.
            group.sort(key=lambda record: record.seconds)
            fast, rest = group[: FEWEST_PER_RUN // 2], group[FEWEST_PER_RUN // 2 :]
            chosen = fast + rng.sample(rest, min(len(rest), MOST_PER_RUN - len(fast)))
            found = list(self._replayed(chosen, end))
            if len(found) >= FEWEST_PER_RUN:
                yield found
            count += len(found)
            if time.thread_time() > end or count >= MOST_TRAINING_RECORDS:
                return

    def _replayed(self, group: Sequence[Record], end: float) -> Iterator[TrainingRecord]:
        space = Space(serial.outline(group[0].computation), self._target, None, group[0].probes)
        for record in group:
            if time.thread_time() > end:
                return
            candidate = Candidate(trace_text(record.trace))
            if record.family == self._family:
                candidate = recall(space, record)
            if estimate := space.estimate(candidate.trace):
                yield TrainingRecord(candidate.knobs, estimate, record.seconds)

    def _distance(self, record: Record) -> float:
        if record.family != self._family:
            return math.inf
        theirs = _sizes(serial.outline(record.computation))
        pairs = zip(_sizes(self._computation), theirs, strict=True)
        return sum(abs(math.log((a + 1) / (b + 1))) for a, b in pairs)

    @cached_property
    def _others(self) -> list[Record]:
        found: list[Record] = []
        for path in self._paths:
            with contextlib.suppress(Error), files.opened(path, "read") as file:
                file.seek(max(os.fstat(file.fileno()).st_size - RECENT_BYTES, 0))
                found += [record for record in contents_of(file).records if record.key != self._key]
        return found


def recall(space: Space, record: Record) -> Candidate:
    """The record's schedule, with its knobs if the sketch still derives it from them."""
    trace, derived = trace_text(record.trace), space.at(record.knobs)
    return derived if derived and derived.trace == trace else Candidate(trace)


def _sizes(computation: Computation) -> list[int]:
    arrays = (*computation.inputs, *computation.constants, *computation.outputs)
    return [typical(extent) for array in arrays for extent in array.shape]


def _values(probes: Sequence[Probe]) -> list[list[int]]:
    """Without the sizes' names, which play no part in a key."""
    return [[*probe.values()] for probe in probes if probe]
