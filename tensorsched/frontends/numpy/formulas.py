"""What each ufunc does to one element of each operand."""

import math
import operator
from collections.abc import Callable

import numpy as np

from tensorsched.frontends.numpy.inverses import FORMULAS, copysign, signbit
from tensorsched.language import Value
from tensorsched.language import functions as f
from tensorsched.language.value import apply
from tensorsched.ops.elements import widened

Formula = Callable[..., Value]


def _truth(x: Value) -> Value:
    return x.astype("bool")


def _fmod(a: Value, b: Value) -> Value:
    """With the sign of `a`."""
    if "float" in a.dtype:
        return copysign(abs(a) % abs(b), a)
    rest = a % b
    return f.where((rest != 0) & ((a < 0) != (b < 0)), rest - b, rest)


def _greater_and_gap(a: Value, b: Value) -> tuple[Value, Value]:
    """One test orders both, so that a formula in them has the right derivatives at a tie too."""
    high, low = f.where(a < b, b, a), f.where(a < b, a, b)
    return high, f.where((a == b) & (abs(a) == math.inf), 0, low - high)


def logaddexp(a: Value, b: Value) -> Value:
    high, gap = _greater_and_gap(a, b)
    return high + f.log1p(f.exp(gap))


def _sinh(x: Value) -> Value:
    half = f.expm1(abs(x) / 2)  # so that only the result itself can overflow
    inverse = 1 / (half + 1)
    large = (half + 1) / 2 * (half + 1) - inverse * inverse / 2
    return copysign(f.where(half < 1, half * (1 + inverse) * (half + 1 + inverse) / 2, large), x)


def _cosh(x: Value) -> Value:
    half = f.exp(abs(x) / 2)
    return half / 2 * half + 0.5 / half / half


def _logarithm(x: Value, scale: float) -> Value:
    """Whole at the powers of its base, where code that floors it would be one off."""
    quotient = f.log(x) * scale
    whole = f.rint(quotient)
    return f.where(abs(quotient - whole) <= abs(whole) * np.finfo(x.dtype).eps, whole, quotient)


def _logaddexp2(a: Value, b: Value) -> Value:
    high, gap = _greater_and_gap(a, b)
    return high + f.log1p(apply("pow", 2, gap)) / math.log(2)


def _hypot(a: Value, b: Value) -> Value:
    """A power of two brings the squares into range without rounding, so whole results are exact."""
    longer, eighth = f.maximum(abs(a), abs(b)), np.finfo(a.dtype).maxexp // 8
    limit, step = 2.0 ** (3 * eighth), 2.0 ** (6 * eighth)
    scale = f.where(longer > limit, 1 / step, f.where(longer < 1 / limit, step, 1)).astype(a.dtype)
    x, y = a * scale, b * scale
    is_infinite = (abs(a) == math.inf) | (abs(b) == math.inf)  # This holds even beside a NaN.
    return f.where(is_infinite, math.inf, f.sqrt(x * x + y * y) / scale)


def _cbrt(x: Value) -> Value:
    """A float cannot hold the exponent 1/3, so a step of Newton's method corrects the power."""
    rough = f.pow(abs(x), 1 / 3)
    root = rough - (rough - abs(x) / (rough * rough)) / 3
    return f.where((x == 0) | (abs(x) == math.inf), x, copysign(root, x))


def _bitwise_count(x: Value) -> Value:
    """Of the magnitude. Neighbouring counts are added in fields of 1, 2, 4 and more bits."""
    width = 8 * np.dtype(x.dtype).itemsize
    counts = abs(x).astype(f"uint{width}")
    for field in (1 << n for n in range(width.bit_length() - 1)):
        low_fields = (2**width - 1) // (2**field + 1)
        counts = (counts & low_fields) + ((counts >> field) & low_fields)
    return counts


# By the ufuncs' names. These compare exactly, with no conversion first.
COMPARISONS: dict[str, Formula] = {
    **{"equal": operator.eq, "not_equal": operator.ne, "less": operator.lt},
    **{"less_equal": operator.le, "greater": operator.gt, "greater_equal": operator.ge},
}
_EXACT: dict[str, Formula] = {
    **{"add": operator.add, "subtract": operator.sub, "multiply": operator.mul},
    **{"divide": operator.truediv, "floor_divide": operator.floordiv, "remainder": operator.mod},
    **{"power": f.pow, "negative": operator.neg, "positive": operator.pos, "copysign": copysign},
    **{"absolute": f.abs, "fabs": f.abs, "maximum": f.maximum, "minimum": f.minimum},
    **{"bitwise_and": operator.and_, "bitwise_or": operator.or_, "bitwise_xor": operator.xor},
    **{"invert": operator.invert, "left_shift": operator.lshift, "right_shift": operator.rshift},
    **{name: getattr(f, name) for name in ("floor", "ceil", "trunc", "rint", "sqrt", "isnan")},
    **{name: getattr(f, name) for name in ("exp", "expm1", "log", "log1p", "tanh", "sin", "cos")},
    **{"erf": f.erf, "fmod": _fmod},
    **{"float_power": f.pow, "conjugate": operator.pos, "bitwise_count": _bitwise_count},
    "heaviside": lambda x, at_zero: f.where(x == 0, at_zero, f.where(f.isnan(x), x, x > 0)),
    "square": lambda x: x * x,
    "sign": lambda x: f.where((x > 0) | (x < 0), f.where(x > 0, 1, -1).astype(x.dtype), abs(x)),
    "reciprocal": lambda x: 1 / x,
    "fmax": lambda a, b: f.where(f.isnan(b) | (a > b), a, b),
    "fmin": lambda a, b: f.where(f.isnan(b) | (a < b), a, b),
    "isinf": lambda x: abs(x) == math.inf,
    "isfinite": lambda x: abs(x) < math.inf,
    "logical_and": lambda a, b: _truth(a) & _truth(b),
    "logical_or": lambda a, b: _truth(a) | _truth(b),
    "logical_xor": lambda a, b: _truth(a) ^ _truth(b),
    "logical_not": lambda x: ~_truth(x),
}
# These take several steps, so 16-bit floats are widened first.
_COMPOSED: dict[str, Formula] = {
    **FORMULAS,
    "logaddexp": logaddexp,
    "logaddexp2": _logaddexp2,
    "hypot": _hypot,
    "cbrt": _cbrt,
    "signbit": signbit,
    **dict.fromkeys(("deg2rad", "radians"), lambda x: x * (math.pi / 180)),
    **dict.fromkeys(("rad2deg", "degrees"), lambda x: x * (180 / math.pi)),
    "sinh": _sinh,
    "cosh": _cosh,
    "exp2": lambda x: apply("pow", 2, x),
    "log2": lambda x: _logarithm(x, math.log2(math.e)),
    "log10": lambda x: _logarithm(x, math.log10(math.e)),
    "tan": lambda x: f.sin(x) / f.cos(x),
    "expit": lambda x: 1 / (1 + f.exp(-x)),
}
SUPPORTED = frozenset({*COMPARISONS, *_EXACT, *_COMPOSED})


def applied(name: str, *operands: Value) -> Value:
    """On operands of the types that the ufunc works in. The result may be wider than those."""
    return _EXACT[name](*operands) if name in _EXACT else _COMPOSED[name](*map(widened, operands))
