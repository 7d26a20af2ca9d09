"""pow, as `exp(y * log(|x|))` in more than the working precision, with C's special cases."""

import math

from tensorsched.ir.types import FLOAT32, FLOAT64
from tensorsched.lowering.formula import FRACTION_BITS, Term, muladd, where
from tensorsched.lowering.math.exponential import exp_of_sum
from tensorsched.lowering.math.floats import exact_product, sign_bit
from tensorsched.lowering.math.logarithm import log, log_as_sum, with_special_cases


def power(x: Term, y: Term, *, fused: bool) -> Term:
    base = abs(x)
    if x.dtype is FLOAT32:
        magnitude = exp_of_sum(y.cast(FLOAT64) * log(base.cast(FLOAT64))).cast(FLOAT32)
    else:
        magnitude = _float64_power(base, y, fused)
    magnitude = where(base.equals(1) | y.equals(0), 1, magnitude)
    whole = _is_whole(abs(y))
    odd = whole & ~_is_whole(abs(y) * 0.5)
    result = where(odd, (magnitude.bits | sign_bit(x)).view(x.dtype), magnitude)
    return where((x < 0) & (x > -math.inf) & ~whole, math.nan, result)


def _float64_power(base: Term, y: Term, fused: bool) -> Term:
    logarithm, tail = log_as_sum(base, fused)
    exponent, lost = exact_product(y, with_special_cases(base, logarithm), fused)
    return exp_of_sum(exponent, muladd(y, tail, lost))


def _is_whole(magnitude: Term) -> Term:
    large = 2.0 ** FRACTION_BITS[magnitude.dtype]
    return (magnitude >= large) | (magnitude + large - large).equals(magnitude)
