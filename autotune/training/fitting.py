"""Fits the cost model to measured schedules.

Only whole schedules are timed, and the model predicts stages. So a schedule's error, the logarithm
of its time over its estimate, is laid to its stages in proportion to their shares of the estimate.
That is the gradient of the squared error, and both the costs and the trees follow it.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from sklearn.tree import DecisionTreeRegressor

from autotune.cost_model.features import COSTS, Features, Vector
from autotune.cost_model.model import CALL_CYCLES, CYCLES_PER_SECOND, CostModel

# The features and the time of each schedule of one program.
Measured = tuple[Sequence[Features], Sequence[float]]

# These are set by hand. More or deeper trees ranked held-out programs no better.
TREES, DEPTH, LEARNING_RATE = 300, 5, 0.05
FEATURE_SHARE, PROGRAM_SHARE, LEAST_LEAF_WEIGHT = 0.25, 0.6, 0.005
COST_STEPS = 200
# A cost's first guess weighs as much as so many schedules, which keeps a rare one from noise.
GUESS_WEIGHT = 1.0
# Only the order within a program matters, so this share of a program's mean error is forgiven. The
# rest keeps the times of different kinds of stage comparable.
FORGIVEN = 0.85
# A larger error counts as this one, so that a few strange schedules cannot dominate.
LARGEST_ERROR = 0.4


class _Errors:
    """All schedules' stages as the rows of one table."""

    def __init__(self, programs: Sequence[Measured]) -> None:
        self.features = [each for features, _ in programs for each in features]
        times = [np.array(seconds) for _, seconds in programs]
        self._cycles = np.concatenate(times) * CYCLES_PER_SECOND
        # Fast schedules are the ones that must be told apart.
        self._weights = np.concatenate([np.sqrt(each.min() / each) for each in times])
        self._programs = np.repeat(np.arange(len(times)), [*map(len, times)])
        stages = [len(each.nests) for each in self.features]
        self._schedules = np.repeat(np.arange(len(stages)), stages)
        self.programs = self._programs[self._schedules]

    def of(self, cycles: Vector, forgiven: float) -> tuple[Vector, Vector]:
        """For each stage, given its estimate: its schedule's error, and its weight in that."""
        totals = np.bincount(self._schedules, cycles, len(self._cycles)) + CALL_CYCLES
        errors, weights, programs = np.log(self._cycles / totals), self._weights, self._programs
        means = np.bincount(programs, errors * weights) / np.bincount(programs, weights)
        errors = (errors - forgiven * means[programs]).clip(-LARGEST_ERROR, LARGEST_ERROR)
        return errors[self._schedules], cycles * (weights / totals)[self._schedules]


def fit(programs: Sequence[Measured], start: CostModel | None = None) -> CostModel:
    """A `start` keeps its costs and its trees, and the new trees fit what it gets wrong."""
    table, rng = _Errors(programs), np.random.RandomState(0)
    model = start or CostModel.without_trees(_fitted_costs(table))
    cycles, rows = map(np.concatenate, zip(*map(model.inputs, table.features), strict=True))
    cycles = cycles * np.exp(model.log_factors(rows))
    made = [*zip(model.columns, model.thresholds, model.leaves, strict=True)]
    for _ in range(TREES):
        errors, weights = table.of(cycles, FORGIVEN)
        taken = (rng.random(len(programs)) < PROGRAM_SHARE)[table.programs]
        taken = taken if taken.any() else ~taken
        tree = DecisionTreeRegressor(
            max_depth=DEPTH,
            max_features=FEATURE_SHARE,
            min_weight_fraction_leaf=LEAST_LEAF_WEIGHT,
            random_state=rng,
        ).fit(rows[taken], errors[taken], weights[taken])
        cycles = cycles * np.exp(LEARNING_RATE * tree.predict(rows))
        made.append(_completed(tree.tree_))
    columns, thresholds, leaves = map(np.array, zip(*made, strict=True))
    return replace(model, columns=columns, thresholds=thresholds, leaves=leaves)


def _fitted_costs(table: _Errors) -> Vector:
    counts = np.concatenate([each.counts for each in table.features])
    costs = guesses = np.array([*COSTS.values()])
    for _ in range(COST_STEPS):
        parts = counts * costs
        errors, weights = table.of(cycles := parts.sum(axis=1) + 1, FORGIVEN / 2)
        shares = parts * (weights / cycles)[:, None]
        pull = (shares * errors[:, None]).sum(axis=0) + GUESS_WEIGHT * np.log(guesses / costs)
        costs = costs * np.exp(pull / (shares.sum(axis=0) + GUESS_WEIGHT))
    return costs


def _completed(tree: Any) -> tuple[Any, Vector, Vector]:
    """A tree of scikit-learn's as a complete one. A shallow leaf is repeated below itself."""
    nodes, columns, thresholds = np.zeros(1, np.intp), [], []
    for _ in range(DEPTH):
        is_leaf = tree.children_left[nodes] < 0
        columns.append(np.where(is_leaf, 0, tree.feature[nodes]))
        thresholds.append(np.where(is_leaf, 0, tree.threshold[nodes]))
        children = np.column_stack([tree.children_left[nodes], tree.children_right[nodes]])
        nodes = np.where(is_leaf[:, None], nodes[:, None], children).ravel()
    leaves = (LEARNING_RATE * tree.value[nodes].ravel()).astype(np.float16)
    return np.concatenate(columns).astype(np.uint8), np.concatenate(thresholds, dtype="f4"), leaves
