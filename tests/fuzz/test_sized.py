"""The seeded runs with updates, and with sizes, where each kernel is called with several."""

import pytest

import tensorsched as ts
from tests.fuzz.campaign import run_case, worker
from tests.fuzz.cases import SIZED_KINDS, UPDATE_KINDS
from tests.fuzz.check import check

PERCENT_OPTIMIZED = 15


@pytest.mark.parametrize(
    ("seed", "kinds", "cases"), [("sized", SIZED_KINDS, 25), ("updates", UPDATE_KINDS, 30)]
)
@pytest.mark.long
def test_seeded_cases_agree_with_the_reference(seed, kinds, cases):
    try:
        for number in range(cases):
            _, failure = run_case(seed, kinds, PERCENT_OPTIMIZED, True, number)
            assert not failure, failure
    finally:
        worker().close()


def test_a_range_from_data_is_not_read_past_the_last_element():
    counts = ts.placeholder(ts.size("n"), "int32")

    def element(i):
        return ts.sum(counts[i], axis=ts.reduce_axis(counts[i] % 4))

    y = ts.compute(counts.shape, element)
    s = ts.Schedule(y)
    s[y].unroll(s[y].split(s[y].axes[0], 3)[1])
    check([(counts, 7)], [y], s, checked=True, optimized=False, calls=[{"n": 1}, {"n": 5}])
