"""Trials a second against the number of Dask workers: `python -m benchmarks.cluster`.

MEASUREMENT TIMES ARE SIMULATED. Each worker stands for a machine of its own, and sleeps where it
would compile, check and time. All else is real: the scheduler, the worker processes, the messages,
and the client's search, models, study and log. `--real` shows how long a real trial takes.
"""

import argparse
import contextlib
import importlib
import json
import os
import tempfile
import threading
import time
import zlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import autotune
from autotune.cluster import Cluster, agent, connect, wire
from autotune.measure import Outcome
from benchmarks.cases import CASES
from benchmarks.loopback import Loopback
from tensorsched.builder import compile_module
from tensorsched.language.tensor import computation_of
from tensorsched.runtime.cache import encode_module
from tensorsched.sketch import derive
from tensorsched.target import resolve_target

BUILD_SHARE = 0.8  # of a real trial
MOST_TRIALS = 1000
# A worker's watching of itself is nothing to a machine of its own, but here 16 share one.
UNWATCHED = {
    "DASK_DISTRIBUTED__WORKER__PROFILE__ENABLED": "False",
    "DASK_DISTRIBUTED__ADMIN__TICK__INTERVAL": "1s",
    "DASK_DISTRIBUTED__ADMIN__SYSTEM_MONITOR__INTERVAL": "5s",
}


def chance(value: object) -> float:
    return zlib.crc32(repr(value).encode()) / 2**32


class SimulatedSession:
    """A trial takes from half to one and a half times the mean. Every module is the untuned one."""

    def __init__(self, **_: object) -> None:
        self.turn, self.used = threading.Lock(), time.monotonic()
        folder = Path(os.environ["TMPDIR"])
        self._mean = float((folder / "trial_seconds").read_text())
        self._module = (folder / "module").read_bytes()

    def measure(self, traces: Sequence[str], rival: dict[str, Any] | None) -> object:
        outcomes = []
        for trace in traces:
            time.sleep(self._mean * (0.5 + chance(trace)))
            own = self._call_seconds(trace)
            ratio = own / rival["times"][0] if rival else 1
            outcome = Outcome(trace, "ok", [own] * 3, ratio, self._module, BUILD_SHARE * self._mean)
            outcomes.append(wire.outcome_to_json(outcome))
        self.used = time.monotonic()
        return outcomes

    def compare(self, finalists: Sequence[dict[str, Any]], seconds: float) -> object:
        return [each["times"] for each in finalists]

    def limits(self) -> object:
        return {}

    def close(self) -> None:
        self._module = b""

    def _call_seconds(self, trace: str) -> float:
        """Each step adds its own cost, so there is something to learn and the best keeps moving."""
        steps = json.loads(trace)
        return 0.001 * (0.1 + sum(map(chance, steps)) / len(steps))


def dask_setup(worker: object) -> None:
    """Dask calls this in a worker that has this module as its `--preload`."""
    agent.Session = SimulatedSession


def run(cluster: Cluster, case: str, trials: int, log: Path) -> tuple[float, float]:
    """Trials a second, from the call to the last trial, and the client's processor time a trial."""
    reports: list[autotune.Progress] = []
    declared, start = CASES[case].declare(), time.process_time()
    autotune.tune(*declared, trials=trials, log=log, cluster=cluster, progress=reports.append)
    last = reports[-2]  # The very last is the final's.
    return last.trials / last.elapsed, (time.process_time() - start) / last.trials


def untuned_module(case: str) -> bytes:
    (inputs, output), target = CASES[case].declare(), resolve_target("cpu")
    schedule, _ = derive(output, target)
    return encode_module(compile_module(computation_of(inputs, output), schedule, target))


def grow(loopback: Loopback, cluster: Cluster, count: int, *options: str) -> None:
    for _ in range(count - len(cluster.devices())):
        loopback.worker(*options, **UNWATCHED)
    while len(cluster.devices()) < count:
        time.sleep(0.2)


def real(loopback: Loopback, cluster: Cluster, case: str) -> None:
    grow(loopback, cluster, 1)
    run(cluster, case, 2, loopback.folder / "warm-up.jsonl")
    rate, _ = run(cluster, case, 40, loopback.folder / "real.jsonl")
    print(f"{case}: a real trial takes {1 / rate:.2f} s on one worker with one thread")


def simulated(loopback: Loopback, cluster: Cluster, options: argparse.Namespace) -> None:
    (loopback.folder / "module").write_bytes(untuned_module(options.case))
    print(f"{options.case}, with SIMULATED measurement times\n")
    print(
        "| Trial | Workers | Trials a second | Of linear growth | Of the ideal | Client a trial |"
    )
    print("|--:|--:|--:|--:|--:|--:|")
    first: dict[float, float] = {}
    for count in sorted(options.workers):
        grow(loopback, cluster, count, "--preload", "benchmarks.cluster")
        for mean in options.trial_seconds:
            (loopback.folder / "trial_seconds").write_text(str(mean))
            log = loopback.folder / f"{count}-{mean}.jsonl"
            trials = min(round(count * options.seconds / mean), MOST_TRIALS)
            rate, cost = run(cluster, options.case, trials, log)
            linear = rate / count / first.setdefault(mean, rate / count)
            shares = f"{linear:.2f} | {rate * mean / count:.2f}"
            print(
                f"| {mean} s | {count} | {rate:.1f} | {shares} | {cost * 1e3:.0f} ms |", flush=True
            )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--case", default="conv_56", choices=CASES, metavar="CASE")
    parser.add_argument("--workers", type=int, nargs="+", default=[1, 2, 4, 8, 16])
    parser.add_argument("--trial-seconds", type=float, nargs="+", default=[0.23])
    parser.add_argument("--seconds", type=float, default=10, help="of trials for each worker")
    parser.add_argument("--real", action="store_true", help="time real trials on one worker")
    options = parser.parse_args()
    for name in "optuna", "sklearn.tree":  # The first run would pay for these alone.
        importlib.import_module(name)
    with (
        tempfile.TemporaryDirectory() as folder,
        contextlib.closing(Loopback(Path(folder))) as loopback,
        connect(loopback.address) as cluster,
    ):
        if options.real:
            real(loopback, cluster, options.case)
        else:
            simulated(loopback, cluster, options)


if __name__ == "__main__":
    main()
