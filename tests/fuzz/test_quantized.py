"""Products of narrow operands at the ends of their ranges, under random and derived schedules."""

from collections import Counter

import pytest

from tests.fuzz.campaign import counts_of, run_case, worker
from tests.fuzz.cases import QUANTIZED_KINDS


@pytest.mark.long
def test_quantized_products_agree_with_the_reference():
    tally = Counter()
    try:
        for number in range(35):
            counts, failure = run_case("quantized", QUANTIZED_KINDS, 25, True, number)
            if failure:
                pytest.fail(failure, pytrace=False)
            tally.update(counts)
    finally:
        worker().close()
    assert {"cache_operand", "tensorize", "sketch point"} <= set(counts_of(tally, "accepted"))
