"""Arrays in a GPU's memory: ours, and other libraries' through `__cuda_array_interface__`."""

import math
from typing import Any, NamedTuple

import numpy as np

from tensorsched.codegen.module import Parameter
from tensorsched.ir.types import ELEMENT_TYPES
from tensorsched.language.arguments import is_negated
from tensorsched.runtime.cuda.context import GpuContext
from tensorsched.runtime.entry import HostArray, new_array


class DeviceArray:
    """A result that stays on the GPU. `torch.as_tensor` and `cupy.asarray` take it with no copy."""

    __slots__ = ("_device", "_memory", "_parameter")

    def __init__(self, device: GpuContext, parameter: Parameter) -> None:
        self._device, self._parameter = device, parameter
        self._memory = device.allocate(parameter.bytes)

    @property
    def address(self) -> int:
        return self._memory.address

    @property
    def shape(self) -> tuple[int, ...]:
        return self._parameter.shape

    @property
    def dtype(self) -> np.dtype[Any]:
        return ELEMENT_TYPES[self._parameter.dtype].numpy

    @property
    def __cuda_array_interface__(self) -> dict[str, Any]:
        return {
            "version": 3,
            "shape": self.shape,
            "typestr": self.dtype.str,
            "data": (self.address if self._parameter.bytes else 0, False),
            "strides": None,
            "stream": self._device.stream.handle,
        }

    def get(self) -> HostArray:
        """A copy in this machine's memory."""
        result = new_array(self._parameter)
        with self._device.current():
            download(self._device, result, self.address)
            self._device.stream.synchronize()
        return result

    def __repr__(self) -> str:
        return f"<DeviceArray {self.dtype}{list(self.shape)} on GPU {self._device.number}>"


def upload(device: GpuContext, parameter: Parameter, array: HostArray) -> DeviceArray:
    made = DeviceArray(device, parameter)
    if parameter.bytes:
        plain = np.ascontiguousarray(array, made.dtype)
        device.cuda.memcpy_htod_async(made.address, _bytes_of(plain), device.stream)
    return made


def download(device: GpuContext, array: HostArray, address: int) -> None:
    if array.size:
        device.cuda.memcpy_dtoh_async(_bytes_of(array), address, device.stream)


def _bytes_of(array: HostArray) -> HostArray:
    return array.reshape(-1).view(np.uint8)


class Borrowed(NamedTuple):
    """Someone's array on the GPU. `stream` is where work on it may be under way."""

    address: int
    bytes: int
    stream: int | None

    def overlaps(self, other: "Borrowed") -> bool:
        ends = self.address + self.bytes, other.address + other.bytes
        return max(self.address, other.address) < min(ends)


def borrow(
    device: GpuContext, parameter: Parameter, value: Any, label: str, writing: bool = False
) -> Borrowed | None:
    """None if `value` is not on a GPU."""
    interface = getattr(value, "__cuda_array_interface__", None)
    if interface is None:
        return None
    wanted, shape = ELEMENT_TYPES[parameter.dtype].numpy, tuple(interface["shape"])
    # bfloat16 has no code of its own, and comes as two plain bytes.
    if (given := np.dtype(interface["typestr"])) != np.dtype(wanted.str):
        raise TypeError(f"{label} must be {parameter.dtype}, got {given}")
    if shape != parameter.shape:
        raise ValueError(f"{label} must have shape {parameter.shape}, got {shape}")
    address, is_read_only = interface["data"]
    if writing and is_read_only:
        raise ValueError(f"{label} must be writeable, got a read-only array")
    dense = [math.prod(shape[n + 1 :]) * wanted.itemsize for n in range(len(shape))]
    steps = zip(shape, interface.get("strides") or dense, dense, strict=True)
    if parameter.bytes and any(size > 1 and step != plain for size, step, plain in steps):
        raise ValueError(f"{label} is on the GPU but not contiguous. Pass a contiguous copy.")
    if is_negated(value):
        raise ValueError(f"{label} is on the GPU and its sign is a lazy flag. Pass .resolve_neg().")
    if interface.get("mask") is not None:
        raise ValueError(f"{label} is on the GPU and has a mask. Pass a plain array.")
    if parameter.bytes and not device.holds(address):
        raise ValueError(
            f"{label} is not on GPU {device.number}, for which the kernel is built. Move it there, "
            'or build for its own, as with target="cuda:1".'
        )
    return Borrowed(address, parameter.bytes, interface.get("stream"))
