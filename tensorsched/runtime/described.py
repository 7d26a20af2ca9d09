"""Makes arrays of the results whose shapes come from data, which compiled code has allocated."""

import ctypes
import weakref
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from tensorsched.ir.types import DType
from tensorsched.runtime.entry import HostArray

Run = Callable[..., tuple[Any, ...]]
_free = ctypes.CDLL(None).free
_free.argtypes, _free.restype = [ctypes.c_void_p], None


class _Allocation:
    """The base of such an array. `codegen.module` says what a descriptor holds."""

    def __init__(self, descriptor: HostArray, dtype: DType) -> None:
        raw, start, *shape = descriptor.tolist()
        weakref.finalize(self, _free, raw).atexit = False
        self.__array_interface__ = {
            "version": 3,
            "data": (start, False),
            "shape": tuple(shape),
            "typestr": f"<u{dtype.bytes}",
        }


def with_described_outputs(run: Run, types: Mapping[int, DType]) -> Run:
    """`types` has the element type at the position of each output that is a descriptor."""

    def call(*arguments: Any) -> tuple[Any, ...]:
        outputs = list(run(*arguments))
        for n, dtype in types.items():
            outputs[n] = np.asarray(_Allocation(outputs[n], dtype)).view(dtype.numpy)
        return tuple(outputs)

    return call
