"""Trains the cost model: `python -m autotune.training FOLDER`.

It compiles schedules of random programs, times them, and fits the model to their times. FOLDER
keeps the work, so the command goes on where it stopped.
"""

import argparse
import contextlib
import math
import sys
import time
from collections.abc import Iterable, Iterator
from pathlib import Path

from autotune.cost_model.model import SHIPPED, CostModel
from autotune.training.samples import Builders, Sample, compile_sample, time_sample
from tensorsched.errors import Error

STEPS = "compile", "time", "fit"


def parser() -> argparse.ArgumentParser:
    made = argparse.ArgumentParser("python -m autotune.training", description=__doc__)
    made.add_argument("folder", type=Path)
    made.add_argument("--programs", type=int, default=300, metavar="N")
    made.add_argument(
        "--targets", nargs="+", default=["cpu"], metavar="TARGET", help="programs take turns"
    )
    made.add_argument("--steps", nargs="+", default=STEPS, choices=STEPS)
    made.add_argument(
        "--seconds", type=float, default=math.inf, metavar="S", help="start no program after this"
    )
    made.add_argument(
        "--output", type=Path, default=SHIPPED, metavar="FILE", help="by default, the model in use"
    )
    made.add_argument(
        "--refine", action="store_true", help="add to the model in use, which keeps what it knows"
    )
    return made


def train(options: argparse.Namespace) -> None:
    options.folder.mkdir(parents=True, exist_ok=True)
    paths = {seed: options.folder / f"{seed}.json" for seed in range(options.programs)}
    end = time.monotonic() + options.seconds

    def in_time(step: str, seeds: Iterable[int]) -> Iterator[int]:
        for seed in seeds if step in options.steps else ():
            if time.monotonic() > end:
                sys.exit(f"Time is up, before the step {step!r} of program {seed}. Run it again.")
            yield seed

    with contextlib.closing(Builders()) as builders:
        for seed in in_time("compile", (n for n, path in paths.items() if not path.exists())):
            target = options.targets[seed % len(options.targets)]
            compile_sample(seed, target, paths[seed], builders)
    found = {seed: path for seed, path in paths.items() if path.exists()}
    for seed in in_time("time", (n for n, path in found.items() if not Sample.read(path).seconds)):
        time_sample(paths[seed])
    if "fit" in options.steps:
        from autotune.training.fitting import fit  # scikit-learn takes a second to import.

        samples = [sample for sample in map(Sample.read, found.values()) if sample.seconds]
        if not samples:
            raise Error("no program has been timed. Run the steps compile and time first.")
        start = CostModel.load(SHIPPED) if options.refine else None
        fit([(each.features(), each.seconds) for each in samples], start).save(options.output)
        programs = f"{len(samples):,} program{'s' * (len(samples) > 1)}"
        count = sum(len(each.seconds) for each in samples)
        print(f"Fitted {options.output} to {count:,} schedules of {programs}.")


if __name__ == "__main__":
    try:
        train(parser().parse_args())
    except (Error, OSError) as error:
        sys.exit(str(error))
