"""Cuts each vector loop, of any length, into the target's own vectors."""

from collections.abc import Mapping
from dataclasses import replace

from tensorsched.ir.stmt import LoopKind
from tensorsched.ir.types import INDEX
from tensorsched.ir.walk import postorder
from tensorsched.language.definition import Definition
from tensorsched.schedule.custom_instruction import runs_on
from tensorsched.schedule.plan import Loop, Plan
from tensorsched.target import Target

# A longer loop goes round, with enough vectors in each turn to hide a reduction's latency.
_MOST_UNROLLED_VECTORS = 16
_VECTORS_A_TURN = 4


def lanes_for(definition: Definition, target: Target) -> int:
    """As many as a register holds of the widest type in the stage's main work."""
    reduction = definition.reduction
    nodes = postorder(reduction.terms if reduction else definition.results)
    least = 1 if target.gpu else 4  # a CPU's lanes hold narrow floats as float32
    sizes = [
        max(node.dtype.bytes, least * node.dtype.is_float)
        for node in nodes
        if node.dtype is not INDEX and node.vars and (node.reads or node.dtype.is_float)
    ]
    return target.vector_bytes // max(sizes, default=4)


def fit_vectors(
    plan: Plan, extents: Mapping[Loop, int], target: Target
) -> tuple[Plan, Mapping[Loop, int]]:
    """Afterwards the two innermost loops count unrolled vectors and their lanes, a power of two."""
    loop, instruction = plan.vector_loop, plan.instruction
    if loop is None:
        return plan, extents
    size = extents[loop]
    lanes = min(lanes_for(plan.definition, target), 1 << (size - 1).bit_length())
    if instruction:
        fits = size <= instruction.lanes and extents[plan.order[-2]] == instruction.group
        usable = fits and instruction.lanes > 1 and runs_on(instruction, target)
        lanes, instruction = (instruction.lanes, instruction) if usable else (lanes, None)
    kinds: dict[Loop, LoopKind] = {each: k for each, k in plan.kinds.items() if each is not loop}
    plan, sizes = replace(plan, loops=plan.order, kinds={}, instruction=instruction), dict(extents)
    if size > lanes * _MOST_UNROLLED_VECTORS:
        step = lanes * (_VECTORS_A_TURN if loop.is_reduction else 1)
        plan, turns, loop = plan.split(loop, step)
        sizes[turns], sizes[loop] = -(-size // step), step
    plan, vectors, lane = plan.split(loop, lanes)
    sizes[vectors], sizes[lane] = -(-sizes[loop] // lanes), lanes
    return replace(plan, kinds={**kinds, vectors: "unrolled", lane: "vectorized"}), sizes
