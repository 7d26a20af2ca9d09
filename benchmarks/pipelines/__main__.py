"""Image pipelines beside Halide's two automatic schedulers, each system in a process of its own.

python -m benchmarks.pipelines [PIPELINE ...] [--tune SECONDS] [--keep FOLDER]

It needs `pip install halide`. A dash stands where a scheduler fails, or its result differs.
Adams2019 takes minutes to schedule the larger pipelines.
"""

import argparse
import statistics
import sys
import tempfile
from pathlib import Path

from benchmarks.pipelines import PIPELINES
from benchmarks.pipelines.worker import PEERS
from benchmarks.process import Worker
from benchmarks.worker import hopeless

ROUNDS = 7


def measured(name, systems, folder, **options):
    """Each system's best time, and how long it took to build."""
    workers = {x: Worker(x, folder / x, module="benchmarks.pipelines.worker") for x in systems}
    best, builds, reference = {}, {}, str(folder / f"{name}.npy")
    try:
        for system, worker in workers.items():
            reply = worker.ask("prepare", name=name, reference=reference, **options)
            if "error" in reply:
                print(name, system, " ".join(reply["error"].split())[:300], file=sys.stderr)
            else:
                best[system], builds[system] = worker.ask("time")["seconds"], reply["seconds"]
        for _ in range(ROUNDS - 1):
            for system in [
                each for each in best if each not in PEERS or each not in hopeless(best)
            ]:
                best[system] = min(best[system], workers[system].ask("time")["seconds"])
    finally:
        for worker in workers.values():
            worker.close()
    return best, builds


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pipelines", nargs="*", help=", ".join(PIPELINES))
    parser.add_argument("--tune", type=float, default=0, metavar="SECONDS")
    parser.add_argument("--target", default="cpu", help="ours; HL_TARGET names Halide's")
    parser.add_argument("--keep", metavar="FOLDER", help="saves Halide's schedules, or reuses them")
    parser.add_argument("--peers", nargs="+", default=PEERS, choices=PEERS)
    given = parser.parse_args()
    gains = {x: {} for x in ["untuned", "tuned"][: 1 + bool(given.tune)]}
    columns = [*PEERS, *gains, *(f"Speed-up, {x}" for x in gains), "Build, s"]
    print(f"| Pipeline | {' | '.join(columns)} |\n|---|" + "--:|" * len(columns))
    with tempfile.TemporaryDirectory() as scratch:
        for name in given.pipelines or PIPELINES:
            kept = str(Path(given.keep or scratch, name))
            options = {"seconds": given.tune, "target": given.target, "kept": kept}
            best, builds = measured(name, [*gains, *given.peers], Path(scratch), **options)
            cells = [f"{best[x] * 1e3:,.2f}" if x in best else "-" for x in (*PEERS, *gains)]
            for system, found in gains.items():
                found[name] = min(best[x] for x in PEERS if x in best) / best[system]
                cells.append(f"{found[name]:.2f}")
            print(f"| {name} | {' | '.join(cells)} | {builds['untuned']:.1f} |", flush=True)
    print("\nTimes are in ms.")
    for system, found in gains.items():
        score, worst = statistics.geometric_mean(found.values()), min(found, key=found.get)
        print(f"Score {score:.2f} {system}; the worst is {worst}, at {found[worst]:.2f}.")


if __name__ == "__main__":
    main()
