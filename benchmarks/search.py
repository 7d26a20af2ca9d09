"""Whether the cost model earns its place: `python -m benchmarks.search FOLDER`.

A first run on each workload tells whether its untuned schedule leaves enough to find. If so, the
guided search, TPE and random sampling each get several runs. Every run is real: a process with an
empty log. FOLDER keeps the logs, so the command goes on where it stopped, and `benchmarks.ranking`
reads them.
"""

import argparse
import functools
import json
import math
import multiprocessing
import statistics
import sys
import time
from pathlib import Path
from typing import NamedTuple

from optuna.samplers import RandomSampler, TPESampler

import autotune
import tensorsched as ts
from autotune.measure.inputs import example_inputs
from autotune.measure.timing import benchmark
from autotune.training.programs import random_program
from benchmarks.cases import CASES
from benchmarks.pipelines import PIPELINES
from tensorsched import records
from tensorsched.language.tensor import computation_of

SEARCHERS = {"guided": None, "TPE": TPESampler, "random": RandomSampler}
# The model is trained on random programs whose seeds count from 0, far below these.
_RANDOM = [f"random_{100_000 + n}" for n in range(100)]
# The pipelines are those that compile quickly, so that a short run gets some trials.
WORKLOADS = [
    *("harris", "opening", "heat", *_RANDOM[:25]),
    *("unsharp", "rgb_to_ycbcr", "resize", "median", "edges", "yuv420_to_rgba", "lanczos"),
    *("matmul_skinny", "conv_5x5_s2", "depthwise", "transpose_odd", *_RANDOM[25:]),
]
NEAR, WORTH_TUNING = 1.05, 1.15
SCOUT_SEED = 100
RETIMING_SECONDS = 0.15


def declare(workload: str):
    if workload in CASES:
        return CASES[workload].declare()
    if workload in PIPELINES:
        return PIPELINES[workload].declare(*PIPELINES[workload].size)
    return random_program(int(workload.removeprefix("random_")), stages=(1, 4))[:2]


def tune(workload: str, searcher: str, seed: int, seconds: float, log: Path) -> None:
    """One run. Beside its log it leaves the trial numbers at which the best changed."""
    kind = SEARCHERS[searcher]
    reports: list[autotune.Progress] = []
    autotune.tune(
        *declare(workload),
        seconds=seconds,
        log=log,
        seed=seed,
        sampler=kind and kind(seed=seed),
        progress=reports.append,
    )
    first_seen = {each.best_seconds: each.trials for each in reversed(reports[:-1])}
    log.with_suffix(".json").write_text(json.dumps(sorted(first_seen.values())))


class Run(NamedTuple):
    trials: int
    seconds: float
    leaders: dict[str, float]
    """Each trace that took the lead, with the time at which it did. The untuned one is first."""
    winner: str
    gain: float


class Folder:
    def __init__(self, path: Path, seconds: float) -> None:
        self._path, self._end = path.resolve(), time.monotonic() + seconds

    def _check_time(self) -> None:
        if time.monotonic() > self._end:
            sys.exit("Time is up. Run the command again to go on.")

    def run(self, workload: str, searcher: str, seed: int, seconds: float) -> Run:
        log = self._path / f"{workload}-{searcher}-{seed}.jsonl"
        if not log.with_suffix(".json").exists():
            self._check_time()
            log.unlink(missing_ok=True)
            with multiprocessing.get_context("fork").Pool(1) as pool:
                pool.apply(tune, (workload, searcher, seed, seconds, log))
        found = records.read(log)
        trials, finals = ([x for x in found if x.final == is_final] for is_final in (False, True))
        leaders = [trials[n - 1] for n in json.loads(log.with_suffix(".json").read_text())]
        untuned = next(each for each in finals if each.steps == trials[0].steps)
        return Run(
            len(trials),
            trials[-1].elapsed,
            {each.steps: each.elapsed for each in leaders},
            finals[0].steps,
            untuned.seconds / finals[0].seconds,
        )

    def retimed(self, workload: str, traces: list[str], suffix: str) -> dict[str, float]:
        """Times from different runs do not compare, so all are timed again in the same rounds."""
        path, traces = self._path / f"{workload}.{suffix}", list(dict.fromkeys(traces))
        if not path.exists() or list(json.loads(path.read_text())) != traces:
            inputs, outputs = declare(workload)
            arrays, calls = example_inputs(computation_of(inputs, outputs), 0), []
            for trace in traces:
                self._check_time()
                schedule = ts.Schedule(outputs, trace=json.loads(trace))
                kernel = ts.build(inputs, outputs, schedule=schedule)
                calls.append(functools.partial(kernel, *arrays))
            times = benchmark(calls, RETIMING_SECONDS)
            path.write_text(json.dumps(dict(zip(traces, times, strict=True))))
        return json.loads(path.read_text())


