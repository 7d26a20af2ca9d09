"""A primitive takes the very value that `ts.reduce_axis` gave, in place of a loop's handle."""

import numpy as np
import pytest

import tensorsched as ts


def product(dtype="float32", total="float32"):
    A, B = ts.placeholder((8, 2, 6), dtype, name="A"), ts.placeholder((2, 6), dtype, name="B")
    r, k = ts.reduce_axis(6, name="r"), ts.reduce_axis(2, name="k")
    P = ts.compute(A.shape, lambda i, k, r: A[i, k, r] + A[i, k, r], name="P")
    C = ts.compute(
        8, lambda i: ts.sum(P[i, k, r].astype(total) * B[k, r].astype(total), [r, k]), name="C"
    )
    return A, B, P, C, r, k


STEPS = {
    "split": lambda s, C, P, r, k: s[C].split(r, 4),
    "split into parts": lambda s, C, P, r, k: s[C].split(r, parts=2),
    "tile": lambda s, C, P, r, k: s[C].tile(r, k, 4, 1),
    "fuse": lambda s, C, P, r, k: s[C].fuse(r, k),
    "reorder": lambda s, C, P, r, k: s[C].reorder(k, *s[C].axes, r),
    "vectorize": lambda s, C, P, r, k: s[C].vectorize(r),
    "unroll": lambda s, C, P, r, k: s[C].unroll(k),
    "bind": lambda s, C, P, r, k: s[C].bind(r, "threadIdx.x"),
    "prefetch": lambda s, C, P, r, k: s[C].prefetch(P, r),
    "compute_at": lambda s, C, P, r, k: s[P].compute_at(s[C], k),
    "store_at": lambda s, C, P, r, k: (s[P].compute_at(s[C], k), s[P].store_at(s[C], r)),
    "rfactor": lambda s, C, P, r, k: s.rfactor(C, r),
}


@pytest.mark.parametrize("name", STEPS)
def test_each_primitive_takes_the_same_step_as_with_a_handle(name):
    *_, P, C, r, k = product()
    declared, handled = ts.Schedule(C), ts.Schedule(C)
    STEPS[name](declared, C, P, r, k)
    STEPS[name](handled, C, P, *handled[C].reduce_axes)
    assert declared.trace == handled.trace != []


def test_refusals_are_those_of_the_loop():
    *_, C, r, k = product("int16", "int32")
    s = ts.Schedule(C)
    with pytest.raises(ts.ScheduleError, match="cannot run loop r of C in parallel"):
        s[C].parallel(r)
    with pytest.raises(ts.ScheduleError, match="cannot tensorize loop k of C"):
        s[C].tensorize(k, "pmaddwd.int16.int16.8")
    s[C].split(r, 4)
    with pytest.raises(ts.ScheduleError, match=r"r of C was consumed by step 1, split.*ro, ri, k"):
        s[C].unroll(r)


def test_one_axis_serves_several_stages():
    X, k = ts.placeholder((3, 10), name="X"), ts.reduce_axis(10)
    peak = ts.compute(3, lambda i: ts.max(X[i, k], axis=k), name="peak")
    total = ts.compute(3, lambda i: ts.sum(X[i, k] - peak[i], axis=k), name="total")
    s = ts.Schedule(total)
    assert [loop.extent for loop in s[peak].split(k, 4)] == [3, 4]
    assert [loop.extent for loop in s[total].split(k, 5)] == [2, 5]
    x = np.arange(30, dtype="float32").reshape(3, 10)
    assert (ts.build([X], total, schedule=s)(x) == -45).all()


def test_an_axis_follows_its_reduction_to_another_stage():
    A, B, _, C, r, k = product()
    D = ts.compute(8, lambda i: C[i] + 1, name="D")
    s = ts.Schedule(D)
    s[C].inline()
    cache = s.cache_write(D)
    with pytest.raises(ts.ScheduleError, match=r"D does not reduce over.* that does: D\.local\."):
        s[D].split(r, 4)
    partial = s.rfactor(cache, k)
    s[partial].split(r, 4)
    s[cache].unroll(k)
    a, b = np.ones(A.shape, "float32"), np.ones(B.shape, "float32")
    assert (ts.build([A, B], D, schedule=s)(a, b) == 25).all()


def test_another_axis_of_the_same_name_is_refused():
    *_, C, _, k = product()
    s = ts.Schedule(C)
    with pytest.raises(ts.ScheduleError, match=r"C does not reduce over this axis k\. No stage"):
        s[C].unroll(ts.reduce_axis(2, name="k"))
    with pytest.raises(ts.ScheduleError, match="is not a loop of C"):
        s[C].unroll(k + 1)
