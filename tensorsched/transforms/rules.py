"""The derivative of each kind of stage: a map, a reduction, a scan and an update."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple, Protocol, assert_never

from tensorsched.ir import index, make
from tensorsched.ir.expr import Buffer, Const, Expr, Monoid, Op, Read, Var, is_op
from tensorsched.ir.types import INT32, INT64
from tensorsched.ir.walk import replace_nodes, substitute
from tensorsched.language.definition import Array, Definition, combine
from tensorsched.language.kinds import Map, Reduction, Scan, Update
from tensorsched.language.overlaps import colliding_axes
from tensorsched.language.ranges import is_unbounded
from tensorsched.language.reductions import monoid_of
from tensorsched.sketch.groups import is_contraction
from tensorsched.transforms.expressions import Cotangent, NotDifferentiable, pulled_back
from tensorsched.transforms.stages import (
    axes_for,
    combiner_of,
    copies_of,
    filled,
    finished,
    mapped,
    or_zero,
    reduced,
    updated,
    with_own_variables,
    zero,
)


class Pass(Protocol):
    """What the rules need of `backward.Backward`."""

    active: set[Array]

    def is_active(self, node: Expr) -> bool: ...

    def element(self, cotangent: Array, indices: Sequence[Expr]) -> Expr: ...

    def add(self, array: Array, cotangent: Array) -> None: ...

    def send(
        self, cotangents: Mapping[Expr, Cotangent], variables: Sequence[Var], within: Sequence[Expr]
    ) -> None: ...

    def through(self, seeds: Sequence[tuple[Array, Array]], stop: Collection[Array]) -> None: ...


class Seed(NamedTuple):
    """An output's cotangent, which is zero wherever the output was not `needed`."""

    array: Array
    needed: Array | None
    backward: Pass

    def at(self, indices: Sequence[Expr]) -> Cotangent:
        conditions = () if self.needed is None else (Read(self.needed, tuple(indices)),)
        return Cotangent(self.backward.element(self.array, indices), conditions)


Seeds = Mapping[Array, Seed]


def apply(backward: Pass, stage: Definition, seeds: Seeds) -> None:
    match stage.kind:
        case Map():
            backward.send(_of_results(backward, stage, seeds), stage.axes, stage.results)
        case Reduction():
            _of_reduction(backward, stage, stage.kind, seeds)
        case Scan():
            _of_scan(backward, stage, stage.kind, seeds)
        case Update():
            _of_update(backward, stage, stage.kind, seeds[stage.outputs[0]].array)
        case _:
            assert_never(stage.kind)


def _rewritten(
    found: Mapping[Expr, Cotangent], change: Callable[[Sequence[Expr]], Sequence[Expr]]
) -> dict[Expr, Cotangent]:
    rest = iter(change([x for each in found.values() for x in (each.value, *each.conditions)]))
    return {
        node: Cotangent(next(rest), tuple([next(rest) for _ in each.conditions]))
        for node, each in found.items()
    }


def _reading_outputs(stage: Definition, found: Mapping[Expr, Cotangent]) -> dict[Expr, Cotangent]:
    """A derivative that uses a result, as that of `exp` does, reads it. The rules for inlining then
    decide whether it is stored or computed again."""
    pairs = zip(stage.results, stage.outputs, strict=True)
    known: dict[Expr, Expr] = {
        result: Read(array, stage.axes)
        for result, array in pairs
        if (isinstance(result, Op) and result.dtype.is_float)
        or (stage.reduction and result in stage.reduction.state)
    }
    return _rewritten(found, lambda exprs: replace_nodes(exprs, known))


def _of_results(backward: Pass, stage: Definition, seeds: Seeds) -> dict[Expr, Cotangent]:
    """The cotangents of the reads and of the state in a stage's results."""
    pairs = zip(stage.results, stage.outputs, strict=True)
    given = [(result, seeds[array].at(stage.axes)) for result, array in pairs if array in seeds]
    found = pulled_back(given, lambda node: node in stage.kind.state or backward.is_active(node))
    return _reading_outputs(stage, found)


