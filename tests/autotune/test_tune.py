"""Tuning with real workers and real kernels."""

import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest

import autotune
import tensorsched as ts
from autotune.measure import local, process
from autotune.measure.lock import MachineLock
from tensorsched import records
from tests.autotune import faults

ROOT = Path(__file__).resolve().parents[2]
SCRIPT = """
import sys, autotune, tensorsched as ts
print("started", flush=True)
a, b = ts.placeholder((48, 40)), ts.placeholder((40, 56))
autotune.tune([a, b], ts.ops.matmul(a, b), trials=int(sys.argv[1]), log=sys.argv[2])
"""


@pytest.fixture(autouse=True)
def private_machine_lock(tmp_path, monkeypatch):
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    monkeypatch.setenv("PYTHONPATH", str(ROOT), prepend=":")


@pytest.fixture
def log(tmp_path):
    return tmp_path / "log.jsonl"


def add_one():
    x = ts.placeholder((4096,), name="x")
    return [x], ts.compute((4096,), lambda i: x[i] + 1, name="y")


def trials_in(log):
    return [record for record in records.read(log) if not record.final] if log.exists() else []


def children_of(pid):
    lists = Path(f"/proc/{pid}/task").glob("*/children")
    return [int(child) for each in lists for child in each.read_text().split()]


def is_running(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    except OSError:
        return False


def wait_for(condition):
    end = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < end
        time.sleep(0.02)


def test_the_winner_is_right_and_is_what_build_then_finds(log):
    weights = np.random.default_rng(0).standard_normal((40, 56), "float32")
    a = ts.placeholder((48, 40), name="a")
    c = ts.ops.matmul(a, ts.constant(weights))
    before, reports = children_of(os.getpid()), []
    result = autotune.tune([a], c, trials=14, log=log, progress=reports.append)
    assert children_of(os.getpid()) == before

    values = np.random.default_rng(1).standard_normal((48, 40), "float32")
    np.testing.assert_allclose(result.kernel(values), values @ weights, atol=1e-4)
    result.kernel.export(log.parent / "export")
    np.testing.assert_array_equal(ts.load(log.parent / "export")(values), result.kernel(values))
    assert result.kernel.source("loops") == ts.build([a], c, log=log).source("loops")
    assert result.kernel.source("loops") == ts.build([a], c, schedule=result.schedule).source(
        "loops"
    )
    assert result.seconds == reports[-1].best_seconds <= reports[-1].default_seconds
    assert len({record.steps for record in trials_in(log)}) == len(result.study.trials) == 14
    assert {record.status for record in records.read(log)} == {"ok"}


@pytest.mark.long
def test_candidates_that_hang_crash_or_are_fast_and_wrong(log, monkeypatch):
    planted = "import tests.autotune.faults as f; f.plant(); from autotune.measure.worker"
    bootstrap = process.BOOTSTRAP.replace("from autotune.measure.worker", planted)
    monkeypatch.setattr(process, "BOOTSTRAP", bootstrap)
    monkeypatch.setattr(local, "GRACE_SECONDS", 1.0)
    monkeypatch.setattr(local, "GRACE_FACTOR", 1)

    def sketch(s, knob):
        s["y"].split(*s["y"].axes, knob("factor", range(2, 8), default=7))

    result = autotune.tune(*add_one(), trials=20, log=log, sketch=sketch)
    assert {record.knobs.get("factor"): record.status for record in trials_in(log)} == {
        None: "ok",
        faults.COMPILER_HANGS: "timeout",
        faults.COMPILER_CRASHES: "crashed",
        faults.HANGS: "timeout",
        faults.CRASHES: "crashed",
        faults.DOES_NOTHING: "wrong",
        7: "ok",
    }
    assert (result.kernel(np.zeros(4096, "float32")) == 1).all()
    assert (ts.build(*add_one(), log=log)(np.zeros(4096, "float32")) == 1).all()


@pytest.mark.long
def test_killed_workers_are_replaced(log):
    others = set(children_of(os.getpid()))

    def kill_workers(progress):
        for pid in set(children_of(os.getpid())) - others if progress.trials == 2 else ():
            os.kill(pid, signal.SIGKILL)

    a, b = ts.placeholder((48, 40)), ts.placeholder((40, 56))
    autotune.tune([a, b], ts.ops.matmul(a, b), trials=11, log=log, progress=kill_workers)
    assert len(trials_in(log)) == 11 and trials_in(log)[-1].status == "ok"


@pytest.mark.parametrize("ending", [signal.SIGINT, signal.SIGKILL], ids=lambda each: each.name)
@pytest.mark.long
def test_an_interrupted_run_leaves_its_records_and_nothing_else(ending, log, tmp_path):
    """The first run is `python -c`, and the second a script with no `__main__` guard."""
    handler = "import signal; signal.signal(signal.SIGINT, signal.default_int_handler)"
    command = [sys.executable, "-c", handler + SCRIPT, "100000", log]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE) as tuner:
        try:
            wait_for(lambda: len(trials_in(log)) >= 3 or tuner.poll() is not None)
            workers = children_of(tuner.pid)
            tuner.send_signal(ending)
            assert tuner.wait(60) == -ending, tuner.stderr.read()
        finally:
            tuner.kill()
    assert len(workers) >= 2
    wait_for(lambda: not any(map(is_running, workers)))
    lock = MachineLock()
    assert lock.acquire(exclusive=True, patience=0)
    lock.close()

    kept = trials_in(log)
    (tmp_path / "script.py").write_text(SCRIPT)
    assert (
        subprocess.check_output([sys.executable, tmp_path / "script.py", "2", log]) == b"started\n"
    )
    assert trials_in(log)[: len(kept)] == kept
    assert len({record.steps for record in trials_in(log)}) == len(kept) + 2


