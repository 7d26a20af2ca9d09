"""Integers of 2 and 4 bits. Between nodes each is held in a byte, and in a file they are packed."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from tensorsched.forks import NO_FORK
from tensorsched.frontends.onnx.precision import Handling
from tensorsched.frontends.onnx.values import (
    SMALL,
    Data,
    Known,
    cast,
    dtype_of,
    is_float,
    type_name,
    widened,
)
from tensorsched.language import Value, compute
from tensorsched.language.tensor import borrowed_constant
from tensorsched.ops.elements import Index
from tensorsched.ops.quantization import bit_field


class SubByteType(NamedTuple):
    name: str
    bits: int
    holder: np.dtype[Any]

    @property
    def lowest(self) -> int:
        return -(2 ** (self.bits - 1)) if self.holder.kind == "i" else 0

    @property
    def highest(self) -> int:
        return self.lowest + int(2**self.bits) - 1

    def wrapped(self, x: Any) -> Any:
        """The value of the low bits of an integer, an array or an element."""
        return ((x.astype(self.holder) - self.lowest) & (2**self.bits - 1)) + self.lowest


TYPES = {
    f"{kind}{bits}": SubByteType(f"{kind}{bits}", bits, np.dtype(f"{kind}8"))
    for kind in ("int", "uint")
    for bits in (2, 4)
}


def sub_byte_type(code: int) -> SubByteType | None:
    return TYPES.get(type_name(code))


@dataclass(frozen=True)
class SubByte:
    """A value of such a type."""

    held: Data
    type: SubByteType


def held(x: Data) -> Data:
    return x.held if isinstance(x, SubByte) else x


def unpacked(packed: Known, shape: Sequence[int], kind: SubByteType, name: str) -> SubByte:
    """A file's tensor. A large one is an expression of its bytes, so that it can stay packed."""
    count = 8 // kind.bits
    if math.prod(shape) <= SMALL:
        fields = packed[:, None] >> np.arange(0, 8, kind.bits, dtype=np.uint8)
        return SubByte(kind.wrapped(fields).ravel()[: math.prod(shape)].reshape(shape), kind)
    has_whole_rows = shape[-1] % count == 0
    data = borrowed_constant(
        packed.reshape(*shape[:-1], -1) if has_whole_rows else packed, name=name
    )

    def element(*i: Value) -> Value:
        flat: Index = 0
        for index, size in zip(i, shape, strict=True):
            flat = flat * size + index
        field = bit_field(data, i if has_whole_rows else [flat], kind.bits)
        return (field.astype("int8") ^ -kind.lowest) + kind.lowest if kind.lowest else field

    return SubByte(compute(shape, element, name=name), kind)


def converted(x: Data, kind: SubByteType) -> SubByte:
    """As a Cast does it. An integer keeps its low bits.

    The standard leaves a float that is out of range undefined, and its reference gives 0.
    """
    if is_float(x):
        x = np.where((x > kind.lowest - 1) & (x < kind.highest + 1), widened(x), 0)
    return SubByte(kind.wrapped(cast(x, np.int64)), kind)


def as_declared(result: Any, dtype: str | None) -> Any:
    """A model's output, in the type that NumPy has for it through ml_dtypes."""
    if dtype not in TYPES or not isinstance(result, np.ndarray):
        return result
    with NO_FORK:
        import ml_dtypes

    return result.astype(getattr(ml_dtypes, dtype))


# These are given the values with their types. All other operators see only the bytes.
_AWARE = {"CastLike", "QuantizeLinear", "com.microsoft.QuantizeLinear"}
_AWARE |= {"com.microsoft.GatherBlockQuantized"}


def applied(
    call: Callable[[Sequence[Data]], list[Data]],
    operands: Sequence[Data],
    operator: str,
    handling: Handling,
) -> list[Data]:
    """The results of `call`, which runs one node. Moved elements keep their type."""
    if operator in _AWARE or handling is Handling.CALL:
        return call(operands)
    results = call([*map(held, operands)])
    if handling is not Handling.MOVING or not isinstance(
        first := next(iter(operands), None), SubByte
    ):
        return results
    return [SubByte(y, first.type) if dtype_of(y) == first.type.holder else y for y in results]
