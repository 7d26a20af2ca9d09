"""Programs with loops and writes beside NumPy and Numba, each system in a process of its own.

python -m benchmarks.programs [PROGRAM ...]

All run the same source. A dash stands where Numba cannot compile it, or gives another result.
"""

import argparse
import sys

from benchmarks.catalogs import score_of, started
from benchmarks.programs import PROGRAMS
from benchmarks.programs.worker import SYSTEMS
from benchmarks.worker import hopeless

ROUNDS = 5
OURS = "tensorsched"


def measured(name, workers, folder):
    """Each system's best time, and our time to the first answer."""
    best, first = {}, {}
    for system, worker in workers.items():
        reply = worker.ask("prepare", name=name, reference=str(folder / f"{name}.npz"))
        if "error" in reply:
            print(f"{name}, {system}: {' '.join(reply['error'].split())[:150]}", file=sys.stderr)
        else:
            best[system], first[system] = worker.ask("time")["seconds"], reply["seconds"]
    for _ in range(ROUNDS - 1):
        for system in [each for each in best if each == OURS or each not in hopeless(best)]:
            best[system] = min(best[system], workers[system].ask("time")["seconds"])
    return best, first[OURS]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("programs", nargs="*", help=", ".join(PROGRAMS))
    names, gains = parser.parse_args().programs or PROGRAMS, {}
    print(f"| Program | {' | '.join(SYSTEMS)} | Speed-up | First answer, s |")
    print("|---|" + "--:|" * (len(SYSTEMS) + 2))
    with started(SYSTEMS, "benchmarks.programs.worker") as (workers, folder):
        for name in names:
            best, first = measured(name, workers, folder)
            gains[name] = min(best[x] for x in best if x != OURS) / best[OURS]
            times = " | ".join(f"{best[x] * 1e3:,.2f}" if x in best else "-" for x in SYSTEMS)
            print(f"| {name} | {times} | {gains[name]:.2f} | {first:.1f} |", flush=True)
    print(f"\nTimes are in ms. {score_of(gains)}")


if __name__ == "__main__":
    main()
