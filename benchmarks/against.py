"""Time this tree beside another commit, to show what a change costs.

Each version runs its own benchmarks' workers, untuned. The two take turns in short rounds, and
swap places in every round. A ratio above 1 means that this tree is slower.
"""

import argparse
import re
import statistics
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from threadpoolctl import threadpool_limits

from benchmarks.cases import CASES
from benchmarks.functions import FUNCTIONS
from benchmarks.models.zoo import MODELS
from benchmarks.process import ROOT, Worker, source_tree


class Subject(NamedTuple):
    """A worker's module and system, and what it is asked to prepare."""

    group: str
    name: str
    module: str
    system: str
    request: dict[str, Any]


def subjects(scratch: Path, models: Path | None) -> Iterator[Subject]:
    for name in CASES:
        request = {"case": name, "data": str(scratch / "case.npz"), "target": "cpu"}
        yield Subject("operator", name, "benchmarks.worker", "untuned", request)
    for name in FUNCTIONS:
        yield Subject("function", name, "benchmarks.graphs", "untuned", {"name": name})
    for group, system in ("onnx", "untuned"), ("pytorch", "torch.compile"):
        for name in MODELS:
            if models and (path := models.resolve() / f"{name}.onnx").exists():
                request = {"path": str(path), "answer": str(scratch / "answer.npy")}
                yield Subject(group, name, "benchmarks.models.worker", system, request)


def _asked(worker: Worker, request: str, **arguments: Any) -> dict[str, Any]:
    reply = worker.ask(request, **arguments)
    if "error" in reply:
        raise SystemExit(reply.get("trace") or reply["error"])
    return reply


def times_of(subject: Subject, trees: list[Path], rounds: int, cache: Path) -> list[list[float]]:
    """Each tree's seconds in each round."""
    if subject.group == "operator":
        operands = (case := CASES[subject.name]).operands()
        with threadpool_limits(1):  # so that this process leaves no threads spinning
            np.savez(subject.request["data"], reference=case.reference(operands), **operands)
    workers = [Worker(subject.system, cache, module=subject.module, root=tree) for tree in trees]
    times: list[list[float]] = [[] for _ in trees]
    try:
        for worker in workers:
            _asked(worker, "prepare", **subject.request)
        for turn in range(rounds):
            for n in (0, 1) if turn % 2 else (1, 0):
                times[n].append(_asked(workers[n], "time")["seconds"])
    finally:
        for worker in workers:
            worker.close()
    return times


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.against", description=__doc__)
    add = parser.add_argument
    add("old", help="a commit, or a folder that holds a source tree")
    add("--only", default="", metavar="REGEX", help="cases such as 'operator.conv' or '^onnx'")
    add("--models", type=Path, metavar="FOLDER", help="add what benchmarks.models.zoo wrote there")
    add("--rounds", type=int, default=30)
    arguments = parser.parse_args()
    ratios: dict[str, list[tuple[float, float]]] = {}
    print("| Case | Old, µs | New, µs | Ratio of the best rounds | Median ratio |")
    print("|---|--:|--:|--:|--:|")
    with tempfile.TemporaryDirectory() as temporary:
        scratch = Path(temporary)
        trees = [source_tree(arguments.old, scratch / "old"), ROOT]
        for subject in subjects(scratch, arguments.models):
            if re.search(arguments.only, name := f"{subject.group}.{subject.name}"):
                old, new = times_of(subject, trees, arguments.rounds, scratch / "cache")
                best, usual = min(new) / min(old), float(np.median(np.divide(new, old)))
                ratios.setdefault(subject.group, []).append((best, usual))
                times = f"{min(old) * 1e6:.1f} | {min(new) * 1e6:.1f}"
                print(f"| {name} | {times} | {best:.3f} | {usual:.3f} |", flush=True)
    for group, found in ratios.items():
        best, usual = map(statistics.geometric_mean, zip(*found, strict=True))
        print(f"| Geometric mean, {group} | | | {best:.3f} | {usual:.3f} |")


if __name__ == "__main__":
    main()
