"""Bayesian linear regression that learns from one example at a time, as a Kalman filter does.

It is of use from the first example, says how sure it is, and costs the same however many examples
it has seen. It calls no BLAS routine, whose threads would still spin while a kernel is timed.
"""

import math
from collections.abc import Hashable, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

# The value of each feature that is not 0. Every weight starts as 0 give or take 1, so a feature's
# value is also how large an effect is expected of it.
Row = Mapping[Hashable, float]

# Features that appear after so many others are not learnt. Each example costs its square.
MOST_FEATURES = 768


class Regression:
    def __init__(self) -> None:
        self._columns: dict[Hashable, int] = {}
        self._weights = np.zeros(MOST_FEATURES)
        self._covariance = np.eye(MOST_FEATURES)

    def mean(self, row: Row) -> float:
        columns, values = self._known(row)
        return float((self._weights[columns] * values).sum())

    def deviation(self, row: Row) -> float:
        columns, values = self._known(row)
        known = np.einsum("i,ij,j", values, self._covariance[columns[:, None], columns], values)
        return math.sqrt(max(known, 0) + self._unknown(row))

    def learn(self, row: Row, label: float, noise: float) -> None:
        """`noise` is the standard deviation of the label."""
        for name in row:
            if len(self._columns) < MOST_FEATURES:
                self._columns.setdefault(name, len(self._columns))
        (columns, values), width = self._known(row), len(self._columns)
        shared = np.einsum("i,ij->j", values, self._covariance[columns, :width])
        variance = (shared[columns] * values).sum() + self._unknown(row) + noise**2
        self._weights[:width] += shared * ((label - self.mean(row)) / variance)
        self._covariance[:width, :width] -= shared[:, None] * (shared / variance)

    def _known(self, row: Row) -> tuple[NDArray[np.intp], NDArray[Any]]:
        names = [name for name in row if name in self._columns]
        columns = np.array([self._columns[name] for name in names], np.intp)
        return columns, np.array([row[name] for name in names], float)

    def _unknown(self, row: Row) -> float:
        return sum(value**2 for name, value in row.items() if name not in self._columns)


def difference(row: Row, other: Row) -> Row:
    gaps = {name: row.get(name, 0) - other.get(name, 0) for name in {**row, **other}}
    return {name: gap for name, gap in gaps.items() if gap}
