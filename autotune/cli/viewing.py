"""The `show` and `report` commands."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import typer

import tensorsched as ts
from autotune.cli import terminal
from autotune.cli.lookup import look_up, paths_of, read_all
from autotune.cli.model import OpenedModel
from autotune.cli.workload import Spec
from autotune.report.page import page
from autotune.report.script import schedule_of, script_of, tensors
from autotune.report.summary import summarise, title
from autotune.report.units import counted, duration
from tensorsched.language.serial import key_of, type_text
from tensorsched.target import resolve_target

# The first is the default.
_KERNEL_FORMS = "python", "loops", "llvm", "asm"
_MODEL_FORMS = "kernels", "traced", "graph", "svg", "stablehlo", "llvm", "asm"
_LANGUAGES = {"llvm": "llvm", "asm": "gas", "svg": "xml", "stablehlo": "text"}


def show(spec: Spec, form: str | None, log: Path | None, target_name: str, as_json: bool) -> None:
    forms = _MODEL_FORMS if spec.names_model else _KERNEL_FORMS
    if form is not None and form not in forms:
        message = f"a {'model' if spec.names_model else 'kernel'} is shown as: {', '.join(forms)}."
        raise typer.BadParameter(message, param_hint="--as")
    shown = _show_model if spec.names_model else _show_kernel
    shown(spec, form or forms[0], log, target_name, as_json)


def _show_model(spec: Spec, form: str, log: Path | None, target_name: str, as_json: bool) -> None:
    opened = OpenedModel(spec, target_name, log)
    about = {"workload": opened.title, "form": form}
    if form != "kernels":
        text = opened.graph.source(form)
        if as_json:
            terminal.print_json(about | {"text": text})
        else:
            terminal.print_code(text, _LANGUAGES.get(form, "python"))
        return
    found = zip(opened.kernels, opened.graph.kernels, opened.best_records(log), strict=True)
    rows: list[dict[str, Any]] = [
        {"key": key_of(kernel), "outputs": [type_text(each) for each in kernel.outputs]}
        | {"operators": operators, "logged_seconds": record and record.seconds}
        for kernel, operators, record in found
    ]
    if as_json:
        terminal.print_json(about | {"kernels": rows})
        return
    terminal.say(opened.title, "bold")
    cells = [
        [
            *(str(n), row["key"][:8]),
            duration(row["logged_seconds"]) if row["logged_seconds"] else "",
            terminal.abridged(row["outputs"]),
            terminal.operators(row["operators"]),
        ]
        for n, row in enumerate(rows)
    ]
    terminal.print_table([">", ">key", ">record", "gives", "operators"], cells)
    terminal.say(f"{counted(len(rows), 'kernel')}, {len({row['key'] for row in rows}):,} distinct.")


def _show_kernel(spec: Spec, form: str, log: Path | None, target_name: str, as_json: bool) -> None:
    spec.refuse_inputs()
    computation, found = look_up(spec, log, resolve_target(target_name))
    if not found:
        missing = f"no record of {title(computation)} suits this machine"
        if form == "python":
            raise ts.Error(f"{missing}. Tune it first, or see the untuned build with --as loops.")
        terminal.note(f"{missing}, so this is the untuned build.")
    if form == "python":
        text = script_of(found[0], computation)
    else:
        inputs, outputs = tensors(computation.inputs), tensors(computation.outputs)
        schedule = schedule_of(found[0], computation) if found else None
        kernel = ts.build(inputs, outputs, target=target_name, schedule=schedule, log=False)
        text = kernel.source(form)
    if as_json:
        fields = "seconds", "chip", "threads", "knobs", "trace"
        record = {name: getattr(found[0], name) for name in fields} if found else None
        about = {"key": key_of(computation), "workload": title(computation), "record": record}
        terminal.print_json(about | {"form": form, "text": text})
    else:
        terminal.print_code(text, _LANGUAGES.get(form, "python"))


def report(logs: Sequence[Path], output: Path, as_json: bool) -> None:
    paths, output = paths_of(logs), output.expanduser()
    if output.suffix == ".jsonl" or (output.exists() and any(map(output.samefile, paths))):
        raise ts.Error(f"--output is {str(output)!r}, which is a log. Name an .html file.")
    found = read_all(paths)
    if not found:
        raise ts.Error("there are no records to report. `tensorsched tune` makes them.")
    output.write_text(page(summarise(found)), encoding="utf-8")
    if as_json:
        terminal.print_json({"output": str(output.absolute()), "records": len(found)})
    else:
        terminal.say(f"Wrote {counted(len(found), 'record')} as {output.absolute().as_uri()}")
