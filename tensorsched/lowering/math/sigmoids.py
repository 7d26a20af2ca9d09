"""tanh and erf. Each is a quotient, written so that its two sides' errors cancel near 1."""

import math

from tensorsched.ir.types import FLOAT32, FLOAT64
from tensorsched.lowering.formula import BIAS, Term, muladd
from tensorsched.lowering.math.floats import from_exponent, nearest_multiple, polynomial, sign_bit

# r / tanh(r) as a function of r**2, for |r| <= log(2) / 4.
_COTH = {
    FLOAT32: (1.0, 0.3333325, -0.022133958),
    FLOAT64: (
        *(1.0, 0.33333333333333204, -0.022222222221610185, 0.0021164020226178237),
        *(-0.00021163393779378314, 2.1187104281437105e-05),
    ),
}
# erf(x) = 2 * w / (1 + w**2), which is flat where w nears 1. Up to the limit, at which the formula
# gives exactly 1, w is x times the quotient of these functions of x**2. Both are scaled to start
# a little below a power of two, where roundings cost least.
_ERF = {
    FLOAT32: (
        3.9999735,
        (0.9651092, 0.13991857, 0.017219435, 0.0005662475, -6.0981947e-06),
        (1.7106116, 0.27369833, 0.06143144, 0.0039860676),
    ),
    FLOAT64: (
        5.87,
        (
            *(0.9693905424517548, 0.35000062315998437, 0.10061031548977627),
            *(0.01665102063489404, 0.0022786214898686055, 0.0002100705200812665),
            *(1.658444879628923e-05, 9.035197592415226e-07, 4.220602017673825e-08),
            *(1.2835730824442676e-09, 3.6059792577178396e-11, 3.954029894543897e-13),
        ),
        (
            *(1.7182, 0.6461732392315886, 0.21495482161218094),
            *(0.04062054734775088, 0.006524089243801274, 0.0006989180384033056),
            *(6.300452363992317e-05, 3.869428532542419e-06, 2.07269407014333e-07),
            *(7.56140258435753e-09, 2.2070220771979798e-10, 4.6710355635334795e-12),
            *(1.664476868083391e-14, -1.7942213845194712e-17),
        ),
    ),
}


def tanh(x: Term) -> Term:
    # With |x| = n * log(2) / 2 + r and c = r / tanh(r), exp(2 * |x|) = 2**n * (c + r) / (c - r).
    # An error in r matters less as n grows, so one piece of log(2) is enough.
    held = abs(x).at_most(20.0)
    n, field = nearest_multiple(held, math.log(2) / 2, BIAS[x.dtype] - 1)
    r = muladd(n, -math.log(2) / 2, held)
    c = polynomial(r * r, _COTH[x.dtype])
    growth, both = from_exponent(field, x.dtype) - 0.5, c + r
    magnitude = muladd(growth, both, r) / muladd(growth, both, c)
    return (magnitude.bits | sign_bit(x)).view(x.dtype)


def erf(x: Term) -> Term:
    limit, numerator, denominator = _ERF[x.dtype]
    x = x.at_least(-limit).at_most(limit)
    square = x * x
    p, q = x * polynomial(square, numerator), polynomial(square, denominator)
    result = p * (q + q) / muladd(q, q, p * p)
    # An exhaustive test shows that no float32 result exceeds 1. float64 has no such test, so clip.
    return result if x.dtype is FLOAT32 else result.at_least(-1.0).at_most(1.0)
