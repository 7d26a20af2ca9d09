"""How the time of an untuned build grows with the number of stages."""

import argparse
import os
import tempfile
import time
from collections.abc import Callable

import numpy as np

import tensorsched as ts
from benchmarks import report

SIZE = 16


def elementwise(x: ts.Tensor, n: int) -> ts.Tensor:
    """Is inlined."""
    return ts.compute(SIZE, lambda i: x[i] * 0.5 + n)


def stencil(x: ts.Tensor, n: int) -> ts.Tensor:
    """Inlining all of it would take a number of reads that grows with the chain."""
    return ts.compute(SIZE, lambda i: (x[i] + x[(i + 1) % SIZE]) * 0.25 + n)


def reduction(x: ts.Tensor, n: int) -> ts.Tensor:
    """Cannot be inlined."""
    k = ts.reduce_axis(SIZE)
    return ts.compute(SIZE, lambda i: ts.sum(x[i] + x[k], axis=k) / (4 * SIZE) + n)


CHAINS = {each.__name__: each for each in (elementwise, stencil, reduction)}


def seconds_to_build(link: Callable[[ts.Tensor, int], ts.Tensor], stages: int) -> float:
    """From the first declaration to the kernel. Each stage has a number of its own."""
    start = time.perf_counter()
    first = last = ts.placeholder(SIZE)
    for n in range(stages):
        last = link(last, n)
    kernel = ts.build(first, last, log=False)
    seconds = time.perf_counter() - start
    x = np.linspace(0, 1, SIZE, dtype=np.float32)
    np.testing.assert_allclose(kernel(x), ts.evaluate(first, last)(x), rtol=1e-4)
    return seconds


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.scaling", description=__doc__)
    parser.add_argument("--chains", nargs="+", choices=CHAINS, default=list(CHAINS))
    parser.add_argument("--stages", nargs="+", type=int, default=[200, 2000], metavar="N")
    arguments = parser.parse_args()
    if min(arguments.stages) < 1:
        parser.error("--stages must be at least 1")
    rows = []
    with tempfile.TemporaryDirectory() as cache:
        os.environ["TENSORSCHED_CACHE_DIR"] = cache
        ts.build([], ts.compute(1, lambda i: i), log=False)  # compiles the runtime, once
        for name in arguments.chains:
            for stages in dict.fromkeys(arguments.stages):
                seconds = seconds_to_build(CHAINS[name], stages)
                row = {"Chain": name, "Stages": str(stages), "Seconds": f"{seconds:.2f}"}
                rows.append(row | {"ms a stage": f"{seconds / stages * 1e3:.2f}"})
    print(f"{report.table(rows)}\n\n{report.hardware()}.")


if __name__ == "__main__":
    main()
