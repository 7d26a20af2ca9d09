"""DLPack's structures, as dlpack.h has them, and its two ways to describe a library's tensor."""

import ctypes
from ctypes import POINTER, PYFUNCTYPE, byref, c_char_p, c_int, c_int64, c_void_p, py_object
from typing import Any, NamedTuple

from tensorsched.ir.types import DType

CPU_DEVICE, CUDA_DEVICE, CUDA_MANAGED_DEVICE = 1, 2, 13
_TYPE_CODES = {"int": 0, "uint": 1, "float": 2, "bfloat": 4, "complex": 5, "bool": 6}
_MAJOR_VERSION, _READ_ONLY = 1, 1

_capsule_name = PYFUNCTYPE(c_char_p, py_object)(("PyCapsule_GetName", ctypes.pythonapi))
_capsule_pointer = PYFUNCTYPE(c_void_p, py_object, c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


class DLTensor(ctypes.Structure):
    _fields_ = (
        ("data", c_void_p),
        ("device_type", c_int),
        ("device_id", c_int),
        ("ndim", c_int),
        ("code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
        ("lanes", ctypes.c_uint16),
        ("shape", POINTER(c_int64)),
        ("strides", POINTER(c_int64)),  # in elements; null stands for dense ones
        ("byte_offset", ctypes.c_uint64),
    )

    @property
    def type_name(self) -> str:
        """As NumPy would have it."""
        kind = next((name for name, code in _TYPE_CODES.items() if code == self.code), None)
        if kind is None or self.lanes != 1:
            return f"DLPack's type {self.code} of {self.lanes} by {self.bits} bits"
        return "bool" if (kind, self.bits) == ("bool", 8) else f"{kind}{self.bits}"


class DLManagedTensorVersioned(ctypes.Structure):
    _fields_ = (
        ("version", ctypes.c_uint32 * 2),
        ("manager_ctx", c_void_p),
        ("deleter", c_void_p),
        ("flags", ctypes.c_uint64),
        ("dl_tensor", DLTensor),
    )


class DLPackExchangeAPI(ctypes.Structure):
    """A library's C functions, which describe a tensor and tell the stream with no Python."""

    _fields_ = (
        ("version", ctypes.c_uint32 * 2),
        ("prev_api", c_void_p),
        ("managed_tensor_allocator", c_void_p),
        ("managed_tensor_from_py_object_no_sync", c_void_p),
        ("managed_tensor_to_py_object_no_sync", c_void_p),
        ("dltensor_from_py_object_no_sync", PYFUNCTYPE(c_int, py_object, c_void_p)),
        ("current_work_stream", PYFUNCTYPE(c_int, c_int, c_int, c_void_p)),
    )

    def tensor(self, value: object) -> DLTensor:
        self.dltensor_from_py_object_no_sync(value, byref(tensor := DLTensor()))
        return tensor

    def stream(self, device: int) -> int:
        self.current_work_stream(CUDA_DEVICE, device, byref(stream := c_void_p()))
        return stream.value or 0


def exchange_of(kind: type) -> DLPackExchangeAPI | None:
    """None if the type offers no table that we can use."""
    capsule = getattr(kind, "__dlpack_c_exchange_api__", None)
    try:
        address = capsule and _capsule_pointer(capsule, b"dlpack_exchange_api")
    except ValueError:  # It is something else under that name.
        return None
    if not address:
        return None
    table = DLPackExchangeAPI.from_address(address)
    is_usable = table.version[0] == _MAJOR_VERSION and table.dltensor_from_py_object_no_sync
    return table if is_usable else None


class Lent(NamedTuple):
    """The capsule is never renamed, and so calls the tensor's deleter when it is dropped."""

    capsule: object
    tensor: DLTensor
    is_read_only: bool


def lent(value: Any, stream: int) -> Lent:
    """The producer makes `stream` wait for its own work on the tensor."""
    try:
        capsule = value.__dlpack__(stream=stream, max_version=(_MAJOR_VERSION, 0), copy=False)
    except TypeError:  # It is older than DLPack 1.0.
        capsule = value.__dlpack__(stream=stream)
    name = _capsule_name(capsule)
    address = _capsule_pointer(capsule, name)
    if name == b"dltensor":
        return Lent(capsule, DLTensor.from_address(address), False)
    managed = DLManagedTensorVersioned.from_address(address)
    if name != b"dltensor_versioned" or managed.version[0] != _MAJOR_VERSION:
        raise BufferError(f"its capsule is not of DLPack {_MAJOR_VERSION} or earlier")
    return Lent(capsule, managed.dl_tensor, bool(managed.flags & _READ_ONLY))


def model_tensor(shape: tuple[int, ...], strides: tuple[int, ...], dtype: DType) -> DLTensor:
    """A tensor on a GPU, all but its address and that GPU's number."""
    code = _TYPE_CODES["bfloat" if dtype.name == "bfloat16" else dtype.kind]
    numbers = c_int64 * max(len(shape), 1)
    element = code, 8 * dtype.bytes, 1
    return DLTensor(None, CUDA_DEVICE, 0, len(shape), *element, numbers(*shape), numbers(*strides))
