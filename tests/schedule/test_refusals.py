"""An illegal step is refused when it is taken, with the reason and the way out."""

import re

import pytest

import tensorsched as ts
from tests.schedule.examples import (
    assert_right,
    centred,
    matmul,
    running_sum,
    scheduled,
    stencil,
)

VNNI = "vpdpbusd.uint8.int8.16"


def scaled_sum():
    """C reads P once its reduction has ended."""
    A, k = ts.placeholder((4, 6), name="A"), ts.reduce_axis(6)
    P = ts.compute(4, lambda r: A[r, 0] + 1, name="P")
    x = scheduled([A], ts.compute(4, lambda i: ts.sum(A[i, k], k) * P[i], name="C"), P=P)
    x.i, x.k = x.s[x.C].loops
    return x


# For each example: steps, of which the last is refused, and what the message must say.
REFUSALS = {
    matmul: {
        "s['D']": "no stages are named 'D'. Use the tensor itself",
        "s[A]": "A is given, not computed.*s.cache_read",
        "s[matmul().C]": "not a tensor of this schedule",
        "s[C].unroll(matmul().i)": "not a loop of C in this schedule.*: i, j, k",
        "s[C].split(i)": "Give exactly one",
        "s[C].split(i, 2, parts=2)": "Give exactly one",
        "s[C].split(i, 0)": "got 0.*whole number from 1",
        "s[C].split(i, 2.5)": "got 2.5.*whole number",
        "s[C].split(i, 2); s[C].unroll(i)": "consumed by step 1, split.*now: io, ii, j, k",
        "s[C].fuse(i, j); s[C].unroll(j)": "loop j of C was consumed by step 1, fuse",
        "s[C].unroll(i); s[C].split(i, 2)": "it is unrolled.*Split it before that step",
        "s[C].prefetch(A, i); s[C].fuse(i, j)": "it prefetches A.*Fuse it before that step",
        "s[C].unroll(j); s[C].tile(i, j, 2, 2)": "cannot split loop j",
        "s[C].fuse()": "expected a list of loops",
        "s[C].fuse(j, i)": "not directly inside.*with reorder",
        "s[C].fuse(i, j, k)": "one is a reduction.*Fuse loops of one kind",
        "s[C].reorder(i, j, i)": "each once",
        "s[C].unroll(i); s[C].parallel(i)": "unrolled already.*Split it first",
        "s[C].vectorize(j); s[C].vectorize(i)": "one vector loop.*Unroll this one",
        "s[C].vectorize(j); s[C].prefetch(B, j)": "it is vectorized.*further out",
        "s[C].prefetch(B, j); s[C].vectorize(j)": "it prefetches.*further out",
        "s[C].prefetch(C, i)": "nothing in that loop reads it",
        "s[C].unroll(i); s[C].unroll(j); s[C].unroll(k)": "1,330 copies.*only the inner part",
        "s[C].inline()": r"it is an output.*s.cache_write\(C\)",
        "s[C].compute_at(s[C], i)": "it is an output",
        "s.cache_read(C)": "no stage reads C.*cache_write",
        "s.cache_read(A, readers=[i, j])": "C does not read A along all those axes",
        "parts = s[C].split(i, 2); s.cache_read(A, readers=parts)": "Name one of .axes",
        "s.cache_read(A, scope='fast')": "expected a scope: local, shared, global",
        "s.cache_read(A, layout=lambda i: i)": "a function of 2 indices",
        "s.cache_read(A, layout=lambda i, k: (i + k, k))": r"has the index i0 \+ i1.*as in lambda",
        "s.cache_read(A, layout=lambda i, k: (i, k // 2))": "loses or repeats a part",
        "s.cache_read(A, layout=lambda i, k: (i, k % 4))": "loses or repeats a part",
        "s.cache_read(A, layout=lambda i, k: (i, k, k))": "loses or repeats a part",
        "s.cache_read(A, layout=lambda i, k: (i % 2**30, k % 2**30))": "too large",
        "s[C].split(k, 2); s.cache_write(C)": "Call cache_write first",
        "s.cache_write(C); s[C].unroll(k)": "consumed by step 1, cache_write",
        "s.rfactor(C, i)": "not a reduction loop.*reduce_axes",
        "s[C].tensorize(j, 'fma')": "no instruction 'fma'.*ts.instruction.*vpdpbusd",
        "s[C].tensorize(j, VNNI)": "up to 16 results.*Split and reorder",
    },
    lambda: matmul(2, 16, 4): {
        "s[C].tensorize(j, VNNI)": "a: uint8, b: int8. The stage must have the same",
    },
    stencil: {
        "s[P].compute_at(C, i)": r"not a stage of this schedule. Write s\[tensor\]",
        "s[P].compute_at(s[P], i)": "not a loop of P",
        "s[P].compute_at(s[P], s[P].axes[0])": "C reads it outside that loop",
        "s[P].inline(); s[P].compute_at(s[C], i)": "inlined by step 1. Schedule its consumers",
        "s[C].vectorize(j); s[P].compute_at(s[C], j)": "run at once.*further out",
        "s[P].compute_at(s[C], j); s[C].vectorize(j)": "run at once.*further out",
        "s[P].compute_at(s[C], i); s[C].split(i, 2)": "it holds P.*Split it before",
        "s[P].store_at(s[C], i)": "Call compute_at first",
        "s[P].compute_at(s[C], i); s[P].store_at(s[C], j)": "Use one of: loop i of C",
        "s[C].parallel(j); s[P].compute_at(s[C], j); s[P].store_at(s[C], i)": "share the storage",
        "s[P].compute_at(s[C], j); s[P].store_at(s[C], i); s[C].parallel(j)": "share the storage",
        "s[P].compute_at(s[C], j); s[P].store_at(s[C], i); s[C].reorder(j, i)": "outside that loop",
        "s.cache_read(A, readers=[C])": "C does not read A",
        "R = s.cache_read(A); s[R].compute_at(s[P], s[P].axes[0]); s[P].inline()": "holds A.local",
    },
    centred: {
        "s[P].compute_at(s[C], i)": "S reads it outside that loop. Compute S inside the loop first",
        "s[S].compute_at(s[C], i); s[P].compute_at(s[C], i); s[S].compute_root()": "S reads it",
        "s[S].compute_at(s[P], s[P].axes[0])": "C reads it outside that loop",
    },
    scaled_sum: {"s[P].compute_at(s[C], k)": "after its reduction has ended.*outside all"},
    running_sum: {
        "s[R].parallel(t)": "needs the one before.*another axis",
        "f = s[R].fuse(t, x); s[R].vectorize(f)": "needs the one before",
        "to, ti = s[R].split(t, 2); s[R].reorder(ti, to)": "Keep to, ti in this order",
        "s[R].inline()": "needs the one before. Use compute_at",
    },
}


