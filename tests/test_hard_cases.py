"""Schedules and numbers of the kinds that tensor compilers are known to get wrong."""

import re
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import tensorsched as ts
from tests.fuzz.cases import RUNNING
from tests.fuzz.check import check, random_array

every_target = pytest.mark.parametrize("target", RUNNING)
NAN, INF = np.nan, np.inf


def matmul(rows, depth, columns):
    a, b = ts.placeholder((rows, depth)), ts.placeholder((depth, columns))
    k = ts.reduce_axis(depth)
    return a, b, ts.compute((rows, columns), lambda i, j: ts.sum(a[i, k] * b[k, j], axis=k))


def assert_numpys_product(kernel, a, b):
    left, right = (random_array(x.shape, "float32", 7, seed) for seed, x in enumerate((a, b)))
    assert_array_equal(kernel(left, right), left @ right)


def results(target, declare, *arrays):
    """What plain loops give, then vector loops, then the derived schedule."""
    inputs = [ts.placeholder(array.shape, array.dtype) for array in arrays]
    output = declare(*inputs)
    plain, vectors = ts.Schedule(output), ts.Schedule(output)
    for stage in vectors.stages:
        if stage.loops:
            stage.vectorize(stage.loops[-1])
    for schedule in (plain, vectors, None):
        yield ts.build(inputs, output, schedule=schedule, target=target)(*arrays)


def assert_gives(wanted, target, declare, *arrays):
    for got in results(target, declare, *arrays):
        assert_array_equal(got, wanted)


def reduced(function):
    def declare(x):
        k = ts.reduce_axis(x.shape[0])
        return ts.compute((), lambda: function(x[k], axis=k))

    return declare


def mapped(function):
    return lambda *xs: ts.compute(xs[0].shape, lambda i: function(*(x[i] for x in xs)))


@pytest.mark.parametrize("factors", [[4], [20], [4, 20]])
def test_a_reduction_split_by_sizes_that_do_not_divide(factors):
    x = ts.placeholder(10, "int32")
    total = reduced(ts.sum)(x)
    s = ts.Schedule(total)
    for factor in factors:
        s[total].split(s[total].loops[-1], factor)
    got = ts.build([x], total, schedule=s)(np.arange(10, dtype="int32"))
    assert (got.shape, got) == ((), 45)


def test_a_parallel_reduction_is_refused_and_the_way_out_works():
    a, b, c = matmul(2, 4, 2)
    s = ts.Schedule(c)
    (k,) = s[c].reduce_axes
    with pytest.raises(ts.ScheduleError, match="rfactor"):
        s[c].parallel(k)
    partial = s[s.rfactor(c, k)]
    partial.parallel(partial.axes[-1])
    assert_numpys_product(ts.build([a, b], c, schedule=s), a, b)


@every_target
def test_a_vectorized_reduction(target):
    assert_gives(128, target, reduced(ts.sum), np.ones(128, "float32"))


@every_target
@pytest.mark.parametrize("checked", [False, True])
def test_a_producer_in_a_ragged_tile_reads_only_its_input(target, checked):
    x = ts.placeholder(7)
    first = ts.compute(7, lambda i: x[i])
    second = ts.compute(7, lambda i: first[i])
    s = ts.Schedule(second)
    outer, inner = s[second].split(s[second].axes[0], 4)
    s[second].vectorize(inner)
    s[first].compute_at(s[second], outer)
    check([(x, 100)], [second], s, target=target, checked=checked)


def test_a_ragged_reduction_loop_moved_outermost():
    a, b, c = matmul(37, 53, 29)
    s = ts.Schedule(c)
    (io, ii), (jo, ji), (ko, ki) = [s[c].split(loop, 8) for loop in s[c].loops]
    s[c].reorder(ko, io, ii, jo, ji, ki)
    assert_numpys_product(ts.build([a, b], c, schedule=s), a, b)


