"""How well the cost model picks, by objective: `python -m benchmarks.ranking FOLDER`.

It measures nothing: the schedules and times are those of the random runs that
`benchmarks.search` left in FOLDER. Top-k is the true best time over the best among k picks.
"""

import argparse
import random
import statistics
from collections import defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from autotune.cost_model.features import Vector
from autotune.cost_model.forest import CostModel, Objective, near_best
from autotune.cost_model.knob_features import KnobEncoder
from autotune.search.history import recall
from autotune.search.space import Space
from tensorsched import records
from tensorsched.language import serial
from tensorsched.target import resolve_target

OBJECTIVES: dict[str, Objective] = {
    "speed cubed (used)": near_best,
    "rank": lambda seconds: 1 - np.argsort(np.argsort(seconds)) / len(seconds),
    "top decile": lambda seconds: 1.0 * (seconds <= np.quantile(seconds, 0.1)),
    "regression, log time": lambda seconds: -np.log(seconds / seconds.min()),
    "regression, time": lambda seconds: -seconds / seconds.min(),
}
PICKS = 1, 5
MOST_POINTS, LEARNT_POINTS, REPEATS = 150, 24, 10


class Point(NamedTuple):
    loops: Vector
    knobs: Vector
    seconds: float


def points_of(logs: Iterable[Path]) -> list[Point]:
    """Without the untuned schedule, which was no random draw."""
    trials = [[r for r in records.read(log) if not r.final][1:] for log in logs]
    timed = list({r.steps: r for each in trials for r in each if r.status == "ok"}.values())
    space = Space(serial.outline(timed[0].computation), resolve_target(timed[0].target), None)
    encoder, points = KnobEncoder(), []
    for record in timed[:MOST_POINTS]:
        candidate = recall(space, record)
        if (loops := space.features(candidate.trace)) is not None:
            points.append(Point(loops, encoder.row(candidate.knobs), record.seconds))
    return points


def top_scores(points: Sequence[Point], scores: Iterable[float]) -> list[float]:
    times = np.array([point.seconds for point in points])[np.argsort(-np.array(scores))]
    return [times.min() / times[:count].min() for count in PICKS]


def unseen(
    objective: Objective, points: list[Point], others: list[list[Point]], seed: int
) -> list[float]:
    """Trained on the other workloads' loops alone."""
    model = CostModel(seed, objective)
    for group in others:
        model.add_earlier_run([each.loops for each in group], [each.seconds for each in group])
    model.fit()
    return top_scores(points, model.scores([each.loops for each in points])[0])


def within(objective: Objective, points: list[Point], seed: int) -> list[float]:
    """Trained on a few of the workload's own points, as early in a run, to pick from the rest."""
    model, shuffled = CostModel(seed, objective), random.Random(seed).sample(points, len(points))
    rows = [np.concatenate([each.loops, each.knobs]) for each in shuffled]
    for row, each in zip(rows[:LEARNT_POINTS], shuffled, strict=False):
        model.add(row, each.seconds)
    model.fit()
    return top_scores(shuffled[LEARNT_POINTS:], model.scores(rows[LEARNT_POINTS:])[0])


def show(label: str, *columns: list[list[float]]) -> None:
    means = [statistics.mean(each) for column in columns for each in zip(*column, strict=True)]
    print(f"{label:24}" + "".join(f"{mean:10.3f}" for mean in means))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    logs = defaultdict(list)
    for log in sorted(parser.parse_args().folder.glob("*-random-*.jsonl")):
        logs[log.name.partition("-")[0]].append(log)
    if len(logs) < 2:
        parser.error("the folder needs random runs of two cases or more, from benchmarks.search")
    tables = [points_of(each) for each in logs.values()]
    large = [points for points in tables if len(points) >= 2 * LEARNT_POINTS]
    print("Schedules:", ", ".join(f"{n} {len(t)}" for n, t in zip(logs, tables, strict=True)))
    print(f"{'':24}{'unseen workload':>20}{f'{LEARNT_POINTS} own trials':>20}")
    print(f"{'':24}" + "".join(f"{f'top-{count}':>10}" for count in PICKS) * 2)
    seeds = range(REPEATS)
    for name, objective in OBJECTIVES.items():
        show(
            name,
            [
                unseen(objective, points, [t for t in tables if t is not points], seed)
                for points in tables
                for seed in seeds[:2]
            ],
            [within(objective, points, seed) for points in large for seed in seeds],
        )
    rng = np.random.default_rng(0)
    show(
        "chance",
        *(
            [top_scores(points, rng.random(len(points))) for points in each for _ in range(100)]
            for each in (tables, large)
        ),
    )


if __name__ == "__main__":
    main()
