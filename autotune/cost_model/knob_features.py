"""A candidate's knobs as a row of features, which is available without lowering it."""

import functools
import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable
from typing import NamedTuple

from autotune.cost_model.regression import Row
from tensorsched.sketch import Knob

# How much each is expected to change the logarithm of its stage's time. They are set by hand.
# One value of one knob; the same step in any stage; each doubling of a number; two steps together.
_VALUE, _ROLE, _DOUBLING, _PAIR = 0.08, 0.08, 0.06, 0.04


class KnobName(NamedTuple):
    """The rules name a knob by its version, if it has one, its stage's number and its role.

    A knob of a user's own sketch is all role.
    """

    version: str
    stage: int | None
    role: str

    @staticmethod
    @functools.lru_cache(maxsize=4096)
    def of(name: str) -> "KnobName":
        *version, stage, role = ["", *name.split(".")]
        if not (stage.isascii() and stage.isdigit()):
            return KnobName("", None, name)
        return KnobName(".".join(version[1:]), int(stage), role)


def magnitude(number: int) -> float:
    """A logarithmic scale, on which two sizes are close if their ratio is close to 1."""
    return math.log2(1 + abs(number)) * (1 if number >= 0 else -1)


def knob_row(knobs: Iterable[Knob], weight_of: Callable[[int | None], float]) -> Row:
    """It is empty at the defaults. `weight_of` tells how much of the time a stage can change."""
    row: dict[Hashable, float] = defaultdict(float)
    steps: dict[int | None, list[Hashable]] = defaultdict(list)
    for knob in knobs:
        if knob.value != knob.default:
            _, stage, role = KnobName.of(knob.name)
            weight, step = weight_of(stage), knob.value
            if type(knob.value) is int and type(knob.default) is int:
                doublings = magnitude(knob.value) - magnitude(knob.default)
                step = "up" if doublings > 0 else "down"
                row["doubling", knob.name, step] = weight * _DOUBLING * abs(doublings)
            row["value", knob.name, knob.value] = weight * _VALUE
            row["role", role, step] += weight * _ROLE
            steps[stage].append((knob.name, step))
    for stage, own in steps.items():
        row |= dict.fromkeys(itertools.combinations(own, 2), weight_of(stage) * _PAIR)
    return row
