"""exp and expm1, from `x = n * log(2) + r` with a whole n and a small r."""

import math
from fractions import Fraction

from tensorsched.ir.types import FLOAT32, FLOAT64
from tensorsched.lowering.formula import BIAS, Term, muladd, where
from tensorsched.lowering.math.floats import (
    from_exponent,
    nearest_multiple,
    pieces,
    polynomial,
    take_multiple,
)

# The first piece is short enough that its product with any exponent is exact.
_LOG2 = sum((Fraction(1, k << k) for k in range(1, 128)), Fraction())
LOG2 = {FLOAT32: pieces(_LOG2, (15, 24)), FLOAT64: pieces(_LOG2, (41, 53))}

# exp(r / 2) for |r| <= log(2).
_ROOT_OF_EXP = (1.0, 0.5, 0.124999985, 0.020833038, 0.0026042503, 0.00026169358, 2.1630687e-05)
# (expm1(r) - r) / r**2 for |r| <= log(2) / 2.
_EXPM1 = {
    FLOAT32: (0.49999997, 0.16666543, 0.0416672, 0.0083665475, 0.0013882562),
    FLOAT64: (
        *(0.5000000000000006, 0.16666666666666588, 0.0416666666665765, 0.008333333333389639),
        *(0.0013888888931658943, 0.00019841269719003324, 2.4801505150007685e-05),
        *(2.7557407372567e-06, 2.7626090601188246e-07, 2.5053887420734077e-08),
    ),
}
# Beyond these arguments expm1 rounds to -1, and overflows.
_EXPM1_RANGE = {FLOAT32: (-18.0, 89.0), FLOAT64: (-38.0, 710.0)}


def exp(x: Term) -> Term:
    if x.dtype is FLOAT64:
        return exp_of_sum(x)
    # This computes exp(x / 2), which is always a normal number, and squares it. That one product
    # then underflows or overflows correctly. At the lower bound the scale is exactly 0, so the -inf
    # of an attention mask never makes a subnormal, on which some chips stall.
    x = x.at_least(-176.0).at_most(89.0)
    n, field = nearest_multiple(x, 2 * math.log(2), BIAS[FLOAT32])
    r = take_multiple(x, n, [2 * piece for piece in LOG2[FLOAT32]])
    root = polynomial(r, _ROOT_OF_EXP) * from_exponent(field, FLOAT32)
    return root * root


def exp_of_sum(x: Term, tail: Term | None = None) -> Term:
    """exp(x + tail) in float64, where `tail` is about a rounding error of x."""
    # 2**n is applied in two halves, which are both exactly 0 at the lower bound.
    held = x.at_least(-1418.0).at_most(710.0)
    n, fields = nearest_multiple(held, math.log(2), 2 * BIAS[FLOAT64])
    r = take_multiple(held, n, LOG2[FLOAT64])
    if tail is not None:
        r = r + where(held.equals(x), tail, 0)
    half = fields >> 1
    first, second = from_exponent(half, FLOAT64), from_exponent(fields - half, FLOAT64)
    return (_small_expm1(r) + 1) * first * second


def expm1(x: Term) -> Term:
    lowest, highest = _EXPM1_RANGE[x.dtype]
    held = x.at_least(lowest).at_most(highest)
    # Work with half of the result, since 2**n overflows a little before the result does.
    n, field = nearest_multiple(held, math.log(2), BIAS[x.dtype] - 1)
    scale = from_exponent(field, x.dtype)
    half = muladd(scale, _small_expm1(take_multiple(held, n, LOG2[x.dtype])), scale - 0.5)
    return where(abs(x) < 2.0**-60, x, half + half)


def _small_expm1(r: Term) -> Term:
    return muladd(r * r, polynomial(r, _EXPM1[r.dtype]), r)
