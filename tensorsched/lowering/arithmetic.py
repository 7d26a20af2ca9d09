"""Expands NumPy's floor division, modulo, power and shifts into operators that chips have."""

import math
from collections.abc import Callable, Sequence

from tensorsched.ir.expr import Const, Expr, Op
from tensorsched.ir.types import INDEX, Number
from tensorsched.ir.walk import rewrite
from tensorsched.lowering.formula import Term, apply, rarely, where
from tensorsched.target import Target

# Bits of a run-time exponent that are handled without a branch.
_USUAL_EXPONENT_BITS = 4


def expand_arithmetic(exprs: Sequence[Expr], target: Target) -> tuple[Expr, ...]:
    """Afterwards `floordiv` and `mod` are on indices only, and `pow` on floats only."""

    def expand(node: Expr) -> Expr:
        if not isinstance(node, Op) or node.dtype is INDEX:
            return node
        rule = (_ON_FLOATS if node.dtype.is_float else _ON_INTEGERS).get(node.name)
        return rule(*map(Term, node.args)).expr if rule else node

    return rewrite(exprs, expand)


def _known(x: Term) -> Number | None:
    return x.expr.value if isinstance(x.expr, Const) else None


def _integer_divmod(a: Term, b: Term) -> tuple[Term, Term]:
    n, signed = int(_known(b) or 0), a.dtype.kind == "int"
    if n > 0 and n & (n - 1) == 0:
        return a >> (n.bit_length() - 1), a & (n - 1)
    if n > 0:
        # For a negative a, a // n == ~(~a // n), and ~a is not negative.
        flip = a >> (a.dtype.bits - 1) if signed else 0
        quotient = apply("quot", (a ^ flip).bits, n).view(a.dtype) ^ flip
        return quotient, a - quotient * n
    quotient = apply("quot", a, b)
    if signed:
        quotient = where(b.equals(-1), -a, quotient)
        rest = a - quotient * b
        quotient = where(rest.differs(0) & ((rest ^ b) < 0), quotient - 1, quotient)
    return where(b.equals(0), 0, quotient), where(b.equals(0), 0, a - quotient * b)


def _float_divmod(a: Term, b: Term) -> tuple[Term, Term]:
    rest = apply("rem", a, b)
    overshot = rest.differs(0) & (b < 0).differs(rest < 0)
    remainder = where(rest.equals(0), apply("copysign", 0.0, b), where(overshot, rest + b, rest))
    # This is a whole number but for the rounding of the division.
    near = (a - rest) / b
    near = where(overshot, near - 1, near)
    below = apply("floor", near)
    whole = where(near - below > 0.5, below + 1, below)
    whole = where(near.equals(0), apply("copysign", 0.0, a / b), whole)
    return where(b.equals(0), a / b, whole), remainder


def _integer_power(base: Term, exponent: Term) -> Term:
    n = _known(exponent)
    if n is not None and n >= 0:
        return _repeated_product(base, int(n))
    powers, square = [base.literal(1)], base
    for bit in range(base.dtype.bits):
        powers.append(where((exponent & (1 << bit)).differs(0), powers[-1] * square, powers[-1]))
        square = square * square
    unusual = powers[-1]
    if base.dtype.kind == "int":
        unusual = where((exponent < 0) & abs(base).differs(1), 0, unusual)
    large = (exponent.bits >> _USUAL_EXPONENT_BITS).differs(0)
    return rarely(large, unusual, powers[_USUAL_EXPONENT_BITS])


def _repeated_product(base: Term, n: int) -> Term:
    power = base if n else base.literal(1)
    for digit in f"{n:b}"[1:]:
        power = power * power * base if digit == "1" else power * power
    return power


def _float_power(base: Term, exponent: Term) -> Term:
    """Only exponents for which the roundings add up to less than 4 ulp are expanded."""
    n = _known(exponent)
    if n in (-2, -1, 0, 1, 2, 3, 4):
        return _repeated_product(base if n >= 0 else 1 / base, abs(int(n)))
    if n in (0.5, -0.5):
        # Unlike sqrt, pow takes -0 to 0 and -inf to inf.
        root = where(base.equals(-math.inf), math.inf, abs(apply("sqrt", base)))
        return root if n > 0 else 1 / root
    return apply("pow", base, exponent)


def _shift(name: str, x: Term, count: Term) -> Term:
    n, width = _known(count), x.dtype.bits
    if n is not None and 0 <= n < width:
        return apply(name, x, count)
    if name == "shr" and x.dtype.kind == "int":
        return x >> count.bits.at_most(width - 1).view(x.dtype)
    return where(count.bits < width, apply(name, x, count), 0)


def _tf32(x: Term) -> Term:
    return where(x.differs(x), x, ((x.bits + 0x1000) & 0xFFFFE000).view(x.dtype))


_Rules = dict[str, Callable[..., Term]]
_ON_INTEGERS: _Rules = {
    "floordiv": lambda a, b: _integer_divmod(a, b)[0],
    "mod": lambda a, b: _integer_divmod(a, b)[1],
    "pow": _integer_power,
    "shl": lambda x, count: _shift("shl", x, count),
    "shr": lambda x, count: _shift("shr", x, count),
}
_ON_FLOATS: _Rules = {
    "floordiv": lambda a, b: _float_divmod(a, b)[0],
    "mod": lambda a, b: _float_divmod(a, b)[1],
    "pow": _float_power,
    "tf32": _tf32,
}