@pytest.mark.parametrize("unrolled", [False, True])
def test_edge_tiles_use_vector_multiply_adds_too(unrolled):
    a, b, c = matmul(rows=509, columns=1021, depth=257)
    s = ts.Schedule(c)
    _, _, ii, ji = s[c].tile(*s[c].axes, 8, 32)
    s[c].reorder(*s[c].reduce_axes, ii, ji)
    s[c].vectorize(ji)
    if unrolled:
        s[c].unroll(ii)
    assert_numpys_product(ts.build([a, b], c, schedule=s), a, b)
    for target in ("cpu:x86-64-v3", "cpu:x86-64-v4"):
        code = ts.build([a, b], c, schedule=s, target=target).source("asm")
        assert re.search(r"vfmadd\d+ps", code)
        assert not re.search(r"v(fmadd\d+|mul)ss", code)


@pytest.mark.parametrize(("rows", "width"), [(3, 4 << 20), (270_000, 8)])
def test_temporaries_in_a_loop_fit_a_small_stack(rows, width):
    x, k = ts.placeholder(width, "int32"), ts.reduce_axis(width)
    temporary = ts.compute((rows, width), lambda i, j: x[j] + i)
    top = ts.compute(rows, lambda i: ts.max(temporary[i, k], axis=k))
    s = ts.Schedule(top)
    s[top].parallel(s[top].axes[0])
    s[temporary].compute_at(s[top], s[top].axes[0])
    kernel = ts.build([x], top, schedule=s)
    usual = threading.stack_size(256 << 10)
    try:
        with ThreadPoolExecutor(1) as pool:
            got = pool.submit(kernel, np.arange(width, dtype="int32")).result()
    finally:
        threading.stack_size(usual)
    assert_array_equal(got, np.arange(rows) + width - 1)


@every_target
def test_division_floors_as_a_value_and_as_an_index(target):
    counts, tens = np.arange(8, dtype="int32"), np.float32([0, 10, 20, 30])

    def declare(x, table):
        def element(i):
            on_indices, on_data = (i - 3, x[i] - 3)
            values = [(n // 4, n % 4, table[n % 4]) for n in (on_indices, on_data)]
            return tuple(value.astype("int32") for each in values for value in each)

        return list(ts.compute(8, element))

    quotients, remainders = [-1, -1, -1, 0, 0, 0, 0, 1], [1, 2, 3, 0, 1, 2, 3, 0]
    assert_gives([quotients, remainders, tens[remainders]] * 2, target, declare, counts, tens)


@every_target
@pytest.mark.parametrize("dtype", ["int64", "int32", "int8"])
def test_division_by_zero_and_overflowing_division(target, dtype):
    least = np.iinfo(dtype).min
    arrays = np.array([[7, 8, 9, least], [2, 0, 3, -1]], dtype)
    assert_gives([3, 0, 3, least], target, mapped(lambda a, b: a // b), *arrays)
    assert_gives([1, 0, 0, 0], target, mapped(lambda a, b: a % b), *arrays)


def test_more_elements_than_32_bits_count():
    row = random_array(4_194_304, "int8", 127, 0)
    x = ts.placeholder(row.shape, "int8")
    rows = ts.build([x], ts.compute((522, row.size), lambda i, j: x[j]))(row)
    for n in (0, 511, 512, 521):
        assert np.array_equal(rows[n], row)


@every_target
def test_nan_passes_through(target):
    left, right = np.float32([[NAN, 1, NAN, 0], [1, NAN, NAN, 2]])
    assert_gives([NAN, NAN, NAN, 2], target, mapped(ts.maximum), left, right)
    assert_gives([NAN, NAN, NAN, 0], target, mapped(ts.minimum), left, right)
    assert_gives(1, target, reduced(ts.argmax), np.float32([2, NAN, 7, 4, 1]))
    assert_gives([NAN, 1, -1], target, mapped(ts.tanh), np.float32([NAN, INF, -INF]))


@every_target
def test_minus_infinity_in_a_maximum_and_a_softmax(target):
    assert_gives(-INF, target, reduced(ts.max), np.float32([-INF, -INF]))
    masked = np.float32([-INF] * 32 + [0] * 32)
    assert_gives([0] * 32 + [1 / 32] * 32, target, ts.ops.softmax, masked)


def test_a_derived_schedule_sums_past_float32s_last_whole_number():
    x = ts.placeholder(2**25)
    assert ts.build([x], reduced(ts.sum)(x))(np.ones(2**25, "float32")) == 33_554_432
