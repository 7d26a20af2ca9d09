"""Compiles whole ONNX models for named GPUs, and assembles them with ptxas. It needs no GPU."""

import argparse
import os
import tempfile
from pathlib import Path

import numpy as np

import tensorsched as ts
from benchmarks.ptxas import PTXAS, assemble

HEAD = (
    "| Model | Chip | Launches | Distinct kernels | Most registers | Most spilled bytes "
    "| Weights, MiB | Arena, MiB | Compiling, s | `ptxas`, s |\n" + "|---" * 10 + "|"
)


def cpu_seconds() -> float:
    """Of this process and of its children."""
    return sum(os.times()[:4])


def row(path: Path, arch: str) -> str:
    start = cpu_seconds()
    model = ts.from_onnx(path, target=f"cuda:{arch}", log=False)
    (part,) = model.graph(**np.load(path.with_suffix(".npz")))._parts
    module, compiled = part.module, cpu_seconds()
    assembled, launches = assemble(module.code.decode(), arch), module.launches.run  # type: ignore[union-attr]
    cells = [
        path.stem,
        arch,
        len(launches),
        len({each.function for each in launches}),
        assembled.registers,
        assembled.spilled_bytes,
        f"{sum(each.bytes for each in (*module.constants, *module.derived)) / 2**20:.0f}",
        f"{module.arena_bytes / 2**20:.1f}",
        f"{compiled - start:.1f}",
        f"{cpu_seconds() - compiled:.1f}",
    ]
    return f"| {' | '.join(map(str, cells))} |"


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.models.gpu_static", description=__doc__)
    parser.add_argument("folder", type=Path, help="where benchmarks.models.zoo wrote the models")
    parser.add_argument("--models", nargs="+", default=["minilm", "resnet50"])
    parser.add_argument("--chips", nargs="+", default=["sm_80", "sm_90"])
    options = parser.parse_args()
    paths = [options.folder / f"{name}.onnx" for name in options.models]
    if not PTXAS:
        parser.error("ptxas is not on PATH. docs/gpu.md says how to get it.")
    if missing := [str(path) for path in paths if not path.exists()]:
        parser.error(f"{missing[0]} is missing. Write it with python -m benchmarks.models.zoo.")
    print(HEAD)
    with tempfile.TemporaryDirectory() as cache:
        os.environ["TENSORSCHED_CACHE_DIR"] = cache
        for path in paths:
            for arch in options.chips:
                print(row(path, arch), flush=True)


if __name__ == "__main__":
    main()
