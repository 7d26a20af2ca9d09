"""What the tests on a device share: small kernels, and arrays as other libraries give them."""

import ctypes
import weakref

import numpy as np
import pytest

import tensorsched as ts
from tensorsched import driver
from tensorsched.driver import library
from tensorsched.runtime.cuda.context import context_of
from tests.gpu.stand_in import DRIVER, IS_STAND_IN

counts_calls = pytest.mark.skipif(not IS_STAND_IN, reason="looks inside the stand-in driver")
X = np.arange(40, dtype=np.float32)


def reversing(target="cuda", dtype="float32"):
    x = ts.placeholder(40, dtype, name="x")
    y = ts.compute(40, lambda i: (x[39 - i] + 1).astype(dtype), name="y")
    return ts.build([x], y, target=target)


def chain(count, size=40):
    """So many launches, with temporaries between them. It adds `count`, and reverses as often."""

    def step(y):
        return ts.compute(size, lambda i: y[size - 1 - i] + 1)

    y = x = ts.placeholder(size, name="x")
    for _ in range(count):
        y = step(y)
    return ts.build([x], y, schedule=ts.Schedule(y), target="cuda")


def calls_of(action):
    """The stand-in's count of the calls that it makes."""
    before = DRIVER.calls.copy()
    action()
    return DRIVER.calls - before


def new_stream():
    with context_of(0).current():
        return library.create("cuStreamCreate", library.CU_STREAM_NON_BLOCKING)


def _free(gpu, address):
    gpu.discard(driver.binding().free, address)


class Foreign:
    """Another library's array, with CUDA's array interface. Its own work is on its `stream`."""

    def __init__(self, array, *, gpu=0, shift=0, **interface):
        self._gpu, self._like, self.stream = context_of(gpu), array, interface.get("stream") or 0
        with self._gpu.current():
            start = self._gpu.allocate(array.nbytes + shift)
        weakref.finalize(self, _free, self._gpu, start).atexit = False
        self.address = start + shift
        self.set(array)
        self.get()
        described = {"version": 3, "shape": array.shape, "typestr": array.dtype.str}
        self.__cuda_array_interface__ = described | {"data": (self.address, False)} | interface

    def set(self, array):
        """It does not wait."""
        with self._gpu.current():
            pair = self.address, array.ctypes.data
            library.call("cuMemcpyHtoDAsync_v2", *pair, array.nbytes, self.stream)

    def get(self):
        result = np.empty_like(self._like)
        with self._gpu.current():
            pair = result.ctypes.data, self.address
            library.call("cuMemcpyDtoHAsync_v2", *pair, result.nbytes, self.stream)
            library.call("cuStreamSynchronize", self.stream)
        return result


def pinned(array):
    """A copy in page-locked memory, which the driver reads only when a copy runs."""
    with context_of(0).current():
        size, address = ctypes.c_size_t(array.nbytes), ctypes.c_void_p()
        assert not library.opened().cuMemHostAlloc(ctypes.byref(address), size, 0)
    result = np.frombuffer((ctypes.c_char * array.nbytes).from_address(address.value), array.dtype)
    result[:] = array
    return result
