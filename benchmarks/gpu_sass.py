"""Counts the machine instructions of our main loops and of Triton's, for the same tile.

It needs `pip install triton`, whose `ptxas` assembles both sides, and no GPU.
"""

import re
import subprocess
import tempfile
from pathlib import Path
from typing import Any

import triton

import tensorsched as ts
from benchmarks import gpu_triton
from tests.gpu.products import arrays_for, assert_close, attention, derived, matmul

TOOLS = Path(triton.__file__).parent / "backends" / "nvidia" / "bin"
HEAD = (
    "| Kernel | Chip | Instructions | Warps | Ours | Triton's | Ratio | Registers | Spilled bytes "
    "| Bank conflicts |\n|---|---|---|--:|--:|--:|--:|--:|--:|--:|"
)
STAGES = 3
MATMUL, ATTENTION = {"rows": 128, "columns": 128, "depth": 64}, {"queries": 128, "keys": 64}
# For each setting of the knob "hopper": the chip, a block's warps, and what the kernels use.
SETTINGS = {0: (80, 4, "mma"), 1: (90, 8, "wgmma"), 2: (90, 8, "wgmma, bulk copies")}


def assembled(ptx: str) -> tuple[list[str], int, int]:
    """The main loop, the registers and the spilled bytes of a module with one kernel."""
    with tempfile.TemporaryDirectory() as folder:
        source, binary = Path(folder, "kernel.ptx"), Path(folder, "kernel.cubin")
        source.write_text(re.sub(r"\.version \S+", ".version 8.8", ptx))
        arch = re.findall(r"\.target (\w+)", ptx)[0]
        report, listing = (
            subprocess.run(command, capture_output=True, text=True, check=True)
            for command in (
                [TOOLS / "ptxas", "-v", "-arch", arch, source, "-o", binary],
                [TOOLS / "cuobjdump", "-sass", binary],
            )
        )
    registers, spills = (
        re.findall(rf"(\d+) {x}", report.stderr) for x in ("registers", "bytes sp")
    )
    return main_loop(listing.stdout), int(registers[0]), sum(map(int, spills))


def main_loop(sass: str) -> list[str]:
    """The shortest of the loops that have the most tensor-core instructions."""
    code = {int(at, 16): text for at, text in re.findall(r"/\*(\w{4})\*/\s+(.*?);", sass)}
    jumps = ((at, re.findall(r"BRA.*0x(\w+)", text)) for at, text in code.items())
    loops = [
        [text for at, text in code.items() if int(to[0], 16) <= at <= end]
        for end, to in jumps
        if to
    ]
    return max(loops, key=lambda loop: (sum("MMA" in text for text in loop), -len(loop)))


def row(name: str, hopper: int) -> str:
    chip, warps, uses = SETTINGS[hopper]
    if name == "matmul":
        knobs, full, small = MATMUL, (4096,) * 3, (256, 256, 512)
        full, small = (matmul(*shape, result="float16") for shape in (full, small))
        kernel = gpu_triton.bulk_matmul if hopper == 2 else gpu_triton.matmul
        types = {"a": "tensordesc<fp16[128,64]>", "b": "tensordesc<fp16[64,128]>"}
        theirs = gpu_triton.compiled(
            kernel, chip, warps, STAGES, types if hopper == 2 else {}, n=4096, **knobs
        )
    else:
        knobs, full, small = ATTENTION, attention(2048, 64, heads=16), attention(512, 64)
        theirs = gpu_triton.compiled(
            gpu_triton.attention, chip, warps, STAGES, n=2048, width=64, **knobs
        )

    def built(case: tuple, target: str) -> Any:
        schedule = derived(case[1], target, hopper=hopper, buffers=STAGES, **knobs)
        return ts.build(*case, schedule=schedule, target=target)

    simulated = built(small, f"cuda-sim:sm_{chip}")
    assert_close(simulated, *small)
    (traffic,) = simulated.traffic(*arrays_for(small[0]))
    assert traffic.threads == 32 * warps
    ours, registers, spilled = assembled(built(full, f"cuda:sm_{chip}").source("ptx"))
    triton_loop = assembled(theirs.asm["ptx"])[0]
    # Both loops must do the same work in a trip.
    assert len({sum("MMA" in text for text in loop) for loop in (ours, triton_loop)}) == 1
    counts = len(ours), len(triton_loop), f"{len(ours) / len(triton_loop):.2f}"
    cells = name, f"sm_{chip}", uses, warps, *counts, registers, spilled, traffic.bank_conflicts
    return f"| {' | '.join(map(str, cells))} |"


if __name__ == "__main__":
    print(HEAD)
    for name in "matmul", "attention":
        for hopper in SETTINGS:
            print(row(name, hopper), flush=True)
