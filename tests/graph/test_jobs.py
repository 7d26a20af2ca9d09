"""Helper processes compile some of a graph's kernels, and may fail with no harm."""

import contextlib
import time

import pytest

import tensorsched as ts
from tensorsched import processes
from tensorsched.graph import jobs
from tensorsched.language.tensor import computation_of
from tensorsched.schedule import instruction_set
from tensorsched.target import resolve_target

READY = "import sys; print('ready', flush=True); input(); "


def job(size):
    x, k = ts.placeholder((size, 9), name="é"), ts.reduce_axis(9)
    return jobs.Job(computation_of([x], ts.compute(size, lambda i: ts.sum(x[i, k], k))), ())


@pytest.fixture
def compile_with_a_helper(monkeypatch, tmp_path):
    """It is offered every job first. Gives how many this process had to compile all the same."""
    helping, emitted, own = jobs._helping, jobs.Job.emitted, []

    @contextlib.contextmanager
    def helper_first(count, waiting, *others):
        with helping(count, waiting, *others):
            end = time.monotonic() + 60
            while count and waiting and any(map(_is_feeder, jobs.threading.enumerate())):
                assert time.monotonic() < end
                time.sleep(0.01)
            yield

    def run():
        listed, target = [job(size) for size in (5, 17, 40)], resolve_target("cpu")
        modules = jobs.compile_all(listed, target, False)
        count = len(own)
        assert modules == [jobs.emit_job(each, target, False).compiled(target) for each in listed]
        return count

    monkeypatch.setenv("TENSORSCHED_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(instruction_set, "_defined", {})
    monkeypatch.setattr(jobs.system, "usable_cores", lambda: 2)
    monkeypatch.setattr(jobs, "_JOBS_A_PROCESS", 1)
    monkeypatch.setattr(jobs, "_helping", helper_first)
    monkeypatch.setattr(jobs.Job, "emitted", lambda *args: own.append(args) or emitted(*args))
    return run


def _is_feeder(thread):
    return "_feed" in thread.name


def test_a_helper_gives_the_very_modules_that_this_process_would(compile_with_a_helper):
    assert compile_with_a_helper() == 0


@pytest.mark.parametrize(
    "program",
    [
        "raise SystemExit",
        "print('a greeting from sitecustomize')",
        READY + "import os; os.kill(os.getpid(), 9)",
        READY + "print('no answer')",
        READY + "print('[\"key\", 1000]'); print('cut short')",
    ],
)
def test_what_a_helper_fails_to_deliver_is_compiled_here(
    compile_with_a_helper, monkeypatch, program
):
    monkeypatch.setattr(processes, "_BOOTSTRAP", program)
    assert compile_with_a_helper() == 3


def test_a_helper_that_cannot_start_is_done_without(compile_with_a_helper, monkeypatch, tmp_path):
    monkeypatch.setattr(jobs.sys, "executable", str(tmp_path / "absent"))
    assert compile_with_a_helper() == 3


def test_a_helper_is_told_of_a_users_instruction(compile_with_a_helper):
    a, r = ts.placeholder((2, 2), "int32"), ts.reduce_axis(2)
    total = ts.compute(2, lambda n: ts.sum(a[n, r], r))
    ts.instruction([a], total, name="idle", llvm="ret <2 x i32> %total")
    assert compile_with_a_helper() == 0
