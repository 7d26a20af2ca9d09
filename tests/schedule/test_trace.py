"""Traces are kept in logs, so their form is fixed, and they may come back damaged."""

import copy
import itertools

import numpy as np
import pytest

import tensorsched as ts
from tensorsched.schedule.script import as_python
from tensorsched.schedule.trace import PRIMITIVES
from tests.schedule.examples import assert_right, scheduled

TRACE = [
    ["split", [1, 1], 16],
    ["fuse", [[1, 0], [1, 2]]],
    ["parallel", [1, 4]],
    ["vectorize", [1, 3]],
    ["stream", 1],
    ["cache_write", 0, "local"],
    ["inline", 0],
    ["split_into", [2, 2], 3],
    ["rfactor", [2, 3]],
    ["cache_read", 1, "global", [[1, 16, 0], [0, 1, 0], [1, 1, 16]], [3]],
    ["reorder", [[3, 2], [3, 1]]],
    ["compute_at", 2, [1, 4]],
    ["compute_at", 3, [2, 0]],
    ["store_at", 3, [1, 4]],
    ["compute_root", 4],
    ["tensorize", [3, 1], "vpdpbusd.uint8.int8.16"],
    ["unroll", [3, 2]],
    ["prefetch", 0, [1, 4], 1],
]
EXPANDING_TRACE = [["expand", 0], ["inline", 0]]
OPERAND_TRACE = [
    ["cache_operand", 0, [1], "uint8", [[0, 8, 0], [1, 1, 0], [0, 1, 8]]],
    ["cache_operand", 0, [0], "same", [[0, 1, 0], [1, 1, 0]]],
]
# For an attention.
GPU_TRACE = [
    ["inline", 4],
    ["inline", 6],
    ["online_softmax", 3, 4],
    ["bind", [7, 0], "blockIdx.x"],
    ["cache_read", 0, "local", [[0, 1, 0], [1, 1, 0]], []],
    ["store_in", 12, "shared"],
    ["compute_at", 12, [0, 0]],
    ["pad_rows", 12, 1],
    ["double_buffer", 12],
    ["bind", [12, 1], "threadIdx.x"],
]
FLASH_TRACE = [
    *[["inline", 0], ["inline", 4], ["inline", 6]],
    ["online_softmax_by_term", 3],
    ["cache_read", 1, "shared", [[0, 1, 0], [1, 1, 0]], []],
    ["compute_at", 8, [7, 0]],
    ["compute_at", 9, [8, 1]],
    ["swizzle", 9],
    ["pipeline", 9, 3],
    ["bulk_copy", 9],
]


def layer(rows=5, names="ABCD"):
    a = ts.placeholder((rows, 12), "uint8", name=names[0])
    b = ts.placeholder((12, 20), "int8", name=names[1])
    product = ts.ops.matmul(a, b, out_dtype="int32", name=names[2])
    return scheduled([a, b], ts.ops.relu(product, name=names[3]), product=product)


def test_a_stored_trace_of_every_primitive_replays():
    steps = TRACE + EXPANDING_TRACE + OPERAND_TRACE + GPU_TRACE + FLASH_TRACE
    assert {step[0] for step in steps} == {*PRIMITIVES}
    for trace in TRACE, EXPANDING_TRACE, OPERAND_TRACE:
        x = layer()
        x.s = ts.Schedule(x.output, trace=trace)
        assert x.s.trace == trace
        assert_right(x)


@pytest.mark.parametrize(("trace", "width"), [(GPU_TRACE, 6), (FLASH_TRACE, 8)])
def test_a_stored_trace_for_a_gpu_replays_and_prints(trace, width):
    inputs = {name: ts.placeholder((10, width), name=name) for name in "qkv"}
    output, tensors = ts.ops.attention(*inputs.values()), list(inputs.values())
    s, scripted = ts.Schedule(output, trace=trace), ts.Schedule(output)
    exec(as_python(s, {x._array: name for name, x in inputs.items()}), {"s": scripted, **inputs})
    assert scripted.trace == s.trace == trace
    arrays = np.random.default_rng(0).standard_normal((3, 10, width), np.float32)
    unbound = ts.Schedule(output, trace=[step for step in trace if step[0] != "bind"])
    for schedule, target in ((s, "cuda-sim"), (s, "cuda-sim:sm_90"), (unbound, "cpu")):
        got = ts.build(tensors, output, schedule=schedule, target=target)(*arrays)
        np.testing.assert_allclose(got, ts.evaluate(tensors, output)(*arrays), atol=1e-5)


def test_a_trace_knows_neither_names_nor_sizes():
    x = layer(rows=11, names=["a b", "it's", "class", '名"\n'])
    x.s = ts.Schedule(x.output, trace=TRACE)
    assert_right(x)
    variables = dict(zip("abcd", [*x.inputs, x.product, x.output], strict=True))
    scripted = ts.Schedule(x.output)
    script = as_python(x.s, {tensor._array: name for name, tensor in variables.items()})
    exec(script, {"s": scripted, **variables})
    assert scripted.trace == TRACE


def test_a_script_reads_as_if_written_by_hand():
    x = layer()
    names = {tensor._array: tensor.name for tensor in x.tensors.values()}
    assert as_python(ts.Schedule(x.D, trace=TRACE[:7]), names).splitlines() == [
        "i0, i1 = s[D].axes",
        "i1o, i1i = s[D].split(i1, 16)",
        "i0_i1o = s[D].fuse(i0, i1o)",
        "s[D].parallel(i0_i1o)",
        "s[D].vectorize(i1i)",
        "s[D].stream()",
        "C_local = s.cache_write(C, scope='local')",
        "s[C].inline()",
    ]


def test_the_trace_is_a_copy():
    given = copy.deepcopy(TRACE)
    s = ts.Schedule(layer().D, trace=given)
    given[0][1].clear()
    s.trace[1][1].clear()
    assert s.trace == TRACE


@pytest.mark.parametrize(
    ("trace", "message"),
    [
        ("split", "a trace is a list"),
        ([[]], "step 1 of the trace does not fit.*expected a step"),
        ([TRACE[0], ["skew", 1]], "step 2.*got 'skew', and expected one of split"),
        ([["split", [0, 0]]], "the arguments of split: loop, count"),
        ([["inline", 2]], "a stage: a whole number from 0 to 1"),
        ([TRACE[0], TRACE[0]], "consumed by step 1"),
    ],
)
def test_a_trace_that_does_not_fit_is_explained(trace, message):
    with pytest.raises(ts.ScheduleError, match=message):
        ts.Schedule(layer().D, trace=trace)


def damaged(value):
    """`value` with one part replaced, in every way."""
    yield from (None, -1, 0, 2, 2**70, 1.0, "x", [], {})
    for n, part in enumerate(value if isinstance(value, list) else ()):
        for other in damaged(part):
            yield [*value[:n], other, *value[n + 1 :]]


def test_any_damage_is_refused_or_gives_another_schedule():
    output, refused = layer().D, 0
    for n, step in enumerate(TRACE):
        for other in itertools.islice(damaged(step), n % 2, None, 2):
            try:
                assert str(ts.Schedule(output, trace=[*TRACE[:n], other]))
            except ts.ScheduleError:
                refused += 1
    assert refused > 300
