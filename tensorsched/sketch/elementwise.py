"""Schedules stages that have no reduction: maps, stencils, transposes and scans.

A map is vectorized along its last axis, a few vectors at a time, and its outer loops become the
threads' tasks. A stencil also unrolls a few rows, which then share their loads. If a read is
contiguous along another axis than the result is, the stage is a transpose, and is tiled so that
both sides touch whole cache lines. For `y[i, j] = x[j, i]`, with 512 by 1024 float32 results:

    for i in range(512):               for each block of 64 x 16, in parallel:
      for j in range(1024):              for io in range(16):
        y[i, j] = x[j, i]                  for ii in unrolled(4):
                                             for ji in vectorized(16):
                                               y[i, j] = x[j, i]

Only the first transposed read shapes the tiles. Scans are passed on to `scans.py`.
"""

from tensorsched.codegen.shuffles import BLOCK_BYTES
from tensorsched.ir import index
from tensorsched.ir.expr import Read
from tensorsched.ir.walk import substitute
from tensorsched.language.definition import Array
from tensorsched.language.tensor import Tensor
from tensorsched.lowering import costs
from tensorsched.sketch.scans import schedule_scan
from tensorsched.sketch.stage_loops import Dim, StageLoops, size_of, stride, varies_with

# These are hand-set estimates.
_TASKS_PER_THREAD = 16
# A row of fewer vectors than this loses a noticeable share of its lanes in its last vector.
_SHORT_ROW_VECTORS = 16
# How many vectors an iteration computes by default, and at most, over all its unrolled rows.
_USUAL_VECTORS, _MAX_VECTORS = 4, 8
_STENCIL_ROWS = 4
# Unrolling makes no difference to a stage that is smaller or lighter, so it gets no knob.
_MIN_TUNED_ELEMENTS, _MIN_TUNED_OPERATIONS = 1024, 4
# With this many operations for each element, a stage is slow enough to hide a prefetch.
_PREFETCH_OPERATIONS = 12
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
    elif transposed := transposed_read(loops):
        _transpose(loops, *transposed, threads)
    else:
        _map(loops, threads)


def _map(loops: StageLoops, threads: int) -> None:
    *dims, last = loops.spatial
    # Short rows that would leave lanes idle are fused, if every read is contiguous across them.
    while dims and loops.gains_by_fusing(last) and loops.is_contiguous(dims[-1], last):
        if last.extent >= _SHORT_ROW_VECTORS * loops.lanes and not loops.stretches(last):
            break
        last = loops.fuse([dims.pop(), last])
    dims.append(last)
    rows = _stencil_rows(loops, dims[-2]) if len(dims) > 1 else 1
    width = loops.lanes * _vectors(loops, last, max(min(loops.max_unroll, _MAX_VECTORS) // rows, 1))
    tile = []
    if rows > 1:
        dims[-2], row = loops.split(dims[-2], rows)
        tile = [row]
    if threads > 1:
        tasks, dims = loops.strip_mine(dims, size_of(dims) // (threads * _TASKS_PER_THREAD), width)
        loops.place_tasks(tasks, threads)
    chunks, vector = loops.split(dims.pop(), width)
    loops.place_inner([*dims, chunks, *tile, vector])
    for each in tile:
        loops.stage.unroll(each.axis)
    loops.stage.vectorize(vector.axis)
    _maybe_stream(loops, default=True)
    if not loops.is_root:
        _prefetch_next_piece(loops, chunks, size_of(dims))


def _stencil_rows(loops: StageLoops, dim: Dim) -> int:
    """How many rows to unroll: more than one only if neighbouring rows read the same elements."""
    step = {dim.vars[-1]: index.add(dim.vars[-1], 1)}
    moving = [read for read in loops.reads if varies_with(read, dim)]
    if set(moving).isdisjoint(substitute(moving, step)):
        return 1
    options = [n for n in (1, 2, 4, 8) if n <= min(loops.max_unroll, dim.extent)]
    return loops.knob("rows", options, max(n for n in options if n <= _STENCIL_ROWS))


def _vectors(loops: StageLoops, dim: Dim, most: int) -> int:
    """How many vectors one iteration of the innermost loop computes."""
    vectors, default = costs.ceil_div(dim.extent, loops.lanes), min(most, _USUAL_VECTORS)
    if vectors <= default:
        return vectors
    is_small = loops.definition.outputs[0].size < _MIN_TUNED_ELEMENTS
    if is_small or costs.operations_per_point(loops.definition) < _MIN_TUNED_OPERATIONS:
        return default
    return loops.knob("vectors", [n for n in (1, 2, 4, 8) if n <= most], default)


def _prefetch_next_piece(loops: StageLoops, chunks: Dim, rows: int) -> None:
    """In a group, let a stage with much arithmetic prefetch the input of the next piece.

    The stages of a group run one after another, so memory would otherwise be idle meanwhile.
    """
    if costs.arithmetic(loops.exprs) < _PREFETCH_OPERATIONS or chunks.extent == 1:
        return
    for read in loops.reads:
        is_large = read.buffer.bytes > loops.target.l2_bytes and read.buffer not in loops.local
        is_gather = any(x.reads for x in read.indices)
        is_contiguous = not is_gather and stride(read, chunks) == 1
        if is_large and is_contiguous and isinstance(read.buffer, Array):
            if loops.knob("prefetch", [False, True], True):
                loops.stage.prefetch(Tensor(read.buffer), chunks.axis, rows * chunks.extent)
            return


def _maybe_stream(loops: StageLoops, default: bool) -> None:
    """Use non-temporal stores for a result so large that it would evict its own inputs."""
    output, target = loops.definition.outputs[0], loops.target
    is_whole = loops.context.state.plans[loops.number].computed_at is None
    if target.arch != "x86_64" or not is_whole or output.bytes < 2 * target.l2_bytes:
        return
    whole_lines = output.shape[-1] * output.dtype.bytes % costs.CACHE_LINE == 0
    default = default and whole_lines and output.bytes >= target.l3_bytes // 2
    if loops.knob("stream", [False, True], default):
        loops.stage.stream()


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
    _maybe_stream(loops, default=loops.lanes >= line)
