"""Past each limit there is a clear refusal. Below them, size and odd names break nothing."""

import functools
import json
import sys

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import tensorsched as ts
from tensorsched import limits, records
from tensorsched.language import serial
from tensorsched.language.tensor import computation_of
from tensorsched.schedule.script import as_python

A = ts.placeholder(11, name="A")
K = ts.reduce_axis(11)
X = np.arange(11, dtype=np.float32)
# More than a walk that recurses once a level could take.
DEEP = sys.getrecursionlimit() + 100


def repeated(function, count, value):
    for _ in range(count):
        value = function(value)
    return value


def chain(count):
    """Stages that each add 1, producers first."""
    stages = [A]
    for _ in range(count):
        stages.append(ts.compute(11, lambda i: stages[-1][i] + 1))
    return stages[1:]


def assert_gives(expected, output, inputs=(A,), arrays=(X,), **options):
    """At every level: printed, stored, evaluated and built."""
    assert str(options.get("schedule") or ts.Schedule(output))
    assert ts.lower(inputs, output, log=False, schedule=options.get("schedule"))
    computation = computation_of(inputs, output)
    stored = serial.from_json(json.loads(json.dumps(serial.to_json(computation))))
    assert serial.key_of(stored) == serial.key_of(computation)
    assert_array_equal(ts.evaluate(inputs, output)(*arrays), expected)
    assert_array_equal(ts.build(inputs, output, log=False, **options)(*arrays), expected)


@pytest.mark.parametrize(
    "declare",
    [
        lambda: ts.placeholder((1,) * (limits.RANK + 1)),
        lambda: ts.placeholder((2, limits.TENSOR_ELEMENTS)),
        lambda: ts.placeholder((0, 2, limits.TENSOR_ELEMENTS)),
        lambda: ts.compute(limits.TENSOR_ELEMENTS + 1, lambda i: i),
        lambda: ts.reduce_axis(10**30),
        lambda: ts.sum(A[0], [ts.reduce_axis(2**21), ts.reduce_axis(2**21)]),
        lambda: ts.compute(11, lambda i: repeated(lambda v: -v, 10**9, A[i])),
    ],
)
def test_a_declaration_past_a_limit_is_refused(declare):
    with pytest.raises(ts.ComputeError, match="limit"):
        declare()


@pytest.mark.long
def test_the_most_stages_are_taken_and_one_more_is_refused():
    *_, last, past = chain(limits.STAGES + 1)
    assert_array_equal(ts.evaluate(A, last)(X), X + limits.STAGES)
    for use in (ts.evaluate, ts.build, ts.lower, lambda _, output: ts.Schedule(output)):
        with pytest.raises(ts.ComputeError, match=f"more than {limits.STAGES:,} stages"):
            use(A, past)


def test_inlining_past_the_depth_is_refused():
    def deepened(x):
        half = limits.EXPRESSION_DEPTH // 2
        return ts.compute(11, lambda i: repeated(lambda v: v + 1, half, x[i]))

    first = deepened(A)
    s = ts.Schedule(deepened(first))
    with pytest.raises(ts.ScheduleError, match=f"more than {limits.EXPRESSION_DEPTH:,} deep"):
        s[first].inline()
    assert s.trace == []


def test_unrolling_to_too_many_copies_is_refused():
    def unrolled(count):
        s = ts.Schedule(y := ts.compute(count, lambda i: i))
        s[y].unroll(*s[y].axes)
        return ts.build([], y, schedule=s)()

    assert_array_equal(unrolled(limits.UNROLLED_COPIES), np.arange(limits.UNROLLED_COPIES))
    with pytest.raises(ts.ScheduleError, match=f"the limit is {limits.UNROLLED_COPIES:,}"):
        unrolled(limits.UNROLLED_COPIES + 1)


