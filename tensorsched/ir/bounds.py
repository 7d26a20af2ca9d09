"""The range of an index as inner loops run, and what known conditions imply about others."""

import math
from collections.abc import Iterable, Sequence, Set
from dataclasses import dataclass

from tensorsched.caching import cached_property
from tensorsched.ir import index
from tensorsched.ir.expr import FALSE, TRUE, Expr, Linear, Op, Var, is_op
from tensorsched.ir.make import conjuncts
from tensorsched.ir.types import INDEX
from tensorsched.ir.walk import postorder


@dataclass(frozen=True)
class Span:
    """The values from `start`, which moves with the outer loops, up to `start + extent - 1`."""

    start: Expr
    extent: int

    def union(self, other: "Span") -> "Span":
        shift = index.sub(other.start, self.start)
        below = min(shift.lo, 0)
        top = max(self.extent, shift.hi + other.extent)
        return Span(index.add(self.start, below), top - below)


def span(expr: Expr, outer: Set[Var]) -> Span:
    """A span that covers every value of `expr` while the `outer` variables are fixed."""
    spans: dict[Expr, Span] = {}

    def moves(node: Expr) -> bool:
        return node.dtype is INDEX and (node.reads or not node.vars <= outer)

    for node in postorder([expr], moves):
        parts = [spans.get(arg) or Span(arg, 1) for arg in node.args]
        found = _span_from_operands(node, parts)
        static = node.hi - node.lo + 1
        if found is None or found.extent >= static:
            found = Span(index.as_index(node.lo), static)
        spans[node] = found
    return spans.get(expr) or Span(expr, 1)


def _span_from_operands(node: Expr, parts: Sequence[Span]) -> Span | None:
    if isinstance(node, Linear):
        pairs = list(zip(parts, node.coefficients, strict=True))
        backwards = sum(factor * (part.extent - 1) for part, factor in pairs if factor < 0)
        start = index.weighted_sum([(p.start, c) for p, c in pairs], node.offset + backwards)
        return Span(start, 1 + sum(abs(factor) * (part.extent - 1) for part, factor in pairs))
    if not isinstance(node, Op):
        return None
    if node.name in ("floordiv", "mod"):
        whole, n = parts[0], node.args[1].lo
        terms, offset = index.terms_of(whole.start)
        step = math.gcd(n, *terms.values())
        farthest = n - step + offset % step + whole.extent - 1
        if node.name == "floordiv":
            return Span(index.floordiv(whole.start, n), farthest // n + 1)
        return Span(index.mod(whole.start, n), whole.extent) if farthest < n else None
    if node.name in ("min", "max"):
        pick = index.minimum if node.name == "min" else index.maximum
        return Span(pick(parts[0].start, parts[1].start), max(p.extent for p in parts))
    return parts[1].union(parts[2]) if node.name == "select" else None


class Facts:
    """Index conditions known to hold, used to decide others. Sound, but not complete."""

    def __init__(self, known: Iterable[Expr] = ()) -> None:
        self._nonnegative = tuple(known)

    def given(self, condition: Expr) -> "Facts":
        found = [part.args[0] for part in conjuncts(condition) if is_op(part, "nonneg")]
        return Facts((*self._nonnegative, *found))

    def __bool__(self) -> bool:
        return bool(self._nonnegative)

    def lowest(self, expr: Expr) -> int:
        """A lower bound on `expr`. If `f >= 0` is a fact, `expr` is at least `expr - n * f`."""
        rests = (_cancel(expr, fact, signed=True) for fact in self._nonnegative)
        return max([expr.lo, *(rest.lo for rest in rests if rest is not None)])

    def decide(self, condition: Expr) -> Expr:
        """TRUE or FALSE if the facts decide a `nonneg` condition, or else perhaps a simpler one."""
        value = condition.args[0]
        if self.lowest(value) >= 0:
            return TRUE
        if self.lowest(index.mul(value, -1)) > 0:
            return FALSE
        for zero in self._zeros:
            rest = _cancel(value, zero, signed=False)
            if rest is not None and len(rest.vars) < len(value.vars):
                value = rest
        return index.nonneg(value)

    @cached_property
    def _zeros(self) -> list[Expr]:
        return [fact for fact in self._nonnegative if self.lowest(index.mul(fact, -1)) >= 0]


def _cancel(expr: Expr, fact: Expr, signed: bool) -> Expr | None:
    """`expr` less the multiple of `fact` that cancels a term; if `signed`, a positive multiple."""
    if fact.vars.isdisjoint(expr.vars):
        return None
    terms, _ = index.terms_of(expr)
    for atom, factor in index.terms_of(fact)[0].items():
        multiple, left = divmod(terms.get(atom, 0), factor)
        if not left and (multiple > 0 if signed else multiple):
            return index.weighted_sum(((expr, 1), (fact, -multiple)))
    return None
