"""Tuning for ranges of sizes."""

import json

import numpy as np
import pytest

import autotune
import tensorsched as ts
from autotune import tuner
from autotune.measure.inputs import Case
from autotune.measure.local import workload_of
from autotune.measure.probes import probes_of, score
from autotune.measure.process import Failure
from autotune.measure.roofline import flops_and_bytes
from autotune.measure.worker import Builder, Timer
from autotune.search.history import History
from autotune.search.space import Space, adjacent_options
from autotune.search.versions import steps_at
from tensorsched import records
from tensorsched.language import serial
from tensorsched.language.tensor import computation_of
from tensorsched.target import resolve_target

W = np.random.default_rng(0).standard_normal((48, 40), "float32")
CPU = resolve_target("cpu")


@pytest.fixture
def log(tmp_path):
    return tmp_path / "log.jsonl"


def dense(rows, weights=W):
    x = ts.placeholder((rows, len(weights)))
    return [x], ts.ops.matmul(x, ts.constant(weights))


def rows_probed(weights=W, **options):
    return [x["n"] for x in probes_of(computation_of(*dense(ts.size("n", **options), weights)))]


def test_probes_start_with_the_typical_size_and_spread_over_the_range():
    assert rows_probed(typical=32, most=512) == [32, 1, 512, 7, 176]
    assert rows_probed(typical=1) == [1, 300, 7, 61, 135]
    assert rows_probed(most=200) == [37, 1, 200, 7]
    assert rows_probed(most=4) == [2, 1, 4]


def test_only_a_declared_typical_size_makes_a_probe_huge():
    wide = np.zeros((1024, 1024), "float32")
    assert 2**30 < max(rows_probed(wide)) * wide.size <= 2**31
    assert max(rows_probed(wide, typical=10_000)) == 10_000
    a, b = (ts.placeholder((ts.size(x), ts.size(y))) for x, y in ("mk", "kn"))
    probes = probes_of(computation_of([a, b], ts.ops.matmul(a, b)))
    assert len(probes) <= 8 and all(x["m"] * x["k"] * x["n"] <= 2**31 for x in probes)


def test_a_gain_counts_alike_at_every_size_but_the_typical_one():
    assert score([1, 1e-6 / 2, 1e3]) == pytest.approx(score([1, 1e-6, 1e3 / 2]))
    assert score([1 / 2, 1, 1]) == pytest.approx(score([1, 1 / 4, 1]))


def test_one_record_serves_any_range_and_no_fixed_shape(log):
    result = autotune.tune(*dense(ts.size("n", most=70)), trials=3, log=log)
    first = records.read(log)[0]
    untuned = Space(computation_of(*dense(ts.size("n", most=70))), CPU, None).untuned()
    assert first.trace == json.loads(untuned.trace) and len(first.probes) > 2
    x = np.random.default_rng(1).standard_normal((1000, 48), "float32")
    np.testing.assert_allclose(result.kernel(x[:70]), x[:70] @ W, atol=1e-4)
    for size, count in (ts.size("m"), 1000), (ts.size("m", typical=2, most=3), 3):
        inputs, output = dense(size)
        assert (
            records.find(computation_of(inputs, output), CPU, log)[0].trace == result.schedule.trace
        )
        assert ts.lower(inputs, output, log=log) == ts.lower(
            inputs, output, schedule=ts.Schedule(output, trace=result.schedule.trace)
        )
        kernel = ts.build(inputs, output, log=log)
        for n in 0, 1, count:
            np.testing.assert_allclose(kernel(x[:n]), x[:n] @ W, atol=1e-4)
    fixed = computation_of(*dense(61))
    assert not records.find(fixed, CPU, log)
    assert History(fixed, CPU, log).near()  # It still seeds the search for that shape.


def test_a_range_is_not_tuned_for_a_gpu(monkeypatch):
    monkeypatch.setattr(tuner, "_local_target", lambda *_: resolve_target("cuda:sm_90"))
    with pytest.raises(ts.Error, match="Tune each shape that matters"):
        autotune.tune(*dense(ts.size("n")), target="cuda", log=False)