def _of_reduction(backward: Pass, stage: Definition, kind: Reduction, seeds: Seeds) -> None:
    found, name = _of_results(backward, stage, seeds), f"{stage.name}.grad"
    if set(kind.state) <= set(stage.results):
        totals = [stage.outputs[stage.results.index(each)] for each in kind.state]
    else:
        totals = [*finished(with_own_variables(replace(stage, results=kind.state)))]
    reads = {x: Read(array, stage.axes) for x, array in zip(kind.state, totals, strict=True)}
    found = _rewritten(found, lambda exprs: substitute(exprs, reads))
    backward.send(found, stage.axes, stage.results)
    wanted = {n: found[each] for n, each in enumerate(kind.state) if each in found}
    arrays = {n: mapped(name, stage.axes, each.everywhere) for n, each in wanted.items()}
    combiners = {n: combiner_of(kind.monoid, n) for n in wanted}
    if not {*combiners.values()} <= {"add", "min", "max"}:
        in_turn = _as_a_scan(stage, kind)
        backward.through([(in_turn[n], array) for n, array in arrays.items()], stage.inputs)
        return
    given = []
    for n, array in arrays.items():
        term, value = kind.terms[n], backward.element(array, stage.axes)
        if combiners[n] != "add":  # Terms that tie share the cotangent equally.
            is_best = make.op("eq", term, reads[kind.state[n]])
            ties = reduced(
                f"{stage.name}.ties", stage.axes, kind.axes, _counted(term, is_best, kind)
            )
            share = make.op("div", value, make.cast(Read(ties, stage.axes), value.dtype))
            value = or_zero(is_best, Read(mapped(name, stage.axes, share), stage.axes))
        # A test in each term would keep a product from being tiled. There the unused results only
        # have a cotangent of zero, so a NaN in an operand does spread.
        given.append(
            (term, Cotangent(value, () if is_contraction(stage) else wanted[n].conditions))
        )
    found = pulled_back(given, backward.is_active)
    backward.send(found, (*stage.axes, *kind.axes), kind.terms)


def _counted(term: Expr, is_best: Expr, kind: Reduction) -> Expr:
    """1 for a term that equals the result. A masked-out term is 0, even if the result is the
    reduction's identity, and its mask still guards the reads."""
    count: Expr = make.cast(is_best, INT32)
    if is_op(term, "select") and term.args[2] in kind.monoid.identity:
        count = or_zero(term.args[0], count)
    return count


def _as_a_scan(stage: Definition, kind: Reduction) -> list[Array]:
    """The totals, with the terms combined one by one. For a product this divides by no term."""
    if any(map(is_unbounded, kind.axes)):
        raise NotDifferentiable("its range comes from data, and it is no sum, minimum or maximum")
    terms = Buffer("", tuple(each.extent for each in kind.axes), INT64)
    own, step = copies_of(stage.axes), Var("k", terms.size)
    places = {
        x: index.mod(index.floordiv(step, stride or 1), x.extent or 1) if kind.axes[1:] else step
        for x, stride in zip(kind.axes, terms.strides, strict=True)
    }
    state = tuple(Var("previous", dtype=each.dtype) for each in kind.state)
    results = combine(kind.monoid, state, substitute(kind.terms, {**own, **places}))
    scan = Scan(0, kind.monoid.identity, state)
    running = finished(
        Definition(f"{stage.name}.running", (step, *own.values()), results, kind=scan)
    )
    last, has_any = index.sub(terms.size, 1), index.less(0, terms.size)
    return [
        mapped(stage.name, stage.axes, make.select(has_any, Read(x, (last, *stage.axes)), neutral))
        for x, neutral in zip(running, kind.monoid.identity, strict=True)
    ]


def _of_scan(backward: Pass, stage: Definition, kind: Scan, seeds: Seeds) -> None:
    """A scan in the other direction adds to each element's cotangent what the next step sends."""
    along, axes = stage.axes[kind.scan_axis], stage.axes
    floats = [n for n, each in enumerate(kind.state) if each.dtype.is_float]

    def at(step: Expr) -> tuple[Expr, ...]:
        return tuple(step if each is along else each for each in axes)

    later = [Var("previous", dtype=kind.state[n].dtype) for n in floats]
    given = [(stage.results[n], Cotangent(x)) for n, x in zip(floats, later, strict=True)]
    sent = _reading_outputs(stage, pulled_back(given, kind.state.__contains__))
    ahead = {x: Read(array, axes) for x, array in zip(kind.state, stage.outputs, strict=True)}
    results = []
    for n in floats:
        parts = [seeds[x].at(axes).value for x in [stage.outputs[n]] if x in seeds]
        if kind.state[n] in sent:
            (part,) = substitute(
                [sent[kind.state[n]].everywhere], {**ahead, along: index.add(along, 1)}
            )
            has_next = index.less(index.add(along, 1), along.extent)
            parts.append(part if part in later else or_zero(has_next, part))
        results.append(
            make.op("add", *parts) if parts[1:] else [*parts, zero(kind.state[n].dtype)][0]
        )
    own, flipped = copies_of(axes), index.sub(along.extent - 1, along)
    reverse = substitute(substitute(results, {along: flipped}), own)
    scan = Scan(kind.scan_axis, tuple(zero(each.dtype) for each in later), tuple(later))
    totals = finished(Definition(f"{stage.name}.grad", tuple(own.values()), reverse, kind=scan))

    pairs = zip(floats, totals, strict=True)
    given = [(stage.results[n], Cotangent(Read(array, at(flipped)))) for n, array in pairs]
    found = pulled_back(given, lambda node: node in kind.state or backward.is_active(node))
    is_first = index.less(along, 1)
    before = {
        x: make.select(is_first, first, Read(array, at(index.sub(along, 1))))
        for x, first, array in zip(kind.state, kind.initial, stage.outputs, strict=True)
    }
    found = _rewritten(_reading_outputs(stage, found), lambda exprs: substitute(exprs, before))
    backward.send(found, axes, stage.results)
    starts = zip(kind.state, kind.initial, strict=True)
    given = [(first, found[x].given(is_first)) for x, first in starts if x in found]
    backward.send(pulled_back(given, backward.is_active), axes, kind.initial)


