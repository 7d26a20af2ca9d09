"""What an operator's index expressions tell about it, and small ways to change them."""

import math
import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence

import numpy as np

from tensorsched.ir import index
from tensorsched.ir.expr import Buffer, Expr, Read, Var, is_op
from tensorsched.ir.walk import postorder, reads_in, rewrite, substitute
from tensorsched.language.definition import Array, Definition, definitions_of
from tensorsched.language.elementwise import Values
from tensorsched.language.interpret import interpret
from tensorsched.language.kinds import Reduction
from tensorsched.language.reductions import monoid_of
from tensorsched.language.stages import Grid, compute_stage
from tensorsched.lowering import costs

# What `_points_behind` has found, so that asking for each operator of a graph takes linear time.
_POINTS = weakref.WeakKeyDictionary[Array, float]()


def changed(stage: Definition, rule: Callable[[Expr], Expr]) -> Definition:
    """Apply `rule` to every node of `stage`. Gives `stage` itself if nothing changes."""
    exprs = rewrite(stage.expressions, rule)
    if exprs == stage.expressions:
        return stage
    return stage.map_expressions(lambda _: exprs).with_new_outputs()


def redirected(stage: Definition, arrays: Mapping[Array, Array]) -> Definition:
    """`stage`, reading `arrays[a]` wherever it read `a`."""
    moved: dict[Buffer, Array] = {a: arrays[a] for a in stage.inputs if a in arrays}

    def rule(node: Expr) -> Expr:
        if isinstance(node, Read) and node.buffer in moved:
            return Read(moved[node.buffer], node.indices)
        return node

    if stage.update and stage.update.base in moved:
        stage = stage.with_base(moved[stage.update.base]).with_new_outputs()
    return changed(stage, rule) if moved else stage


def declared(name: str, shape: Sequence[int], element: Callable[[tuple[Var, ...]], Expr]) -> Array:
    """Declare an element-wise operator, and give its output."""
    axes = tuple(Var(f"i{n}", extent) for n, extent in enumerate(shape))
    return Definition(name, axes, (element(axes),)).with_new_outputs().outputs[0]


def stored(name: str, axes: Sequence[Var], element: Expr) -> Read:
    """`element` as a read of a new operator, which has those of `axes` that it uses."""
    used = tuple(axis for axis in axes if axis in element.vars)
    shape = [axis.extent for axis in used]
    array = declared(
        name, shape, lambda i: substitute([element], dict(zip(used, i, strict=True)))[0]
    )
    return Read(array, used)


def reduced(
    name: str, axes: Sequence[Var], term: Expr, over: Sequence[Var], combine: str = "add"
) -> Read:
    """Declare a reduction of `term` with these axes, and give its read at them."""
    own = {var: Var(var.name, var.extent, origin=var.origin) for var in (*axes, *over)}
    total, terms = Var("total", dtype=term.dtype), substitute([term], own)
    kind = Reduction(monoid_of(combine, term.dtype), tuple(own[x] for x in over), terms, (total,))
    stage = Definition(name, tuple(own[x] for x in axes), (total,), kind=kind)
    return Read(stage.with_new_outputs().outputs[0], tuple(axes))


def array_of(read: Read) -> Array:
    assert isinstance(read.buffer, Array)
    return read.buffer


def data_of(arrays: Iterable[Array]) -> dict[Buffer, Values]:
    """The contents of those that are constants."""
    return {array: array.data for array in arrays if array.data is not None}


def is_elementwise(stage: Definition) -> bool:
    return stage.is_map


def can_fault(stage: Definition) -> bool:
    """Whether an index comes from data, and so may be out of range."""
    return any(is_op(node, "checked") for node in postorder(stage.expressions))


def as_defined(node: Expr) -> Expr:
    """If `node` reads an element-wise operator, that operator's expression there, else `node`."""
    if isinstance(node, Read):
        source = array_of(node).producer
        if source and is_elementwise(source) and not can_fault(source):
            result = source.results[source.outputs.index(node.buffer)]
            return substitute([result], dict(zip(source.axes, node.indices, strict=True)))[0]
    return node


def is_sum(stage: Definition) -> bool:
    """Whether `stage` adds up one term, from zero."""
    if stage.reduction is None or len(stage.reduction.terms) > 1:
        return False
    monoid = stage.reduction.monoid
    (combined,) = monoid.combined
    return is_op(combined, "add") and {*combined.args} == {*monoid.left, *monoid.right}


def factors_of(stage: Definition) -> tuple[Read, Read] | None:
    """The two reads, if `stage` sums their products."""
    if not is_sum(stage) or not is_op(term := stage.expressions[0], "mul"):
        return None
    left, right = term.args
    return (left, right) if isinstance(left, Read) and isinstance(right, Read) else None


def operands_of(stage: Definition) -> tuple[Read, Read] | None:
    """As `factors_of`, but each read may be converted first, as integers and 16-bit floats are."""
    if not is_sum(stage) or not is_op(term := stage.expressions[0], "mul"):
        return None
    left, right = (x.args[0] if is_op(x, "cast") else x for x in term.args)
    return (left, right) if isinstance(left, Read) and isinstance(right, Read) else None


def values_of(expr: Expr, axes: Sequence[Var], most: int) -> Values | None:
    """An expression of constants, with a dimension for each of `axes`, which is 1 if unused.

    None if it depends on anything else, or if it or an operator behind it has over `most` points.
    """
    used = [axis for axis in axes if axis in expr.vars]
    if expr.sizes or not expr.vars <= set(axes) or math.prod(x.extent for x in used) > most:
        return None
    sources = [array_of(read) for read in reads_in([expr])]
    if any(_points_behind(array) > most for array in sources):
        return None
    stages = definitions_of(sources)
    memory = data_of([*sources, *(array for stage in stages for array in stage.inputs)])
    for stage in stages:
        found = compute_stage(stage, Grid.over(stage.axes), memory)
        memory.update(zip(stage.outputs, found, strict=True))
    shape = [axis.extent if axis in used else 1 for axis in axes]
    places = dict(zip(used, np.ix_(*(range(axis.extent) for axis in used)), strict=True))
    (values,) = interpret([expr], places, memory)
    return np.broadcast_to(values, [axis.extent for axis in used]).reshape(shape)


def _points_behind(array: Array) -> float:
    """The most points of an operator that leads to it. It is infinite unless all are constant."""

    def of(each: Array) -> float:
        return _POINTS[each] if each.producer else math.inf if each.data is None else 0

    for stage in definitions_of([array], given=_POINTS):
        own = math.inf if stage.sizes or can_fault(stage) else costs.points(stage)
        _POINTS.update(dict.fromkeys(stage.outputs, max([own, *map(of, stage.inputs)])))
    return of(array)


def is_depthwise(stage: Definition, weights: Read, activation: Read) -> bool:
    """Whether each column of the weights meets activations of its own, so that none is reused."""
    columns = [axis for axis in stage.axes if axis in weights.vars]
    return all(any(index.stride(x, axis) for x in activation.indices) for axis in columns)
