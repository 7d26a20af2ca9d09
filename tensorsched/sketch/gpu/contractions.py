"""Schedules contractions without tensor cores: a tile for each block, and one for each thread.

Each block copies a slice of both operands into shared memory, where all its threads reuse it. Each
thread keeps its own tile of totals in registers. For a float32 matmul of size 2048 on sm_80:

    for i in range(2048):              for each tile of 64 x 128, in blockIdx.x(512):
      for j in range(2048):              for each of 16 x 16 threads:
        for k in range(2048):              for ko in range(128):
          C[i, j] += A[i, k] * B[k, j]       A.shared[64, 16] = ...   # double-buffered
                                             B.shared[16, 128] = ...
                                             for ki in range(16):
                                               update the thread's 4 x 8 totals

The rule gives up if there are fewer than 4 rows, columns or terms, as in a matrix-vector product.
An operand that is gathered, or read at two places, is read from global memory and not staged.
"""

import math
from collections.abc import Sequence

from tensorsched.lowering.gpu.shared_memory import ALIGNMENT
from tensorsched.sketch.gpu.block_tiles import (
    Side,
    batch_of,
    bind_block_tiles,
    cut_into_steps,
    divisor_near,
    find_sides,
    row_bytes,
)
from tensorsched.sketch.gpu.thread_mapping import can_stage, root_knob, stage_in_shared
from tensorsched.sketch.stage_loops import Dim, StageLoops, size_of

# These are hand-set estimates and limits.
# A block has about this many threads at most along each side.
_THREADS_PER_SIDE = 16


def schedule_contraction(loops: StageLoops) -> bool:
    if (sides := find_sides(loops)) is None:
        return False
    batch = batch_of(loops, sides)
    if loops.is_root:
        _, parts = bind_block_tiles(loops, sides)
        batch, (rows, columns) = [], map(loops.fuse, parts)
    else:
        rows, columns = (loops.fuse(side.dims) for side in sides)

    # The threads of a warp read down a column of such an operand. To avoid bank conflicts, each row
    # spans all the banks of shared memory and is then padded, so the next starts in another bank.
    padded = [] if sides[1].is_contiguous else [sides[1]]
    depth = (8 if padded else 4) * ALIGNMENT // max(side.read.dtype.bytes for side in sides)
    depth = root_knob(loops, "depth", [depth // 2, depth, 2 * depth], depth)
    term_blocks, step, terms = cut_into_steps(loops, depth)
    bound, inner = _thread_tile(loops, sides, rows, columns, terms)
    loops.place_inner([*batch, *bound, term_blocks, step, *inner])
    for dim, name in zip(bound, ("threadIdx.y", "threadIdx.x"), strict=True):
        loops.stage.bind(dim.axis, name)

    buffers = 1
    if step.extent > 1:
        buffers = root_knob(loops, "buffers", [1, 2, 3], 1 + loops.target.has("cp.async"))
    for side in (side for side in sides if can_stage(loops, side.read)):
        copying = stage_in_shared(loops, side.read, step.axis, size_of(bound))
        if side in padded and row_bytes(copying) % (2 * ALIGNMENT) == 0:
            copying.stage.pad_rows(ALIGNMENT // side.read.dtype.bytes)
        if buffers > 1:
            copying.stage.pipeline(buffers)
    return True


def _thread_tile(
    loops: StageLoops, sides: Sequence[Side], rows: Dim, columns: Dim, terms: list[Dim]
) -> tuple[list[Dim], list[Dim]]:
    """Give the loops to bind to threads, and the loops that each thread runs.

    Threads are interleaved along a side, by whole vectors if its operand is contiguous along it.
    """
    bound, tile = list[Dim](), list[Dim]()
    for name, side, dim in zip(("rows", "columns"), sides, (rows, columns), strict=True):
        least = max(dim.extent // _THREADS_PER_SIDE, 1)
        options = {divisor_near(dim.extent, n) for n in (2, 4, 8) if n >= least}
        default = divisor_near(
            dim.extent, min(max(least, min(dim.extent // 8, 4) * loops.is_root), 8)
        )
        count = root_knob(loops, f"thread_{name}", options, default)
        vector = math.gcd(count, ALIGNMENT // side.read.dtype.bytes) if side.is_contiguous else 1
        runs, lane = loops.split(dim, vector)
        turn, thread = loops.split(runs, dim.extent // count)
        bound, tile = [*bound, thread], [*tile, turn, lane]
    most = min(16, max(8 * loops.max_unroll // size_of(tile), 1))
    unrolled = root_knob(loops, "unrolled", [n for n in (4, 8, 16) if n <= most], min(most, 8))
    *rolled, last = terms
    outer_terms, inner_terms = loops.split(last, divisor_near(last.extent, unrolled))
    for dim in (inner_terms, *tile):
        loops.stage.unroll(dim.axis)
    return bound, [*rolled, outer_terms, inner_terms, *tile]
