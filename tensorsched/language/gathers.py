"""Turns an update into stages that compute each element of its output on their own.

Each element asks which point writes it. If the target can be solved for the point, as a slice's
can, the result is one map, which fuses with its neighbours:

    U = update(A, 4, i -> (2 * i + 1, v[i]))     U[j] = where(j is odd and < 8, v[j // 2], A[j])

Otherwise the element is compared with the target of every point that could collide there, which
takes quadratic time. That serves for a few points on a GPU, and in StableHLO.
"""

import math
from collections.abc import Sequence

import numpy as np

from tensorsched import limits
from tensorsched.errors import ComputeError
from tensorsched.ir import index, make
from tensorsched.ir.expr import FALSE, TRUE, Const, Expr, Monoid, Read, Var
from tensorsched.ir.printer import quote
from tensorsched.ir.types import INT64
from tensorsched.ir.walk import reads_in, substitute
from tensorsched.language.definition import Array, Definition, combine
from tensorsched.language.kinds import Reduction, Update
from tensorsched.language.reductions import monoid_of
from tensorsched.language.stages import Grid, compute_stage


def is_solvable(stage: Definition) -> bool:
    """Whether `as_gather` gives one map."""
    return not _Inverse(stage).unsolved


def compared_points(stage: Definition) -> int:
    """With how many points' targets `as_gather` compares each element."""
    return math.prod(axis.extent for axis in _Inverse(stage).unsolved)


def as_gather(stage: Definition, by_scatter: bool = False) -> Array:
    """With `by_scatter`, the last writers are found by an update that takes a maximum."""
    inverse, update = _Inverse(stage), stage.update
    assert update is not None
    axes, (value,) = inverse.axes, stage.results
    old = Read(update.base, axes) if isinstance(update.base, Array) else Const(0, value.dtype)
    hits, value = inverse.hits, inverse.at(value)
    if over := inverse.unsolved:
        if update.monoid:
            total = _reduced(stage.name, axes, over, hits, value, update.monoid)
            hits, value = TRUE, total
        else:
            last = _last_writer(stage, inverse, by_scatter)
            number = make.op("clamp", last, index.as_index(math.prod(x.extent for x in over)))
            steps = _strides(over)
            point = {x: index.mod(index.floordiv(number, steps[x]), x.extent or 1) for x in over}
            hits, (value,) = make.op("le", Const(0, INT64), last), substitute([value], point)
    if update.monoid:
        (value,) = combine(update.monoid, [old], [value])
    return _output(Definition(stage.name, axes, (make.select(hits, value, old),)))


class _Inverse:
    """For the element at `axes`: where the point that `at` stands for `hits` it.

    That point still depends on the `unsolved` axes of the update.
    """

    def __init__(self, stage: Definition) -> None:
        update = stage.update
        assert update is not None
        self.axes = tuple(Var(f"i{n}", size) for n, size in enumerate(update.base.shape))
        self._point: dict[Var, Expr] = {x: index.as_index(0) for x in stage.axes if not x.hi}
        tests = [index.less(0, x.extent) for x in self._point]
        compared = []
        self.solved_at: dict[int, Var] = {}  # the update's axis that each position tells
        for n, (own, position) in enumerate(zip(self.axes, update.target, strict=True)):
            var = next(iter(position.vars), None)
            is_simple = var and len(position.vars) == 1 and not position.reads
            if not var or not is_simple or var in self._point or not index.stride(position, var):
                compared.append((own, position))
                continue
            step = index.stride(position, var) or 1
            distance = index.sub(own, index.sub(position, index.mul(var, step)))
            distance = index.mul(distance, 1 if step > 0 else -1)
            self._point[var], self.solved_at[n] = index.floordiv(distance, abs(step)), var
            tests += [index.less(index.mod(distance, abs(step)), 1)]
            tests += [make.within([self._point[var]], [var.extent])]
        self.unsolved = tuple(x for x in stage.axes if x not in self._point)
        equal = make.all_of(make.op("eq", own, self.at(x)) for own, x in compared)
        self.is_in_reach, self.hits = make.all_of(tests), make.all_of([*tests, equal])
        if update.mask is not TRUE or equal.reads:
            # Outside the update's points, an index may be anything, and must raise no error.
            inside = make.op("and", self.at(update.mask), equal)
            self.hits = make.select(self.is_in_reach, inside, FALSE)

    def at(self, expr: Expr) -> Expr:
        return substitute([expr], self._point)[0]


