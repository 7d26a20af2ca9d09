"""What is refused when it is declared: mistakes, and reads out of bounds."""

import functools
import math

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import tensorsched as ts

A = ts.placeholder(5, name="A")
K = ts.reduce_axis(8)


@pytest.mark.parametrize(
    ("declare", "message"),
    [
        (lambda: ts.placeholder((2, -1)), "whole numbers from 0"),
        (lambda: ts.placeholder(2.5), "whole numbers from 0"),
        (lambda: ts.placeholder(2, "complex64"), "not a supported type"),
        (lambda: ts.placeholder(2, None), "not a supported type"),
        (lambda: ts.placeholder(2, name=""), "not empty"),
        (lambda: ts.constant([[1], [1, 2]]), "numeric array"),
        (lambda: ts.constant("text"), "not a supported type"),
        (lambda: ts.compute(5, A), "needs a function"),
        (lambda: ts.compute((5, 5), lambda i: A[i]), "has 2 dimensions"),
        (lambda: ts.compute(5, lambda i: None), "returns nothing"),
        (lambda: ts.compute(5, lambda i: A), "Index a tensor"),
        (lambda: ts.compute(5, lambda i: A[i, i]), "read with 2 indices"),
        (lambda: ts.compute(5, lambda i: A[:]), "slice"),
        (lambda: ts.compute(5, lambda i: A[i / 2]), "not an integer"),
        (lambda: ts.compute(5, lambda i: A[i] + np.ones(5)), "ts.constant"),
        (lambda: ts.compute(5, lambda i: np.ones(5)[i]), "ts.constant"),
        (lambda: ts.compute(5, lambda i: A[i] if i > 0 else 0), "ts.where"),
        (lambda: ts.compute(5, lambda i: max(A[i], 0)), "ts.maximum"),
        (lambda: ts.compute(5, lambda i: float(A[i])), "astype"),
        (lambda: ts.compute(5, lambda i: round(A[i])), "ts.rint"),
        (lambda: ts.compute(5, lambda i: round(A[i], 2)), "ts.rint"),
        (lambda: ts.compute(5, lambda i: math.trunc(A[i])), "functions of ts"),
        (lambda: ts.compute(5, lambda i: np.exp(A[i])), "ts.exp"),
        (lambda: ts.scan(5, lambda most, i: np.maximum(most, A[i])), "ts.exp"),
        (lambda: ts.compute(5, lambda i: ts.reducer(np.add, 0)(A[i] * K, K)), "ts.exp"),
        (lambda: ts.compute(5, lambda i: A[i] & 1), "not defined on float32"),
        (lambda: ts.compute(5, lambda i: i + 2**64), "64 bits"),
        (lambda: ts.evaluate([], ts.ops.relu(A)), "read A, not among the inputs"),
        (lambda: ts.evaluate([A, A], A), "listed twice"),
        (lambda: ts.evaluate([ts.ops.relu(A)], A), "only placeholders"),
        (lambda: ts.evaluate([A], []), "no outputs"),
        (lambda: ts.evaluate([np.ones(5)], A), "must be tensors"),
    ],
)
def test_mistakes_are_explained(declare, message):
    with pytest.raises(ts.ComputeError, match=message):
        declare()


def test_divmod_is_floor_division_and_its_remainder():
    parts = ts.compute(5, lambda i: (*divmod(i - 2, 3), *divmod(7, A[i])))
    a = np.array([2, -3, 0.5, 9, 7], "float32")
    assert_array_equal(ts.evaluate([A], parts)(a), [*divmod(np.arange(5) - 2, 3), *divmod(7, a)])


def test_names_stay_text():
    odd = ts.placeholder(1, name='a "b"\n<c> λ')
    with pytest.raises(ts.ComputeError) as caught:
        ts.compute(2, lambda i: odd[i])
    assert repr(odd.name) in str(caught.value)


