"""The one interface to NVIDIA's cuda-bindings and to pycuda. Every failure is a `DeviceError`."""

import contextlib
import ctypes
import importlib
from collections.abc import Iterator
from typing import Any, Protocol

from tensorsched.driver import library
from tensorsched.errors import DeviceError


class Binding(Protocol):
    """Making one starts the driver. A `device` is a GPU's number."""

    def device_count(self) -> int: ...

    def name(self, device: int) -> str: ...

    def attribute(self, device: int, name: str) -> int:
        """`name` is what follows CU_DEVICE_ATTRIBUTE_ in cuda.h."""

    def push(self, device: int) -> None:
        """Make the device's primary context, which PyTorch and CuPy use too, this thread's."""

    def pop(self) -> None: ...

    def allocate(self, size: int) -> int | None:
        """An address in the current context, or None if the device has no room."""

    def free(self, address: int) -> None: ...


class CudaBindings:
    def __init__(self) -> None:
        self._cuda = importlib.import_module("cuda.bindings.driver")
        self._contexts: dict[int, Any] = {}
        self._call("cuInit", 0)

    def _call(self, function: str, *arguments: object) -> Any:
        try:
            status, *results = getattr(self._cuda, function)(*arguments)
        except RuntimeError as error:  # The driver is too old for this release of the bindings.
            raise DeviceError(f"{function} failed: {error}") from None
        library.check(function, int(status))
        return results[0] if results else None

    def device_count(self) -> int:
        return int(self._call("cuDeviceGetCount"))

    def name(self, device: int) -> str:
        padded: bytes = self._call("cuDeviceGetName", 256, self._call("cuDeviceGet", device))
        return padded.partition(b"\0")[0].decode()

    def attribute(self, device: int, name: str) -> int:
        which = getattr(self._cuda.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
        return int(self._call("cuDeviceGetAttribute", which, self._call("cuDeviceGet", device)))

    def push(self, device: int) -> None:
        if device not in self._contexts:
            handle = self._call("cuDeviceGet", device)
            self._contexts[device] = self._call("cuDevicePrimaryCtxRetain", handle)
        self._call("cuCtxPushCurrent", self._contexts[device])

    def pop(self) -> None:
        self._call("cuCtxPopCurrent")

    def allocate(self, size: int) -> int | None:
        status, address = self._cuda.cuMemAlloc(size)
        if int(status) == library.CUDA_ERROR_OUT_OF_MEMORY:
            return None
        library.check("cuMemAlloc", int(status))
        return int(address)

    def free(self, address: int) -> None:
        self._call("cuMemFree", address)


class PyCuda:
    def __init__(self) -> None:
        self._cuda = importlib.import_module("pycuda.driver")
        self._contexts: dict[int, Any] = {}
        self._allocations: dict[int, Any] = {}
        with self._translated():
            self._cuda.init()
        # The driver cleans up when the process ends. pycuda would try to, from the wrong thread.
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(self))

    @contextlib.contextmanager
    def _translated(self) -> Iterator[None]:
        try:
            yield
        except self._cuda.Error as error:
            raise DeviceError(str(error)) from None

    def device_count(self) -> int:
        with self._translated():
            return int(self._cuda.Device.count())

    def name(self, device: int) -> str:
        with self._translated():
            return str(self._cuda.Device(device).name())

    def attribute(self, device: int, name: str) -> int:
        with self._translated():
            which = getattr(self._cuda.device_attribute, name)
            return int(self._cuda.Device(device).get_attribute(which))

    def push(self, device: int) -> None:
        with self._translated():
            if device not in self._contexts:
                self._contexts[device] = self._cuda.Device(device).retain_primary_context()
            self._contexts[device].push()

    def pop(self) -> None:
        with self._translated():
            self._cuda.Context.pop()

    def allocate(self, size: int) -> int | None:
        with self._translated():
            try:
                allocation = self._cuda.mem_alloc(size)
            except self._cuda.MemoryError:
                return None
        self._allocations[int(allocation)] = allocation
        return int(allocation)

    def free(self, address: int) -> None:
        with self._translated():
            self._allocations.pop(address).free()
