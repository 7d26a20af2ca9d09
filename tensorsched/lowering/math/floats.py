"""What the formulas share: polynomials, rounding by addition, and sums and products kept exact.

Tables of coefficients start at the constant term. They are minimax fits, by Remez's algorithm,
weighted by their effect on the relative error of the function that they serve.
"""

import math
from collections.abc import Sequence
from fractions import Fraction

from tensorsched.ir.types import DType
from tensorsched.lowering.formula import BIAS, FRACTION_BITS, Operand, Term, muladd


def polynomial(x: Term, coefficients: Sequence[float]) -> Term:
    total = x.literal(coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        total = muladd(total, x, coefficient)
    return total


def sign_bit(x: Term) -> Term:
    return x.bits & (1 << (x.dtype.bits - 1))


def nearest_multiple(x: Term, step: float, offset: int = 0) -> tuple[Term, Term]:
    """The whole n nearest to `x / step`, as a float and with `n + offset` in its low bits.

    Beside this large a number a float has no room for a fraction, so adding it rounds.
    """
    large = 1.5 * 2.0 ** FRACTION_BITS[x.dtype] + offset
    shifted = muladd(x, 1 / step, large)
    return shifted - large, shifted.bits


def from_exponent(field: Term, dtype: DType) -> Term:
    """The power of two whose biased exponent is in the low bits of `field`; 0 if that is 0."""
    return (field << FRACTION_BITS[dtype]).view(dtype)


def small_to_float(n: Term, dtype: DType, offset: int = 0) -> Term:
    """`n - offset` for an n that fits the fraction. Few chips can convert a vector of uint64."""
    width = FRACTION_BITS[dtype]
    return (n | ((BIAS[dtype] + width) << width)).view(dtype) - (2.0**width + offset)


def pieces(value: Fraction, widths: Sequence[int]) -> list[float]:
    """Floats with so many significant bits each, whose sum approaches `value`."""
    found = []
    for width in widths:
        unit = Fraction(2) ** (math.frexp(value)[1] - width)
        piece = round(value / unit) * unit
        found.append(float(piece))
        value -= piece
    return found


def take_multiple(x: Term, n: Term, step: Sequence[float]) -> Term:
    """`x - n * sum(step)`. The leading products must be exact, or fused."""
    for piece in step:
        x = muladd(n, -piece, x)
    return x


def exact_sum(larger: Operand, smaller: Term) -> tuple[Term, Term]:
    """The rounded sum, and what the rounding lost."""
    total = larger + smaller
    return total, (larger - total) + smaller


def exact_product(a: Term, b: Term, fused: bool) -> tuple[Term, Term]:
    """The rounded product, and what the rounding lost."""
    product = a * b
    if fused:
        return product, muladd(a, b, -product)
    (a_high, a_low), (b_high, b_low) = _halves(a), _halves(b)
    return product, a_high * b_high - product + a_high * b_low + a_low * b_high + a_low * b_low


def _halves(x: Term) -> tuple[Term, Term]:
    spread = x * (2.0 ** (FRACTION_BITS[x.dtype] // 2 + 1) + 1)
    high = spread - (spread - x)
    return high, x - high
