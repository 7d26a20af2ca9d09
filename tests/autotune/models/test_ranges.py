"""Profiling and tuning graphs for placeholders with sizes."""

import numpy as np
import pytest

import autotune
import tensorsched as ts
from autotune.models import tuning
from autotune.models.calls import at_each_probe
from autotune.report.script import script_of
from autotune.search.budget import Budget
from autotune.tuner import search
from tensorsched import records
from tensorsched.frontends.inspection import bound_kernels, calls_of
from tensorsched.graph import jobs
from tensorsched.language import serial

W = np.random.default_rng(0).standard_normal((32, 32), "float32") / 8
TOKENS = ts.placeholder((ts.size("b", typical=2, most=4), ts.size("t", typical=5, most=20), 32))


def layers(x):
    return np.tanh(np.tanh(x @ W) @ W)


@pytest.fixture
def tune_briefly(monkeypatch):
    """Gives every kernel one run of two trials."""

    def spend(budget, tasks, run):
        for task in tasks:
            run(task, 1)

    def counted(computation, cases, budget, **options):
        return search(computation, cases, Budget(None, 2), **options)

    monkeypatch.setattr(tuning, "spend", spend)
    monkeypatch.setattr(tuning, "search", counted)


@pytest.fixture
def traces(monkeypatch):
    """For each kernel that is compiled, its record's trace or None."""
    found, choose = [], jobs.first_that_fits

    def watched(computation, target, log, use):
        return choose(computation, target, log, lambda t, plan: found.append(t) or use(t, plan))

    monkeypatch.setattr(jobs, "first_that_fits", watched)
    return found


def test_a_profile_is_at_the_typical_sizes_or_at_those_of_arrays():
    model = ts.jit(layers, dynamic=True)
    model(np.ones((3, 9, 32), "float32"))
    for given, rows in (TOKENS, 10), (np.ones((1, 3, 32), "float32"), 3):
        found = autotune.profile(model, given)
        assert sum(each.flops for each in found.kernels) == rows * 32 * 65 * 2
        assert 0 < found.arena_bytes < 2**20


def test_kernels_that_run_one_by_one_get_the_values_of_a_whole_call():
    (call,) = calls_of(ts.jit(lambda x: layers(x).sum(1) @ W.T), [TOKENS], {})
    for each in at_each_probe(call):
        *_, last = bound_kernels([each])
        np.testing.assert_allclose(last.arguments[0], layers(*each.arrays).sum(1), atol=1e-4)


def test_probes_keep_to_what_the_trace_assumed():
    x = ts.placeholder(ts.size("n", typical=64, most=256))
    (call,) = calls_of(ts.jit(lambda x: x * 2 if x.shape[0] % 4 else x + 1), [x], {})
    lengths = [len(each.arrays[0]) for each in at_each_probe(call)]
    assert len(lengths) > 2 and not any(length % 4 for length in lengths)


@pytest.mark.parametrize("dynamic", [None, True])
@pytest.mark.long
def test_a_function_that_generalises_finds_the_records(tmp_path, tune_briefly, traces, dynamic):
    log = tmp_path / "model.jsonl"
    autotune.tune_model(ts.jit(layers), TOKENS, log=log)
    assert [[*probe.values()] for probe in records.read(log)[0].probes][:2] == [[10], [1]]
    model = ts.jit(layers, log=log, dynamic=dynamic)
    for shape in (2, 3, 32), (5, 100, 32):
        x = np.ones(shape, "float32")
        np.testing.assert_allclose(model(x), layers(x), atol=1e-5)
    assert traces[-1] is not None


@pytest.mark.long
def test_a_kernel_whose_inputs_do_not_show_its_sizes(tmp_path, tune_briefly):
    def triangular(x):
        return x + ts.scan(x.shape, lambda total, i: total + i, init=np.int64(0))

    model = ts.jit(triangular, passes={"fusion": False})
    log = tmp_path / "model.jsonl"
    autotune.tune_model(model, ts.placeholder(ts.size("n", most=99), "int64"), log=log)
    (record, *_) = (x for x in records.read(log) if not x.computation["inputs"])
    assert record.status == "ok" and len(record.probes) > 2
    exec(script_of(record, serial.from_json(record.computation)), script := {})
    assert script["kernel"](np.zeros((4, 0), "float32")).tolist() == [0, 1, 3, 6]
