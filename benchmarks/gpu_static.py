"""What can be told of the GPU kernels with no GPU: by ptxas, and by the simulator at full size."""

import argparse

import tensorsched as ts
from benchmarks.cases import GPU_SUITE
from benchmarks.families.base import mismatch
from benchmarks.ptxas import PTXAS, assemble

HEAD = (
    "| Case | Blocks x threads | Shared KiB | Registers, sm_80 and sm_90 | Spilled bytes "
    "| Sector use | Bank conflicts |\n|---|---|---|---|---|---|---|"
)


def row(name: str) -> str:
    case = GPU_SUITE[name]
    declared, arrays = case.declare(), case.arrays()
    assembled = [
        assemble(ts.build(*declared, target=f"cuda:{arch}", log=False).source("ptx"), arch)
        for arch in ("sm_80", "sm_90")
    ]
    kernel = ts.build(*declared, target="cuda-sim", log=False)
    if problem := mismatch(kernel(*arrays), case.reference()):
        raise SystemExit(f"{name} {problem}")
    kernels = kernel.traffic(*arrays)  # type: ignore[attr-defined]
    used = sum(each.sectors * each.sector_use for each in kernels)
    cells = [
        name,
        ", ".join(f"{each.blocks} x {each.threads}" for each in kernels),
        f"{max(each.shared_bytes for each in kernels) / 1024:.0f}",
        ", ".join(str(each.registers) for each in assembled),
        str(sum(each.spilled_bytes for each in assembled)),
        f"{used / sum(each.sectors for each in kernels):.0%}",
        f"{sum(each.bank_conflicts for each in kernels):,}",
    ]
    return f"| {' | '.join(cells)} |"


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu_static", description=__doc__)
    parser.add_argument("--cases", nargs="+", choices=GPU_SUITE, default=list(GPU_SUITE))
    names = parser.parse_args().cases
    if not PTXAS:
        parser.error("ptxas is not on PATH. docs/gpu.md says how to get it.")
    print(HEAD)
    for name in names:
        print(row(name), flush=True)


if __name__ == "__main__":
    main()
