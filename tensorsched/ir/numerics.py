"""NumPy versions of the operators that NumPy lacks, or defines in another way than we do."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tensorsched.ir.types import BFLOAT16, BOOL, DType

Values = NDArray[Any]


def cast(source: DType, dtype: DType, x: Values) -> Any:
    """A float becomes an integer by truncating and saturating, and NaN becomes 0."""
    if source is BFLOAT16:
        x = x.astype(np.float32)
    if dtype is BOOL:
        return x != 0
    if not (source.is_float and dtype.is_integer):
        return x.astype(dtype.numpy)
    x = x.astype(np.float64)
    # No float equals the highest int64, so compare with the power of two after it.
    above = x >= float(dtype.highest + 1)
    inside = np.where(above | np.isnan(x), 0.0, np.maximum(x, float(dtype.lowest)))
    return np.where(above, dtype.numpy.type(dtype.highest), inside.astype(dtype.numpy))


def bitcast(source: DType, dtype: DType, x: Values) -> Values:
    return np.asarray(x).view(dtype.numpy)


def erf(x: Values) -> Values:
    return np.fromiter(map(math.erf, x.ravel().tolist()), np.float64, x.size).reshape(x.shape)


def integer_power(base: Values, exponent: Values) -> Values:
    """A negative exponent gives the truncated result, where NumPy would raise an error."""
    negative = exponent < 0
    power = np.power(base, np.where(negative, exponent & 1, exponent))
    return np.where(negative & (np.abs(base) != 1), 0, power)


def truncated_quotient(a: Values, b: Values) -> Any:
    return (a - np.fmod(a, b)) // b


def clamp(x: Values, n: Values) -> Any:
    return np.maximum(np.minimum(np.where(x < 0, x + n, x), n - 1), 0)


def tf32(x: Any) -> Any:
    """Rounds float32 to 10 bits of fraction, and from halfway away from zero."""
    bits = np.asarray(x, np.float32).view(np.uint32).astype(np.uint64)
    rounded = ((bits + 0x1000) & 0xFFFFE000).astype(np.uint32).view(np.float32)
    return np.where(np.isnan(x), x, rounded)
