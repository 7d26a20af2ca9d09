"""The rules for a GPU, in the order in which they apply.

After inlining, each stage is offered to the rules that use shared memory: attention, contractions,
groups of row reductions, and transposes. Whether a schedule fits in shared memory is known only
once it is lowered, so each rule is tried and undone if it fails. A stage that none of them takes is
simply mapped to threads.
"""

from collections.abc import Callable
from functools import partial

from tensorsched.errors import ScheduleError
from tensorsched.language.ranges import is_unbounded
from tensorsched.lowering.program import nest_for
from tensorsched.lowering.unroll import refuse_huge_unrolling
from tensorsched.sketch.context import Context
from tensorsched.sketch.gpu.attention import schedule_attention, schedule_attention_in_registers
from tensorsched.sketch.gpu.block_tiles import is_staged_operand
from tensorsched.sketch.gpu.contractions import schedule_contraction
from tensorsched.sketch.gpu.fusion import schedule_row_group
from tensorsched.sketch.gpu.operands import inline_for_a_gpu
from tensorsched.sketch.gpu.tensor_cores import schedule_product
from tensorsched.sketch.gpu.thread_mapping import (
    cheap_source,
    map_to_threads,
    schedule_transpose,
    schedule_update,
    split_reduction,
)
from tensorsched.sketch.groups import is_contraction
from tensorsched.sketch.stage_loops import StageLoops

_Rule = Callable[[StageLoops], bool]
_FOR_ATTENTION: tuple[_Rule, ...] = (
    partial(schedule_attention_in_registers, on_hopper=True),
    schedule_attention_in_registers,
    schedule_attention,
)
_FOR_CONTRACTIONS: tuple[_Rule, ...] = (
    partial(schedule_product, on_hopper=True),
    schedule_product,
    schedule_contraction,
)


def gpu_rules(context: Context, only_groups: bool = False) -> None:
    """With `only_groups`, it is enough to know which stages share a kernel, and that is quicker."""
    stages = context.state.stages()
    inline_for_a_gpu(context, {number for number in stages if is_staged_operand(context, number)})
    pending = context.state.stages()
    rank = {number: n for n, number in enumerate(pending)}
    while pending:
        number = pending.pop()
        if number in context.scheduled or number not in context.state.plans:
            continue
        if 0 in context.definition(number).shape:
            continue
        if context.definition(number).update:
            schedule_update(StageLoops(context, number))
            continue
        rules = [*_FOR_CONTRACTIONS, schedule_transpose]
        if number in rank:
            if any(_attempt(context, number, rule) for rule in _FOR_ATTENTION):
                continue
            if only_groups and is_contraction(context.definition(number)):
                _take_in_cheap_operands(StageLoops(context, number))
                continue
            is_ragged = any(map(is_unbounded, context.definition(number).reduce_axes))
            if not is_ragged and (partials := split_reduction(context, number)) is not None:
                pending.append(partials)
            rules.insert(-1, partial(schedule_row_group, rank=rank))
        if not any(_attempt(context, number, rule) for rule in rules):
            map_to_threads(StageLoops(context, number))


def _take_in_cheap_operands(loops: StageLoops) -> None:
    """Every rule for a contraction computes them as it copies its tiles."""
    sources = [cheap_source(loops, array) for array in loops.definition.inputs]
    for source in (each for each in sources if each is not None):
        loops.context.stage(source).inline()


class _DoesNotApply(Exception):
    pass


def _attempt(context: Context, number: int, rule: _Rule) -> bool:
    """Apply a rule and lower its nest. If either fails, leave the schedule as it was."""
    before = set(context.scheduled)
    try:
        with context.state.all_or_nothing():
            if not rule(StageLoops(context, number)):
                raise _DoesNotApply
            refuse_huge_unrolling(nest_for(context.state, number, context.target)[1])
    except (_DoesNotApply, ScheduleError):
        context.scheduled = before
        return False
    return True
