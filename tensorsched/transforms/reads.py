"""The transpose of a read: from a cotangent at each point of a stage, to a piece of the array's.

Several points may read one element, and their cotangents must be added. The stage's variables are
changed until the index tells its variables apart. Those that it no longer uses are then summed:

    y[i] = sum(x[i + k] * w[k] for k)         dx[u] = sum(g[u - k] * w[k] for k), with g padded
    y[i] = sum(x[2 * i + k] * w[k] for k)     dx[2 * u + p] = sum(g[u - q] * w[2 * q + p] for q)
    y[i] = x[max(i - 2, 0)]                   dx[u] = g[u + 2], and dx[0] = g[0] + g[1]

So the gradient of a convolution is a convolution. An index that resists this, such as one from
data, stays as it is, and `pieces.py` then adds the piece with an update.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from tensorsched.ir import index, make
from tensorsched.ir.expr import FALSE, TRUE, ZERO, Buffer, Const, Expr, Read, Var, is_op
from tensorsched.ir.extents import as_extent, ceil_div, is_fixed, larger, typical
from tensorsched.ir.inequalities import bound
from tensorsched.ir.types import INT64
from tensorsched.ir.walk import postorder, reads_in, replace_nodes
from tensorsched.language.ranges import is_unbounded
from tensorsched.transforms.expressions import Cotangent, NotDifferentiable, conjunction, has_check
from tensorsched.transforms.pieces import Piece, linear_terms, tells_apart
from tensorsched.transforms.stages import axes_for, mapped, or_zero, reduced, widened

# A mirrored border in three dimensions has 27 cases. Past this many, a scatter compiles faster.
_MOST_CASES = 32
# A remainder is taken case by case if its quotient has at most this many values, as in a roll.
_MOST_WRAPS = 3


@dataclass(frozen=True)
class _Points:
    """For all values of `variables` that pass the `conditions`, `value` is added at `position`."""

    variables: tuple[Var, ...]
    position: tuple[Expr, ...]
    value: Expr
    conditions: tuple[Expr, ...]

    def replaced(self, nodes: Mapping[Expr, Expr], *tests: Expr) -> _Points:
        value, *rest = replace_nodes([self.value, *self.position, *self.conditions], nodes)
        count = len(self.position)
        parts = (part for each in (*tests, *rest[count:]) for part in make.conjuncts(each))
        return _Points(self.variables, tuple(rest[:count]), value, tuple(dict.fromkeys(parts)))

    def changed(
        self, old: Var, new: Sequence[Var], value: Expr, is_inside: bool = False
    ) -> _Points:
        """With the variables `new` in the place of `old`, which is `value` in terms of those."""
        variables = tuple(y for x in self.variables for y in (new if x is old else [x]))
        inside = TRUE if is_inside else make.within([value], [old.extent])
        return replace(self.replaced({old: value}, inside), variables=variables)

    @property
    def is_empty(self) -> bool:
        return FALSE in self.conditions or any(each.extent == 0 for each in self.variables)


def transposed(
    read: Read,
    cotangent: Cotangent,
    variables: Sequence[Var],
    checks: Sequence[Expr],
    name: str,
) -> Iterator[Piece]:
    """The pieces of the cotangent of the array that a stage with these variables reads.

    `checks` are the "checked" nodes around the read.
    """
    array, is_chosen = read.buffer, bool(cotangent.conditions)
    ones: dict[Expr, Expr] = {each: ZERO for each in variables if each.extent == 1}
    long = tuple(each for each in variables if each not in ones)
    inside = replace_nodes([make.within(read.indices, array.shape)], ones)
    points = _Points(long, read.indices, *cotangent).replaced(ones, *inside)
    if points.is_empty or array.size == 0:
        return
    cases = _cases(_unreshaped(points, array))
    if cases is None:
        yield _scattered(points, array, replace_nodes(checks, ones), name)
        return
    for case in (_narrowed(x) for each in cases for x in _without_overlap(each)):
        if not case.is_empty:
            yield _summed(case, array, is_chosen, name)


def _unreshaped(points: _Points, array: Buffer) -> _Points:
    """If the points run through the array in the order of its memory, use the array's own axes."""
    domain = Buffer("", tuple(each.extent for each in points.variables), array.dtype)
    if all(linear_terms(each) is not None for each in points.position) or domain.size != array.size:
        return points
    flat = index.flatten(points.position, array.strides)
    if flat is not index.flatten(points.variables, domain.strides):
        return points
    axes = axes_for(array.shape)
    flat = index.flatten(axes, array.strides)
    digits: dict[Expr, Expr] = {
        each: index.mod(index.floordiv(flat, step), each.extent)
        for each, step in zip(points.variables, domain.strides, strict=True)
    }
    return replace(points.replaced(digits), variables=axes, position=axes)


