"""Fleets that this machine cannot be, behind a stand-in for the connection to Dask."""

import dataclasses
import json
import sys
from concurrent.futures import Future

import numpy as np
import pytest

import autotune
import tensorsched as ts
from autotune.cluster import Cluster, measurer, wire
from autotune.measure import Outcome
from tensorsched import records
from tensorsched.builder import compile_module
from tensorsched.language.tensor import computation_of
from tensorsched.runtime.cache import encode_module
from tensorsched.sketch import derive
from tensorsched.target import resolve_target

X = ts.placeholder((4096,))
Y = ts.compute((4096,), lambda i: X[i] + 1)


def machine(model, threads=4):
    return dataclasses.replace(resolve_target(f"cpu:{model}"), name="cpu", threads=threads)


def card(number):
    target = resolve_target("cuda:sm_90")
    gpu = dataclasses.replace(target.gpu, device=number)
    return dataclasses.replace(target, name=f"cuda:{number}", chip="H100 (sm_90)", gpu=gpu)


ARM, ZEN, XEON = machine("neoverse-n1"), machine("znver3"), machine("icelake-server")
FOREIGN = ZEN if resolve_target("cpu").arch == "aarch64" else ARM


def splits(s, knob):
    s[Y].split(*s[Y].axes, knob("factor", range(2, 12), default=2))


def factor_of(trace):
    steps = json.loads(trace)
    return steps[0][2] if len(steps) == 1 else 1


class Link:
    """Answers at once. A kernel takes 1 / its split factor, and `fatal` says what ends a worker."""

    address = "tcp://scheduler"

    def __init__(self, workers, fatal=lambda worker, request, arguments: False):
        self._targets, self._fatal = workers, fatal
        self.workers, self.asked = frozenset(workers), []

    def check(self):
        return None

    def ask(self, worker, request, **arguments):
        self.asked.append((worker, request, arguments))
        answer = Future()
        if self._fatal(worker, request, arguments):  # A nanny starts it again.
            answer.set_exception(wire.Lost())
        else:
            answer.set_result(self._answer(worker, request, arguments))
        return answer

    def used(self, request):
        return [worker for worker, kind, _ in self.asked if kind == request]

    def _answer(self, worker, request, arguments):
        targets = self._targets[worker]
        if request == "describe":
            described = [*map(wire.target_to_json, targets)]
            return {"name": worker, "birth": "", "slots": 2, "targets": described}
        if request == "open":
            target = next((t for t in targets if t.name == arguments["target"]), targets[0])
            module = compile_module(computation_of([X], Y), derive(Y, target)[0], target)
            self._module = encode_module(module)
            return [self._outcome(arguments["first"], None)]
        if request == "measure":
            return [self._outcome(trace, arguments["rival"]) for trace in arguments["traces"]]
        return [each["times"] for each in arguments["finalists"]] if request == "compare" else {}

    def _outcome(self, trace, rival):
        seconds = 0.001 / factor_of(trace)
        ratio = seconds / rival["times"][0] if rival else 1
        return wire.outcome_to_json(Outcome(trace, "ok", [seconds], ratio, self._module))


@pytest.fixture
def log(tmp_path):
    return tmp_path / "log.jsonl"


def tune(link, log=False, **options):
    options = {"trials": 11, "sketch": splits, "log": log} | options
    return autotune.tune([X], Y, cluster=Cluster(link), **options)


def test_names_give_jobs_and_tasks():
    names = "tcp://b:1", "tcp://a:1", "0", "gpu-box-3", "pi"
    cluster = Cluster(Link({name: [ZEN] for name in names}))
    assert [(each.worker, each.spec.job, each.spec.task) for each in cluster.devices()] == [
        ("gpu-box-3", "gpu-box", 3),
        ("pi", "pi", 0),
        ("0", "worker", 0),
        ("tcp://a:1", "worker", 1),
        ("tcp://b:1", "worker", 2),
    ]


def test_it_tunes_for_a_chip_that_cannot_run_here(log):
    result = tune(Link({"board": [FOREIGN], "pc": [XEON]}), log, device="/job:board", sketch=None)
    found = records.read(log)
    assert {(r.chip, r.isa, r.threads) for r in found} == {
        (FOREIGN.chip, records.isa_of(FOREIGN), 4)
    }
    assert found[0].trace == json.loads(json.dumps(derive(Y, FOREIGN)[0].trace))
    assert FOREIGN.triple in result.kernel.source("llvm")
    with pytest.raises(ts.Error, match=f"built for {FOREIGN.chip} and cannot run"):
        result.kernel(np.zeros(4096, "float32"))


