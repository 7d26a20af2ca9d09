"""Puts several reductions in one GPU kernel, with their intermediate results in shared memory.

Row groups. A block takes a few rows through every stage of a group that `groups.py` has found. For
a softmax of 1024 rows of 512, four kernels become one:

    m[1024] = max of each row of x         for piece in blockIdx.x(512):
    e[1024, 512] = exp(x - m)                m: shared [2] = ...
    r[1024] = 1 / sum of each row of e       e: shared [2, 512] = ...
    y[1024, 512] = e * r                     r: shared [2] = ...
                                             2 rows of y = ...

If the rows do not fit in shared memory, the element-wise members are inlined and computed again.
The rule gives up on a few very long rows, which are better split among several blocks.

Attention. As in FlashAttention, a block takes a tile of queries through the keys, a piece at a
time, and rescales its totals whenever the maximum grows. The matrix of scores is never stored. This
needs the form that `online_softmax` accepts, with the division after the weighted sum.
"""

import math
from collections.abc import Mapping

from tensorsched.lowering import costs
from tensorsched.schedule import Axis
from tensorsched.schedule.online import find_softmax
from tensorsched.schedule.threads import WARP
from tensorsched.sketch.gpu.contractions import divisor_near, schedule_contraction
from tensorsched.sketch.gpu.thread_mapping import (
    MIN_TEAM,
    THREADS,
    bind_blocks,
    can_stage,
    map_to_threads,
    multiprocessors,
    stage_in_shared,
)
from tensorsched.sketch.groups import grow_group, is_contraction
from tensorsched.sketch.stage_loops import StageLoops, size_of, varies_with

# These are hand-set estimates.
_ELEMENTS_PER_THREAD = 8
# If a block kept more in shared memory, too few blocks would fit on a multiprocessor.
_MAX_KEPT_BYTES = 32 << 10
# A row up to the first length gets a block of half the usual size. One beyond the second is worth
# several blocks, if there are multiprocessors to spare.
_SHORT_ROW, _LONG_ROW = 1024, 1 << 15
# With more shared memory than this, attention takes 64 keys at a time by default, and not 32.
_LARGE_SHARED_BYTES = 96 << 10
# The most columns of the values that one block computes.
_MAX_VALUE_COLUMNS = 128


def _attach_in_shared(consumer: StageLoops, number: int, at: Axis) -> StageLoops:
    stage = consumer.context.stage(number)
    stage.store_in("shared")
    stage.compute_at(consumer.stage, at)
    return StageLoops(consumer.context, number)


def schedule_row_group(anchor: StageLoops, rank: Mapping[int, int]) -> bool:
    """Each block takes a few rows through every stage, as for a softmax or a layer norm."""
    context = anchor.context
    group = grow_group(context, anchor.number, rank, contractions=False)
    members = {number: context.definition(number) for number in group.members}
    if is_contraction(anchor.definition) or not any(each.reduction for each in members.values()):
        return False
    shared = [dim for dim in anchor.spatial if dim.vars[0] in group.shared]
    count = size_of(shared)
    length = max(map(costs.points, [anchor.definition, *members.values()])) // count
    if length > _LONG_ROW and count < multiprocessors(context):
        return False
    threads = anchor.knob(
        "block", [64, 128, 256, 512], THREADS // 2 if length <= _SHORT_ROW else THREADS
    )
    # If the rows are interleaved in memory, a block needs enough of them to read whole sectors.
    least = MIN_TEAM if shared[-1] is anchor.spatial[-1] else 1
    rows = max(costs.floor_power_of_two(threads * _ELEMENTS_PER_THREAD // max(length, 1)), least)
    rows = anchor.knob("piece", costs.around(rows, least, max(count, least), 1), rows)
    pieces, inside = anchor.strip_mine(shared, rows, least)
    anchor.keep_inner_parts(shared, inside)
    blocks, anchor.is_root = bind_blocks(anchor, pieces), False

    kept = sum(array.bytes for each in members.values() for array in each.outputs) * rows // count
    for number, member in members.items():
        if kept > _MAX_KEPT_BYTES and member.is_map:
            context.stage(number).inline()
    map_to_threads(anchor, threads)
    for number in members:
        if number in context.state.plans:
            map_to_threads(_attach_in_shared(anchor, number, blocks), threads)
    return True


def schedule_attention(loops: StageLoops) -> bool:
    """A block takes a tile of queries through the keys, a piece at a time, by online softmax."""
    context, state = loops.context, loops.context.state
    sources = [n for n in context.producers(loops.number) if context.can_attach(n)]
    found = [(n, each) for n in sources if (each := find_softmax(state, n))]
    if not found or found[0][1].mixed != loops.number or len(loops.spatial) < 2:
        return False
    # A model may store the result in any order of axes, as with its heads inside its tokens.
    source, softmax = found[0]
    *batch, queries, width = sorted(
        loops.spatial,
        key=lambda x: (not varies_with(softmax.weight, x), softmax.factor.vars.isdisjoint(x.vars)),
    )
    if varies_with(softmax.weight, width) or not varies_with(softmax.weight, queries):
        return False
    assert loops.target.gpu is not None
    default = 64 if loops.target.gpu.shared_bytes > _LARGE_SHARED_BYTES else 32
    keys = loops.knob("keys", [0, 16, 32, 64], default)  # 0 switches this rule off.
    if not keys:
        return False
    made = context.stage(source).online_softmax(keys)
    maxima, weights, sums, weighted_sums = (context.schedule[each]._number for each in made)

    height = min(loops.knob("queries", [16, 32, 64], 64), costs.floor_power_of_two(queries.extent))
    query_tiles, queries = loops.split(queries, height)
    width_tiles, width = loops.split(width, _MAX_VALUE_COLUMNS)
    bind_blocks(loops, [*batch, query_tiles, width_tiles])
    row_threads, rows = loops.split(queries, min(4, max(height // 8, 1)))
    column_threads, columns = loops.split(
        width, divisor_near(width.extent, 8 if width.extent > 64 else 4)
    )
    (piece,) = loops.stage.reduce_axes
    loops.placed.append(piece)
    loops.place_inner([row_threads, column_threads, rows, columns])
    loops.stage.bind(row_threads.axis, "threadIdx.y")
    loops.stage.bind(column_threads.axis, "threadIdx.x")
    loops.stage.unroll(rows.axis)
    loops.stage.unroll(columns.axis)
    threads = max(row_threads.extent * column_threads.extent, WARP)

    context.stage(weighted_sums).compute_at(loops.stage, column_threads.axis)
    weighting = StageLoops(context, weighted_sums)
    outer_terms, inner_terms = weighting.split(
        weighting.reducing[0], math.gcd(weighting.reducing[0].extent, 4)
    )
    weighting.place_inner([outer_terms, inner_terms, *weighting.spatial])
    for dim in (inner_terms, *weighting.spatial):
        weighting.stage.unroll(dim.axis)
    for read in weighting.reads:
        if read.buffer is not made[1]._array and can_stage(weighting, read):
            stage_in_shared(weighting, read, piece, threads)
    for number in (sums, weights, maxima):
        map_to_threads(_attach_in_shared(loops, number, piece), threads)
    for number in context.producers(maxima):
        if context.can_attach(number) and set(state.consumers(number)) == {maxima, weights}:
            scoring = _attach_in_shared(loops, number, piece)
            if scoring.reducing and schedule_contraction(scoring):
                # A warp writes to two rows at once, so they must start half the banks apart.
                scoring.stage.pad_rows(WARP // 2)
            else:
                map_to_threads(scoring, threads)
    return True
