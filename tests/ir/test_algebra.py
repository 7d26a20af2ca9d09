"""The index algebra and its bounds, against every value of a few small variables."""

import operator

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_array_equal

from tensorsched.ir import index, make
from tensorsched.ir.bounds import Facts, Span, span
from tensorsched.ir.expr import FALSE, TRUE, Var
from tensorsched.ir.printer import format_exprs
from tensorsched.ir.walk import substitute
from tensorsched.language.interpret import interpret

VARS = (Var("a", 7), Var("b", 4), Var("c", 12), Var("d", 1))
SHAPE = tuple(var.extent for var in VARS)
GRID = dict(zip(VARS, np.indices(SHAPE), strict=True))

examples = settings(max_examples=150, derandomize=True, deadline=None, database=None)
subsets = st.sets(st.sampled_from(VARS))


def values(expr):
    return np.broadcast_to(interpret([expr], GRID)[0], SHAPE)


def random_index(rng, depth=3):
    """An expression that the algebra built, and what plain arithmetic makes of the same steps."""
    if depth == 0:
        var, n = VARS[rng.integers(len(VARS))], int(rng.integers(-9, 10))
        return (var, GRID[var]) if rng.random() < 0.85 else (index.as_index(n), np.full(SHAPE, n))
    (x, xs), (y, ys) = random_index(rng, depth - 1), random_index(rng, rng.integers(depth))
    n, p, q = (int(rng.choice([1, 2, 3, 4, 6, 8, 12])) for _ in range(3))
    p, q, r = (
        p * int(rng.choice([-1, 1, 1])),
        q * int(rng.choice([-1, 1, 1])),
        int(rng.integers(-9, 10)),
    )
    mixed, mixeds = index.weighted_sum([(x, p), (y, q)], r), xs * p + ys * q + r
    digits = [(index.floordiv(mixed, n), n * p), (index.mod(mixed, n), p), (y, 1)]
    choices = [
        (mixed, mixeds),
        (index.floordiv(x, n), xs // n),
        (index.mod(x, n), xs % n),
        (index.floordiv(mixed, n), mixeds // n),
        (index.mod(mixed, n), mixeds % n),
        (index.weighted_sum(digits), mixeds * p + ys),
        (index.mul(x, y), xs * ys),
        (index.minimum(x, y), np.minimum(xs, ys)),
        (index.maximum(x, y), np.maximum(xs, ys)),
        (make.select(index.less(mixed, 0), x, y), np.where(mixeds < 0, xs, ys)),
    ]
    return choices[rng.integers(len(choices))]


indices = st.builds(
    random_index, st.integers(0, 2**32).map(np.random.default_rng), st.integers(1, 4)
)


@examples
@given(indices)
def test_simplifying_keeps_the_value_and_the_bounds_hold(case):
    expr, expected = case
    assert_array_equal(values(expr), expected)
    assert expr.lo <= expected.min() <= expected.max() <= expr.hi


@examples
@given(indices, indices, st.sampled_from(["lt", "le", "eq", "ne"]))
def test_comparisons_and_their_negations(left, right, name):
    for right_expr, right_values in (right, (index.as_index(2), 2)):
        condition = make.op(name, left[0], right_expr)
        expected = getattr(operator, name)(left[1], right_values)
        assert_array_equal(values(condition), expected)
        assert_array_equal(values(make.op("not", condition)), ~expected)


@examples
@given(indices, indices, st.sampled_from(VARS))
def test_substituting_composes(outer, inner, var):
    (composed,) = substitute([outer[0]], {var: index.mod(inner[0], var.extent)})
    expected = outer[1][tuple((GRID | {var: inner[1] % var.extent}).values())]
    assert_array_equal(values(composed), expected)


@examples
@given(indices, subsets, st.sampled_from(VARS))
def test_separate_and_stride(case, inner, var):
    expr, expected = case
    outside, inside = index.separate(expr, inner)
    assert_array_equal(values(outside) + values(inside), expected)
    assert outside.vars.isdisjoint(inner)
    step = index.stride(expr, var)
    assert step is None or np.all(np.diff(expected, axis=VARS.index(var)) == step)


@examples
@given(indices)
def test_the_printed_text_is_python_with_the_same_value(case):
    named, (text,) = format_exprs([case[0]])
    scope = {var.name: grid for var, grid in GRID.items()}
    scope |= {"min": np.minimum, "max": np.maximum, "where": np.where}
    exec("\n".join([*named, f"result = {text}"]), scope)
    assert np.all(scope["result"] == case[1])


def covers(found, expected):
    start = values(found.start)
    return np.all((start <= expected) & (expected < start + found.extent))


@examples
@given(indices, indices, subsets)
def test_a_span_and_a_union_cover_every_value(first, second, outer):
    one, other = span(first[0], outer), span(second[0], outer)
    assert covers(one, first[1])
    assert covers(other, second[1])
    both = one.union(other)
    assert covers(both, first[1])
    assert covers(both, second[1])
    assert one.start.vars | both.start.vars <= outer


@examples
@given(indices, indices, st.integers(-3, 3), st.integers(-20, 20))
def test_facts_are_sound(fact, other, factor, offset):
    middle = int(np.median(fact[1]))
    facts, holds = Facts().given(index.at_most(middle, fact[0])), fact[1] >= middle
    for weight in (0, 1):
        expr = index.weighted_sum([(fact[0], factor), (other[0], weight)], offset)
        possible = values(expr)[holds]
        assert facts.lowest(expr) <= possible.min()
        if (condition := index.nonneg(expr)) not in (TRUE, FALSE):
            decided = facts.decide(condition)
            assert_array_equal(values(decided)[holds], possible >= 0)


def test_a_split_and_a_fuse_cancel():
    a, b, c, _ = VARS
    fused = index.flatten([a, b], [4, 1])
    assert (index.floordiv(fused, 4), index.mod(fused, 4)) == (a, b)
    assert index.flatten([index.floordiv(c, 5), index.mod(c, 5)], [5, 1]) is c
    digits = [index.floordiv(c, 6), index.mod(index.floordiv(c, 2), 3), index.mod(c, 2)]
    assert index.flatten(digits, [6, 2, 1]) is c


def test_spans_and_facts_are_tight_on_tiles():
    a, b, _, _ = VARS
    tile = index.flatten([a, b], [4, 1])
    assert span(tile, {a}) == Span(index.mul(a, 4), 4)
    assert span(index.floordiv(tile, 2), {a}) == Span(index.mul(a, 2), 2)
    assert span(tile, {a}).union(span(index.add(tile, 2), {a})).extent == 6
    facts = Facts().given(index.less(tile, 26))
    assert facts.decide(index.less(tile, 27)) is TRUE
    assert facts.decide(index.at_most(26, tile)) is FALSE
