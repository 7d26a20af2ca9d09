"""Unsigned integers that are in the same order as the elements that they stand for.

Sorting works on these keys alone, so it needs no cases for signs, NaNs or directions.
"""

from typing import Any

from tensorsched.ir import make
from tensorsched.ir.types import ELEMENT_TYPES
from tensorsched.language import Value, where

_FRACTION_BITS = {"float16": 10, "bfloat16": 7, "float32": 23, "float64": 52}


def bits_of(dtype: str) -> int:
    return 8 * ELEMENT_TYPES[dtype].bytes


def highest(dtype: str) -> Any:
    """The key that no other follows."""
    return ELEMENT_TYPES[dtype].numpy.type(ELEMENT_TYPES[dtype].highest)


def exact_key(element: Value) -> Value:
    """A key from which `element_of` gets every bit back. So -0.0 comes before 0.0."""
    width = bits_of(element.dtype)
    unsigned, sign = f"uint{width}", 1 << (width - 1)
    if element.dtype not in _FRACTION_BITS:
        bits = element.astype(unsigned)
        return bits ^ sign if element.dtype.startswith("int") else bits
    bits = _reinterpreted(element, unsigned)
    # The NaNs whose sign is set would come first. The subtraction wraps them round to the end.
    return where(bits >= sign, ~bits, bits | sign) - _nans_of_one_sign(element.dtype)


def element_of(key: Value, dtype: str) -> Value:
    sign = 1 << (bits_of(dtype) - 1)
    if dtype not in _FRACTION_BITS:
        return (key ^ sign if dtype.startswith("int") else key).astype(dtype)
    bits = key + _nans_of_one_sign(dtype)
    return _reinterpreted(where(bits >= sign, bits ^ sign, ~bits), dtype)


def tying_key(element: Value) -> Value:
    """A key that is the same for -0.0 and 0.0, and for all NaNs."""
    if element.dtype not in _FRACTION_BITS:
        return exact_key(element)
    width = bits_of(element.dtype)
    bits, sign = _reinterpreted(element, f"uint{width}"), 1 << (width - 1)
    magnitude, infinity = bits & (sign - 1), sign - 1 - _nans_of_one_sign(element.dtype)
    signed = where(bits >= sign, sign - magnitude, sign + magnitude)
    return where(magnitude > infinity, highest(bits.dtype), signed)


def _nans_of_one_sign(dtype: str) -> int:
    return (1 << _FRACTION_BITS[dtype]) - 1


def _reinterpreted(value: Value, dtype: str) -> Value:
    return Value(make.bitcast(value._expr, ELEMENT_TYPES[str(dtype)]))
