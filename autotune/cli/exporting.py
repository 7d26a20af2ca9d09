"""The `export` command, and what a folder's manifest says of an export."""

import os
from dataclasses import dataclass, replace
from pathlib import Path

import tensorsched as ts
from autotune.cli import terminal
from autotune.cli.dimensions import Range
from autotune.cli.feeding import Feed, Slot, distinct, feed
from autotune.cli.loss import Loss
from autotune.cli.model import OpenedModel
from autotune.cli.workload import Spec, declare, explaining_bad_indices
from autotune.report.script import tensors
from autotune.report.summary import printable
from tensorsched.codegen.module import Module, Parameter
from tensorsched.ir.printer import quote
from tensorsched.runtime.export import manifest
from tensorsched.runtime.export.header import check_name


@dataclass(frozen=True)
class Export:
    folder: Path
    name: str
    inputs: list[Slot]
    outputs: list[Slot]
    ranges: dict[str, Range]  # of its sizes, in the order that a C call gives them
    condition: str

    @property
    def title(self) -> str:
        return printable(f"{self.name}({', '.join(map(str, self.inputs))})")

    def feed(self, spec: Spec) -> Feed:
        """The arguments of one call. A size that --dim leaves out has the export's own range."""
        own = [f"{name}={allowed}" for name, allowed in self.ranges.items()]
        return feed(self.inputs, replace(spec, dims=(*own, *spec.dims)))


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
    inputs, outputs = (
        _slots(module, module.inputs, "input"),
        _slots(module, module.outputs, "output"),
    )
    ranges = {size.name: Range(size.least, size.most) for size in module.sizes}
    return Export(folder, name, inputs, outputs, ranges, module.condition)


def _slots(module: Module, parameters: tuple[Parameter, ...], role: str) -> list[Slot]:
    """A formula has its sizes' names in quotes where need be, and --dim takes them bare."""
    bare: dict[int | str, int | str] = {quote(size.name): size.name for size in module.sizes}
    names = distinct((each.name for each in parameters), role)
    return [
        Slot(name, each.dtype, tuple(bare.get(extent, extent) for extent in each.shape))
        for name, each in zip(names, parameters, strict=True)
    ]


def run(
    spec: Spec, folder: Path, name: str | None, log: Path | None, target: str, as_json: bool
) -> None:
    folder = folder.expanduser()
    if name is None:
        name = "model" if spec.names_model else "kernel"
    check_name(name)
    loss = Loss()
    if spec.names_model:
        opened = OpenedModel(spec, target, log)
        if opened.inexact_passes and not opened.feed.made_up:
            with explaining_bad_indices():
                loss = Loss.of(opened, opened.outputs_here(is_exact=False))
        elif opened.inexact_passes:
            terminal.note("to see the error that the passes cost, give every input with --input.")
        opened.graph.export(folder, name=name)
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
        sizes = [{"name": n, "least": x.least, "most": x.most} for n, x in export.ranges.items()]
        served = {"sizes": sizes, "condition": export.condition}
        terminal.print_json(about | sides | served | loss.as_data())
        return
    terminal.say(f"{export.title} -> {printable(', '.join(map(str, export.outputs)))}", "bold")
    if export.ranges:  # The trace may have narrowed the ranges that were asked for.
        listed = ", ".join(f"{size}={allowed}" for size, allowed in export.ranges.items())
        where = f", where {export.condition}" if export.condition else ""
        terminal.say(printable(f"It serves {listed}{where}."))
    rows = [[f"{(folder / file).stat().st_size:,}", str(folder / file)] for file in files]
    terminal.print_table([">bytes", "file"], rows)
    loss.print()