@pytest.mark.parametrize(
    ("options", "opened"),
    [
        ({"target": "cuda"}, {"gpu-0": "cuda:0", "gpu-1": "cuda:0"}),
        ({"target": "cuda:sm_90", "device": "/task:0"}, {"gpu-0": "cuda:0"}),
        ({"target": "cuda:1"}, {"gpu-1": "cuda:1"}),
        ({"device": "/job:gpu/task:1/GPU:1"}, {"gpu-1": "cuda:1"}),
    ],
)
def test_it_tunes_for_a_gpu_that_is_not_here(options, opened, log):
    link = Link({"cpu": [ZEN], "gpu-0": [ZEN, card(0)], "gpu-1": [XEON, card(0), card(1)]})
    result = tune(link, log, sketch=None, trials=2, **options)
    assert {w: sent["target"] for w, request, sent in link.asked if request == "open"} == opened
    assert {(r.chip, r.target) for r in records.read(log)} == {("H100 (sm_90)", "cuda")}
    assert ".target sm_90" in result.kernel.source("ptx")


@pytest.mark.parametrize("other", [XEON, machine("znver3", threads=8)], ids=["chip", "threads"])
@pytest.mark.parametrize("target", ["cpu", "cpu:x86-64-v3"])
def test_unlike_machines_never_share_a_run(other, target, log):
    link = Link({"a": [other], "b": [ZEN], "c": [ZEN]})
    with pytest.warns(RuntimeWarning, match="worker a is left out: its .* is unlike"):
        tune(link, log, target=target)
    assert set(link.used("open")) == set(link.used("measure")) == {"b", "c"}
    assert len(link.used("compare")) == 1
    assert {(r.target, r.threads) for r in records.read(log)} == {(target, 4)}


def test_races_against_a_leader_that_has_since_been_passed_are_scored_by_that_one():
    study = tune(Link({name: [ZEN] for name in "abc"})).study
    costs = {each.user_attrs["knobs"].get("factor", 1): each.value for each in study.trials}
    assert costs[11] == pytest.approx(0.001 / 11)
    assert all(cost >= 0.00099 / factor for factor, cost in costs.items())


def test_a_candidate_that_ends_its_workers_is_given_up_and_no_other_is_blamed(log):
    def fatal(worker, request, arguments):
        return 5 in map(factor_of, arguments.get("traces", ()))

    tune(Link({"a": [ZEN], "b": [ZEN]}, fatal), log)
    trials = [(r.knobs.get("factor", 1), r.status) for r in records.read(log) if not r.final]
    assert sorted(trials) == [(n, "crashed" if n == 5 else "ok") for n in range(1, 12)]


@pytest.mark.filterwarnings("ignore:the run has no workers left")
def test_a_kernel_that_ends_every_worker_is_not_tried_for_ever():
    link = Link({"a": [ZEN], "b": [ZEN]}, lambda worker, request, _: request == "open")
    with pytest.raises(ts.Error, match="3 workers in a row were lost"):
        tune(link)


def test_a_final_whose_worker_is_lost_is_held_again():
    def fatal(worker, request, arguments):
        return request == "compare" and len(link.used(request)) == 1

    link = Link({"a": [ZEN], "b": [ZEN]}, fatal)
    assert tune(link).seconds == pytest.approx(0.001 / 11)
    assert len(link.used("compare")) == 2


def test_with_no_worker_left_the_run_ends_with_the_untuned_schedule(monkeypatch, log):
    def fatal(worker, request, arguments):
        if request == "compare":
            link.workers = frozenset()
        return not link.workers

    monkeypatch.setattr(measurer, "SHORT_WAIT_SECONDS", 0)
    link = Link({"a": [ZEN]}, fatal)
    with pytest.warns(RuntimeWarning, match="no workers left|untuned schedule stands"):
        assert tune(link, log).seconds == 0.001
    assert tune(Link({"a": [ZEN]}), log).seconds == pytest.approx(0.001 / 11)
    assert len([record for record in records.read(log) if not record.final]) == 11


def test_workers_that_never_come_end_the_run(monkeypatch):
    monkeypatch.setattr(measurer, "SHORT_WAIT_SECONDS", 0)
    with (
        pytest.warns(RuntimeWarning, match="no workers yet"),
        pytest.raises(ts.Error, match="Start one with `dask worker tcp://scheduler`"),
    ):
        tune(Link({}), seconds=0.1)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (
            {"device": "/job:gpu"},
            r"(?s)serve /job:gpu.*/job:a/replica:0/task:0/device:CPU:0: znver3",
        ),
        ({"target": "cpu:x86-64-v4"}, "no worker of the cluster can serve .* for cpu:x86-64-v4"),
        ({"target": "cuda", "device": "/CPU:0"}, "target 'cuda' cannot run on"),
        ({"target": "cuda-sim"}, "the simulator's time says nothing"),
        ({"device": "gpu0"}, "cannot read the device"),
        ({"device": 0}, "device is 0"),
    ],
)
def test_a_wish_that_cannot_be_met_is_explained(options, message):
    with pytest.raises(ts.Error, match=message):
        tune(Link({"a": [ZEN]}), **options)


def test_with_no_cluster_a_device_must_be_this_machines():
    with pytest.raises(ts.Error, match=r"it has /job:localhost/.*Give cluster="):
        autotune.tune([X], Y, device="/job:gpu/task:0")


def test_without_dask_the_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "autotune.cluster.link", None)
    with pytest.raises(ts.Error, match=r'pip install "tensorsched\[cluster\]"'):
        autotune.tune([X], Y, cluster="tcp://127.0.0.1:1")
