"""Tuning through a real scheduler and real `dask worker` processes, all on 127.0.0.1."""

import contextlib
import itertools
import os
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import autotune
import tensorsched as ts
from autotune.cluster import connect, wire
from benchmarks.loopback import HOST, ROOT, Loopback
from tensorsched import records
from tensorsched.target import resolve_target
from tests.autotune import faults

if not os.environ.get("TENSORSCHED_REQUIRE_TOOLS"):
    pytest.importorskip("distributed")

import dask
import distributed
import psutil

WATCHED = "--preload", "tests.autotune.cluster.watch"
SCRIPT = """
import sys, autotune, tensorsched as ts
a, b = ts.placeholder((48, 40)), ts.placeholder((40, 56))
autotune.tune([a, b], ts.ops.matmul(a, b), trials=100000, log=sys.argv[1], cluster=sys.argv[2])
"""


@pytest.fixture(scope="module")
def fleet(tmp_path_factory):
    """Two workers that share this machine, of which the second compiles two at once."""
    with contextlib.closing(Loopback(tmp_path_factory.mktemp("dask"))) as fleet:
        fleet.steady = [
            fleet.worker("--name", f"steady-{n}", "--nthreads", str(n + 1), *WATCHED)
            for n in range(2)
        ]
        with distributed.Client(fleet.address, set_as_default=False) as fleet.client:
            fleet.client.wait_for_workers(2, timeout=120)
            yield fleet


@pytest.fixture
def log(tmp_path):
    return tmp_path / "log.jsonl"


def matmul():
    a, b = ts.placeholder((48, 40)), ts.placeholder((40, 56))
    return [a, b], ts.ops.matmul(a, b)


def trials_in(log):
    return [record for record in records.read(log) if not record.final] if log.exists() else []


def wait_for(condition):
    end = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < end
        time.sleep(0.05)


