"""The seeded run with symbolic sizes, where each kernel is called with several."""

from tests.fuzz.campaign import run_case, worker
from tests.fuzz.cases import SIZED_KINDS

SEEDED_CASES = 60
PERCENT_OPTIMIZED = 15


def test_seeded_cases_agree_with_the_reference():
    try:
        for number in range(SEEDED_CASES):
            _, failure = run_case("sized", SIZED_KINDS, PERCENT_OPTIMIZED, True, number)
            assert not failure, failure
    finally:
        worker().close()
