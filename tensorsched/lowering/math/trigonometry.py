"""sin and cos, from `|x| = n * pi / 2 + r` with a whole n and |r| <= pi / 4."""

import math
from fractions import Fraction

from tensorsched.ir.types import FLOAT32, FLOAT64, UINT64, DType
from tensorsched.lowering.formula import BIAS, FRACTION_BITS, Term, muladd, rarely, unsigned, where
from tensorsched.lowering.math.floats import (
    exact_sum,
    nearest_multiple,
    pieces,
    polynomial,
    sign_bit,
    small_to_float,
    take_multiple,
)

# (sin(r) - r) / r**3 and cos(r), as functions of r**2, for |r| <= 1.02 * pi / 4.
_SIN = {
    FLOAT32: (-0.16666654, 0.008332084, -0.00019504322),
    FLOAT64: (
        *(-0.16666666666666624, 0.008333333333320038, -0.00019841269827854563),
        *(2.7557312999438055e-06, -2.5050647768981664e-08, 1.5890307527363425e-10),
    ),
}
_COS = {
    FLOAT32: (1.0, -0.5, 0.041666616, -0.0013886497, 2.4366484e-05),
    FLOAT64: (
        *(1.0, -0.5, 0.041666666666666415, -0.0013888888888856016, 2.4801587281050188e-05),
        *(-2.755731233771236e-07, 2.08754843345003e-09, -1.1348502273746948e-11),
    ),
}
# Cody and Waite's reduction subtracts n * pi / 2 in pieces. For each type, and for whether muladd
# is fused, this gives the largest argument that it serves and the pieces' widths in bits. Without
# fusing, the product of n and each leading piece has to be exact.
_ORDINARY = {
    (FLOAT32, True): (2.0**17, (24, 24, 24)),
    (FLOAT32, False): (2.0**10, (14, 14, 14, 24)),
    (FLOAT64, True): (2.0**40, (53, 53, 53)),
    (FLOAT64, False): (2.0**20, (33, 33, 33, 53)),
}
# How many 32-bit digits of 1 / (2 * pi) matter to one argument, however near a multiple it lies.
_DIGITS = {FLOAT32: 3, FLOAT64: 6}
_DIGIT = 2**32 - 1


def _machin_pi(bits: int) -> Fraction:
    def arctan_of_inverse(n: int) -> int:
        odd = range(1, bits // (n.bit_length() - 1), 2)
        return sum((2 - k % 4) * ((1 << bits) // (k * n**k)) for k in odd)

    return Fraction(16 * arctan_of_inverse(5) - 4 * arctan_of_inverse(239), 1 << bits)


_PI = _machin_pi(1280)


def sin(x: Term, *, fused: bool) -> Term:
    return (_sine(abs(x), 0, fused).bits ^ sign_bit(x)).view(x.dtype)


def cos(x: Term, *, fused: bool) -> Term:
    return _sine(abs(x), 1, fused)


def _sine(x: Term, quarters: int, fused: bool) -> Term:
    """The sine of a non-negative x plus so many quarter turns."""
    limit, widths = _ORDINARY[x.dtype, fused]
    n, quadrant = nearest_multiple(x, math.pi / 2, quarters)
    ordinary = _in_quadrant(take_multiple(x, n, pieces(_PI / 2, widths)), quadrant)
    r, quadrant = _reduce_huge(x)
    huge = where(x < math.inf, _in_quadrant(r, quadrant + quarters), math.nan)
    return rarely(x > limit, huge, ordinary)


def _in_quadrant(r: Term, quadrant: Term) -> Term:
    square = r * r
    sine = muladd(r * square, polynomial(square, _SIN[r.dtype]), r)
    value = where((quadrant & 1).equals(0), sine, polynomial(square, _COS[r.dtype]))
    return (value.bits ^ ((quadrant & 2) << (r.dtype.bits - 2))).view(r.dtype)


def _reduce_huge(x: Term) -> tuple[Term, Term]:
    """r and n % 4 by Payne and Hanek's reduction, which takes `x / (2 * pi)` in fixed point."""
    width, bits = FRACTION_BITS[x.dtype], x.bits.cast(UINT64)
    significand = (bits & ((1 << width) - 1)) | (1 << width)
    factors = [significand & _DIGIT, significand >> 32] if width >= 32 else [significand]
    window = _window((bits >> width) - BIAS[x.dtype], x.dtype)

    # Long multiplication, lowest digit first. Carries out of the top are whole turns.
    digits, carry = [], bits.literal(0)
    for place in range(len(window)):
        column, carry = carry, bits.literal(0)
        for shift, factor in enumerate(factors[: place + 1]):
            product = factor * window[place - shift]
            column, carry = column + (product & _DIGIT), carry + (product >> 32)
        digits.append(column & _DIGIT)
        carry = carry + (column >> 32)

    # The top two bits count quarter turns. Adding an eighth of a turn rounds them to the nearest.
    top = digits.pop() + 2**29
    total = small_to_float(top & (2**30 - 1), FLOAT64, 2**29)
    tail = total.literal(0)
    for place, digit in enumerate(reversed(digits), 1):
        total, lost = exact_sum(total, small_to_float(digit, FLOAT64) * 2.0 ** (-32 * place))
        tail = tail + lost
    unit, unit_tail = pieces(_PI / 2**31, (53, 53))
    r = muladd(total, unit, muladd(total, unit_tail, tail * unit))
    return r.cast(x.dtype), (top >> 30).cast(unsigned(x.dtype))


def _window(exponent: Term, dtype: DType) -> list[Term]:
    """The digits of `2**(exponent - fraction bits) / (2 * pi)` after the point, lowest first.

    Selects shift them into place, because a table would need memory and a gather.
    """
    count, levels = _DIGITS[dtype], BIAS[dtype].bit_length() - 5
    turns = Fraction(1, 2 << FRACTION_BITS[dtype]) / _PI
    starts = range(count + 2**levels - 1)
    pairs = [exponent.literal(int(turns * 2 ** (32 * start + 64)) % 2**64) for start in starts]
    for level in reversed(range(levels)):
        skip = (exponent & (32 << level)).differs(0)
        later = pairs[2**level :]
        pairs = [where(skip, far, near) for far, near in zip(later, pairs, strict=False)]
    return [(pair << (exponent & 31)) >> 32 for pair in reversed(pairs)]
