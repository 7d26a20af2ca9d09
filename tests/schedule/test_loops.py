"""The primitives that reshape or mark one stage's loops."""

import numpy as np
import pytest

import tensorsched as ts
from tests.schedule.examples import assert_nest, assert_right, matmul, running_sum, scheduled


def test_a_new_schedule_is_plain_loops():
    x = matmul()
    assert x.s.trace == []
    assert_nest(
        x,
        """
        for i in range(7):
          for j in range(19):
            for k in range(10):
              C[i, j] = C[i, j] + A[i, k] * B[k, j]
        """,
    )


def test_handles():
    x = matmul()
    stage = x.s[x.C]
    assert stage == x.s["C"] == x.s[stage] == x.s[stage.outputs]
    assert x.s.stages == (stage,)
    assert [each.name for each in stage.inputs] == ["A", "B"]
    assert (*stage.axes, *stage.reduce_axes) == stage.loops
    assert (x.k.name, x.k.extent, x.k.is_reduction, repr(x.k)) == ("k", 10, True, "<loop k of C>")


@pytest.mark.parametrize(
    ("size", "extents"),
    [
        ({"factor": 4}, [5, 4]),
        ({"factor": np.int64(1)}, [19, 1]),
        ({"factor": 100}, [1, 19]),
        ({"parts": 3}, [3, 7]),
        ({"parts": 100}, [19, 1]),
    ],
)
def test_a_split_need_not_divide(size, extents):
    x = matmul()
    assert [each.extent for each in x.s[x.C].split(x.j, **size)] == extents
    assert_right(x)


def test_tile_split_and_reorder():
    x = matmul()
    io, *_ = x.s[x.C].tile(x.i, x.j, 4, 8)
    ko, _ = x.s[x.C].split(x.k, parts=3)
    x.s[x.C].reorder(ko, io)
    assert_nest(
        x,
        """
        for ko in range(3):
          for jo in range(3):
            for ii in range(4):
              for ji in range(8):
                for io in range(2):
                  for ki in range(4):
                    C[i, j] = C[i, j] + A[i, k] * B[k, j]
        """,
    )


def test_a_register_tile():
    x = matmul()
    stage = x.s[x.C]
    io, jo, ii, ji = stage.tile(x.i, x.j, 4, 8)
    stage.reorder(x.k, ii, ji)
    stage.parallel(stage.fuse(io, jo))
    stage.unroll(ii)
    stage.vectorize(ji)
    stage.prefetch(x.B, x.k, 2)
    stage.stream()
    assert_nest(
        x,
        """
        for io_jo in parallel(6):
          for k in range(10):
            prefetch B, 2 ahead
            for ii in unrolled(4):
              for ji in vectorized(8):
                C[i, j] = C[i, j] + A[i, k] * B[k, j]  # streaming
        """,
    )


def test_a_vector_loop_runs_innermost():
    x = matmul()
    x.s[x.C].vectorize(x.i)
    assert_nest(
        x,
        """
        for j in range(19):
          for k in range(10):
            for i in vectorized(7):
              C[i, j] = C[i, j] + A[i, k] * B[k, j]
        """,
    )


@pytest.mark.parametrize("depth", [0, 2, 10, 1000])
def test_a_reduction_may_be_vectorized(depth):
    x = matmul(2, 3, depth)
    x.s[x.C].vectorize(x.k)
    assert_right(x)


def test_fuse_takes_several_loops_and_reductions_too():
    A, p, q = ts.placeholder((2, 3, 4, 5, 3), name="A"), ts.reduce_axis(5), ts.reduce_axis(3)
    C = ts.compute((2, 3, 4), lambda a, b, c: ts.max(A[a, b, c, p, q], [p, q]), name="C")
    x = scheduled([A], C)
    stage = x.s[C]
    stage.split(stage.fuse(*stage.axes), 5)
    stage.vectorize(stage.fuse(*stage.reduce_axes))
    assert [each.extent for each in stage.loops] == [5, 5, 15]
    assert_right(x)


def test_a_scan_is_free_but_for_the_order_of_its_steps():
    x = running_sum()
    stage = x.s[x.R]
    to, xo, ti, xi = stage.tile(x.t, x.x, 2, 4)
    stage.reorder(xo, to)
    stage.parallel(xo)
    stage.unroll(ti)
    stage.vectorize(xi)
    assert_nest(
        x,
        """
        for xo in parallel(2):
          for to in range(5):
            for ti in unrolled(2):
              for xi in vectorized(4):
                R[t, x] = previous + A[t, x]
        for i in range(9):
          for j in range(5):
            C[i, j] = R[i, j] + 1.0
        """,
    )
