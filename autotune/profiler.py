"""Where a jitted function's time goes, kernel by kernel."""

from __future__ import annotations

import functools
import json
import os
import statistics
import time
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from autotune import machine
from autotune.inputs import Values
from autotune.work import work_of
from tensorsched import records
from tensorsched.build import build
from tensorsched.compute.definition import Array, Computation
from tensorsched.compute.tensor import Tensor
from tensorsched.frontends.jit import Jitted
from tensorsched.graph.compiled import Part
from tensorsched.graph.kernels import Kernel
from tensorsched.target import Target

_SECONDS, _LEAST_ROUNDS = 0.2, 3


@dataclass(frozen=True)
class KernelTime:
    """`bytes` is what a kernel must read and write. `roofline` is the least time that the chip's
    arithmetic and memory allow, as a share of `seconds`; None on a GPU."""

    operators: tuple[str, ...]
    device: str
    seconds: float
    flops: int
    bytes: int
    roofline: float | None


@dataclass(frozen=True)
class Profile:
    """Prints as a table."""

    kernels: tuple[KernelTime, ...]
    arena_bytes: int

    def __str__(self) -> str:
        total = sum(each.seconds for each in self.kernels)
        lines = [f"{'µs':>10} {'share':>6} {'roofline':>8} {'KiB':>9}  operators"]
        for each in self.kernels:
            roofline = "" if each.roofline is None else f"{each.roofline:.0%}"
            lines.append(
                f"{each.seconds * 1e6:10.1f} {each.seconds / total:6.0%} {roofline:>8} "
                f"{each.bytes / 1024:9,.0f}  {', '.join(each.operators)}"
            )
        last = f"{total * 1e6:10.1f} in all, with an arena of {self.arena_bytes / 1024:,.0f} KiB"
        return "\n".join([*lines, last])

    def write_trace(self, path: str | os.PathLike[str]) -> None:
        """For Perfetto, in the Trace Event Format: the kernels end to end, a track a device."""
        tracks = list(dict.fromkeys(each.device for each in self.kernels))
        events: list[dict[str, Any]] = [
            {"ph": "M", "name": "thread_name", "pid": 1, "tid": n, "args": {"name": name}}
            for n, name in enumerate(tracks, 1)
        ]
        start = 0.0
        for each in self.kernels:
            place = {"ph": "X", "pid": 1, "tid": tracks.index(each.device) + 1}
            span = {"name": each.operators[-1], "ts": start, "dur": each.seconds * 1e6}
            events.append(place | span | {"args": vars(each)})
            start += each.seconds * 1e6
        Path(path).write_text(json.dumps({"traceEvents": events}), "utf-8")


@dataclass(frozen=True)
class Step:
    """One kernel of a call, built alone, with the values that reach it."""

    kernel: Kernel
    key: Hashable
    computation: Computation
    arguments: list[Values]
    device: str
    target: Target
    run: Callable[[], object]


def profile(model: Jitted, /, *args: Any, **kwargs: Any) -> Profile:
    """Time each kernel that `model(*args, **kwargs)` runs. The arguments are left as they are."""
    found = steps_of(model, args, kwargs)
    return Profile(tuple(timed(found)), model.graph(*args, **kwargs).arena_bytes)


def steps_of(model: Jitted, args: Sequence[Any], kwargs: dict[str, Any]) -> list[Step]:
    if not isinstance(model, Jitted):
        raise TypeError(f"expected a function under @ts.jit, got {type(model).__name__}")
    compiled, arrays = model._prepared(args, kwargs)
    values: dict[Array, Values] = dict(zip(compiled._graph.inputs, arrays, strict=True))
    steps: list[Step] = []
    for part in compiled._parts:
        graph, segment = part.graph, part.segment
        values |= {array: array.data for array in graph.constants if array.data is not None}
        values |= zip(graph.inputs, [values[array] for array in segment.reads], strict=True)
        called = set(part.kernels_of_a_call)
        every = [_step(part, kernel, values, compiled._options.log) for kernel in part.kernels]
        steps += [step for step in every if step.kernel in called]
        values |= zip(segment.writes, [values[array] for array in graph.outputs], strict=True)
    return steps


def _step(part: Part, kernel: Kernel, values: dict[Array, Values], log: records.Log) -> Step:
    """Runs the kernel, and adds its outputs to `values`."""
    computation, arrays = kernel.declared(values)
    inputs, outputs = ([*map(Tensor, x)] for x in (computation.inputs, computation.outputs))
    built = build(inputs, outputs, target=part.target.name, log=log)
    arguments = [values[array] for array in arrays[: len(inputs)]]
    results = built(*arguments)
    values.update(zip(kernel.outputs, results, strict=True))
    run = functools.partial(built, *arguments, out=results)
    device = part.segment.device.spec.to_string()
    return Step(kernel, kernel.key(computation), computation, arguments, device, part.target, run)


def timed(steps: Sequence[Step]) -> list[KernelTime]:
    """In turn, so that each finds the caches as the one before has left them."""
    # A shared machine's peak sags for a while, so it is taken both before and after.
    names = {step.target.name for step in steps if not step.target.gpu}
    peaks = {name: machine.multiply_add_peak(name) for name in names}
    rounds: list[list[float]] = []
    deadline = time.perf_counter() + _SECONDS
    while len(rounds) < _LEAST_ROUNDS or time.perf_counter() < deadline:
        rounds.append([])
        for step in steps:
            start = time.perf_counter()
            step.run()
            rounds[-1].append(time.perf_counter() - start)
    peaks = {name: max(peak, machine.multiply_add_peak(name)) for name, peak in peaks.items()}
    bandwidth = functools.cache(machine.bandwidth)
    found = []
    for step, times in zip(steps, zip(*rounds, strict=True), strict=True):
        work, seconds, share = work_of(step.computation), statistics.median(times), None
        if not step.target.gpu:
            # Each size takes a measurement, so sizes are rounded down to a power of four.
            size = 4 ** ((max(work.bytes, 4096).bit_length() - 1) // 2)
            least = max(work.flops / peaks[step.target.name], work.bytes / bandwidth(size, 0))
            share = min(least / seconds, 1)
        labels = step.kernel.labels
        found.append(KernelTime(labels, step.device, seconds, work.flops, work.bytes, share))
    return found
