"""Where a model's time goes, kernel by kernel."""

from __future__ import annotations

import functools
import json
import os
import statistics
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from autotune.measure import machine
from autotune.measure.roofline import flops_and_bytes
from autotune.models.calls import typical_calls
from autotune.models.reasons import reasons_for
from tensorsched.frontends import inspection
from tensorsched.frontends.inspection import BoundKernel, GraphCall

# The model is run for at least this long and this often, and each kernel's median is taken.
_SECONDS, _LEAST_ROUNDS = 0.2, 3
# The printed profile gives the reasons only of kernels that take this share of the time.
_LEAST_EXPLAINED_SHARE = 0.03
# A kernel that reaches this share of its roofline is not slow, and gets no reasons.
_AT_ROOFLINE = 0.85


@dataclass(frozen=True)
class KernelTime:
    """`bytes` is what a kernel must read and write. `roofline` is the least time that the chip's
    arithmetic and memory allow, as a share of `seconds`; None on a GPU. `reasons` say in words
    what may keep it from being faster."""

    operators: tuple[str, ...]
    device: str
    seconds: float
    flops: int
    bytes: int
    roofline: float | None
    reasons: tuple[str, ...] = ()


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
        return "\n".join([*lines, last, *explanations(self.kernels)])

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


def profile(model: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Profile:
    """Time each kernel that `model(*args, **kwargs)` runs. The arguments are left as they are.

    A placeholder stands for a made-up array, at the typical values of any sizes that it has.
    """
    return profile_of(typical_calls(inspection.calls_of(model, args, kwargs)))


def profile_of(calls: Sequence[GraphCall]) -> Profile:
    arena_bytes = max(map(inspection.arena_bytes, calls))
    return Profile(explained(inspection.bound_kernels(calls)), arena_bytes)


def explained(kernels: Sequence[BoundKernel]) -> tuple[KernelTime, ...]:
    """Their times, with the reasons for them."""
    rows = timed(kernels)
    slow = (x for x, row in zip(kernels, rows, strict=True) if (row.roofline or 0) < _AT_ROOFLINE)
    distinct = {(each.key, each.target): each for each in slow}
    reasons = {
        key: reasons_for(each.computation, each.schedule(), each.target, each.sizes)
        for key, each in distinct.items()
    }
    pairs = zip(rows, kernels, strict=True)
    return tuple(replace(row, reasons=reasons.get((x.key, x.target), ())) for row, x in pairs)


def explanations(kernels: Sequence[KernelTime]) -> list[str]:
    """Lines of text with the reasons of the slowest kernels. Equal kernels come together."""
    alike: defaultdict[tuple[str, ...], list[int]] = defaultdict(list)
    for n, each in enumerate(kernels):
        alike[each.reasons].append(n)
    total, lines = sum(each.seconds for each in kernels), []
    shares = {key: sum(kernels[n].seconds for n in found) / total for key, found in alike.items()}
    for reasons in sorted(filter(None, alike), key=shares.__getitem__, reverse=True):
        if shares[reasons] >= _LEAST_EXPLAINED_SHARE:
            first, *others = alike[reasons]
            more = f" and {len(others)} like it" if others else ""
            lines.append(f"Kernel {first}{more}, {shares[reasons]:.0%} of the call, is slowed by:")
            lines += [f"  {reason}" for reason in reasons]
    return lines


def timed(kernels: Sequence[BoundKernel]) -> list[KernelTime]:
    # A shared machine can be slow for a while, so its peak is measured both before and after.
    names = {each.target.name for each in kernels if not each.target.gpu}
    peaks = {name: machine.multiply_add_peak(name) for name in names}
    rounds: list[list[float]] = []
    deadline = time.perf_counter() + _SECONDS
    while len(rounds) < _LEAST_ROUNDS or time.perf_counter() < deadline:
        rounds.append(time_each(kernels))
    peaks = {name: max(peak, machine.multiply_add_peak(name)) for name, peak in peaks.items()}
    bandwidth = functools.cache(machine.bandwidth)
    found = []
    for each, times in zip(kernels, zip(*rounds, strict=True), strict=True):
        work = flops_and_bytes(each.computation, [each.sizes])
        seconds, share = statistics.median(times), None
        if not each.target.gpu:
            # Each size takes a measurement, so sizes are rounded down to a power of four.
            size = 4 ** ((max(work.bytes, 4096).bit_length() - 1) // 2)
            least = max(work.flops / peaks[each.target.name], work.bytes / bandwidth(size, 0))
            share = min(least / seconds, 1)
        labels = each.kernel.labels
        seconds, flops = seconds * each.repeats, work.flops * each.repeats
        found.append(KernelTime(labels, each.device, seconds, flops, work.bytes, share))
    return found


def time_each(kernels: Sequence[BoundKernel]) -> list[float]:
    """Time the kernels in order, so that each finds the caches as it would in the model."""
    times = []
    for each in kernels:
        start = time.perf_counter()
        each.run()
        times.append(time.perf_counter() - start)
    return times
