"""`python -m benchmarks.models`: each system in a process of its own, in interleaved rounds."""

import argparse
import statistics
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from autotune.measure.machine import multiply_add_peak
from benchmarks.models.processes import FOLDER, WORKER, answered, model_file, start
from benchmarks.models.zoo import MODELS
from benchmarks.process import Worker

REFERENCE = "onnxruntime"
# The last four are ours, and all but "tuned" use no records.
SYSTEMS = {
    REFERENCE: "ONNX Runtime",
    "torch": "PyTorch",
    "inductor": "Inductor",
    "untuned": "Untuned",
    "tuned": "Tuned",
    "torch.compile": "Through PyTorch",
    "winograd": "Winograd",
}
TIMES = "\N{MULTIPLICATION SIGN}"
TOLERANCE = 1e-4


class Race(NamedTuple):
    """`errors` are the largest difference from the reference, over its largest value."""

    rounds: dict[str, list[float]]
    errors: dict[str, float]
    least_seconds: float  # the model's arithmetic at the best peak between the rounds


def race(path: Path, systems: list[str], rounds: int, tuning: dict[str, Any]) -> Race:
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
            flops = answered(workers["untuned"].ask("flops", path=str(path)))["flops"]
            times, peak = {system: list[float]() for system in systems}, 0.0
            for _ in range(rounds):
                peak = max(peak, multiply_add_peak("cpu"))
                for system, worker in workers.items():
                    times[system].append(answered(worker.ask("time"))["seconds"])
        finally:
            for worker in workers.values():
                worker.close()
    return Race(times, errors, flops / peak)


def print_starts(paths: list[Path]) -> None:
    print("\n| Model | Cold | Cached | ONNX Runtime |\n|---|--:|--:|--:|")
    for path in paths:
        with tempfile.TemporaryDirectory() as cache:
            runs = [start(system, path, cache) for system in ("untuned", "untuned", REFERENCE)]
        cells = [f"{seconds:.1f} s, {peak / 1e6:.0f} MB" for seconds, peak in runs]
        print(f"| {path.stem} | {' | '.join(cells)} |", flush=True)


def print_times(races: dict[str, Race], systems: list[str]) -> None:
    def table(title: str, cell: Callable[[Race, str], str]) -> None:
        print(f"\n{title}\n\n| Model | {' | '.join(SYSTEMS[each] for each in systems)} |")
        print(f"|---|{'--:|' * len(systems)}")
        for name, result in races.items():
            print(f"| {name} | {' | '.join(cell(result, each) for each in systems)} |")

    def speed_up(result: Race, system: str) -> float:
        return min(result.rounds[REFERENCE]) / min(result.rounds[system])

    def usual(result: Race, system: str) -> float:
        return float(np.median(np.divide(result.rounds[REFERENCE], result.rounds[system])))

    table(
        "The best round in ms, and its speed-up",
        lambda r, s: f"{min(r.rounds[s]) * 1e3:.1f} ({speed_up(r, s):.2f}{TIMES})",
    )
    means = (statistics.geometric_mean(speed_up(r, s) for r in races.values()) for s in systems)
    print(f"| Geometric mean | {' | '.join(f'{mean:.2f}{TIMES}' for mean in means)} |")
    table("The median of the rounds' speed-ups", lambda r, s: f"{usual(r, s):.2f}")
    table("Share of the peak", lambda r, s: f"{r.least_seconds / min(r.rounds[s]):.0%}")
    table("Error", lambda r, s: f"{r.errors[s]:.0e}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=[*MODELS][:3], help=", ".join(MODELS))
    parser.add_argument("--folder", type=Path, default=FOLDER)
    parser.add_argument("--systems", nargs="*", choices=SYSTEMS, default=[*SYSTEMS])
    parser.add_argument("--rounds", type=int, default=30)
    parser.add_argument("--tune", type=float, default=0, help="seconds for each model")
    parser.add_argument("--log", type=Path, help="where tuning writes, or records to use")
    parser.add_argument("--start", action="store_true", help="first answers and memory instead")
    args = parser.parse_args()
    paths = [model_file(name, args.folder.resolve()) for name in args.models]
    if args.start:
        print_starts(paths)
        return
    wanted = {REFERENCE, "untuned", *args.systems} - (set() if args.tune or args.log else {"tuned"})
    with tempfile.TemporaryDirectory() as scratch:
        log = args.log.resolve() if args.log else Path(scratch, "log.jsonl")
        systems = [each for each in SYSTEMS if each in wanted]
        tuning = {"log": str(log), "tune": args.tune}
        print_times(
            {path.stem: race(path, systems, args.rounds, tuning) for path in paths}, systems
        )


main()
