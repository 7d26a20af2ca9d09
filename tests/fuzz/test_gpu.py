"""The seeded run on the GPU simulator, which also reports races and unwritten reads."""

from collections import Counter

import pytest

from tests.fuzz import bound
from tests.fuzz.campaign import counts_of, run_case, summary, worker
from tests.fuzz.cases import GPU_KINDS, TILED_KINDS
from tests.fuzz.check import GPU_CONSTRUCTS

SEEDED_CASES, TILED_CASES = 120, 20
PERCENT_OPTIMIZED = 20


def tally_of(kinds, count):
    tally = Counter()
    try:
        for number in range(count):
            counts, failure = run_case("gpu", kinds, PERCENT_OPTIMIZED, True, number)
            if failure:
                pytest.fail(failure, pytrace=False)
            tally.update(counts)
    finally:
        worker().close()
    print(summary(tally))
    return tally


@pytest.mark.long
def test_seeded_products_on_tensor_cores_agree_with_the_reference():
    found = counts_of(tally_of(TILED_KINDS, TILED_CASES), "with")
    assert set(found) >= {"wgmma", "bulk copy", "softmax in registers", "pipeline of 3 or more"}


@pytest.mark.long
def test_seeded_cases_agree_with_the_reference_and_try_everything():
    tally = tally_of(GPU_KINDS, SEEDED_CASES)
    assert set(counts_of(tally, "accepted")) >= {*bound.PRIMITIVES, "tensorize", "sketch point"}
    assert set(counts_of(tally, "with")) >= set(GPU_CONSTRUCTS)
