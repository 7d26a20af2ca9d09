"""Updates mean the same in the evaluator and in a kernel, and refuse what they cannot do."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import tensorsched as ts

BOTH = pytest.mark.parametrize("make", [ts.evaluate, ts.build])


def scatter(size=4, count=5, **options):
    base, at, values = (
        ts.placeholder(size, name="base"),
        *(ts.placeholder(count, dtype) for dtype in ("int32", "float32")),
    )
    return [base, at, values], ts.update(base, count, lambda i: (at[i], values[i]), **options)


@BOTH
@pytest.mark.parametrize(
    ("combine", "expected"),
    [
        (None, [5, 2, 2, 4]),
        ("add", [11, 2, 2, 8]),
        ("mul", [30, 2, 2, 16]),
        ("max", [5, 2, 2, 4]),
        ("min", [1, 2, 2, 2]),
        (ts.reducer(lambda a, b: a + b + 1, -1), [14, 2, 2, 10]),
    ],
)
def test_writes_take_effect_in_order_and_leave_the_base_alone(make, combine, expected):
    base, at = np.full(4, 2, "f4"), np.int32([0, 3, 0, -1, 0])
    found = make(*scatter(combine=combine))(base, at, np.float32([1, 2, 3, 4, 5]))
    assert (found.tolist(), base.tolist()) == (expected, [2] * 4)


@BOTH
@pytest.mark.parametrize("bad", [4, -5])
def test_an_index_out_of_range_names_the_base(make, bad):
    with pytest.raises(IndexError, match=f"index {bad} is out of range for axis 0 of base"):
        make(*scatter())(np.zeros(4, "f4"), np.int32([0, 1, bad, 2, 3]), np.ones(5, "f4"))


@BOTH
def test_a_point_reads_the_old_values(make):
    x = ts.placeholder(300)
    doubled = ts.compute(300, lambda i: x[i] * 2)
    shifted = ts.update(doubled, 299, lambda i: (i + 1, doubled[i]))
    given = np.arange(300, dtype="f4")
    assert_array_equal(make([x], shifted)(given), 2 * np.maximum(given - 1, 0))


def test_one_kernel_serves_all_sizes():
    kernel = ts.build(*scatter(ts.size("n"), ts.size("count"), combine="add"))
    for size, count in (0, 0), (1, 0), (1, 70), (300, 9):
        at = np.arange(count, dtype="i4") * 7 % max(size, 1)
        found = kernel(np.ones(size, "f4"), at, np.ones(count, "f4"))
        assert_array_equal(found, np.bincount(at, minlength=size) + 1)


@pytest.mark.parametrize(
    ("body", "options", "message"),
    [
        (lambda i: i, {}, "must return a pair"),
        (lambda i: ((i, i), 0), {}, "gives 2 indices"),
        (lambda i: (i + 1, 0), {}, "writes .* may lie outside"),
        (lambda i: (i / 2, 0), {}, "not an integer"),
        (lambda i: (i, 0), {"combine": "mean"}, "cannot combine with 'mean'"),
    ],
)
def test_a_bad_declaration_is_refused(body, options, message):
    with pytest.raises(ts.ComputeError, match=message):
        ts.update(ts.placeholder(4), 4, body, **options)


@pytest.mark.parametrize("step", ["parallel", "vectorize"])
def test_writes_that_may_collide_stay_in_order(step):
    _, result = scatter(combine="add")
    stage = ts.Schedule(result)[result]
    with pytest.raises(ts.ScheduleError, match=r"(?s)may write the same element.*rfactor"):
        getattr(stage, step)(*stage.axes)


def test_partial_results_let_threads_share_a_histogram():
    inputs, result = scatter(7, 1001, combine="add")
    s = ts.Schedule(result)
    parts, _ = s[result].split(*s[result].axes, parts=4)
    partial = s.rfactor(result, parts)
    s[partial].parallel(s[partial].axes[0])
    at = np.random.default_rng(0).integers(7, size=1001, dtype="i4")
    found = ts.build(inputs, result, schedule=s)(np.ones(7, "f4"), at, np.ones(1001, "f4"))
    assert_array_equal(found, np.bincount(at) + 1)


def test_the_last_write_wins_on_a_gpu():
    kernel, at = ts.build(*scatter(), target="cuda-sim"), np.int32([2, 0, 2, 2, 0])
    assert_array_equal(kernel(np.ones(4, "f4"), at, np.arange(5, dtype="f4")), [4, 1, 3, 1])


@pytest.mark.parametrize("factored", [0, 1])
def test_versions_may_differ_in_whether_the_start_runs_once(factored):
    at, table = ts.placeholder(n := ts.size("n"), "int32"), ts.constant(np.arange(4.0))
    base = ts.compute(4, lambda i: table[i] * 2)
    result = ts.update(base, n, lambda i: (at[i], 1), combine="add")
    s = ts.Schedule(result)
    version = (s.specialize(n > 2), s)[factored]
    version.rfactor(result, *version[result].axes)
    kernel = ts.build([at], result, schedule=s)
    for count in 1, 5, 1:
        assert kernel(np.ones(count, "i4")).tolist() == [0, 2 + count, 4, 6]
