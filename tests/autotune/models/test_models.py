"""Profiling and tuning whole graphs."""

import contextlib
import json
import platform

import numpy as np
import pytest

import autotune
import tensorsched as ts
from autotune.models import tuning
from autotune.models.tuning import Task, spend
from autotune.search.budget import Budget
from autotune.tuner import search
from tensorsched import records
from tensorsched.frontends.inspection import bound_kernels, calls_of
from tensorsched.graph import jobs

W = np.random.default_rng(0).standard_normal((64, 64), "float32") / 8
X = np.ones((8, 64), "float32")


def layers(x):
    for _ in range(3):
        x = np.tanh(x @ W)
    return x


def test_a_profile_as_a_table_and_a_trace(tmp_path):
    found = autotune.profile(ts.jit(lambda x, i: layers(x[i].cumsum(1))), X, i=np.arange(8))
    assert [each.operators[-1].split()[0] for each in found.kernels] == ["cumsum"] + ["tanh"] * 3
    assert found.kernels[1].flops == 2 * 8 * 64 * 64 + 8 * 64
    assert found.kernels[1].bytes == W.nbytes + 2 * X.nbytes
    assert all(each.seconds > 0 and 0 < each.roofline <= 1 for each in found.kernels)
    assert "in all" in str(found).splitlines()[5] and "matmul (test_models.py:" in str(found)
    found.write_trace(tmp_path / "trace.json")
    track, *spans = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    assert track["args"]["name"].endswith("/device:CPU:0") and len(spans) == 4
    assert spans[1]["ts"] == pytest.approx(spans[0]["dur"])


@pytest.mark.long
def test_the_model_uses_what_tuning_found(tmp_path, monkeypatch):
    model, log = ts.jit(layers, log=False), tmp_path / "model.jsonl"
    model(X)
    autotune.tune_model(model, X, seconds=2, log=log)
    assert len({record.key for record in records.read(log)}) == 1  # three layers, one kernel
    traces, choose = [], jobs.first_that_fits

    def watched(computation, target, log, use):
        return choose(computation, target, log, lambda t, plan: traces.append(t) or use(t, plan))

    monkeypatch.setattr(jobs, "first_that_fits", watched)
    model.graph(X).source("llvm")
    assert len(traces) == 1 and traces[0] is not None
    np.testing.assert_allclose(model(X), layers(X), atol=1e-5)


def test_the_budget_goes_where_most_can_be_gained():
    now, spent = [0.0], {}
    hot, stuck, small, tiny = tasks = [
        Task(name, 1, seconds, expected_gain)
        for name, seconds, expected_gain in [
            ("hot", 10, 6),
            ("stuck", 9, 3),
            ("small", 1, 1),
            ("tiny", 1, 1e-3),
        ]
    ]

    def run(task, allowed):
        now[0] += allowed
        spent.setdefault(task, []).append(allowed)
        return task.seconds * (0.6 if task is hot else 1)

    spend(Budget(100, None, lambda: now[0]), tasks, run)
    assert now[0] <= 100 and spent[hot][0] == pytest.approx(60) and tiny not in spent
    assert len(spent[hot]) > 1 and len(spent[stuck]) == len(spent[small]) == 1


def test_bad_arguments():
    with pytest.raises(ts.Error, match="Give a path"):
        autotune.tune_model(ts.jit(layers), X, log=False)
    with pytest.raises(TypeError, match=r"under @ts\.jit, got function"):
        autotune.profile(layers, X)


@pytest.mark.long
def test_finalists_meet_again_in_the_model(tmp_path, monkeypatch):
    def counted(computation, cases, budget, **options):
        """A busy machine would leave a run of some seconds with no rival for the default."""
        return search(computation, cases, Budget(None, 4), **options)

    monkeypatch.setattr(tuning, "search", counted)
    model, log, reports = ts.jit(layers, log=False), tmp_path / "model.jsonl", []
    autotune.tune_model(model, X, seconds=4, log=log, progress=reports.append)
    (kernel, *_) = bound_kernels(calls_of(model, [X], {}))
    best, *_ = found = records.find(kernel.computation, kernel.target, log)
    rivals = [record for record in found if record.message == "in its model"]
    assert best is rivals[0] and len({record.steps for record in rivals}) == len(rivals) > 1
    assert reports[-1].best_seconds <= reports[-1].default_seconds


def test_a_model_for_another_chip_is_tuned_only_on_a_cluster(tmp_path, monkeypatch):
    other = "cpu:x86-64-v3" if platform.machine() == "aarch64" else "cpu:neoverse-n1"
    model, log, asked = ts.jit(layers, target=other), tmp_path / "model.jsonl", []
    with pytest.raises(ts.Error, match="Give cluster="):
        autotune.tune_model(model, X, log=log)
    monkeypatch.setattr(tuning, "connect", contextlib.nullcontext)
    monkeypatch.setattr(tuning, "search", lambda *_, **options: asked.append(options))
    assert autotune.tune_model(model, X, log=log, cluster="fleet").kernels == ()
    assert [(each["target"], each["cluster"]) for each in asked] == [(other, "fleet")]
