"""`specialize` gives a schedule alternatives, among which each call's sizes choose."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import tensorsched as ts
from tensorsched import limits, ops
from tests.fuzz.check import check

N, M = ts.size("n"), ts.size("m")
X = ts.placeholder((N, M), name="x")
Y = ts.compute((N, M), lambda i, j: X[i, j] * 2, name="y")


def versioned():
    s = ts.Schedule(Y)
    narrow, short = s.specialize(M <= 4), s.specialize((N == 1) & (M < 100))
    narrow[Y].unroll(narrow[Y].axes[1])
    short[Y].vectorize(short[Y].split(short[Y].axes[1], 4)[1])
    s[Y].vectorize(s[Y].split(s[Y].axes[1], 16)[1])
    s[Y].parallel(s[Y].axes[0])
    return s


def test_every_version_is_right_on_both_sides_of_its_bounds():
    kernel = ts.build([X], Y, schedule=versioned(), checked=True)
    assert all(x in kernel.source("loops") for x in ("if m < 5:", "vectorized(4)", "parallel("))
    for shape in np.broadcast(*np.ix_([0, 1, 2, 300], [0, 1, 4, 5, 99, 100])):
        x = np.random.default_rng(0).random(shape, "float32")
        assert_allclose(kernel(x), x * 2)


def test_a_trace_holds_the_versions():
    s = versioned()
    again = ts.Schedule(Y, trace=s.trace)
    assert ts.lower([X], Y, schedule=again) == ts.lower([X], Y, schedule=s)


@pytest.mark.parametrize("condition", [N < M, (N < 2) | (M < 2), ts.size("other") < 3])
def test_conditions_that_are_refused(condition):
    s = ts.Schedule(Y)
    with pytest.raises(ts.ScheduleError, match="size"):
        s.specialize(condition)
    assert s.trace == []


def test_versions_are_limited():
    s = ts.Schedule(Y)
    versions = [s.specialize(n == N) for n in range(limits.VERSIONS)]
    with pytest.raises(ts.ScheduleError, match="may have 64 versions"):
        s.specialize(M == 1)
    with pytest.raises(ts.ScheduleError, match="no versions"):
        versions[0].specialize(M == 1)


def test_an_unbounded_loop_cannot_be_unrolled():
    s = ts.Schedule(Y)
    with pytest.raises(ts.ScheduleError, match=r"(?i)split"):
        s[Y].unroll(s[Y].axes[0])


def test_the_rules_give_one_row_its_own_version():
    w = np.random.default_rng(0).standard_normal((256, 200), "float32")
    x = ts.placeholder((N, 256))
    kernel = ts.build([x], ops.matmul(x, ts.constant(w)), target="cpu")
    assert "n <" in kernel.source("loops")
    for rows in 0, 1, 2, 16, 17, 128, 301:
        assert_allclose(kernel(a := np.ones((rows, 256), "float32")), a @ w, atol=1e-4)


def test_lanes_that_lie_a_product_of_sizes_apart():
    x = ts.placeholder((N, N))
    s = ts.Schedule(flat := ops.reshape(x, N * N))
    s[flat].vectorize(s[flat].split(*s[flat].axes, parts=32)[0])
    kernel = ts.build([x], flat, schedule=s, checked=True)
    for n in 0, 2, 7, 17:
        assert_allclose(kernel(a := np.random.default_rng(0).random((n, n), "float32")), a.ravel())


def test_versions_share_a_stage_that_reads_only_constants():
    table = ts.constant(np.arange(4, dtype="float32"))
    doubled = ts.compute(4, lambda j: table[j] * 2)
    y = ts.compute((N, M), lambda i, j: X[i, j] + doubled[j % 4])
    s = ts.Schedule(y)
    s.specialize(N == 1), s.specialize(M == 1)[doubled].inline()
    kernel = ts.build([X], y, schedule=s)
    for n, m in (1, 4), (3, 1), (3, 4):
        assert kernel(np.ones((n, m), "float32")).tolist() == [[1, 3, 5, 7][:m]] * n


def test_a_version_that_divides_by_its_size_does_no_harm_where_that_is_zero():
    width = ts.size("m", typical=8)
    q, k = ts.placeholder((11, width), name="q"), ts.placeholder((1, width), name="k")
    mixed = ops.attention(q, k, k, scale=1.0, name="mixed")
    s = ts.Schedule(mixed)
    wide = s.specialize(width > 16)
    stage = wide["mixed"]
    rows, columns, *_ = stage.tile(*stage.axes, 6, 8)
    outer, inner = stage.split(stage.fuse(rows, columns), 8)
    stage.reorder(inner, outer)
    wide["mixed.reciprocal"].inline()
    wide["mixed.sum"].compute_at(stage, inner)
    # LLVM's optimiser would move the division to where it is needed, and hide the fault.
    check([(q, 1), (k, 1)], [mixed], s, optimized=False, exact=False, calls=[{"m": 0}, {"m": 20}])


def test_a_short_fixed_axis_does_not_get_a_region_that_sizes_stretch():
    n = ts.size("n", typical=2)
    a, x = ts.placeholder(4), ts.placeholder((3, n))
    p = ts.compute(4, lambda i: a[i] * 2)
    y = ts.compute((3, n), lambda r, i: ts.where(i < 4, p[i], 0) + x[r, i])
    s = ts.Schedule(y)
    s[p].compute_at(s[y], s[y].axes[0])
    s[p].unroll(s[p].axes[0])
    got = ts.build([a, x], y, schedule=s)(np.ones(4, "f"), np.zeros((3, 6), "f"))
    assert got.tolist() == [[2, 2, 2, 2, 0, 0]] * 3
