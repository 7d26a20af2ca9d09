"""Random cases as exports, called from C, and mostly for the other architecture under qemu."""

from collections import Counter

import pytest

from tensorsched.target import resolve_target
from tests.export.toolchain import HOST, OTHER, compiler, emulator
from tests.fuzz.campaign import counts_of, run_case, summary, worker

CASES = 14


@pytest.mark.long
def test_exported_cases_agree_with_the_reference():
    for arch in (HOST, OTHER):
        compiler(arch), emulator(arch)
    tally = Counter()
    try:
        for number in range(CASES):
            counts, failure = run_case("quick", ["exported"], 100, True, number)
            if failure:
                pytest.fail(failure, pytrace=False)
            tally.update(counts)
    finally:
        worker().close()
    print(summary(tally))
    assert tally["run"] == CASES
    assert {resolve_target(name).arch for name in counts_of(tally, "on")} == {HOST, OTHER}
