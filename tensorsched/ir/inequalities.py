"""Bounds in terms of sizes, and proofs of inequalities that hold at every size.

Numeric bounds cannot show that `i < n`, since both may be anything. Two steps can:

1. `bound` replaces each variable by the end of its range. For `i` in `range((n - 1) // 2)`, the
   lowest value of `n - 3 - 2 * i` is `n - 1 - 2 * ((n - 1) // 2)`.
2. What is left has only sizes. Its divisions are relaxed, here to `n - 1 - (n - 1)`, and its minima
   and maxima are taken case by case, until the numeric bounds decide.

The proofs are sound but not complete. A failed one leaves a mask or a check in the code.
"""

from collections.abc import Sequence, Set

from tensorsched.ir import index, polynomials
from tensorsched.ir.expr import ZERO, Expr, Linear, Op, Var, is_op, remembered

# A proof takes apart at most this many atoms in a row, and each may double the cases.
_MOST_STEPS = 6
# Deeper expressions get their numeric bounds, which keeps the recursion shallow.
_MOST_DEPTH = 60


def last_index(extent: int | Expr) -> Expr:
    """The last index of a range that is not empty."""
    size = index.as_index(extent)
    if is_op(size, "max") and ZERO in size.args:
        size = size.args[size.args[0] is ZERO]
    return index.sub(size, 1)


def bound(expr: Expr, upper: bool, fixed: Set[Var] = frozenset()) -> Expr:
    """An upper or a lower bound on `expr`, in terms of sizes and of the `fixed` variables."""
    found: dict[tuple[Expr, bool], Expr] = {}

    def of(node: Expr, upper: bool) -> Expr:
        if not node.reads and node.vars <= fixed:
            return node
        if (node, upper) not in found:
            own = of_operands(node, upper) if node.depth <= _MOST_DEPTH else None
            found[node, upper] = own or index.as_index(node.hi if upper else node.lo)
        return found[node, upper]

    def of_operands(node: Expr, upper: bool) -> Expr | None:
        if isinstance(node, Var):
            return last_index(node.extent) if upper and node.extent else ZERO
        if isinstance(node, Linear) or polynomials.factors_of(node)[1]:
            return of_sum(node, upper)
        if not isinstance(node, Op):
            return None
        a, b = node.args[-2:]
        if node.name in ("mod", "size_mod", "clamp"):
            return index.sub(index.maximum(b, 1), 1) if upper else ZERO
        if node.name == "floordiv" or (node.name == "size_div" and a.lo >= 0):
            return index.floordiv(of(a, upper), b)
        if node.name in ("min", "max", "select"):
            is_max = upper if node.name == "select" else node.name == "max"
            return (index.maximum if is_max else index.minimum)(of(a, upper), of(b, upper))
        if node.name == "mul" and min(a.lo, b.lo) >= 0:
            return index.mul(of(a, upper), of(b, upper))
        return None

    def of_sum(node: Expr, upper: bool) -> Expr:
        parts = []
        for core, weight in polynomials.coefficients(node).items():
            if weight.lo >= 0 or weight.hi <= 0:
                parts.append(index.mul(of(core, upper == (weight.lo >= 0)), weight))
            else:
                ends = (index.mul(of(core, side), weight) for side in (False, True))
                parts.append((index.maximum if upper else index.minimum)(*ends))
        return index.weighted_sum((part, 1) for part in parts)

    return of(expr, upper)


def is_nonneg(expr: Expr, given: Sequence[Expr] = ()) -> bool:
    """Whether `expr >= 0` is sure, if each of `given` is at least 0."""
    if expr.lo >= 0 or expr.hi < 0 or not expr.sizes:
        return expr.lo >= 0
    return _is_nonneg(expr, tuple(given))


@remembered
def _is_nonneg(expr: Expr, given: tuple[Expr, ...]) -> bool:
    # A variable has a value only while its range is not empty.
    ranges = {x for var in expr.vars if var.sizes for x in _if_not_empty(var.extent)}
    return _holds(bound(expr, upper=False), (*given, *ranges), _MOST_STEPS)


def _if_not_empty(extent: int) -> list[Expr]:
    """What is at least 0 then. No factor of a product is 0 either."""
    terms, offset = index.terms_of(index.as_index(extent))
    factors = polynomials.factors_of(*terms)[1] if len(terms) == 1 and not offset else []
    return [last_index(extent), *(last_index(each) for each in factors if each.lo >= 0)]


@remembered
def _holds(expr: Expr, facts: tuple[Expr, ...], steps: int) -> bool:
    if expr.lo >= 0 or expr.hi < 0 or not steps:
        return expr.lo >= 0
    if any(index.sub(expr, fact).lo >= 0 for fact in facts):
        return True
    terms, _ = index.terms_of(expr)
    # The outermost atom goes first, since taking it apart may cancel those inside it.
    for atom in sorted(terms, key=lambda atom: -atom.depth):
        factors = polynomials.factors_of(atom)[1]
        if not factors:
            continue
        part = max(factors, key=lambda each: each.depth)
        factors.remove(part)
        if isinstance(part, Op) and all(each.lo >= 0 for each in factors):
            weight = index.mul(polynomials.monomial(polynomials.ONE, factors), terms[atom])
            rest = index.sub(expr, index.mul(atom, terms[atom]))
            if _holds_without(part, weight, rest, facts, steps - 1):
                return True
            break
    multiples = (_less_multiple(expr, fact) for fact in facts)
    return any(each is not None and _holds(each, facts, min(steps - 1, 1)) for each in multiples)


def _holds_without(part: Op, weight: Expr, rest: Expr, facts: tuple[Expr, ...], steps: int) -> bool:
    """Whether `part * weight + rest` is never negative, by what is known of `part`'s operands."""

    def holds_at(value: Expr) -> bool:
        return _holds(index.add(index.mul(value, weight), rest), facts, steps)

    (a, b), adds = part.args[-2:], weight.lo >= 0
    if part.name in ("min", "max", "select"):
        either_will_do = part.name == ("max" if adds else "min")
        return (any if either_will_do else all)(map(holds_at, (a, b)))
    if part.name in ("mod", "size_mod"):
        return holds_at(ZERO if adds else index.sub(index.maximum(b, 1), 1))
    if part.name == "floordiv":  # It lies from (a - b + 1) / b to a / b, and the sum is whole.
        scaled = index.mul(index.sub(a, (b.lo - 1) * adds), weight)
        return _holds(index.weighted_sum(((scaled, 1), (rest, b.lo)), b.lo - 1), facts, steps)
    return part.name == "size_div" and a.lo >= 0 and holds_at(ZERO if adds else a)


def _less_multiple(expr: Expr, fact: Expr) -> Expr | None:
    """`expr` less a multiple of `fact` that cancels a term, where that multiple is not negative."""
    for atom, scale in index.terms_of(fact)[0].items():
        for term, weight in index.terms_of(expr)[0].items():
            factors = polynomials.factors_of(term)[1]
            if atom in factors and weight * scale > 0 and weight % scale == 0:
                factors.remove(atom)
                times = index.mul(polynomials.monomial(polynomials.ONE, factors), weight // scale)
                if times.lo >= 0:
                    return index.sub(expr, index.mul(fact, times))
    return None
