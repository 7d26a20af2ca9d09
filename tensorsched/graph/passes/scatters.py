"""Adds a scatter straight into the array that its result is added to.

The gradient of an embedding table is a scatter into zeros, and a step of descent then visits the
whole table. Afterwards it visits only the rows that were read, and can do so in place:

    g = update(zeros, rows, values, "add")
    y = w - rate * g                            y = update(w, rows, -(rate * values), "add")

Values that meet in one element are then rounded in another order. If `rate` is infinite or NaN, its
product with the zeros is NaN. One more update, which otherwise writes nothing, spreads that.
"""

import math
from collections.abc import Callable
from dataclasses import replace

from tensorsched.graph.ir import Editor, Graph
from tensorsched.graph.structure import array_of, redirected
from tensorsched.ir import make
from tensorsched.ir.expr import Const, Expr, Read, Var, is_op
from tensorsched.ir.extents import typical
from tensorsched.ir.types import FLOAT32, FLOAT64
from tensorsched.ir.walk import postorder
from tensorsched.language.definition import Array, Definition
from tensorsched.language.kinds import Update
from tensorsched.language.overlaps import is_in_step
from tensorsched.language.reductions import monoid_of

# In a narrower type, the array could swallow each small value that their sum would change.
_WIDE = FLOAT32, FLOAT64
_MOST_FACTORS = 12  # This bounds the recursion.
# An update that adds, and what must be done to each of its values.
_Scatter = tuple[Definition, Callable[[Expr], Expr]]


def add_in_place(graph: Graph) -> Graph:
    editor = Editor(graph)
    for old in graph.definitions:
        editor.current(old)
        if (found := _sum_of(graph, old)) is None:
            continue
        total = editor.replacements.get(found[0], found[0])
        for scatter, scaled in found[1]:
            stage = redirected(
                replace(scatter, results=(scaled(*scatter.results),)), editor.replacements
            )
            (total,) = stage.with_base(total).with_new_outputs().outputs
        if not _is_surely_zero(scaled_zero := scaled(Const(0, total.dtype))):
            stage = redirected(_spreading(scaled_zero, total), editor.replacements)
            (total,) = stage.with_base(total).with_new_outputs().outputs
        editor.replace(old, [total])
    return editor.finish()


def _is_surely_zero(node: Expr) -> bool:
    """Whether it is a product of 0 and of constants that leave it so."""
    others = [x for x in postorder([node]) if not is_op(x, "neg", "mul", "div")]
    is_finite = all(isinstance(x, Const) and math.isfinite(x.value) for x in others)
    divisors = (x.args[1] for x in postorder([node]) if is_op(x, "div"))
    return is_finite and all(isinstance(x, Const) and x.value for x in divisors)


def _spreading(value: Expr, base: Array) -> Definition:
    """An update that writes a scalar to every element if it is NaN."""
    axes = tuple(Var(f"i{n}", extent) for n, extent in enumerate(base.shape))
    kind = Update(base, make.op("ne", value, value), axes, None)
    return Definition(f"{base.name}.nan", axes, (value,), kind=kind)


def _sum_of(graph: Graph, stage: Definition) -> tuple[Array, list[_Scatter]] | None:
    """If the stage adds scatters into zeros to an array, that array and those scatters."""
    result, *others = stage.results
    if others or not stage.is_map or not is_op(result, "add", "sub") or result.dtype not in _WIDE:
        return None
    for dense, sparse in (result.args, result.args[::-1])[: 1 + is_op(result, "add")]:
        if (base := _whole(dense, stage)) and (scatters := _scatters(graph, sparse, stage)):
            sign = _negated if is_op(result, "sub") else _same
            return base, [(x, _composed(sign, scaled)) for x, scaled in scatters]
    return None


def _whole(node: Expr, stage: Definition) -> Array | None:
    """The array that a map reads at its own element."""
    if (
        not isinstance(node, Read)
        or node.buffer.shape != stage.shape
        or not is_in_step(node, stage)
    ):
        return None
    return array_of(node)


def _scatters(graph: Graph, node: Expr, stage: Definition, depth: int = 0) -> list[_Scatter]:
    """Those whose sum is `node`, an expression of a map. There are none if it is anything else."""
    if depth > _MOST_FACTORS:
        return []
    if is_op(node, "neg") or (is_op(node, "mul", "div") and not node.args[1].vars):
        operand = node.args[0]
    elif is_op(node, "mul") and not node.args[0].vars:
        operand = node.args[1]
    else:
        array = _whole(node, stage)
        return _scatters_in(graph, array, depth) if array and graph.uses[array] == 1 else []

    def scaled(value: Expr) -> Expr:
        return make.rebuild(node, tuple(value if x is operand else x for x in node.args))

    return [
        (x, _composed(scaled, inner)) for x, inner in _scatters(graph, operand, stage, depth + 1)
    ]


def _scatters_in(graph: Graph, array: Array, depth: int) -> list[_Scatter]:
    stage, found = array.producer, list[_Scatter]()
    if stage and stage.is_map and not stage.results[1:]:
        return _scatters(graph, stage.results[0], stage, depth + 1)
    while stage and stage.update and stage.update.monoid is monoid_of("add", array.dtype):
        if graph.uses[stage.outputs[0]] > 1:
            return []
        found.insert(0, (stage, _same))
        stage = getattr(stage.update.base, "producer", None)
    is_on_zeros = stage and stage.is_map and stage.results == (Const(0, array.dtype),)
    # Many values in each element, as in a histogram, are added more accurately among themselves.
    points = sum(typical(math.prod(each.shape)) for each, _ in found)
    return found if is_on_zeros and points <= typical(array.size) else []


def _same(value: Expr) -> Expr:
    return value


def _negated(value: Expr) -> Expr:
    return make.op("neg", value)


def _composed(
    outer: Callable[[Expr], Expr], inner: Callable[[Expr], Expr]
) -> Callable[[Expr], Expr]:
    return lambda value: outer(inner(value))
