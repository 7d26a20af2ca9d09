"""Resident memory over time: `python -m benchmarks.memory --kernels 2000 --minutes 30`."""

import argparse
import itertools
import os
import tempfile
import time
from pathlib import Path

import numpy as np

import autotune
import tensorsched as ts
from benchmarks.cases import CASES

SAMPLES = 10
TUNED = "conv_5x5_s2", "attention_197", "matmul_odd"
LEAST_RUN_SECONDS = 2


def resident_megabytes(pid: int) -> float:
    try:
        pages = int(Path(f"/proc/{pid}/statm").read_text().split()[1])
    except OSError:  # a worker that has just ended
        return 0
    return pages * os.sysconf("SC_PAGE_SIZE") / 1e6


def workers() -> list[int]:
    lists = Path("/proc/self/task").glob("*/children")
    return [int(child) for each in lists for child in each.read_text().split()]


def build_and_drop(count: int) -> None:
    """Each kernel has code, a constant and a temporary of its own, and is called once."""
    values = np.ones((64, 256), "float32")
    print(f"{'kernels':>8}{'MB':>9}")
    for number in range(1, count + 1):
        x, bias = ts.placeholder(values.shape), ts.constant(values)
        k = ts.reduce_axis(256)
        total = ts.compute(64, lambda i: ts.sum(x[i, k] * bias[i, k], axis=k) + number)  # noqa: B023
        assert ts.build([x], total, log=False)(values)[0] == 256 + number
        if number == 1 or number % max(count // SAMPLES, 1) == 0:
            print(f"{number:>8,}{resident_megabytes(os.getpid()):>9.1f}")


def keep_tuning(seconds: float, log: Path) -> None:
    """A run has all the time that is left. When it stops early, the next case follows."""
    start, trials, samples = time.monotonic(), 0, 0
    print(f"{'seconds':>8}{'trials':>9}{'tuner MB':>10}{'workers MB':>12}  case")

    def sample(progress: autotune.Progress) -> None:
        nonlocal trials, samples
        trials, elapsed = earlier + progress.trials, time.monotonic() - start
        if elapsed >= samples * seconds / SAMPLES and (pids := workers()):
            samples = 1 + int(elapsed * SAMPLES / seconds)
            own, theirs = resident_megabytes(os.getpid()), sum(map(resident_megabytes, pids))
            print(f"{elapsed:>8.0f}{trials:>9,}{own:>10.1f}{theirs:>12.1f}  {name}")

    for name in itertools.cycle(TUNED):
        earlier, left = trials, start + seconds - time.monotonic()
        if left < LEAST_RUN_SECONDS:
            break
        autotune.tune(*CASES[name].declare(), seconds=left, log=log, progress=sample)
    print(f"{time.monotonic() - start:>8.0f}{trials:>9,}{resident_megabytes(os.getpid()):>10.1f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kernels", type=int, default=2000, help="to build, call and drop")
    parser.add_argument("--minutes", type=float, default=30, help="of tuning")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        os.environ["TENSORSCHED_CACHE_DIR"] = folder
        if options.kernels > 0:
            build_and_drop(options.kernels)
        if options.minutes > 0:
            keep_tuning(options.minutes * 60, Path(folder) / "log.jsonl")


if __name__ == "__main__":
    main()
