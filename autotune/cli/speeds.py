"""Timing a kernel or a model beside its untuned build and a peer; the `bench` command."""

import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from rich.text import Text

import tensorsched as ts
from autotune.cli import terminal
from autotune.cli.feeding import calls_to_time, feed_computation
from autotune.cli.lookup import look_up
from autotune.cli.loss import Loss
from autotune.cli.model import OpenedModel
from autotune.cli.peer import Rival, numpy_seconds, onnxruntime_rival
from autotune.cli.workload import Spec, explaining_bad_indices
from autotune.measure.inputs import Values, aligned
from autotune.measure.probes import Probe, score, sizes_of_call
from autotune.measure.roofline import FlopsAndBytes, flops_and_bytes
from autotune.measure.timing import OnDevice, Runnable, benchmark
from autotune.report.script import schedule_of, tensors
from autotune.report.summary import printable, title
from autotune.report.units import counted, duration, rate
from autotune.tuner import refuse_simulator
from tensorsched.frontends.inspection import unrunnable_kernels
from tensorsched.language.definition import Computation
from tensorsched.language.resizing import for_arguments
from tensorsched.language.serial import key_of
from tensorsched.runtime.cuda import GpuKernel
from tensorsched.sketch import derive
from tensorsched.target import Target, resolve_target

Speeds = Mapping[str, float | None]

_BAR_WIDTH = 20
_LABELS = {"numpy": "NumPy", "onnxruntime": "ONNX Runtime"}
_NO_RECORD = "No record suits this machine. `tensorsched tune` makes one."


@dataclass(frozen=True)
class Subject:
    """What is timed. A model has no key, and its work is that of its kernels in one call.

    A kernel with sizes has `probes`, over which its work and its times are averaged.
    """

    title: str
    key: str | None
    work: FlopsAndBytes
    probes: Sequence[Probe] = ()

    @classmethod
    def of(cls, computation: Computation, calls: Sequence[Sequence[Values]]) -> "Subject":
        probes = [sizes_of_call(computation, each) for each in calls if computation.sizes]
        work = flops_and_bytes(computation, probes)
        return cls(title(computation), key_of(computation), work, probes)

    @classmethod
    def of_model(cls, opened: OpenedModel) -> "Subject":
        works = [
            flops_and_bytes(x.computation, [x.sizes]) for x in unrunnable_kernels([opened.call])
        ]
        total = FlopsAndBytes(
            sum(each.flops for each in works),
            sum(each.bytes_read for each in works),
            sum(each.bytes_written for each in works),
        )
        return cls(opened.title, None, total)

    def heading(self, target: Target) -> str:
        threads = "" if target.gpu else f", {counted(target.threads, 'thread')}"
        return f"{self.title} on {target.chip}{threads}"

    def as_data(self, target: Target, speeds: Speeds) -> dict[str, Any]:
        return {
            **{"key": self.key, "workload": self.title},
            **{"chip": target.chip, "threads": target.threads},
            **{"flops": self.work.flops, "bytes": self.work.bytes},
            **{f"{name}_seconds": seconds for name, seconds in speeds.items()},
            **({"probes": self.probes} if self.probes else {}),
        }

    def print_speeds(self, speeds: Speeds) -> None:
        known = {_LABELS.get(name, name): seconds for name, seconds in speeds.items() if seconds}
        base = list(known)[-1]
        block = "█" if terminal.console().encoding.startswith("utf") else "#"
        rows: list[list[str | Text]] = [
            [
                Text(name, "bold" if name == "tuned" else ""),
                duration(seconds),
                rate(self.work.flops, self.work.bytes, seconds),
                f"{known[base] / seconds:.2f}x",
                Text(
                    block * max(1, round(_BAR_WIDTH * min(known.values()) / seconds)),
                    "green" if name == "tuned" else "dim",
                ),
            ]
            for name, seconds in known.items()
        ]
        terminal.print_table(["", ">a call", ">rate", f">speed / {base}", ""], rows)
        if self.probes:
            each = [", ".join(f"{name}={n}" for name, n in x.items()) for x in self.probes]
            how = "geometric means over" if each[1:] else "for"
            terminal.say(printable(f"The figures are {how} {'; '.join(each)}."), "dim")


class ModelSpeeds(NamedTuple):
    tuned: float | None
    untuned: float
    rival: Rival
    kernels: int
    recorded: int
    loss: Loss

    @property
    def speeds(self) -> Speeds:
        return {"tuned": self.tuned, "untuned": self.untuned, "onnxruntime": self.rival.seconds}


def bench(spec: Spec, seconds: float, log: Path | None, target_name: str, as_json: bool) -> None:
    refuse_simulator(resolve_target(target_name))
    with explaining_bad_indices():
        (_bench_model if spec.names_model else _bench_kernel)(
            spec, seconds, log, target_name, as_json
        )