@pytest.mark.parametrize(
    ("example", "steps", "message"),
    [
        pytest.param(example, steps, message, id=steps)
        for example, cases in REFUSALS.items()
        for steps, message in cases.items()
    ],
)
def test_a_refused_step_is_explained_and_changes_nothing(example, steps, message):
    x = example()
    names = {**vars(x), "matmul": matmul, "VNNI": VNNI}
    before, _, refused = steps.rpartition("; ")
    exec(before, names)

    def seen():
        return str(x.s), x.s.trace, [(stage, stage.loops) for stage in x.s.stages]

    expected = seen()
    with pytest.raises(ts.ScheduleError, match=re.compile(message, re.DOTALL)):
        exec(refused, names)
    assert seen() == expected
    assert str(ts.Schedule(x.output, trace=x.s.trace)) == str(x.s)


def test_a_message_points_into_the_nest_and_its_advice_works():
    x = matmul()
    with pytest.raises(ts.ScheduleError) as caught:
        x.s[x.C].parallel(x.k)
    assert str(caught.value).splitlines() == [
        "cannot run loop k of C in parallel: it is a reduction, so threads would race on C[i, j].",
        "  for i in range(7):",
        "    for j in range(19):",
        "      for k in range(10):    <-- here",
        "Give each thread its own partial result first: F = s.rfactor(C, k)",
    ]
    F = x.s.rfactor(x.C, x.k)
    x.s[F].parallel(x.s[F].axes[-1])
    assert_right(x)


def test_steps_after_a_refusal_are_numbered_as_if_it_had_not_happened():
    x = stencil()
    x.s[x.P].compute_at(x.s[x.C], x.j)
    with pytest.raises(ts.ScheduleError, match="holds P"):
        x.s[x.C].tile(x.i, x.j, 2, 2)
    with pytest.raises(ts.ScheduleError, match="outside that loop"):
        x.s.cache_read(x.P)
    x.s[x.C].unroll(x.s[x.C].split(x.i, 3)[1])
    x.s[x.s.cache_read(x.A)].compute_at(x.s[x.C], x.j)
    assert str(ts.Schedule(x.C, trace=x.s.trace)) == str(x.s)
    assert_right(x)


def test_a_reduction_with_several_readers_is_not_inlined():
    x = centred()
    s = ts.Schedule([x.C, ts.ops.relu(x.S)])
    with pytest.raises(ts.ScheduleError, match=r"sole consumer.*Use compute_at"):
        s[x.S].inline()


def test_build_refuses_a_schedule_of_other_tensors():
    x = matmul()
    with pytest.raises(ts.ScheduleError, match=r"made for other outputs.*trace=s.trace"):
        ts.build(x.inputs, x.C, schedule=matmul().s)
    with pytest.raises(ts.ScheduleError, match=r"takes a ts.Schedule, got list"):
        ts.build(x.inputs, x.C, schedule=x.s.trace)