def test_unrolling_to_too_much_code_is_refused():
    depth = limits.UNROLLED_NODES // 1000
    y = ts.compute(1000, lambda i: repeated(lambda v: v + 1, depth, A[i % 11]))
    s = ts.Schedule(y)
    s[y].unroll(*s[y].axes)
    with pytest.raises(ts.ScheduleError, match=f"the limit is {limits.UNROLLED_NODES:,}"):
        ts.build(A, y, schedule=s)


def test_too_long_a_trace_is_refused():
    with pytest.raises(ts.ScheduleError, match=f"up to {limits.TRACE_STEPS:,} steps"):
        ts.Schedule(chain(1), trace=[["stream", 0]] * (limits.TRACE_STEPS + 1))


def test_too_long_a_log_line_is_skipped(tmp_path):
    log = tmp_path / "log.jsonl"
    log.write_bytes(b"[" * (limits.LOG_LINE_BYTES + 1) + b"\n")
    with pytest.warns(records.LogWarning, match=f"limit of {limits.LOG_LINE_BYTES:,} bytes"):
        assert records.read(log) == []


def test_the_deepest_nest_builds_and_one_more_loop_is_refused():
    *producers, last = chain(limits.LOOP_DEPTH + 1)
    s, host = ts.Schedule(last), last
    for producer in reversed(producers[1:]):
        s[producer].compute_at(s[host], *s[host].axes)
        host = producer
    with pytest.raises(ts.ScheduleError, match=f"the limit is {limits.LOOP_DEPTH}"):
        s[producers[0]].compute_at(s[host], *s[host].axes)
    assert_gives(X + limits.LOOP_DEPTH + 1, last, schedule=s)


def test_the_most_loops_in_one_stage():
    y = ts.compute((), lambda: ts.sum(A[K], K))
    s = ts.Schedule(y)
    for _ in range(limits.LOOP_DEPTH - 1):
        s[y].split(s[y].loops[-1], 3)
    with pytest.raises(ts.ScheduleError, match=f"the limit is {limits.LOOP_DEPTH}"):
        s[y].split(s[y].loops[-1], 3)
    assert_gives(X.sum(), y, schedule=s)


@pytest.mark.long
def test_a_long_chain_of_stages():
    assert_gives(X + DEEP, chain(DEEP)[-1])