def _of_update(backward: Pass, stage: Definition, kind: Update, g: Array) -> None:
    name, combiner = f"{stage.name}.grad", kind.monoid and combiner_of(kind.monoid, 0)
    (value,), own = stage.results, Read(g, kind.target)

    def rewritten(base: Buffer, element: Expr, monoid: Monoid | None = None) -> Array:
        """Another update with the same points."""
        return updated(name, base, stage.axes, kind.target, element, monoid, kind.mask)

    if combiner == "add":
        of_base, of_value = g, Cotangent(own)
    elif kind.monoid is None:
        of_base, of_value = rewritten(g, zero(g.dtype)), Cotangent(own)
        if colliding_axes(stage):  # Only the last write to an element counts.
            points = Buffer("", stage.shape, INT64)
            number = make.cast(index.flatten(stage.axes, points.strides), INT64)
            writers = rewritten(Buffer(name, g.shape, INT64), number)
            of_value = of_value.given(make.op("eq", Read(writers, kind.target), number))
    elif combiner in ("min", "max"):
        of_base, of_value = _of_extremes(stage, kind, g, rewritten)
    elif not colliding_axes(stage):
        sides = kind.monoid.left[0], kind.monoid.right[0]
        found = pulled_back([(kind.monoid.combined[0], Cotangent(own))], sides.__contains__)
        operands = dict(zip(sides, (Read(kind.base, kind.target), value), strict=True))
        found = _rewritten(found, lambda exprs: substitute(exprs, operands))
        left, of_value = (found.get(each, Cotangent(zero(g.dtype))) for each in sides)
        of_base = rewritten(g, left.everywhere)
    elif combiner == "mul":
        of_base, of_value = _of_products(stage, kind, g, rewritten)
    else:
        raise NotDifferentiable("its writes may collide, and it combines them by a reducer")
    if isinstance(kind.base, Array):
        backward.add(kind.base, of_base)
    masked = Cotangent(of_value.value).given(kind.mask)
    masked = Cotangent(masked.value, (*masked.conditions, *of_value.conditions))
    backward.send(pulled_back([(value, masked)], backward.is_active), stage.axes, stage.results)


def _of_extremes(
    stage: Definition, kind: Update, g: Array, rewritten: Callable[..., Array]
) -> tuple[Array, Cotangent]:
    """The base's element and the values that equal the result share its cotangent."""
    axes, (result,), name = axes_for(g.shape), stage.outputs, f"{stage.name}.grad"
    has_stayed = make.op("eq", Read(kind.base, axes), Read(result, axes))
    has_won = make.op("eq", stage.results[0], Read(result, kind.target))
    ties = mapped(f"{stage.name}.ties", axes, make.cast(has_stayed, INT32))
    ties = rewritten(ties, make.cast(has_won, INT32), monoid_of("add", INT32))
    share = mapped(name, axes, make.op("div", Read(g, axes), make.cast(Read(ties, axes), g.dtype)))
    of_base = mapped(name, axes, or_zero(has_stayed, Read(share, axes)))
    return of_base, Cotangent(or_zero(has_won, Read(share, kind.target)))


def _of_products(
    stage: Definition, kind: Update, g: Array, rewritten: Callable[..., Array]
) -> tuple[Array, Cotangent]:
    """Each factor gets the product of the others, which is the whole product divided by it.

    Factors that are 0 are counted apart, so none is divided by. If just one of the other factors is
    0, it is multiplied in as itself and not as a literal, so that second derivatives are right.
    """
    axes, (value,), name = axes_for(g.shape), stage.results, f"{stage.name}.grad"
    one, is_zero = Const(1, g.dtype), make.op("eq", value, zero(g.dtype))
    nonzero, add = make.select(is_zero, one, value), monoid_of("add", g.dtype)
    product = rewritten(filled(name, g, 1), nonzero, kind.monoid)
    count = rewritten(filled(name, g), make.cast(is_zero, g.dtype), add)
    zeros = rewritten(filled(name, g), or_zero(is_zero, value), add)

    def of_zeros(many: Expr, their_sum: Expr) -> Expr:
        alone = or_zero(make.op("eq", many, one), their_sum)
        return make.select(make.op("lt", many, one), one, alone)

    at = kind.target
    others = of_zeros(
        make.op("sub", Read(count, at), make.cast(is_zero, g.dtype)),
        make.op("sub", Read(zeros, at), or_zero(is_zero, value)),
    )
    others = make.op("mul", others, make.op("div", Read(product, at), nonzero))
    values = make.op("mul", Read(product, axes), of_zeros(Read(count, axes), Read(zeros, axes)))
    of_base = mapped(name, axes, make.op("mul", Read(g, axes), values))
    return of_base, Cotangent(
        make.op("mul", make.op("mul", Read(g, at), Read(kind.base, at)), others)
    )
