"""Calling the reference, gathers, and checking a sample."""

import array
import tracemalloc

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import tensorsched as ts
from tensorsched.language.reference import sample
from tensorsched.language.tensor import computation_of

A = ts.placeholder(4, name="A")
N = ts.placeholder((), "int8", name="N")
SCALED = ts.compute(4, lambda i: A[i] * N[()], name="scaled")
X = np.arange(4, dtype=np.float32)


def test_a_list_of_outputs_gives_a_tuple_of_fresh_arrays():
    assert isinstance(ts.evaluate([A, N], [SCALED])(X, 2), tuple)
    given, first, again = ts.evaluate([A, N], [A, SCALED, SCALED])(X, 2)
    assert_array_equal([given, first, again], [X, 2 * X, 2 * X])
    assert not np.shares_memory(given, X)
    assert not np.shares_memory(first, again)


def test_views_buffers_and_dlpack_serve_as_inputs():
    class Foreign:
        __dlpack__, __dlpack_device__ = X.__dlpack__, X.__dlpack_device__

    for x in (X[::-1].copy()[::-1], X.repeat(2)[::2], array.array("f", X), Foreign()):
        assert_array_equal(ts.evaluate([A, N], SCALED)(x, np.int8(3)), 3 * X, strict=True)


def test_out_may_be_an_input():
    x = X.copy()
    assert ts.evaluate(A, ts.compute(4, lambda i: A[3 - i]))(x, out=x) is x
    assert_array_equal(x, X[::-1])


def test_a_constant_is_a_snapshot():
    x = X.copy()
    frozen = ts.constant(x)
    x[:] = 9
    assert_array_equal(ts.evaluate([], frozen)(), X)


@pytest.mark.parametrize(
    ("arguments", "out", "error", "message"),
    [
        ((X,), None, TypeError, r"2 arguments \(A, N\), got 1"),
        ((X[:3], 1), None, ValueError, r"\(A\) must have shape \(4,\), got \(3,\)"),
        ((np.ones(4), 1), None, TypeError, r"\(A\) must be float32, got float64"),
        (([1, 2, 3, 4], 1), None, TypeError, r"\(A\) must be an array"),
        ((X, 1.5), None, TypeError, r"\(N\) must be int8"),
        ((X, 300), None, ValueError, "does not fit"),
        ((X, 1), np.broadcast_to(X, 4), ValueError, "read-only"),
        ((X, 1), (X, X), TypeError, "out must have 1"),
    ],
)
def test_bad_arguments_are_named(arguments, out, error, message):
    with pytest.raises(error, match=message):
        ts.evaluate([A, N], SCALED)(*arguments, out=out)


def gather(A, B):
    return ts.compute(B.shape, lambda *i: A[B[i]])


def test_a_gather_wraps_once(run):
    assert_array_equal(run(gather, np.arange(5), np.int8([[-1, -5], [0, 4]])), [[4, 0], [0, 4]])


@pytest.mark.parametrize("bad", [7, 5, -6, -(2**63)])
def test_a_gather_refuses_an_index_out_of_range(run, bad):
    message = f"^index {bad} is out of range for axis 0 of A, which has size 5$"
    with pytest.raises(IndexError, match=message):
        run(gather, np.arange(5), [0, bad, 99])


def test_a_huge_unsigned_index_is_not_negative(run):
    with pytest.raises(IndexError):
        run(gather, np.arange(5), np.uint64([2**64 - 1]))


def test_a_fault_names_the_first_tensor_and_axis_that_fail(run):
    def declare(A, B):
        return ts.compute(1, lambda i: A[B[0], B[B[1]]])

    with pytest.raises(IndexError, match="index 3 is out of range for axis 1 of A"):
        run(declare, np.eye(1), [0, 2, 3])
    with pytest.raises(IndexError, match="index 4 is out of range for axis 0 of B"):
        run(declare, np.eye(1), [0, 4, 3])


def test_only_a_value_that_is_used_can_fault(run):
    def guarded(limit):
        return lambda A, B: ts.compute(3, lambda i: ts.where(B[i] < limit, A[B[i]] + 1, -1))

    assert_array_equal(run(guarded(2), [10, 20], [9, 1, 7]), [-1, 21, -1])
    with pytest.raises(IndexError, match="index 7"):
        run(guarded(8), [10, 20], [9, 1, 7])
    with pytest.raises(IndexError, match="index 9"):
        run(lambda A, B: ts.compute(1, lambda i: ts.where(A[B[i]] > 0, 1, 2)), [10], [9])


def test_memory_does_not_grow_with_the_work(run):
    j, k = ts.reduce_axis(5000), ts.reduce_axis(5000)
    tracemalloc.start()
    try:
        total = run(lambda: ts.compute((), lambda: ts.sum(j * k, [j, k])))
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert total == sum(range(5000)) ** 2
    assert peak < 16e6


def test_a_sample_agrees_with_the_whole_and_has_the_edges():
    rng = np.random.default_rng(0)
    arrays = [rng.integers(-9, 9, (1, 2, 60, 50)), rng.integers(-9, 9, (3, 2, 3, 3))]
    inputs = [ts.placeholder(each.shape, each.dtype) for each in arrays]
    image = ts.ops.conv(*inputs, padding=1)
    pair = ts.compute((60, 50), lambda i, j: (image[0, 1, i, j], image[0, 2, 59 - i, j] % 50))
    moved = ts.compute((60, 50), lambda i, j: pair[0][i, pair[1][i, j]])
    summed = ts.scan((60, 50), lambda p, i, j: p + image[0, 0, i, j])
    for outputs in ([image], [pair[1], inputs[1]], [moved], [summed, ts.compute(0, lambda i: i)]):
        wholes = ts.evaluate(inputs, outputs)(*arrays)
        found = sample(computation_of(inputs, outputs), arrays, 12, rng)
        for whole, (flat, values) in zip(wholes, found, strict=True):
            assert_array_equal(values, whole.ravel()[flat], strict=True)
            if whole.size:
                assert (flat[0], flat[-1]) == (0, whole.size - 1)
                assert len(flat) < 20


def test_a_sample_computes_only_what_it_needs():
    n = 3000  # the whole would take 10**11 operations
    x, k = ts.placeholder(n, "int64"), ts.reduce_axis(4 * n)
    slow = ts.compute((n, n), lambda i, j: ts.sum(x[i] * x[j], k))
    output = ts.compute((n, n), lambda i, j: slow[j, i] + i)
    rng = np.random.default_rng(0)
    ((flat, values),) = sample(computation_of(x, output), [np.arange(n)], 50, rng)
    i, j = np.divmod(flat, n)
    assert_array_equal(values, 4 * n * i * j + i)
    assert all(np.sum(axis == end) > 1 for axis in (i, j) for end in (0, n - 1))
