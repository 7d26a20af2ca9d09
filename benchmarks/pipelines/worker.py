"""One system's process, which builds a pipeline and times it."""

import functools
import sys
import time

import numpy as np

import tensorsched as ts
from benchmarks.pipelines import PIPELINES
from benchmarks.pipelines.catalog import arguments, check
from benchmarks.replies import serve
from benchmarks.worker import fastest_of, median_seconds
from tensorsched.system import usable_cores

PEERS = "Adams2019", "Mullapudi2016"


def aligned(array):
    """A copy that starts at a cache line, as a Halide buffer or one of our results would."""
    space = np.empty(array.nbytes + 64, np.uint8)
    copy = np.ndarray(array.shape, array.dtype, space, -space.ctypes.data % 64)
    copy[...] = array
    return copy


class Runner:
    def __init__(self, system):
        self._system = system

    def prepare(self, name, reference, seconds, target, kept):
        """The first system writes its result to the file `reference`, for the others to match."""
        declare, size = PIPELINES[name]
        inputs, output = declare(*size)
        arrays = [*map(aligned, arguments(inputs))]
        result, start = aligned(np.zeros(output.shape, output.dtype)), time.perf_counter()
        if self._system in PEERS:
            from benchmarks.pipelines.halide_peer import calls

            ways = calls(inputs, output, [*arrays, result], self._system, usable_cores(), kept)
            self._call = ways[fastest_of(ways)]
        else:
            if self._system == "tuned":
                import autotune

                kernel = autotune.tune(
                    inputs,
                    output,
                    target=target,
                    seconds=seconds,
                    log=False,
                    example=arrays,
                    seed=0,
                ).kernel
            else:
                kernel = ts.build(inputs, output, target=target, log=False)
            self._call = functools.partial(kernel, *arrays, out=result)
        self._call()
        elapsed = time.perf_counter() - start
        try:
            with open(reference, "xb") as file:
                np.save(file, result)
        except FileExistsError:
            check(result, np.load(reference))
        return {"seconds": elapsed}

    def time(self):
        return {"seconds": median_seconds(self._call)}


if __name__ == "__main__":
    serve(Runner(sys.argv[1]))
