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
loop's whole body into that loop's bounds. A clamp or a mirror along the lanes is treated like a
mask, so the full tiles load plain vectors. A stencil's edge tiles have their rows rolled up again,
which keeps the code short.

Along a symbolic extent, an edge may have any length, so its masks stay. An unrolled loop there
becomes a serial one that stops at the edge. A tile of totals cannot be rolled up so. It reads its
rows at clamped indices, and so one copy serves for any number of rows.

It gives up in these ways, none of which changes a result:

- A condition that reads memory is left alone.
- If there would be too many copies, or an edge's masks would still depend on the outer loops, only
  the interior gets a copy. All the edges then share the original code.
- A test with an `else` stays a branch if the loop is parallel, or if the test bounds the loop at
  both ends. So does any test that is not linear in the loop's variable.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from tensorsched.ir import index, make
from tensorsched.ir.borders import interior, is_choice, sides, usual_peak
from tensorsched.ir.bounds import Facts
from tensorsched.ir.expr import FALSE, TRUE, Expr, Var, is_op
from tensorsched.ir.inequalities import bound
from tensorsched.ir.stmt import (
    NOTHING,
    Accumulator,
    Block,
    For,
    If,
    Stmt,
    Store,
    all_expressions,
    block,
    children,
    expressions,
    loop,
    map_children,
    remake,
    statements_in,
    when,
)
from tensorsched.ir.types import INDEX
from tensorsched.ir.walk import reads_in, rewrite
from tensorsched.lowering.tiles import (
    can_roll_up,
    costly_clamps,
    has_padding,
    lanes_in,
    nodes_of,
    rolled_up,
)
from tensorsched.lowering.unroll import unrolled_size

# The copies of one tile may add up to this many nodes, which bounds the time that LLVM takes.
# However large a tile is, it may have two copies. A reduction's tile may have four, so that its
# last rows and its last columns can both be edges.
_NODE_BUDGET = 6_000
_MOST_VERSIONS = 16
# In an edge's copy, these get the outer loops' known values, so that the lanes' are constants.
_PINNED = "min", "max", "select", "floordiv", "mod"


@dataclass(frozen=True)
class _Context:
    """What is known at a point in the nest."""

    facts: Facts
    outer: frozenset[Var] = frozenset()
    is_versioned: bool = False  # Whether a tile was copied above, with no rolled loop in between.
    settled: frozenset[Var] = frozenset()  # The loops outside the last tile that was copied.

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
        exprs = rewrite(exprs, lambda node: _decided(node, facts, isinstance(stmt, Store)))
    if isinstance(stmt, If):
        then = _simplify(stmt.then, facts.given(exprs[0]))
        return when(
            exprs[0], then, _simplify(stmt.otherwise, facts.given(make.op("not", exprs[0])))
        )
    return remake(stmt, exprs, [_simplify(part, facts) for part in children(stmt)])


def _decided(node: Expr, facts: Facts, is_in_a_store: bool) -> Expr:
    if is_op(node, "nonneg"):
        return facts.decide(node)
    if is_in_a_store and is_choice(node):
        for low, high in node.args, node.args[::-1]:
            if _is_proved(index.at_most(low, high), facts):
                return low if is_op(node, "min") else high
    if is_in_a_store and node.dtype is INDEX and is_op(node, *_PINNED):
        pinned = (facts.pinned(arg) if arg.dtype is INDEX else arg for arg in node.args)
        return make.rebuild(node, tuple(pinned))
    return node


def _is_proved(test: Expr, facts: Facts) -> bool:
    return test is TRUE or (test is not FALSE and facts.proves(test.args[0]))


def _is_rolled(stmt: Stmt) -> bool:
    return isinstance(stmt, For) and stmt.kind in ("serial", "parallel")


def _visit(stmt: Stmt, context: _Context) -> Stmt:
    """Finds the tiles. A tile is a block that holds a reduction's totals, or else the outermost
    statement whose loops are all unrolled or vectorized."""
    totals = isinstance(stmt, Block) and any(isinstance(b, Accumulator) for b in stmt.buffers)
    if not isinstance(stmt, If) and (totals or not _has_rolled_loop(stmt)):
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
        inside = replace(context, outer=context.outer | {stmt.var})
        if _is_rolled(stmt) and context.is_versioned:
            inside = replace(inside, is_versioned=False, settled=context.outer)
        body = _visit(stmt.body, inside)
        if _is_rolled(stmt):
            return _tests_to_bounds(stmt, stmt.start, stmt.stop, body)
        return remake(stmt, expressions(stmt), [body])
    return stmt if isinstance(stmt, For) else map_children(stmt, lambda part: _visit(part, context))


