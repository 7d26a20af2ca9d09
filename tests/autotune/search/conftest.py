"""The search on a simulated machine, where a schedule's time is a formula of its split factors."""

import dataclasses
import json
import math
from types import SimpleNamespace

import pytest

import tensorsched as ts
from autotune.measure import Outcome
from autotune.search import guide, loop
from autotune.search.budget import Budget
from autotune.search.history import History
from autotune.search.journal import Journal
from autotune.search.space import Space
from tensorsched import records
from tensorsched.language.tensor import computation_of
from tensorsched.target import resolve_target

SIZES = (2, 4, 8, 16, 32, 64, 128)
BEST = (32, 8, 64)


def three_splits(s, knob):
    (stage,) = s.stages
    for name, axis in zip("abc", stage.axes, strict=True):
        stage.split(axis, knob(name, SIZES, default=2))


def factors_of(trace):
    """None for the untuned schedule, which the built-in rules derive."""
    steps = json.loads(trace)
    return tuple(step[2] for step in steps) if {step[0] for step in steps} == {"split"} else None


def bowl(factors):
    if factors is None:
        return 0.004
    return 0.001 * (1 + sum(abs(math.log2(a / b)) for a, b in zip(factors, BEST, strict=True)) / 2)


class Machine:
    """A measurer that takes a tenth of a simulated second for each candidate."""

    slots, has_idle_workers = 2, False

    def __init__(self, seconds_of, final_seconds_of, peaks):
        self._seconds_of, self._final_seconds_of = seconds_of, final_seconds_of or seconds_of
        self.limits = lambda: peaks
        self.now, self.queue, self.measured = 0.0, [], []

    def submit(self, trace):
        self.queue.append(trace)

    def results(self, rival, seconds):
        end = self.now + seconds
        while self.queue and (self.now < end or not rival()):
            self.now += 0.1
            trace = self.queue.pop(0)
            self.measured.append(factors_of(trace))
            seconds = self._seconds_of(factors_of(trace))
            if isinstance(seconds, str):
                yield Outcome(trace, seconds, message="simulated")
            else:
                yield Outcome(trace, "ok", [seconds], seconds / (rival() or ONE).times[0])

    def compare(self, finalists, seconds):
        times = [[self._final_seconds_of(factors_of(each.trace))] * 4 for each in finalists]
        return [dataclasses.replace(f, times=t) for f, t in zip(finalists, times, strict=True)]


ONE = Outcome("", "ok", [1.0])


@pytest.fixture
def simulate(tmp_path, monkeypatch):
    """Runs a search, and tells what it measured, which factors won, and what the log now says."""
    # With a count for its limit, ranking does not depend on the speed of the real machine.
    monkeypatch.setattr(loop, "LEAST_RANKING_SECONDS", math.inf)
    monkeypatch.setattr(guide, "MOST_STEPS", 2)
    monkeypatch.setattr(loop, "TRAINING_SHARE", 1)

    def run(
        seconds_of=bowl, *, final=None, peaks=None, size=256, seconds=None, trials=None, **more
    ):
        x = ts.placeholder((size, 256, 256))
        computation = computation_of([x], ts.compute(x.shape, lambda *i: x[i] + 1))
        target, log = resolve_target("cpu"), more.pop("log", tmp_path / "log.jsonl")
        machine, reports = Machine(seconds_of, final, peaks or {}), []
        winner, study = loop.Search(
            Space(computation, target, more.pop("sketch", three_splits)),
            machine,
            Budget(seconds, trials, lambda: machine.now),
            Journal(computation, target, log),
            seed=more.pop("seed", 0),
            progress=reports.append,
        ).run(History(computation, target, log), **more)
        found = records.find(computation, target, log)
        return SimpleNamespace(
            measured=machine.measured,
            elapsed=machine.now,
            winner=factors_of(winner.trace),
            built=factors_of(found[0].steps) if found else "no record",
            records=records.read(log) if log else [],
            study=study,
            reports=reports,
        )

    run.best, run.bowl = BEST, bowl
    return run
