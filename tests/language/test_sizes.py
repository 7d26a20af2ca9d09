"""Kernels with sizes and ranges give NumPy's answers at every size, and refuse what has none."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import tensorsched as ts
from tensorsched import ops

N, M = ts.size("n"), ts.size("m")
X = ts.placeholder((N, M), name="x")
SHAPES = (1, 1), (7, 61), (61, 7), (130, 33)


def values(*shape):
    return np.random.default_rng(shape).standard_normal(shape, "float32")


def softmax(x):
    weights = np.exp(x - x.max(-1, keepdims=True))
    return weights / weights.sum(-1, keepdims=True)


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        (ops.softmax, softmax),
        (ops.transpose, np.transpose),
        (lambda x: ops.reshape(x, (M, N)), lambda x: x.reshape(x.shape[::-1])),
        (lambda x: ops.matmul(x, ops.transpose(x)), lambda x: x @ x.T),
        (lambda x: ops.pad(x, 2), lambda x: np.pad(x, 2)),
    ],
    ids=["softmax", "transpose", "reshape", "gram", "pad"],
)
def test_operators(ours, theirs):
    kernel, reference = ts.build([X], ours(X)), ts.evaluate([X], ours(X))
    for shape in SHAPES:
        x = values(*shape)
        assert_allclose(kernel(x), theirs(x), atol=1e-4)
        assert_allclose(reference(x), theirs(x), atol=1e-4)
    assert kernel(values(0, 3)).shape == theirs(values(0, 3)).shape


def test_causal_attention():
    q = ts.placeholder((2, N, 16))
    kernel = ts.build([q], ops.attention(q, q, q, is_causal=True))
    for tokens in 1, 9, 70:
        x = values(2, tokens, 16)
        scores = np.where(np.tri(tokens, dtype=bool), x @ x.swapaxes(1, 2) / 4, -np.inf)
        assert_allclose(kernel(x), softmax(scores) @ x, atol=1e-5)


def test_a_negative_extent_is_empty():
    x = ts.placeholder(N)
    kernel = ts.build([x], ts.compute((N - 1) // 2, lambda i: x[2 * i + 2] - x[2 * i]))
    for size in range(8):
        assert_array_equal(kernel(np.arange(size, dtype="float32")), [2] * ((size - 1) // 2))


def test_triangles():
    x = ts.placeholder((N, 3))

    def lower(i, j):
        return ts.sum(x[k := ts.reduce_axis(i + 1), j], axis=k)

    def upper(i, j):
        return ts.max(x[k := ts.reduce_axis(N - i, start=i), j], axis=k)

    kernel = ts.build([x], [ts.compute((N, 3), f) for f in (lower, upper)])
    for rows in 0, 1, 7, 130:
        sums, largest = kernel(a := values(rows, 3))
        assert_allclose(sums, a.cumsum(0), atol=1e-4)
        assert_array_equal(largest, np.maximum.accumulate(a[::-1])[::-1])


def test_a_range_that_is_negative_for_every_element_is_empty():
    total = ts.compute(1, lambda i: ts.sum((k := ts.reduce_axis(i - 1)) + 1, axis=k))
    assert ts.build([], total)().tolist() == [0]


def test_ranges_from_data():
    ends, x = ts.placeholder(N, "int32"), ts.placeholder(M)

    def segment(i):
        return ts.sum(x[k := ts.reduce_axis(ends[i + 1] - ends[i], start=ends[i])], axis=k)

    sums, ramp = ts.compute(N - 1, segment), np.arange(40, dtype="float32")
    for kernel in ts.build([ends, x], sums), ts.evaluate([ends, x], sums):
        assert kernel(np.int32([0, 3, 3, 40, 2]), ramp).tolist() == [3, 0, 777, 0]
        with pytest.raises(IndexError):
            kernel(np.int32([0, 41]), ramp)


def test_arguments_that_disagree_are_both_named():
    a, b = ts.placeholder(N, name="first"), ts.placeholder(N, name="second")
    kernel = ts.build([a, b], ts.compute(N, lambda i: a[i] + b[i]))
    with pytest.raises(ValueError, match=r"first.*second|second.*first"):
        kernel(values(3), values(4))


def test_a_size_above_its_bound_is_refused():
    x = ts.placeholder(ts.size("n", most=4))
    kernel = ts.build([x], ops.softmax(x))
    assert kernel(values(4)).shape == (4,)
    with pytest.raises(ValueError, match=r"n is 5.*from 0 to 4"):
        kernel(values(5))


def test_a_read_that_needs_an_element_is_checked_by_each_call():
    kernel = ts.build([X], ts.compute(M, lambda j: X[2, j]))
    assert_array_equal(kernel(x := values(3, 5)), x[2])
    with pytest.raises((IndexError, ValueError)):
        kernel(values(2, 5))


def test_a_size_that_no_argument_gives_is_refused():
    x = ts.placeholder(2 * N)
    with pytest.raises(ts.ComputeError, match="alone"):
        ts.build([x], ts.compute(N, lambda i: x[2 * i]))


@pytest.mark.parametrize("use", [int, range, lambda n: bool(n > 5)])
def test_a_size_has_no_number_before_the_call(use):
    with pytest.raises(ts.ComputeError, match="until the kernel is called"):
        use(N)


def test_a_gpu_kernel_takes_each_size():
    kernel = ts.build([X], ops.softmax(X), target="cuda-sim")
    for shape in SHAPES[:3]:
        assert_allclose(kernel(x := values(*shape)), softmax(x), atol=1e-6)


def test_an_extent_that_tests_bools_or_floats_becomes_a_number():
    x = ts.placeholder(N)
    extent = ts.where(((N < 3) != (N < 6)) | (N / 3 > 3), N, N // 2)
    y = ts.compute(extent, lambda i: x[i])
    for run in ts.build([x], y), ts.evaluate([x], y):
        assert [len(run(values(n))) for n in (2, 4, 8, 10)] == [1, 4, 4, 10]
    with pytest.raises(ts.ComputeError, match=r"extent cannot depend on pow"):
        ts.placeholder(ts.where(2**N > 9, N, 1))
