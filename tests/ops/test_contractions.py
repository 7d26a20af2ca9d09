import math

import ml_dtypes
import numpy as np
import pytest

import tensorsched as ts
from tensorsched import ops


@pytest.mark.parametrize(
    ("left", "right"),
    [
        ((5, 7), (7, 3)),
        ((7,), (7,)),
        ((7,), (2, 7, 3)),
        ((2, 5, 7), (7,)),
        ((2, 1, 5, 7), (3, 7, 4)),
        ((5, 1), (1, 3)),
        ((5, 0), (0, 3)),
        ((0, 5, 7), (1, 7, 3)),
    ],
)
def test_matmul_follows_numpy(check, normal, left, right):
    a, b = normal(*left), normal(*right)
    check(a @ b, ops.matmul, a, b)


def test_matmul_widens_before_it_multiplies(check):
    a, b = np.full((3, 40), 200, np.uint8), np.full((40, 5), -128, np.int8)
    check(a.astype(np.int32) @ b, ops.matmul, a, b, out_dtype="int32", dtype="int32")
    check(a @ b, ops.matmul, a, b, dtype="int16")


def test_matmul_of_bools_is_any_of_both(check, normal):
    a, b = normal(4, 5) > 0.5, normal(5, 6) > 0.5
    check(a @ b, ops.matmul, a, b, dtype="bool")


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
def test_narrow_floats_multiply_and_accumulate_in_float32(check, dtype):
    a, b = np.array([[300, 300, *[1] * 4096]], dtype), np.array([300, -300, *[1] * 4096], dtype)
    check([4096], ops.matmul, a, b, dtype=a.dtype.name)
    check([4096], ops.matmul, a, b, out_dtype="float32")


@pytest.mark.parametrize(
    ("subscripts", "shapes"),
    [
        ("ihd,jhd->hij", [(5, 3, 4), (6, 3, 4)]),
        ("ba", [(2, 3)]),
        ("aB", [(2, 3)]),
        ("ii", [(4, 4)]),
        ("iij->ji", [(4, 4, 2)]),
        ("i, j", [(3,), (4,)]),
        (",i->i", [(), (4,)]),
        ("...ik,...kj", [(2, 1, 3, 4), (5, 4, 2)]),
        ("i...j,j->...i", [(2, 3, 5, 4), (4,)]),
        ("ik,kj->ij", [(3, 1), (4, 2)]),
        ("ij,kl->", [(3, 4), (5, 2)]),
        ("ab,bc,cd,da->ac", [(2, 3), (3, 4), (4, 5), (5, 2)]),
        ("i,i,i->", [(0,), (1,), (0,)]),
    ],
)
def test_einsum_follows_numpy(check, normal, subscripts, shapes):
    arrays = [normal(*shape) for shape in shapes]
    check(np.einsum(subscripts, *arrays), ops.einsum, subscripts, *arrays)


def test_einsum_contracts_the_cheap_pair_first(stages):
    chain = stages(lambda *x: ops.einsum("ij,jk,k->i", *x), (100, 100), (100, 100), (100,))
    work = [math.prod(v.extent for v in (*s.axes, *s.reduce_axes)) for s in chain.values()]
    assert work == [100**2] * 2


def test_matmul_is_one_stage_with_the_usual_axes(stages):
    (stage,) = stages(ops.matmul, (2, 3), (3, 4), name="C").values()
    assert [stage.name, *(v.name for v in (*stage.axes, *stage.reduce_axes))] == list("Cijk")


@pytest.mark.parametrize(
    ("left", "right", "message"),
    [
        ((2, 3), (4, 5), r"\(2, 3\) and \(4, 5\)"),
        ((2, 1), (4, 5), "must equal"),
        ((), (4,), "cannot multiply"),
        ((2, 2, 3), (3, 3, 4), "do not broadcast"),
    ],
)
def test_matmul_refuses_shapes_that_do_not_fit(left, right, message):
    with pytest.raises(ts.ComputeError, match=message):
        ops.matmul(ts.placeholder(left), ts.placeholder(right))


def test_matmul_refuses_arrays_and_narrowing():
    a = ts.placeholder((2, 2))
    with pytest.raises(ts.ComputeError, match=r"matmul's b must be a tensor.*ts\.constant"):
        ops.matmul(a, np.eye(2))
    with pytest.raises(ts.ComputeError, match="cannot widen float32 to the out_dtype int32"):
        ops.matmul(a, a, out_dtype="int32")


@pytest.mark.parametrize(
    ("subscripts", "message"),
    [
        ("ij,jk", "names 2 operands, got 1"),
        ("i", "do not fit"),
        ("ijk...", "do not fit"),
        ("i1", "cannot read"),
        ("i..", "cannot read"),
        ("...i...", "cannot read"),
        ("ij->i->j", "cannot read"),
        (None, "cannot read"),
        ("ij->k", "cannot give"),
        ("ij->ii", "cannot give"),
        ("...j->j", "cannot give"),
        ("ii", "has the size 3"),
    ],
)
def test_einsum_refuses_bad_subscripts(subscripts, message):
    with pytest.raises(ts.ComputeError, match=message):
        ops.einsum(subscripts, ts.placeholder((2, 3)))