def _versions(tile: Stmt, context: _Context, budget: int) -> Stmt:
    """At most `budget` simplified copies of `tile`, each behind its tests."""
    tests = _tests(tile, context)
    if not tests:
        return _edge(tile, context)
    if can_roll_up(tile) and costly_clamps(tile):
        return _bordered(tile, context)
    if 2 ** len(tests) <= budget and (test := _pinning(tests, context)):
        both = context.given(test), context.given(make.op("not", test))
        return when(test, *(_versions(_simplify(tile, p.facts), p, budget // 2) for p in both))
    if can_roll_up(tile) and has_padding(tile) and not any(test.sizes for test in tests):
        return _bordered(tile, context)
    is_full = make.all_of(tests)
    full = context.given(is_full)
    return when(is_full, _descend(_simplify(tile, full.facts), full), _edge(tile, context))


def _pinning(tests: Mapping[Expr, list[Expr]], context: _Context) -> Expr | None:
    """A test that fails in one iteration only, in which all its conditions are then constant."""
    for test, conditions in tests.items():
        edge = context.given(make.op("not", test))
        if all(_is_constant(edge.facts.decide(each), context) for each in conditions):
            return test
    return None


def _bordered(tile: Stmt, context: _Context, ends: int = 2, is_edge: bool = False) -> Stmt:
    """A stencil's tile has many copies of a long statement, so its edges are rolled up.

    At each of a row's two `ends` the lanes' clamps become constant shuffles, if that end is a
    single iteration.
    """
    lanes, tests = lanes_in(tile), _tests(tile, context)
    on_lanes = {test: found for test, found in tests.items() if any(lanes & x.vars for x in found)}
    if ends and (test := _pinning(on_lanes, context)):
        inner, end = context.given(test), context.given(make.op("not", test))
        return when(
            test,
            _bordered(_simplify(tile, inner.facts), inner, ends - 1, is_edge),
            _bordered(_simplify(tile, end.facts), end, ends - 1, is_edge=True),
        )
    edge = rolled_up(tile, keeps_vectors=is_edge and not on_lanes)
    if is_edge:
        return edge
    is_full = make.all_of(tests)
    full = _simplify(tile, context.given(is_full).facts)
    return when(is_full, full, _edge(edge, context) if on_lanes else edge)


def _is_constant(condition: Expr, context: _Context) -> bool:
    return condition.vars.isdisjoint(context.outer) and not condition.sizes


def _edge(tile: Stmt, context: _Context) -> Stmt:
    """Skips the copies of an unrolled loop that lie past the end of a symbolic extent."""
    if isinstance(tile, Block) and not tile.buffers and not _has_rolled_loop(tile):
        return map_children(tile, lambda part: _edge(part, context))
    if not isinstance(tile, For) or tile.kind != "unrolled" or _has_rolled_loop(tile):
        return _descend(tile, context)
    nest = [tile]
    while isinstance(inner := nest[-1].body, For) and inner.kind == "unrolled":
        nest.append(inner)
    # The loop over vectors goes outermost, so that the rows inside it still share their loads.
    has_vectors = isinstance(inner, For) and inner.kind == "vectorized"
    may_move = has_vectors and _writes_apart(nest[-1], tile)
    for rolled in dict.fromkeys([nest[-1], tile] if may_move else [tile]):
        body = inner
        for each in reversed(nest):
            body = body if each is rolled else replace(each, body=body)
        if live := _test_of_life(rolled.var, body, context):
            body = when(live, _simplify(body, facts := context.facts.given(live)))
            accesses = reads_in(all_expressions(tile))
            if any(isinstance(x.buffer, Accumulator) and rolled.var in x.vars for x in accesses):
                return replace(rolled, body=body)  # Only constants may index the totals.
            if has_vectors and len(nest) == 1:  # Only the last of its vectors needs a mask.
                inside = replace(context, outer=context.outer | {rolled.var}, facts=facts)
                body = when(live, _versions(_simplify(body, facts), inside, 2))
            return _tests_to_bounds(replace(rolled, kind="serial"), rolled.start, rolled.stop, body)
    return _descend(tile, context)


def _writes_apart(moved: For, tile: Stmt) -> bool:
    """Whether each iteration of a loop has elements of its own, so that it may go outermost.

    A scan's steps do not, nor do an update's colliding writes. Totals may be added in any order.
    """
    parts = list(statements_in(tile))
    others = [each.var for each in parts if isinstance(each, For) and each is not moved]

    def separates(position: Expr) -> bool:
        rest = index.separate(position, others)[1]
        return abs(index.stride(position, moved.var) or 0) > rest.hi - rest.lo

    return all(
        any(map(separates, [*place.indices, index.flatten(place.indices, place.buffer.strides)]))
        for place in (x for each in parts if isinstance(each, Store) for x in each.places)
        if type(place.buffer) is not Accumulator
    )


def _test_of_life(var: Var, body: Stmt, context: _Context) -> Expr | None:
    """A test of `var` and the sizes, without which `body` does nothing."""
    for node in (each for each in _conditions(body) if each.sizes):
        outside, inside = index.separate(node.args[0], node.vars - context.outer - {var})
        live = index.nonneg(index.add(outside, _end(inside, upper=True)))
        past_the_end = context.facts.given(make.op("not", live))
        if var in live.vars and _simplify(body, past_the_end) is NOTHING:
            return live
    return None


def _end(part: Expr, upper: bool) -> Expr | int:
    """The numeric bounds of a product of sizes are of no use, and may not even fit in 64 bits."""
    return bound(part, upper) if part.sizes else part.hi if upper else part.lo


def _has_rolled_loop(stmt: Stmt) -> bool:
    return any(map(_is_rolled, statements_in(stmt)))


def _conditions(tile: Stmt) -> list[Expr]:
    """The tests of indices in the tile's stores, and those that its clamps stand for."""
    found = [index.nonneg(interior(sides(each)[0])) for each in costly_clamps(tile)]
    lanes = lanes_in(tile)
    for node in nodes_of(tile):
        if is_op(node, "nonneg") and not node.reads:
            found.append(index.nonneg(interior(node.args[0])) if lanes & node.vars else node)
    return [node for node in dict.fromkeys(found) if is_op(node, "nonneg")]


def _is_worth_a_copy(condition: Expr, tile: Stmt, context: _Context) -> bool:
    """For a condition on sizes. A loop inside the tile deals with those on its own variable."""
    loops = [each for each in statements_in(tile) if isinstance(each, For)]
    kinds = {each.kind for each in loops if each.var in condition.vars}
    rolled = [each for each in loops if _is_rolled(each)]
    # A test of the rows costs little, unless every step makes it, as for a window's padding.
    is_on_rows = bool(rolled) and "vectorized" not in kinds
    is_on_rows = is_on_rows and not any(condition in _conditions(each) for each in rolled)
    is_settled = condition.vars & context.outer <= context.settled
    return not (is_settled or is_on_rows or "serial" in kinds)


def _tests(tile: Stmt, context: _Context) -> dict[Expr, list[Expr]]:
    """Tests on the outer loops, each with the tile's conditions that are decided if it holds."""
    groups: dict[Expr, list[tuple[int, Expr]]] = {}
    for node in _conditions(tile):
        if node.sizes and not _is_worth_a_copy(node, tile, context):
            continue
        outside, inside = index.separate(node.args[0], node.vars - context.outer)
        lowest, highest = (index.add(outside, _end(inside, upper)) for upper in (False, True))
        always, never = lowest, index.sub(-1, highest)
        possible = [each for each in (always, never) if _may_hold(each, context.facts)]
        if possible and outside.vars:
            # Specialise for whichever outcome more iterations have.
            terms, offset = index.terms_of(max(possible, key=usual_peak))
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
        limit = index.floordiv(index.sub(part.args[0], index.mul(var, step)), abs(step))
        if step > 0:
            low = index.maximum(low, index.mul(limit, -1))
        else:
            high = index.minimum(high, index.add(limit, 1))
    rest = make.all_of(left)
    if body.otherwise is NOTHING:
        if (low, high) == (start, stop):
            return loop(var, start, stop, whole.kind, body)
        return _tests_to_bounds(whole, low, high, when(rest, body.then))
    if var in rest.vars or whole.kind == "parallel" or (low is not start and high is not stop):
        return loop(var, start, stop, whole.kind, body)
    if (low, high) == (start, stop) and stop.sizes and not rest.reads:
        # With the test outside, the bounds depend on the sizes alone and are worked out once.
        both = body.then, body.otherwise
        return when(rest, *(_tests_to_bounds(whole, start, stop, side) for side in both))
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
