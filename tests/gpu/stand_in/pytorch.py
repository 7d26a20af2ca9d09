"""As much of PyTorch's CUDA side as the tests use, for where there is only the stand-in driver.

It follows PyTorch's sources: side streams do not block, the array interface names no stream, a
freed tensor's memory serves its stream's next one at once, and `from_dlpack` passes the current
stream. On a real GPU the same tests use the real PyTorch.
"""

import contextlib
import ctypes
import math
import threading
from collections import defaultdict
from ctypes import CFUNCTYPE, PYFUNCTYPE, c_char_p, c_int, c_int64, c_void_p, py_object
from types import SimpleNamespace

import ml_dtypes
import numpy as np

from tensorsched.driver import library
from tensorsched.runtime.cuda.context import context_of

float32, int32, bfloat16 = np.dtype("float32"), np.dtype("int32"), np.dtype(ml_dtypes.bfloat16)
_CODES = {float32: 2, int32: 0, np.dtype("int64"): 0, bfloat16: 4}
_state, _spares = threading.local(), defaultdict(list)


def _python(name, result, *arguments):
    return PYFUNCTYPE(result, *arguments)((name, ctypes.pythonapi))


def driver_call(name, *arguments):
    """Any of the driver's functions, on the first GPU."""
    given = [c_void_p(each) if isinstance(each, int) else each for each in arguments]
    with context_of(0).current():
        library.check(name, getattr(library.opened(), name)(*given))


def made_by(name, *arguments):
    driver_call(name, ctypes.byref(handle := c_void_p()), *arguments)
    return handle.value


class Stream:
    def __init__(self, handle=None):
        self.cuda_stream = made_by("cuStreamCreate", 1) if handle is None else handle

    def synchronize(self):
        driver_call("cuStreamSynchronize", self.cuda_stream)


def _current():
    return getattr(_state, "stream", 0)


@contextlib.contextmanager
def _on(stream):
    before, _state.stream = _current(), stream.cuda_stream
    try:
        yield
    finally:
        _state.stream = before


class CUDAGraph:
    def replay(self):
        driver_call("cuGraphLaunch", self.executable, _current())


@contextlib.contextmanager
def _capturing(graph):
    driver_call("cuCtxSynchronize")
    with _on(stream := Stream()):
        driver_call("cuStreamBeginCapture_v2", stream.cuda_stream, 0)
        _state.is_capturing = True
        try:
            yield
        finally:
            _state.is_capturing = False
            driver_call("cuStreamEndCapture", stream.cuda_stream, ctypes.byref(made := c_void_p()))
    graph.executable = made_by("cuGraphInstantiateWithFlags", made, 0)


cuda = SimpleNamespace(
    CUDAGraph=CUDAGraph,
    Stream=Stream,
    current_stream=lambda device=0: Stream(_current()),
    empty_cache=lambda: None,
    graph=_capturing,
    is_current_stream_capturing=lambda: getattr(_state, "is_capturing", False),
    is_initialized=lambda: True,
    stream=_on,
    synchronize=lambda: driver_call("cuCtxSynchronize"),
    _sleep=lambda cycles: None,  # The stand-in is late enough.
)


class _Storage:
    def __init__(self, size):
        self._home = _spares[_current(), size]
        self.address = self._home.pop() if self._home else made_by("cuMemAlloc_v2", max(size, 1))

    def __del__(self):
        self._home.append(self.address)


class _Foreign:
    def __init__(self, managed):
        self._managed = managed

    def __del__(self):
        CFUNCTYPE(None, c_void_p)(c_void_p.from_address(self._managed + 16).value)(self._managed)


@CFUNCTYPE(c_int, py_object, c_void_p)
def _describe(tensor, out):
    """It writes a DLTensor by its offsets, so as not to lean on the runtime's own structure."""
    words, rank = (c_int64 * 6).from_address(out), len(tensor.shape)
    element = _CODES[tensor.dtype] | 8 * tensor.dtype.itemsize << 8 | 1 << 16
    steps = ctypes.addressof(tensor._layout)
    words[:] = tensor.data_ptr(), 2, rank | element << 32, steps, steps + 8 * rank, 0
    return 0


