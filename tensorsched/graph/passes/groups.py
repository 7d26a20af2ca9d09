"""Splits the channel axis of a grouped convolution into a group and a channel within it.

It is then a batch of ordinary contractions, whose weights can be packed and whose tiles need not
divide a group. With groups of 8 results, and without the spatial axes:

    y[c] = sum(x[c // 8 * 8 + k] * w[c, k])       t[g, m] = sum(x[g * 8 + k] * w2[g, m, k])
                                                  y[c] = t[c // 8, c % 8]

Here `w2` is a reshape of `w`. Very small groups, as in a depthwise convolution, are left alone.
"""

from collections.abc import Sequence
from dataclasses import replace

from tensorsched import limits
from tensorsched.graph.ir import Graph
from tensorsched.graph.structure import array_of, can_fault, declared, operands_of
from tensorsched.ir import index
from tensorsched.ir.expr import Expr, Read, Var, is_op
from tensorsched.ir.walk import postorder, rewrite, substitute
from tensorsched.language.definition import Array, Definition

# A smaller group does not fill a vector, so it is better to vectorize across the groups.
_MIN_GROUP_SIZE = 4


def split_groups(graph: Graph) -> Graph:
    return graph.rewritten(_split)


def _split(stage: Definition) -> Sequence[Array] | None:
    factors = operands_of(stage)
    if not factors or can_fault(stage) or any(len(r.indices) >= limits.RANK for r in factors):
        return None
    for node in postorder(factors):
        if is_op(node, "floordiv") and node.args[0] in stage.axes:
            at, size = stage.axes.index(node.args[0]), node.args[1].lo
            fits = size >= _MIN_GROUP_SIZE and stage.shape[at] % size == 0
            if fits and len(stage.shape) < limits.RANK:
                return _split_at(stage, at, size)
    return None


def _split_at(stage: Definition, at: int, size: int) -> list[Array]:
    axis = stage.axes[at]
    group, member = Var("group", axis.extent // size), Var(axis.name, size)

    def joined(positions: Sequence[Expr], n: int) -> tuple[Expr, ...]:
        whole = index.add(index.mul(positions[n], size), positions[n + 1])
        return *positions[:n], whole, *positions[n + 2 :]

    def regrouped(node: Expr) -> Expr:
        """Split the weights' axis too: they can be packed if `member` alone is an index."""
        if not isinstance(node, Read) or node.indices.count(axis) != 1:
            return node
        n, source = node.indices.index(axis), array_of(node)
        if source.shape[n] != axis.extent:
            return node
        shape = (*source.shape[:n], group.extent, size, *source.shape[n + 1 :])
        view = declared(source.name, shape, lambda i: Read(source, joined(i, n)))
        return Read(view, (*node.indices[:n], group, member, *node.indices[n + 1 :]))

    (whole,) = joined([group, member], 0)
    split = stage.map_expressions(
        lambda exprs: substitute(rewrite(exprs, regrouped), {axis: whole})
    )
    axes = (*stage.axes[:at], group, member, *stage.axes[at + 1 :])

    def merged(array: Array) -> Array:
        def element(i: tuple[Var, ...]) -> Expr:
            parts = index.floordiv(i[at], size), index.mod(i[at], size)
            return Read(array, (*i[:at], *parts, *i[at + 1 :]))

        return declared(stage.name, stage.shape, element)

    return [*map(merged, replace(split, axes=axes).with_new_outputs().outputs)]
