"""The index algebra: sums of bounded atoms, in one canonical form.

An atom is a variable or an operator that does not distribute over a sum, such as floor division.
Every constructor folds what the bounds decide, so substituting a narrower variable simplifies.

A product with a size is multiplied out, so `(i + 1) * n` is `i * n + n`. `ir.polynomials` has that
form and division by a size, and `ir.inequalities` decides what numeric bounds cannot, as `i < n`.
"""

import math
from collections.abc import Iterable, Sequence

from tensorsched.ir import inequalities, polynomials
from tensorsched.ir.expr import FALSE, TRUE, Const, Expr, Linear, Op, is_op
from tensorsched.ir.types import BOOL, INDEX

Index = Expr | int
Terms = dict[Expr, int]


def as_index(value: Index) -> Expr:
    return Const(value, INDEX) if isinstance(value, int) else value


def terms_of(expr: Expr) -> tuple[Terms, int]:
    """The coefficient of each atom, and the constant."""
    if isinstance(expr, Linear):
        return dict(zip(expr.args, expr.coefficients, strict=True)), expr.offset
    if expr.lo == expr.hi:
        return {}, expr.lo
    return {expr: 1}, 0


def weighted_sum(parts: Iterable[tuple[Index, int]], offset: int = 0) -> Expr:
    terms: Terms = {}
    for part, weight in parts:
        if isinstance(part, int):
            offset += weight * part
        elif part.lo == part.hi:
            offset += weight * part.lo
        elif isinstance(part, Linear):
            offset += weight * part.offset
            for atom, factor in zip(part.args, part.coefficients, strict=True):
                terms[atom] = terms.get(atom, 0) + weight * factor
        else:
            terms[part] = terms.get(part, 0) + weight
    atoms = [atom for atom, factor in terms.items() if factor]
    if not atoms:
        return Const(offset, INDEX)
    if len(atoms) == 1:
        if offset == 0 and terms[atoms[0]] == 1:
            return atoms[0]
    else:
        for atom in atoms:
            if isinstance(atom, Op) and atom.name == "mod" and _rejoin(atom, terms):
                return weighted_sum(terms.items(), offset)
        atoms.sort(key=lambda atom: atom.serial)
    return Linear(tuple(atoms), tuple([terms[atom] for atom in atoms]), offset)


def _rejoin(remainder: Op, terms: Terms) -> bool:
    """Replace `x // n * n + x % n` by `x`, in place, if the quotient is there."""
    whole, divisor = remainder.args[0], remainder.args[1].lo
    weight = terms[remainder]
    quotient, _ = terms_of(floordiv(whole, divisor))
    if not quotient or any(terms.get(a) != c * weight * divisor for a, c in quotient.items()):
        return False
    del terms[remainder]
    for part, factor in ((whole, weight), (floordiv(whole, divisor), -weight * divisor)):
        terms[part] = terms.get(part, 0) + factor
    return True


def add(a: Index, b: Index) -> Expr:
    return weighted_sum(((a, 1), (b, 1)))


def sub(a: Index, b: Index) -> Expr:
    return weighted_sum(((a, 1), (b, -1)))


def mul(a: Index, b: Index) -> Expr:
    a, b = as_index(a), as_index(b)
    if b.lo == b.hi:
        return weighted_sum(((a, b.lo),))
    if a.lo == a.hi:
        return weighted_sum(((b, a.lo),))
    if a.is_of_sizes or b.is_of_sizes:
        return polynomials.product(a, b)
    return product_atom(a, b)


def product_atom(a: Expr, b: Expr) -> Expr:
    corners = [x * y for x in (a.lo, a.hi) for y in (b.lo, b.hi)]
    return atom("mul", (a, b), min(corners), max(corners))


def atom(name: str, args: tuple[Expr, ...], lo: int, hi: int) -> Expr:
    return Const(lo, INDEX) if lo == hi else Op(name, INDEX, args, (lo, hi))


