"""The primitives that move, remove or add stages."""

import pytest

import tensorsched as ts
from tests.schedule.examples import (
    assert_nest,
    assert_right,
    centred,
    matmul,
    running_sum,
    scheduled,
    stencil,
)


def test_inline():
    x = stencil()
    x.s[x.P].inline()
    assert x.s.stages == (x.s[x.C],)
    assert_nest(
        x,
        """
        for i in range(10):
          for j in range(5):
            C[i, j] = A[i, j] * 2.0 + A[i + 2, j] * 2.0
        """,
    )


def test_a_reduction_inlines_into_its_only_consumer():
    product = matmul()
    x = scheduled(product.inputs, ts.ops.relu(product.C, name="D"), C=product.C)
    x.s[x.C].inline()
    x.s[x.D].split(x.s[x.D].reduce_axes[0], 4)
    assert_nest(
        x,
        """
        for i0 in range(7):
          for i1 in range(19):
            for ko in range(3):
              for ki in range(4):
                total = total + A[i0, k] * B[k, i1]
            D[i0, i1] = max(total, 0.0)
        """,
    )


def test_compute_at_holds_what_one_iteration_reads():
    x = stencil()
    io, _ = x.s[x.C].split(x.i, 4)
    x.s[x.P].compute_at(x.s[x.C], io)
    assert [each.extent for each in x.s[x.P].axes] == [6, 5]
    assert_nest(
        x,
        """
        for io in range(3):
          P: float32[6, 5]  # [io * 4 : io * 4 + 6, :]
          for y in range(6):
            for x in range(5):
              P[y, x] = A[y, x] * 2.0
          for ii in range(4):
            for j in range(5):
              C[i, j] = P[i, j] + P[i + 2, j]
        """,
    )


def test_a_producer_under_a_fused_loop_stays_the_size_of_a_tile():
    x = stencil()
    io, jo, _, _ = x.s[x.C].tile(x.i, x.j, 4, 2)
    x.s[x.P].compute_at(x.s[x.C], x.s[x.C].fuse(io, jo))
    assert [each.extent for each in x.s[x.P].axes] == [6, 2]
    assert_right(x)


def test_compute_root_undoes_attaching():
    x = stencil()
    plain = str(x.s)
    x.s[x.P].compute_at(x.s[x.C], x.j)
    x.s[x.P].store_at(x.s[x.C], x.i)
    x.s[x.P].compute_root()
    assert_nest(x, plain)


def test_store_at_slides_a_window():
    x = stencil()
    io, ii = x.s[x.C].split(x.i, parts=2)
    x.s[x.C].parallel(io)
    x.s[x.P].compute_at(x.s[x.C], ii)
    x.s[x.P].store_at(x.s[x.C], io)
    assert_nest(
        x,
        """
        for io in parallel(2):
          P: float32[3, 5]  # [io * 5 + ii : io * 5 + ii + 3, :], a window that slides by 1
          for ii in range(5):
            for y in range(3):
              for x in range(5):
                P[y, x] = A[y, x] * 2.0
            for j in range(5):
              C[i, j] = P[i, j] + P[i + 2, j]
        """,
    )
    assert "% 4" in str(ts.lower(x.inputs, x.C, schedule=x.s))


def test_a_shared_producer_goes_in_a_loop_around_all_its_consumers():
    x = centred()
    x.s[x.S].compute_at(x.s[x.C], x.i)
    x.s[x.P].compute_at(x.s[x.C], x.i)
    assert_nest(
        x,
        """
        for i in range(6):
          P: float32[1, 9]  # [i, :]
          for y in range(1):
            for x in range(9):
              P[y, x] = A[y, x] * 2.0
          S: float32[1]  # [i]
          for r in range(1):
            for k in range(9):
              S[r] = S[r] + P[r, k]
          for j in range(9):
            C[i, j] = P[i, j] - S[i]
        """,
    )


def test_an_attached_scan_starts_from_its_first_step():
    x = running_sum()
    x.s[x.R].compute_at(x.s[x.C], x.j)
    assert (x.t.extent, x.x.extent) == (9, 1)
    assert_right(x)


