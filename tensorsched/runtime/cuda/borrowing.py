"""Arguments that are on a GPU: ours, and others' through DLPack or CUDA's array interface."""

import ctypes
import os
from typing import Any, NamedTuple

import numpy as np

from tensorsched.codegen.module import Parameter
from tensorsched.ir.types import ELEMENT_TYPES
from tensorsched.language.arguments import is_negated
from tensorsched.runtime.cuda import dlpack, streams
from tensorsched.runtime.cuda.arrays import DeviceArray, form_of
from tensorsched.runtime.cuda.native import INTERFACE_KIND, OWN_KIND, PYTORCH_KIND, native
from tensorsched.runtime.cuda.queues import Queue

# The types of argument that the native entry may read by itself, and how. A forked child must not
# reach the driver, so there the entry knows no type.
NATIVE_KINDS: dict[type, int] = {DeviceArray: OWN_KIND}
os.register_at_fork(after_in_child=NATIVE_KINDS.clear)
_ON_A_GPU = dlpack.CUDA_DEVICE, dlpack.CUDA_MANAGED_DEVICE


class Borrowed(NamedTuple):
    """`stream` is where its owner works on it, or None if the owner does not say."""

    address: int
    bytes: int
    stream: int | None
    keep: object

    def overlaps(self, other: "Borrowed") -> bool:
        ends = self.address + self.bytes, other.address + other.bytes
        return max(self.address, other.address) < min(ends)


class _Description(NamedTuple):
    """An array as its owner gives it."""

    address: int
    shape: tuple[int, ...]
    dtype: str
    stream: int | None
    byte_strides: tuple[int, ...] | None = None
    device: int | None = None  # None if only the driver can tell
    is_read_only: bool = False
    keep: object = None


def borrow(
    queue: Queue, parameter: Parameter, value: Any, label: str, writing: bool
) -> Borrowed | None:
    """None if `value` is not on a GPU."""
    try:
        found = _described(queue, parameter, value, label)
    except (BufferError, RuntimeError) as error:
        reason = str(error).partition("\n")[0]
        raise TypeError(f"{label} does not give access to its memory: {reason}") from error
    if found is None:
        return None
    if found.dtype != parameter.dtype:
        raise TypeError(f"{label} must be {parameter.dtype}, got {found.dtype}")
    if found.shape != parameter.shape:
        raise ValueError(f"{label} must have shape {parameter.shape}, got {found.shape}")
    if writing and found.is_read_only:
        raise ValueError(f"{label} must be writeable, got a read-only array")
    if is_negated(value):
        raise ValueError(f"{label} is on the GPU and its sign is a lazy flag. Pass .resolve_neg().")
    if parameter.bytes:
        _check_memory(queue, parameter, found, label)
    return Borrowed(found.address, parameter.bytes, found.stream, (value, found.keep))


def _check_memory(queue: Queue, parameter: Parameter, found: _Description, label: str) -> None:
    dense = [x * ELEMENT_TYPES[parameter.dtype].bytes for x in form_of(parameter).strides]
    steps = zip(found.shape, found.byte_strides or dense, dense, strict=True)
    if any(extent > 1 and step != plain for extent, step, plain in steps):
        raise ValueError(f"{label} is on the GPU but not contiguous. Pass a contiguous copy.")
    if not found.address:
        raise ValueError(f"{label} has no memory behind it. Pass a plain array.")
    gpu = queue.gpu
    if not (gpu.holds(found.address) if found.device is None else found.device == gpu.number):
        raise ValueError(
            f"{label} is not on GPU {gpu.number}, for which the kernel is built. Move it there, "
            'or build for its own, as with target="cuda:1".'
        )


def _described(queue: Queue, parameter: Parameter, value: Any, label: str) -> _Description | None:
    """By the protocol that tells the most. Only two of them say which stream the owner uses."""
    kind = type(value)
    if kind is np.ndarray:
        return None
    if kind is DeviceArray:
        own, dtype = value._block.queue, value._form.parameter.dtype
        return _Description(value.address, value.shape, dtype, own.stream, device=own.gpu.number)
    exchange = dlpack.exchange_of(kind)
    if exchange and (tensor := exchange.tensor(value)).device_type == dlpack.CUDA_DEVICE:
        if ctypes.addressof(exchange) == native().pytorch_exchange.value:
            NATIVE_KINDS[kind] = PYTORCH_KIND
        return _from_tensor(tensor, streams.from_protocol(exchange.stream(tensor.device_id)))
    lends = hasattr(value, "__dlpack_device__") and value.__dlpack_device__()[0] in _ON_A_GPU
    try:
        interface = getattr(value, "__cuda_array_interface__", None)
    except (TypeError, RuntimeError):  # It cannot state this element type, for instance.
        if not lends:
            raise
        interface = None
    if interface is not None and (interface.get("stream") is not None or not lends):
        if interface.get("mask") is not None:
            raise ValueError(f"{label} is on the GPU and has a mask. Pass a plain array.")
        if not hasattr(value, "is_neg"):
            NATIVE_KINDS.setdefault(kind, INTERFACE_KIND)
        return _from_interface(interface, parameter)
    if not lends:
        return None
    lent = dlpack.lent(value, streams.for_protocol(queue.stream))
    torch = streams.pytorch()  # One that has no exchange table still works on its current stream.
    stream = queue.stream if torch and isinstance(value, torch.Tensor) else None
    return _from_tensor(lent.tensor, stream)._replace(is_read_only=lent.is_read_only, keep=lent)


def _from_tensor(tensor: dlpack.DLTensor, stream: int | None) -> _Description:
    steps = tensor.strides[: tensor.ndim] if tensor.strides else ()
    return _Description(
        address=(tensor.data or 0) + tensor.byte_offset,
        shape=tuple(tensor.shape[: tensor.ndim]),
        dtype=tensor.type_name,
        stream=stream,
        byte_strides=tuple(step * tensor.bits // 8 for step in steps),
        device=tensor.device_id if tensor.device_type == dlpack.CUDA_DEVICE else None,
    )


def _from_interface(interface: dict[str, Any], parameter: Parameter) -> _Description:
    (address, is_read_only), given = interface["data"], np.dtype(interface["typestr"])
    # bfloat16 has no code of its own, and comes as two plain bytes.
    is_wanted = given == np.dtype(form_of(parameter).typestr)
    return _Description(
        address=address,
        shape=tuple(interface["shape"]),
        dtype=parameter.dtype if is_wanted else str(given),
        stream=streams.from_protocol(interface.get("stream")),
        byte_strides=interface.get("strides"),
        is_read_only=is_read_only,
    )
