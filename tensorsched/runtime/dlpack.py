"""Views bfloat16 tensors through DLPack, which NumPy alone cannot, as it has no such type."""

import contextlib
import ctypes
from typing import Any

import numpy as np

from tensorsched.ir.types import BFLOAT16
from tensorsched.language.arguments import foreign_array, is_negated

# Where a capsule of each name keeps its element type: a byte of kind, then a byte of width.
_TYPE_OFFSETS = {b"dltensor": 20, b"dltensor_versioned": 52}
_BFLOAT16, _UINT16 = bytes([4, 16]), bytes([1, 16])

_capsule_name = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(
    ("PyCapsule_GetName", ctypes.pythonapi)
)
_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def as_bfloat16(value: Any) -> Any:
    """A view of `value` if it is another library's bfloat16 tensor, and else `value` itself."""
    if isinstance(value, np.ndarray) or "bfloat16" not in str(getattr(value, "dtype", "")):
        return value
    with contextlib.suppress(AttributeError, TypeError, ValueError, BufferError, RuntimeError):
        return foreign_array(_AsUint16(value)).view(BFLOAT16.numpy)
    return value


class _AsUint16:
    def __init__(self, tensor: Any) -> None:
        self._tensor = tensor

    def is_neg(self) -> bool:
        return is_negated(self._tensor)

    def resolve_neg(self) -> "_AsUint16":
        return _AsUint16(self._tensor.resolve_neg())

    def __dlpack__(self, **options: object) -> Any:
        capsule = self._tensor.__dlpack__(**options)
        name = _capsule_name(capsule)
        place = _capsule_pointer(capsule, name) + _TYPE_OFFSETS[name]
        if ctypes.string_at(place, 2) != _BFLOAT16:
            raise BufferError("not bfloat16")
        ctypes.memmove(place, _UINT16, 2)
        return capsule