class Score(NamedTuple):
    trials: float
    winner: float
    arrivals: int
    runs: int
    spent: float
    """The seconds until each run came near the best, or all its seconds if it never did."""

    def __str__(self) -> str:
        each = f"{self.spent / self.arrivals:.1f}" if self.arrivals else f"over {self.spent:.0f}"
        return (
            f"{self.trials:8.0f}{self.winner:8.3f}{f'{self.arrivals} of {self.runs}':>11}{each:>15}"
        )


def score_of(runs: list[Run], times: dict[str, float]) -> Score:
    best = min(times.values())
    arrivals = [
        min((at for trace, at in run.leaders.items() if times[trace] <= NEAR * best), default=0)
        for run in runs
    ]
    return Score(
        statistics.mean(run.trials for run in runs),
        statistics.geometric_mean(times[run.winner] / best for run in runs),
        sum(map(bool, arrivals)),
        len(runs),
        sum(arrival or run.seconds for arrival, run in zip(arrivals, runs, strict=True)),
    )


def show(title: str, scores: dict[str, Score]) -> None:
    print(f"\n{title}\n{'':8}{'trials':>8}{'winner':>8}{'within 5%':>11}{'seconds to it':>15}")
    for searcher, score in scores.items():
        print(f"{searcher:8}{score}")


def together(scores: list[Score]) -> Score:
    trials, winners, *counts = zip(*scores, strict=True)
    return Score(statistics.mean(trials), statistics.geometric_mean(winners), *map(sum, counts))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument(
        "--cases", nargs="+", default=WORKLOADS, help="operators, pipelines or random_SEED"
    )
    parser.add_argument("--seconds", type=float, default=5, help="for each run")
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("--enough", type=int, default=10, help="workloads that are worth tuning")
    parser.add_argument("--limit", type=float, default=math.inf, help="seconds for this command")
    options = parser.parse_args()
    folder, kept = Folder(options.folder, options.limit), []
    for workload in options.cases:
        scout = folder.run(workload, "guided", SCOUT_SEED, options.seconds)
        if scout.gain < WORTH_TUNING:
            print(f"\n{workload}: left out, since a first run gained only {scout.gain:.2f}")
            continue
        runs: dict[str, list[Run]] = {searcher: [] for searcher in SEARCHERS}
        for seed in range(options.seeds):  # in turns, so that a noisy minute hits all alike
            for searcher, each in runs.items():
                each.append(folder.run(workload, searcher, seed, options.seconds))
        every = [scout, *(run for each in runs.values() for run in each)]
        traces = [trace for run in every for trace in (*run.leaders, run.winner)]
        times = folder.retimed(workload, traces, "times")
        untuned = times[traces[0]] / min(times.values())
        scores = {searcher: score_of(each, times) for searcher, each in runs.items()}
        show(f"{workload}: the untuned schedule takes {untuned:.2f} of the best known time", scores)
        kept += [scores] if untuned >= WORTH_TUNING else []
        if len(kept) == options.enough:
            break
    if kept:
        totals = {searcher: together([each[searcher] for each in kept]) for searcher in SEARCHERS}
        show(f"The {len(kept)} workloads where that is {WORTH_TUNING} or more", totals)


if __name__ == "__main__":
    main()
