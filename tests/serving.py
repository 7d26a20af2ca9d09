"""Threads make first calls and steady calls while the process forks, and one thread is held
inside a compilation the whole time. Whatever waits for that thread never ends.

python -m tests.serving --rounds 20
"""

import argparse
import faulthandler
import os
import signal
import threading
import traceback
from concurrent.futures import ThreadPoolExecutor
from unittest.mock import patch

import numpy as np
from llvmlite.binding import ffi

import tensorsched as ts

THREADS = 16
# Only a hang takes this long.
PATIENCE_SECONDS = 120


def layer(x, w):
    return np.tanh(x @ w).sum(1) + 1


def check(jitted, rows, columns=8):
    x, w = np.full((rows, 16), 0.01, "float32"), np.ones((16, columns), "float32")
    # Not against NumPy's own product: its BLAS can hang when a process with threads forks.
    np.testing.assert_allclose(jitted(x, w), np.full(rows, columns * np.tanh(0.16) + 1), rtol=1e-5)


def in_a_child(steady, shared, rows):
    """Gives the exit status of a child that calls loaded code, cached code and new code."""
    if process := os.fork():
        return os.waitstatus_to_exitcode(os.waitpid(process, 0)[1])
    try:
        faulthandler.register(signal.SIGALRM, chain=True)
        signal.alarm(PATIENCE_SECONDS)
        check(steady, 4096), check(ts.jit(layer), 4096), check(shared, rows)
        check(shared, 3, columns=3)  # what the held thread of the parent is compiling
        os._exit(0)
    except BaseException:
        traceback.print_exc()
        os._exit(1)


def serve(rounds):
    """Gives the numbers of first calls, steady calls and forks."""
    steady, shared = ts.jit(layer), ts.jit(layer)
    check(steady, 4096)
    is_held, is_over = threading.Event(), threading.Event()
    optimizer = ffi.lib.LLVMPY_RunNewModulePassManager
    optimize, parent = optimizer._cfn, os.getpid()

    def held_optimize(*arguments):
        if os.getpid() == parent and not is_held.is_set():
            is_held.set()
            is_over.wait()
        return optimize(*arguments)

    def work(number):
        for turn in range(rounds):
            check(ts.jit(layer), 4096)  # a first call of cached code
            check(shared, 10 + turn * THREADS // 4 + number // 4)  # four threads to a new shape
            for _ in range(20):
                check(steady, 4096)

    with patch.object(optimizer, "_cfn", held_optimize), ThreadPoolExecutor(THREADS + 1) as pool:
        held = pool.submit(check, shared, 3, columns=3)
        try:
            assert is_held.wait(PATIENCE_SECONDS)
            workers, forks = [pool.submit(work, n) for n in range(THREADS)], 0
            while forks < 2 or not all(each.done() for each in workers):
                assert in_a_child(steady, shared, 10 + forks) == 0
                forks += 1
            for each in workers:
                each.result()
            assert not held.done()
        finally:
            is_over.set()
        held.result()
    return 2 * rounds * THREADS, 20 * rounds * THREADS, forks


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=20)
    rounds = parser.parse_args().rounds
    faulthandler.dump_traceback_later(PATIENCE_SECONDS * (rounds + 2), exit=True)
    print("{} first calls, {} steady calls, {} forks".format(*serve(rounds)))


if __name__ == "__main__":
    main()
