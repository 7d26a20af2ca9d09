"""Scans along rows run with a row in each lane, and give the bits that plain loops give."""

import re

import numpy as np
import pytest

import tensorsched as ts
from tests.sketch.test_rules import derived


def smoothed(x):
    def step(previous, *i):
        return previous + x[i] * 0.3

    return ts.scan(x.shape, step, axis=1, init=lambda i, *channel: x[(i, 0, *channel)])


def backwards(x):
    last = x.shape[1] - 1
    flipped = ts.scan(x.shape, lambda previous, i, j: previous * 0.5 + x[i, last - j], axis=1)
    return ts.compute(x.shape, lambda i, j: flipped[i, last - j])


def running_maximum(x):
    return ts.scan(x.shape, lambda previous, i, j: ts.maximum(previous, x[i, j]), axis=1)


def widened_sum(x):
    return ts.scan(x.shape, lambda previous, i, j: previous + x[i, j].astype("int32"), axis=1)


def assert_as_evaluated(x, y, shape, **options):
    array = np.random.default_rng(0).uniform(0, 200, shape).astype(x.dtype)
    found = ts.build([x], y, log=False, **options)(array)
    np.testing.assert_array_equal(found, ts.evaluate([x], y)(array), strict=True)


@pytest.mark.parametrize(
    ("scan", "shape", "dtype"),
    [
        (smoothed, (21, 39), "float64"),
        (smoothed, (9, 7, 3), "float32"),
        (backwards, (40, 22), "float32"),
        (running_maximum, (32, 128), "float32"),  # LLVM's search for checksums would not end.
        (widened_sum, (19, 35), "uint8"),
    ],
)
def test_the_results_are_those_of_plain_loops(scan, shape, dtype):
    x = ts.placeholder(shape, dtype)
    assert_as_evaluated(x, scan(x), shape)


@pytest.mark.parametrize("target", ["x86-64-v3", "x86-64-v4"])
def test_rows_are_transposed_in_registers(target, monkeypatch, tmp_path):
    monkeypatch.setenv("TENSORSCHED_DUMP", str(tmp_path))
    x = ts.placeholder((32, 48), "uint8")
    ts.build([x], widened_sum(x), target=f"cpu:{target}", log=False)
    (emitted,) = tmp_path.rglob("*emitted.ll")
    assert "shufflevector" in emitted.read_text()
    assert not re.search("gather|scatter", emitted.read_text())


def test_a_scan_inside_its_consumer_gets_enough_rows_for_its_lanes():
    schedule, _ = derived(backwards(ts.placeholder((512, 4000))))
    assert schedule["scan"].axes[0].extent >= 16


def test_a_single_row_leaves_its_operand_to_a_vectorized_stage():
    x = ts.placeholder(1000)
    powers = ts.compute(1000, lambda i: ts.exp(x[i]))
    schedule, _ = derived(ts.scan(1000, lambda previous, i: previous + powers[i]))
    assert len(schedule.stages) == 2


@pytest.mark.parametrize("kind", ["scan", "update"])
def test_unrolled_steps_keep_their_order_at_a_symbolic_edge(kind):
    x = ts.placeholder((4, ts.size("n")))
    y = ts.scan(x.shape, lambda previous, i, j: previous * 0.5 + x[i, j], axis=1)
    if kind == "update":
        zeros = ts.compute((4, 5), lambda i, j: 0.0)
        y = ts.update(zeros, x.shape, lambda i, j: ((i, j % 5), x[i, j]))
    s = ts.Schedule(y)
    for part in s[y].split(s[y].split(s[y].axes[1], 8)[1], 2):
        s[y].unroll(part)
    s[y].vectorize(s[y].axes[0])
    assert_as_evaluated(x, y, (4, 15), schedule=s)


def test_steps_that_a_split_adds_leave_the_state_alone():
    x = ts.placeholder((5, 20))
    y = smoothed(x)
    s = ts.Schedule(y)
    _, block = s[y].split(s[y].axes[1], 7)
    s[y].unroll(s[y].split(block, 4)[1])
    s[y].vectorize(s[y].axes[0])
    assert_as_evaluated(x, y, x.shape, schedule=s)
