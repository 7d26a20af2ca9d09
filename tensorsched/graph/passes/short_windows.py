"""Fills a short window of bytes up to a multiple of four, with weights of zero.

A dot-product instruction takes four neighbouring bytes in one load. In the first layer of a
network those are a window's taps along a row, and three of them would take several loads:

    y[w, c] = sum(x[w + k] * f[c, k] for k < 3)       y[w, c] = sum(x2[w + k] * f2[c, k] for k < 4)

Here `x2` and `f2` have one more element at the end of each row. It is 0, so no result changes.
"""

from collections.abc import Sequence
from dataclasses import replace

from tensorsched.graph.ir import Graph
from tensorsched.graph.structure import array_of, can_fault, declared, operands_of
from tensorsched.ir import index, make
from tensorsched.ir.expr import Const, Expr, Read, Var
from tensorsched.ir.walk import replace_nodes, substitute
from tensorsched.language.definition import Array, Definition
from tensorsched.language.kinds import Reduction
from tensorsched.sketch.groups import is_contraction

_GROUP = 4
# In a longer window, the one short group is a small part of the work.
_EXTENTS = 3, 5, 6, 7, 9, 10, 11


def fill_windows(graph: Graph) -> Graph:
    return graph.rewritten(_filled)


def _filled(stage: Definition) -> Sequence[Array] | None:
    operands = operands_of(stage)
    if not operands or any(x.dtype.bits != 8 for x in operands) or can_fault(stage):
        return None
    assert stage.reduction is not None
    *outer, tap = stage.reduce_axes
    if not stage.expressions[0].dtype.is_integer or tap.extent not in _EXTENTS:
        return None
    for image, filters in operands, operands[::-1]:
        is_window = index.stride(image.indices[-1], tap) == 1 and image.indices[-1] is not tap
        has_own_axis = [x for x in filters.indices if tap in x.vars] == [tap]
        if is_window and has_own_axis and is_contraction(stage):
            if any(tap in x.vars for x in image.indices[:-1]):
                return None
            more, along = -tap.extent % _GROUP, filters.indices.index(tap)
            longer: dict[Expr, Expr] = {
                image: _extended(image, len(image.indices) - 1, image.buffer.shape[-1], more),
                filters: _extended(filters, along, tap.extent, more),
            }
            whole = Var(tap.name, tap.extent + more)
            terms = substitute(replace_nodes(stage.reduction.terms, longer), {tap: whole})
            kind: Reduction = replace(stage.reduction, axes=(*outer, whole), terms=terms)
            return replace(stage, kind=kind).with_new_outputs().outputs
    return None


def _extended(read: Read, axis: int, size: int, more: int) -> Read:
    """The same read of a copy that has zeros from `size` on along one axis."""
    array = array_of(read)

    def element(i: tuple[Var, ...]) -> Expr:
        return make.select(index.less(i[axis], size), Read(array, i), Const(0, array.dtype))

    shape = (*array.shape[:axis], size + more, *array.shape[axis + 1 :])
    return Read(declared(f"{array.name}.filled", shape, element), read.indices)