def is_running(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


@contextlib.contextmanager
def one_more(fleet, name, **settings):
    worker = fleet.worker("--name", name, *WATCHED, **settings)
    try:
        fleet.client.wait_for_workers(3, timeout=120)
        yield worker
    finally:
        worker.kill()
        wait_for(lambda: len(fleet.client.nthreads()) == 2)


def test_workers_say_what_they_have_and_listen_only_on_this_machine(fleet):
    with connect(fleet.address) as cluster:
        found = [each for each in cluster.devices() if not each.target.gpu]
    assert [each.spec.to_string() for each in found] == [
        f"/job:steady/replica:0/task:{n}/device:CPU:0" for n in range(2)
    ]
    assert {each.target for each in found} == {resolve_target("cpu")}
    for process in fleet.scheduler, *fleet.steady:
        sockets = psutil.Process(process.pid).net_connections()
        assert {each.laddr.ip for each in sockets} == {HOST}


def test_the_winner_is_right_and_the_next_kernel_finds_the_processes_warm(fleet, log):
    weights = np.random.default_rng(0).standard_normal((40, 56), "float32")
    a, values = ts.placeholder((48, 40)), np.ones((48, 40), "float32")
    c, twice = ts.ops.matmul(a, ts.constant(weights)), ts.compute(a.shape, lambda *i: a[i] * 2)
    worker = psutil.Process(fleet.steady[0].pid)
    options = {"log": log, "device": ts.DeviceSpec(job="steady", task=0)}
    with connect(fleet.client) as cluster:
        result = autotune.tune([a], c, trials=4, cluster=cluster, **options)
        warm = set(worker.children())
        doubled = autotune.tune([a], twice, trials=1, cluster=cluster, **options)
    assert set(worker.children()) == warm and len(warm) == 2
    assert fleet.client.status == "running"
    np.testing.assert_allclose(result.kernel(values), values @ weights, atol=1e-4)
    assert (doubled.kernel(values) == 2).all()
    assert result.kernel.source("loops") == ts.build([a], c, log=log).source("loops")


def test_two_clients_and_two_workers_on_one_machine_measure_one_at_a_time(fleet):
    (timings := fleet.folder / "timings").write_text("")
    options = {"trials": 10, "log": False, "cluster": fleet.address}
    with ThreadPoolExecutor(2) as pool:
        runs = [pool.submit(autotune.tune, *matmul(), seed=n, **options) for n in range(2)]
    assert [len(run.result().study.trials) for run in runs] == [10, 10]
    rows = [line.split() for line in timings.read_text().splitlines()]
    spans = sorted((float(row[0]), float(row[1])) for row in rows)
    assert all(before[1] <= after[0] for before, after in itertools.pairwise(spans))
    assert {row[3] for row in rows} == {"steady-0", "steady-1"}
    assert [row[2] for row in rows].count("compare") == 2


def test_the_only_worker_is_killed_in_mid_trial_and_another_joins(fleet, log):
    with contextlib.ExitStack() as stack:
        victim = stack.enter_context(one_more(fleet, "spot-0"))
        orphans = []

        def replace_worker(progress):
            if progress.trials == 3 and not orphans:  # It has been sent the next ones by now.
                orphans.extend(psutil.Process(victim.pid).children())
                victim.kill()
                stack.callback(fleet.worker("--name", "spot-1", *WATCHED).kill)

        options = {"cluster": fleet.address, "device": "/job:spot", "progress": replace_worker}
        with pytest.warns(RuntimeWarning, match="no workers left"):
            result = autotune.tune(*matmul(), trials=9, log=log, **options)
    assert len({record.steps for record in trials_in(log)}) == len(result.study.trials) == 9
    assert [record.status for record in trials_in(log)] == ["ok"] * 9
    assert (fleet.folder / "timings").read_text().endswith("compare spot-1\n")
    assert orphans and not any(map(is_running, orphans))


def test_a_killed_client_goes_on_from_its_log(fleet, log):
    with subprocess.Popen([sys.executable, "-c", SCRIPT, log, fleet.address], cwd=ROOT) as client:
        try:
            wait_for(lambda: len(trials_in(log)) >= 4 or client.poll() is not None)
        finally:
            client.kill()
    kept = trials_in(log)
    autotune.tune(*matmul(), trials=3, log=log, cluster=fleet.address)
    assert len(kept) >= 4 and trials_in(log)[: len(kept)] == kept
    assert len({record.steps for record in trials_in(log)}) == len(trials_in(log)) == len(kept) + 3

    def tidy_as_if_much_later():
        from autotune.cluster import agent

        usual, agent.IDLE_SECONDS = agent.IDLE_SECONDS, -1
        agent._agent.tidy()
        agent.IDLE_SECONDS = usual
        return psutil.Process().children() == []

    wait_for(lambda: all(fleet.client.run(tidy_as_if_much_later).values()))


def test_candidates_that_hang_crash_or_are_wrong_leave_the_worker_standing(fleet, log):
    x = ts.placeholder((4096,))
    y = ts.compute((4096,), lambda i: x[i] + 1)

    def sketch(s, knob):
        s[y].split(*s[y].axes, knob("factor", range(2, 8), default=7))

    with one_more(fleet, "faulty", FAULTY="1") as worker:
        options = {"cluster": fleet.client, "device": "/job:faulty"}
        autotune.tune([x], y, trials=20, log=log, sketch=sketch, **options)
        assert worker.poll() is None
    assert {record.knobs.get("factor"): record.status for record in trials_in(log)} == {
        None: "ok",
        faults.COMPILER_HANGS: "timeout",
        faults.COMPILER_CRASHES: "crashed",
        faults.HANGS: "timeout",
        faults.CRASHES: "crashed",
        faults.DOES_NOTHING: "wrong",
        7: "ok",
    }


def test_inputs_that_the_reference_refuses_are_reported(fleet):
    x, rows = ts.placeholder((5,)), ts.placeholder((3,), "int32")
    y = ts.compute((3,), lambda i: x[rows[i] - 1000])
    with pytest.raises(ts.Error, match="example="):
        autotune.tune([x, rows], y, trials=1, log=False, cluster=fleet.client, device="/task:0")


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("release", lambda: "tensorsched 99", r"it has tensorsched .*has tensorsched 99\. Install"),
        ("ENTRY", "not_installed.agent:serve", "No module named 'not_installed'. Install tensors"),
    ],
)
def test_a_worker_with_another_version_or_none_is_named(fleet, monkeypatch, name, value, message):
    monkeypatch.setattr(wire, name, value)
    with pytest.raises(ts.Error, match=rf"worker tcp://{HOST}:\d+: {message}"):
        autotune.tune(*matmul(), cluster=fleet.client)


def test_what_is_no_cluster_is_explained(fleet):
    with distributed.Client(fleet.address, set_as_default=False) as closed:
        pass
    with socket.socket() as deaf:
        deaf.bind((HOST, 0))
        cases = {
            f"tcp://{HOST}:{deaf.getsockname()[1]}": "cannot reach a Dask scheduler",
            f"nonsense://{HOST}:{deaf.getsockname()[1]}": "cannot reach a Dask scheduler",
            "": "Give a scheduler's address",
            8786: "Give a scheduler's address",
            closed: "client is closed",
        }
        for cluster, message in cases.items():
            brief = dask.config.set({"distributed.comm.timeouts.connect": "0.2s"})
            with brief, pytest.raises(ts.Error, match=message):
                autotune.tune(*matmul(), cluster=cluster)


def test_the_loss_of_the_scheduler_ends_the_run_with_its_trials_kept(log, tmp_path):
    def kill_scheduler(progress):
        if progress.trials == 2:
            doomed.scheduler.kill()

    with contextlib.closing(Loopback(tmp_path)) as doomed:
        doomed.worker()
        with distributed.Client(doomed.address, set_as_default=False, timeout=2) as client:
            client.wait_for_workers(1, timeout=120)
            with pytest.raises(ts.Error, match="lost the Dask scheduler"):
                autotune.tune(
                    *matmul(), trials=99, log=log, cluster=client, progress=kill_scheduler
                )
    assert len(trials_in(log)) >= 2 and {record.status for record in trials_in(log)} == {"ok"}
