"""A candidate's knobs as a row of numbers, which is available without lowering it."""

import math
from collections.abc import Iterable

import numpy as np

from autotune.cost_model.features import Vector
from tensorsched.sketch import Knob

# Rows have a fixed width, although new knobs may appear during a run. Any beyond it are ignored.
KNOB_COLUMNS = 128


def magnitude(number: int) -> float:
    """A logarithmic scale, on which two sizes are close if their ratio is close to 1."""
    return math.log2(1 + abs(number)) * (1 if number >= 0 else -1)


class KnobEncoder:
    """Gives each knob its columns when it is first seen. They are 0 where it is absent.

    A number has two, for its magnitude and for its distance from the default. Other knobs are
    one-hot encoded.
    """

    def __init__(self) -> None:
        self._columns: dict[tuple[str, object], int] = {}

    def row(self, knobs: Iterable[Knob]) -> Vector:
        row = np.zeros(KNOB_COLUMNS + 1, np.float32)  # The extra column takes the overflow.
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
