"""How well the shipped cost model picks: `python -m benchmarks.ranking FOLDER`.

The schedules are those of the runs that `benchmarks.search` left in FOLDER. Top-k is the best time
of all over the best among k picks. The model has seen none of these workloads, and gets no
measurement of them. A log's times are noisy, so the picks and the log's fastest are timed again.
"""

import argparse
import json
import math
import statistics
from collections import defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path

import numpy as np

from autotune.search.space import Space
from benchmarks.search import WORTH_TUNING, Folder
from tensorsched import records
from tensorsched.language import serial
from tensorsched.target import resolve_target

PICKS = 1, 5
# The guided runs chose their schedules by this model, so they are in neither set. TPE's lie nearer
# to the best than random ones do, and are harder to tell apart.
SETS = {"random": ("random",), "random and TPE": ("random", "TPE")}
FASTEST, SHUFFLES = 8, 200


def times_of(logs: Iterable[Path]) -> dict[str, float]:
    """By trace, and without the untuned schedule, which was no draw."""
    found = defaultdict(list)
    for log in logs:
        for record in [each for each in records.read(log) if not each.final][1:]:
            if record.status == "ok":
                found[record.steps].append(record.seconds)
    return {trace: statistics.median(times) for trace, times in found.items()}


def top_scores(in_order: Sequence[float], best: float) -> list[float]:
    return [best / min(in_order[:count]) for count in PICKS]


def sets_of(folder: Path, workload: str) -> list[dict[str, float]]:
    """Each set's logged times, in the model's order. Lowering is slow, so that order is kept."""
    path = folder / f"{workload}.estimates"
    estimates = json.loads(path.read_text()) if path.exists() else {}
    record = records.read(next(folder.glob(f"{workload}-random-*.jsonl")))[0]
    space = Space(serial.outline(record.computation), resolve_target(record.target), None)
    sets = []
    for searchers in SETS.values():
        logs = [log for x in searchers for log in sorted(folder.glob(f"{workload}-{x}-*.jsonl"))]
        found = times_of(logs)
        estimates |= {x: space.estimate(x).seconds for x in found if x not in estimates}
        sets.append({trace: found[trace] for trace in sorted(found, key=estimates.get)})
    path.write_text(json.dumps(estimates))
    return sets


def scores_of(folder: Path, workload: str, timer: Folder) -> list[float]:
    """For each set: its size, the model's scores, and those of chance by the logged times."""
    sets, rng, row = sets_of(folder, workload), np.random.default_rng(0), []
    wanted = [[*[*each][: max(PICKS)], *sorted(each, key=each.get)[:FASTEST]] for each in sets]
    retimed = timer.retimed(workload, [trace for traces in wanted for trace in traces], "picks")
    for logged in sets:
        known, times = [retimed[x] for x in logged if x in retimed], list(logged.values())
        chance = [top_scores(rng.permutation(times), min(times)) for _ in range(SHUFFLES)]
        row += [len(times), *top_scores(known, min(known)), *np.mean(chance, axis=0)]
    return row


def show(label: str, row: Iterable[float]) -> None:
    print(f"{label:18}" + "".join(f"{x:10.0f}" if x > 1 else f"{x:10.3f}" for x in row))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--limit", type=float, default=math.inf, help="seconds for this command")
    options = parser.parse_args()
    folder, timer = options.folder, Folder(options.folder, options.limit)
    retimed = {path.stem: json.loads(path.read_text()) for path in sorted(folder.glob("*.times"))}
    times = {workload: list(by_trace.values()) for workload, by_trace in retimed.items()}
    workloads = [x for x, each in times.items() if each[0] >= WORTH_TUNING * min(each)]
    if not workloads:
        parser.error("the folder has no workload that was worth tuning, from benchmarks.search")
    headings = ["schedules", *(f"top-{count}" for count in PICKS), *["by chance"] * len(PICKS)]
    print(f"{'':18}" + "".join(f"{name:>{10 * len(headings)}}" for name in SETS))
    print(f"{'':18}" + "".join(f"{heading:>10}" for heading in headings) * len(SETS))
    rows = []
    for workload in workloads:
        rows.append(scores_of(folder, workload, timer))
        show(workload, rows[-1])
    show("mean", np.mean(rows, axis=0))


if __name__ == "__main__":
    main()