def _strides(axes: Sequence[Var]) -> dict[Var, int]:
    return {x: math.prod(y.extent for y in axes[n + 1 :]) or 1 for n, x in enumerate(axes)}


def _last_writer(stage: Definition, inverse: _Inverse, by_scatter: bool) -> Expr:
    """The number of the last point to write each element, among the unsolved axes, or -1."""
    update, over = stage.update, inverse.unsolved
    assert update is not None
    number = make.cast(index.weighted_sum(_strides(over).items()), INT64)
    sources = [read.buffer for read in reads_in(update.expressions)]
    known = {x: x.data for x in sources if isinstance(x, Array) and x.data is not None}
    if known.keys() != set(sources):
        highest = monoid_of("max", INT64)
        if by_scatter:
            return _scattered_numbers(stage, inverse, number, highest)
        return _reduced(f"{stage.name}.writer", inverse.axes, over, inverse.hits, number, highest)
    none = Array(update.base.name, update.base.shape, INT64)
    numbered = Update(none, update.mask, update.target, None)
    memory = {**known, none: np.full(none.shape, -1)}
    (table,) = compute_stage(Definition("", stage.axes, (number,), kind=numbered), Grid([]), memory)  # type: ignore[arg-type]
    return Read(Array(f"{stage.name}.writer", none.shape, INT64, data=table), inverse.axes)


def _scattered_numbers(stage: Definition, inverse: _Inverse, number: Expr, highest: Monoid) -> Expr:
    """The table leaves out the axes that have no bearing on who writes, as a row's columns."""
    update, none = stage.update, Const(-1, INT64)
    assert update is not None
    deciding = [x for n, x in enumerate(update.target) if n not in inverse.solved_at]
    used = {*inverse.unsolved}.union(update.mask.vars, *(x.vars for x in deciding))
    kept = [n for n in range(len(inverse.axes)) if inverse.solved_at.get(n) in (None, *used)]
    own, name = tuple(inverse.axes[n] for n in kept), f"{stage.name}.writer"
    start = _output(Definition(name, tuple(Var(x.name, x.extent) for x in own), (none,)))
    kind = Update(start, update.mask, tuple(update.target[n] for n in kept), highest)
    points = Definition(name, tuple(x for x in stage.axes if x in used), (number,), kind=kind)
    return make.select(inverse.is_in_reach, Read(_output(points), own), none)


def _reduced(
    name: str, axes: Sequence[Var], over: Sequence[Var], hits: Expr, value: Expr, monoid: Monoid
) -> Read:
    """A read of a new stage that combines `value` where it `hits`, with only the axes it needs."""
    term = make.select(hits, value, monoid.identity[0])
    used = tuple(axis for axis in axes if axis in term.vars)
    if (pairs := math.prod(x.extent for x in (*used, *over))) > limits.SCATTER_PAIRS:
        raise ComputeError(
            f"{quote(name)} is a scatter. StableHLO compares each element with each "
            f"index, which here makes {pairs:,} pairs, and the limit is {limits.SCATTER_PAIRS:,}."
        )
    own = {x: Var(x.name, x.extent) for x in (*used, *over)}
    total = Var("total", dtype=term.dtype)
    kind = Reduction(monoid, tuple(map(own.__getitem__, over)), substitute([term], own), (total,))
    return Read(_output(Definition(name, tuple(own[x] for x in used), (total,), kind=kind)), used)


def _output(stage: Definition) -> Array:
    return stage.with_new_outputs().outputs[0]
