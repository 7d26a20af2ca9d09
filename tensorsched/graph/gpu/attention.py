"""Brings attention that a model has written out into the form of `ops.attention`.

The GPU's rules compute that form in one pass. Between its softmax and its second product, a model
may reshape the weights, round them to 16 bits, or put zeros in the rows that see no key:

    p = e * reciprocal[i]
    q = float16(where(isnan(p), 0, p))
    y = sum(q[i, k] * v[k, j])              y = where(isnan(reciprocal[i]), 0,
                                                      sum(e[i, k] * v[k, j]) * reciprocal[i])

The weights are then not rounded. The pass leaves them alone if anything else reads them.
"""

from collections import Counter
from dataclasses import replace
from typing import NamedTuple

from tensorsched.graph.ir import Editor, Graph
from tensorsched.graph.passes.attention import sums_exponentials
from tensorsched.graph.structure import array_of, as_defined, operands_of, redirected
from tensorsched.ir import make
from tensorsched.ir.expr import Const, Expr, Read, is_op
from tensorsched.ir.walk import substitute
from tensorsched.language.definition import Array, Definition

_MOST_STEPS = 16  # This bounds the recursion.


class _Weight(NamedTuple):
    """`exponential * factor`, or 0 where the factor is NaN if it `hides_nan`."""

    exponential: Expr
    factor: Expr
    hides_nan: bool = False


def divide_after_the_product(graph: Graph) -> Graph:
    editor = Editor(graph)
    for old in graph.definitions:
        editor.current(old)
        operands = operands_of(old) or ()
        for weights, values in zip(operands, operands[::-1], strict=True):
            if late := _divided_late(graph, old, weights, values):
                editor.replace(old, redirected(late, editor.replacements).outputs)
                break
    return editor.finish()


def _divided_late(
    graph: Graph, stage: Definition, weights: Read, values: Read
) -> Definition | None:
    assert stage.reduction is not None
    between, (total,) = dict[Array, None](), stage.reduction.state
    found = _weight_in(weights, between, _MOST_STEPS)
    if found is None or found.factor.dtype is not total.dtype:
        return None
    readers = [stage, *filter(None, (array.producer for array in between))]
    uses = Counter(array for each in readers for array in each.inputs)
    if any(uses[x] != graph.uses[x] for x in between) or not found.factor.vars <= {*stage.axes}:
        return None
    term = make.op("mul", found.exponential, make.cast(values, total.dtype))
    scaled = make.op("mul", total, found.factor)
    if found.hides_nan:
        scaled = make.select(make.op("ne", *[found.factor] * 2), Const(0, total.dtype), scaled)
    results = substitute(stage.results, {total: scaled})
    kind = replace(stage.reduction, terms=(term,))
    return replace(stage, results=results, kind=kind).with_new_outputs()


def _weight_in(node: Expr, between: dict[Array, None], steps: int) -> _Weight | None:
    """Adds the arrays through which the weight passes to `between`."""
    if not steps or not node.dtype.is_float:
        return None
    if isinstance(node, Read) and as_defined(node) is not node:
        between[array_of(node)] = None
        return _weight_in(as_defined(node), between, steps - 1)
    if is_op(node, "cast"):
        return _weight_in(node.args[0], between, steps - 1)
    if is_op(node, "select") and _is_zero(node.args[1]):
        # One NaN among the exponentials reaches their sum, so a row has only NaNs or none.
        test, weight = as_defined(node.args[0]), _weight_in(node.args[2], between, steps - 1)
        if not weight or not is_op(test, "ne") or test.args[0] is not test.args[1]:
            return None
        between.update({array_of(x): None for x in node.args[:1] if isinstance(x, Read)})
        is_same = _weight_in(test.args[0], between, steps - 1) == weight
        return weight._replace(hides_nan=True) if is_same else None
    if not is_op(node, "mul", "div"):
        return None
    (exponential, other), one = node.args, Const(1, node.dtype)
    factor = make.op("div", one, other) if is_op(node, "div") else other
    quotient = as_defined(factor)
    is_reciprocal = is_op(quotient, "div") and quotient.args[0] is one
    is_softmax = is_reciprocal and sums_exponentials(quotient.args[1], exponential)
    return _Weight(exponential, factor) if is_softmax else None


def _is_zero(node: Expr) -> bool:
    while is_op(node, "cast") or as_defined(node) is not node:
        node = node.args[0] if is_op(node, "cast") else as_defined(node)
    return isinstance(node, Const) and node.value == 0
