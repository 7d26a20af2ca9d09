"""`cache_operand`, and instructions that limit their terms."""

import numpy as np
import pytest

import tensorsched as ts
from tests.schedule.examples import assert_nest, assert_right, scheduled
from tests.schedule.test_instructions import tensorized


def dequantising():
    A, S = ts.placeholder((3, 20), name="A"), ts.placeholder((5, 2), name="S")
    Q, k = ts.placeholder((5, 20), "uint8", name="Q"), ts.reduce_axis(20, name="k")

    def element(i, j):
        return ts.sum(A[i, k] * ((Q[j, k] & 15).astype("float32") * S[j, k // 10]), axis=k)

    return scheduled([A, Q, S], ts.compute((3, 5), element, name="C"))


def signed_product():
    A, B = ts.placeholder((3, 9), "int8", name="A"), ts.placeholder((9, 5), "int8", name="B")
    return scheduled([A, B], ts.ops.matmul(A, B, out_dtype="int32", name="C"))


def test_a_whole_operand_becomes_a_stage():
    x = dequantising()
    x.s.cache_operand(x.C, [x.Q, x.S], layout=lambda j, k: (k, j))
    assert_nest(
        x,
        """
        for d0 in range(20):
          for d1 in range(5):
            Q_S.float32[d0, d1] = float32(Q[d1, d0] & 15) * S[d1, d0 // 10]
        for i in range(3):
          for j in range(5):
            for k in range(20):
              C[i, j] = C[i, j] + A[i, k] * Q_S.float32[k, j]
        """,
    )


@pytest.mark.parametrize(("word", "dtype"), [(2, "uint8"), (4, "uint16"), (8, "uint32")])
def test_nibbles_share_a_word(word, dtype):
    x = dequantising()
    copy = x.s.cache_operand(x.C, x.Q, dtype="uint4", layout=lambda j, k: (j, k // word, k % word))
    assert (copy.shape, copy.dtype) == ((5, -(-20 // word)), dtype)
    assert_right(x)


def test_a_guarded_read_does_not_spill_into_other_nibbles():
    Q, k = ts.placeholder((5, 16), "uint8", name="Q"), ts.reduce_axis(16, name="k")
    M = ts.compute(Q.shape, lambda *i: (Q[i] & 15) + 1, name="M")
    C = ts.compute(5, lambda j: ts.sum(ts.where(k > 0, M[j, k - 1], 99), k), name="C")
    x = scheduled([Q], C)
    x.s.cache_operand(C, M, dtype="uint4", layout=lambda j, k: (j, k // 8, k % 8))
    assert_right(x)


def test_a_part_may_have_values_beyond_its_stack_of_constants():
    n, k = ts.size("n"), ts.reduce_axis(4)
    A, W = ts.placeholder((n, 4)), ts.constant(np.full((3, 4), 2, "float32"))
    C = ts.compute(n, lambda i: ts.sum(A[i, k] * ts.where(n < 3, W[n, k], 1), k))
    s = ts.Schedule(C)
    s.cache_operand(C, W)
    kernel = ts.build([A], C, schedule=s)
    assert [kernel(np.ones((rows, 4), "float32"))[0] for rows in (2, 3, 9)] == [8, 4, 4]


def test_an_offset_is_taken_out_after_the_sum():
    x = signed_product()
    x.s.cache_operand(x.C, x.A, dtype=np.uint8)
    assert "total - C.excess[j]" in str(x.s) and "A[d0, d1]) + 128" in str(x.s)
    x.s["C.excess"].unroll(*x.s["C.excess"].axes)
    assert_nest(x, str(x.s))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        ("s.cache_operand(C, [A, Q])", "no part of the terms reads all of those and nothing else"),
        ("s.cache_operand(C, S, dtype='float16')", "no part of it is known to fit float16"),
        ("s.cache_operand(C, Q, dtype='uint4')", "must end with the 2, 4 or 8 elements"),
        ("s.cache_operand(C, Q, layout=lambda j, k: (j, k % 4))", "loses or repeats a part"),
        ("s.cache_operand(s.cache_read(A), A)", "the stage is no reduction"),
    ],
)
def test_refusals(call, message):
    x = dequantising()
    with pytest.raises(ts.ScheduleError, match=message):
        exec(call, {"s": x.s, **x.tensors})
    assert_right(x)


def test_an_instruction_serves_only_terms_within_its_range():
    a, r = ts.placeholder((2, 2), "int32"), ts.reduce_axis(2)
    llvm = """%n = trunc <4 x i32> %x0 to <4 x i8>
        %even = shufflevector <4 x i8> %n, <4 x i8> poison, <2 x i32> <i32 0, i32 2>
        %odd = shufflevector <4 x i8> %n, <4 x i8> poison, <2 x i32> <i32 1, i32 3>
        %both = add <2 x i8> %even, %odd
        %wide = zext <2 x i8> %both to <2 x i32>
        %r = add <2 x i32> %total, %wide
        ret <2 x i32> %r"""
    meaning = ts.compute(2, lambda n: ts.sum(a[n, r], r))
    small = ts.instruction([a], meaning, name="small", llvm=llvm, terms_within=(0, 127))

    def sums(mask):
        A, k = ts.placeholder((3, 5, 7), "int32", name="A"), ts.reduce_axis(7)
        masked = ts.compute(A.shape, lambda *i: A[i] & mask, name="M")
        C = ts.compute((3, 5), lambda i, j: ts.sum(masked[i, j, k], k), name="C")
        return tensorized(scheduled([A], C), small)

    assert_right(sums(127))
    with pytest.raises(ts.ScheduleError, match="known to lie from 0 to 127"):
        sums(255)
    with pytest.raises(ts.ComputeError, match="the least term and the greatest"):
        ts.instruction([a], meaning, name="small", llvm=llvm, terms_within=(3, 0))
