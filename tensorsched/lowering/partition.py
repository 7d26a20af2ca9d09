"""Loop partitioning: full tiles get code with no masks, and edge tiles code with constant masks.

A split need not divide its loop, so at first every access carries a mask that depends on the outer
loops. Working it out in each iteration would slow the full tiles for the sake of the last one.

    for io in range(4):
      for iii in vectorized(8):
        C[io * 8 + iii if io * 8 + iii < 30] = A[io * 8 + iii if io * 8 + iii < 30] * 2.0

becomes

    for io in range(3):
      for iii in vectorized(8):
        C[io * 8 + iii] = A[io * 8 + iii] * 2.0
    for io in range(3, 4):
      for iii in vectorized(8):
        C[io * 8 + iii if iii < 6] = A[io * 8 + iii if iii < 6] * 2.0

The pass finds each tile, and derives tests on the outer loops that decide the tile's masks. It
copies the tile for each outcome and simplifies the copies. Then it turns a test that surrounds a
loop's whole body into that loop's bounds.

It gives up in these ways, none of which changes a result:

- A condition that reads memory is left alone.
- If there would be too many copies, or an edge's masks would still depend on the outer loops, only
  the interior gets a copy. All the edges then share the original code.
- A test with an `else` stays a branch if the loop is parallel, or if the test bounds the loop at
  both ends. So does any test that is not linear in the loop's variable.
"""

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

# The copies of one tile may add up to this many nodes, which bounds the time that LLVM takes.
# However large a tile is, it may have two copies. A reduction's tile may have four, so that its
# last rows and its last columns can both be edges.
_NODE_BUDGET = 6_000
_MOST_VERSIONS = 16


@dataclass(frozen=True)
class _Context:
    """What is known at a point in the nest."""

    facts: Facts
    outer: frozenset[Var] = frozenset()
    is_versioned: bool = False  # Whether a tile was copied above, with no rolled loop in between.

    def given(self, condition: Expr) -> "_Context":
        return replace(self, facts=self.facts.given(condition))


def partition(stmt: Stmt) -> Stmt:
    return _visit(simplify(stmt), _Context(Facts()))


def simplify(stmt: Stmt) -> Stmt:
    return _simplify(stmt, Facts())


def _simplify(stmt: Stmt, facts: Facts) -> Stmt:
    """Replaces each condition that `facts` and the enclosing tests decide by its value."""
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


def _visit(stmt: Stmt, context: _Context) -> Stmt:
    """Finds the tiles. A tile is a block that holds a reduction's totals, or else the outermost
    statement whose loops are all unrolled or vectorized."""
    totals = isinstance(stmt, Block) and any(isinstance(b, Accumulator) for b in stmt.buffers)
    if not isinstance(stmt, If) and (totals or not any(map(_is_rolled, statements_in(stmt)))):
        if not context.is_versioned:
            least = 4 if totals else 2
            versions = min(max(_NODE_BUDGET // max(unrolled_size(stmt), 1), least), _MOST_VERSIONS)
            return _versions(stmt, replace(context, is_versioned=True), versions)
        if not totals:
            return stmt
    return _descend(stmt, context)


def _descend(stmt: Stmt, context: _Context) -> Stmt:
    if isinstance(stmt, If):
        then = _visit(stmt.then, context.given(stmt.condition))
        otherwise = _visit(stmt.otherwise, context.given(make.op("not", stmt.condition)))
        return when(stmt.condition, then, otherwise)
    if isinstance(stmt, For) and stmt.kind != "vectorized":
        inside = _Context(
            context.facts, context.outer | {stmt.var}, context.is_versioned and not _is_rolled(stmt)
        )
        body = _visit(stmt.body, inside)
        if _is_rolled(stmt):
            return _tests_to_bounds(stmt, stmt.start, stmt.stop, body)
        return remake(stmt, expressions(stmt), [body])
    return stmt if isinstance(stmt, For) else map_children(stmt, lambda part: _visit(part, context))


def _versions(tile: Stmt, context: _Context, budget: int) -> Stmt:
    """At most `budget` simplified copies of `tile`, each behind its tests."""
    tests = _tests(tile, context)
    if not tests:
        return _descend(tile, context)
    if 2 ** len(tests) <= budget:
        for test, conditions in tests.items():
            edge = context.given(make.op("not", test))
            if all(edge.facts.decide(each).vars.isdisjoint(context.outer) for each in conditions):
                sides = context.given(test), edge
                return when(
                    test, *(_versions(_simplify(tile, p.facts), p, budget // 2) for p in sides)
                )
    interior = make.all_of(tests)
    full = context.given(interior)
    return when(interior, _descend(_simplify(tile, full.facts), full), _descend(tile, context))


def _tests(tile: Stmt, context: _Context) -> dict[Expr, list[Expr]]:
    """Tests on the outer loops, each with the tile's conditions that are decided if it holds."""
    stores = [part for part in statements_in(tile) if isinstance(part, Store)]
    groups: dict[Expr, list[tuple[int, Expr]]] = {}
    for node in postorder([expr for store in stores for expr in expressions(store)]):
        if not is_op(node, "nonneg") or node.reads:
            continue
        outside, inside = index.separate(node.args[0], node.vars - context.outer)
        always, never = index.add(outside, inside.lo), index.sub(-1 - inside.hi, outside)
        possible = [each for each in (always, never) if _may_hold(each, context.facts)]
        if possible and outside.vars:
            # Specialise for whichever outcome more iterations have.
            terms, offset = index.terms_of(max(possible, key=lambda each: each.hi))
            groups.setdefault(index.weighted_sum(terms.items()), []).append((offset, node))
    return {
        index.nonneg(index.add(varying, min(offset for offset, _ in found))): [c for _, c in found]
        for varying, found in groups.items()
    }


def _may_hold(value: Expr, facts: Facts) -> bool:
    test = index.nonneg(value)
    return test is not FALSE and (test is TRUE or facts.decide(test) is not FALSE)


def _tests_to_bounds(whole: For, start: Expr, stop: Expr, body: Stmt) -> Stmt:
    """If the loop's whole body is a test of its variable, turns that test into loop bounds."""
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
        return _tests_to_bounds(whole, low, high, when(rest, body.then))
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
    return block(
        [
            _tests_to_bounds(whole, start, middle, before),
            _tests_to_bounds(whole, middle, stop, after),
        ]
    )
