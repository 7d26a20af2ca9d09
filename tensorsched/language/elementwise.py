"""What each operator means, on NumPy arrays that broadcast. Callers silence NumPy's warnings."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tensorsched.ir.expr import MATH_FUNCTIONS, Op
from tensorsched.ir.types import BFLOAT16, BOOL, FLOAT32, FLOAT64, DType

Values = NDArray[Any]
Function = Callable[..., Any]


def meaning(node: Op) -> Function:
    """The function from the values of the node's operands to its own."""
    name, dtype, source = node.name, node.dtype, node.args[-1].dtype
    if name == "cast":
        return lambda x: _cast(x, source, dtype)
    if name == "bitcast":
        return lambda x: np.asarray(x).view(dtype.numpy)
    if name in ("select", "rarely"):
        return np.where
    if not source.is_float:
        return _ON_INTEGERS.get(name) or _FUNCTIONS[name]
    function = _FUNCTIONS[name]
    if source is not FLOAT64 and (name in MATH_FUNCTIONS or name == "muladd"):
        return _widened(function, FLOAT64, dtype)
    return _widened(function, FLOAT32, dtype) if source is BFLOAT16 else function


def _widened(function: Function, wide: DType, dtype: DType) -> Function:
    return lambda *args: function(*(x.astype(wide.numpy) for x in args)).astype(dtype.numpy)


def _cast(x: Values, source: DType, dtype: DType) -> Any:
    if source is BFLOAT16:
        x = x.astype(np.float32)
    if dtype is BOOL:
        return x != 0
    if not (source.is_float and dtype.is_integer):
        return x.astype(dtype.numpy)
    x = x.astype(np.float64)
    # The highest int64 is no float, but the number after it is.
    above = x >= float(dtype.highest + 1)
    inside = np.where(above | np.isnan(x), 0.0, np.maximum(x, float(dtype.lowest)))
    return np.where(above, dtype.numpy.type(dtype.highest), inside.astype(dtype.numpy))


def _erf(x: Values) -> Values:
    return np.fromiter(map(math.erf, x.ravel().tolist()), np.float64, x.size).reshape(x.shape)


def _integer_power(base: Values, exponent: Values) -> Values:
    negative = exponent < 0
    power = np.power(base, np.where(negative, exponent & 1, exponent))
    return np.where(negative & (np.abs(base) != 1), 0, power)


def _clamp(x: Values, n: Values) -> Any:
    return np.maximum(np.minimum(np.where(x < 0, x + n, x), n - 1), 0)


_FUNCTIONS: dict[str, Function] = {
    **{"add": np.add, "sub": np.subtract, "mul": np.multiply, "div": np.true_divide},
    **{"floordiv": np.floor_divide, "mod": np.remainder, "rem": np.fmod, "pow": np.power},
    **{"neg": np.negative, "abs": np.absolute, "min": np.minimum, "max": np.maximum},
    **{"and": np.bitwise_and, "or": np.bitwise_or, "xor": np.bitwise_xor, "not": np.invert},
    **{"shl": np.left_shift, "shr": np.right_shift},
    **{"eq": np.equal, "ne": np.not_equal, "lt": np.less, "le": np.less_equal},
    **{name: getattr(np, name) for name in ("sqrt", "floor", "ceil", "trunc", "rint", "copysign")},
    **{name: getattr(np, name) for name in ("exp", "expm1", "log", "log1p", "tanh", "sin", "cos")},
    "erf": _erf,
    "quot": lambda a, b: np.trunc(a / b),
    "muladd": lambda a, b, c: a * b + c,
    "nonneg": lambda x: x >= 0,
    "clamp": _clamp,
    "checked": lambda value, *check: value,
}
_ON_INTEGERS: dict[str, Function] = {
    "pow": _integer_power,
    "quot": lambda a, b: (a - np.fmod(a, b)) // b,
}
