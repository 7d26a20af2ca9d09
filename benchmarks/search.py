"""Whether the cost model earns its place: `python -m benchmarks.search FOLDER`.

Every run is real: a process with an empty log, and the same wall time. FOLDER keeps the
logs, so the command goes on where it stopped, and `benchmarks.ranking` reads them.
"""

import argparse
import functools
import json
import multiprocessing
import statistics
from pathlib import Path
from typing import NamedTuple

from optuna.samplers import RandomSampler, TPESampler

import autotune
import tensorsched as ts
from autotune.measure.timing import ROUND_SECONDS, interleave
from benchmarks.cases import CASES
from tensorsched import records

SEARCHERS = {"guided": None, "TPE": TPESampler, "random": RandomSampler}
COMPARED = "matmul_odd", "matmul_skinny", "conv_5x5_s2"
# One random run of each widens what `benchmarks.ranking` has to learn from.
SAMPLED = "matmul_tall", "scores", "conv_1x1", "depthwise", "add_layernorm_odd", "blur_odd"
NEAR, WORTH_TUNING = 1.05, 1.10
RETIMING_ROUNDS = 9


def tune(case: str, searcher: str, seed: int, seconds: float, log: Path) -> None:
    """One run. Beside its log it leaves the trial numbers at which the best changed."""
    kind = SEARCHERS[searcher]
    reports: list[autotune.Progress] = []
    autotune.tune(
        *CASES[case].declare(),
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
    leaders: dict[int, str]
    """The trace that took the lead at each of some trials; the untuned one at the first."""
    winner: str


def run_once(folder: Path, case: str, searcher: str, seed: int, seconds: float) -> Run:
    log = folder / f"{case}-{searcher}-{seed}.jsonl"
    if not log.with_suffix(".json").exists():
        log.unlink(missing_ok=True)
        # In a process of its own, so that each guided run pays for importing scikit-learn.
        with multiprocessing.get_context("fork").Pool(1) as pool:
            pool.apply(tune, (case, searcher, seed, seconds, log))
    found = records.read(log)
    trials = [record.steps for record in found if not record.final]
    gains = json.loads(log.with_suffix(".json").read_text())
    winner = next(record.steps for record in found if record.final)
    return Run(len(trials), {number: trials[number - 1] for number in gains}, winner)


def retimed(case: str, traces: list[str]) -> dict[str, float]:
    """Times from different runs do not compare, so all are timed again beside the first."""
    inputs, output = CASES[case].declare()
    arrays = CASES[case].arrays()

    def call_of(trace: str) -> functools.partial[object]:
        schedule = ts.Schedule(output, trace=json.loads(trace))
        return functools.partial(ts.build(inputs, output, schedule=schedule), *arrays)

    yardstick = call_of(traces[0])
    ratios = {}
    for trace in dict.fromkeys(traces):
        calls = [call_of(trace), yardstick]
        own, other = interleave(calls, RETIMING_ROUNDS, 8 * RETIMING_ROUNDS * ROUND_SECONDS)
        ratios[trace] = statistics.median(a / b for a, b in zip(own, other, strict=True))
    return ratios


def compare(case: str, runs: dict[str, list[Run]], times: dict[str, float]) -> None:
    best = min(times.values())
    untuned = times[runs["guided"][0].leaders[1]] / best
    print(f"\n{case}: the untuned schedule takes {untuned:.2f} of the best known time")
    print(f"{'':8}{'trials':>8}{'winner':>8}{'worst':>8}{'within 5%':>11}{'trials to it':>14}")
    for searcher, each in runs.items():
        winners = [times[run.winner] / best for run in each]
        arrivals = [
            min((n for n, trace in run.leaders.items() if times[trace] <= NEAR * best), default=0)
            for run in each
        ]
        # A run that never got there counts with all of its trials, and as no arrival.
        spent = sum(arrival or run.trials for arrival, run in zip(arrivals, each, strict=True))
        arrived = sum(map(bool, arrivals))
        needed = f"{spent / arrived:.0f}" if arrived else f"over {spent}"
        print(
            f"{searcher:8}{statistics.mean(run.trials for run in each):8.0f}"
            f"{statistics.geometric_mean(winners):8.3f}{max(winners):8.3f}"
            f"{f'{arrived} of {len(each)}':>11}{needed if untuned > WORTH_TUNING else '':>14}"
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--cases", nargs="+", default=COMPARED, choices=CASES, metavar="CASE")
    parser.add_argument("--sampled", nargs="*", default=SAMPLED, choices=CASES, metavar="CASE")
    parser.add_argument("--seconds", type=float, default=8, help="for each run")
    parser.add_argument("--seeds", type=int, default=5)
    options = parser.parse_args()
    folder = options.folder.resolve()
    for case in options.cases:
        runs: dict[str, list[Run]] = {searcher: [] for searcher in SEARCHERS}
        for seed in range(options.seeds):  # in turns, so that a noisy minute hits all alike
            for searcher, each in runs.items():
                each.append(run_once(folder, case, searcher, seed, options.seconds))
        every = [run for each in runs.values() for run in each]
        traces = [trace for run in every for trace in (run.winner, *run.leaders.values())]
        compare(case, runs, retimed(case, traces))
    for case in options.sampled:
        run_once(folder, case, "random", 0, options.seconds)


if __name__ == "__main__":
    main()
