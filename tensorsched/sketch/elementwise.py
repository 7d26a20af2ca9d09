"""Schedules stages that have no reduction: maps, stencils, transposes and scans.

If a read is contiguous along another axis than the result is, the stage is a transpose, and is
tiled so that both sides touch whole cache lines. For `y[i, j] = x[j, i]`, with 512 by 1024
float32 results:

    for i in range(512):               for each block of 64 x 16, in parallel:
      for j in range(1024):              for io in range(16):
        y[i, j] = x[j, i]                  for ii in unrolled(4):
                                             for ji in vectorized(16):
                                               y[i, j] = x[j, i]

Only the first transposed read shapes the tiles. Other stages go to `maps.py` and `scans.py`.
"""

from tensorsched.codegen.shuffles import BLOCK_BYTES
from tensorsched.ir.expr import Read
from tensorsched.lowering import costs
from tensorsched.lowering.storage import MOST_CHANNELS
from tensorsched.sketch.maps import schedule_map
from tensorsched.sketch.scans import schedule_scan
from tensorsched.sketch.stage_loops import Dim, StageLoops, size_of, stride
from tensorsched.sketch.streaming import maybe_stream

# These are hand-set estimates.
# A read is transposed only if its lanes lie further apart than this, and if it is contiguous for
# at least `_MIN_TRANSPOSED_RUN` elements along another loop.
_MAX_SHUFFLED_STRIDE, _MIN_TRANSPOSED_RUN = 4, 4
# The height of a transposed block, and the largest side that the tuner may try, in cache lines.
_BLOCK_LINES, _MAX_BLOCK_LINES = 4, 64


def schedule_elementwise(loops: StageLoops) -> None:
    threads = loops.choose_threads()
    if loops.definition.scan_var:
        schedule_scan(loops, threads)
    elif not loops.spatial:
        loops.place_inner([])
    elif loops.spatial[-1].extent > MOST_CHANNELS and (transposed := transposed_read(loops)):
        _transpose(loops, *transposed, threads)
    else:
        schedule_map(loops, threads)


def transposed_read(loops: StageLoops) -> tuple[Read, Dim] | None:
    """A read that is contiguous along another loop than the result is, and that loop."""
    *others, last = loops.spatial
    for read in loops.reads:
        lane_stride = stride(read, last)
        along = [dim for dim in others if stride(read, dim) == 1]
        is_strided = lane_stride is not None and abs(lane_stride) > _MAX_SHUFFLED_STRIDE
        if is_strided and along and along[-1].extent >= _MIN_TRANSPOSED_RUN:
            return read, along[-1]
    return None


def _transpose(loops: StageLoops, read: Read, across: Dim, threads: int) -> None:
    """Make tiles that code generation transposes in registers, and that write whole cache lines."""
    *others, last = (dim for dim in loops.spatial if dim is not across)
    size = read.dtype.bytes
    line, block = costs.CACHE_LINE // size, BLOCK_BYTES // size
    width = max(min(line // loops.lanes, loops.max_unroll // block), 1) * loops.lanes
    tall, wide = _BLOCK_LINES * line, max(line, width)
    if loops.is_root and size_of(loops.spatial) * size > loops.target.l1_bytes:
        tall = loops.knob("block_rows", costs.around(tall, line, _MAX_BLOCK_LINES * line), tall)
        wide = loops.knob("block_columns", costs.around(wide, width, _MAX_BLOCK_LINES * line), wide)
    row_blocks, rows = loops.split(across, tall)
    column_blocks, columns = loops.split(last, costs.even_part(last.extent, wide, width))
    row_tiles, row = loops.split(rows, block if loops.max_unroll >= block else 1)
    column_tiles, vector = loops.split(columns, width)
    loops.place_tasks([*others, row_blocks, column_blocks], threads)
    loops.place_inner([column_tiles, row_tiles, row, vector])
    loops.stage.unroll(row.axis)
    loops.stage.vectorize(vector.axis)
    # A tile's rows lie far apart, so streaming pays only if one store fills a cache line.
    maybe_stream(loops, default=loops.lanes >= line)
