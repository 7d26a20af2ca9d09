"""The seeded run on the GPU simulator, which also reports races and unwritten reads."""

from collections import Counter

import pytest

from tests.fuzz import bound
from tests.fuzz.campaign import counts_of, run_case, summary, worker
from tests.fuzz.cases import GPU_KINDS
from tests.fuzz.check import GPU_CONSTRUCTS

SEEDED_CASES = 200
PERCENT_OPTIMIZED = 20


@pytest.mark.long
def test_seeded_cases_agree_with_the_reference_and_try_everything():
    tally = Counter()
    try:
        for number in range(SEEDED_CASES):
            counts, failure = run_case("gpu", GPU_KINDS, PERCENT_OPTIMIZED, True, number)
            if failure:
                pytest.fail(failure, pytrace=False)
            tally.update(counts)
    finally:
        worker().close()
    print(summary(tally))
    assert set(counts_of(tally, "accepted")) >= {*bound.PRIMITIVES, "tensorize", "sketch point"}
    assert set(counts_of(tally, "with")) >= set(GPU_CONSTRUCTS)
