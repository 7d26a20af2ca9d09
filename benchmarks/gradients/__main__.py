"""Training and fitting steps beside `jax.jit` of `jax.value_and_grad`, each in its own process.

python -m benchmarks.gradients [STEP ...]

Both run the same loss, and then plain gradient descent. JAX's parameters are donated.
"""

import argparse

from benchmarks.catalogs import score_of, started
from benchmarks.gradients import STEPS
from benchmarks.gradients.worker import SYSTEMS

ROUNDS = 5


def measured(name, workers, folder):
    """Each system's best time, and its time to the first answer."""
    first = []
    for system, worker in workers.items():
        reply = worker.ask("prepare", name=name, reference=str(folder / f"{name}.npz"))
        if "error" in reply:
            raise SystemExit(f"{name}, {system}: {reply.get('trace', reply['error'])}")
        first.append(reply["seconds"])
    rounds = [[x.ask("time")["seconds"] for x in workers.values()] for _ in range(ROUNDS)]
    return [min(times) for times in zip(*rounds, strict=True)], first


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("steps", nargs="*", help=", ".join(STEPS))
    names, gains = parser.parse_args().steps or STEPS, {}
    print("| Step | JAX, ms | tensorsched, ms | Speed-up | First answer, s: JAX | tensorsched |")
    print("|---|" + "--:|" * 5)
    with started(SYSTEMS, "benchmarks.gradients.worker") as (workers, folder):
        for name in names:
            (theirs, ours), first = measured(name, workers, folder)
            gains[name] = theirs / ours
            times = f"{theirs * 1e3:.3g} | {ours * 1e3:.3g} | {gains[name]:.2f}"
            print(f"| {name} | {times} | {first[0]:.1f} | {first[1]:.1f} |", flush=True)
    print(f"\n{score_of(gains)}")


if __name__ == "__main__":
    main()
