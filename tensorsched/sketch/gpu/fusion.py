"""Puts several reductions in one GPU kernel, with their intermediate results in shared memory.

A block takes a few rows through every stage of a group that `groups.py` has found. For a softmax of
1024 rows of 512, four kernels become one:

    m[1024] = max of each row of x         for piece in blockIdx.x(512):
    e[1024, 512] = exp(x - m)                m: shared [2] = ...
    r[1024] = 1 / sum of each row of e       e: shared [2, 512] = ...
    y[1024, 512] = e * r                     r: shared [2] = ...
                                             2 rows of y = ...

If the rows do not fit in shared memory, the element-wise members are inlined and computed again.
The rule gives up on a few very long rows, which are better split among several blocks.
"""

from collections.abc import Mapping

from tensorsched.lowering import costs
from tensorsched.schedule import Axis
from tensorsched.sketch.gpu.thread_mapping import (
    MIN_TEAM,
    THREADS,
    bind_blocks,
    map_to_threads,
    multiprocessors,
)
from tensorsched.sketch.groups import grow_group, is_contraction
from tensorsched.sketch.stage_loops import StageLoops, size_of

# These are hand-set estimates.
_ELEMENTS_PER_THREAD = 8
# If a block kept more in shared memory, too few blocks would fit on a multiprocessor.
_MAX_KEPT_BYTES = 32 << 10
# A row up to the first length gets a block of half the usual size. One beyond the second is worth
# several blocks, if there are multiprocessors to spare.
_SHORT_ROW, _LONG_ROW = 1024, 1 << 15


def attach_in_shared(consumer: StageLoops, number: int, at: Axis) -> StageLoops:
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
            map_to_threads(attach_in_shared(anchor, number, blocks), threads)
    return True
