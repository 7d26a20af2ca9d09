"""Indices with borders: clamps, mirrors and whatever else `min`, `max` and `where` can write.

Such an index is linear in pieces. One piece, its *interior*, serves nearly every iteration, and the
others serve the few at the borders. For `i` in `range(100)`, `min(max(i - 1, 0), 99)` has the
interior `i - 1`, and is never far from it. So bounds inference measures a region from the interior,
the rules choose tiles for it, and loop partitioning gives it code of its own.
"""

from collections.abc import Sequence, Set

from tensorsched.ir import index, make
from tensorsched.ir.bounds import Facts, Span, span
from tensorsched.ir.expr import FALSE, TRUE, Const, Expr, Linear, Read, Var, is_op, remembered
from tensorsched.ir.extents import as_extent, most, typical
from tensorsched.ir.inequalities import bound
from tensorsched.ir.types import INDEX, DType
from tensorsched.ir.walk import postorder, replace_nodes, rewrite

# An index with more pieces than this gets its numeric bounds. A mirror at both ends has three.
_MOST_PIECES = 32
# A shorter period has no interior that would fill a vector.
_LEAST_PERIOD = 16


def is_choice(node: Expr) -> bool:
    """Whether the loops' variables decide between two values of `node`."""
    is_extreme = is_op(node, "min", "max") and node.dtype is INDEX
    return bool(node.vars) and not node.reads and (is_extreme or is_op(node, "nonneg"))


def sides(choice: Expr) -> tuple[Expr, Expr, Expr]:
    """An index, the choice's value where that is not negative, and its value elsewhere."""
    if is_op(choice, "nonneg"):
        return choice.args[0], TRUE, FALSE
    a, b = choice.args
    return (index.sub(a, b) if is_op(choice, "max") else index.sub(b, a)), a, b


def usual_peak(value: Expr) -> tuple[int, int]:
    """A key by which, of two opposite tests `value >= 0`, the one that holds more often is greater.

    That is the one which a large size makes true, or else the one that gets higher.
    """
    if not value.sizes:
        return 0, value.hi
    signs = {1 if c > 0 else -1 for x, c in index.terms_of(value)[0].items() if x.is_of_sizes}
    return sum(signs), most(typical(as_extent(bound(value, upper=True))))


@remembered
def interior(expr: Expr) -> Expr:
    """The index with each choice made in the way that more iterations make it."""

    def usual(node: Expr) -> Expr:
        if not is_choice(node):
            return node
        test, then, otherwise = sides(node)
        return then if usual_peak(test) >= usual_peak(index.sub(-1, test)) else otherwise

    return rewrite([expr], usual, lambda node: bool(node.vars) and not isinstance(node, Read))[0]


def wraps_as_choices(exprs: Sequence[Expr]) -> tuple[Expr, ...]:
    """Writes a periodic border, such as `(i + 1) % 100`, as a choice between linear pieces.

    A remainder that goes round and round stays, and so does one that has its quotient beside it.
    """
    nodes = postorder(exprs)
    quotients = {node.args for node in nodes if is_op(node, "floordiv")}

    def unwrapped(node: Expr) -> Expr:
        if not is_op(node, "mod") or node.dtype is not INDEX or node.args in quotients:
            return node
        value, n = node.args[0], node.args[1].lo
        if n < _LEAST_PERIOD or value.hi - value.lo > n + n // 2 or value.reads or value.sizes:
            return node
        first, last = value.lo // n, value.hi // n
        found = index.sub(value, first * n)
        for turn in range(first + 1, last + 1):
            piece = index.sub(value, turn * n)
            found = make.select(index.nonneg(piece), piece, found)
        # The clamp changes no value. It only gives the choice the remainder's bounds.
        return index.minimum(index.maximum(found, 0), n - 1)

    return rewrite(exprs, unwrapped) if any(is_op(x, "mod") for x in nodes) else tuple(exprs)


