"""NVIDIA's assembler, which needs no GPU."""

import os
import re
import shutil
import subprocess
import tempfile
from pathlib import Path
from typing import NamedTuple

PTXAS = shutil.which("ptxas")


class Assembled(NamedTuple):
    """The most that any kernel takes."""

    registers: int
    spilled_bytes: int
    stack_bytes: int
    warnings: list[str]  # Such as that it had to run each `wgmma` to its end before the next.


def assemble(ptx: str, arch: str) -> Assembled:
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "kernels.ptx")
        path.write_text(ptx)
        arch += "a" * (f".target {arch}a" in ptx)  # Such code is for that one chip.
        command = [PTXAS or "ptxas", "-v", "-arch", arch, str(path), "-o", os.devnull]
        done = subprocess.run(command, capture_output=True, text=True)
    if done.returncode:
        raise RuntimeError(f"ptxas refuses the code for {arch}:\n{done.stderr}")
    words = "registers", "bytes spill", "bytes stack frame"
    found = (re.findall(rf"(\d+) {each}", done.stderr) for each in words)
    warnings = re.findall(r".*(?:warning|\(C\d+\)).*", done.stderr)
    return Assembled(*(max(map(int, numbers), default=0) for numbers in found), warnings)