def _take_multiples(expr: Expr, n: int) -> tuple[Expr, Expr]:
    """(q, r) with expr == q * n + r, where q takes the terms that n divides."""
    terms, offset = terms_of(expr)
    quotient = weighted_sum(((a, c // n) for a, c in terms.items() if c % n == 0), offset // n)
    return quotient, weighted_sum(((a, c) for a, c in terms.items() if c % n), offset % n)


def _low_digit(expr: Expr, n: int) -> tuple[int, Expr, Expr] | None:
    """(g, high, low) with expr == g * high + low, 0 <= low < g and g a factor of n."""
    terms, _ = terms_of(expr)
    for g in sorted({math.gcd(c, n) for c in terms.values()} - {1}, reverse=True):
        high, low = _take_multiples(expr, g)
        carry = low.lo // g
        if low.hi // g == carry:
            return g, add(high, carry), sub(low, carry * g)
    return None


def floordiv(expr: Expr, n: Index) -> Expr:
    """`expr // n` for a positive n, or for an expression of sizes."""
    if not isinstance(n, int):
        return floordiv(expr, n.lo or 1) if n.lo == n.hi else polynomials.quotient(expr, n)
    if n == 1:
        return expr
    quotient, rest = _take_multiples(expr, n)
    if rest.lo // n == rest.hi // n:
        return add(quotient, rest.lo // n)
    if digit := _low_digit(rest, n):
        return add(quotient, floordiv(digit[1], n // digit[0]))
    if is_op(rest, "floordiv"):
        return add(quotient, floordiv(rest.args[0], rest.args[1].lo * n))
    return add(quotient, atom("floordiv", (rest, as_index(n)), rest.lo // n, rest.hi // n))


def mod(expr: Expr, n: Index) -> Expr:
    """`expr % n` for a positive n, or for an expression of sizes."""
    if not isinstance(n, int):
        return mod(expr, n.lo or 1) if n.lo == n.hi else polynomials.remainder(expr, n)
    _, rest = _take_multiples(expr, n)
    if rest.lo // n == rest.hi // n:
        return sub(rest, rest.lo // n * n)
    if digit := _low_digit(rest, n):
        g, high, low = digit
        return weighted_sum(((mod(high, n // g), g), (low, 1)))
    if is_op(rest, "mod") and rest.args[1].lo % n == 0:
        return mod(rest.args[0], n)
    return atom("mod", (rest, as_index(n)), 0, n - 1)


def _sign(gap: Expr) -> int:
    """-1 if `gap` is never positive, 1 if it is never negative, and 0 if neither is sure."""
    if gap.hi <= 0 or gap.lo >= 0 or not gap.sizes:
        return -1 if gap.hi <= 0 else int(gap.lo >= 0)
    return -1 if inequalities.is_nonneg(mul(gap, -1)) else int(inequalities.is_nonneg(gap))


def minimum(a: Index, b: Index) -> Expr:
    a, b = as_index(a), as_index(b)
    gap = sub(a, b)
    if order := _sign(gap):
        return a if order < 0 else b
    return atom("min", (a, b), min(a.lo, b.lo), min(a.hi, b.hi))


def maximum(a: Index, b: Index) -> Expr:
    a, b = as_index(a), as_index(b)
    gap = sub(a, b)
    if order := _sign(gap):
        return b if order < 0 else a
    return atom("max", (a, b), max(a.lo, b.lo), max(a.hi, b.hi))


def nonneg(expr: Expr) -> Expr:
    """The condition `expr >= 0`, with the common factor and any outer division taken out."""
    while expr.lo < 0 <= expr.hi:
        terms, offset = terms_of(expr)
        factor = math.gcd(*terms.values())
        if factor > 1:
            expr = weighted_sum(((a, c // factor) for a, c in terms.items()), offset // factor)
        elif quotient := _sole_quotient(terms):
            sign, n = terms.pop(quotient), quotient.args[1].lo
            parts = [(quotient.args[0], sign), *((a, c * n) for a, c in terms.items())]
            expr = weighted_sum(parts, offset * n + (n - 1) * (sign < 0))
        elif expr.sizes and (undivided := polynomials.undivided(expr)):
            expr = undivided
        elif expr.sizes and inequalities.is_nonneg(expr):
            return TRUE
        elif expr.sizes and inequalities.is_nonneg(sub(-1, expr)):
            return FALSE
        else:
            return Op("nonneg", BOOL, (expr,))
    return TRUE if expr.lo >= 0 else FALSE


def _sole_quotient(terms: Terms) -> Expr | None:
    """A division that a test is linear without. Beside other terms, only that of a split loop."""
    found = [a for a, c in terms.items() if is_op(a, "floordiv") and abs(c) == 1]
    if len(terms) == 1 or len(found) != 1:
        return found[0] if len(found) == 1 else None
    others = [atom for atom in terms if atom is not found[0]]
    is_apart = all(x.vars.isdisjoint(found[0].vars) and not x.sizes for x in others)
    return found[0] if is_apart and len(found[0].vars) > 1 and not found[0].sizes else None


def less(a: Index, b: Index) -> Expr:
    return nonneg(weighted_sum(((b, 1), (a, -1)), -1))


def at_most(a: Index, b: Index) -> Expr:
    return nonneg(sub(b, a))


def flatten(indices: Sequence[Expr], strides: Sequence[int]) -> Expr:
    pairs = zip(indices, strides, strict=True)
    if all(isinstance(step, int) for step in strides):
        flat = weighted_sum(pairs)
    else:
        flat = weighted_sum((mul(position, step), 1) for position, step in pairs)
    return polynomials.rejoined(flat) if flat.sizes else flat


def separate(expr: Expr, inner: Iterable[Expr]) -> tuple[Expr, Expr]:
    """(outside, inside) that sum to `expr`: `inside` has the terms that use an `inner` variable."""
    terms, offset = terms_of(expr)
    inside = {a: c for a, c in terms.items() if not a.vars.isdisjoint(inner)}
    outside = weighted_sum(((a, c) for a, c in terms.items() if a not in inside), offset)
    return outside, weighted_sum(inside.items())


def stride(expr: Expr, var: Expr) -> int | None:
    """How far `expr` moves for each step of `var`, or None if that is not constant."""
    terms, _ = terms_of(expr)
    if any(var in atom.vars and atom is not var for atom in terms):
        return None
    return terms.get(var, 0)