def test_cache_read_packs_and_pads():
    x = matmul()
    R = x.s.cache_read(x.B, layout=lambda k, j: (j // 8, k, j % 8))
    jo, _ = x.s[x.C].split(x.j, 8)
    x.s[x.C].reorder(jo, x.i)
    x.s[R].compute_at(x.s[x.C], jo)
    assert R.shape == (3, 10, 8)
    assert_nest(
        x,
        """
        for jo in range(3):
          B.local: float32[1, 10, 8]  # [jo, :, :]
          for d0 in range(1):
            for d1 in range(10):
              for d2 in range(8):
                B.local[d0, d1, d2] = where(d0 * 8 + d2 < 19, B[d1, d0 * 8 + d2], 0.0)
          for i in range(7):
            for ji in range(8):
              for k in range(10):
                C[i, j] = C[i, j] + A[i, k] * B.local[j // 8, k, j % 8]
        """,
    )


@pytest.mark.parametrize(
    ("layout", "shape"),
    [
        (None, (10, 19)),
        (lambda k, j: (j, k), (19, 10)),
        (lambda k, j: (k, j % 32), (10, 32)),
        (lambda k, j: (j // 1, k, j % 1), (19, 10, 1)),
        (lambda k, j: (j // 8, k // 4, j % 8 // 2, k % 4, j % 2), (3, 3, 4, 4, 2)),
    ],
)
def test_layouts(layout, shape):
    x = matmul()
    assert x.s.cache_read(x.B, layout=layout).shape == shape
    assert_right(x)


def test_cache_read_for_some_readers():
    x = centred()
    x.s.cache_read(x.P, scope="global", readers=[x.S])
    assert [each.name for each in x.s[x.S].inputs] == ["P.global"]
    assert [each.name for each in x.s[x.C].inputs] == ["P", "S"]
    assert_nest(x, str(x.s))


def test_cache_read_for_one_of_a_stages_reads():
    A = ts.placeholder((9, 9), name="A")
    x = scheduled([A], ts.ops.matmul(A, A, name="C"))
    _, j, k = x.s[x.C].loops
    x.s[x.C].split(j, 4)
    x.s.cache_read(A, readers=[j, k])
    assert "A[i, k] * A.local[k, j]" in str(x.s)
    assert_nest(x, str(x.s))


def test_cache_write():
    x = matmul()
    jo, _ = x.s[x.C].split(x.j, 8)
    W = x.s.cache_write(x.C)
    x.s[W].compute_at(x.s[x.C], jo)
    assert_nest(
        x,
        """
        for i in range(7):
          for jo in range(3):
            C.local: float32[1, 8]  # [i, jo * 8 : jo * 8 + 8]
            for C.local.i in range(1):
              for j in range(8):
                for k in range(10):
                  C.local[i, j] = C.local[i, j] + A[i, k] * B[k, j]
            for ji in range(8):
              C[i, j] = C.local[i, j]
        """,
    )


def test_rfactor_lets_a_reduction_run_in_parallel():
    x = matmul()
    ko, _ = x.s[x.C].split(x.k, 4)
    F = x.s.rfactor(x.C, ko)
    x.s[F].parallel(x.s[F].axes[-1])
    assert F.shape == (7, 19, 3)
    term = "where(ko * 4 + ki < 10, A[i, ko * 4 + ki] * B[ko * 4 + ki, j], 0.0)"
    assert_nest(
        x,
        f"""
        for i in range(7):
          for j in range(19):
            for ko in parallel(3):
              for ki in range(4):
                C.partial[i, j, ko] = C.partial[i, j, ko] + {term}
        for i in range(7):
          for j in range(19):
            for ko in range(3):
              C[i, j] = C[i, j] + C.partial[i, j, ko]
        """,
    )


def test_rfactor_of_a_list_puts_its_loops_first():
    x = matmul()
    ko, ki = x.s[x.C].split(x.k, 4)
    middle, inner = x.s[x.C].split(ki, 2)
    partial = x.s.rfactor(x.C, [inner, ko])
    assert partial.shape == (2, 3, 7, 19)
    assert [each.name for each in x.s[partial].reduce_axes] == [middle.name]
    assert_nest(x, str(x.s))


def test_rfactor_of_a_tuple_keeps_the_first_of_equal_maxima():
    A, k = ts.placeholder((3, 50), name="A"), ts.reduce_axis(50)
    x = scheduled([A], ts.compute(3, lambda i: ts.argmax(A[i, k], k), name="C"))
    _, ki = x.s[x.C].split(x.s[x.C].reduce_axes[0], 8)
    values, positions = x.s.rfactor(x.C, ki)
    assert (values.dtype, positions.dtype) == ("float32", "int32")
    x.s[values].vectorize(x.s[positions].axes[-1])
    assert_nest(x, str(x.s))
