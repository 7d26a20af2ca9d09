"""Timing a kernel beside the untuned build and NumPy; the `bench` command."""

import functools
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from rich.text import Text

import tensorsched as ts
from autotune.cli import terminal
from autotune.cli.lookup import look_up
from autotune.cli.peer import numpy_seconds
from autotune.cli.workload import Spec
from autotune.inputs import aligned, example_inputs
from autotune.report.script import schedule_of, tensors
from autotune.report.summary import title
from autotune.report.units import counted, duration, rate
from autotune.timing import Call, OnDevice, benchmark
from autotune.tuner import refuse_simulator
from autotune.work import work_of
from tensorsched.compute.definition import Computation
from tensorsched.compute.serial import key_of
from tensorsched.runtime.cuda import GpuKernel
from tensorsched.sketch import derive
from tensorsched.target import Target, resolve_target

Speeds = Mapping[str, float | None]

_BAR_WIDTH = 20


def bench(spec: Spec, seconds: float, log: Path | None, target_name: str, as_json: bool) -> None:
    target = resolve_target(target_name)
    computation, found = look_up(spec, log, target)
    schedule = schedule_of(found[0], computation) if found else None
    speeds = measure(spec, computation, schedule, target, seconds)
    logged = found[0].seconds if found else None
    if as_json:
        terminal.print_json(as_data(computation, target, speeds) | {"logged_seconds": logged})
        return
    terminal.say(heading(computation, target), "bold")
    print_speeds(computation, speeds)
    if logged is None:
        terminal.say("No record suits this machine. `tensorsched tune` makes one.", "dim")
    else:
        terminal.say(f"The record's own time is {duration(logged)}.", "dim")


def measure(
    spec: Spec,
    computation: Computation,
    tuned: ts.Schedule | None,
    target: Target,
    seconds: float,
) -> Speeds:
    """Seconds for a call with `out=`. Our kernels take turns, so that noise hits both alike."""
    refuse_simulator(target)
    inputs, outputs = tensors(computation.inputs), tensors(computation.outputs)
    kernels = [ts.build(inputs, outputs, target=target.name, log=False)]
    # Where the untuned schedule won, two timings of it would differ by noise alone.
    if tuned and tuned.trace != derive(outputs, target)[0].trace:
        kernels.append(ts.build(inputs, outputs, target=target.name, schedule=tuned))
    arrays = example_inputs(computation, 0)
    results = tuple(aligned(np.zeros(a.shape, a.dtype.numpy)) for a in computation.outputs)
    calls: list[Call] = [
        OnDevice(kernel.timer(*arrays))
        if isinstance(kernel, GpuKernel)
        else functools.partial(kernel, *arrays, out=results)
        for kernel in kernels
    ]
    threads = (resolve_target("cpu") if target.gpu else target).threads
    ours, peer = benchmark(calls, seconds), numpy_seconds(spec, threads, seconds)
    return {"tuned": ours[-1] if tuned else None, "untuned": ours[0], "numpy": peer}


def heading(computation: Computation, target: Target) -> str:
    threads = "" if target.gpu else f", {counted(target.threads, 'thread')}"
    return f"{title(computation)} on {target.chip}{threads}"


def as_data(computation: Computation, target: Target, speeds: Speeds) -> dict[str, Any]:
    work = work_of(computation)
    return {
        **{"key": key_of(computation), "workload": title(computation)},
        **{"chip": target.chip, "threads": target.threads},
        **{"flops": work.flops, "bytes": work.bytes},
        **{f"{name}_seconds": seconds for name, seconds in speeds.items()},
    }


def print_speeds(computation: Computation, speeds: Speeds) -> None:
    work = work_of(computation)
    known = {name: seconds for name, seconds in speeds.items() if seconds}
    base = list(known)[-1]
    block = "█" if terminal.console().encoding.startswith("utf") else "#"
    rows: list[list[str | Text]] = [
        [
            Text(_label(name), "bold" if name == "tuned" else ""),
            duration(seconds),
            rate(work.flops, work.bytes, seconds),
            f"{known[base] / seconds:.2f}x",
            Text(
                block * max(1, round(_BAR_WIDTH * min(known.values()) / seconds)),
                "green" if name == "tuned" else "dim",
            ),
        ]
        for name, seconds in known.items()
    ]
    terminal.print_table(["", ">a call", ">rate", f">speed / {_label(base)}", ""], rows)


def _label(name: str) -> str:
    return "NumPy" if name == "numpy" else name
