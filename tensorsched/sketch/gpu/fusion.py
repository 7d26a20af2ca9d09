"""Several reductions in one kernel: the statistics of rows, and attention."""

import math
from collections.abc import Mapping

from tensorsched.schedule import Axis
from tensorsched.schedule.online import find_softmax
from tensorsched.schedule.threads import WARP
from tensorsched.sketch import costs
from tensorsched.sketch.gpu.products import schedule_product, share_of
from tensorsched.sketch.gpu.spreading import (
    THREADS,
    bind_blocks,
    can_stage,
    into_shared,
    multiprocessors,
    power_below,
    schedule_plainly,
)
from tensorsched.sketch.groups import grow_group, is_contraction
from tensorsched.sketch.work import Work, moves, size_of

_ELEMENTS_A_THREAD = 8
# More than this would leave a multiprocessor room for too few blocks.
_KEPT_BYTES = 32 << 10
# A row longer than this is worth several blocks, if there are any to spare.
_LONG_ROW = 1 << 15


def _attach(host: Work, number: int, at: Axis) -> Work:
    stage = host.context.stage(number)
    stage.store_in("shared")
    stage.compute_at(host.stage, at)
    return Work(host.context, number)


def schedule_rows_together(anchor: Work, rank: Mapping[int, int]) -> bool:
    """Each block takes a few rows through every stage, as for a softmax or a layer norm."""
    context = anchor.context
    group = grow_group(context, anchor.number, rank, contractions=False)
    members = {number: context.definition(number) for number in group.members}
    if is_contraction(anchor.definition) or not any(each.reduction for each in members.values()):
        return False
    shared = [dim for dim in anchor.dims if dim.vars[0] in group.shared]
    count = size_of(shared)
    length = max(map(costs.points, [anchor.definition, *members.values()])) // count
    if length > _LONG_ROW and count < multiprocessors(context):
        return False
    threads = anchor.knob("block", [64, 128, 256, 512], THREADS // (1 + (length <= 1024)))
    # Where the rows lie side by side, a block needs enough of them to read whole sectors.
    least = WARP // 4 if shared[-1] is anchor.dims[-1] else 1
    rows = max(power_below(threads * _ELEMENTS_A_THREAD // max(length, 1)), least)
    rows = anchor.knob("piece", costs.around(rows, least, max(count, least), 1), rows)
    pieces, inside = anchor.carve(shared, rows, least)
    within = {dim.vars[0]: dim for dim in inside}
    anchor.dims = [
        within.get(d.vars[0], d) for d in anchor.dims if d not in shared or d.vars[0] in within
    ]
    blocks, anchor.is_root = bind_blocks(anchor, pieces), False

    kept = sum(array.bytes for each in members.values() for array in each.outputs) * rows // count
    for number, member in members.items():
        if kept > _KEPT_BYTES and not (member.reduction or member.scan):
            context.stage(number).inline()
    schedule_plainly(anchor, threads)
    for number in members:
        if number in context.state.plans:
            schedule_plainly(_attach(anchor, number, blocks), threads)
    return True


def schedule_attention(work: Work) -> bool:
    """A block takes a tile of queries through the keys, a piece at a time, by online softmax."""
    context, state = work.context, work.context.state
    sources = [n for n in context.sources(work.number) if context.is_movable(n)]
    found = [(n, each) for n in sources if (each := find_softmax(state, n))]
    if not found or found[0][1].mixed != work.number or len(work.dims) < 2:
        return False
    (source, softmax), (*batch, queries, width) = found[0], work.dims
    if moves(softmax.weight, width) or not moves(softmax.weight, queries):
        return False
    assert work.target.gpu is not None
    keys = work.knob("keys", [0, 16, 32, 64], 64 if work.target.gpu.shared_bytes > 96 << 10 else 32)
    if not keys:
        return False
    made = context.stage(source).online_softmax(keys)
    peaks, weights, sums, parts = (context.schedule[each]._number for each in made)

    height = min(work.knob("queries", [16, 32, 64], 64), power_below(queries.extent))
    (query_tiles, queries), (width_tiles, width) = (
        work.split(queries, height),
        work.split(width, 128),
    )
    bind_blocks(work, [*batch, query_tiles, width_tiles])
    row_threads, rows = work.split(queries, min(4, max(height // 8, 1)))
    column_threads, columns = work.split(
        width, share_of(width.extent, 8 if width.extent > 64 else 4)
    )
    (piece,) = work.stage.reduce_axes
    work.outer.append(piece)
    work.arrange([row_threads, column_threads, rows, columns])
    work.stage.bind(row_threads.axis, "threadIdx.y")
    work.stage.bind(column_threads.axis, "threadIdx.x")
    work.stage.unroll(rows.axis)
    work.stage.unroll(columns.axis)
    threads = max(row_threads.extent * column_threads.extent, WARP)

    context.stage(parts).compute_at(work.stage, column_threads.axis)
    mixing = Work(context, parts)
    turns, flat = mixing.split(mixing.terms[0], math.gcd(mixing.terms[0].extent, 4))
    mixing.arrange([turns, flat, *mixing.dims])
    for dim in (flat, *mixing.dims):
        mixing.stage.unroll(dim.axis)
    for read in mixing.reads:
        if read.buffer is not made[1]._array and can_stage(mixing, read):
            into_shared(mixing, read, piece, threads)
    for number in (sums, weights, peaks):
        schedule_plainly(_attach(work, number, piece), threads)
    for number in context.sources(peaks):
        if context.is_movable(number) and set(state.consumers(number)) == {peaks, weights}:
            scoring = _attach(work, number, piece)
            if scoring.terms and schedule_product(scoring):
                scoring.stage.pad_rows(WARP // 2)  # a warp writes to two rows at once
            else:
                schedule_plainly(scoring, threads)
    return True
