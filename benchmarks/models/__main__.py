"""`python -m benchmarks.models`: each system in a process of its own, in interleaved rounds."""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.models.zoo import MODELS
from benchmarks.process import ROOT, Worker

REFERENCE = "onnxruntime"
# "torch.compile" is ours too, through PyTorch and untuned.
SYSTEMS = (REFERENCE, "torch", "inductor", "torch.compile", "untuned", "tuned")
WORKER = "benchmarks.models.worker"
TOLERANCE = 1e-4


def model_file(name: str, folder: Path) -> Path:
    if not (folder / f"{name}.npz").exists():
        command = [sys.executable, "-m", "benchmarks.models.zoo", str(folder), name]
        subprocess.run(command, cwd=ROOT, check=True)
    return folder / f"{name}.onnx"


def answered(reply: dict[str, Any]) -> dict[str, Any]:
    if "error" in reply:
        raise SystemExit(reply.get("trace") or reply["error"])
    return reply


def race(path: Path, systems: list[str], rounds: int, tuning: dict[str, Any]) -> dict[str, Any]:
    """Each system's rounds, and its largest error as a share of the reference's largest value."""
    with tempfile.TemporaryDirectory() as scratch:
        workers = {each: Worker(each, Path(scratch, each), module=WORKER) for each in systems}
        try:
            errors, answer = {}, Path(scratch, "answer.npy")
            for system, worker in workers.items():
                options = tuning if system == "tuned" else {}
                answered(worker.ask("prepare", path=str(path), answer=str(answer), **options))
                if system == REFERENCE:
                    reference = np.load(answer)
                errors[system] = np.abs(np.load(answer) - reference).max() / np.abs(reference).max()
                if not errors[system] <= TOLERANCE:
                    raise SystemExit(f"{system} is off by {errors[system]:.1e} on {path.stem}")
            times = [
                {system: answered(each.ask("time"))["seconds"] for system, each in workers.items()}
                for _ in range(rounds)
            ]
        finally:
            for worker in workers.values():
                worker.close()
    return {each: ([row[each] for row in times], errors[each]) for each in systems}


def start(system: str, path: Path, cache: str) -> tuple[float, int]:
    """Seconds from starting a process to its first answer, and its peak memory."""
    began = time.time()
    command = [sys.executable, "-m", WORKER, system, str(path)]
    environment = os.environ | {"TENSORSCHED_CACHE_DIR": cache}
    facts = json.loads(subprocess.check_output(command, cwd=ROOT, env=environment))
    return facts["answered"] - began, facts["peak_bytes"]


def print_starts(paths: list[Path]) -> None:
    print("\n| Model | Cold | Cached | ONNX Runtime |\n|---|--:|--:|--:|")
    for path in paths:
        with tempfile.TemporaryDirectory() as cache:
            runs = [start(system, path, cache) for system in ("untuned", "untuned", REFERENCE)]
        cells = [f"{seconds:.1f} s, {peak / 1e6:.0f} MB" for seconds, peak in runs]
        print(f"| {path.stem} | {' | '.join(cells)} |", flush=True)


def print_times(paths: list[Path], systems: list[str], rounds: int, tuning: dict[str, Any]) -> None:
    print("Best round in ms (speed-up over ONNX Runtime; its median over the rounds), error")
    print(f"| Model | {' | '.join(systems)} |\n|---|{'--:|' * len(systems)}")
    speed_ups = {system: list[float]() for system in systems}
    for path in paths:
        results, cells = race(path, systems, rounds, tuning), []
        theirs = np.array(results[REFERENCE][0])
        for system, (times, error) in results.items():
            speed_ups[system].append(best := theirs.min() / min(times))
            usual = np.median(theirs / times)
            cells.append(f"{min(times) * 1e3:.1f} ({best:.2f}; {usual:.2f}), {error:.0e}")
        print(f"| {path.stem} | {' | '.join(cells)} |", flush=True)
    means = [f"{statistics.geometric_mean(speed_ups[each]):.2f}" for each in systems]
    print(f"| geometric mean | {' | '.join(means)} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=[*MODELS][:3], help=", ".join(MODELS))
    parser.add_argument("--folder", type=Path, default=Path.home() / ".cache/tensorsched-models")
    parser.add_argument("--systems", nargs="*", choices=SYSTEMS, default=SYSTEMS)
    parser.add_argument("--rounds", type=int, default=20)
    parser.add_argument("--tune", type=float, default=0, help="seconds for each model")
    parser.add_argument("--log", type=Path, help="where tuning writes, or records to use")
    parser.add_argument("--start", action="store_true", help="first answers and memory instead")
    args = parser.parse_args()
    paths = [model_file(name, args.folder.resolve()) for name in args.models]
    if args.start:
        print_starts(paths)
        return
    wanted = {REFERENCE, *args.systems} - (set() if args.tune or args.log else {"tuned"})
    with tempfile.TemporaryDirectory() as scratch:
        log = args.log.resolve() if args.log else Path(scratch, "log.jsonl")
        systems = [each for each in SYSTEMS if each in wanted]
        print_times(paths, systems, args.rounds, {"log": str(log), "tune": args.tune})


main()
