"""`python -m benchmarks.models.quantized`: speed, error and memory on quantised and 16-bit files.

Each system runs the same file in a process of its own, in interleaved rounds. An error is the root
mean square of the difference from the float32 model's answer, over that of the answer.
"""

import argparse
import statistics
import tempfile
from pathlib import Path
from typing import NamedTuple

import numpy as np

from benchmarks.models.conversions import CONVERSIONS, source_of
from benchmarks.models.processes import FOLDER, WORKER, answered, model_file, start
from benchmarks.models.worker import onnxruntime_call
from benchmarks.process import Worker

SYSTEMS = {"onnxruntime": "ONNX Runtime", "openvino": "OpenVINO", "untuned": "Untuned"}
OURS = "untuned"


class Result(NamedTuple):
    seconds: float
    error: float
    peak_bytes: int | None


def race(
    path: Path, exact: np.ndarray, cache: Path, rounds: int, with_memory: bool
) -> dict[str, Result]:
    workers = {system: Worker(system, cache, module=WORKER) for system in SYSTEMS}
    errors, times = {}, {system: list[float]() for system in SYSTEMS}
    try:
        for system, worker in workers.items():
            with tempfile.NamedTemporaryFile(suffix=".npy") as answer:
                answered(worker.ask("prepare", path=str(path), answer=answer.name))
                errors[system] = np.linalg.norm(np.load(answer.name) - exact) / np.linalg.norm(
                    exact
                )
        for _ in range(rounds):
            for system, worker in workers.items():
                times[system].append(answered(worker.ask("time"))["seconds"])
    finally:
        for worker in workers.values():
            worker.close()
    peaks = {each: start(each, path, str(cache))[1] for each in SYSTEMS if with_memory}
    return {each: Result(min(times[each]), errors[each], peaks.get(each)) for each in SYSTEMS}


def cell(result: Result) -> str:
    memory = f", {result.peak_bytes / 1e6:.0f} MB" if result.peak_bytes else ""
    return f"{result.seconds * 1e3:.2f} ms, {result.error:.2%}{memory}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", nargs="*", default=[*CONVERSIONS][:5], help=", ".join(CONVERSIONS))
    parser.add_argument("--folder", type=Path, default=FOLDER)
    parser.add_argument("--rounds", type=int, default=20)
    parser.add_argument("--memory", action="store_true", help="also the peak of a cached start")
    parser.add_argument("--cache", type=Path, help="keep compiled kernels here between runs")
    args = parser.parse_args()
    folder, speed_ups = args.folder.resolve(), []
    print(f"| File | {' | '.join(SYSTEMS.values())} | Speed-up |\n|---|--:|--:|--:|--:|")
    for name in args.files:
        path = model_file(name, folder, "benchmarks.models.conversions")
        with np.load(path.with_suffix(".npz")) as inputs:
            exact = onnxruntime_call(source_of(name, folder), dict(inputs))()
        with tempfile.TemporaryDirectory() as scratch:
            results = race(path, exact, args.cache or Path(scratch), args.rounds, args.memory)
        best = min(result.seconds for system, result in results.items() if system != OURS)
        speed_ups.append(best / results[OURS].seconds)
        cells = " | ".join(map(cell, results.values()))
        print(f"| {name} | {cells} | {speed_ups[-1]:.2f} |", flush=True)
    print(f"| Geometric mean | | | | {statistics.geometric_mean(speed_ups):.2f} |")


if __name__ == "__main__":
    main()
