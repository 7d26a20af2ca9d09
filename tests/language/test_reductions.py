import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import tensorsched as ts
from tensorsched.ir.types import ELEMENT_TYPES

rng = np.random.default_rng(0)


def by_rows(reduce, **options):
    def declare(A):
        k = ts.reduce_axis(A.shape[1])
        return ts.compute(A.shape[0], lambda i: reduce(A[i, k], axis=k, **options))

    return declare


@pytest.mark.parametrize("dtype", ELEMENT_TYPES)
@pytest.mark.parametrize("name", ["sum", "prod", "max", "min", "argmax", "argmin"])
def test_each_reduction_on_every_type(run, name, dtype):
    x = rng.integers(-3, 4, (9, 5)).astype(ELEMENT_TYPES[dtype].numpy)
    options = {"dtype": x.dtype} if name in ("sum", "prod") else {}
    expected = getattr(np, name)(x, axis=1, **options)
    assert_array_equal(run(by_rows(getattr(ts, name)), x), expected, strict=True)


def test_sums_widen_only_when_asked(run):
    x = np.full((1, 4), 100, np.int8)
    assert run(by_rows(ts.sum), x) == -112
    assert run(by_rows(ts.sum, dtype="int32"), x) == 400


def test_nan_infinity_and_ties(run):
    x = np.float32([[2, np.nan, 7, np.nan], [-np.inf] * 4, [1, 5, 5, 1]])
    for name in ("max", "min", "argmax", "argmin"):
        assert_array_equal(run(by_rows(getattr(ts, name)), x), getattr(np, name)(x, axis=1))


def test_an_empty_axis_gives_the_identity(run):
    x = np.zeros((2, 0), np.float32)
    for reduce, identity in [(ts.sum, 0), (ts.prod, 1), (ts.max, -np.inf), (ts.min, np.inf)]:
        assert_array_equal(run(by_rows(reduce), x), [identity] * 2)
    with pytest.raises(ts.ComputeError, match="is empty"):
        run(by_rows(ts.argmax), x)


def test_long_sums_keep_their_accuracy(run):
    k = ts.reduce_axis(2**25)
    assert run(lambda A: ts.compute((), lambda: ts.sum(A[()], k)), np.float32(1)) == 2**25
    x = rng.random((1, 1_000_003), np.float32)
    assert_allclose(run(by_rows(ts.sum), x), x.sum(dtype=np.float64), rtol=2e-7)
    assert run(by_rows(ts.sum), np.ones((1, 5000), np.float16)) == 5000


def test_a_product_that_takes_many_uneven_blocks(run):
    a, b = rng.integers(-9, 9, (131, 201)), rng.integers(-9, 9, (201, 77))
    k = ts.reduce_axis(201)
    c = run(lambda A, B: ts.compute((131, 77), lambda i, j: ts.sum(A[i, k] * B[k, j], k)), a, b)
    assert_array_equal(c, a @ b)


def test_several_axes_and_none(run):
    x, j, k = rng.random((3, 4, 5)), ts.reduce_axis(3), ts.reduce_axis(5)
    found = run(lambda A: ts.compute(4, lambda i: ts.argmax(A[j, i, k], [k, j])), x)
    assert_array_equal(found, x.transpose(1, 2, 0).reshape(4, -1).argmax(1))
    assert_array_equal(
        run(lambda A: ts.compute(4, lambda i: ts.sum(A[0, i, 0], [])), x), x[0, :, 0]
    )


def test_reductions_inside_expressions_and_each_other(run):
    x, k = rng.random((4, 6)), ts.reduce_axis(6)

    def declare(A):
        def element(i, j):
            mean = ts.sum(A[i, k], k) / 6
            spread = ts.sum((A[i, k] - mean) ** 2, k) / 6
            return (A[i, j] - mean) / ts.sqrt(spread), A[i, ts.argmax(A[i, k], k)]

        return ts.compute((4, 6), element)

    scaled, peak = run(declare, x)
    assert_allclose(scaled, (x - x.mean(1, keepdims=True)) / x.std(1, keepdims=True))
    assert_array_equal(peak, np.broadcast_to(x.max(1, keepdims=True), x.shape))


def test_a_users_own_reducers(run):
    x = rng.integers(0, 256, (3, 11), np.uint8)
    assert_array_equal(
        run(by_rows(ts.reducer(lambda a, b: a ^ b, 0)), x), np.bitwise_xor.reduce(x, 1)
    )
    both = ts.reducer(lambda a, b: (ts.minimum(a[0], b[0]), a[1] + b[1]), (255, 0))
    low, count = run(by_rows(lambda value, axis: both((value, 1), axis)), x)
    assert_array_equal(low, x.min(1), strict=True)
    assert_array_equal(count, [11] * 3)


@pytest.mark.parametrize(
    ("element", "message"),
    [
        (lambda A, i, k: ts.sum(A[k], i), "made by ts.reduce_axis"),
        (lambda A, i, k: ts.sum(A[k], [k, k]), "distinct"),
        (lambda A, i, k: ts.sum(A[k], 0), "made by ts.reduce_axis"),
        (lambda A, i, k: A[k], "uses k, which is not one of its indices"),
        (lambda A, i, k: ts.reducer(lambda a, b: a + b + A[0], 0)(A[k], k), "only its two"),
        (lambda A, i, k: ts.reducer(lambda a, b: a / b, 1)(A[k], k), "float64 where int32"),
        (lambda A, i, k: ts.reducer(lambda a, b: a, (0, 0))(A[k], k), "one for each component"),
    ],
)
def test_misuse(element, message):
    A, k = ts.placeholder(4, "int32"), ts.reduce_axis(4)
    with pytest.raises(ts.ComputeError, match=message):
        ts.compute(4, lambda i: element(A, i, k))
