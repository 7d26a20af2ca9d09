"""How each peer is started, and how it turns a `Way` into a call that is ready to time."""

import contextlib
import functools
import importlib.util
import os
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from benchmarks import metaschedule
from benchmarks.families.base import Way, aligned

Call = Callable[[], Any]

CORES = len(os.sched_getaffinity(0))

# Peers keep freed memory, as under the allocators that their tuning guides recommend. With
# glibc's defaults, whether a fresh output page-faults depends on what the process did before.
ENVIRONMENT = {
    "MALLOC_MMAP_MAX_": "0",
    "MALLOC_TRIM_THRESHOLD_": str(2**31),
    "OMP_NUM_THREADS": str(CORES),
    "MKL_NUM_THREADS": str(CORES),
    "OPENBLAS_NUM_THREADS": str(CORES),
    "TVM_NUM_THREADS": str(CORES),
    "JAX_PLATFORMS": "cpu",
    "TORCHINDUCTOR_FREEZING": "1",
    "TORCHINDUCTOR_COMPILE_THREADS": "1",
}
# Either of these overrides OpenBLAS's own choice of kernels and slows NumPy down.
UNSET = ("OPENBLAS_CORETYPE", "OPENBLAS_L2_SIZE")

_process_lifetime = contextlib.ExitStack()


def bind_numpy(way: Way) -> Call:
    return functools.partial(way.code, *map(aligned, [*way.inputs, *way.constants]))


def bind_torch(way: Way) -> Call:
    import torch

    tensors = [torch.from_numpy(aligned(a)) for a in [*way.inputs, *way.constants]]
    return functools.partial(way.code, *tensors)


def bind_inductor(way: Way) -> Call:
    import torch

    class Layer(torch.nn.Module):
        """Holds the constants as parameters, which is what Inductor folds and packs."""

        def __init__(self) -> None:
            super().__init__()
            self.constants = torch.nn.ParameterList(
                torch.nn.Parameter(torch.from_numpy(aligned(a)), requires_grad=False)
                for a in way.constants
            )

        def forward(self, *inputs: Any) -> Any:
            return way.code(*inputs, *self.constants)

    # Earlier cases' guards would be tried, and paid for, on every call.
    torch.compiler.reset()
    function = Layer().eval() if way.constants else lambda *inputs: way.code(*inputs)
    compiled = torch.compile(function, fullgraph=True, dynamic=False)
    return functools.partial(compiled, *(torch.from_numpy(aligned(a)) for a in way.inputs))


def bind_xla(way: Way) -> Call:
    import jax

    inputs = [jax.device_put(aligned(a)) for a in way.inputs]
    compiled = jax.jit(lambda *inputs: way.code(*inputs, *way.constants))
    return lambda: compiled(*inputs).block_until_ready()


def bind_onnxruntime(way: Way) -> Call:
    import onnxruntime
    from onnx import TensorProto, helper, numpy_helper, parser

    feeds = {f"x{i}": aligned(a) for i, a in enumerate(way.inputs)}
    graph = helper.make_graph(
        [parser.parse_node(line) for line in way.code.strip().splitlines()],
        "case",
        [helper.make_tensor_value_info(x, TensorProto.FLOAT, a.shape) for x, a in feeds.items()],
        [helper.make_tensor_value_info("y", TensorProto.FLOAT, None)],
        [
            numpy_helper.from_array(np.ascontiguousarray(a), f"x{i}")
            for i, a in enumerate(way.constants, len(feeds))
        ],
    )
    opsets = [helper.make_opsetid("", 23), helper.make_opsetid("com.microsoft", 1)]
    model = helper.make_model(graph, opset_imports=opsets, ir_version=11)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = CORES
    options.log_severity_level = 3
    session = onnxruntime.InferenceSession(
        model.SerializeToString(), options, providers=["CPUExecutionProvider"]
    )
    return lambda: session.run(["y"], feeds)[0]


def start_torch() -> None:
    import torch

    torch.set_num_threads(CORES)
    # Entered once, so that no call pays for the context manager.
    _process_lifetime.enter_context(torch.inference_mode())


def start_xla() -> None:
    import jax

    # Every call is waited for, so handing it to another thread would only add latency.
    jax.config.update("jax_cpu_enable_async_dispatch", False)


@dataclass(frozen=True)
class Peer:
    title: str
    packages: tuple[str, ...]
    # The method of `Case` that lists this peer's ways.
    dialect: str
    bind: Callable[..., Call]
    start: Callable[[], None] = lambda: None
    takes_eager_ways: bool = True
    to_numpy: Callable[[Any], Any] = np.asarray

    def missing_packages(self) -> list[str]:
        return [name for name in self.packages if importlib.util.find_spec(name) is None]


LIBRARIES = {
    "numpy": Peer("NumPy", ("numpy",), "numpy", bind_numpy),
    "torch": Peer("PyTorch", ("torch",), "torch", bind_torch, start_torch),
    "inductor": Peer("Inductor", ("torch",), "torch", bind_inductor, start_torch, False),
    "xla": Peer("XLA", ("jax",), "jax", bind_xla, start_xla),
    "onnxruntime": Peer("ONNX Runtime", ("onnxruntime", "onnx"), "onnx", bind_onnxruntime),
}
METASCHEDULE = "metaschedule"
PEERS = LIBRARIES | {
    METASCHEDULE: Peer(
        "MetaSchedule",
        ("tvm",),
        METASCHEDULE,
        metaschedule.bind,
        metaschedule.start,
        to_numpy=lambda y: y.numpy(),
    )
}