def _cases(points: _Points) -> list[_Points] | None:
    """Parts of the points, each with linear indices. None if there are none such, or too many."""
    done, pending = list[_Points](), [points]
    for _ in range(4 * _MOST_CASES):
        if not pending or len(done) > _MOST_CASES:
            break
        if (case := _narrowed(pending.pop())).is_empty:
            continue
        if all(linear_terms(each) is not None for each in case.position):
            done.append(case)
        elif any(each.reads for each in case.position) or not (parts := _simpler(case)):
            return None
        else:
            pending += reversed(parts)
    return None if pending else done


def _simpler(points: _Points) -> list[_Points]:
    """Takes apart the innermost atom of the position that is not linear."""
    nodes = postorder(points.position, lambda node: bool(node.vars))
    atom = next((x for x in nodes if x.dtype is ZERO.dtype and linear_terms(x) is None), None)
    assert atom is not None
    if is_op(atom, "min", "max", "select"):
        a, b = atom.args[-2:]
        test = index.at_most(a, b) if is_op(atom, "min") else index.at_most(b, a)
        test = atom.args[0] if is_op(atom, "select") else test
        return [points.replaced({atom: a}, test), points.replaced({atom: b}, make.op("not", test))]
    if not is_op(atom, "floordiv", "mod"):
        return []
    whole, n = atom.args[0], atom.args[1].lo
    wraps = range(whole.lo // n, whole.hi // n + 1)
    if is_op(atom, "mod") and len(wraps) <= _MOST_WRAPS and index.floordiv(whole, n) not in nodes:
        rests = [index.sub(whole, wrap * n) for wrap in wraps]
        return [points.replaced({atom: rest}, make.within([rest], [n])) for rest in rests]
    terms, offset = index.terms_of(whole)
    (old, step), *others = terms.items()
    if others or step != 1 or not isinstance(old, Var):
        return []
    high, low = Var(old.name, ceil_div(old.extent + offset, n)), Var(f"{old.name}.phase", n)
    return [points.changed(old, [high, low], index.weighted_sum([(high, n), (low, 1)], -offset))]


def _narrowed(points: _Points) -> _Points:
    """A condition that only bounds one variable becomes a part of that variable's range."""
    for old in points.variables:
        first, last = 0, old.extent - 1
        for test in points.conditions if is_fixed(old.extent) and not is_unbounded(old) else ():
            terms, offset = index.terms_of(test.args[0]) if is_op(test, "nonneg") else ({}, 0)
            if terms == {old: 1}:
                first = max(first, -offset)
            elif terms == {old: -1}:
                last = min(last, offset)
        if first or last != old.extent - 1 or last == 0:
            new = [] if first == last else [Var(old.name, max(last - first + 1, 0))]
            points = points.changed(old, new, index.add(sum(new) if new else 0, first), True)
    return points


def _without_overlap(points: _Points, axis: int = 0) -> list[_Points]:
    """Changes variables until, from `axis` on, no two points share an index, as `i + k` would."""
    if axis == len(points.position):
        return [points]
    others = [x for n, each in enumerate(points.position) if n != axis for x in each.vars]
    earlier = {x for each in points.position[:axis] for x in each.vars}
    steps = {
        x: n for x, n in (linear_terms(points.position[axis]) or {}).items() if x not in earlier
    }
    changed = [] if tells_apart(steps) or steps.keys() & others else _less_overlap(points, steps)
    if not changed:
        return _without_overlap(points, axis + 1)
    return [x for each in changed for x in _without_overlap(each, axis)]


def _less_overlap(points: _Points, steps: Mapping[Var, int]) -> list[_Points]:
    """The same points with fewer variables in an index. The list is empty if there is no way."""
    ordered = sorted(steps, key=lambda x: abs(steps[x]))
    count = next(
        n for n in itertools.count(2) if not tells_apart({x: steps[x] for x in ordered[:n]})
    )
    fine, coarse = ordered[count - 2 : count]
    period, rest = divmod(abs(steps[coarse]), abs(steps[fine]))
    if rest:
        return []
    pair = {x: steps[x] for x in (fine, coarse)}
    if period == 1:
        return [_merged(points, max(pair, key=lambda x: typical(x.extent)), pair)]
    if tells_apart(pair):
        return []
    if not is_fixed(fine.extent) or fine.extent > typical(coarse.extent) * period:  # dilated
        return [_merged(points, fine, pair)]
    # A strided window has a phase for each remainder of its tap. The first ones have one more tap.
    taps, longer = divmod(fine.extent, period)
    cases = []
    for first, count, length in (0, longer, taps + 1), (longer, period - longer, taps):
        tap, phase = Var(fine.name, length), Var("phase", count)
        place = index.weighted_sum([(tap, period), (phase, 1)], first)
        cases.append(_narrowed(points.changed(fine, [tap, phase], place, True)))
    return [each for each in cases if not each.is_empty]


def _merged(points: _Points, pivot: Var, steps: Mapping[Var, int]) -> _Points:
    """One new variable stands for a weighted sum, which is solved for `pivot`."""
    others = {x: step // steps[pivot] for x, step in steps.items() if x is not pivot}
    for old, step in [*others.items()]:
        if step > 0:  # Running a tap backwards makes the new window ascend, as the rules expect.
            new = Var(old.name, old.extent)
            points = points.changed(old, [new], index.sub(old.extent - 1, new), True)
            others[new] = -others.pop(old)
    reach = sum(-step * (x.extent - 1) for x, step in others.items())
    new = Var(pivot.name, larger(pivot.extent + reach, 0))
    value = index.weighted_sum([(new, 1), (reach, -1), *((x, -n) for x, n in others.items())])
    return points.changed(pivot, [new], value)


def _kept(points: _Points) -> list[Var]:
    """The variables of the position, in the order of the array's memory."""
    ordered: list[Var] = []
    for each in points.position:
        steps = linear_terms(each) or {}
        ordered += sorted(steps, key=lambda x: -abs(steps[x]))
    return [*reversed(dict.fromkeys(reversed(ordered)))]


def _summed(points: _Points, array: Buffer, is_chosen: bool, name: str) -> Piece:
    # What falls outside the array is left out when the piece is placed.
    inside = make.within(points.position, array.shape)
    conditions = [x for x in points.conditions if x not in make.conjuncts(inside)]
    kept = _kept(points)
    over = [each for each in points.variables if each not in kept]
    values = _sum(points, kept, over, name)
    piece = Piece(values, tuple(kept), points.position, inside)
    if not is_chosen or any(map(is_unbounded, over)):
        return piece
    test = conjunction(conditions)
    mask = reduced(f"{name}.needed", kept, [x for x in over if x in test.vars], test, "max")
    return replace(piece, is_chosen=True, mask=None if test is TRUE else mask)


def _scattered(points: _Points, array: Buffer, checks: Sequence[Expr], name: str) -> Piece:
    """A piece for an update to add. It checks the indices again, since the forward read may be dead
    code, and a bad index must still raise."""
    mask = make.within(points.position, array.shape)
    for check in checks:
        data, size = check.args[1], make.cast(check.args[2], INT64)
        is_above = make.op("le", make.op("neg", size), data)
        mask = make.all_of([mask, is_above, make.op("lt", data, size)])
    for check in checks:
        mask = make.op("checked", mask, *check.args[1:])
    mask = conjunction([*points.conditions, mask])
    used = mask.vars.union(*(each.vars for each in points.position))
    kept = [each for each in points.variables if each in used]
    over = [each for each in points.variables if each not in used]
    return Piece(
        _sum(points, kept, over, name), tuple(kept), points.position, mask, is_scatter=True
    )


def _sum(points: _Points, kept: Sequence[Var], over: Sequence[Var], name: str) -> Buffer:
    """A stage along `kept` that adds the points up `over` the other variables."""
    if any(map(is_unbounded, kept)):
        raise NotDifferentiable("it reads at an index from data that a range from data decides on")
    if not over:
        return mapped(name, kept, or_zero(conjunction(points.conditions), points.value))
    value = points.value
    if is_op(value, "cast") and value.args[0].dtype.bits > value.dtype.bits:
        value = value.args[0]  # Round the sum, and not each term.
    factors, divisors, is_negated = _factors(value)
    factors, conditions = _with_padding(factors, points.conditions, over, name)
    varying = [x for x in conditions if not x.vars.isdisjoint(over)]
    # A factor that all terms share moves out of the sum. It stays inside if a test of data could
    # reject every term, since it may be NaN just there.
    may_share = not any(x.reads for x in varying)
    shared = {x for x in (*factors, *divisors) if may_share and x.vars.isdisjoint(over)}
    inner = [[x for x in each if x not in shared] for each in (factors, divisors)]
    outer = [[widened(x) for x in each if x in shared] for each in (factors, divisors)]
    term = widened(_product(inner[0], inner[1], value))
    term = or_zero(conjunction(conditions if varying or _needs_guards(term) else ()), term)
    used = [each for each in kept if each in term.vars]
    total = Read(reduced(name, used, over, term), tuple(used))
    result = _product([total, *outer[0]], outer[1], total)
    result = make.cast(make.op("neg", result) if is_negated else result, points.value.dtype)
    fixed = [x for x in conditions if x not in varying]
    return mapped(name, kept, or_zero(conjunction(fixed), result))


def _needs_guards(term: Expr) -> bool:
    reads = reads_in([term])
    return has_check(term) or any(make.within(x.indices, x.buffer.shape) is not TRUE for x in reads)


def _factors(value: Expr) -> tuple[list[Expr], list[Expr], bool]:
    """A product's factors, its divisors, and whether it is negated."""
    factors, divisors, is_negated, pending = list[Expr](), list[Expr](), False, [value]
    while pending and len(factors) < _MOST_CASES:
        node = pending.pop()
        if is_op(node, "mul", "neg"):
            is_negated ^= is_op(node, "neg")
            pending += reversed(node.args)
        elif is_op(node, "div"):
            divisors.append(node.args[1])
            pending.append(node.args[0])
        else:
            factors.append(node)
    return factors + pending, divisors, is_negated


def _product(factors: Sequence[Expr], divisors: Sequence[Expr], like: Expr) -> Expr:
    whole = functools.reduce(functools.partial(make.op, "mul"), factors or [Const(1, like.dtype)])
    return functools.reduce(functools.partial(make.op, "div"), divisors, whole)


def _with_padding(
    factors: Sequence[Expr], conditions: Sequence[Expr], over: Sequence[Var], name: str
) -> tuple[list[Expr], list[Expr]]:
    """In a product of two reads, a border of zeros takes the place of the tests of their bounds."""
    moving = [x for x in factors if not x.vars.isdisjoint(over)]
    reads = [x.args[0] if is_op(x, "cast") else x for x in moving]
    if len(reads) != 2 or not all(isinstance(x, Read) for x in reads):
        return [*factors], [*conditions]
    padded: dict[Expr, Expr] = {}
    for read in reads:
        assert isinstance(read, Read)
        tests = make.conjuncts(make.within(read.indices, read.buffer.shape))
        if any(x in conditions for x in tests) and all(
            linear_terms(x) is not None for x in read.indices
        ):
            padded[read] = _padded(read, name)
            conditions = [x for x in conditions if x not in tests]
    return [*replace_nodes(factors, padded)], [*conditions]


def _padded(read: Read, name: str) -> Read:
    firsts = [bound(each, upper=False) for each in read.indices]
    spans = (index.sub(bound(x, upper=True), y) for x, y in zip(read.indices, firsts, strict=True))
    axes = axes_for([larger(as_extent(each) + 1, 0) for each in spans])
    source = tuple(map(index.add, axes, firsts))
    element = or_zero(make.within(source, read.buffer.shape), Read(read.buffer, source))
    return Read(
        mapped(f"{name}.padded", axes, element), tuple(map(index.sub, read.indices, firsts))
    )
