"""Schedules scans. The scanned axis stays serial. If another is innermost, that is vectorized."""

from tensorsched.sketch.stage_loops import StageLoops, size_of

# These are hand-set estimates.
_VECTORS = 4
# A scan reads its previous step back, so a task's elements must fit in L1 at this many bytes each.
_BYTES_PER_ELEMENT = 16


def schedule_scan(loops: StageLoops, threads: int) -> None:
    along = loops.definition.scan_var
    others = [dim for dim in loops.spatial if dim.vars[0] is not along]
    steps = [dim for dim in loops.spatial if dim.vars[0] is along]
    if not others or others[-1] is not loops.spatial[-1]:
        loops.place_tasks(others, threads)
        loops.place_inner(steps)
        return
    width = loops.lanes * min(loops.max_unroll, _VECTORS)
    fitting = loops.target.l1_bytes // _BYTES_PER_ELEMENT
    piece = min(others[-1].extent, size_of(others) // threads, fitting)
    tasks, inside = loops.strip_mine(others, piece, width)
    loops.place_tasks(tasks, threads)
    chunks, vector = loops.split(inside.pop(), width)
    loops.place_inner([*inside, *steps, chunks, vector])
    loops.stage.vectorize(vector.axis)
