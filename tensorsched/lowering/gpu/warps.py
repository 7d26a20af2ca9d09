"""Combines the totals of the threads that share a reduction, by shuffles within each warp."""

from collections.abc import Sequence

from tensorsched.ir import index, make
from tensorsched.ir.expr import ZERO, Expr, Read, Var
from tensorsched.ir.stmt import (
    NOTHING,
    Barrier,
    Shared,
    Stmt,
    Store,
    block,
    loop,
    when,
)
from tensorsched.language.definition import combine
from tensorsched.language.kinds import Reduction
from tensorsched.lowering.loops import LoopBuilder
from tensorsched.schedule.plan import Loop
from tensorsched.schedule.threads import WARP


def combine_threads(
    stage: LoopBuilder,
    reduction: Reduction,
    tile: Sequence[Loop],
    totals: tuple[Read, ...],
    thread: Var,
    group_size: int,
    is_repeated: bool,
) -> Stmt:
    """Combines the totals of each `group_size` neighbouring threads in the first of them.

    Threads in one warp use shuffles, and warps then use shared memory. If the statement
    `is_repeated`, a barrier keeps it from overwriting what the last iteration is still reading.
    """
    steps, distance = [], min(group_size, WARP)
    while distance := distance // 2:
        theirs = [make.op("shuffle", each, index.as_index(distance)) for each in totals]
        steps.append(
            stage.plain_loops(tile, Store(totals, combine(reduction.monoid, totals, theirs)))
        )
    if group_size <= WARP:
        return block(steps)
    geometry = stage.geometry
    shape = (*(geometry.extents[each] for each in tile), thread.extent // WARP)
    buffers = tuple(Shared(f"{each.buffer.name}.warps", shape, each.dtype) for each in totals)

    def slots(warps_on: Expr) -> tuple[Read, ...]:
        warp = index.add(index.floordiv(thread, WARP), warps_on)
        return tuple(Read(b, (*(geometry.values[x] for x in tile), warp)) for b in buffers)

    other = Var("warp", group_size // WARP - 1)
    add = Store(totals, combine(reduction.monoid, totals, slots(index.add(other, 1))))
    adds = loop(other, ZERO, index.as_index(other.extent), "unrolled", stage.plain_loops(tile, add))
    # The last threads may be too few to make a whole group.
    is_whole = index.at_most(thread, thread.extent - group_size)
    steps += [
        Barrier(buffers) if is_repeated else NOTHING,
        when(
            index.less(index.mod(thread, WARP), 1),
            stage.plain_loops(tile, Store(slots(ZERO), totals)),
        ),
        Barrier(buffers),
        when(make.op("and", stage.is_leader, is_whole), adds),
    ]
    return block(steps, buffers)
