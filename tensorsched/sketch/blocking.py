"""Cache blocking: how much of a tiled reduction is done at a time, and by which thread.

A register tile reads a panel of each operand. The goal is for the panels of the vector operand to
stay in the L2 cache while many rows use them, and for the threads to get equal shares. For a
matmul with 512 rows, 512 columns and 2048 terms, on 4 threads with a 256 KiB L2 cache:

    for i in range(512):               for jo in parallel(16):      # width: 32 columns
      for j in range(512):               for ko in range(2):        # depth: 1024 terms
        for k in range(2048):              pack B's 1024 x 32 block, which is 128 KiB
          C[i, j] += A[i, k] * B[k, j]     for io in range(86):     # height: all the rows
                                             two register tiles of 6 x 16

The depth follows from the L1 cache. The width and the height minimise an estimate of the time of
the busiest thread. There is no separate level of blocks for the L3 cache, and the terms are not
blocked when they are few or form a sliding window.
"""

from dataclasses import dataclass

from tensorsched import limits
from tensorsched.lowering import costs
from tensorsched.sketch.register_tile import Tile, Tiling
from tensorsched.sketch.stage_loops import size_of, stride, varies_with

# These are hand-set estimates, except where a chip is named. They only choose the defaults, and the
# tuner measures the sizes around those.
# Cycles for each vector that is packed, that comes from beyond L2, and that is still in L2.
_PACK_CYCLES, _FETCH_CYCLES, _CACHED_CYCLES = 4.0, 1.5, 0.05
# Cycles to hand a task to a thread.
_TASK_CYCLES = 200.0
# Cycles lost at the start of each contiguous run of memory, before the hardware prefetches it.
_NEW_RUN_CYCLES = 60.0
# Cycles to initialise and store one vector of totals, and to start on one row of a task.
_TOTAL_CYCLES, _ROW_CYCLES = 4, 20
# The part of a task that the slowest thread runs late by. It favours small tasks, with which the
# other threads can make up for a slow one.
_IMBALANCE = 0.1
# How many rows of a matrix the hardware prefetcher follows well at once. When several rows of
# the result reuse them, up to `_MAX_STREAM_REUSE` times as many pay.
_STREAMS, _MAX_STREAM_REUSE = 4, 4
# Streaming pays only if a row of the matrix spans more tiles than this.
_STREAMED_TILES = 4
# A tile that is this many cache lines wide reads down its own strip of a matrix faster still, if
# the matrix stays in the L3 cache. That was measured on a Zen 5.
_STRIP_LINES = 5
# Rows that lie a multiple of this far apart share a few sets of the caches, which slows a strip.
_CACHE_WAY_BYTES = 4096
# About this many rows of the scalar operand must fit in the L1 cache for one block of terms.
_ROWS_IN_L1 = 8
# A reduction with no more terms than this is not blocked.
_FEW_TERMS = 32
_MIN_DEPTH = 4
# Terms that exceed the depth by no more than this factor stay in one block.
_DEPTH_SLACK = 1.5
# The halo of a padded image is counted as at most this many rows.
_MAX_HALO_ROWS = 8


@dataclass(frozen=True)
class Blocks:
    """`depth` terms of `width` columns stay in the L2 cache while `height` rows use them."""

    depth: int
    width: int
    height: int
    # Whether the operand is too large for that, and a block is a few of its rows, read in place.
    streams_rows: bool


