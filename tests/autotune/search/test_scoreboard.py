import statistics

import pytest

from autotune.measure import Outcome
from autotune.search.scoreboard import Scoreboard, standings
from autotune.search.space import Candidate


def placed(**times):
    baseline, *others = (Outcome(name, "ok", each) for name, each in times.items())
    return {each.trace: statistics.median(each.times) for each in standings(baseline, others)}


def test_one_quiet_round_more_does_not_make_a_winner():
    """The machine slows down in the middle of a round, after `lucky` has had its turn."""
    found = placed(untuned=[2.0] * 2 + [3.4] * 10, lucky=[2.1] * 4 + [3.5] * 8)
    assert list(found) == ["untuned", "lucky"]


def test_a_small_gain_shows_through_larger_changes_of_speed():
    speeds = [1, 1.7, 1, 1.2, 1.7, 1, 1.7, 1.7, 1, 1.5, 1.7, 1]
    found = placed(untuned=speeds, tuned=[0.97 * each for each in speeds])
    assert list(found.items()) == [("tuned", 0.97), ("untuned", pytest.approx(1))]


def test_a_lead_in_too_few_rounds_is_left_out():
    assert list(placed(untuned=[1.0] * 10, fickle=[0.9] * 6 + [1.1] * 4)) == ["untuned"]


@pytest.mark.parametrize(
    ("times", "ratio", "cost"),
    [([0.8, 1.4], 0.8, 0.8), ([1.2, 1.3], 0.8, 0.99), ([0.5], 0.995, 1), ([0.5], 1.2, 1.2)],
)
def test_a_gain_counts_as_far_as_the_quietest_rounds_bear_it_out(times, ratio, cost):
    board = Scoreboard()
    board.enter(Candidate("first"), Outcome("first", "ok", [1.0]))
    assert board.enter(Candidate("next"), Outcome("next", "ok", times, ratio)).cost == cost
    assert board.best.candidate.trace == ("next" if cost < 1 else "first")
