import numpy as np
import pytest
from numpy.testing import assert_array_equal

import tensorsched as ts

rng = np.random.default_rng(0)


@pytest.mark.parametrize("shape", [(7,), (3, 1, 5), (1, 4), (0, 3), (3, 0), (401, 403)])
def test_a_running_sum_along_each_axis(run, shape):
    x = rng.random(shape, np.float32)
    for axis in range(-1, len(shape) - 1):
        found = run(lambda A, n=axis: ts.scan(shape, lambda total, *i: total + A[i], axis=n), x)
        assert_array_equal(found, x.cumsum(axis), strict=True)


def test_init_may_depend_on_the_other_axes(run):
    def declare(A):
        return ts.scan((2, 3), lambda h, i, t: 2 * h + t, axis=1, init=lambda i: A[i])

    assert_array_equal(run(declare, np.int8([1, 60])), [[2, 5, 12], [120, -15, -28]])


def test_a_tuple_as_state(run):
    _, numbers = run(lambda: ts.scan(6, lambda s, t: (s[1], s[0] + s[1]), init=(0, 1)))
    assert_array_equal(numbers, [1, 2, 3, 5, 8, 13])


def test_a_step_may_reduce_and_gather(run):
    k = ts.reduce_axis(2)
    found = run(lambda A: ts.scan(3, lambda p, t: p + ts.max(A[t, k], k)), [[1, 2], [4, 3], [0, 0]])
    assert_array_equal(found, [2, 6, 6])
    assert_array_equal(run(lambda A: ts.scan(4, lambda p, t: A[p]), [2, 0, 1]), [2, 1, 0, 2])


def test_the_state_may_discard_a_bad_index(run):
    def declare(A, B):
        return ts.scan(3, lambda p, t: ts.where(p > 0, p, A[B[t]]))

    assert_array_equal(run(declare, [5], [0, 9, 9]), [5, 5, 5])
    with pytest.raises(IndexError, match="index 9"):
        run(declare, [0], [0, 9, 9])


@pytest.mark.parametrize(
    ("step", "options", "message"),
    [
        (lambda p, t: p, {"axis": 1}, "no axis 1"),
        (lambda t: t, {}, "the previous value and one parameter"),
        (lambda p, t: (p, p), {}, "gives 2 values, and init has 1"),
        (lambda p, t: ts.sum(p, ts.reduce_axis(2)), {}, "reduces over its previous value"),
    ],
)
def test_misuse(step, options, message):
    with pytest.raises(ts.ComputeError, match=message):
        ts.scan(3, step, **options)