@CFUNCTYPE(c_int, c_int, c_int, c_void_p)
def _tell_stream(device_type, device, out):
    c_void_p.from_address(out).value = _current() if (device_type, device) == (2, 0) else 0
    return 0


_TABLE = (c_void_p * 7)(
    1 | 3 << 32, 0, 0, 0, 0, *(ctypes.cast(each, c_void_p) for each in (_describe, _tell_stream))
)
_TABLE_NAME, _USED_NAME = b"dlpack_exchange_api", b"used_dltensor_versioned"


class Tensor:
    __dlpack_c_exchange_api__ = _python("PyCapsule_New", py_object, c_void_p, c_char_p, c_void_p)(
        _TABLE, _TABLE_NAME, None
    )

    def __init__(self, owner, address, shape, dtype, strides=None, is_negative=False):
        self._owner, self._address, self._is_negative = owner, address, is_negative
        self.shape, self.dtype, self.nbytes = tuple(shape), dtype, math.prod(shape) * dtype.itemsize
        self._strides = strides or [math.prod(shape[n + 1 :]) for n in range(len(shape))]
        self._layout = (c_int64 * (2 * len(shape)))(*shape, *self._strides)

    def data_ptr(self):
        return self._address

    def is_neg(self):
        return self._is_negative

    def _neg_view(self):
        return Tensor(self._owner, self._address, self.shape, self.dtype, is_negative=True)

    def __getitem__(self, part):
        picked = range(*self.shape)[part]
        address = self._address + picked.start * self.dtype.itemsize
        return Tensor(self._owner, address, [len(picked)], self.dtype, [picked.step])

    def copy_(self, other):
        driver_call("cuMemcpyDtoDAsync_v2", self._address, other._address, self.nbytes, _current())
        return self

    def clone(self):
        return empty(self.shape, dtype=self.dtype).copy_(self)

    def tolist(self):
        result = np.empty(self.shape, self.dtype)
        pair = result.ctypes.data, self._address
        driver_call("cuMemcpyDtoHAsync_v2", *pair, self.nbytes, _current())
        driver_call("cuStreamSynchronize", _current())
        return result.astype(float).tolist()


def empty(shape, *, dtype, device="cuda"):
    storage = _Storage(math.prod(shape) * dtype.itemsize)
    return Tensor(storage, storage.address, shape, dtype)


def tensor(values, *, dtype=None, device):
    array = np.ascontiguousarray(values, dtype)
    made = empty(array.shape, dtype=array.dtype)
    pair = made.data_ptr(), array.ctypes.data
    driver_call("cuMemcpyHtoDAsync_v2", *pair, array.nbytes, _current())
    driver_call("cuStreamSynchronize", _current())
    return made


def from_dlpack(other):
    assert other.__dlpack_device__() == (2, 0)
    capsule = other.__dlpack__(max_version=(1, 0), stream=_current() or 1)
    managed = _python("PyCapsule_GetPointer", c_void_p, py_object, c_char_p)(
        capsule, b"dltensor_versioned"
    )
    _python("PyCapsule_SetName", c_int, py_object, c_char_p)(capsule, _USED_NAME)
    data, device, facts, shape, strides, offset = (c_int64 * 6).from_address(managed + 32)
    rank, code, bits = facts & 0xFF, facts >> 32 & 0xFF, facts >> 40 & 0xFF
    assert (c_int.from_address(managed).value, device, facts >> 48) == (1, 2, 1)
    (dtype,) = (x for x in _CODES if (_CODES[x], 8 * x.itemsize) == (code, bits))
    shape, strides = (list((c_int64 * rank).from_address(each)) for each in (shape, strides))
    return Tensor(_Foreign(managed), data + offset, shape, dtype, strides)
