"""log and log1p, from `x = 2**n * (1 + f)` and `log(1 + f) = 2 * atanh(f / (2 + f))`."""

import math

from tensorsched.ir.types import FLOAT32, FLOAT64
from tensorsched.lowering.formula import BIAS, FRACTION_BITS, Term, bits_of, muladd, rarely, where
from tensorsched.lowering.math.exponential import LOG2
from tensorsched.lowering.math.floats import exact_product, exact_sum, polynomial, small_to_float

# (2 * atanh(s) - 2 * s) / s**3 as a function of s**2, for |s| <= 3 - sqrt(8).
_ATANH = {
    FLOAT32: (0.66666776, 0.39977533, 0.29871976),
    FLOAT64: (
        *(0.6666666666666734, 0.39999999999413877, 0.2857142874257668, 0.2222219855261415),
        *(0.18183565454951453, 0.15314020174991633, 0.14796268298618323),
    ),
}
_LOST = 2.0**-53 / 3  # by rounding 2 / 3 to float64
# (2 * atanh(s) - 2 * s - 2 / 3 * s**3) / s**5, likewise.
_ATANH_TAIL = (
    *(0.40000000000002256, 0.28571428570098434, 0.22222222520126397, 0.18181784349201496),
    *(0.15386758165910108, 0.13256798050652452, 0.1319651414012847),
)


def log(x: Term) -> Term:
    least_normal = 2.0 ** (1 - BIAS[x.dtype])
    lowest, end = bits_of(least_normal, x.dtype), bits_of(math.inf, x.dtype)
    unusual = x.bits - lowest >= end - lowest
    general = with_special_cases(x, _combined(*_split_any(x)))
    return rarely(unusual, general, _combined(*_split(x)))


def log1p(x: Term) -> Term:
    rounded = x + 1
    lost = x - (rounded - 1)
    result = with_special_cases(rounded, _combined(*_split(rounded)) + lost / rounded)
    return where(x.equals(0), x, result)


def with_special_cases(x: Term, logarithm: Term) -> Term:
    """log(x), given what it is for a positive, finite x."""
    special = where(x.equals(0), -math.inf, where(x < 0, math.nan, x))
    return where((x > 0) & (x < math.inf), logarithm, special)


def log_as_sum(x: Term, fused: bool) -> tuple[Term, Term]:
    """The logarithm of a positive, finite float64, as two floats that hold about 64 bits of it."""
    n, f = _split_any(x)
    divisor, divisor_tail = exact_sum(2.0, f)
    s = f / divisor
    back, back_tail = exact_product(s, divisor, fused)
    s_tail = (f - back - back_tail - s * divisor_tail) / divisor

    square, square_tail = exact_product(s, s, fused)
    cube, cube_tail = exact_product(square, s, fused)
    factor, factor_tail = exact_sum(2 / 3, muladd(square, polynomial(square, _ATANH_TAIL), _LOST))
    series, tail = exact_product(cube, factor, fused)
    tail = muladd(cube, factor_tail, muladd(muladd(square_tail, s, cube_tail), factor, tail))
    # The slope of 2 * atanh(s) is 2 + 2 * s**2 + 2 * s**4 and so on.
    tail = muladd(s_tail, polynomial(square, (2, 2, 2)), tail)

    small, small_tail = exact_sum(s + s, series)
    whole, whole_tail = exact_sum(n * LOG2[FLOAT64][0], small)
    return exact_sum(whole, muladd(n, LOG2[FLOAT64][1], whole_tail + (small_tail + tail)))


def _split(x: Term) -> tuple[Term, Term]:
    """n and f for a positive normal x, with 1 + f between sqrt(1 / 2) and sqrt(2)."""
    width, start = FRACTION_BITS[x.dtype], bits_of(math.sqrt(0.5), x.dtype)
    moved = x.bits + (bits_of(1.0, x.dtype) - start)
    n = small_to_float(moved >> width, x.dtype, BIAS[x.dtype])
    return n, ((moved & ((1 << width) - 1)) + start).view(x.dtype) - 1


def _split_any(x: Term) -> tuple[Term, Term]:
    subnormal = x < 2.0 ** (1 - BIAS[x.dtype])
    n, f = _split(where(subnormal, x * 2.0**64, x))
    return where(subnormal, n - 64, n), f


def _combined(n: Term, f: Term) -> Term:
    s = f / (f + 2)
    square = s * s
    # 2 * s is written as f - s * f, which keeps the division's rounding out of the leading term.
    small = muladd(s, muladd(square, polynomial(square, _ATANH[f.dtype]), -f), f)
    return muladd(n, math.log(2), small)
