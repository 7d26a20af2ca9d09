"""Gives full tiles code of their own, free of guards, and edge tiles code with constant masks."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from tensorsched.ir import index, make
from tensorsched.ir.bounds import Facts
from tensorsched.ir.expr import FALSE, TRUE, Expr, Var, is_op
from tensorsched.ir.stmt import (
    NOTHING,
    Accumulator,
    Block,
    For,
    If,
    Stmt,
    Store,
    block,
    children,
    expressions,
    loop,
    map_children,
    remake,
    statements_in,
    when,
)
from tensorsched.ir.walk import postorder, rewrite
from tensorsched.lowering.unroll import unrolled_size

# The copies of one tile's code may add up to this many nodes. There are always two if need be,
# and of a reduction's four, for the edges of its rows and of its columns.
_NODE_BUDGET = 6_000
_MOST_VERSIONS = 16


@dataclass(frozen=True)
class _Place:
    """What is known at a point in the nest."""

    facts: Facts
    outer: frozenset[Var] = frozenset()
    settled: bool = False  # whether the code here was versioned already, with no loop since

    def given(self, condition: Expr) -> "_Place":
        return replace(self, facts=self.facts.given(condition))


def partition(stmt: Stmt) -> Stmt:
    return _visit(simplify(stmt), _Place(Facts()))


def simplify(stmt: Stmt) -> Stmt:
    return _simplify(stmt, Facts())


def _simplify(stmt: Stmt, facts: Facts) -> Stmt:
    """Settle the conditions that `facts` and the enclosing tests decide."""
    exprs: Sequence[Expr] = expressions(stmt)
    if facts:
        exprs = rewrite(exprs, lambda node: facts.decide(node) if is_op(node, "nonneg") else node)
    if isinstance(stmt, If):
        then = _simplify(stmt.then, facts.given(exprs[0]))
        return when(
            exprs[0], then, _simplify(stmt.otherwise, facts.given(make.op("not", exprs[0])))
        )
    return remake(stmt, exprs, [_simplify(part, facts) for part in children(stmt)])


def _is_rolled(stmt: Stmt) -> bool:
    return isinstance(stmt, For) and stmt.kind in ("serial", "parallel")


def _visit(stmt: Stmt, place: _Place) -> Stmt:
    """A tile is a reduction's life in registers, or code with no rolled loop."""
    totals = isinstance(stmt, Block) and any(isinstance(b, Accumulator) for b in stmt.buffers)
    if not isinstance(stmt, If) and (totals or not any(map(_is_rolled, statements_in(stmt)))):
        if not place.settled:
            least = 4 if totals else 2
            versions = min(max(_NODE_BUDGET // max(unrolled_size(stmt), 1), least), _MOST_VERSIONS)
            return _versions(stmt, replace(place, settled=True), versions)
        if not totals:
            return stmt
    return _descend(stmt, place)


def _descend(stmt: Stmt, place: _Place) -> Stmt:
    if isinstance(stmt, If):
        then = _visit(stmt.then, place.given(stmt.condition))
        otherwise = _visit(stmt.otherwise, place.given(make.op("not", stmt.condition)))
        return when(stmt.condition, then, otherwise)
    if isinstance(stmt, For) and stmt.kind != "vectorized":
        inside = _Place(
            place.facts, place.outer | {stmt.var}, place.settled and not _is_rolled(stmt)
        )
        body = _visit(stmt.body, inside)
        if _is_rolled(stmt):
            return _cut(stmt, stmt.start, stmt.stop, body)
        return remake(stmt, expressions(stmt), [body])
    return stmt if isinstance(stmt, For) else map_children(stmt, lambda part: _visit(part, place))


def _versions(tile: Stmt, place: _Place, budget: int) -> Stmt:
    tests = _tests(tile, place)
    if not tests:
        return _descend(tile, place)
    if 2 ** len(tests) <= budget:
        for test, conditions in tests.items():
            edge = place.given(make.op("not", test))
            if all(edge.facts.decide(each).vars.isdisjoint(place.outer) for each in conditions):
                sides = place.given(test), edge
                return when(
                    test, *(_versions(_simplify(tile, p.facts), p, budget // 2) for p in sides)
                )
    interior = make.all_of(tests)
    full = place.given(interior)
    return when(interior, _descend(_simplify(tile, full.facts), full), _descend(tile, place))


def _tests(tile: Stmt, place: _Place) -> dict[Expr, list[Expr]]:
    """Tests on the outer loops, each with the tile's conditions that it settles by holding."""
    stores = [part for part in statements_in(tile) if isinstance(part, Store)]
    groups: dict[Expr, list[tuple[int, Expr]]] = {}
    for node in postorder([expr for store in stores for expr in expressions(store)]):
        if not is_op(node, "nonneg") or node.reads:
            continue
        outside, inside = index.separate(node.args[0], node.vars - place.outer)
        always, never = index.add(outside, inside.lo), index.sub(-1 - inside.hi, outside)
        possible = [each for each in (always, never) if _may_hold(each, place.facts)]
        if possible and outside.vars:
            # The outcome that more iterations have is the one to make fast.
            terms, offset = index.terms_of(max(possible, key=lambda each: each.hi))
            groups.setdefault(index.weighted_sum(terms.items()), []).append((offset, node))
    return {
        index.nonneg(index.add(varying, min(offset for offset, _ in found))): [c for _, c in found]
        for varying, found in groups.items()
    }


def _may_hold(value: Expr, facts: Facts) -> bool:
    test = index.nonneg(value)
    return test is not FALSE and (test is TRUE or facts.decide(test) is not FALSE)


def _cut(whole: For, start: Expr, stop: Expr, body: Stmt) -> Stmt:
    """Turn a test of the loop's variable, around all its body, into the bounds of loops."""
    var, low, high, left = whole.var, start, stop, []
    if not isinstance(body, If):
        return loop(var, start, stop, whole.kind, body)
    for part in make.conjuncts(body.condition):
        step = index.stride(part.args[0], var) if is_op(part, "nonneg") else None
        if not step:
            left.append(part)
            continue
        bound = index.floordiv(index.sub(part.args[0], index.mul(var, step)), abs(step))
        if step > 0:
            low = index.maximum(low, index.mul(bound, -1))
        else:
            high = index.minimum(high, index.add(bound, 1))
    rest = make.all_of(left)
    if body.otherwise is NOTHING:
        if (low, high) == (start, stop):
            return loop(var, start, stop, whole.kind, body)
        return _cut(whole, low, high, when(rest, body.then))
    if var in rest.vars or whole.kind == "parallel" or (low is not start and high is not stop):
        return loop(var, start, stop, whole.kind, body)
    if low is start:
        middle, before, after = (
            make.select(rest, index.maximum(high, start), start),
            body.then,
            body.otherwise,
        )
    else:
        middle, before, after = (
            make.select(rest, index.minimum(low, stop), stop),
            body.otherwise,
            body.then,
        )
    return block([_cut(whole, start, middle, before), _cut(whole, middle, stop, after)])
