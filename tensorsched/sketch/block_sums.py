"""Finds a product that is summed in blocks, each with its own scales. That takes two stages:

    D[i, j, b] += int32(A[i, b, k]) * int32(Q[j, b, k])
    C[i, j] += float32(D[i, j, b]) * R[i, b] * S[j, b]

They are scheduled as one product, in which each tile of `C` computes its part of `D` in registers,
one block at a time.
"""

from collections.abc import Set
from typing import NamedTuple

from tensorsched.ir.expr import Read, Var
from tensorsched.ir.walk import reads_in
from tensorsched.language.definition import Definition
from tensorsched.sketch.context import Context

# A block is not cut up for the caches, so it must be short.
_MOST_TERMS_IN_A_BLOCK = 1024


class BlockSums(NamedTuple):
    """The inner stage, and the outer stage's read of it."""

    number: int
    read: Read


def has_narrow_reads(stage: Definition) -> bool:
    reads = reads_in(stage.reduction.terms) if stage.reduction else []
    return any(x.dtype.bytes < 4 and not x.vars.isdisjoint(stage.reduce_axes) for x in reads)


def find_block_sums(context: Context, number: int) -> BlockSums | None:
    """A narrow product of which each result is read once, by one term of this reduction."""
    outer, state = context.definition(number), context.state
    if outer.reduction is None or all(axis.extent == 1 for axis in outer.reduce_axes):
        return None
    loops = {axis for axis in (*outer.axes, *outer.reduce_axes) if axis.extent != 1}
    terms_of_outer = loops.intersection(outer.reduce_axes)
    for source in context.producers(number):
        inner = context.definition(source)
        if len(inner.reduce_axes) != 1 or len(inner.outputs) > 1 or not has_narrow_reads(inner):
            continue
        (terms,), (sums,) = inner.reduce_axes, inner.outputs
        if terms in context.stretchy or terms.extent > _MOST_TERMS_IN_A_BLOCK:
            continue
        read, *others = (x for x in reads_in(outer.expressions) if x.buffer is sums)
        indices = [x for x in read.indices if x.lo != x.hi]
        is_once = not others and len(indices) == len(loops) and {*indices} == loops
        blocks = {x for x, at in zip(inner.axes, read.indices, strict=True) if at in terms_of_outer}
        is_private = context.can_attach(source) and state.consumers(source) == [number]
        if is_once and is_private and _multiplies_blocks(inner, blocks):
            return BlockSums(source, read)
    return None


def _multiplies_blocks(inner: Definition, blocks: Set[Var]) -> bool:
    """Whether both operands have a part for each block, and one is reused along another axis."""
    assert inner.reduction is not None
    reads = [x for x in reads_in(inner.reduction.terms) if not x.vars.isdisjoint(inner.reduce_axes)]
    is_reused = any(x.extent != 1 and x not in read.vars for x in inner.axes for read in reads)
    return is_reused and all(blocks <= read.vars for read in reads)
