"""The seeded run that guards every change. `python -m tests.fuzz` goes on for longer."""

from collections import Counter

import pytest
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st

from tensorsched.schedule import trace
from tests.fuzz import bound, schedules
from tests.fuzz.campaign import counts_of, report, run_case, summary, worker
from tests.fuzz.cases import KINDS, RUNNING, make_case
from tests.fuzz.dice import Dice

SEEDED_CASES = 150
DRAWN_CASES = 60
# LLVM's optimiser doubles the time of a case.
PERCENT_OPTIMIZED = 25


@pytest.fixture(autouse=True)
def closed_worker():
    yield
    worker().close()


def test_seeded_cases_agree_with_the_reference_and_try_everything():
    tally = Counter()
    for number in range(SEEDED_CASES):
        counts, failure = run_case("quick", KINDS, PERCENT_OPTIMIZED, True, number)
        if failure:
            pytest.fail(failure, pytrace=False)
        tally.update(counts)
    print(summary(tally))
    assert set(counts_of(tally, "accepted")) == {*schedules.PRIMITIVES, "sketch point"}
    assert set(counts_of(tally, "on")) == set(RUNNING)
    assert tally["whole"] > 0.6 * SEEDED_CASES


# Hypothesis favours extremes and repeats parts of its examples, as even dice do not. Its own
# shrinking would compile thousands of cases, so the report's does instead.
@pytest.mark.long
@settings(
    max_examples=DRAWN_CASES,
    derandomize=True,
    deadline=None,
    phases=[Phase.generate],
    suppress_health_check=list(HealthCheck),
)
@given(st.data())
def test_drawn_cases_agree_with_the_reference(data):
    dice = Dice(lambda n: data.draw(st.integers(0, n - 1)))
    script = make_case(dice, dice.weighted(KINDS), PERCENT_OPTIMIZED).script
    outcome = worker().run(script)
    assert not outcome.failed, report("drawn case", script, outcome, shrink=True)


def test_every_primitive_has_random_steps():
    other_forms = {"split_into", "online_softmax_by_term"}
    assert set(trace.PRIMITIVES) - other_forms <= {*schedules.PRIMITIVES, *bound.PRIMITIVES}


@pytest.mark.parametrize(
    ("script", "kind"),
    [
        ("import os; os.abort()", "the process ended with SIGABRT"),
        ("import tensorsched as ts; raise ts.ScheduleError('late')", "ScheduleError in"),
    ],
)
def test_a_crash_or_a_refusal_is_a_failure(script, kind):
    assert worker().run(script).kind.startswith(kind)