@pytest.mark.long
def test_two_tuners_share_a_log_that_was_cut_short(log):
    log.write_text('{"record":1,"status":"o')
    tuners = [subprocess.Popen([sys.executable, "-c", SCRIPT, "2", log]) for _ in range(2)]
    assert [tuner.wait() for tuner in tuners] == [0, 0]
    with pytest.warns(records.LogWarning, match="Skipped 1 line"):
        assert len(trials_in(log)) == 4


def test_it_runs_as_in_a_notebook_off_the_main_thread_and_with_no_real_streams():
    """There `__main__` has no file, and a sketch cannot be imported by a worker."""
    cell = """
import concurrent.futures, io, sys, autotune, numpy, tensorsched as ts
sys.stdout = sys.stderr = io.StringIO()
x = ts.placeholder(64)
y = ts.compute(64, lambda i: x[i] * 2)
sketch = lambda s, knob: s[y].split(s[y].axes[0], knob("n", [4, 8]))
with concurrent.futures.ThreadPoolExecutor() as pool:
    result = pool.submit(autotune.tune, [x], [y], trials=3, log=False, sketch=sketch).result()
(doubled,) = result.kernel(numpy.ones(64, "f4"))
sys.exit(int(doubled.sum()))
"""
    assert subprocess.run([sys.executable, "-"], input=cell, text=True).returncode == 128


def test_a_gather_is_tuned_on_the_example(log):
    x, rows = ts.placeholder((5,)), ts.placeholder((3,), "int32")
    y = ts.compute((3,), lambda i: x[rows[i] - 1000])
    with pytest.raises(ts.Error, match="example="):
        autotune.tune([x, rows], y, trials=1, log=log)
    example = [np.arange(10, dtype="float32")[::2], np.array([1004, 1000, 999], ">i4")]
    result = autotune.tune([x, rows], y, trials=1, log=log, example=example)
    assert result.kernel(*example).tolist() == [8, 0, 8]


@pytest.mark.parametrize(
    ("options", "kind", "message"),
    [
        ({"seconds": 0}, ts.Error, "seconds is 0"),
        ({"seconds": float("nan")}, ts.Error, "seconds is nan"),
        ({"trials": 2.5}, ts.Error, "trials is 2.5"),
        ({"seed": -1}, ts.Error, "seed is -1"),
        ({"sketch": "tile"}, ts.Error, "sketch is 'tile'"),
        ({"progress": True}, ts.Error, "progress is True"),
        ({"log": ROOT}, ts.Error, "cannot write the tuning log"),
        ({"target": "gpu"}, ts.Error, "unknown target"),
        ({"example": np.zeros(4096, "float32")}, TypeError, "example must be a list"),
        ({"example": [np.zeros(3, "float32")]}, ValueError, r"example: argument 1 \(x\)"),
    ],
)
def test_bad_arguments_are_refused_before_any_work(options, kind, message, monkeypatch):
    monkeypatch.delattr(process, "subprocess")
    with pytest.raises(kind, match=message):
        autotune.tune(*add_one(), **options)


def test_a_target_that_cannot_run_here_is_refused():
    other = "cpu:neoverse-n1" if os.uname().machine == "x86_64" else "cpu:x86-64"
    with pytest.raises(ts.Error, match="Tune on a machine that can"):
        autotune.tune(*add_one(), target=other)


def test_a_sketch_may_use_the_users_own_instruction(log):
    pairs, r = ts.placeholder((4, 2), "int32"), ts.reduce_axis(2)
    pick = "shufflevector <8 x i32> %x0, <8 x i32> poison, <4 x i32>"
    llvm = f"""%even = {pick} <i32 0, i32 2, i32 4, i32 6>
        %odd = {pick} <i32 1, i32 3, i32 5, i32 7>
        %both = add <4 x i32> %even, %odd
        %result = add <4 x i32> %total, %both
        ret <4 x i32> %result"""
    meaning = ts.compute(4, lambda n: ts.sum(pairs[n, r], r))
    add_pairs = ts.instruction([pairs], meaning, name="add_pairs", llvm=llvm)
    x, k = ts.placeholder((64, 30), "int32"), ts.reduce_axis(30)
    sums = ts.compute(64, lambda i: ts.sum(x[i, k], k))

    def sketch(s, knobs):
        _, _, lanes, _ = s[sums].tile(*s[sums].loops, 4, 2)
        s[sums].tensorize(lanes, add_pairs)

    autotune.tune([x], sums, sketch=sketch, trials=2, log=log)
    assert [each.status for each in trials_in(log) if "add_pairs" in each.steps] == ["ok"]
