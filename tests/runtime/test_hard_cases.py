"""Arrays, processes and threads that other compilers have got wrong, through the whole compiler."""

import gc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import tensorsched as ts
from tests.runtime.modules import run_script


def parallel_matmul(n):
    a, b = ts.placeholder((n, n), name="a"), ts.placeholder((n, n), name="b")
    k = ts.reduce_axis(n)
    c = ts.compute((n, n), lambda i, j: ts.sum(a[i, k] * b[k, j], axis=k))
    s = ts.Schedule(c)
    io, jo, ii, ji = s[c].tile(*s[c].axes, 4, 16)
    s[c].reorder(io, jo, *s[c].reduce_axes, ii, ji)
    s[c].vectorize(ji)
    s[c].parallel(io)
    return ts.build([a, b], c, schedule=s)


def small_integers(n, seed=0):
    """Values whose products and sums are exact in any order."""
    return np.random.default_rng(seed).integers(-4, 5, (n, n)).astype("float32")


def test_empty_tensors():
    x, k = ts.placeholder((0, 10)), ts.reduce_axis(0)
    doubled = ts.compute((0, 10), lambda i, j: x[i, j] * 2)
    sums = ts.compute((10,), lambda j: ts.sum(x[k, j], axis=k))
    empty, zeros = ts.build([x], [doubled, sums])(np.empty((0, 10), "float32"))
    assert (empty.shape, zeros.tolist()) == ((0, 10), [0] * 10)


def test_a_scalar_input_and_output():
    x, factor, k = ts.placeholder((10,)), ts.placeholder(()), ts.reduce_axis(10)
    total = ts.build([x, factor], ts.compute((), lambda: ts.sum(x[k] * factor[()], axis=k)))
    for two in 2, np.array(2, "float32"):
        result = total(np.arange(10, dtype="float32"), two)
        assert (result.shape, result) == ((), 90)


def test_vector_code_on_views():
    x = ts.placeholder((3, 32))
    y = ts.compute((3, 32), lambda i, j: x[i, j] + 1)
    s = ts.Schedule(y)
    s[y].vectorize(s[y].split(s[y].axes[1], 16)[1])
    add_one = ts.build([x], y, schedule=s)
    line = np.arange(192, dtype="float32")
    flat = [line[1:97], line[::2], line[:96][::-1], np.frombuffer(line[:96].tobytes(), "float32")]
    for view in [*(each.reshape(3, 32) for each in flat), line[:96].reshape(32, 3).T]:
        np.testing.assert_array_equal(add_one(view), view + 1)
    out = line[1:97].reshape(3, 32)
    np.testing.assert_array_equal(add_one(out + 5, out=out).ravel(), np.arange(7, 103))


def test_an_out_that_is_also_an_input():
    a = small_integers(32)
    expected = a @ a
    np.testing.assert_array_equal(parallel_matmul(32)(a, a, out=a), expected)


def test_errors_use_the_users_names():
    with pytest.raises(ValueError, match=r"\(b\).*\(32, 32\).*\(3, 3\)"):
        parallel_matmul(32)(small_integers(32), small_integers(3))


def test_gathers_check_their_indices():
    values, index = ts.placeholder((5,), name="values"), ts.placeholder((), "int64")
    gather = ts.build([values, index], ts.compute((), lambda: values[index[()]]))
    five = np.arange(5, dtype="float32")
    with pytest.raises(IndexError, match=r"index 7 .*values"):
        gather(five, 7)
    assert gather(five, -1) == 4


def test_parent_and_child_after_a_fork():
    run_script("""
        import os
        from tests.runtime.test_hard_cases import parallel_matmul, small_integers

        matmul, a = parallel_matmul(32), small_integers(32)
        expected = a @ a
        assert (matmul(a, a) == expected).all()
        child = os.fork()
        assert all((matmul(a, a) == expected).all() for _ in range(100))
        assert child == 0 or os.wait()[1] == 0
    """)


def test_four_threads_call_one_matmul():
    matmul = parallel_matmul(256)

    def all_right(a):
        expected = np.einsum("ik,kj", a, a)
        return all((matmul(a, a) == expected).all() for _ in range(100))

    with ThreadPoolExecutor(4) as callers:
        assert all(callers.map(all_right, [small_integers(256, seed) for seed in range(4)]))


@pytest.mark.parametrize(
    "limit",
    [
        "os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})",
        "system.cgroup_quota = lambda: 1.5",
    ],
    ids=["affinity", "quota"],
)
def test_the_pool_keeps_to_the_smallest_limit(limit):
    script = f"""
        import os, time
        from tensorsched import system
        from tests.runtime.modules import workers
        from tests.runtime.test_hard_cases import parallel_matmul, small_integers

        {limit}
        mask, a = os.sched_getaffinity(0), small_integers(32)
        assert (parallel_matmul(32)(a, a) == a @ a).all()
        time.sleep(0.05)
        assert not workers() and os.sched_getaffinity(0) == mask
    """
    run_script(script, TENSORSCHED_NUM_THREADS="8")


def test_only_the_callable_is_kept():
    def build():
        x, weights = ts.placeholder((4,)), ts.constant(np.arange(4, dtype="float32"))
        squares = ts.compute((4,), lambda i: weights[i] * weights[i])
        return ts.build([x], ts.compute((4,), lambda i: x[i] + weights[i] + squares[i]))

    kernel = build()
    gc.collect()
    assert kernel(np.ones(4, "float32")).tolist() == [1, 3, 7, 13]
