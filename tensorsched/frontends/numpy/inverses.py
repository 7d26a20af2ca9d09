"""The inverse trigonometric and hyperbolic functions, from the functions that we have."""

import math
from collections.abc import Callable

from tensorsched.ir import make
from tensorsched.language import Value
from tensorsched.language import functions as f
from tensorsched.language.value import as_value


def copysign(x: Value, sign: Value) -> Value:
    return Value(make.op("copysign", x._expr, sign._expr))


def signbit(x: Value) -> Value:
    return copysign(as_value(1).astype(x.dtype), x) < 0


def _angle(across: Value, along: Value) -> Value:
    """Of a direction with no negative part. Half of at most 45 degrees suits the series."""
    ratio = f.minimum(across, along) / f.maximum(across, along)
    half = ratio / (1 + f.sqrt(1 + ratio * ratio))
    square, terms = half * half, 20 if ratio.dtype == "float64" else 9
    series = square / (2 * terms + 1)
    for n in range(terms - 1, 0, -1):
        series = square * (1 / (2 * n + 1) - series)
    # A subnormal number would not survive being halved.
    angle = f.where(ratio < 1e-9, ratio, 2 * (half - half * series))
    return f.where(across > along, math.pi / 2 - angle, angle)


def _other_side(x: Value) -> Value:
    return f.sqrt((1 - x) * (1 + x))


def _arccos(x: Value) -> Value:
    angle = _angle(_other_side(x), abs(x))
    return f.where(x < 0, math.pi - angle, angle)


def _arctan2(y: Value, x: Value) -> Value:
    # Two zeros or two infinities have no ratio, so other sides with the right angle stand in.
    is_even = abs(y) == abs(x)
    angle = _angle(f.where(is_even & (y != 0), 1, abs(y)), f.where(is_even, 1, abs(x)))
    return copysign(f.where(signbit(x), math.pi - angle, angle), y)


def _unless_huge(x: Value, usual: Value) -> Value:
    """Where a square could overflow, both hyperbolic inverses are log(2x)."""
    return f.where(x > 1e9, f.log(x) + math.log(2), usual)


def _arcsinh(x: Value) -> Value:
    return copysign(_unless_huge(abs(x), f.log1p(abs(x) + x * x / (1 + f.sqrt(1 + x * x)))), x)


FORMULAS: dict[str, Callable[..., Value]] = {
    "arctan": lambda x: copysign(_angle(abs(x), f.where(x == x, 1, x)), x),
    "arcsin": lambda x: copysign(_angle(abs(x), _other_side(x)), x),
    "arccos": _arccos,
    "arctan2": _arctan2,
    "arcsinh": _arcsinh,
    "arccosh": lambda x: _unless_huge(x, f.log1p(x - 1 + f.sqrt(x - 1) * f.sqrt(x + 1))),
    "arctanh": lambda x: copysign(f.log1p(2 * abs(x) / (1 - abs(x))) / 2, x),
}
