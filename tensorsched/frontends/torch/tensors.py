"""PyTorch's tensors as our kernels' arguments, and their results as tensors, in the same memory."""

import ctypes
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from tensorsched.frontends.torch.tripwires import is_flagged
from tensorsched.ir.types import BFLOAT16, ELEMENT_TYPES

TYPE_NAMES: dict[Any, str] = {getattr(torch, name): name for name in ELEMENT_TYPES}

# A tensor's axes from the outermost in memory to the innermost. None stands for their own order.
Order = tuple[int, ...] | None


def hint_of(size: Any) -> int:
    """A symbolic size has the value that it had at capture. Asking by `int` would fix it."""
    return size if isinstance(size, int) else int(size.node.hint)


def _examples(sizes: Sequence[Any]) -> list[int]:
    return [*map(hint_of, sizes)]


def _fills_memory(tensor: Any, order: Sequence[int]) -> bool:
    sizes, strides, step = _examples(tensor.shape), _examples(tensor.stride()), 1
    for axis in reversed(order):
        if sizes[axis] > 1 and strides[axis] != step:
            return 0 in sizes
        step *= sizes[axis]
    return True


def order_of(tensor: Any) -> Order:
    strides = _examples(tensor.stride())
    order = tuple(sorted(range(tensor.ndim), key=lambda axis: -strides[axis]))
    is_permuted = _fills_memory(tensor, order) and not _fills_memory(tensor, range(tensor.ndim))
    return order if is_permuted else None


def inverse(order: Order) -> Order:
    return order and tuple(map(order.index, range(len(order))))


def permuted(x: Any, order: Order) -> Any:
    return np.transpose(x, order) if order else x


def is_dense(tensor: Any) -> bool:
    """Whether it has neither gaps nor elements that share a place."""
    return _fills_memory(tensor, order_of(tensor) or range(tensor.ndim))


class _Exported:
    """Skips the checks in `Tensor.__dlpack__`, which take longer than all the rest."""

    __slots__ = ("_tensor",)

    def __init__(self, tensor: Any) -> None:
        self._tensor = tensor

    def __dlpack__(self, **_: Any) -> Any:
        return torch.to_dlpack(self._tensor)


def as_array(tensor: Any, order: Order = None) -> NDArray[Any]:
    """Through DLPack, since `.numpy()` would forbid the tensor ever to be resized."""
    if tensor.is_neg():
        tensor = tensor.detach().resolve_neg()
    elif is_flagged(tensor):
        return borrowed_array(tensor, order)
    if tensor.dtype is torch.bfloat16:
        array = np.from_dlpack(_Exported(tensor.detach().view(torch.int16))).view(BFLOAT16.numpy)
    else:
        array = np.from_dlpack(_Exported(tensor))
    return array.transpose(order) if order else array


def numpy_type_of(tensor: Any) -> np.dtype[Any]:
    return ELEMENT_TYPES[TYPE_NAMES[tensor.dtype]].numpy


def borrowed_array(tensor: Any, order: Order) -> NDArray[Any]:
    """For reading only. Unlike DLPack, this does not trip a tripwire on the tensor's storage."""
    dtype, storage = numpy_type_of(tensor), tensor.untyped_storage()
    offset = tensor.storage_offset() * dtype.itemsize
    if tensor.numel():
        memory = (ctypes.c_char * storage.nbytes()).from_address(tensor.const_data_ptr() - offset)
        vars(memory)["owner"] = storage
        strides = [each * dtype.itemsize for each in tensor.stride()]
        array = np.ndarray(tensor.shape, dtype, memory, offset, strides)
    else:
        array = np.empty(tensor.shape, dtype)
    return array.transpose(order) if order else array


def as_tensor(array: NDArray[Any], order: Order) -> Any:
    array = array.transpose(order) if order else array
    if array.dtype == BFLOAT16.numpy:
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(array)


def on_device(tensor: Any, order: Order) -> Any:
    """A tensor on a GPU as a kernel takes it: contiguous, and copied only if it has gaps."""
    if order or tensor.is_neg() or not tensor.is_contiguous():
        tensor = tensor.detach().resolve_neg()
        return (tensor.permute(order) if order else tensor).contiguous()
    return tensor


class ReadOnly:
    """A dense tensor on a GPU. Unlike DLPack, this does not trip a tripwire on its storage."""

    def __init__(self, tensor: Any, order: Order) -> None:
        self._tensor, self.dtype = tensor, numpy_type_of(tensor)
        self.shape = tuple(tensor.shape[axis] for axis in order or range(tensor.ndim))
        self.__cuda_array_interface__ = {
            "version": 3,
            "shape": self.shape,
            "typestr": self.dtype.str,
            "data": (tensor.const_data_ptr(), True),
            "stream": torch.cuda.current_stream(tensor.device).cuda_stream or 1,  # 1 is the default
        }


def tensor_from(result: Any, order: Order, device: Any) -> Any:
    """A kernel's result, which is in this machine's memory if none of its inputs was on the GPU."""
    if isinstance(result, np.ndarray):
        return as_tensor(result, order).to(device)
    tensor = torch.from_dlpack(result)
    return (tensor.permute(order) if order else tensor).to(device)
