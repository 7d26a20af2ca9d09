"""The range of an index as inner loops run, and what known conditions imply about others."""

import math
from collections.abc import Iterable, Sequence, Set
from dataclasses import dataclass
from itertools import chain

from tensorsched.caching import cached_property
from tensorsched.ir import index
from tensorsched.ir.expr import FALSE, TRUE, Expr, Linear, Op, Var, is_op
from tensorsched.ir.extents import as_extent, ceil_div, is_fixed, larger, most, smaller, typical
from tensorsched.ir.inequalities import bound, is_nonneg
from tensorsched.ir.make import conjuncts
from tensorsched.ir.types import INDEX
from tensorsched.ir.walk import postorder


@dataclass(frozen=True)
class Span:
    """The values from `start`, which moves with the outer loops, up to `start + extent - 1`.

    If there is a `stop`, which moves too, only the values below it are needed.
    """

    start: Expr
    extent: int
    stop: Expr | None = None

    def union(self, other: "Span") -> "Span":
        shift = index.sub(other.start, self.start)
        lowest, highest = _range_of(shift)
        below, top = smaller(lowest, 0), larger(self.extent, highest + other.extent)
        stop = self.stop and other.stop and index.maximum(self.stop, other.stop)
        return Span(index.add(self.start, below), top - below, stop)


def _range_of(expr: Expr) -> tuple[int, int]:
    """The lowest and the highest value, as extents."""
    if not expr.sizes:
        return expr.lo, expr.hi
    return as_extent(bound(expr, upper=False)), as_extent(bound(expr, upper=True))


def is_shorter(extent: int, than: int) -> bool:
    """Whether the first extent is the better bet. A fixed one is, unless it is never shorter."""
    return extent < most(than) if is_fixed(extent) else typical(extent) < typical(than)


def span(expr: Expr, outer: Set[Var]) -> Span:
    """A span that covers every value of `expr` while the `outer` variables are fixed."""
    spans: dict[Expr, Span] = {}

    def moves(node: Expr) -> bool:
        return node.dtype is INDEX and (node.reads or not node.vars <= outer)

    for node in postorder([expr], moves):
        parts = [spans.get(arg) or Span(arg, 1) for arg in node.args]
        found = _span_from_operands(node, parts)
        lowest, highest = _range_of(node)
        if found is None or not is_shorter(found.extent, highest - lowest + 1):
            found = Span(index.as_index(lowest), highest - lowest + 1)
        spans[node] = found
    return spans.get(expr) or Span(expr, 1)


def _span_from_operands(node: Expr, parts: Sequence[Span]) -> Span | None:
    if isinstance(node, Linear):
        pairs = list(zip(parts, node.coefficients, strict=True))
        backwards = sum(factor * (part.extent - 1) for part, factor in pairs if factor < 0)
        start = index.weighted_sum([*((p.start, c) for p, c in pairs), (backwards, 1)], node.offset)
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
        return Span(index.mod(whole.start, n), whole.extent) if most(farthest) < n else None
    if node.name in ("mul", "size_div") and (size := node.args[1]).is_of_sizes and size.lo >= 0:
        whole, n = parts[0], as_extent(size)
        if node.name == "mul":
            return Span(index.mul(whole.start, n), (whole.extent - 1) * n + 1)
        return Span(index.floordiv(whole.start, n), ceil_div(whole.extent - 1, n) + 1)
    if node.name in ("min", "max"):
        pick = index.minimum if node.name == "min" else index.maximum
        return Span(pick(parts[0].start, parts[1].start), larger(*(p.extent for p in parts)))
    return parts[1].union(parts[2]) if node.name == "select" else None


class Facts:
    """Index conditions known to hold, used to decide others. Sound, but not complete."""

    def __init__(self, known: Iterable[Expr] = ()) -> None:
        self._nonnegative = tuple(known)

    def given(self, condition: Expr) -> "Facts":
        found = [part.args[0] for part in conjuncts(condition) if is_op(part, "nonneg")]
        return Facts((*self._nonnegative, *found))

    def with_nonnegative(self, expr: Expr) -> "Facts":
        """Keeps `expr` as it is too, since its condition may have lost a division."""
        return Facts((*self._nonnegative, expr)).given(index.nonneg(expr))

    def __bool__(self) -> bool:
        return bool(self._nonnegative)

    def lowest(self, expr: Expr) -> int:
        """A lower bound on `expr`. If `f >= 0` is a fact, `expr` is at least `expr - n * f`."""
        rests = (_cancel(expr, fact, signed=True) for fact in self._nonnegative)
        return max([expr.lo, *(rest.lo for rest in rests if rest is not None)])

    def proves(self, expr: Expr) -> bool:
        """Whether `expr >= 0` follows."""
        if not expr.sizes:
            return self.lowest(expr) >= 0
        of_sizes = [fact for fact in self._nonnegative if fact.is_of_sizes]
        rests = (_cancel(expr, fact, signed=True) for fact in self._nonnegative)
        return any(x is not None and is_nonneg(x, of_sizes) for x in chain([expr], rests))

    def decide(self, condition: Expr) -> Expr:
        """TRUE or FALSE if the facts decide a `nonneg` condition, or else perhaps a simpler one."""
        value = condition.args[0]
        if self.proves(value):
            return TRUE
        if self.proves(index.sub(-1, value)):
            return FALSE
        return index.nonneg(self.pinned(value))

    def pinned(self, value: Expr) -> Expr:
        """The same index with fewer variables, if the facts leave some of them only one value."""
        for zero in self._zeros:
            rest = _cancel(value, zero, signed=False)
            if rest is not None and len(rest.vars) < len(value.vars):
                value = rest
        return value

    @cached_property
    def _zeros(self) -> list[Expr]:
        return [fact for fact in self._nonnegative if self.lowest(index.mul(fact, -1)) >= 0]


def _cancel(expr: Expr, fact: Expr, signed: bool) -> Expr | None:
    """`expr` less the multiple of `fact` that cancels a term; if `signed`, a positive multiple."""
    if fact.vars.isdisjoint(expr.vars):
        return None
    terms, _ = index.terms_of(expr)
    for atom, factor in index.terms_of(fact)[0].items():
        multiple, left = divmod(terms.get(atom, 0) if atom.vars or atom.reads else 0, factor)
        if not left and (multiple > 0 if signed else multiple):
            return index.weighted_sum(((expr, 1), (fact, -multiple)))
    return None
