import ctypes
import os
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

from tensorsched.codegen.native import assembly, compile_as_written
from tensorsched.runtime.linker import Library
from tensorsched.runtime.sources import entry_source, pool_source
from tensorsched.target import resolve_target
from tests.runtime.modules import census, kernel, run_script, workers

needs_two_cores = pytest.mark.skipif(resolve_target("cpu").threads < 2, reason="needs two cores")


def check(rows, threads):
    """Each index ran once, and each slot was one thread's."""
    visits, slots, idents = rows.T
    assert (visits == 1).all() and slots.max() < threads
    assert len(set(zip(slots, idents, strict=True))) == len(set(slots)) == len(set(idents))
    return len(set(slots))


def run_with_help(counter):
    """Calls until a worker has taken part, which on a busy machine is not at once."""
    assert any(check(counter(1000), 2) == 2 for _ in range(200))


@pytest.mark.parametrize("count", [1, 2, 3, 127, 129, 10_007])
def test_every_index_runs_once(count):
    for threads in 1, 2, 64:
        counter = kernel(census(count), threads=threads)
        for delay in [0] * 10 + [1]:
            check(counter(delay), threads)


@needs_two_cores
def test_threads_begin_on_their_own_shares():
    counter = kernel(census(1000), threads=2)
    starts = [[0, threading.get_ident()], 1]
    runs = (counter(1000) for _ in range(200))
    assert any([rows[0, 1:].tolist(), rows[500, 1]] == starts for rows in runs)


def test_several_callers():
    counter = kernel(census(300))
    delay = np.zeros((), "int32")
    with ThreadPoolExecutor(4) as callers:
        assert all(callers.map(lambda _: (counter(delay)[:, 0] == 1).all(), range(4000)))


@needs_two_cores
def test_workers_sleep_block_signals_and_avoid_the_callers_core():
    mask = os.sched_getaffinity(0)
    run_with_help(kernel(census(1000), threads=2))
    assert os.sched_getaffinity(0) == mask
    assert signal.pthread_sigmask(signal.SIG_BLOCK, []) == set()
    for worker in workers():
        assert os.sched_getaffinity(worker) < mask
        status = Path(f"/proc/self/task/{worker}/status")
        blocked = int(status.read_text().split("SigBlk:")[1].split()[0], 16)
        assert all(blocked >> (number - 1) & 1 for number in (signal.SIGINT, signal.SIGTERM))
        assert any("(sleeping)" in status.read_text() or time.sleep(0.01) for _ in range(1000))


@needs_two_cores
def test_a_mask_that_narrows_after_the_build():
    counter = kernel(census(1000), threads=2)
    run_with_help(counter)
    mask = os.sched_getaffinity(0)
    try:
        os.sched_setaffinity(0, {min(mask)})
        time.sleep(0.03)
        assert check(counter(100), 1) == 1
        assert os.sched_getaffinity(0) == {min(mask)}
    finally:
        os.sched_setaffinity(0, mask)
    run_with_help(counter)


def test_the_users_limit_starts_no_worker():
    script = """
        from tests.runtime.modules import census, kernel, workers
        assert not kernel(census(100))(1000)[:, 1].any() and not workers()
    """
    run_script(script, TENSORSCHED_NUM_THREADS="1")


@needs_two_cores
def test_forking_and_exiting_while_another_thread_runs_and_builds():
    run_script("""
        import os, signal, threading
        from tests.runtime.modules import census, kernel
        from tests.runtime.test_pool import run_with_help

        counter = kernel(census(1000), threads=2)
        run_with_help(counter)

        def for_ever():
            while True:
                kernel(census(1000), threads=2)(100)

        threading.Thread(target=for_ever, daemon=True).start()
        for _ in range(5):
            if os.fork() == 0:
                signal.alarm(60)
                run_with_help(counter)
                run_with_help(kernel(census(1000), threads=2))
                os._exit(0)
            assert os.wait()[1] == 0
            assert (counter(0)[:, 0] == 1).all()
    """)


def pool_with(stand_ins):
    """A pool of its own, on a machine that is said to have 32 cores."""
    target = resolve_target("cpu")
    source = pool_source(target.arch)
    stand_ins = stand_ins | {
        "sched_getaffinity(i32, i64, ptr)": "store i1024 u0xFFFFFFFF, ptr %2, align 8 ret i32 0",
        "pthread_setaffinity_np(i64, i64, ptr)": "ret i32 0",
    }
    for name, body in stand_ins.items():
        source = source.replace(f"declare i32 @{name}", f"define internal i32 @{name} {{ {body} }}")
    pool = Library(compile_as_written(source, target), ["ts_parallel_for"])
    pool.keep_for_ever()
    counter = Library(census(5000).code, ["ts_run"])
    run = ctypes.CFUNCTYPE(ctypes.c_int64, *[ctypes.c_void_p] * 3)

    def call(threads, microseconds):
        delay, rows = np.array(microseconds, "int32"), np.empty((5000, 3), "int64")
        buffers = (ctypes.c_void_p * 2)(delay.ctypes.data, rows.ctypes.data)
        handle = (ctypes.c_int64 * 2)(pool.address("ts_parallel_for"), threads)
        run(counter.address("ts_run"))(buffers, None, handle)
        return check(rows, threads)

    return call


def test_many_threads_and_regions_of_changing_width():
    run_script("""
        import time
        from tests.runtime.test_pool import pool_with

        call = pool_with({})
        for threads in [24, 2, 7, 3, 24, 5] * 30:
            call(threads, 0)
        time.sleep(0.05)
        assert any(call(24, 2000) == 24 for _ in range(100))
    """)


@pytest.mark.parametrize("result", [0, 11], ids=["never scheduled", "cannot be started"])
def test_the_caller_does_without_absent_workers(result):
    call = pool_with({"pthread_create(ptr, ptr, ptr, ptr)": f"ret i32 {result}"})
    assert [call(threads, 0) for threads in (8, 2, 8)] == [1, 1, 1]


@pytest.mark.parametrize("name", ["cpu:x86-64", "cpu:armv8-a"])
def test_the_pool_stands_alone_on_both_architectures(name):
    target = resolve_target(name)
    text = assembly(pool_source(target.arch), target)
    assert "ts_parallel_for:" in text
    assert not any(word in text for word in ("Py", "__aarch64_", "__atomic"))
    assert compile_as_written(pool_source(target.arch) + entry_source(), target)
