"""One system's process, which loads a model and times it."""

import json
import os
import statistics
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

CORES = len(os.sched_getaffinity(0))
CALLS_A_ROUND = 5

Call = Callable[[], np.ndarray]


def onnxruntime_call(path: Path, inputs: dict[str, np.ndarray]) -> Call:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = CORES
    session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
    return lambda: session.run(None, inputs)[0]


def openvino_call(path: Path, inputs: dict[str, np.ndarray]) -> Call:
    import openvino

    settings = {"INFERENCE_PRECISION_HINT": "f32", "INFERENCE_NUM_THREADS": CORES}
    request = openvino.compile_model(path, "CPU", settings).create_infer_request()
    return lambda: request.infer(inputs, share_inputs=True, share_outputs=True)[0]


def our_call(
    path: Path, inputs: dict[str, np.ndarray], log: Any = False, tune: float = 0, **options: Any
) -> Call:
    import tensorsched as ts

    model = ts.from_onnx(path, log=False if tune else log, **options)
    if tune:
        import autotune

        autotune.tune_model(model, seconds=tune, log=log, **inputs)
    return lambda: first_of(model(**inputs))


def torch_call(path: Path, inputs: dict[str, np.ndarray], backend: str | None) -> Call:
    import warnings

    import torch

    from benchmarks.models.zoo import torch_module

    torch.set_num_threads(CORES)
    model, tensors = torch_module(path.stem), [*map(torch.from_numpy, inputs.values())]
    if backend == "tensorsched":
        # It warns of whatever it leaves to PyTorch, and every kernel here must be ours.
        warnings.filterwarnings("error", message=".*tensorsched")
        model = torch.compile(model, backend=backend, fullgraph=True, options={"log": False})
    elif backend:
        model = torch.compile(model, backend=backend)

    def call() -> np.ndarray:
        with torch.no_grad():
            return model(*tensors).numpy()

    return call


def first_of(result: Any) -> np.ndarray:
    return result[0] if isinstance(result, tuple) else result


def call_for(system: str, path: Path, **options: Any) -> Call:
    with np.load(path.with_suffix(".npz")) as arrays:
        inputs = dict(arrays)
    if system == "onnxruntime":
        return onnxruntime_call(path, inputs)
    if system == "openvino":
        return openvino_call(path, inputs)
    if system in ("untuned", "tuned"):
        return our_call(path, inputs, **options)
    if system == "winograd":
        return our_call(path, inputs, passes={"winograd": True})
    backends = {"torch": None, "inductor": "inductor", "torch.compile": "tensorsched"}
    return torch_call(path, inputs, backends[system])


class Server:
    def __init__(self, system: str) -> None:
        self.system = system

    def prepare(self, path: str, answer: str, **options: Any) -> dict[str, Any]:
        self.call = call_for(self.system, Path(path), **options)
        np.save(answer, self.call())
        return {}

    def flops(self, path: str) -> dict[str, Any]:
        import autotune
        import tensorsched as ts

        with np.load(Path(path).with_suffix(".npz")) as inputs:
            kernels = autotune.profile(ts.from_onnx(path, log=False), **inputs).kernels
        return {"flops": sum(kernel.flops for kernel in kernels)}

    def time(self) -> dict[str, Any]:
        times = []
        for _ in range(1 + CALLS_A_ROUND):  # The first warms the caches and wakes the threads.
            start = time.perf_counter()
            self.call()
            times.append(time.perf_counter() - start)
        return {"seconds": statistics.median(times[1:])}


def first_answer(system: str, path: Path) -> None:
    """Prints when the first answer came, and the most memory held by the tenth."""
    call = call_for(system, path)
    call()
    answered = time.time()
    for _ in range(9):
        call()
    with open("/proc/self/status") as status:
        (peak,) = (int(line.split()[1]) * 1024 for line in status if line.startswith("VmHWM"))
    print(json.dumps({"answered": answered, "peak_bytes": peak}))


if __name__ == "__main__":
    if len(sys.argv) > 2:
        first_answer(sys.argv[1], Path(sys.argv[2]))
    else:
        from benchmarks.replies import serve

        serve(Server(sys.argv[1]))
