"""What a call with device arrays costs over a driver that does nothing. It needs no GPU.

Kernels are loaded on the tests' stand-in driver, whose functions then return at once. PyTorch's
tensors are real ones on the CPU, read by PyTorch's own code, and only their device is changed.
"""

import argparse
import ctypes
import importlib.util
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import timeit
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

import tensorsched as ts
from tensorsched.runtime.cuda import to_device
from tests.gpu import stand_in
from tests.gpu.devices import Foreign

SHAPE, CALLS = (8, 16), 20_000
_TABLE_NAME = b"dlpack_exchange_api"
# A DLPack exchange table that passes each request on to PyTorch's, and calls its CPU a GPU.
_RELABEL = """
void *table[7];
static int (*describe)(void *, int *);
static int relabel(void *tensor, int *out) {
    int error = describe(tensor, out);
    out[2] = 2;
    return error;
}
void wrap(void **theirs) {
    for (int n = 0; n < 7; n++) table[n] = theirs[n];
    describe = theirs[5];
    table[5] = relabel;
}
"""


def kernel_of(launches: int) -> Any:
    """Two inputs and one result."""

    def step(y: ts.Tensor) -> ts.Tensor:
        return ts.compute(SHAPE, lambda i, j: y[i, SHAPE[1] - 1 - j] + b[i, j])

    y = a = ts.placeholder(SHAPE)
    b = ts.placeholder(SHAPE)
    for _ in range(launches):
        y = step(y)
    return ts.build([a, b], y, schedule=ts.Schedule(y), target="cuda")


def pytorch_tensors() -> Callable[[Any], Any]:
    import torch

    path, python = Path(os.environ["STAND_IN_FOLDER"], "relabel.so"), ctypes.pythonapi
    command = ["cc", "-O2", "-shared", "-fPIC", "-xc", "-", "-o", str(path)]
    subprocess.run(command, input=_RELABEL, text=True, check=True)
    shim, name = ctypes.CDLL(str(path)), _TABLE_NAME
    python.PyCapsule_GetPointer.restype = ctypes.c_void_p
    python.PyCapsule_New.restype = ctypes.py_object
    theirs = python.PyCapsule_GetPointer(
        ctypes.py_object(torch.Tensor.__dlpack_c_exchange_api__), name
    )
    shim.wrap(ctypes.c_void_p(theirs))
    torch.Tensor.__dlpack_c_exchange_api__ = python.PyCapsule_New(shim.table, name, None)
    torch.cuda.is_initialized = lambda: True
    return torch.tensor


def kinds() -> Iterator[tuple[str, Callable[[Any], Any]]]:
    yield "Results of earlier calls", to_device
    yield "`__cuda_array_interface__`", Foreign
    if importlib.util.find_spec("torch"):
        yield "PyTorch's tensors", pytorch_tensors()


def microseconds(kernel: Any, make: Callable[[Any], Any], statement: str) -> float:
    """The arguments change places at each call, so every kernel's parameters are set anew."""
    names = {name: make(np.ones(SHAPE, np.float32)) for name in "abc"} | {"f": kernel}
    timer = timeit.Timer(f"{statement}; a, b = b, a", "a, b = pair", globals=names)
    names["pair"] = names["a"], names["b"]
    timer.timeit(2)  # The first call on a stream makes its tables.
    with stand_in.doing_nothing():
        return 1e6 * statistics.median(timer.repeat(7, CALLS)) / CALLS


def main() -> int:
    argparse.ArgumentParser(prog="python -m benchmarks.gpu.calls", description=__doc__).parse_args()
    if not stand_in.IS_STAND_IN:
        if (compiler := shutil.which("cc")) is None:
            raise SystemExit("The stand-in driver needs a C compiler, and there is no cc.")
        with tempfile.TemporaryDirectory() as folder:
            environment = os.environ | stand_in.build_library(folder, compiler)
            command = [sys.executable, "-m", "benchmarks.gpu.calls"]
            return subprocess.run(command, env=environment).returncode
    kernels = kernel_of(1), kernel_of(50)
    print("| Arguments | One kernel | With `out=` | Fifty kernels | With `out=` |")
    print("|---|--:|--:|--:|--:|")
    for label, make in kinds():
        cells = [microseconds(f, make, x) for f in kernels for x in ("f(a, b)", "f(a, b, out=c)")]
        print(f"| {label} | {' | '.join(f'{x:.2f}' for x in cells)} |", flush=True)
    return 0


if __name__ == "__main__":
    raise SystemExit(main())
