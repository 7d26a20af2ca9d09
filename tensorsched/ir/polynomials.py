"""Products and quotients of indices and sizes.

With a shape of `(m, n)`, the flat index is `i * n + j`, which is no longer linear. Such an index is
kept as a sum of *monomials*. Each is one atom, `core * factors`: the factors depend on sizes alone,
and the core is whatever else there is, if anything. Division takes a flat index apart again:

    (i * n + j) // n  ->  i            (i * n + j) % n  ->  j            if j < n

What cannot be divided stays an atom, "size_div" or "size_mod". Those are not the operators for a
constant divisor, so that no rule for one can mistake them. Dividing by a size that is 0 gives some
value and does not trap. The extent of a loop is never 0 while its body runs.
"""

import math
from collections import defaultdict
from collections.abc import Sequence
from functools import reduce

from tensorsched.ir import index, inequalities
from tensorsched.ir.expr import ZERO, Const, Expr, is_op, remembered
from tensorsched.ir.types import INDEX

ONE = Const(1, INDEX)
# Long division stops after this many steps. Real shapes take one or two.
_MOST_STEPS = 16


def factors_of(atom: Expr) -> tuple[Expr, list[Expr]]:
    """A monomial's core, or ONE if it has none, and its factors."""
    factors: list[Expr] = []
    if is_op(atom, "mul") and atom.args[1].is_of_sizes and not atom.is_of_sizes:
        core, atom = atom.args
    elif atom.is_of_sizes:
        core = ONE
    else:
        return atom, factors
    while is_op(atom, "mul"):
        factors.append(atom.args[1])
        atom = atom.args[0]
    return core, [atom, *reversed(factors)]


@remembered
def _text(factor: Expr) -> str:
    return repr(factor)


def monomial(core: Expr, factors: Sequence[Expr]) -> Expr:
    if not factors:
        return core
    # Sorted by text, since a record's key must not depend on which size a process made first.
    whole = reduce(index.product_atom, sorted(factors, key=_text) if factors[1:] else factors)
    return whole if core is ONE else index.product_atom(core, whole)


def _monomials(expr: Expr) -> list[tuple[Expr, list[Expr], int]]:
    terms, offset = index.terms_of(expr)
    found = [(*factors_of(atom), weight) for atom, weight in terms.items()]
    return [*found, (ONE, [], offset)] if offset else found


@remembered
def product(a: Expr, b: Expr) -> Expr:
    """One of the two depends on sizes alone."""
    return index.weighted_sum(
        (monomial(other if core is ONE else core, [*ours, *theirs]), weight * times)
        for core, ours, weight in _monomials(a)
        for other, theirs, times in _monomials(b)
    )


def coefficients(expr: Expr) -> dict[Expr, Expr]:
    """For each core, the polynomial in sizes that it is multiplied by."""
    found: defaultdict[Expr, list[tuple[Expr, int]]] = defaultdict(list)
    for core, factors, weight in _monomials(expr):
        found[core].append((monomial(ONE, factors), weight))
    return {core: index.weighted_sum(terms) for core, terms in found.items()}


