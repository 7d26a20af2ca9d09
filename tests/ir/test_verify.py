"""Faults are planted in programs that lowering made, and the verifier must name each."""

from dataclasses import replace

import pytest

import tensorsched as ts
from tensorsched.ir import index, make
from tensorsched.ir.expr import ZERO, Buffer, Const, Op, Read, Var
from tensorsched.ir.stmt import Barrier, Block, For, If, Store, map_children
from tensorsched.ir.types import FLOAT32, FLOAT64, INT32
from tensorsched.ir.verify import InvalidProgram
from tensorsched.lowering import pipeline

ONE = Const(1, FLOAT32)


def lower(target="cpu:x86-64-v3"):
    A = ts.placeholder((4, 8), name="A")
    half = ts.placeholder((), "bfloat16")
    C = ts.compute(A.shape, lambda i, j: ts.exp(A[i, j]) // (half[()] + half[()]), name="C")
    s = ts.Schedule(C)
    i, j = s[C].axes
    if target.startswith("cuda"):
        s[C].bind(j, "threadIdx.x")
    else:
        s[C].unroll(i)
        s[C].vectorize(j)
    ts.build([A, half], C, schedule=s, target=target).source("llvm")


def plant_in_stores(monkeypatch, fault):
    """The pass `fma` then also replaces each store by `fault(store)`."""

    def change(stmt):
        return fault(stmt) if isinstance(stmt, Store) else map_children(stmt, change)

    monkeypatch.setattr(pipeline, "fuse_multiply_adds", change)


def storing(value):
    return lambda store: replace(store, values=(value(store.places[0]),))


def in_loop(store, kind="serial"):
    return For(Var("n", 2), ZERO, index.as_index(2), kind, store)


def of_thread(store):
    return index.less(store.places[0].indices[1], 3)


FAULTS = {
    "variable n is in scope": storing(lambda at: make.cast(Var("n", 2), FLOAT32)),
    "buffer B is in scope": storing(lambda at: Read(Buffer("B", (), FLOAT32), ())),
    "one index for each dimension": storing(lambda at: Read(at.buffer, at.indices[:1])),
    "indices have the type index": storing(lambda at: Read(at.buffer, (ZERO, Const(0, INT32)))),
    "a mask is a bool": storing(lambda at: Read(at.buffer, at.indices, ONE)),
    "is in the table": storing(lambda at: Op("tan", FLOAT32, (at,))),
    "fit its signature": storing(lambda at: Op("add", FLOAT32, (at, Const(1, FLOAT64)))),
    "operands and result fit": storing(lambda at: Op("sqrt", FLOAT32, (at, at))),
    "one value of the buffer's type": storing(lambda at: Const(1, FLOAT64)),
    "a loop's kind is one that may stand here": in_loop,
    "all lanes take the same branch": lambda store: If(of_thread(store), store, Block(())),
    "allocated only once": lambda store: Block((store,), (store.places[0].buffer,)),
}


@pytest.mark.parametrize("rule", FAULTS)
def test_a_planted_fault_is_named_with_its_pass(rule, monkeypatch):
    plant_in_stores(monkeypatch, FAULTS[rule])
    with pytest.raises(InvalidProgram, match=f"after fma, C breaks the rule that .*{rule}"):
        lower()


GPU_FAULTS = {
    "reach a barrier": lambda store: If(of_thread(store), Barrier(()), store),
    "no parallel or vectorized loop": lambda store: in_loop(in_loop(store, "parallel")),
    "no unrolled loop is left": lambda store: in_loop(store, "unrolled"),
}


@pytest.mark.parametrize("rule", GPU_FAULTS)
def test_a_planted_fault_in_a_gpu_kernel(rule, monkeypatch):
    plant_in_stores(monkeypatch, GPU_FAULTS[rule])
    with pytest.raises(InvalidProgram, match=rule):
        lower("cuda:sm_80")


@pytest.mark.parametrize(
    ("function", "left"),
    [
        ("unroll", "unrolled loop"),
        ("widen_narrow_floats", "arithmetic on 16-bit floats"),
        ("expand_arithmetic", "floor division"),
        ("expand_math", "math function"),
    ],
)
def test_a_pass_that_does_nothing_breaks_its_promise(function, left, monkeypatch):
    monkeypatch.setattr(pipeline, function, lambda given, *_: given)
    with pytest.raises(InvalidProgram, match=f"no {left}.* is left"):
        lower()


@pytest.mark.parametrize("target", ["cpu:x86-64-v3", "cuda:sm_80"])
def test_the_program_passes_with_nothing_planted(target):
    assert pipeline.VERIFY
    lower(target)
