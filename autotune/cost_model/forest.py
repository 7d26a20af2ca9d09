"""The cost model: a forest of randomised trees that scores candidates, higher for faster."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from autotune.cost_model.features import Vector

# Turns one workload's times, which are infinite for failures, into the labels to predict.
Objective = Callable[[Vector], Vector]

# These are set by hand. The model is fitted again after each round, so it must stay small.
TREES = 24
# The share of the features that each split chooses among, which makes the trees differ.
FEATURE_SHARE = 0.5
# The most measurements of this run that are kept for fitting.
MOST_ROWS = 400
# The weight of a measurement from an earlier run, where one from this run has 1.
EARLIER_RUN_WEIGHT = 0.3
# The label is the speed relative to the best, to this power. `python -m benchmarks.ranking`
# compares that objective with others.
SPEED_EXPONENT = 3


def near_best(seconds: Vector) -> Vector:
    """Spreads the fastest candidates over most of the range, and lumps the slow ones together."""
    return np.asarray((seconds.min() / seconds) ** SPEED_EXPONENT)


class CostModel:
    """Learns from this run's measurements, and at a lower weight from those of earlier runs."""

    def __init__(self, seed: int, objective: Objective = near_best) -> None:
        # This import takes seconds, so it waits until the workers have something to do.
        from sklearn import config_context
        from sklearn.tree import ExtraTreeRegressor

        # scikit-learn's forest class spends ten times as long on checking its arguments as on
        # fitting trees of this size, so the trees are made one by one, with the checks off.
        self._unchecked = functools.partial(config_context, skip_parameter_validation=True)
        self._random = np.random.RandomState(seed % 2**32)
        self._new_tree = functools.partial(
            ExtraTreeRegressor, max_features=FEATURE_SHARE, random_state=self._random
        )
        self._objective = objective
        self._own: list[tuple[Vector, float]] = []
        self._earlier: list[tuple[Vector, float]] = []
        self._trees: list[Any] = []
        self._columns = np.empty(0, np.intp)

    def add(self, row: Vector, seconds: float) -> None:
        self._own.append((row, seconds))
        if len(self._own) > MOST_ROWS:  # Fitting must stay cheap: forget one of the slower half.
            order = np.argsort([seconds for _, seconds in self._own])
            del self._own[self._random.choice(order[MOST_ROWS // 2 :])]

    def add_earlier_run(self, rows: Sequence[Vector], seconds: Sequence[float]) -> None:
        """Add another run's measurements, whose times are comparable only with one another."""
        self._earlier += self._labelled(list(zip(rows, seconds, strict=True)))

    def fit(self) -> None:
        own = self._labelled(self._own)
        if not own and not self._earlier:
            return
        rows, labels = map(np.array, zip(*own, *self._earlier, strict=True))
        weights = np.where(np.arange(len(labels)) < len(own), 1, EARLIER_RUN_WEIGHT)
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
        """Turn a score back into a time, by interpolating between this run's measurements."""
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
        # The last column marks this run's rows, so that a tree can separate them from earlier ones.
        return np.ascontiguousarray(np.column_stack([rows[:, self._columns], own]), np.float32)