@pytest.mark.parametrize(
    ("element", "example"),
    [
        (lambda i: A[i], "as at i = 5"),
        (lambda i: A[5], r"A\[5\]"),
        (lambda i: A[-1], "counts from the end"),
        (lambda i: ts.where(i < 6, A[i], 0), "as at i = 5"),
        (lambda i: ts.where(i < 5, 0, A[i]), "as at i = 5"),
        (lambda i: ts.where(i < 5, A[i - 1], 0), "as at i = 0"),
        (lambda i: ts.where(i < 5, A[i], 0) + A[i], "as at i = 5"),
        (lambda i: ts.where((i < 5) | (A[0] > 0), A[i], 0), "as at i = 5"),
        (lambda i: ts.where((i < 5) & (A[i] > 0), 1, 0), "as at i = 5"),
        (lambda i: ts.sum(A[K], K), "as at k = 5"),
        (lambda i: ts.sum(ts.where(K < 5, ts.sum(A[K], K), 0), K), "as at k = 5"),
    ],
)
def test_a_read_that_may_leave_its_tensor_is_refused(element, example):
    with pytest.raises(ts.ComputeError, match=example):
        ts.compute(8, element)


@pytest.mark.parametrize(
    ("element", "expected"),
    [
        (lambda i: ts.where((i >= 1) & (i < 6), A[i - 1], 0), [0, 1, 2, 3, 4, 5, 0, 0]),
        (lambda i: ts.where((i < 2) | (i > 6), 0, A[i - 2]), [0, 0, 1, 2, 3, 4, 5, 0]),
        (lambda i: ts.where(i < 5, A[i], A[i - 5]), [1, 2, 3, 4, 5, 1, 2, 3]),
        (lambda i: ts.where((i < 5) & (A[0] > 0), A[i], 0), [1, 2, 3, 4, 5, 0, 0, 0]),
        (lambda i: ts.where(i == 7, A[i - 7], 0), [0, 0, 0, 0, 0, 0, 0, 1]),
        (lambda i: ts.where(i < 3, A[i * i], 0), [1, 2, 5, 0, 0, 0, 0, 0]),
        (lambda i: A[ts.where(i < 5, i, 0)], [1, 2, 3, 4, 5, 1, 1, 1]),
        (lambda i: A[ts.minimum(i, 4)], [1, 2, 3, 4, 5, 5, 5, 5]),
        (lambda i: A[(i - 3) % 4], [2, 3, 4, 1, 2, 3, 4, 1]),
        (lambda i: ts.sum(ts.where(i + K < 5, A[i + K], 0), K), [15, 14, 12, 9, 5, 0, 0, 0]),
        (lambda i: ts.where(i < 5, ts.sum(A[i], K), 0), [8, 16, 24, 32, 40, 0, 0, 0]),
        (lambda i: ts.sum(A[i], ts.reduce_axis(0)), [0] * 8),
    ],
)
def test_a_guarded_read_is_accepted(element, expected):
    x = np.arange(1, 6, dtype=np.float32)
    assert_array_equal(ts.evaluate(A, ts.compute(8, element))(x), expected)


def test_guards_are_proved_at_sizes_too_large_to_try():
    n = 2**39
    big = ts.placeholder(n)
    ts.compute(2 * n, lambda i: ts.where((i < 3) | (i // 2 > n // 2), 0, big[i - 3]))
    with pytest.raises(ts.ComputeError, match="may lie outside"):
        ts.compute(2 * n, lambda i: ts.where(i <= n, big[i], 0))


def test_a_long_chain_of_guards(run):
    def joined(A):
        def piece(rest, n, i):
            return ts.where(i < 2 * n + 2, A[i - 2 * n] + n, rest)

        pieces = range(499, -1, -1)
        return ts.compute(1000, lambda i: functools.reduce(lambda r, n: piece(r, n, i), pieces, 0))

    assert_array_equal(run(joined, [0, 0.5]), np.arange(1000) / 2)
