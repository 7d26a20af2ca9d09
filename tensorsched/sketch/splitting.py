"""Long reductions with few results become partial ones, for threads and for accuracy."""

import math

from tensorsched import limits
from tensorsched.lowering.vectors import lanes_for
from tensorsched.sketch import costs
from tensorsched.sketch.work import Context

# A total takes only so many terms, and then a second total only so many of those.
MOST_TERMS = limits.TERMS_IN_A_TOTAL**2
_WORTH_THREADS = 32_000  # cycles
_PARTS_A_THREAD = 8


def split_reduction(context: Context, number: int) -> int | None:
    """The stage of partial results, if one was added."""
    definition, threads = context.definition(number), context.target.threads
    results = math.prod(definition.shape)
    terms = costs.points(definition) // results
    lanes = lanes_for(definition, context.target)
    parts = costs.ceil_div(terms, MOST_TERMS)
    few = results < 4 * threads or (results <= 16 * lanes * threads and terms >= 64 * results)
    if threads > 1 and few and terms >= 1024 and costs.cycles(definition, lanes) > _WORTH_THREADS:
        options = [threads * n for n in (1, 2, _PARTS_A_THREAD, 32)]
        parts = max(parts, context.knob(number, "parts", options, threads * _PARTS_A_THREAD))
    return factor_out(context, number, parts, 8 * lanes)


def factor_out(context: Context, number: int, parts: int, granule: int) -> int | None:
    """Along the last axis, long parts are multiples of `granule`."""
    definition = context.definition(number)
    if parts == 1 or len(definition.shape) == limits.RANK:
        return None
    stage, axes = context.stage(number), list(definition.reduce_axes)
    at = next((n for n, axis in enumerate(axes) if axis.extent >= parts), None)
    at = max(range(len(axes)), key=lambda n: axes[n].extent) if at is None else at
    size = costs.ceil_div(axes[at].extent, parts)
    if at == len(axes) - 1 and size > granule:
        size += -size % granule
    outer, _ = stage.split(stage.reduce_axes[at], size)
    return context.schedule[context.schedule.rfactor(stage, outer)]._number
