"""The derivatives of those ufuncs whose formulas would differentiate badly.

Such a formula goes through `abs`, or treats some points apart, and is exact only in its value. Each
function here takes the cotangent, the result and the operands, and gives the operands' cotangents.
"""

import math

from tensorsched.language import Value
from tensorsched.language import functions as f
from tensorsched.language.derivatives import Pullback


def _exponential_mean(x: Value, sign: int) -> Value:
    """cosh or sinh, in a form whose own derivatives are right at 0."""
    return (f.expm1(x) + sign * f.expm1(-x) + (1 + sign)) / 2


def _share(x: Value, total: Value, scale: float = 1) -> Value:
    """The weight of `x` in the logarithm of a sum of exponentials, even where both are infinite."""
    return f.exp(f.where((x == total) & (abs(x) == math.inf), 0, x - total) * scale)


def of_sinc(g: Value, y: Value, x: Value) -> list[Value]:
    """Near 0 the difference cancels, so the start of its series stands in."""
    angle = x * math.pi
    square = angle * angle
    series = -math.pi * angle / 3 * (1 - square / 10 * (1 - square / 28 * (1 - square / 54)))
    return [g * f.where(square < 0.01, series, (f.cos(angle) - y) / x)]


def _of_arctan2(g: Value, y: Value, a: Value, b: Value) -> list[Value]:
    return [g * b / (a * a + b * b), -g * a / (a * a + b * b)]


def _of_hypot(g: Value, y: Value, a: Value, b: Value) -> list[Value]:
    return [f.where(y == 0, 0, g * (each / y)) for each in (a, b)]


PULLBACKS: dict[str, Pullback] = {
    "arctan": lambda g, y, x: [g / (1 + x * x)],
    "arcsin": lambda g, y, x: [g / f.sqrt((1 - x) * (1 + x))],
    "arccos": lambda g, y, x: [-g / f.sqrt((1 - x) * (1 + x))],
    "arctan2": _of_arctan2,
    "arcsinh": lambda g, y, x: [g / f.sqrt(1 + x * x)],
    "arccosh": lambda g, y, x: [g / f.sqrt((x - 1) * (x + 1))],
    "arctanh": lambda g, y, x: [g / ((1 - x) * (1 + x))],
    "sinh": lambda g, y, x: [g * _exponential_mean(x, 1)],
    "cosh": lambda g, y, x: [g * _exponential_mean(x, -1)],
    "tan": lambda g, y, x: [g * (1 + y * y)],
    "log2": lambda g, y, x: [g / (x * math.log(2))],
    "log10": lambda g, y, x: [g / (x * math.log(10))],
    "logaddexp": lambda g, y, a, b: [g * _share(a, y), g * _share(b, y)],
    "logaddexp2": lambda g, y, a, b: [g * _share(each, y, math.log(2)) for each in (a, b)],
    "hypot": _of_hypot,
    "cbrt": lambda g, y, x: [g / (3 * y * y)],
    "expit": lambda g, y, x: [g * (y * (1 - y))],
    "fmod": lambda g, y, a, b: [g, -g * f.trunc(a / b)],
    "sign": lambda g, y, x: [None],
}
