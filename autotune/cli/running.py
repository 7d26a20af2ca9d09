"""The `run` and `profile` commands."""

import dataclasses
import functools
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import typer

import tensorsched as ts
from autotune.cli import arrays, exporting, terminal
from autotune.cli.feeding import Feed, distinct, feed_computation, slot_of
from autotune.cli.lookup import look_up
from autotune.cli.loss import Loss
from autotune.cli.model import OpenedModel
from autotune.cli.workload import Spec, explaining_bad_indices, from_file, usage_error
from autotune.measure.inputs import Values, aligned
from autotune.measure.probes import sizes_of_call
from autotune.models import profiler
from autotune.report.script import schedule_of, tensors
from autotune.report.summary import printable, title
from autotune.report.units import counted, duration, rate
from tensorsched import records
from tensorsched.builder import schedule_for
from tensorsched.frontends.inspection import BoundKernel
from tensorsched.graph.ir import Graph
from tensorsched.graph.kernels import FusedKernel
from tensorsched.graph.placement import devices
from tensorsched.language.definition import Computation
from tensorsched.target import resolve_target

_FIRST_VALUES = 4


class _Built(NamedTuple):
    computation: Computation
    kernel: Any
    feed: Feed
    schedule: ts.Schedule | None


def run(
    spec: Spec, name: str | None, output: Path | None, log: Path | None, target: str, as_json: bool
) -> None:
    output = _destination(output, ".npz", spec)
    if name is not None and not spec.names_export:
        raise typer.BadParameter("it chooses among the exports in a folder.", param_hint="--name")
    loss = Loss()
    with explaining_bad_indices():
        if spec.names_export:
            if log or target != "cpu":
                raise usage_error(
                    "an export is compiled already, so it takes no --log or --target."
                )
            workload, given, outputs = _run_export(spec, name)
        elif spec.names_model:
            opened = OpenedModel(spec, target, log)
            workload, given = opened.title, opened.feed
            given.report_made_up()
            outputs = opened.named_outputs(opened.runner(opened.model)())
            loss = Loss.of(opened, outputs)
        else:
            computation, kernel, given, _ = _built(spec, log, target)
            workload = title(computation)
            names = distinct((each.name for each in computation.outputs), "output")
            outputs = dict(zip(names, kernel(*given.arrays.values()), strict=True))
    if output:
        arrays.write(output, outputs)
    rows = [_summary(*item) for item in outputs.items()]
    if as_json:
        written = output and str(output.absolute())
        about = {"workload": workload, "made_up": list(given.made_up), "output": written}
        terminal.print_json(about | {"outputs": rows} | loss.as_data())
        return
    terminal.say(workload, "bold")
    headings = ["output", ">min", ">max", ">mean", ">not finite", "first values"]
    terminal.print_table(headings, [*map(_cells, rows, outputs.values())])
    loss.print()
    if output:
        terminal.say(f"Wrote {counted(len(outputs), 'array')} to {output}.")


def _run_export(spec: Spec, name: str | None) -> tuple[str, Feed, dict[str, Values]]:
    if spec.settings or spec.constants or spec.dtype or spec.passes or spec.no_passes:
        raise usage_error(
            "an export takes --input and --dim, not --set, --constant, --dtype or passes."
        )
    export = exporting.described(Path(spec.words[0]).expanduser(), name)
    kernel = ts.load(export.folder, name=export.name)
    given = export.feed(spec)
    given.report_made_up()
    try:
        result = kernel(*given.arrays.values())
    except ValueError as error:  # Only the export's own code knows every size that it refuses.
        raise ts.Error(f"{error}. Give other sizes with --dim or --input.") from None
    results = result if isinstance(result, tuple) else (result,)
    return export.title, given, dict(zip((x.name for x in export.outputs), results, strict=True))


def _built(spec: Spec, log: Path | None, target: str) -> _Built:
    chip, schedule = resolve_target(target), None
    if spec.names_function:
        computation, schedule = from_file(spec)
        found = records.find(computation, chip, log) if schedule is None else []
    else:
        computation, found = look_up(spec, log, chip)
    given = feed_computation(computation, spec)
    given.report_made_up()
    if computation.constants and not spec.names_function:
        terminal.note("the constants are made up.")
    schedule = schedule_of(found[0], computation) if found else schedule
    inputs, outputs = tensors(computation.inputs), tensors(computation.outputs)
    kernel = ts.build(inputs, outputs, target=target, schedule=schedule, log=False)
    return _Built(computation, kernel, given, schedule)


