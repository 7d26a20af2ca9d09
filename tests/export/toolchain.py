"""Builds C programs for either architecture, and runs them: natively, or else under qemu-user."""

import functools
import json
import os
import re
import shutil
import subprocess
import tempfile
from pathlib import Path

import numpy as np
import pytest

from tensorsched import system
from tensorsched.ir.types import ELEMENT_TYPES
from tensorsched.runtime.export.saving import linker_for
from tensorsched.target import resolve_target

HERE = Path(__file__).parent
HOST = system.architecture()
OTHER = {"x86_64": "aarch64", "aarch64": "x86_64"}[HOST]
BASELINE = {"x86_64": "cpu:x86-64", "aarch64": "cpu:armv8-a"}
# The least that qemu offers for each target, so that an instruction too many is an illegal one.
CHIPS = {
    "cpu:x86-64": "qemu64,-sse3,-cx16",
    "cpu:x86-64-v2": "Nehalem",
    "cpu:x86-64-v3": "Haswell",
    "cpu:armv8-a": "cortex-a53",
    "cpu:cortex-a72": "cortex-a72",
    "cpu:neoverse-n1": "neoverse-n1",
    "cpu:neoverse-v1": "max,pauth=off,sve-default-vector-length=32",
    "cpu:neoverse-v2": "max,pauth=off,sve-default-vector-length=16",
}
STRICT = "-O1", "-Wall", "-Wextra", "-Werror"
_FOLDER = tempfile.TemporaryDirectory()


def need(found, what):
    if not found:
        absent = pytest.fail if os.environ.get("TENSORSCHED_REQUIRE_TOOLS") else pytest.skip
        absent(f"this needs {what}; docs/export.md lists the packages")
    return found


def compiler(arch):
    return need(linker_for(arch), f"a C compiler for {arch}")


def emulator(arch):
    return need(shutil.which(f"qemu-{arch}"), f"qemu-{arch}")


def compiled(arch, program, *arguments):
    command = [compiler(arch), *STRICT, "-o", program, *arguments, "-lm", "-pthread"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return program


def output(folder, *command):
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr
    return done.stdout


def blocks_of_the_manual(kind):
    page = (HERE.parent.parent / "docs/export.md").read_text("utf-8")
    return re.findall(rf"^```{kind}\n(.*?)^```", page, re.M | re.S)


def start(target, chip=None):
    """What goes before a program's path. With `chip`, even this machine's kind is emulated."""
    target = resolve_target(target)
    if target.runs_here and not chip:
        return []
    libraries = [] if target.arch == HOST else ["-L", f"/usr/{target.arch}-linux-gnu"]
    return [emulator(target.arch), *libraries, "-cpu", chip or CHIPS[target.name]]


@functools.cache
def _caller(arch):
    return compiled(arch, Path(_FOLDER.name, arch), HERE / "call.c", "-ldl")


class Failed(Exception):
    """With the export's own message."""


def call(folder, name, target, *inputs, chip=None, out=None):
    """The outputs of the export's shared library, called from C. One with sizes needs `out`."""
    manifest = json.loads(Path(folder, f"{name}.tensorsched.json").read_text())
    described = manifest["outputs"]
    outputs = out or [np.empty(x["shape"], ELEMENT_TYPES[x["dtype"]].numpy) for x in described]
    lengths = [str(each.nbytes) for each in (*inputs, *outputs)]
    sizes = " ".join(str(inputs[x["argument"]].shape[x["axis"]]) for x in manifest.get("sizes", ()))
    arch, before = resolve_target(target).arch, start(target, chip)
    # qemu, unlike any x86 chip, faults on the lanes that a masked load leaves out.
    margin = "64" if before and arch == "x86_64" else "0"
    done = subprocess.run(
        [*before, _caller(arch), name, margin, sizes, str(len(inputs)), *lengths],
        cwd=folder,
        input=b"".join(each.tobytes() for each in inputs),
        capture_output=True,
    )
    if done.returncode in (1, 2):
        raise (Failed, IndexError)[done.returncode - 1](done.stdout.decode())
    assert done.returncode == 0, f"status {done.returncode}: {done.stderr.decode()[-500:]}"
    offset = 0
    for each in outputs:
        each[...] = np.ndarray(each.shape, each.dtype, done.stdout, offset)
        offset += each.nbytes
    return outputs
