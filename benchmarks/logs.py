"""How the cost of a tuning log grows with its length: `python -m benchmarks.logs`."""

import argparse
import dataclasses
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import tensorsched as ts
from tensorsched import ops, records
from tensorsched.language.definition import Computation
from tensorsched.language.serial import to_json
from tensorsched.language.tensor import computation_of
from tensorsched.target import resolve_target

RECORDS_PER_RUN = 200


def matmul(n: int) -> Computation:
    a, b = ts.placeholder((n, n)), ts.placeholder((n, n))
    return computation_of([a, b], ops.matmul(a, b))


def write_log(path: Path, count: int) -> None:
    """Runs of different matmuls, with traces about as long as the tuner's."""
    target = resolve_target("cpu")
    for run in range(count // RECORDS_PER_RUN):
        first = records.Record.on(target, computation=to_json(matmul(64 + run)), trace=[])
        trials = [
            dataclasses.replace(
                first,
                times=[1e-4 * (1 + trial / 7)] * 5,
                knobs={f"knob{n}": trial for n in range(10)},
                trace=[["split", 0, step, trial] for step in range(20)],
            )
            for trial in range(RECORDS_PER_RUN)
        ]
        records.append(path, trials)


def seconds_of(action: Callable[[], object]) -> float:
    start = time.perf_counter()
    action()
    return time.perf_counter() - start


def measure(folder: Path, count: int) -> dict[str, float]:
    path, target, wanted = folder / "log.jsonl", resolve_target("cpu"), matmul(64)
    actions: dict[str, Callable[[], object]] = {
        "append": lambda: write_log(path, count),
        "find": lambda: records.find(wanted, target, path),
        "find again": lambda: records.find(wanted, target, path),
        "read": lambda: records.read(path),
        "merge": lambda: records.merge([path], folder / "merged.jsonl"),
        "prune": lambda: records.prune(path),
    }
    return {name: seconds_of(action) for name, action in actions.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("counts", nargs="*", type=int, default=[10_000, 100_000], metavar="RECORDS")
    for count in parser.parse_args().counts:
        with tempfile.TemporaryDirectory() as folder:
            times = measure(Path(folder), max(count, RECORDS_PER_RUN))
        print(
            f"{count:>9,} records:", ", ".join(f"{n} {s * 1e3:,.1f} ms" for n, s in times.items())
        )


if __name__ == "__main__":
    main()