def test_many_stages_at_one_loop():
    *producers, last = chain(DEEP // 2)
    s = ts.Schedule(last)
    for producer in reversed(producers):
        s[producer].compute_at(s[last], *s[last].axes)
    assert_gives(X + DEEP // 2, last, schedule=s)


def test_many_inputs():
    inputs = [ts.placeholder(11) for _ in range(300)]
    y = ts.compute(11, lambda i: sum(each[i] for each in inputs))
    assert_gives(300 * X, y, inputs, [X] * 300)


@pytest.mark.long
def test_the_deepest_expression():
    depth = limits.EXPRESSION_DEPTH - 3
    deep = repeated(lambda v: v + 1, depth, A[K])
    assert repr(deep).count("+") == depth
    assert_gives(depth + 10, ts.compute((), lambda: ts.max(deep, K)))


def test_a_deep_index():
    def deep(i):
        return repeated(lambda x: (x * 7 + 3) % 11, DEEP // 2, i)

    assert_gives(deep(X), ts.compute(11, lambda i: A[deep(i)]))


def test_a_long_chain_of_conditions():
    def element(i):
        return functools.reduce(lambda rest, n: ts.where(i == n % 11, n, rest), range(DEEP), A[i])

    assert_gives(DEEP - 1 - (DEEP - 1 - X) % 11, ts.compute(11, element))


def test_a_deep_scan_and_a_deep_reducer():
    def same(value):
        return repeated(lambda v: v + 1, DEEP, value) - DEEP

    assert_gives(np.cumsum(X), ts.scan(11, lambda before, i: same(before + A[i])))
    total = ts.reducer(lambda a, b: same(a + b), 0)
    assert_gives(X.sum(), ts.compute((), lambda: total(A[K], K)))


def test_shared_subexpressions_do_not_blow_up():
    """As a tree, each of these would have over 2 ** 40 nodes."""

    def value(v, i, where):
        return repeated(lambda v: where(v > i, v + v, v) - v, 100, v)

    def position(i):
        return repeated(lambda x: (x // 2 + x % 5 + x) % 11, 40, i)

    def element(i):
        found = value(A[10 - i], i, ts.where) + A[position(i)]
        assert len(repr(found)) < 50_000
        return found

    assert_gives(value(10 - X, X, np.where) + position(X), ts.compute(11, element))


def test_shared_stages_do_not_blow_up():
    def diamond(x):
        left, right = ts.compute(11, lambda i: x[i] + 1), ts.compute(11, lambda i: x[10 - i])
        return ts.compute(11, lambda i: ts.maximum(left[i], right[i]))

    expected = repeated(lambda x: np.maximum(x + 1, x[::-1]), 45, X)
    assert_gives(expected, repeated(diamond, 45, A))


def test_the_highest_rank():
    x = np.arange(6).reshape(2, *[1] * (limits.RANK - 2), 3)
    given, axes = ts.placeholder(x.shape, x.dtype), [ts.reduce_axis(n) for n in x.shape]
    y = ts.compute(x.shape, lambda *i: ts.sum(given[i] * given[axes], axes))
    assert_gives(15 * x, y, [given], [x])


@pytest.mark.parametrize("shape", [(limits.TENSOR_ELEMENTS,), (2**20, 2**20), (2,) * limits.RANK])
def test_the_largest_tensors_compile(shape):
    x, axes = ts.placeholder(shape), [ts.reduce_axis(n) for n in shape]
    outputs = [ts.ops.relu(ts.ops.transpose(x)), ts.compute((), lambda: ts.sum(x[axes], axes))]
    with pytest.raises(ValueError, match="shape"):
        ts.build(x, outputs, log=False)(X)


@pytest.mark.parametrize(
    "name",
    [
        "two words",
        'it\'s "quoted" \\ %x @ts_run ; {}',
        "line\nbreak\0",
        "行列 λ 🙂",
        "half a pair \ud800",
        "../../up",
        "for",
        "long" * 10_000,
    ],
    ids=lambda name: ascii(name[:12]),
)
def test_any_name_works(name, tmp_path, monkeypatch):
    """All of them are alike, too."""
    x, at = ts.placeholder(11, name=name), ts.placeholder(11, "int32", name=name)
    weights, k = ts.constant(X, name=name), ts.reduce_axis(11, name=name)
    gathered = ts.compute(11, lambda i: x[at[i]], name=name)
    y = ts.compute(11, lambda i: ts.sum(gathered[i] * weights[k], k), name=name)
    s = ts.Schedule(y)
    outer, _ = s[y].split(*s[y].reduce_axes, 4)
    s[gathered].compute_at(s[y], outer)
    s.cache_read(weights)
    arrays = X, np.arange(11, dtype=np.int32)
    assert_gives(55 * X, y, [x, at], arrays)
    assert_gives(55 * X, y, [x, at], arrays, schedule=s, checked=True)

    tensors = {"x": x, "at": at, "weights": weights, "gathered": gathered, "y": y}
    again = ts.Schedule(y)
    exec(as_python(s, {t._array: label for label, t in tensors.items()}), {"s": again, **tensors})
    assert again.trace == s.trace

    monkeypatch.setenv("TENSORSCHED_DUMP", str(tmp_path / "a" / "b"))
    with pytest.raises(IndexError) as caught:
        ts.build([x, at], y, log=False)(X, arrays[1] + 1)
    assert name in str(caught.value) or repr(name) in str(caught.value)
    assert {path.parent.parent for path in tmp_path.rglob("*.txt")} == {tmp_path / "a" / "b"}
