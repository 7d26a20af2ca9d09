"""Constant folding: evaluates small operators of constants, and turns scalars into literals.

Large ones stay operators, which are compiled and run once, when the graph is loaded.
"""

from collections.abc import Sequence

from tensorsched.graph.ir import Graph
from tensorsched.graph.structure import array_of, can_fault, changed, data_of
from tensorsched.ir.expr import Const, Expr, Read
from tensorsched.language.definition import Array, Definition
from tensorsched.language.stages import Grid, compute_stage
from tensorsched.lowering import costs
from tensorsched.lowering.setup import is_better_inlined

# Folding uses the NumPy evaluator, which is slow. This limit is set by hand.
_MAX_POINTS = 2**16


def fold_constants(graph: Graph) -> Graph:
    return graph.rewritten(_folded)


def _folded(stage: Definition) -> Sequence[Array] | None:
    memory = data_of(stage.inputs)
    if len(memory) == len(stage.inputs) and _is_small(stage):
        try:
            values = compute_stage(stage, Grid.over(stage.axes), memory)
        except IndexError:  # The operator stays, so that a call raises the error.
            return None
        pairs = zip(stage.outputs, values, strict=True)
        return [Array(old.name, old.shape, old.dtype, data=data) for old, data in pairs]
    if any(array.size == 1 for array in memory) and not can_fault(stage):
        return changed(stage, _literal).outputs
    return None


def _is_small(stage: Definition) -> bool:
    if stage.sizes:
        return False
    is_small = max(costs.points(stage), stage.outputs[0].size) <= _MAX_POINTS
    return is_small and not is_better_inlined(stage)


def _literal(node: Expr) -> Expr:
    data = array_of(node).data if isinstance(node, Read) else None
    return Const(data.item(), node.dtype) if data is not None and data.size == 1 else node
