"""Jitted functions beside NumPy and `jax.jit`, and what a graph costs to call and to compile.

python -m benchmarks.graphs [FUNCTION ...] [--rounds N]
python -m benchmarks.graphs --overheads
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

from benchmarks import functions
from benchmarks.families.base import aligned
from benchmarks.process import Worker
from benchmarks.worker import median_seconds, serve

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
        function, arguments = functions.FUNCTIONS[name], _mapped(aligned, functions.arguments(name))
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
    print(f"{'µs':<20}" + "".join(f"{x:>10}" for x in (*SYSTEMS, "speed-up", "fusion")))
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
            print(f"{name:<20}{times}{ratios[-1]:10.2f}{gain:10.2f}", flush=True)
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


def overheads():
    import tensorsched as ts

    def per_call(function, *arguments):
        call = functools.partial(function, *arguments)
        return min(timeit.repeat(call, number=2000, repeat=25)) / 2000 * 1e6

    x, a = np.zeros(4, "float32"), ts.placeholder(4)
    bare = per_call(ts.build([a], ts.compute(4, lambda i: a[i] + 1), log=False), x)
    print(f"a call of a bare kernel: {bare:.2f} µs; a jitted one adds, with")
    for label, function, arguments in (
        ("one array", lambda a: a + 1, [x]),
        ("three arrays and a number", lambda a, b, c, d: a * b + c * d, [x, x, x, 0.5]),
        ("a dict in and out", lambda p: {"y": p["w"] + p["b"]}, [{"w": x, "b": x}]),
    ):
        print(f"  {label:<28}{per_call(ts.jit(function, log=False), *arguments) - bare:6.2f} µs")
    for distinct in (False, True):
        for layers in (10, 100):
            function, arguments = network(layers, distinct)
            seconds = []
            for _ in ("cold", "cached"):
                start = time.perf_counter()
                ts.jit(function, log=False)(*arguments)
                seconds.append(time.perf_counter() - start)
            print(
                f"first answer of {10 * layers} operators in {'distinct' if distinct else 'equal'} "
                f"layers: {seconds[0]:.2f} s, and {seconds[1]:.2f} s from the cache",
                flush=True,
            )


def main():
    if sys.argv[1:2] and sys.argv[1] in SYSTEMS:
        return serve(Server(sys.argv[1]))
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("names", nargs="*", metavar="FUNCTION", help=", ".join(functions.FUNCTIONS))
    parser.add_argument("--rounds", type=int, default=20)
    parser.add_argument("--overheads", action="store_true")
    options = parser.parse_args()
    if not options.overheads:
        return compare(options.names or functions.FUNCTIONS, options.rounds)
    with tempfile.TemporaryDirectory() as os.environ["TENSORSCHED_CACHE_DIR"]:
        return overheads()


if __name__ == "__main__":
    main()
