"""Times one case on the GPU. Both sides make whole calls from Python, each with a fresh result."""

import argparse
import functools
import importlib.metadata
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import autotune
import tensorsched as ts
from autotune.measure.timing import OnDevice, benchmark
from benchmarks.families.base import Array, Case
from benchmarks.gpu.cases import CASES, problem_with, relative_error
from benchmarks.gpu.results import PASSED, Results
from tensorsched import driver
from tensorsched.driver import library
from tensorsched.runtime.cuda import to_device
from tensorsched.runtime.cuda.context import context_of
from tensorsched.target import resolve_target

SECONDS_EACH = 0.2
# Calls are timed in groups of this length, beside which the wait at their end is short.
GROUP_SECONDS = 0.005
PEER_ERROR = 0.01


def whole_calls(function: Callable[..., object], arguments: Sequence[object]) -> OnDevice:
    def wait() -> None:
        with context_of(0).current():
            library.call("cuCtxSynchronize")

    def seconds_each(calls: int) -> float:
        wait()
        start = time.perf_counter()
        for _ in range(calls):
            function(*arguments)
        wait()
        return (time.perf_counter() - start) / calls

    return OnDevice(seconds_each, GROUP_SECONDS)


def pytorch_calls(case: Case, operands: dict[str, Array], reference: Array) -> Iterator[OnDevice]:
    """Each of its idioms that runs on a GPU and is right. float32 is not rounded to TF32."""
    import torch

    torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = False
    torch.backends.cudnn.benchmark = True
    for way in case.torch(*(array.astype(case.dtypes[name]) for name, array in operands.items())):
        try:
            tensors = [torch.from_numpy(x).cuda() for x in (*way.inputs, *way.constants)]
            result = way.restore(way.code(*tensors).float().cpu().numpy())
        except (RuntimeError, NotImplementedError, TypeError) as error:  # an idiom for a CPU alone
            print(f"PyTorch's way {way.name!r} does not run: {error}")
            continue
        if (off := relative_error(result, reference)) <= PEER_ERROR:
            yield whole_calls(way.code, tensors)
        else:
            print(f"PyTorch's way {way.name!r} is off by a relative {off:.2g}")


def time_case(case: Case, options: argparse.Namespace, add: Callable[..., None]) -> None:
    """The untuned figures are written first, so that they outlive a failure of the tuner."""
    operands = case.operands()
    reference, declared = case.reference(operands), case.declare(operands)
    given: list[Any]
    if options.pytorch:
        import torch

        peers = list(pytorch_calls(case, operands, reference))
        given = [torch.from_numpy(x).cuda() for x in case.arrays(operands)]
    else:
        peers, given = [], [*map(to_device, case.arrays(operands))]
    ours: dict[str, OnDevice] = {}

    def enter(name: str, kernel: Any) -> None:
        if problem := problem_with(case, kernel(*given).get(), reference):
            raise SystemExit(f"Our {name} kernel {problem}")
        ours[name] = whole_calls(kernel, given)
        calls = [*ours.values(), *peers, OnDevice(kernel.timer(*given))]
        *times, alone = benchmark(calls, SECONDS_EACH)
        add(**dict(zip(ours, times, strict=False)), kernels=alone)
        if peers:
            add(pytorch=min(times[len(ours) :]))

    enter("untuned", ts.build(*declared, target="cuda", log=False))
    if options.seconds:
        tuned = autotune.tune(*declared, target="cuda", seconds=options.seconds, log=options.log)
        enter("tuned", tuned.kernel)


def software(with_pytorch: bool) -> str:
    found = [f"Python {sys.version.split()[0]}", type(driver.binding()).__name__]
    found.append(f"llvmlite {importlib.metadata.version('llvmlite')}")
    if with_pytorch:
        try:
            import torch
        except ImportError:
            raise SystemExit(
                "PyTorch is not installed. Install it, or give --no-pytorch."
            ) from None
        if not torch.cuda.is_available():
            raise SystemExit("This PyTorch cannot use the GPU. Install another, or --no-pytorch.")
        found.append(f"PyTorch {torch.__version__}")
    return ", ".join(found)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", type=Path)
    parser.add_argument("step", choices=["machine", *CASES])
    parser.add_argument("--seconds", type=float)
    parser.add_argument("--log", type=Path)
    parser.add_argument("--no-pytorch", dest="pytorch", action="store_false")
    options = parser.parse_args()
    add = functools.partial(Results(options.results).add, options.step)
    try:
        chip = resolve_target("cuda").chip
    except ts.Error as error:
        raise SystemExit(f"{error}") from None
    if options.step == "machine":
        add(software=software(options.pytorch), chip=chip, state=PASSED)
        return
    add(chip=chip)
    time_case(CASES[options.step], options, add)
    add(state=PASSED)


if __name__ == "__main__":
    main()
