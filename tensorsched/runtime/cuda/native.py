"""Compiles this folder's LLVM IR, and links it with the driver."""

import ctypes
import dataclasses
import functools
from collections.abc import Callable
from ctypes import CFUNCTYPE, PYFUNCTYPE, c_int, c_uint64, c_void_p, py_object
from typing import Any

from tensorsched.codegen.module import Module
from tensorsched.codegen.native import compile_object
from tensorsched.driver import library
from tensorsched.forks import ProcessLock
from tensorsched.lowering.gpu.shared_memory import ALIGNMENT
from tensorsched.runtime.cache import cached_module
from tensorsched.runtime.cuda.dlpack import CUDA_DEVICE
from tensorsched.runtime.linker import Library
from tensorsched.runtime.sources import TYPE_OFFSET, filled
from tensorsched.target import resolve_target

NOWHERE = -1  # It is no array's address.
DECLINED = 1 << 62  # the status of a call on a stream that has begun to capture
# How the entry reads an argument, which it finds by the argument's type.
OWN_KIND, PYTORCH_KIND, INTERFACE_KIND = range(3)
# What the entry is given, in this order, and the names that it looks up.
OBJECTS = "array_type", "current_stream", "kinds", "modules"
NAMES = (
    *("_block", "_form", "_home", "pop", "is_neg", "torch", "__cuda_array_interface__"),
    *("data", "mask", "shape", "stream", "strides", "typestr"),
)
# The first fields of the named tuples that the entry reads.
_FIELDS = {
    "block": ("address", "queue"),
    "form": ("shape", "typestr", "tensor"),
    "route": ("address", "queue", "spares"),
}
# A status names one of these by its position.
_DRIVER_FUNCTIONS = (
    *("cuCtxGetCurrent", "cuCtxPushCurrent_v2", "cuCtxPopCurrent_v2", "cuPointerGetAttribute"),
    *("cuStreamIsCapturing", "cuTensorMapEncodeTiled", "cuLaunchKernel", "cuGraphLaunch"),
    *("cuGraphExecKernelNodeSetParams_v2", "cuMemsetD8Async", "cuMemcpyDtoHAsync_v2"),
    "cuStreamSynchronize",
)
_LOADING = ProcessLock()


@dataclasses.dataclass(frozen=True)
class Native:
    initialize: Callable[[tuple[object, ...]], None]
    bind: Callable[[tuple[object, ...]], Callable[..., Any]]
    submit: Callable[[int, object, object], int]
    capsule: Callable[[object, int, int, int, int], object]
    pytorch_exchange: c_void_p


@functools.cache
def native() -> Native:
    with _LOADING.held():  # Threads that race here must agree on one copy of its variables.
        return _loaded()


def check_status(status: int) -> None:
    function, error = divmod(status, 1 << 32)
    library.check(_DRIVER_FUNCTIONS[function], error)


@functools.cache
def _loaded() -> Native:
    host, source = dataclasses.replace(resolve_target("cpu"), threads=1), _source()
    module = cached_module(
        f"{host!r}\n{source}",
        lambda: Module(compile_object(source, host), (), (), (), (), 0, 0, ()),
    )
    # A driver for CUDA 11 has no tensor maps, and a module that needs one is refused before this.
    unused = ctypes.cast(ctypes.CDLL(None).abort, c_void_p).value or 0
    imports = {name: library.address(name) or unused for name in _DRIVER_FUNCTIONS}
    names = "ts_initialize", "ts_bind", "ts_submit", "ts_capsule", "ts_pytorch_exchange"
    linked = Library(module.code, names, imports)
    linked.keep_for_ever()  # Other libraries free our results through this code.
    initialize, bind, submit, capsule, exchange = map(linked.address, names)
    return Native(
        PYFUNCTYPE(None, py_object)(initialize),
        PYFUNCTYPE(py_object, py_object)(bind),
        CFUNCTYPE(c_uint64, c_void_p, c_void_p, c_void_p)(submit),
        PYFUNCTYPE(py_object, py_object, c_void_p, c_void_p, c_int, c_int)(capsule),
        c_void_p.from_address(exchange),
    )


def _source() -> str:
    positions = {name: n for n, name in enumerate((*OBJECTS, *NAMES))}
    positions |= {name: n for n, name in enumerate(_DRIVER_FUNCTIONS)}
    for kind, fields in _FIELDS.items():
        positions |= {f"{kind}_{field}": n for n, field in enumerate(fields)}
    return filled(
        "calling.ll",
        *(f"cuda/{name}.ll" for name in ("submit", "arguments", "entry", "capsules")),
        **positions,
        type_offset=TYPE_OFFSET,
        alignment=ALIGNMENT,
        nowhere=NOWHERE,
        declined=DECLINED,
        own_kind=OWN_KIND,
        pytorch_kind=PYTORCH_KIND,
        cuda_device=CUDA_DEVICE,
        device_ordinal=library.CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL,
        no_interleave=library.CU_TENSOR_MAP_INTERLEAVE_NONE,
        l2_promotion=library.CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
        zero_fill=library.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
    )
