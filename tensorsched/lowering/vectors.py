"""Cuts a vectorized loop of any length into the target's own vectors.

A schedule may vectorize a loop of any extent, so that it suits every chip. With 8 lanes,

    for i in vectorized(24):
      C[i] = A[i] * 2.0

becomes

    for io in unrolled(3):
      for ii in vectorized(8):
        C[io * 8 + ii] = A[io * 8 + ii] * 2.0

This works on the plan, before any loop IR exists. An incomplete last vector is therefore the edge
of an ordinary split, and is masked like any other. A loop that is shorter than a vector gets the
next power of two as its lanes.

A loop of more than 16 vectors is not fully unrolled, and gets a serial loop outside. A tensorized
stage takes its instruction's lanes. If the target lacks the instruction or the loops do not fit it,
the instruction is dropped and plain vector code remains.
"""

from collections.abc import Mapping
from dataclasses import replace

from tensorsched.ir.expr import is_op
from tensorsched.ir.extents import ceil_div, most
from tensorsched.ir.stmt import LoopKind
from tensorsched.ir.types import INDEX
from tensorsched.ir.walk import postorder
from tensorsched.language.definition import Definition
from tensorsched.language.ranges import is_unbounded
from tensorsched.lowering.narrow_integers import narrow_integers
from tensorsched.schedule.custom_instruction import operands_in, runs_on, takes_short_groups
from tensorsched.schedule.plan import Loop, Plan
from tensorsched.target import Target

_MOST_UNROLLED_VECTORS = 16
# A long reduction keeps this many vectors of totals, which hides the latency of each addition.
_REDUCTION_VECTORS = 4


def lanes_for(definition: Definition, target: Target) -> int:
    """How many elements fit a register, for the widest type in the stage's innermost loop."""
    return target.vector_bytes // max(_element_sizes(definition, target.gpu is not None))


def _element_sizes(definition: Definition, on_gpu: bool) -> list[int]:
    reduction = definition.reduction
    exprs = reduction.terms if reduction else definition.results
    nodes = postorder(exprs if reduction or on_gpu else narrow_integers(exprs))
    # An index from data has 64 bits, but becomes an address with no more than it needs.
    positions = {x.args[0] for x in nodes if is_op(x, "clamp")}
    if any(map(is_unbounded, definition.reduce_axes)):  # Its range and its indices are scalars.
        positions = set(postorder(positions))
    least = 1 if on_gpu else 4  # A CPU computes 16-bit floats as float32.
    sizes = [
        max(node.dtype.bytes, least * node.dtype.is_float)
        for node in nodes
        if node.dtype is not INDEX and node.vars and (node.reads or node.dtype.is_float)
        if on_gpu or node not in positions
    ]
    return [*sizes, 4] if positions or not sizes else sizes


def fit_vectors(
    plan: Plan, extents: Mapping[Loop, int], target: Target
) -> tuple[Plan, Mapping[Loop, int]]:
    """In the new plan, the two innermost loops run over unrolled vectors and over their lanes."""
    loop, instruction = plan.vector_loop, plan.instruction
    if loop is None:
        return plan, extents
    size = most(extents[loop])
    lanes = min(lanes_for(plan.definition, target), 1 << (size - 1).bit_length())
    if instruction:
        terms = extents[plan.order[-2]]
        is_short = takes_short_groups(instruction) and most(terms) < instruction.group
        fits = size <= instruction.lanes and (terms == instruction.group or is_short)
        # A version is simplified for its sizes after it is scheduled, which may hide a range.
        fits = fits and operands_in(plan.definition, instruction) is not None
        usable = fits and instruction.lanes > 1 and runs_on(instruction, target)
        lanes, instruction = (instruction.lanes, instruction) if usable else (lanes, None)
    kinds: dict[Loop, LoopKind] = {each: k for each, k in plan.kinds.items() if each is not loop}
    plan, sizes = replace(plan, loops=plan.order, kinds={}, instruction=instruction), dict(extents)
    if size > lanes * _MOST_UNROLLED_VECTORS:
        step = lanes * (_REDUCTION_VECTORS if loop.is_reduction else 1)
        plan, outer, loop = plan.split(loop, step)
        sizes[outer], sizes[loop] = ceil_div(extents[plan.relations[-1].whole], step), step
    plan, vectors, lane = plan.split(loop, lanes)
    sizes[vectors], sizes[lane] = ceil_div(most(sizes[loop]), lanes), lanes
    return replace(plan, kinds={**kinds, vectors: "unrolled", lane: "vectorized"}), sizes