def _long_division(dividend: Expr, divisor: Expr) -> tuple[Expr, Expr]:
    """(q, r) with dividend == q * divisor + r, for polynomials in sizes."""
    _, leading, scale = max(_monomials(divisor), key=lambda term: len(term[1]))
    found: Expr = ZERO
    rest = dividend
    for _ in range(_MOST_STEPS):
        for _, factors, weight in _monomials(rest):
            if weight % scale == 0 and all(factors.count(x) >= leading.count(x) for x in leading):
                break
        else:
            break
        for each in leading:
            factors.remove(each)
        step = index.mul(monomial(ONE, factors), weight // scale)
        found, rest = index.add(found, step), index.sub(rest, index.mul(step, divisor))
    # Dividing `a` by `a + b` only trades one term for another.
    is_simpler = len(index.terms_of(rest)[0]) < len(index.terms_of(dividend)[0])
    return (found, rest) if is_simpler else (ZERO, dividend)


def _take_multiples(expr: Expr, divisor: Expr) -> tuple[Expr, Expr]:
    pairs = coefficients(expr).items()
    found = index.weighted_sum((index.mul(x, _long_division(c, divisor)[0]), 1) for x, c in pairs)
    return found, index.sub(expr, index.mul(found, divisor))


def _exact_quotient(expr: Expr, divisor: Expr) -> Expr | None:
    """`expr // divisor`, if that takes no division by a size."""
    found, rest = _take_multiples(expr, divisor)
    for carry in 0, -1:
        within = index.sub(rest, index.mul(divisor, carry))
        above = index.sub(index.sub(divisor, 1), within)
        if all(inequalities.is_nonneg(each, [index.sub(divisor, 1)]) for each in (within, above)):
            return index.add(found, carry)
    return None


@remembered
def quotient(expr: Expr, divisor: Expr) -> Expr:
    terms, offset = index.terms_of(divisor)
    if (content := math.gcd(offset, *terms.values())) > 1:
        return index.floordiv(index.floordiv(expr, content), index.floordiv(divisor, content))
    if (exact := _exact_quotient(expr, divisor)) is not None:
        return exact
    found, rest = _take_multiples(expr, divisor)
    factors = factors_of(divisor)[1]
    for n, each in enumerate(factors if factors[1:] else ()):
        if (partly := _exact_quotient(rest, each)) is not None:
            return index.add(found, quotient(partly, monomial(ONE, factors[:n] + factors[n + 1 :])))
    if is_op(rest, "size_div"):
        rest, divisor = rest.args[0], index.mul(rest.args[1], divisor)
    least = max(divisor.lo, 1)
    bounds = min(rest.lo // least, 0), max(rest.hi // least, 0)
    return index.add(found, index.atom("size_div", (rest, divisor), *bounds))


@remembered
def remainder(expr: Expr, divisor: Expr) -> Expr:
    if (exact := _exact_quotient(expr, divisor)) is not None:
        # Masks rely on a remainder's never being negative, even where the divisor is 0.
        found = index.sub(expr, index.mul(exact, divisor))
        return found if divisor.lo > 0 or inequalities.is_nonneg(found) else index.maximum(found, 0)
    _, rest = _take_multiples(expr, divisor)
    if is_op(rest, "size_mod") and _take_multiples(rest.args[1], divisor)[1] is ZERO:
        return remainder(rest.args[0], divisor)
    return index.atom("size_mod", (rest, divisor), 0, max(divisor.hi - 1, 0))


@remembered
def undivided(expr: Expr) -> Expr | None:
    """An index with the same sign as `limit - x // n` or `x // n - limit`, and with no division."""
    moving = [(x, c) for x, c in index.terms_of(expr)[0].items() if not x.is_of_sizes]
    if len(moving) != 1 or not is_op(moving[0][0], "size_div") or abs(moving[0][1]) != 1:
        return None
    ((atom, sign),) = moving
    dividend, divisor = atom.args[0], index.maximum(atom.args[1], 1)
    rest = index.weighted_sum(((expr, 1), (atom, -sign)), sign < 0)
    return index.weighted_sum(((index.mul(rest, divisor), 1), (dividend, sign)), -(sign < 0))


@remembered
def rejoined(expr: Expr) -> Expr:
    """Replaces `x // n * n + x % n` by `x`, where `n` or a common factor of the two is a size.

    This is how a fused loop, or a reshape, is seen to run through memory in order.
    """
    if not any(is_op(factors_of(x)[0], "mod", "size_mod") for x in index.terms_of(expr)[0]):
        return expr
    found = coefficients(expr)
    for core, weight in found.items():
        if is_op(core, "mod", "size_mod"):
            whole, divisor = core.args
            high = index.floordiv(whole, divisor)
            parts = {x for x in coefficients(high) if is_op(x, "floordiv", "size_div")}
            if not parts or not parts <= found.keys():
                continue
            zero = (whole, 1), (core, -1), (index.mul(high, divisor), -1)
            joined = index.weighted_sum([(expr, 1), *((index.mul(x, weight), c) for x, c in zero)])
            if coefficients(joined).keys().isdisjoint({core, *parts}):
                return rejoined(joined)
    return expr