def _summary(name: str, array: Values) -> dict[str, Any]:
    values = arrays.in_numpy_type(np.asarray(array))
    finite = values[np.isfinite(values)]
    figures: dict[str, Any] = dict.fromkeys(("min", "max", "mean"))
    if finite.size:
        # Divided first, so that the sum cannot overflow.
        mean = np.divide(finite, finite.size, dtype=np.float64).sum()
        figures = {"min": finite.min().item(), "max": finite.max().item(), "mean": float(mean)}
    declared = {"name": name, "dtype": array.dtype.name, "shape": list(array.shape)}
    return declared | figures | {"not_finite": values.size - finite.size}


def _cells(row: dict[str, Any], array: Values) -> list[str]:
    def number(value: object) -> str:
        return "" if value is None else f"{value:.5g}" if isinstance(value, float) else str(value)

    first = [*map(number, arrays.in_numpy_type(array.ravel()[:_FIRST_VALUES]).tolist())]
    return [
        printable(str(slot_of(row["name"], array))),
        *(number(row[figure]) for figure in ("min", "max", "mean", "not_finite")),
        " ".join([*first, *["..."] * (array.size > _FIRST_VALUES)]),
    ]


def profile(spec: Spec, output: Path | None, log: Path | None, target: str, as_json: bool) -> None:
    from autotune.tuner import refuse_simulator

    output = _destination(output, ".json", spec)
    refuse_simulator(resolve_target(target))
    arena_bytes = None
    with explaining_bad_indices():
        if spec.names_model:
            opened = OpenedModel(spec, target, log)
            opened.feed.report_made_up()
            opened.runner(opened.model)()  # This raises if an index is out of range.
            found = profiler.profile_of([opened.call])
            workload, made_up, arena_bytes = opened.title, opened.feed.made_up, found.arena_bytes
        else:
            built = _built(spec, log, target)
            found = profiler.Profile(profiler.explained([_as_bound_kernel(built, target)]), 0)
            workload, made_up = title(built.computation), built.feed.made_up
    if output:
        found.write_trace(output)
    total = sum(each.seconds for each in found.kernels)
    if as_json:
        written = output and str(output.absolute())
        about = {"workload": workload, "made_up": list(made_up), "output": written}
        kernels = [dataclasses.asdict(each) for each in found.kernels]
        figures = {"seconds": total, "arena_bytes": arena_bytes, "kernels": kernels}
        terminal.print_json(about | figures)
        return
    terminal.say(workload, "bold")
    _print_kernels(found.kernels, total)
    arena = "" if arena_bytes is None else f", with an arena of {arena_bytes / 1024:,.0f} KiB"
    terminal.say(f"{counted(len(found.kernels), 'kernel')} in {duration(total)}{arena}.")
    for line in profiler.explanations(found.kernels):
        terminal.say(printable(line))
    if output:
        terminal.say(f"Wrote {output}, which Perfetto opens.")


def _as_bound_kernel(built: _Built, target: str) -> BoundKernel:
    """A computation is one kernel, however many stages it has."""
    computation, arguments = built.computation, list(built.feed.arrays.values())
    graph = Graph(computation.inputs, computation.outputs, {})
    results = tuple(map(aligned, built.kernel(*arguments)))
    return BoundKernel(
        FusedKernel(graph, graph.definitions, graph.outputs),
        None,
        computation,
        arguments,
        devices(target)[0].spec.to_string(),
        resolve_target(target),
        functools.partial(built.kernel, *arguments, out=results),
        lambda: built.schedule or schedule_for(computation, None, resolve_target(target)),
        sizes_of_call(computation, arguments),
    )


def _print_kernels(kernels: Sequence[profiler.KernelTime], total: float) -> None:
    rows = [
        [
            str(n),
            duration(each.seconds),
            f"{each.seconds / total:.1%}",
            rate(each.flops, each.bytes, each.seconds),
            "" if each.roofline is None else f"{each.roofline:.0%}",
            terminal.operators(each.operators),
        ]
        for n, each in enumerate(kernels)
    ]
    terminal.print_table([">", ">a call", ">share", ">rate", ">roofline", "operators"], rows)


def _destination(output: Path | None, suffix: str, spec: Spec) -> Path | None:
    """Checked before the work, which may take long. The suffix keeps models and logs safe."""
    if output is None:
        return None
    output = output.expanduser()
    if output.suffix != suffix:
        raise typer.BadParameter(f"name a {suffix} file.", param_hint="--output")
    if not output.parent.is_dir():
        raise ts.Error(f"there is no folder {str(output.parent)!r} for --output. Make it first.")
    sources = [Path(word).expanduser() for word in spec.inputs]
    if output.exists() and any(each.exists() and each.samefile(output) for each in sources):
        raise ts.Error(f"--output is {str(output)!r}, which is an input. Name another file.")
    return output
