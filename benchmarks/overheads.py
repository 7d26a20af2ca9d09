"""`python -m benchmarks.overheads` prints what calls, threads, builds and the import cost."""

import os
import statistics
import subprocess
import sys
import tempfile
import time
import timeit

import numpy as np

import tensorsched as ts

FRESH_PROCESS = """
import sys, time
import numpy
start = time.perf_counter()
import tensorsched as ts
imported = time.perf_counter()
a, b, k = ts.placeholder((512, 512)), ts.placeholder((512, 512)), ts.reduce_axis(512)
c = ts.compute((512, 512), lambda i, j: ts.sum(a[i, k] * b[k, j], axis=k))
ts.build([a, b], c, log=None if sys.argv[1] == "logs" else False)
print(imported - start, time.perf_counter() - imported)
"""


def add_one(size, *, parallel):
    """The names that a timed statement may use: a kernel, its input and its output."""
    x = ts.placeholder((size,))
    y = ts.compute((size,), lambda i: x[i] + 1)
    schedule = ts.Schedule(y)
    if parallel:
        schedule[y].parallel(*schedule[y].axes)
    kernel, values = ts.build([x], y, schedule=schedule), np.zeros(size, "float32")
    return {"f": kernel, "x": values, "y": kernel(values), "np": np}


def per_call(statement, names, number=20_000):
    return statistics.median(timeit.repeat(statement, globals=names, number=number)) / number


def processor_time(statement, names, *, pause, times):
    """Seconds of all threads together, for each run of a statement and the pause after it."""
    run = timeit.Timer(statement, globals=names).timeit
    start = time.process_time()
    for _ in range(times):
        run(1)
        time.sleep(pause)
    return (time.process_time() - start) / times


def fresh_processes():
    """Seconds to import; to build with an empty cache; again; and again, reading the logs."""
    with tempfile.TemporaryDirectory() as folder:
        environment = os.environ | {"TENSORSCHED_CACHE_DIR": folder, "XDG_DATA_HOME": folder}
        # An installed package has its bytecode. Here the first process writes it.
        environment.pop("PYTHONDONTWRITEBYTECODE", None)
        cold, warm, logs = (
            subprocess.check_output([sys.executable, "-c", FRESH_PROCESS, mode], env=environment)
            .decode()
            .split()
            for mode in ("cold", "warm", "logs")
        )
    return float(warm[0]), float(cold[1]), float(warm[1]), float(logs[1])


def show(label, seconds):
    scale, unit = (1e6, "µs") if seconds < 1e-3 else (1e3, "ms")
    print(f"{label:<56}{seconds * scale:8.2f} {unit}")


def main():
    tiny, region = add_one(4, parallel=False), add_one(4, parallel=True)
    call = per_call("f(x, out=y)", tiny)
    show("tiny call with out=", call)
    show("tiny call with a fresh output", per_call("f(x)", tiny))
    show("np.add with out=, for comparison", per_call("np.add(x, x, out=y)", tiny))
    show("an empty parallel region adds", per_call("f(x, out=y)", region) - call)

    serial, short = add_one(100_000, parallel=False), add_one(100_000, parallel=True)
    show("short kernel on one thread", per_call("f(x, out=y)", serial, 500))
    show("short kernel in parallel", per_call("f(x, out=y)", short, 500))
    for label, names in ("on one thread", serial), ("in parallel", short):
        spent = processor_time("f(x, out=y)", names, pause=0.03, times=50)
        show(f"processor time of one every 30 ms, {label}", spent)
    show("processor time in 2 s idle", processor_time("pass", {}, pause=2, times=1))

    imported, cold, warm, logs = map(
        statistics.median, zip(*(fresh_processes() for _ in range(3)), strict=True)
    )
    show("untuned 512³ matmul build, empty cache", cold)
    show("the same from the cache, in a fresh process", warm)
    show("the same, after a look in the shipped logs", logs)
    show("import tensorsched, after NumPy", imported)


if __name__ == "__main__":
    main()
