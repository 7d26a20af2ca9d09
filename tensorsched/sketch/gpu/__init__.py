"""The rules for a GPU, in the order in which they apply."""

from collections.abc import Callable
from functools import partial

from tensorsched.errors import ScheduleError
from tensorsched.lowering.program import nest_for
from tensorsched.lowering.unroll import refuse_huge_unrolling
from tensorsched.sketch.gpu.fusion import schedule_attention, schedule_rows_together
from tensorsched.sketch.gpu.products import is_staged_operand, schedule_product
from tensorsched.sketch.gpu.spreading import schedule_plainly, schedule_transpose, split_reduction
from tensorsched.sketch.inlining import inline_stages
from tensorsched.sketch.work import Context, Work


def gpu_rules(context: Context) -> None:
    """A rule that uses shared memory gives way to the next if it does not suit, or does not fit."""
    stages = context.state.stages()
    inline_stages(context, {number for number in stages if is_staged_operand(context, number)})
    pending = context.state.stages()
    rank = {number: n for n, number in enumerate(pending)}
    while pending:
        number = pending.pop()
        if number in context.scheduled or number not in context.state.plans:
            continue
        if 0 in context.definition(number).shape:
            continue
        rules: list[Callable[[Work], bool]] = [schedule_product, schedule_transpose]
        if number in rank:
            if _attempt(context, number, schedule_attention):
                continue
            if (partials := split_reduction(context, number)) is not None:
                pending.append(partials)
            rules.insert(1, partial(schedule_rows_together, rank=rank))
        if not any(_attempt(context, number, rule) for rule in rules):
            schedule_plainly(Work(context, number))


class _Unsuited(Exception):
    pass


def _attempt(context: Context, number: int, rule: Callable[[Work], bool]) -> bool:
    before = set(context.scheduled)
    try:
        with context.state.all_or_nothing():
            if not rule(Work(context, number)):
                raise _Unsuited
            refuse_huge_unrolling(nest_for(context.state, number, context.target)[1])
    except (_Unsuited, ScheduleError):
        context.scheduled = before
        return False
    return True
