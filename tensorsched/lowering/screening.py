"""Screens the operands of a min-plus product, or the like, so that it can skip its tests for NaN.

Our `min` and `max` pass a NaN on. x86's instructions do not, and the extra test doubles the work.
But whether `a + b` can be NaN follows from the least and greatest elements of the two operands, and
finding those takes far less time than the product. So the nest is emitted twice. In outline,

    total = min(total, A[i, k] + B[k, j])

becomes

    find the least and the greatest element of A, and of B
    if no sum of those extremes or of zero is NaN:
      total = least(total, A[i, k] + B[k, j])
    else:
      total = min(total, A[i, k] + B[k, j])

where `least` is the bare instruction.

This is done only on x86, and for at most one stage of a nest. That stage must reduce by `min` or
`max`, in float32 or float64. Its term must be one add, sub, mul, min or max, perhaps under `abs` or
`neg`, of elements of two tensors from outside the nest, or of padded copies of them. If the stage
uses each element only a few times, the extra pass would not pay, and it is left alone.
"""

import itertools
import math
from collections.abc import Callable, Mapping
from dataclasses import replace

from tensorsched.ir import make
from tensorsched.ir.expr import Const, Expr, Monoid, Read, Var, is_op
from tensorsched.ir.extents import typical
from tensorsched.ir.stmt import Stmt, block, when
from tensorsched.language.definition import Array, Definition
from tensorsched.language.kinds import Reduction
from tensorsched.schedule import loops
from tensorsched.schedule.regions import Geometry
from tensorsched.schedule.state import State
from tensorsched.target import Target

# Each element must be used this many times, so that one more pass over it costs little.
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
    if not is_simple or typical(points) < _LEAST_REUSE * typical(sum(x.size for x in sources)):
        return None, []
    return term, sources


def _source(expr: Expr, made: Mapping[Array, Definition]) -> Array | None:
    """The tensor from outside the nest of which `expr` is an element, unless it is zero padding."""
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
    """A stage with three results: the least and the greatest of `array`'s elements and zero, and
    the number 1, which `_without_tests` needs to have in memory."""
    left, right, state = (tuple(Var(n, 1, array.dtype) for n in ("low", "high")) for _ in range(3))
    combined = make.op("min", left[0], right[0]), make.op("max", left[1], right[1])
    monoid = Monoid(left, right, combined, (Const(0, array.dtype),) * 2)
    axes = tuple(Var(f"i{n}", size) for n, size in enumerate(array.shape))
    reduction = Reduction(monoid, axes, (Read(array, axes),) * 2, state)
    results = (*state, Const(1, array.dtype))
    return Definition(f"{array.name}.range", (), results, kind=reduction).with_new_outputs()


def _critical_values(extremes: Definition) -> list[Expr]:
    """The values to try. A result is NaN only for a NaN, two infinities, or infinity times zero."""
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
    """The same reduction with `least` or `greatest`.

    On AMD's chips, minima and additions compete for the same ports. Given `one`, a sum is written
    as `a * one + b`, which is exact and runs on the multipliers. `one` is read from memory, since
    LLVM would simplify a literal away.
    """
    assert definition.reduction is not None
    reduction = definition.reduction
    (term,), (combined,) = reduction.terms, reduction.monoid.combined
    if one is not None and is_op(term, "add"):
        term = make.op("muladd", term.args[0], one, term.args[1])
    name = "least" if is_op(combined, "min") else "greatest"
    monoid = replace(reduction.monoid, combined=(make.op(name, *combined.args),))
    return replace(definition, kind=replace(reduction, monoid=monoid, terms=(term,)))