def _bench_kernel(spec: Spec, seconds: float, log: Path | None, name: str, as_json: bool) -> None:
    target = resolve_target(name)
    computation, found = look_up(spec, log, target)
    given = feed_computation(computation, spec)
    subject = Subject.of(computation, calls := calls_to_time(computation, spec, given))
    if spec.inputs:
        given.report_made_up()
    schedule = schedule_of(found[0], computation) if found else None
    speeds = measure(spec, computation, calls, schedule, target, seconds)
    logged = found[0].seconds if found else None
    if as_json:
        terminal.print_json(subject.as_data(target, speeds) | {"logged_seconds": logged})
        return
    terminal.say(subject.heading(target), "bold")
    subject.print_speeds(speeds)
    last = _NO_RECORD if logged is None else f"The record's own time is {duration(logged)}."
    terminal.say(last, "dim")


def _bench_model(spec: Spec, seconds: float, log: Path | None, name: str, as_json: bool) -> None:
    opened = OpenedModel(spec, name, log)
    opened.feed.report_made_up()
    subject, timed = Subject.of_model(opened), measure_model(opened, log, seconds)
    if as_json:
        terminal.print_json(model_data(subject, opened.target, timed))
        return
    terminal.say(subject.heading(opened.target), "bold")
    print_model_speeds(subject, timed)


def measure(
    spec: Spec,
    computation: Computation,
    arguments: Sequence[Sequence[Values]],
    tuned: ts.Schedule | None,
    target: Target,
    seconds: float,
) -> Speeds:
    """Seconds for a call with `out=`. Our kernels take turns, so that noise hits both alike."""
    inputs, outputs = tensors(computation.inputs), tensors(computation.outputs)
    kernels = [ts.build(inputs, outputs, target=target.name, log=False)]
    if tuned and not _is_untuned(computation, tuned.trace, target):
        kernels.append(ts.build(inputs, outputs, target=target.name, schedule=tuned))
    times = []
    for arrays in arguments:
        fixed = for_arguments(computation, arrays)
        results = tuple(aligned(np.zeros(a.shape, a.dtype.numpy)) for a in fixed.outputs)
        calls: list[Runnable] = [
            OnDevice(kernel.timer(*arrays))
            if isinstance(kernel, GpuKernel)
            else functools.partial(kernel, *arrays, out=results)
            for kernel in kernels
        ]
        times.append(benchmark(calls, seconds))
    ours = [score(each) for each in zip(*times, strict=True)]
    peer = None if computation.sizes else numpy_seconds(spec, _threads(target), seconds)
    return {"tuned": ours[-1] if tuned else None, "untuned": ours[0], "numpy": peer}


def measure_model(opened: OpenedModel, log: Path | None, seconds: float) -> ModelSpeeds:
    """Seconds for a whole call from Python. `opened.model` takes its records from `log`."""
    found = opened.best_records(log)
    recorded = sum(record is not None for record in found)
    best = {r.key: (kernel, r.trace) for kernel, r in zip(opened.kernels, found, strict=True) if r}
    differs = any(not _is_untuned(*each, opened.target) for each in best.values())
    models = [opened.with_log(False), opened.model] if differs else [opened.model]
    calls = [opened.runner(model) for model in models]
    *_, result = [call() for call in calls]
    ours, threads = benchmark(calls, seconds), _threads(opened.target)
    outputs = opened.named_outputs(result)
    rival = onnxruntime_rival(opened.path, opened.feed.arrays, outputs, threads, seconds)
    tuned = ours[-1] if recorded else None
    return ModelSpeeds(
        tuned, ours[0], rival, len(opened.kernels), recorded, Loss.of(opened, outputs)
    )


def _is_untuned(computation: Computation, trace: object, target: Target) -> bool:
    """Whether the winner is the untuned schedule, which then need not be timed twice."""
    return trace == derive(tensors(computation.outputs), target)[0].trace


def _threads(target: Target) -> int:
    return (resolve_target("cpu") if target.gpu else target).threads


def model_data(subject: Subject, target: Target, timed: ModelSpeeds | None) -> dict[str, Any]:
    """With nulls if it was not timed."""
    speeds = timed.speeds if timed else dict.fromkeys(("tuned", "untuned", "onnxruntime"))
    return subject.as_data(target, speeds) | {
        "difference": timed and timed.rival.difference,
        "kernels": timed and timed.kernels,
        "recorded": timed and timed.recorded,
        **(timed.loss.as_data() if timed else {}),
    }


def print_model_speeds(subject: Subject, timed: ModelSpeeds) -> None:
    subject.print_speeds(timed.speeds)
    kernels = counted(timed.kernels, "kernel")
    recorded = f"Records serve {timed.recorded:,} of {kernels}." if timed.recorded else _NO_RECORD
    terminal.say(recorded, "dim")
    if (difference := timed.rival.difference) is not None:
        terminal.say(f"The relative difference from ONNX Runtime is {difference:.1e}.", "dim")
    timed.loss.print()
