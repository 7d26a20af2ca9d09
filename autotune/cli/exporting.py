"""The `export` command, and what a folder's manifest says of an export."""

import os
from dataclasses import dataclass
from pathlib import Path

import tensorsched as ts
from autotune.cli import terminal
from autotune.cli.feeding import Slot, distinct
from autotune.cli.model import OpenedModel
from autotune.cli.workload import Spec, declare
from autotune.report.script import tensors
from autotune.report.summary import printable
from tensorsched.codegen.module import Parameter
from tensorsched.runtime.export import manifest
from tensorsched.runtime.export.header import check_name


@dataclass(frozen=True)
class Export:
    folder: Path
    name: str
    inputs: list[Slot]
    outputs: list[Slot]

    @property
    def title(self) -> str:
        return printable(f"{self.name}({', '.join(map(str, self.inputs))})")


def described(folder: Path, name: str | None) -> Export:
    files = sorted(file for file in os.listdir(folder) if not file.startswith("."))
    names = [file.removesuffix(manifest.SUFFIX) for file in files if file.endswith(manifest.SUFFIX)]
    if not names:
        raise ts.Error(f"{str(folder)!r} holds no export. `tensorsched export` writes one.")
    if name is None and len(names) == 1:
        name = names[0]
    if name is None or name not in names:
        problem = "several exports" if name is None else f"no export named {name!r}"
        raise ts.Error(f"{str(folder)!r} holds {problem}. Give --name one of: {', '.join(names)}.")
    try:
        module = manifest.read(folder / f"{name}{manifest.SUFFIX}").module
    except ts.Error as error:
        raise ts.Error(f"cannot load the export in {str(folder)!r}: {error}.") from None
    return Export(folder, name, _slots(module.inputs, "input"), _slots(module.outputs, "output"))


def _slots(parameters: tuple[Parameter, ...], role: str) -> list[Slot]:
    names = distinct((each.name for each in parameters), role)
    return [Slot(name, x.dtype, x.shape) for name, x in zip(names, parameters, strict=True)]


def run(
    spec: Spec, folder: Path, name: str | None, log: Path | None, target: str, as_json: bool
) -> None:
    folder = folder.expanduser()
    if name is None:
        name = "model" if spec.names_model else "kernel"
    check_name(name)
    if spec.names_model:
        OpenedModel(spec, target, log).graph.export(folder, name=name)
    else:
        spec.refuse_inputs()
        computation = declare(spec)
        if spec.constants:
            terminal.note("the constants are made up. Declare real ones in a file.py:function.")
        inputs, outputs = tensors(computation.inputs), tensors(computation.outputs)
        result = outputs[0] if len(outputs) == 1 else outputs
        ts.build(inputs, result, target=target, log=log).export(folder, name=name)
    export = described(folder, name)
    own = [name + end for end in (".h", ".o", ".ptx", ".weights", manifest.SUFFIX)]
    files = [file for file in (*own, f"lib{name}.so") if (folder / file).exists()]
    if as_json:
        sides = {
            side: [{"name": x.name, "dtype": x.dtype, "shape": x.shape} for x in slots]
            for side, slots in (("inputs", export.inputs), ("outputs", export.outputs))
        }
        about = {"output": str(folder.absolute()), "name": name, "files": files}
        terminal.print_json(about | sides)
        return
    terminal.say(f"{export.title} -> {printable(', '.join(map(str, export.outputs)))}", "bold")
    rows = [[f"{(folder / file).stat().st_size:,}", str(folder / file)] for file in files]
    terminal.print_table([">bytes", "file"], rows)
