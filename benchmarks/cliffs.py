"""Hunts for programs whose derived schedule loses to a plain one, or is far from the roofline.

python -m benchmarks.cliffs [--first SEED] [--count N] [--target TARGET] [SEED ...]

Each random program gets two plain schedules: every stage at the root, and every element-wise stage
inlined. Both vectorize the last axis and share the outer ones among threads. Every result is
checked before it is timed. One that differs gets a line of its own, since a program whose sums
cancel may do so by rounding alone.
"""

import argparse
import contextlib
import functools
import math
import statistics
import time

import tensorsched as ts
from autotune.measure.check import Checker
from autotune.measure.inputs import example_inputs
from autotune.measure.machine import bandwidth, multiply_add_peak
from autotune.measure.roofline import flops_and_bytes
from autotune.training.programs import random_program
from tensorsched.language.tensor import computation_of

CLIFF = 1.5
VECTOR, TASKS = 32, 16
# An inlined chain of stencils grows exponentially, and past this size could not be the faster one.
MOST_NODES = 1_000
ROUNDS, ROUND_SECONDS = 4, 0.004


def plain_schedule(outputs, inlined):
    s = ts.Schedule(outputs)
    for stage in s.stages if inlined else ():
        definition, state = stage._plan.definition, s._state
        readers = [state.plans[n].definition for n in state.consumers(stage._number)]
        if definition.is_map and all(
            x.node_count * definition.node_count < 20 * MOST_NODES for x in readers
        ):
            with contextlib.suppress(ts.ScheduleError):
                stage.inline()
    for stage in s.stages:
        definition = stage._plan.definition
        pairs = zip(stage.axes, definition.axes, strict=True)
        free = [axis for axis, var in pairs if var is not definition.scan_var]
        serial = [axis for axis in stage.loops if axis not in free]
        lanes = []
        if free and free[-1] == stage.axes[-1]:
            free[-1], vector = stage.split(free[-1], VECTOR)
            lanes = [vector]
        stage.reorder(*free, *serial, *lanes)
        for vector in lanes:
            stage.vectorize(vector)
        enough = (n for n in range(1, len(free)) if math.prod(x.extent for x in free[:n]) >= TASKS)
        if outer := free[: next(enough, len(free))]:
            stage.parallel(stage.fuse(*outer) if len(outer) > 1 else outer[0])
    return s


def kernels_of(program, target):
    schedules = {"derived": None, "root": plain_schedule(program.outputs, False)}
    inlined = plain_schedule(program.outputs, True)
    if len(inlined.stages) < len(schedules["root"].stages):
        schedules["inlined"] = inlined
    return {
        name: ts.build(program.inputs, program.outputs, schedule=s, target=target, log=False)
        for name, s in schedules.items()
    }


def checked_calls(program, target):
    computation = computation_of(program.inputs, program.outputs)
    arrays = example_inputs(computation, 0)
    checker, calls = Checker(computation, arrays, 0), {}
    for name, kernel in kernels_of(program, target).items():
        calls[name] = functools.partial(kernel, *arrays, out=checker.poisoned_outputs())
        calls[name]()
        if problem := checker.problem():
            print(f"The {name} schedule of {program.description} differs: {problem}")
    return calls


def best_times(calls):
    best = dict.fromkeys(calls, math.inf)
    for _ in range(ROUNDS):
        for name in [x for x in calls if best[x] <= 3 * min(best.values()) or x == "derived"]:
            times, deadline = [], time.perf_counter() + ROUND_SECONDS
            while len(times) < 2 or time.perf_counter() < deadline:
                start = time.perf_counter()
                calls[name]()
                times.append(time.perf_counter() - start)
            best[name] = min(best[name], statistics.median_low(times))
    return best


@functools.cache
def _limits(target, log_bytes):
    return multiply_add_peak(target), bandwidth(1 << log_bytes, 1 << log_bytes)


def roofline_seconds(program, target):
    counts = flops_and_bytes(computation_of(program.inputs, program.outputs))
    peak, rate = _limits(target, max(counts.bytes.bit_length() - 2, 14))
    return max(counts.flops / peak, counts.bytes / rate)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("seeds", nargs="*", type=int)
    parser.add_argument("--first", type=int, default=0)
    parser.add_argument("--count", type=int, default=500)
    parser.add_argument("--target", default="cpu")
    parser.add_argument("--build-only", action="store_true", help="fills the cache for a later run")
    given, ratios = parser.parse_args(), []
    print("| Seed | Derived, ms | Over the better plain | Over the roofline | Program |")
    for seed in given.seeds or range(given.first, given.first + given.count):
        program = random_program(seed)
        if given.build_only:
            kernels_of(program, given.target)
            continue
        best = best_times(checked_calls(program, given.target))
        ours = best.pop("derived")
        ratios.append(ours / min(best.values()))
        limit = ours / roofline_seconds(program, given.target)
        cells = seed, f"{ours * 1e3:.3f}", f"{ratios[-1]:.2f}", f"{limit:.1f}", program.description
        print("|", " | ".join(map(str, cells)), "|", flush=True)
    if ratios:
        print(
            f"\nThe derived schedule takes {statistics.geometric_mean(ratios):.2f} of the better "
            f"plain one's time, and {max(ratios):.2f} at worst. "
            f"{sum(x > CLIFF for x in ratios)} of {len(ratios)} take over {CLIFF} times as long."
        )


if __name__ == "__main__":
    main()
