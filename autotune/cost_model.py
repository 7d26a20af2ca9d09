"""The cost model: a forest of randomised trees that scores candidates, higher for faster."""

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from autotune.features import Vector
from autotune.space import magnitude
from tensorsched.sketch import Knob

# From one workload's times, infinite for failures, to what the model is to predict for each.
Objective = Callable[[Vector], Vector]

TREES = 24
FEATURE_SHARE = 0.5
MOST_ROWS = 400
BORROWED_WEIGHT = 0.3
KNOB_COLUMNS = 128


def near_best(seconds: Vector) -> Vector:
    """Spreads the fastest candidates over most of the range, and lumps the slow ones together."""
    return np.asarray((seconds.min() / seconds) ** 3)


class CostModel:
    """Learns from this run, and at a lower weight from groups of earlier measurements."""

    def __init__(self, seed: int, objective: Objective = near_best) -> None:
        # This import takes seconds, so it waits until the workers have something to do.
        from sklearn import config_context
        from sklearn.tree import ExtraTreeRegressor

        # The forest's own class spends ten times as long on checks as on trees of this size.
        self._unchecked = functools.partial(config_context, skip_parameter_validation=True)
        self._random = np.random.RandomState(seed % 2**32)
        self._new_tree = functools.partial(
            ExtraTreeRegressor, max_features=FEATURE_SHARE, random_state=self._random
        )
        self._objective = objective
        self._own: list[tuple[Vector, float]] = []
        self._borrowed: list[tuple[Vector, float]] = []
        self._trees: list[Any] = []
        self._columns = np.empty(0, np.intp)

    def add(self, row: Vector, seconds: float) -> None:
        self._own.append((row, seconds))
        if len(self._own) > MOST_ROWS:  # Fitting must stay cheap: forget one of the slower half.
            order = np.argsort([seconds for _, seconds in self._own])
            del self._own[self._random.choice(order[MOST_ROWS // 2 :])]

    def borrow(self, rows: Sequence[Vector], seconds: Sequence[float]) -> None:
        """Learn from another run, whose times compare only with one another."""
        self._borrowed += self._labelled(list(zip(rows, seconds, strict=True)))

    def fit(self) -> None:
        own = self._labelled(self._own)
        if not own and not self._borrowed:
            return
        rows, labels = map(np.array, zip(*own, *self._borrowed, strict=True))
        weights = np.where(np.arange(len(labels)) < len(own), 1, BORROWED_WEIGHT)
        self._columns = np.flatnonzero(np.ptp(rows, axis=0))
        with self._unchecked():
            inputs = self._inputs(rows, own=weights == 1)
            self._trees = [
                self._new_tree().fit(inputs, labels, weights, check_input=False)
                for _ in range(TREES)
            ]

    def scores(self, rows: Sequence[Vector]) -> tuple[Vector, Vector]:
        """The trees' mean for each row, and their spread, which is wide where data is thin."""
        if not self._trees or not rows:
            return np.zeros(len(rows)), np.zeros(len(rows))
        inputs = self._inputs(np.array(rows), own=np.ones(len(rows)))
        votes = np.array([tree.tree_.predict(inputs).ravel() for tree in self._trees])
        return votes.mean(axis=0), votes.std(axis=0)

    def seconds(self, score: float) -> float | None:
        """The time at which this run's candidates have such a score."""
        times = np.sort([seconds for _, seconds in self._own])[::-1]
        timed = np.isfinite(times)
        if not self._trees or not timed.any():
            return None
        return float(np.interp(score, self._objective(times)[timed], times[timed]))

    def _labelled(self, samples: Sequence[tuple[Vector, float]]) -> list[tuple[Vector, float]]:
        times = np.array([seconds for _, seconds in samples])
        if not np.isfinite(times).any():
            return []
        return [(row, y) for (row, _), y in zip(samples, self._objective(times), strict=True)]

    def _inputs(self, rows: Vector, own: Vector) -> Vector:
        # Once this run has data of its own, a split on the last column sets the rest aside.
        return np.ascontiguousarray(np.column_stack([rows[:, self._columns], own]), np.float32)


class KnobEncoder:
    """Knobs as a row: each one's value and its distance from the default, or 0 where absent."""

    def __init__(self) -> None:
        self._columns: dict[tuple[str, object], int] = {}

    def row(self, knobs: Iterable[Knob]) -> Vector:
        row = np.zeros(KNOB_COLUMNS + 1, np.float32)  # the last takes whatever finds no room
        for knob in knobs:
            if type(knob.value) is int and type(knob.default) is int:
                size = magnitude(knob.value)
                row[self._column(knob.name, 0)] = size
                row[self._column(knob.name, 1)] = size - magnitude(knob.default)
            else:
                row[self._column(knob.name, repr(knob.value))] = 1
        return row[:-1]

    def _column(self, name: str, aspect: object) -> int:
        return self._columns.setdefault((name, aspect), min(len(self._columns), KNOB_COLUMNS))
