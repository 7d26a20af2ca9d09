"""Jitted functions beside NumPy and `jax.jit`, and what a graph costs to call and to compile.

python -m benchmarks.graphs [FUNCTION ...] [--rounds N] [--directions]
python -m benchmarks.graphs --overheads calls
"""

import argparse
import contextlib
import functools
import itertools
import math
import os
import statistics
import sys
import tempfile
import time
import timeit
from pathlib import Path

import numpy as np

from benchmarks import directions, functions
from benchmarks.families.base import aligned
from benchmarks.process import Worker
from benchmarks.replies import serve
from benchmarks.worker import median_seconds

PEERS = "numpy", "jax"
SYSTEMS = *PEERS, "untuned", "unfused"


def _mapped(change, value):
    if isinstance(value, dict):
        return {key: _mapped(change, each) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return type(value)(_mapped(change, each) for each in value)
    return value if isinstance(value, float) else change(value)


class Server:
    """One system's process."""

    def __init__(self, system):
        self.system = system

    def prepare(self, name):
        source = directions if name in directions.FUNCTIONS else functions
        function, arguments = source.FUNCTIONS[name], _mapped(aligned, source.arguments(name))
        wanted = function(np, *_mapped(np.float64, arguments))
        run = functools.partial(function, np)
        if self.system == "jax":
            import jax

            jitted = jax.jit(functools.partial(function, jax.numpy))
            arguments = _mapped(jax.device_put, arguments)

            def run(*given):
                return jax.block_until_ready(jitted(*given))
        elif self.system != "numpy":
            import tensorsched as ts

            run = ts.jit(run, log=False, passes={"fusion": self.system != "unfused"})
        self.call = functools.partial(run, *arguments)
        pairs = zip(self.call(), wanted, strict=True) if type(wanted) is tuple else None
        for found, right in pairs or [(self.call(), wanted)]:
            assert found.dtype == np.float32
            np.testing.assert_allclose(found, right, rtol=0, atol=1e-4 * np.abs(right).max())
        return {}

    def time(self):
        return {"seconds": median_seconds(self.call)}


def _asked(worker, request, **arguments):
    reply = worker.ask(request, **arguments)
    if "error" in reply:
        sys.exit(reply.get("trace", reply["error"]))
    return reply


def compare(names, rounds):
    """Each system in a process of its own, in short interleaved rounds of which the best counts."""
    print(f"{'µs':<26}" + "".join(f"{x:>10}" for x in (*SYSTEMS, "speed-up", "fusion")))
    ratios = []
    with tempfile.TemporaryDirectory() as cache, contextlib.ExitStack() as stack:
        workers = {each: Worker(each, Path(cache), module="benchmarks.graphs") for each in SYSTEMS}
        for worker in workers.values():
            stack.callback(worker.close)
        for name in names:
            for worker in workers.values():
                _asked(worker, "prepare", name=name)
            best = dict.fromkeys(SYSTEMS, math.inf)
            for _ in range(rounds):
                for system, worker in workers.items():
                    best[system] = min(best[system], _asked(worker, "time")["seconds"])
            ratios.append(min(best[peer] for peer in PEERS) / best["untuned"])
            times = "".join(f"{seconds * 1e6:10.0f}" for seconds in best.values())
            gain = best["unfused"] / best["untuned"]
            print(f"{name:<26}{times}{ratios[-1]:10.2f}{gain:10.2f}", flush=True)
    print(f"geometric mean of the speed-ups: {statistics.geometric_mean(ratios):.2f}")


def network(layers, distinct):
    """Ten operators a layer: a product, a layer norm and an activation."""
    widths = [64 + 8 * n * distinct for n in range(layers + 1)]
    weights = [np.ones(shape, "float32") for shape in itertools.pairwise(widths)]

    def function(x, weights):
        for w in weights:
            x = x @ w + 1
            x = x - x.mean(-1, keepdims=True)
            x = np.tanh(x / np.sqrt((x * x).mean(-1, keepdims=True) + 1e-5))
        return x

    return function, [np.ones((32, widths[0]), "float32"), weights]


def memory_of_blocks(fusion):
    """Of three transformer blocks: the bytes planned for what passes between loop nests, the most
    of that which is live at once, and the whole arena with the kernels' own scratch."""
    import tensorsched as ts
    from tensorsched.codegen import arena
    from tensorsched.graph.link import Linked

    def model(x, weights):
        for _ in range(3):
            x = functions.transformer_block(np, x, weights)
        return x

    jitted = ts.jit(model, log=False, passes={"fusion": fusion})
    (part,) = jitted.graph(*functions.arguments("transformer_block"))._parts
    linked = Linked(part.graph, part.kernels, part.target, False)
    sequence = linked.sequence(part.module.calls.parts)
    temporaries, overwrites = set(sequence.program.temporaries), sequence.overwrites
    steps = [[b for b in step.buffers if b in temporaries] for step in sequence.run]
    live = max(
        sum(b.bytes for b in set().union(*steps[: n + 1]) & set().union(*steps[n:]))
        for n in range(len(steps))
    )
    whole = part.module.arena_bytes + part.target.threads * part.module.thread_bytes
    return arena.place(steps, overwrites)[1], live, whole


def calls():
    import tensorsched as ts

    x, a = np.zeros(4, "float32"), ts.placeholder(4)
    cases = {
        "a bare kernel": (ts.build([a], ts.compute(4, lambda i: a[i] + 1), log=False), x),
        "one array": (ts.jit(lambda a: a + 1), x),
        "three arrays and a number": (ts.jit(lambda a, b, c, d: a * b + c * d), x, x, x, 0.5),
        "a dict in and out": (ts.jit(lambda p: {"y": p["w"] + p["b"]}), {"w": x, "b": x}),
    }
    best = dict.fromkeys(cases, math.inf)
    for _ in range(200):
        for label, call in cases.items():
            best[label] = min(
                best[label], timeit.timeit(functools.partial(*call), number=500) / 500
            )
    for label, seconds in best.items():
        print(f"a call with {label}: {seconds * 1e6:.2f} µs")


def memory():
    for fusion in True, False:
        planned, live, whole = (size >> 10 for size in memory_of_blocks(fusion))
        print(f"fusion={fusion}: {planned} KiB planned for {live} live; {whole} with scratch")


def compiling(distinct=False):
    import tensorsched as ts

    ts.jit(np.negative)(np.zeros(1))  # which loads the runtime
    for layers in 10, 100:
        function, arguments = network(layers, distinct)
        seconds = []
        for _ in "cold", "cached":
            start = time.perf_counter()
            ts.jit(function, log=False)(*arguments)
            seconds.append(time.perf_counter() - start)
        print(f"{10 * layers} operators: {seconds[0]:.2f} s, and {seconds[1]:.2f} s from the cache")


OVERHEADS = {
    "calls": calls,
    "memory": memory,
    "equal-layers": compiling,
    "distinct-layers": functools.partial(compiling, distinct=True),
}


def main():
    if sys.argv[1:2] and sys.argv[1] in SYSTEMS:
        return serve(Server(sys.argv[1]))
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("names", nargs="*", metavar="FUNCTION", help=", ".join(functions.FUNCTIONS))
    parser.add_argument("--rounds", type=int, default=20)
    parser.add_argument("--directions", action="store_true", help="the list in directions.py")
    parser.add_argument("--overheads", choices=OVERHEADS)
    options = parser.parse_args()
    if not options.overheads:
        source = directions if options.directions else functions
        return compare(options.names or source.FUNCTIONS, options.rounds)
    with tempfile.TemporaryDirectory() as os.environ["TENSORSCHED_CACHE_DIR"]:
        return OVERHEADS[options.overheads]()


if __name__ == "__main__":
    main()
