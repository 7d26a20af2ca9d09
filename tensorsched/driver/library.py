"""libcuda's functions and constants, as cuda.h has them.

A name is the exact symbol, so that its arguments can never change. None is a `_ptsz` variant, and
so stream 0 is the legacy default stream, as it is in PyTorch and CuPy.
"""

import ctypes
import functools
from ctypes import byref, c_char_p, c_int, c_uint, c_void_p
from typing import Any

from tensorsched.errors import DeviceError

CUDA_ERROR_OUT_OF_MEMORY = 2
CU_EVENT_DISABLE_TIMING = 2
CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES = 8
CU_JIT_ERROR_LOG_BUFFER = 5
CU_JIT_ERROR_LOG_BUFFER_SIZE_BYTES = 6
CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL = 9
CU_STREAM_CAPTURE_MODE_RELAXED = 2
CU_STREAM_NON_BLOCKING = 1
CU_TENSOR_MAP_DATA_TYPE_UINT8 = 0
CU_TENSOR_MAP_DATA_TYPE_UINT16 = 1
CU_TENSOR_MAP_DATA_TYPE_UINT32 = 2
CU_TENSOR_MAP_DATA_TYPE_UINT64 = 4
CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE = 0  # which fills with zeros
CU_TENSOR_MAP_INTERLEAVE_NONE = 0
CU_TENSOR_MAP_L2_PROMOTION_L2_128B = 2
CU_TENSOR_MAP_SWIZZLE_NONE = 0
CU_TENSOR_MAP_SWIZZLE_32B = 1
CU_TENSOR_MAP_SWIZZLE_64B = 2
CU_TENSOR_MAP_SWIZZLE_128B = 3

# Each argument is "w", a word of 64 bits such as a pointer or a size, or "i", of 32 bits or fewer.
ARGUMENTS = {
    "cuCtxGetCurrent": "w",
    "cuCtxPopCurrent_v2": "w",
    "cuCtxPushCurrent_v2": "w",
    "cuCtxSynchronize": "",
    "cuEventCreate": "wi",
    "cuEventDestroy_v2": "w",
    "cuEventElapsedTime": "www",
    "cuEventRecord": "ww",
    "cuEventSynchronize": "w",
    "cuFuncSetAttribute": "wii",
    "cuGetErrorName": "iw",
    "cuGetErrorString": "iw",
    "cuGraphAddKernelNode_v2": "wwwww",
    "cuGraphCreate": "wi",
    "cuGraphDestroy": "w",
    "cuGraphExecDestroy": "w",
    "cuGraphExecKernelNodeSetParams_v2": "www",
    "cuGraphInstantiateWithFlags": "www",
    "cuGraphLaunch": "ww",
    "cuLaunchKernel": "wiiiiiiiwww",
    "cuMemcpyDtoDAsync_v2": "wwww",
    "cuMemcpyDtoHAsync_v2": "wwww",
    "cuMemcpyHtoDAsync_v2": "wwww",
    "cuMemsetD8Async": "wiww",
    "cuModuleGetFunction": "www",
    "cuModuleLoadDataEx": "wwiww",
    "cuModuleUnload": "w",
    "cuPointerGetAttribute": "wiw",
    "cuStreamCreate": "wi",
    "cuStreamGetCaptureInfo_v2": "wwwwww",
    "cuStreamIsCapturing": "ww",
    "cuStreamSynchronize": "w",
    "cuStreamWaitEvent": "wwi",
    "cuTensorMapEncodeTiled": "wiiwwwwwiiii",
    "cuThreadExchangeStreamCaptureMode": "w",
}
# What serves in a driver for CUDA 11. Its nodes read only the start of `KernelNodeParams`.
_BEFORE_CUDA_12 = {
    "cuGraphAddKernelNode_v2": "cuGraphAddKernelNode",
    "cuGraphExecKernelNodeSetParams_v2": "cuGraphExecKernelNodeSetParams",
}


class KernelNodeParams(ctypes.Structure):
    """CUDA_KERNEL_NODE_PARAMS_v2."""

    _fields_ = (
        ("func", c_void_p),
        ("gridDim", c_uint * 3),
        ("blockDim", c_uint * 3),
        ("sharedMemBytes", c_uint),
        ("kernelParams", c_void_p),
        ("extra", c_void_p),
        ("kern", c_void_p),
        ("ctx", c_void_p),
    )


@functools.cache
def opened() -> ctypes.CDLL:
    return ctypes.CDLL("libcuda.so.1")


def address(name: str) -> int | None:
    """None if the driver is too old to have the function."""
    for symbol in name, _BEFORE_CUDA_12.get(name, name):
        if hasattr(opened(), symbol):
            return ctypes.cast(getattr(opened(), symbol), c_void_p).value
    return None


@functools.cache
def function(name: str) -> Any:
    """It takes numbers, bytes and ctypes' references, and gives the driver's status."""
    if (found := address(name)) is None:
        raise DeviceError(f"this NVIDIA driver has no {name}. Install a newer one.")
    kinds = [c_void_p if kind == "w" else c_uint for kind in ARGUMENTS[name]]
    return ctypes.CFUNCTYPE(c_int, *kinds)(found)


def call(name: str, *arguments: object) -> None:
    check(name, function(name)(*arguments))


def create(name: str, *arguments: object) -> int:
    """The handle that a function stores through its first argument."""
    call(name, byref(handle := c_void_p()), *arguments)
    return handle.value or 0


def check(name: str, status: int) -> None:
    if status:
        code, text = c_char_p(), c_char_p()
        function("cuGetErrorName")(status, byref(code))
        function("cuGetErrorString")(status, byref(text))
        known = code.value and text.value and f"{text.value.decode()} ({code.value.decode()})"
        raise DeviceError(f"{name} failed: {known or f'error {status}'}")
