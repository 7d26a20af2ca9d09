"""Updates and scans on a GPU take work in proportion to their points."""

import contextlib

import numpy as np
import pytest

import tensorsched as ts
from benchmarks.ptxas import PTXAS, assemble

RANDOM = np.random.default_rng(0)
UFUNCS = {"add": np.add, "max": np.maximum, "min": np.minimum, "mul": np.multiply}


def scatter(combine, dtype, target):
    base, values = ts.placeholder((40, 3), dtype), ts.placeholder((300, 3), dtype)
    rows = ts.placeholder(300, "int32")
    result = ts.update(base, (300, 3), lambda i, j: ((rows[i], j), values[i, j]), combine=combine)
    return ts.build([base, rows, values], result, target=target)


@pytest.mark.parametrize(
    ("combine", "dtype", "is_atomic"),
    [
        ("add", "float32", True),
        ("max", "float32", True),
        ("min", "float64", True),
        ("max", "uint32", True),
        ("min", "int64", True),
        ("add", "int8", False),
        ("mul", "int32", False),
    ],
)
def test_points_that_collide_are_combined(combine, dtype, is_atomic):
    base, values = (RANDOM.integers(-9, 9, (n, 3)).astype(dtype) for n in (40, 300))
    rows = RANDOM.integers(-40, 40, 300, "int32")
    if "float" in dtype:
        values[7, 1] = np.nan
    wanted = base.copy()
    with np.errstate(invalid="ignore"):
        UFUNCS[combine].at(wanted, rows, values)
    np.testing.assert_array_equal(scatter(combine, dtype, "cuda-sim")(base, rows, values), wanted)
    kernel = scatter(combine, dtype, "cuda:sm_75")
    assert ("# atomic" in kernel.source("loops")) == is_atomic
    if PTXAS:
        assert not assemble(kernel.source("ptx"), "sm_75").spilled_bytes


def test_a_bad_index_raises():
    kernel, rows = scatter("add", "float32", "cuda-sim"), np.full(300, 40, "int32")
    with pytest.raises(IndexError, match="index 40"):
        kernel(np.zeros((40, 3), "float32"), rows, np.ones((300, 3), "float32"))


def test_writes_that_must_stay_in_order_cannot_be_bound():
    base, rows = ts.placeholder(40), ts.placeholder(32, "int32")
    result = ts.update(base, 32, lambda i: (rows[i], 1.0))
    s = ts.Schedule(result)
    with pytest.raises(ts.ScheduleError, match="may write the same element"):
        s[result].bind(s[result].axes[0], "threadIdx.x")


def launches(function, *arrays):
    """The names of those that a call makes. It must agree with NumPy."""
    jitted, copies = ts.jit(function, target="cuda-sim"), [each.copy() for each in arrays]
    found, wanted = jitted(*arrays), function(*copies)
    for ours, theirs in zip((found, *arrays), (wanted, *copies), strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=1e-5)
    (part,) = jitted.graph(*arrays)._parts
    return part.module.launches.run


def test_the_last_of_many_writes_wins():
    def written(base, rows, values):
        result = base.copy()
        result[rows, 1::2] = values
        return result

    arrays = RANDOM.random((50, 7)), RANDOM.integers(-50, 50, 200), RANDOM.random((200, 3))
    assert any(each.is_update and each.threads > 1 for each in launches(written, *arrays))


def test_a_large_argument_is_written_in_place():
    def step(cache, at, row):
        cache[at] = row
        return cache[2] + 1

    cache, row = np.ones((4096, 64), "float32"), RANDOM.random(64, "float32")
    assert [each.blocks for each in launches(step, cache, np.array([2]), row)] == [1, 1]


@pytest.mark.parametrize(
    ("function", "x"),
    [
        (np.cumsum, RANDOM.integers(-9, 9, 2077)),
        (lambda x: np.maximum.accumulate(x, 0), RANDOM.random((70, 3), "float32")),
    ],
)
def test_threads_share_a_long_scan(function, x):
    assert max(each.blocks * each.threads for each in launches(function, x)) >= x.size / 4


@pytest.mark.parametrize("shift", [0, 1])
def test_constant_indices_are_checked_only_if_one_is_bad(shift):
    doubled = ts.jit(lambda x: x[np.arange(12, like=x) // 2 + shift], target="cuda-sim")
    (part,) = doubled.graph(x := np.arange(6.0))._parts
    assert bool(part.module.faults) == bool(shift)
    with pytest.raises(IndexError) if shift else contextlib.nullcontext():
        np.testing.assert_array_equal(doubled(x), x.repeat(2))
