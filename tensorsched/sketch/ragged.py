"""Schedules a reduction whose range comes from data, such as a sparse matrix times a dense one.

The range is known only inside the loops that it depends on. Those go outermost, and become the
threads' tasks. If the result has another axis, that one is vectorized inside the terms:

    for each block of rows, in parallel:
      for i in the block:
        for jo in range(columns // 32):
          for k in range(starts[i + 1] - starts[i]):
            for ji in vectorized(32):
              C[i, j] += values[starts[i] + k] * B[indices[starts[i] + k], j]

If that axis is short, the axes around it are unrolled there too, which gives more totals at once.
With no other axis, the terms are added one at a time, since most rows are shorter than a vector.
"""

from tensorsched.language.ranges import is_unbounded, stop_of
from tensorsched.sketch.stage_loops import Dim, StageLoops, size_of

# These are hand-set estimates. Rows differ in length, so the threads need many tasks to balance.
_TASKS_PER_THREAD, _MAX_ROWS_IN_A_TASK = 32, 256
_VECTORS, _SHORT_ROW = 4, 64


def is_a_short_gather(loops: StageLoops) -> bool:
    """Whether it is one such row, whose length is a size: `values[a:b] @ x[columns[a:b]]`."""
    axes = {*loops.definition.reduce_axes}
    gathers = any(x.reads and x.vars & axes for read in loops.reads for x in read.indices)
    is_short = not axes.isdisjoint(loops.context.symbolic) and size_of(loops.reducing) <= _SHORT_ROW
    return gathers and is_short and loops.is_root and not loops.spatial


def schedule_ragged(loops: StageLoops) -> None:
    reduction = loops.definition.reduction
    assert reduction is not None
    stops = [stop_of(reduction, axis) for axis in reduction.axes if is_unbounded(axis)]
    deciding = {var for stop in stops if stop for var in stop.vars}
    outer, inner = list(loops.spatial), []
    totals = _VECTORS * loops.lanes
    if outer and outer[-1].vars[0] not in deciding:
        is_whole = len(outer) > 1 and outer[-1].extent <= totals and _is_fixed(loops, outer[-1])
        if is_whole:
            inner = [outer.pop()]
        else:
            outer[-1], vector = loops.split(outer[-1], totals)
            inner = [vector]
    while inner and len(outer) > 1 and outer[-1].vars[0] not in deciding:
        if size_of([outer[-1], *inner]) > totals or not _is_fixed(loops, outer[-1]):
            break
        inner.insert(0, outer.pop())
    threads = loops.choose_threads()
    rows = min(size_of(outer) // (threads * _TASKS_PER_THREAD), _MAX_ROWS_IN_A_TASK)
    tasks, outer = loops.strip_mine(outer, max(rows, 1))
    loops.place_tasks(tasks, threads)
    loops.place_inner([*outer, *loops.reducing, *inner])
    gathered = {var for read in loops.reads for x in read.indices if x.reads for var in x.vars}
    for dim in inner:
        # Separate loads into scalars are faster than a gather of so few lanes.
        is_scalar = dim.extent <= loops.lanes and not gathered.isdisjoint(dim.vars)
        is_vector = dim is inner[-1] and not is_scalar
        (loops.stage.vectorize if is_vector else loops.stage.unroll)(dim.axis)


def _is_fixed(loops: StageLoops, dim: Dim) -> bool:
    return loops.context.symbolic.isdisjoint(dim.vars)
