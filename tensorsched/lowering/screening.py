"""Lets a contraction by minimum or maximum, such as min-plus, skip its tests for NaN.

On x86 those tests double the work. Whether one operation on two elements can give NaN follows from
the ranges of its operands, which are cheap to find. So the nest comes twice, behind that question.
"""

import itertools
import math
from collections.abc import Callable, Mapping
from dataclasses import replace

from tensorsched.ir import make
from tensorsched.ir.expr import Const, Expr, Monoid, Read, Var, is_op
from tensorsched.ir.stmt import Stmt, block, when
from tensorsched.language.definition import Array, Definition, Reduction
from tensorsched.schedule import loops
from tensorsched.schedule.regions import Geometry
from tensorsched.schedule.state import State
from tensorsched.target import Target

# How often each element must be used for one more pass over it not to matter.
_LEAST_REUSE = 16
Geometries = Mapping[int, Geometry]


def screened(
    geometries: Geometries,
    target: Target,
    statement: Callable[[Geometries], Stmt],
    geometries_of: Callable[[State, int], Geometries],
) -> Stmt:
    """`statement(geometries)`, with a faster version where the operands allow it."""
    plain = statement(geometries)
    made = {a: g.plan.definition for g in geometries.values() for a in g.plan.definition.outputs}
    for stage, geometry in geometries.items() if target.arch == "x86_64" else ():
        definition = geometry.plan.definition
        operation, sources = _operation(definition, made)
        if operation is None or geometry.plan.instruction:
            continue
        ranges = [_range_of(array) for array in sources]
        corners = itertools.product(*(_critical_values(each) for each in ranges))
        results = [make.rebuild(operation, corner) for corner in corners]
        numbers = make.all_of(make.op("eq", each, each) for each in results)
        one = Read(ranges[0].outputs[2], ()) if target.cpu.startswith("znver") else None
        plan = replace(geometry.plan, definition=_without_tests(definition, one))
        fast = statement({**geometries, stage: replace(geometry, plan=plan)})
        steps = [statement(geometries_of(_vectorized(each), 0)) for each in ranges]
        buffers = tuple(array for each in ranges for array in each.outputs)
        return block([*steps, when(numbers, fast, plain)], buffers)
    return plain


def _operation(
    definition: Definition, made: Mapping[Array, Definition]
) -> tuple[Expr | None, list[Array]]:
    """The one operation in the terms that could make a NaN, and where its operands come from."""
    reduction = definition.reduction
    if reduction is None or len(reduction.terms) > 1:
        return None, []
    (term,), (combined,), monoid = reduction.terms, reduction.monoid.combined, reduction.monoid
    if not is_op(combined, "min", "max") or set(combined.args) != {*monoid.left, *monoid.right}:
        return None, []
    while is_op(term, "abs", "neg"):
        term = term.args[0]
    if term.dtype.name not in ("float32", "float64"):
        return None, []
    found = [_source(arg, made) for arg in term.args]
    sources = [array for array in found if array is not None and array.shape and array.size]
    points = math.prod(axis.extent for axis in (*definition.axes, *reduction.axes))
    is_simple = is_op(term, "add", "sub", "mul", "min", "max") and len(sources) == 2
    if not is_simple or points < _LEAST_REUSE * sum(array.size for array in sources):
        return None, []
    return term, sources


def _source(expr: Expr, made: Mapping[Array, Definition]) -> Array | None:
    """The tensor from outside the nest that `expr` is an element of, or else zero."""
    while True:
        if is_op(expr, "select") and expr.args[2] is Const(0, expr.dtype):
            expr = expr.args[1]
        elif not isinstance(expr, Read) or not isinstance(expr.buffer, Array):
            return None
        elif (copy := made.get(expr.buffer)) is None:
            return expr.buffer
        else:
            expr = copy.results[copy.outputs.index(expr.buffer)]


def _range_of(array: Array) -> Definition:
    """Its least and greatest elements, stretched to take in zero, and then the number 1."""
    left, right, state = (tuple(Var(n, 1, array.dtype) for n in ("low", "high")) for _ in range(3))
    combined = make.op("min", left[0], right[0]), make.op("max", left[1], right[1])
    monoid = Monoid(left, right, combined, (Const(0, array.dtype),) * 2)
    axes = tuple(Var(f"i{n}", size) for n, size in enumerate(array.shape))
    reduction = Reduction(monoid, axes, (Read(array, axes),) * 2, state)
    results = (*state, Const(1, array.dtype))
    return Definition(f"{array.name}.range", (), results, reduction=reduction).with_new_outputs()


def _critical_values(extremes: Definition) -> list[Expr]:
    """A NaN comes only from a NaN, from two infinities, or from an infinity and zero."""
    return [
        *(Read(array, ()) for array in extremes.outputs[:2]),
        Const(0, extremes.outputs[0].dtype),
    ]


def _vectorized(definition: Definition) -> State:
    state = State([])
    plan = state.add(definition)
    loops.vectorize(state, loops.fuse(state, plan.loops))
    return state


def _without_tests(definition: Definition, one: Expr | None) -> Definition:
    """AMD's adders also take the minima, so sums move to its multipliers as `a * one + b`.

    That is exact. LLVM would undo it if it knew what `one` holds.
    """
    assert definition.reduction is not None
    reduction = definition.reduction
    (term,), (combined,) = reduction.terms, reduction.monoid.combined
    if one is not None and is_op(term, "add"):
        term = make.op("muladd", term.args[0], one, term.args[1])
    name = "least" if is_op(combined, "min") else "greatest"
    monoid = replace(reduction.monoid, combined=(make.op(name, *combined.args),))
    return replace(definition, reduction=replace(reduction, monoid=monoid, terms=(term,)))
