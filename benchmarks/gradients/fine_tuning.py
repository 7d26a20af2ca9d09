"""Fine-tunes MiniLM through `torch.compile`, beside eager PyTorch and Inductor.

python -m benchmarks.gradients.fine_tuning [SYSTEM ...]

Each system has its own process, and they take their steps in turns. A step is the forward pass, the
backward pass and a fused AdamW, with dropout off. Memory is the process's peak, compiling included.
"""

import argparse
import statistics
from pathlib import Path

from benchmarks.catalogs import started

STEPS = 20
# By the names under which they get the peers' settings.
SYSTEMS = {"torch": "eager", "inductor": "Inductor", "tensorsched": "tensorsched"}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("systems", nargs="*", help=", ".join(SYSTEMS))
    parser.add_argument("--cache", type=Path, help="a folder that keeps our compiled code")
    options = parser.parse_args()
    steps = {system: [] for system in options.systems or SYSTEMS}
    with started(steps, "benchmarks.gradients.fine_tuning_worker", options.cache) as (workers, _):
        for _ in range(STEPS):
            for system, worker in workers.items():
                if "error" in (reply := worker.ask("step")):
                    raise SystemExit(f"{system}: {reply.get('trace', reply['error'])}")
                steps[system].append(reply)
    print("| System | A step, ms | Peak memory, MB | First step, s | Last loss | Largest gap |")
    print("|---|" + "--:|" * 5)
    for system, own in steps.items():
        pairs = zip(own, next(iter(steps.values())), strict=True)
        gap = max(abs(a["loss"] - b["loss"]) for a, b in pairs)
        usual, last = statistics.median(each["seconds"] for each in own[2:]), own[-1]
        costs = f"{usual * 1e3:.0f} | {last['megabytes']:.0f} | {own[0]['seconds']:.1f}"
        print(f"| {SYSTEMS[system]} | {costs} | {last['loss']:.5f} | {gap:.1e} |")


if __name__ == "__main__":
    main()
