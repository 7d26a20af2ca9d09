"""A sample of the random programs."""

import pytest

from tests.frontends import control_programs, hard_programs, programs, write_programs


@pytest.mark.parametrize(
    "first", [0, 20, 40, *(pytest.param(n, marks=pytest.mark.long) for n in (60, 80, 100))]
)
def test_random_programs_agree_with_numpy(first):
    for seed in range(first, first + 20):
        programs.check(seed)


@pytest.mark.parametrize("first", range(0, 60, 20))
@pytest.mark.long
def test_programs_with_hard_values_and_state_agree_with_numpy(first):
    assert sum(hard_programs.check(seed) for seed in range(first, first + 20)) > 100


@pytest.mark.long
def test_programs_that_write_agree_with_numpy():
    for seed in range(20):
        write_programs.check(seed)


@pytest.mark.long
def test_programs_with_loops_and_branches_agree_with_numpy():
    assert [*map(control_programs.check, range(10))].count("agreed") >= 8


def test_every_template_is_drawn():
    """One that NumPy itself always refused would test nothing."""
    drawn = {template for seed in range(1500) for template in programs.program(seed).templates}
    assert {template for _, template in programs.TEMPLATES} == drawn
