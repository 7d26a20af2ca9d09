"""Element types."""

from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from tensorsched.caching import cached_property
from tensorsched.forks import NO_FORK

Number = bool | int | float


@dataclass(frozen=True, eq=False)
class DType:
    name: str
    kind: Literal["bool", "int", "uint", "float"]
    bits: int

    def __repr__(self) -> str:
        return self.name

    @property
    def bytes(self) -> int:
        return max(self.bits // 8, 1)

    @property
    def is_float(self) -> bool:
        return self.kind == "float"

    @property
    def is_integer(self) -> bool:
        return self.kind in ("int", "uint")

    @cached_property
    def numpy(self) -> np.dtype[Any]:
        if self is BFLOAT16:
            with NO_FORK:
                import ml_dtypes

            registered: np.dtype[Any] = np.dtype(ml_dtypes.bfloat16)
            return registered
        return np.dtype("int64" if self is INDEX else self.name)

    @property
    def lowest(self) -> Number:
        if self.is_float:
            return float("-inf")
        return -(1 << (self.bits - 1)) if self.kind == "int" else 0

    @property
    def highest(self) -> Number:
        if self.is_float:
            return float("inf")
        return (1 << (self.bits - (self.kind == "int"))) - 1

    def convert(self, value: Number) -> Number:
        """The value that a cast of `value` to this type gives."""
        if self.is_float:
            if self is FLOAT64:
                return float(value)
            with np.errstate(over="ignore"):
                return float(np.asarray(value).astype(self.numpy))
        if self is BOOL:
            return bool(value)
        if isinstance(value, float):
            return 0 if value != value else int(min(max(value, self.lowest), self.highest))
        if self is INDEX:
            return int(value)
        return (value - self.lowest) % (1 << self.bits) + self.lowest


BOOL = DType("bool", "bool", 1)
INT8, INT16, INT32, INT64 = (DType(f"int{n}", "int", n) for n in (8, 16, 32, 64))
UINT8, UINT16, UINT32, UINT64 = (DType(f"uint{n}", "uint", n) for n in (8, 16, 32, 64))
FLOAT16, FLOAT32, FLOAT64 = (DType(f"float{n}", "float", n) for n in (16, 32, 64))
BFLOAT16 = DType("bfloat16", "float", 16)
# An integer with known bounds that never wraps, so the index algebra may rewrite it freely.
INDEX = DType("index", "int", 64)

ELEMENT_TYPES = {
    dtype.name: dtype
    for dtype in (
        *(BOOL, INT8, INT16, INT32, INT64, UINT8, UINT16, UINT32, UINT64),
        *(FLOAT16, BFLOAT16, FLOAT32, FLOAT64),
    )
}
