"""Removes the checks of indices that are constants, and that are all in range.

A call must wait for the GPU to hear of a bad index, which one with no checks need not do. Resizing
an image has such indices, and so have the masks of many transformers.
"""

from tensorsched.graph.ir import Graph
from tensorsched.graph.structure import can_fault, changed, values_of
from tensorsched.ir.expr import Expr, is_op
from tensorsched.ir.walk import postorder
from tensorsched.language.definition import Definition

# The NumPy evaluator, which is slow, may look at this many indices. The limit is set by hand.
_MOST_INDICES = 1 << 20


def drop_needless_checks(graph: Graph) -> Graph:
    return graph.rewritten(lambda stage: _unchecked(stage).outputs if can_fault(stage) else None)


def _unchecked(stage: Definition) -> Definition:
    def rule(node: Expr) -> Expr:
        if not is_op(node, "checked"):
            return node
        value, position, size, _ = node.args
        if any(is_op(each, "checked") for each in postorder([position])):
            return node
        found = values_of(position, stage.variables, _MOST_INDICES)
        is_inside = found is not None and ((-size.lo <= found) & (found < size.lo)).all()
        return value if is_inside else node

    return changed(stage, rule)
