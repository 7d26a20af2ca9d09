"""The moves, and telling their effects apart."""

import random

import numpy as np
import pytest

from autotune.cost_model.model import Estimate
from autotune.search.beam import effects
from autotune.search.moves import Moves
from autotune.search.space import Candidate
from tensorsched.sketch import Knob


def estimate(seconds, nests):
    total = sum(seconds)
    shares = {stage: each / total for stage, each in enumerate(seconds)}
    return Estimate(total, shares, dict(enumerate(nests)), np.zeros(1), np.zeros(1), 0)


def candidate(*rows):
    return Candidate("", [Knob(f"{n}.rows", (1, 2, 4, 8), 2, x) for n, x in enumerate(rows)])


def test_one_lowering_tells_the_gain_in_one_nest_from_the_loss_in_another():
    before, after = estimate([1, 1, 2], [1, 1, 2]), estimate([0.5, 0.5, 4], [1, 1, 2])
    found = effects({"0.rows": 4, "2.rows": 4}, before, after)
    assert found == [({"0.rows": 4}, pytest.approx(-0.25)), ({"2.rows": 4}, pytest.approx(0.5))]


def test_a_move_that_joins_two_nests_is_judged_whole():
    move = {"1.join": True, "2.rows": 4}
    before, after = estimate([1, 1, 2], [1, 1, 2]), estimate([1, 1, 1], [2, 2, 2])
    assert effects(move, before, after) == [(move, -0.25)]


def test_moves_go_to_the_slow_stages_change_like_stages_and_borrow():
    weights = {0: 0.9, 1: 0.05, 2: 0.05}
    moves = Moves(candidate(2, 2, 4), [candidate(8, 1, 2)], weights.get, random.Random(0))
    drawn = [moves.draw() for _ in range(200)]
    alone = [next(iter(move)) for move in drawn if len(move) == 1]
    assert alone.count("0.rows") > 0.75 * len(alone)
    assert {"0.rows": 4, "1.rows": 4, "2.rows": 8} in drawn
    assert {"0.rows": 8, "1.rows": 1} in drawn