def test_knobs_that_no_probe_feels_are_left_out():
    computation = computation_of(*dense(ts.size("n"), np.zeros((256, 256), "float32")))
    whole, space = (Space(computation, CPU, None, [{"n": 500}]) for _ in range(2))
    space.freeze_unmeasured_versions()
    untuned = space.untuned()
    assert 0 < len(untuned.knobs) < len(whole.untuned().knobs)

    def steps(candidate):
        return steps_at(space.schedule(candidate.trace)._state, space.probes)

    changed = [space.at({knob.name: adjacent_options(knob)[0]}) for knob in untuned.knobs]
    assert all(each.trace == untuned.trace or steps(each) != steps(untuned) for each in changed)
    features = {space.estimate(each.trace).seconds for each in changed}
    assert len(features) > len(changed) / 2


def test_every_probe_is_checked():
    n = ts.size("n")
    x = ts.placeholder(n)
    right, wrong = (
        computation_of([x], ts.compute(n, lambda i, bad=bad: ts.where(n == bad, 0, x[i])))
        for bad in (3, 7)
    )
    workload = workload_of(right, [Case({"n": 20}), Case({"n": 7})], 0)
    del workload["instructions"]
    module, _ = Builder(serial.to_json(wrong), "cpu").build("[]", 0)
    with pytest.raises(Failure, match="with n = 7, "):
        Timer(**workload, target="cpu").race(module, None)


def test_a_users_sketch_with_a_version_at_the_sizes_of_examples(log):
    n = ts.size("n")
    x = ts.placeholder(n)
    y = ts.compute(n, lambda i: x[i] + 1)

    def sketch(s, knob):
        for each, name in (s.specialize(n <= 8), "few"), (s, "many"):
            each[y].vectorize(each[y].split(*each[y].axes, knob(name, [8, 16]))[1])

    examples = [[np.zeros(count, "float32")] for count in (100, 5)]
    autotune.tune([x], y, sketch=sketch, example=examples, trials=9, log=log)
    trials = [record for record in records.read(log) if record.knobs and not record.final]
    assert len(trials) == 4 and trials[0].probes == [{"n": 100}, {"n": 5}]
    with pytest.raises(ValueError, match=r"example: .* must have shape \(n,\)"):
        autotune.tune([x], y, example=[np.zeros((2, 2), "float32")], log=False)


@pytest.mark.parametrize("rows", [50, ts.size("rows")])
def test_ranges_from_data_need_an_example(log, rows):
    x, values = ts.placeholder(rows), ts.placeholder(400)
    starts, columns = ts.placeholder(rows + 1, "int32"), ts.placeholder(400, "int32")

    def row(i):
        k = ts.reduce_axis(starts[i + 1] - starts[i], starts[i])
        return ts.sum(values[k] * x[columns[k]], axis=k)

    inputs, y = [x, values, starts, columns], ts.compute(rows, row)
    with pytest.raises(ts.Error, match="Give real arguments as example="):
        autotune.tune(inputs, y, log=log)
    example = [np.ones(50, "f4"), np.ones(400, "f4"), np.arange(51, dtype="i4") * 8]
    example.append(np.arange(400, dtype="i4") % 50)
    result = autotune.tune(inputs, y, example=example, trials=3, log=log)
    np.testing.assert_array_equal(result.kernel(*example), np.full(50, 8))
    computation, probes = computation_of(inputs, y), [{"rows": 50}]
    assert {record.status for record in records.find(computation, CPU, log)} == {"ok"}
    assert 800 <= flops_and_bytes(computation, probes).flops < 4000
    space = Space(computation, CPU, None, probes)
    assert space.estimate(json.dumps(result.schedule.trace)).seconds < 1e-3


def test_made_up_indices_suit_a_table_of_one_row(log):
    table, at = ts.placeholder(ts.size("n")), ts.placeholder(3, "int32")
    result = autotune.tune([table, at], ts.compute(3, lambda i: table[at[i]]), trials=1, log=log)
    assert result.kernel(np.float32([5, 6]), np.int32([1, 0, 1])).tolist() == [6, 5, 6]
