"""How much of a tiled reduction is done at a time, for the caches and for the threads."""

from dataclasses import dataclass

from tensorsched import limits
from tensorsched.sketch import costs
from tensorsched.sketch.register_tile import Tile, Tiling
from tensorsched.sketch.work import moves, size_of

# Rows of a matrix to follow at once. Reuse makes up for more.
_STREAMS = 4
# Cycles for each vector that is packed, for each that comes from the last cache, and for a task.
_PACKING, _FETCHING, _TASK = 4.0, 1.5, 200.0
# Cycles lost at the start of each run in memory, before the hardware fetches ahead.
_NEW_RUN = 60.0


@dataclass(frozen=True)
class Blocks:
    """`depth` terms of `width` columns stay in the second cache while `height` rows pass by."""

    depth: int
    width: int
    height: int


def choose_blocks(tiling: Tiling, tile: Tile, threads: int, packs: bool, repacks: bool) -> Blocks:
    """`packs` if the panels are read from a copy, and `repacks` if each task makes its own."""
    work, target = tiling.work, tiling.work.target
    terms, height = size_of(work.terms), size_of(tiling.rows)
    size = max((read.dtype.bytes for read in work.reads), default=4)
    step = tile.vectors * tiling.lanes
    tiles = costs.ceil_div(tiling.columns.extent, step)

    vectors = [r for r in work.reads if moves(r, tiling.columns) and r.buffer not in work.local]
    is_far = any(read.buffer.bytes > target.l2_bytes for read in vectors)
    # Read in place from afar, a matrix comes fastest a few whole rows at a time.
    streams = is_far and not packs and tiles > 4 and len(work.terms) == 1
    # Each pass goes over all the totals again, so passes are as long as the first cache allows.
    depth = target.l1_bytes // (8 * size)
    depth = _STREAMS * min(height, 4) if streams else 1 << (depth.bit_length() - 1)
    least = max(costs.ceil_div(terms, limits.TERMS_IN_A_TOTAL), 4)
    if terms > 32 and not tiling.window:
        most = min(terms, limits.TERMS_IN_A_TOTAL)
        depth = min(max(terms if terms <= 1.5 * depth else depth, least), most)
        depth = work.knob("depth", costs.around(depth, min(least, most), most, reach=2), depth)
    else:
        depth = min(terms, limits.TERMS_IN_A_TOTAL)

    # Weights come from memory, and the next block of them is fetched while this one is in use.
    is_streamed = is_far and packs and any(r.buffer in work.context.constant for r in vectors)
    fitting = max(target.l2_bytes // (4 if is_streamed else 2) // (depth * step * size), 1)
    batches = size_of(work.dims) // (height * tiling.columns.extent)
    row_tiles = costs.ceil_div(height, tile.rows)
    each_tile = terms * tiling.step_cycles(tile.rows, tile.vectors) + 4 * tile.rows * tile.vectors

    # A task that pads its own part of an image does a whole window's height of it, at least.
    images = sum(array.size for n in work.feeders() for array in work.context.definition(n).outputs)
    lines = batches * size_of(tiling.rows[:-1])
    window = work.terms[0].extent if len(work.terms) > 1 else 0
    margin = images / lines * min(window, 8) / tiling.lanes * _PACKING

    def cycles(wide: int, tall: int) -> float:
        tasks = batches * costs.ceil_div(tiles, wide) * costs.ceil_div(row_tiles, tall)
        stays = wide * step * terms * size <= target.l2_bytes // 2  # from one task to the next
        panel = (
            wide * tile.vectors * terms * (_PACKING if repacks else 0.05 if stays else _FETCHING)
        )
        panel += terms * _NEW_RUN * (is_far and (repacks or not packs))
        rows = tall * tile.rows * (terms / tiling.lanes * _FETCHING + 20)
        task = wide * tall * each_tile + panel + rows + margin + _TASK
        # Small tasks let a thread make up for a slower one.
        return task * (costs.ceil_div(tasks, threads) + 0.1 * (threads > 1))

    def cuts(count: int, most: int) -> list[int]:
        parts = {*range(1, 9), *(threads * n for n in (1, 2, 3, 4, 6, 8, 16, 32, 64))}
        parts |= {costs.ceil_div(count, most) + n for n in range(min(threads, 8))}
        sizes = {costs.ceil_div(count, n) for n in parts} | {min(count, n) for n in (1, 2, 4, 8)}
        return sorted((n for n in sizes if n <= most), reverse=True)

    talls = cuts(row_tiles, row_tiles) if work.is_root else [row_tiles]
    best = min(cuts(tiles, fitting), key=lambda wide: min(cycles(wide, tall) for tall in talls))
    options = {costs.even_part(tiles, n) for n in costs.around(best, 1, tiles)}
    wide = work.knob("block_tiles", options, best)
    tall = min(talls, key=lambda tall: cycles(wide, tall))
    if work.is_root:
        options = {costs.even_part(row_tiles, n) for n in costs.around(tall, 1, row_tiles, reach=2)}
        tall = work.knob("task_tiles", options, tall)
    return Blocks(depth, wide * step, tall * tile.rows)
