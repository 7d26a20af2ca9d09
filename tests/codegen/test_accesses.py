"""Each form of vector load and store gives the right values and stays inside its array."""

import numpy as np
import pytest

import tensorsched as ts
from tests.fuzz.cases import RUNNING
from tests.fuzz.check import check

pytestmark = pytest.mark.parametrize("target", [x for x in RUNNING if x != "cpu:x86-64-v3"])
every_width = pytest.mark.parametrize("dtype", ["bool", "int8", "bfloat16", "float32", "int64"])


def vectorized(outputs, lanes=None):
    s = ts.Schedule(outputs)
    for stage in s.stages:
        stage.vectorize(stage.split(stage.axes[-1], lanes)[1] if lanes else stage.axes[-1])
    return s


@every_width
def test_loads_that_end_where_the_array_does(target, dtype):
    x, at = ts.placeholder(3 * 36 + 1, dtype), ts.placeholder(37, "int16")
    near = ts.compute(37, lambda i: (x[i + 72], x[36 - i], x[3 * i], x[i // 2 + 90], x[at[i]]))
    far = ts.compute(7, lambda i: (x[18 * i], ts.where(i > 2, x[i - 3], x[108 - i])))
    turns = ts.compute(32, lambda i: (x[i % 2 * 93 + i // 2], x[i % 4 * 33 + i // 4 + 2]))
    outputs = [*near, *far, *turns]
    assert "gather" in check([(x, 100), (at, 108)], outputs, vectorized(outputs), target=target)


@pytest.mark.parametrize("dtype", ["int8", "float32"])
def test_masks_that_change_from_row_to_row(target, dtype):
    x = ts.placeholder((11, 11), dtype)
    y = ts.compute((11, 11), lambda i, j: ts.where(i + j < 11, x[i, i + j], x[j, i]))
    flat = ts.compute(121, lambda n: y[n // 11, n % 11])
    s = vectorized(flat, 8)
    s[y].compute_at(s[flat], s[flat].loops[0])
    found = check([(x, 100)], [flat], s, target=target, checked=dtype == "int8")
    assert {"masked load", "rare branch"} & set(found)


@every_width
def test_stores_across_rows(target, dtype):
    x = ts.placeholder((3, 37), dtype)
    y = ts.compute((37, 3), lambda i, j: x[j, i])
    s = ts.Schedule(y)
    s[y].vectorize(s[y].axes[0])
    assert "scatter" in check([(x, 100)], [y], s, target=target)


@every_width
def test_transposes_in_full_and_edge_tiles(target, dtype):
    rows = 16 // np.dtype(dtype).itemsize
    x = ts.placeholder((4 * rows + 3, 2 * rows + 1), dtype)
    y = ts.compute(x.shape[::-1], lambda i, j: x[j, i])
    s = ts.Schedule(y)
    _, _, ii, ji = s[y].tile(*s[y].axes, rows, 2 * rows)
    s[y].unroll(ii)
    s[y].vectorize(ji)
    check([(x, 100)], [y], s, target=target)


@pytest.mark.parametrize("dtype", ["int8", "float32"])
def test_streaming_stores_to_rows_of_any_alignment(target, dtype):
    x = ts.placeholder((9, 68), dtype)
    y = ts.compute(x.shape, lambda i, j: x[i, j] + 1)
    s = vectorized(y)
    s[y].stream()
    s[y].parallel(s[y].axes[0])
    assert "streaming store" in check([(x, 100)], [y], s, target=target)


def test_an_edge_of_one_lane_does_not_abort_llvm(target):
    x, table, k = ts.placeholder(31, "int64"), ts.placeholder((37, 37)), ts.reduce_axis(2)

    def element(i):
        return ts.sum(x[i], axis=k) + table[ts.minimum(2 * i, 36), 30 - i].astype("int64")

    y = ts.compute(31, element)
    s = vectorized(y, 16)
    s[y].unroll(s[y].reduce_axes[0])
    check([(x, 100), (table, 100)], [y], s, target=target)
    assert "<1 x " not in ts.build([x, table], y, schedule=s, target=target).source("llvm")


def test_a_rare_branch_that_only_some_lanes_take(target):
    x, n = ts.placeholder(67, "int32"), ts.placeholder(67, "int32")
    y = ts.compute(67, lambda i: (x[i] | 1) ** abs(n[i]) + x[i])
    assert "rare branch" in check([(x, 9), (n, 17)], [y], vectorized(y, 8), target=target)


def test_lanes_further_apart_than_32_bits_count(target):
    data = np.zeros((8, 2**29), "int8")  # its pages are never touched, and so cost nothing
    data[:, -1] = np.arange(1, 9)
    x, at = ts.placeholder(data.shape, "int8"), ts.placeholder(8, "int32")
    outputs = list(ts.compute(8, lambda i: (x[i, 2**29 - 1], x[at[i], 2**29 - 1])))
    kernel = ts.build([x, at], outputs, schedule=vectorized(outputs), target=target)
    down, up = kernel(data, np.arange(7, -1, -1, dtype="int32"))
    assert down.tolist() == up.tolist()[::-1] == list(range(1, 9))


def test_repeated_64_bit_lanes_convert_to_floats(target):
    x = ts.placeholder((8, 7), "int64")
    y = ts.compute((7, 7), lambda i, j: x[ts.maximum((j - 1) // 2, 0), i].astype("float32") + 1)
    z = ts.compute((7, 7), lambda i, j: x[j // 3, i].astype("float32"))
    wanted = "cpu:x86-64-v3" if target == "cpu" and "cpu:x86-64-v3" in RUNNING else target
    check([(x, 7)], [y, z], vectorized([y, z]), target=wanted, optimized=False)


def test_a_remainder_by_an_empty_size_reads_nothing(target):
    n = ts.size("n")
    x = ts.placeholder((3, n))
    y = ts.compute(2, lambda i: ts.where(n > 0, x[0, (i - 1) % n], 0))
    s = ts.Schedule(y)
    s[y].unroll(*s[y].axes)
    check([(x, 3)], [y], s, target=target, optimized=False, calls=[{"n": 0}, {"n": 4}])


@pytest.mark.parametrize(
    "wide, narrow", [("int32", "int16"), ("int32", "int8"), ("int64", "int32")]
)
def test_a_last_vector_of_one_truncated_lane_writes_one_element(target, wide, narrow):
    x = ts.placeholder((3, 33), wide)
    halved = ts.compute(x.shape, lambda i, j: (x[i, j] >> 1).astype(narrow))
    check([(x, 1000)], [halved], vectorized(halved, 32), target=target)


@pytest.mark.parametrize("dtype", ["uint8", "int8", "int16", "uint16"])
def test_floats_saturate_as_they_are_narrowed(dtype, target):
    values = [np.nan, np.inf, -np.inf, 3e9, -3e9, 0.5, 1.5, -2.5, 254.5, 255.5, -128.5, 65535.7]
    x = ts.placeholder(12)
    both = ts.compute(12, lambda i: (x[i].astype(dtype), ts.rint(x[i]).astype(dtype)))
    found = ts.build([x], both, target=target, log=False)(np.float32(values))
    np.testing.assert_array_equal(found, ts.evaluate([x], both)(np.float32(values)))
