"""The `show` and `report` commands."""

from collections.abc import Sequence
from pathlib import Path

import tensorsched as ts
from autotune.cli import terminal
from autotune.cli.lookup import look_up, paths_of, read_all
from autotune.cli.workload import Spec
from autotune.report.page import page
from autotune.report.script import schedule_of, script_of, tensors
from autotune.report.summary import summarise, title
from autotune.report.units import counted
from tensorsched.compute.serial import key_of
from tensorsched.target import resolve_target

_LANGUAGES = {"python": "python", "loops": "python", "llvm": "llvm", "asm": "gas"}


def show(spec: Spec, form: str, log: Path | None, target_name: str, as_json: bool) -> None:
    computation, found = look_up(spec, log, resolve_target(target_name))
    if not found:
        missing = f"no record of {title(computation)} suits this machine"
        if form == "python":
            raise ts.Error(f"{missing}. Tune it first, or see the untuned build with --as loops.")
        terminal.say(f"note: {missing}, so this is the untuned build.", stderr=True)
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
        terminal.print_code(text, _LANGUAGES[form])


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
