"""Splits a long reduction into partial reductions, and a second stage that combines them.

There are two reasons to. A reduction with few results has no spatial loop to give to the threads,
and a very long float sum loses accuracy. For the sum of 2**20 numbers on 4 threads:

    for k in range(1048576):           for ko in parallel(32):
      y += x[k]                          for ki in range(32768):
                                           y.partial[ko] += x[ko * 32768 + ki]
                                       for ko in range(32):
                                         y += y.partial[ko]

Both stages then go through the other rules. Only one reduction axis is split, and only once. A
stage that already has the largest rank allowed cannot get the extra axis, and stays whole. A
reduction down columns is split by `column_reductions.py`.
"""

import math

from tensorsched import limits
from tensorsched.ir.walk import reads_in
from tensorsched.lowering import costs
from tensorsched.lowering.vectors import lanes_for
from tensorsched.sketch.column_reductions import find_columns, split_columns
from tensorsched.sketch.context import Context

# One stage sums in two levels, blocks of terms and then those blocks, so it is accurate up to here.
MAX_TERMS = limits.TERMS_IN_A_TOTAL**2

# These are hand-set estimates.
# A smaller reduction does not repay the threads and the second stage.
_MIN_CYCLES, _MIN_TERMS = 32_000, 1024
# With fewer results than this for each thread, the results alone balance the load badly.
_FEW_RESULTS = 4
# So do up to this many vectors of results, if there are `_TERMS_PER_RESULT` times as many terms.
_FEW_VECTORS, _TERMS_PER_RESULT = 16, 64
_PARTS_PER_THREAD = 8
# A contraction is also split if both operands are this many times a result for each thread.
_OPERAND_PER_PARTS = 4
# Parts are a multiple of this many vectors long, so that their unrolled loops have no remainder.
_VECTORS_PER_STEP = 8


def split_reduction(context: Context, number: int) -> int | None:
    """Split the stage if that pays, and then give the new stage of partial results."""
    definition, threads = context.definition(number), context.target.threads
    results = math.prod(definition.shape)
    terms = costs.points(definition) // results
    lanes = lanes_for(definition, context.target)
    parts = costs.ceil_div(terms, MAX_TERMS)
    if columns := find_columns(context, definition):
        return split_columns(context, number, columns, parts)
    has_few_results = results < _FEW_RESULTS * threads or (
        results <= _FEW_VECTORS * lanes * threads and terms >= _TERMS_PER_RESULT * results
    )
    # Tasks that divide a small result would each read and pack the whole of a large operand.
    sizes = sorted(read.buffer.bytes for read in reads_in(definition.kind.expressions))
    partial_bytes = _OPERAND_PER_PARTS * threads * definition.outputs[0].bytes
    is_deep = (
        len(sizes) == 2
        and results > lanes
        and sizes[0] > max(context.target.l2_bytes, partial_bytes)
    )
    could_pay = threads > 1 and (has_few_results or is_deep) and terms >= _MIN_TERMS
    if could_pay and costs.cycles(definition, lanes) > _MIN_CYCLES:
        options = [threads * n for n in (1, 2, _PARTS_PER_THREAD, 32)]
        options += [1] * is_deep
        parts = max(parts, context.knob(number, "parts", options, threads * _PARTS_PER_THREAD))
    return factor_out(context, number, parts, _VECTORS_PER_STEP * lanes)


def factor_out(
    context: Context, number: int, parts: int, multiple: int, leading: bool = False
) -> int | None:
    """Apply `rfactor` to make about `parts` partial results, and give their stage.

    It splits the first axis that is long enough, or else the longest. If that is the innermost, the
    parts are rounded up to a multiple of `multiple`, unless they are shorter than that. The parts
    are the new stage's last axis, or its `leading` one.
    """
    definition = context.definition(number)
    if parts == 1 or len(definition.shape) == limits.RANK:
        return None
    stage, axes = context.stage(number), list(definition.reduce_axes)
    at = next((n for n, axis in enumerate(axes) if axis.extent >= parts), None)
    at = max(range(len(axes)), key=lambda n: axes[n].extent) if at is None else at
    size = costs.ceil_div(axes[at].extent, parts)
    if at == len(axes) - 1 and size > multiple:
        size += -size % multiple
    outer, _ = stage.split(stage.reduce_axes[at], size)
    partial = context.schedule[
        context.schedule.rfactor(stage, [outer] if leading else outer)
    ]._number
    context.inherit(partial, definition)
    return partial
