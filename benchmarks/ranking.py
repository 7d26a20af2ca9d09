"""How well the shipped cost model picks: `python -m benchmarks.ranking FOLDER`.

It measures nothing: the schedules and times are those of the runs that `benchmarks.search` left in
FOLDER. Top-k is the true best time over the best among k picks. The model has seen none of these
workloads, and gets no measurement of them.
"""

import argparse
import json
import statistics
from collections import defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path

import numpy as np

from autotune.search.space import Space
from benchmarks.search import WORTH_TUNING
from tensorsched import records
from tensorsched.language import serial
from tensorsched.target import resolve_target

PICKS = 1, 5
# The guided runs chose their schedules by this model, so they are in neither set. TPE's lie nearer
# to the best than random ones do, and are harder to tell apart.
SETS = {"random": ("random",), "random and TPE": ("random", "TPE")}
SHUFFLES = 200


def times_of(logs: Iterable[Path]) -> dict[str, float]:
    """By trace, and without the untuned schedule, which was no draw."""
    found = defaultdict(list)
    for log in logs:
        for record in [each for each in records.read(log) if not each.final][1:]:
            if record.status == "ok":
                found[record.steps].append(record.seconds)
    return {trace: statistics.median(times) for trace, times in found.items()}


def top_scores(times: Sequence[float], guesses: Iterable[float]) -> list[float]:
    ordered = np.array(times)[np.argsort([*guesses], kind="stable")]
    return [ordered.min() / ordered[:count].min() for count in PICKS]


def scores_of(folder: Path, workload: str) -> list[float]:
    """For each set: its size, the model's scores and those of chance."""
    record = records.read(next(folder.glob(f"{workload}-random-*.jsonl")))[0]
    space = Space(serial.outline(record.computation), resolve_target(record.target), None)
    rng, estimates, row = np.random.default_rng(0), {}, []
    for searchers in SETS.values():
        found = times_of(log for x in searchers for log in folder.glob(f"{workload}-{x}-*.jsonl"))
        estimates |= {x: space.estimate(x).seconds for x in found if x not in estimates}
        times = list(found.values())
        chance = [top_scores(times, rng.random(len(times))) for _ in range(SHUFFLES)]
        row += [len(times), *top_scores(times, map(estimates.get, found)), *np.mean(chance, axis=0)]
    return row


def show(label: str, row: Iterable[float]) -> None:
    print(f"{label:18}" + "".join(f"{x:10.0f}" if x > 1 else f"{x:10.3f}" for x in row))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    folder = parser.parse_args().folder
    retimed = {path.stem: json.loads(path.read_text()) for path in sorted(folder.glob("*.times"))}
    workloads = [x for x, ratios in retimed.items() if min(ratios.values()) * WORTH_TUNING <= 1]
    if not workloads:
        parser.error("the folder has no workload that was worth tuning, from benchmarks.search")
    headings = ["schedules", *(f"top-{count}" for count in PICKS), *["by chance"] * len(PICKS)]
    print(f"{'':18}" + "".join(f"{name:>{10 * len(headings)}}" for name in SETS))
    print(f"{'':18}" + "".join(f"{heading:>10}" for heading in headings) * len(SETS))
    rows = []
    for workload in workloads:
        rows.append(scores_of(folder, workload))
        show(workload, rows[-1])
    show("mean", np.mean(rows, axis=0))


if __name__ == "__main__":
    main()