def distance(expr: Expr, start: Expr, outer: Set[Var], given: Sequence[Expr] = ()) -> range:
    """All that `expr - start` can be, if none of `given` is negative.

    `start` uses only the `outer` variables.
    """
    gap, usual = index.sub(expr, start), interior(expr)
    usual_lo, usual_hi = _ends(usual, start, outer)
    lows, highs, pending = list[int](), list[int](), [(expr, Facts(given))]
    while pending:
        piece, facts = pending.pop()
        if len(lows) + len(pending) >= _MOST_PIECES:
            return range(gap.lo, gap.hi + 1)
        if choice := next(filter(is_choice, postorder([piece])), None):
            test, then, otherwise = sides(choice)
            for holds, value in (test, then), (index.sub(-1, test), otherwise):
                if not facts.proves(index.sub(-1, holds)):
                    (chosen,) = replace_nodes([piece], {choice: value})
                    pending.append((chosen, facts.with_nonnegative(holds)))
            continue
        # The span sees through divisions, and the facts say how near the border a piece is.
        first, last = _ends(piece, start, outer)
        if piece is not usual:  # The facts have the interior's quotients, which `start` may lack.
            first = max(first, usual_lo + facts.lowest(index.sub(piece, usual)))
            last = min(last, usual_hi - facts.lowest(index.sub(usual, piece)))
        lows.append(max(first, facts.lowest(index.sub(piece, start))))
        highs.append(min(last, -facts.lowest(index.sub(start, piece))))
    low = max(min(lows, default=0), gap.lo)
    return range(low, max(min(max(highs, default=0), gap.hi), low) + 1)


def _ends(expr: Expr, start: Expr, outer: Set[Var]) -> tuple[int, int]:
    """The least and the most that `expr - start` can be, judged by its span."""
    covered = span(expr, outer)
    first = index.sub(covered.start, start)
    return first.lo, index.add(first, covered.extent - 1).hi


def steady_span(expr: Expr, outer: Set[Var], given: Sequence[Expr] = ()) -> Span:
    """Like `span`, but it starts where the interior's does, give or take a constant.

    It may therefore reach outside the tensor. In return, the spans of neighbouring reads have a
    small union, and they move by a constant step, as a sliding window must.
    """
    start = span(interior(expr), outer).start
    found = distance(expr, start, outer, given)
    return Span(index.add(start, found.start), found.stop - found.start)


@remembered
def has_data(expr: Expr) -> bool:
    """Whether an index has a part that was read from memory, or was computed as an element."""
    return expr.reads or any(is_op(node, "clamp") for node in postorder([expr]))


def without_data(expr: Expr) -> Expr:
    """An index that takes every value that `expr` can, with fresh variables in the place of data.

    So `y + min(max(flow[y, x], -2), 2)` is known to stay within two of `y`.
    """
    found: dict[Expr, Expr] = {}
    for node in postorder([expr], lambda node: node.dtype.is_integer):
        if node.dtype is INDEX and not has_data(node):
            found[node] = node
            continue
        limits = (node.lo, node.hi) if node.dtype is INDEX else _limits(node.dtype)
        known = _on_indices(node, [found[arg] for arg in node.args if arg in found])
        if known is None or (node.dtype is not INDEX and not _is_between(known, *limits)):
            known = _anything(*limits)  # It may have wrapped around.
        elif known.vars and known.vars.isdisjoint(expr.vars) and not known.sizes:
            known = _anything(known.lo, known.hi)  # A clamp of data alone is no border.
        found[node] = known
    return found[expr]


def _anything(lowest: int, highest: int) -> Expr:
    return index.add(Var("data", highest - lowest + 1), lowest)


def _limits(dtype: DType) -> tuple[int, int]:
    return int(dtype.lowest), int(dtype.highest)


def _is_between(expr: Expr, lowest: int, highest: int) -> bool:
    return lowest <= expr.lo and expr.hi <= highest


def _on_indices(node: Expr, args: Sequence[Expr]) -> Expr | None:
    """The integer operator `node` on indices, if the index algebra has it."""
    if isinstance(node, Const):
        return index.as_index(int(node.value))
    if len(args) < len(node.args):
        return None
    if is_op(node, "cast"):
        return args[0]
    if is_op(node, "clamp") and args[0].lo >= 0:  # A negative index would count from the end.
        return index.maximum(index.minimum(args[0], index.sub(args[1], 1)), 0)
    is_known = isinstance(node, Linear) or is_op(node, "add", "sub", "min", "max")
    return make.rebuild(node, tuple(args)) if is_known else None
