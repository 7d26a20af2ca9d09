"""On a real GPU: run its tests, then time the suite beside PyTorch. It needs no network."""

import argparse
import statistics
import subprocess
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

import autotune
import tensorsched as ts
from autotune.measure.timing import OnDevice, benchmark
from benchmarks.cases import GPU_SUITE
from benchmarks.families.base import Array, Case, mismatch
from tensorsched.target import resolve_target

ROOT = Path(__file__).resolve().parents[1]
SECONDS_EACH = 0.2
# The share of PyTorch's speed that is aimed at.
AIMS = {
    **dict.fromkeys(["matmul_128", "matmul_1024", "matmul_ffn", "matmul_prime"], 0.9),
    "matmul_float16": 0.6,
    **dict.fromkeys(["conv_stem", "conv_56", "conv_14", "conv_1x1", "dense_gelu"], 1.0),
    **dict.fromkeys(["add_layernorm", "attention", "blur"], 1.0),
}


def ours(case: Case, reference: Array, seconds: float, log: Path | None) -> list[OnDevice]:
    """Untuned, and then tuned if there is time for that."""
    declared, arrays = case.declare(), case.arrays()
    kernels: list[Any] = [ts.build(*declared, target="cuda", log=False)]
    if seconds:
        tuned = autotune.tune(*declared, target="cuda", seconds=seconds, log=log or False)
        kernels.append(tuned.kernel)
    for kernel in kernels:
        if problem := mismatch(kernel(*arrays), reference):
            raise ts.Error(f"our kernel {problem}")
    return [OnDevice(kernel.timer(*arrays)) for kernel in kernels]


def pytorch(case: Case, reference: Array) -> Iterator[OnDevice]:
    """Each of its idioms that runs on a GPU and is right. float32 is not rounded to TF32."""
    import torch

    torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = False
    torch.backends.cudnn.benchmark = True

    def timer(code: Callable[..., Any], tensors: list[Any]) -> OnDevice:
        def seconds_each(calls: int) -> float:
            start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
            start.record()
            for _ in range(calls):
                code(*tensors)
            end.record()
            end.synchronize()
            return float(start.elapsed_time(end)) / 1000 / calls

        return OnDevice(seconds_each)

    operands = [array.astype(case.dtypes[name]) for name, array in case.operands().items()]
    for way in case.torch(*operands):
        try:
            tensors = [torch.from_numpy(x).cuda() for x in (*way.inputs, *way.constants)]
            result = way.restore(way.code(*tensors).float().cpu().numpy())
        except (RuntimeError, NotImplementedError):  # an idiom for the CPU alone
            continue
        if np.allclose(result, reference, 1e-2, 1e-2 * np.abs(reference).mean()):
            yield timer(way.code, tensors)


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu", description=__doc__)
    add = parser.add_argument
    add("--cases", nargs="+", choices=GPU_SUITE, default=list(GPU_SUITE))
    add("--seconds", type=float, default=15, help="of tuning for each case; 0 for none")
    add("--log", type=Path, help="keep the tuning records in this file")
    add("--no-tests", dest="tests", action="store_false")
    add("--no-pytorch", dest="pytorch", action="store_false")
    options = parser.parse_args()
    try:
        print(f"On {resolve_target('cuda').chip}", flush=True)
    except ts.DeviceError as error:
        parser.error(str(error))
    if options.pytorch:
        import torch

        if not torch.cuda.is_available():
            parser.error("this PyTorch cannot use the GPU. Install a CUDA build, or --no-pytorch.")
    tests = [sys.executable, "-m", "pytest", "-q", "tests/gpu/on_device.py"]
    failed = options.tests and subprocess.run(tests, cwd=ROOT).returncode != 0

    print(
        "| Case | Untuned µs | Tuned µs | PyTorch µs | Speed-up | Aim |\n|---|---|---|---|---|---|"
    )
    ratios = []
    for name in options.cases:
        case = GPU_SUITE[name]
        reference = case.reference()
        try:
            own = ours(case, reference, options.seconds, options.log)
            theirs = list(pytorch(case, reference)) if options.pytorch else []
            times = [1e6 * each for each in benchmark([*own, *theirs], SECONDS_EACH)]
        except ts.Error as error:
            print(f"| {name} | failed: {error} |", flush=True)
            failed = True
            continue
        best, peer = times[len(own) - 1], min(times[len(own) :], default=None)
        ratios += [peer / best] if peer and case.scored else []
        cells = (
            times[0],
            best if options.seconds else None,
            peer,
            peer and peer / best,
            AIMS.get(name),
        )
        print(f"| {name} | {' | '.join(f'{x:,.2f}' if x else '' for x in cells)} |", flush=True)
    if ratios:
        print(f"\nGeometric mean of the speed-ups: {statistics.geometric_mean(ratios):.2f}")
    return int(failed)


if __name__ == "__main__":
    raise SystemExit(main())
