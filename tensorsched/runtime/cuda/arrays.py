"""Our own arrays in a GPU's memory, and copies between that and this machine's."""

import ctypes
import functools
import math
from typing import Any, NamedTuple

import numpy as np

from tensorsched.codegen.module import Parameter
from tensorsched.driver import library
from tensorsched.ir.types import ELEMENT_TYPES
from tensorsched.runtime.cuda import dlpack, streams
from tensorsched.runtime.cuda.native import native
from tensorsched.runtime.cuda.queues import Queue, current_queue
from tensorsched.runtime.entry import HostArray, new_array

_UNORDERED = -1  # the stream with which a DLPack consumer asks us to order nothing


class Form(NamedTuple):
    """A shape and an element type, as each protocol states them. Equal forms are identical."""

    shape: tuple[int, ...]
    typestr: str
    tensor: int  # the address of `model`
    model: dlpack.DLTensor
    strides: tuple[int, ...]  # in elements
    parameter: Parameter


def form_of(parameter: Parameter) -> Form:
    return _form(tuple(map(int, parameter.shape)), parameter.dtype)


@functools.cache
def _form(shape: tuple[int, ...], dtype: str) -> Form:
    strides = tuple(math.prod(shape[n + 1 :]) for n in range(len(shape)))
    model = dlpack.model_tensor(shape, strides, ELEMENT_TYPES[dtype])
    typestr, parameter = ELEMENT_TYPES[dtype].numpy.str, Parameter("", shape, dtype)
    return Form(shape, typestr, ctypes.addressof(model), model, strides, parameter)


class DeviceArray:
    """A result that stays on the GPU. `torch.from_dlpack` and `cupy.asarray` take it with no copy.

    All work on it is ordered on its queue's stream. The native entry fills in these slots too.
    """

    __slots__ = ("__weakref__", "_block", "_form", "_home")

    def __init__(self, queue: Queue, parameter: Parameter) -> None:
        self._form, self._block = form_of(parameter), queue.take(parameter.bytes)
        self._home = queue.spares(parameter.bytes)

    def __del__(self) -> None:
        try:  # noqa: SIM105, as a context manager would slow every call
            self._home.append(self._block)
        except AttributeError:  # There was no room for it.
            pass

    def __reduce__(self) -> Any:
        raise TypeError("an array on a GPU cannot be pickled or copied so. Use its .get().")

    @property
    def address(self) -> int:
        return self._block.address

    @property
    def shape(self) -> tuple[int, ...]:
        return self._form.shape

    @property
    def dtype(self) -> np.dtype[Any]:
        return ELEMENT_TYPES[self._form.parameter.dtype].numpy

    @property
    def _data(self) -> int:
        """Both protocols want null for an array with no elements."""
        return self._block.address if 0 not in self._form.shape else 0

    @property
    def __cuda_array_interface__(self) -> dict[str, Any]:
        queue = self._block.queue
        self._home = queue.strays  # The reader does not tell which stream it will use.
        return {
            "version": 3,
            "shape": self.shape,
            "typestr": self._form.typestr,
            "data": (self._data, False),
            "strides": None,
            "stream": streams.for_protocol(queue.stream),
        }

    def __dlpack_device__(self) -> tuple[int, int]:
        return dlpack.CUDA_DEVICE, self._block.queue.gpu.number

    def __dlpack__(
        self,
        *,
        stream: int | None = None,
        max_version: tuple[int, int] | None = None,
        dl_device: tuple[int, int] | None = None,
        copy: bool | None = None,
    ) -> Any:
        if dl_device is not None and tuple(dl_device) != self.__dlpack_device__():
            if dl_device[0] != dlpack.CPU_DEVICE or copy is False:
                raise BufferError(f"{self!r} can only stay there, or be copied to the host")
            return self.get().__dlpack__(max_version=max_version)
        if copy:
            return self._copied().__dlpack__(stream=stream, max_version=max_version)
        queue = self._block.queue
        if (theirs := streams.from_protocol(stream)) != queue.stream:
            self._home = queue.strays
            if theirs != _UNORDERED:
                with queue.gpu.current():
                    streams.order(queue.stream, theirs)
        version = max_version[0] if max_version else 0
        return native().capsule(self, self._form.tensor, self._data, queue.gpu.number, version)

    def _copied(self) -> "DeviceArray":
        own, parameter = self._block.queue, self._form.parameter
        with own.gpu.current():
            new = DeviceArray(queue := current_queue(own.gpu), parameter)
            streams.order(own.stream, queue.stream)
            copy_within(queue, new.address, self.address, parameter.bytes)
            streams.order(queue.stream, own.stream)
        return new

    def get(self) -> HostArray:
        """A copy in this machine's memory, after the work so far on the current stream."""
        own, result = self._block.queue, new_array(self._form.parameter)
        with own.gpu.current():
            queue = current_queue(own.gpu)
            queue.refuse_capture("it copies an array to this machine's memory")
            streams.order(own.stream, queue.stream)
            if result.size:
                pair = result.ctypes.data, self.address
                library.call("cuMemcpyDtoHAsync_v2", *pair, result.nbytes, queue.stream)
            queue.wait()
        return result

    def __repr__(self) -> str:
        number = self._block.queue.gpu.number
        return f"<DeviceArray {self.dtype}{list(self.shape)} on GPU {number}>"


def upload(queue: Queue, address: int, parameter: Parameter, array: HostArray) -> None:
    """It waits, since the driver reads pinned memory only when the stream gets to the copy."""
    if parameter.bytes:
        plain = np.ascontiguousarray(array, ELEMENT_TYPES[parameter.dtype].numpy)
        pair = address, plain.ctypes.data
        library.call("cuMemcpyHtoDAsync_v2", *pair, parameter.bytes, queue.stream)
        queue.wait()


def copy_within(queue: Queue, to: int, start: int, size: int) -> None:
    if size:
        library.call("cuMemcpyDtoDAsync_v2", to, start, size, queue.stream)
