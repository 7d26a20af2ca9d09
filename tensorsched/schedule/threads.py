"""How a stage's bound loops share out a block's threads, and the rules that they must keep."""

import math
from collections.abc import Mapping

from tensorsched import limits
from tensorsched.errors import ScheduleError
from tensorsched.ir.expr import Var
from tensorsched.ir.printer import quote
from tensorsched.ir.stmt import BLOCK_INDICES, THREAD_INDICES
from tensorsched.schedule.custom_instruction import Instruction
from tensorsched.schedule.plan import Fuse, Loop, Plan
from tensorsched.schedule.products import product_in

WARP, WARP_ROWS = 32, 16


def thread_digits(plan: Plan, extents: Mapping[Loop, int]) -> dict[Loop, int]:
    """The loops that are bound to threads, fastest-varying first, and each one's thread count.

    For a reduction loop the count is rounded up to whole warps, or to a power of two within one
    warp, so that shuffles can combine the totals.
    """
    lanes = [loop for loop in reversed(plan.loops) if plan.kind(loop) == "lane"]
    bound = [loop for index in THREAD_INDICES for loop in plan.bound if plan.kind(loop) == index]
    digits = {loop: extents[loop] for loop in (*lanes, *bound)}
    for loop, size in digits.items():
        if loop.is_reduction:
            digits[loop] = size + -size % WARP if size > WARP else 1 << (size - 1).bit_length()
    return digits


def threads_of(instruction: Instruction | None) -> int:
    """How many threads run an instruction together. Each warp of them has 16 of its rows."""
    return WARP * max(instruction.rows // WARP_ROWS, 1) if instruction else WARP


def count_threads(plan: Plan, extents: Mapping[Loop, int]) -> int:
    """The number of threads that the stage uses. Refuses more than a block can have."""
    count = math.prod(thread_digits(plan, extents).values())
    if plan.uses_tensor_cores and "lane" not in plan.kinds.values():
        count *= threads_of(plan.instruction)
    if count > limits.BLOCK_THREADS:
        raise ScheduleError(
            f"{quote(plan.name)} would take {count:,} threads, and a block has at most "
            f"{limits.BLOCK_THREADS:,}. Split the loop, and bind only the inner part."
        )
    return count


def check_bindings(plan: Plan) -> None:
    if plan.computed_at is None:
        return
    name = quote(plan.name)
    if any(kind in BLOCK_INDICES for kind in plan.kinds.values()):
        raise ScheduleError(
            f"{name} cannot both be attached and have blocks of its own: blocks cannot see each "
            "other's work, so its readers would race with it. Bind it to threads only."
        )
    if not plan.is_shared and (plan.bound or plan.scope != "warp"):
        raise ScheduleError(
            f"{name} cannot both be attached and be spread over threads: each has its own copy, "
            'and would miss what the others compute. Call store_in("shared") first.'
            + ' To keep it in registers, call store_in("warp").'
            * (not plan.bound)
        )


def check_tile(plan: Plan, extents: Mapping[Loop, int]) -> None:
    """A stage on tensor cores must end in the loops of one small matrix product."""
    instruction, loops = plan.instruction, plan.loops[-3:]
    assert instruction is not None
    what = f"{quote(plan.name)} cannot use the instruction {quote(instruction.name)}"
    most = instruction.rows, instruction.lanes, instruction.group
    if (
        [loop.is_reduction for loop in loops] != [False, False, True]
        or any(x in plan.kinds or extents[x] > n for x, n in zip(loops, most, strict=True))
        or plan.vector_loop
        or any(loop.is_reduction for loop in plan.bound)
    ):
        raise ScheduleError(
            f"{what} unless its last three loops are plain ones over up to {most[0]} rows, "
            f"{most[1]} columns and {most[2]} terms, and no other is vectorized or a bound "
            "reduction. Split and reorder to get those loops."
        )
    product = product_in(plan.definition, instruction)
    if product and not product.oriented(*(axes_moved(plan, loop) for loop in loops[:2])):
        raise ScheduleError(
            f"{what}: one factor must stay the same along the rows, and the other along the "
            "columns, where a softmax's weights must too. Choose other loops for the tile."
        )


def axes_moved(plan: Plan, loop: Loop) -> set[Var]:
    found = {loop}
    for step in reversed(plan.relations):
        if isinstance(step, Fuse) and step.whole in found:
            found |= {step.outer, step.inner}
        elif not isinstance(step, Fuse) and found & {step.outer, step.inner}:
            found.add(step.whole)
    return {var for var, x in zip(plan.definition.axes, plan.axes, strict=True) if x in found}