def choose_blocks(tiling: Tiling, tile: Tile, threads: int, packs: bool, repacks: bool) -> Blocks:
    """`packs` says that the panels are read from a copy, and `repacks` that each task makes it."""
    loops, target = tiling.loops, tiling.loops.target
    terms, height = size_of(loops.reducing), size_of(tiling.rows)
    element_bytes = tiling.element_bytes
    tile_width = tile.vectors * tiling.lanes
    column_tiles = costs.ceil_div(tiling.columns.extent, tile_width)
    row_tiles = costs.ceil_div(height, tile.rows)
    batches = size_of(loops.spatial) // (height * tiling.columns.extent)

    vector_reads = [
        read
        for read in tiling.reads
        if varies_with(read, tiling.columns) and read.buffer not in loops.local
    ]
    exceeds_l2 = any(read.buffer.bytes > target.l2_bytes for read in vector_reads)
    reads_strips = tile_width * element_bytes >= _STRIP_LINES * costs.CACHE_LINE and all(
        read.buffer.bytes <= target.l3_bytes // 2
        and (stride(read, loops.reducing[-1]) or 1) * read.dtype.bytes % _CACHE_WAY_BYTES
        for read in vector_reads
    )
    is_wide = column_tiles > _STREAMED_TILES and not reads_strips
    streams_rows = exceeds_l2 and not packs and is_wide and len(loops.reducing) == 1
    depth = _choose_depth(tiling, element_bytes, streams_rows)

    # A block may fill half of L2. Large weights get a quarter, because their next block is
    # prefetched while this one is in use.
    has_weights = any(read.buffer in loops.context.constant for read in vector_reads)
    room = target.l2_bytes // (4 if exceeds_l2 and packs and has_weights else 2)
    max_block_tiles = max(room // (depth * tile_width * element_bytes), 1)
    tile_cycles = terms * tiling.step_cycles(tile.rows, tile.vectors)
    tile_cycles += _TOTAL_CYCLES * tile.rows * tile.vectors
    halo_cycles = _halo_cycles(tiling, batches)

    def cycles(wide: int, tall: int) -> float:
        """The time of the busiest thread, if a task is `wide` by `tall` tiles."""
        tasks = batches * costs.ceil_div(column_tiles, wide) * costs.ceil_div(row_tiles, tall)
        if repacks:
            vector_cycles = _PACK_CYCLES
        elif wide * tile_width * terms * element_bytes <= target.l2_bytes // 2:
            vector_cycles = _CACHED_CYCLES  # The panels stay in L2 from one task to the next.
        else:
            vector_cycles = _FETCH_CYCLES
        panels = wide * tile.vectors * terms * vector_cycles
        if exceeds_l2 and (repacks or not packs):
            panels += terms * _NEW_RUN_CYCLES
        rows = tall * tile.rows * (terms / tiling.lanes * _FETCH_CYCLES + _ROW_CYCLES)
        task = wide * tall * tile_cycles + panels + rows + halo_cycles + _TASK_CYCLES
        return task * (costs.ceil_div(tasks, threads) + _IMBALANCE * (threads > 1))

    widths = _block_sizes(column_tiles, max_block_tiles, threads)
    heights = _block_sizes(row_tiles, row_tiles, threads) if loops.is_root else [row_tiles]
    best = min(widths, key=lambda wide: min(cycles(wide, tall) for tall in heights))
    options = {costs.even_part(column_tiles, n) for n in costs.around(best, 1, column_tiles)}
    wide = loops.knob("block_tiles", options, best)
    tall = min(heights, key=lambda tall: cycles(wide, tall))
    if loops.is_root:
        options = {costs.even_part(row_tiles, n) for n in costs.around(tall, 1, row_tiles, reach=2)}
        tall = loops.knob("task_tiles", options, tall)
    return Blocks(depth, wide * tile_width, tall * tile.rows, streams_rows)


def _choose_depth(tiling: Tiling, element_bytes: int, streams_rows: bool) -> int:
    """How many terms are in a block."""
    loops = tiling.loops
    terms = size_of(loops.reducing)
    if any(map(loops.stretches, loops.reducing)):
        terms = limits.TERMS_IN_A_TOTAL
    most = min(terms, limits.TERMS_IN_A_TOTAL)
    if terms <= _FEW_TERMS or tiling.window:
        return most
    if streams_rows:
        # A large matrix that is not packed comes from memory fastest a few whole rows at a time.
        depth = _STREAMS * min(size_of(tiling.rows), _MAX_STREAM_REUSE)
    else:
        # Each block loads and stores all the totals again, so blocks are as deep as L1 allows.
        depth = costs.floor_power_of_two(loops.target.l1_bytes // (_ROWS_IN_L1 * element_bytes))
    # The blocks' totals are summed in turn, so accuracy limits the number of blocks too.
    least = max(costs.ceil_div(terms, limits.TERMS_IN_A_TOTAL), _MIN_DEPTH)
    depth = min(max(terms if terms <= _DEPTH_SLACK * depth else depth, least), most)
    return loops.knob("depth", costs.around(depth, min(least, most), most, reach=2), depth)


def _halo_cycles(tiling: Tiling, batches: int) -> float:
    """A task that pads its own part of an image pads a window's height of it, however small."""
    loops = tiling.loops
    images = [loops.context.definition(number) for number in loops.private_producers()]
    elements = sum(array.size for image in images for array in image.outputs)
    image_rows = batches * size_of(tiling.rows[:-1])
    window = loops.reducing[0].extent if len(loops.reducing) > 1 else 0
    return elements / image_rows * min(window, _MAX_HALO_ROWS) / tiling.lanes * _PACK_CYCLES


def _block_sizes(tiles: int, most: int, threads: int) -> list[int]:
    """The sizes worth estimating for a block of at most `most` of the `tiles`, largest first.

    They make few blocks, or a multiple of the threads, or nearly full blocks, or tiny ones.
    """
    counts = {*range(1, 9), *(threads * n for n in (1, 2, 3, 4, 6, 8, 16, 32, 64))}
    counts |= {costs.ceil_div(tiles, most) + n for n in range(min(threads, 8))}
    sizes = {costs.ceil_div(tiles, n) for n in counts} | {min(tiles, n) for n in (1, 2, 4, 8)}
    return sorted((n for n in sizes if n <= most), reverse=True)
