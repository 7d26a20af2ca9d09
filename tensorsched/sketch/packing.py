"""Packing: copies a tiled reduction's vector operand into the order in which the tiles read it.

A tile reads a narrow strip of every row of the operand, which is called a panel. In place, its rows
lie far apart, and perhaps its lanes too. In the copy, each panel is one contiguous run. For a tile
that is 16 columns wide:

    C[i, j] += A[i, k] * B[k, j]       B.local[d0, d1, d2] = B[d1, d0 * 16 + d2]
                                       C[i, j] += A[i, k] * B.local[j // 16, k, j % 16]

A constant is packed once, at build time. Any other operand is usually packed a block at a time, by
the task that uses it, even if the same array is also the other operand. Only one vector operand is
packed, and only if the column variable alone is one of its indices, which rules out `x[j + k]`. If
the lanes are contiguous already, the copy is skipped when the operand is one panel, when the terms
are few, or when too few rows would reuse it. The scalar operand is read in place, unless it is
large and stored by columns.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

from tensorsched import limits
from tensorsched.ir.expr import Read
from tensorsched.language.definition import Array
from tensorsched.language.tensor import Tensor
from tensorsched.lowering import costs
from tensorsched.schedule import Axis, Stage
from tensorsched.sketch.context import Context, Packing
from tensorsched.sketch.elementwise import schedule_elementwise
from tensorsched.sketch.register_tile import ROWS_TO_PACK, Tile, Tiling
from tensorsched.sketch.stage_loops import StageLoops, size_of, stride, stride_in, varies_with

# The arguments of `compute_at`: a stage and one of its loops.
AttachPoint = tuple[Stage, Axis]

# These are hand-set estimates.
# A shorter panel stays in the L1 cache whatever its layout is.
_MIN_TERMS = 32
# A producer whose expression is deeper than this is not inlined into the copy.
_MAX_INLINED_DEPTH = 100
# The hardware does not prefetch short runs that lie this far apart, so the copy does.
_FAR_STRIDE_BYTES = 16 * costs.CACHE_LINE
_PREFETCHED_ROWS = 8
# On a Zen 5, a scalar operand slows a product by up to 60% if its terms lie this far apart, or a
# multiple of `_FAR_STRIDE_BYTES`. Copying it pays from about this many columns on. On a Zen 3, half
# as many are enough if the lines that a tile reads do not all fit in the L2 cache.
_SLOW_STRIDE_BYTES, _COLUMNS_TO_PACK_ROWS = 2048, 128
# The L1 cache has at least this many ways, so that many rows stay in it whatever their stride is.
_COPIED_ROWS = 8


def panel_to_pack(tiling: Tiling, tile: Tile, reuse: int) -> Read | None:
    """The read to pack, if any. `reuse` is the number of rows that will read one copy."""
    loops = tiling.loops
    for read in sorted(tiling.panels, key=lambda read: -read.buffer.size):
        # The copy has up to two more axes than its source.
        if not tiling.can_pack(read) or len(read.indices) + 2 > limits.RANK:
            continue
        if read.buffer in loops.local and not sole_reader(loops, read):
            continue
        if stride(read, tiling.columns) != 1:
            return read
        if loops.context.follows and read.buffer in loops.context.constant:
            return read if loops.context.packing_of(read.buffer) else None
        is_one_panel = tiling.columns.extent == tile.vectors * tiling.lanes
        if is_one_panel or size_of(loops.reducing) < _MIN_TERMS:
            return None
        is_free = read.buffer in loops.context.constant
        exceeds_l1 = read.buffer.bytes > loops.target.l1_bytes
        # The copy's rows are whole, aligned vectors, even if the source's are not.
        is_ragged = tiling.columns.extent % tiling.lanes > 0
        pays = (exceeds_l1 or is_ragged) and reuse >= ROWS_TO_PACK
        if is_free or loops.knob("pack", [False, True], pays):
            return read
        return None
    return None


def sole_reader(loops: StageLoops, read: Read) -> list[Stage | Axis] | None:
    """The `readers` with which `cache_read` redirects this read of a buffer and no other, if any.

    In `a @ a` those are the panel's axes. Without them, the copy would have to serve all the reads.
    """
    definition, stage = loops.definition, loops.stage
    others = [each for each in loops.all_reads if each.buffer is read.buffer]
    if len(others) == 1:
        return [stage]
    if [each for each in others if read.vars <= each.vars] != [read]:
        return None
    pairs = zip((*stage.axes, *stage.reduce_axes), definition.variables, strict=False)
    return [axis for axis, var in pairs if var in read.vars]


def pack(tiling: Tiling, tile: Tile, read: Read, at: AttachPoint | None) -> Tensor:
    """Add and schedule the copy. With no loop to attach it `at`, the whole operand is copied."""
    loops, context, width = tiling.loops, tiling.loops.context, tile.vectors * tiling.lanes
    column = read.indices.index(tiling.columns.vars[-1])
    # For each index, the level of the innermost reduction loop that it uses, or 0 for none.
    loop_levels = {dim.vars[0]: n for n, dim in enumerate(loops.reducing, 1)}
    level = [max((loop_levels.get(var, 0) for var in x.vars), default=0) for x in read.indices]
    others = sorted((n for n in range(len(level)) if n != column), key=level.__getitem__)

    def layout(*i: Any) -> list[Any]:
        batches = [i[n] for n in others if not level[n]]
        terms = [i[n] for n in others if level[n]]
        return [*batches, i[column] // width, *terms, i[column] % width]

    packing = Packing(column, width, layout)
    if context.packings is not None and read.buffer in context.constant:
        earlier = context.packings.setdefault(read.buffer, packing)
        packing = earlier if earlier is tiling.packing else packing
    copy = _add_copy(loops, read, packing.layout, at)
    schedule_copy(StageLoops(context, context.schedule[copy]._number))
    return copy


def pack_rows(tiling: Tiling, tile: Tile, depth: int) -> None:
    """Copy the scalar operand too, if it is stored by columns, as in `a.T @ b`.

    In place, a tile would use a few elements of a new page for each of a block's `depth` terms.
    """
    loops, context = tiling.loops, tiling.loops.context
    if tile.fuses_rows or tile.rows == 1 or not loops.is_root:
        return
    row = tiling.rows[-1].vars[-1]
    for read in loops.reads:
        places = [n for n, x in enumerate(read.indices) if row in x.vars]
        is_scalar = [read.indices[n] for n in places] == [row]
        if not is_scalar or varies_with(read, tiling.columns) or read.buffer in context.constant:
            continue
        if len(read.indices) == limits.RANK or loops.reducing[-1].extent < _MIN_TERMS:
            continue
        if read.indices[-1] is row:
            pays = _pays_to_pack_rows(tiling, read, depth)
        else:  # A transpose that is stored anyway may as well be stored tile by tile.
            pays = _is_private_transpose(loops, read, places[0]) or None
        if pays is not None and sole_reader(loops, read):
            if loops.knob("pack_rows", [False, True], pays):
                copy = _add_copy(loops, read, partial(_by_tiles, places[0], tile.rows), None)
                _schedule_rows_copy(StageLoops(context, context.schedule[copy]._number))
            return


def _pays_to_pack_rows(tiling: Tiling, read: Read, depth: int) -> bool | None:
    """None if it is not even worth a trial."""
    target = tiling.loops.target
    distance = abs(stride(read, tiling.loops.reducing[-1]) or 0) * read.dtype.bytes
    # Lines that lie a multiple of a power of two apart can use only a part of a cache's sets.
    overflows_l2 = depth * (distance & -distance) > target.l2_bytes // 2
    if (distance < _FAR_STRIDE_BYTES and not overflows_l2) or read.buffer.bytes <= target.l1_bytes:
        return None
    is_slow = overflows_l2 or distance >= _SLOW_STRIDE_BYTES or distance % _FAR_STRIDE_BYTES == 0
    return is_slow and tiling.columns.extent * (1 + overflows_l2) >= _COLUMNS_TO_PACK_ROWS


def _is_private_transpose(loops: StageLoops, read: Read, axis: int) -> bool:
    """Whether only this stage reads it, and it copies an array that is contiguous along `axis`."""
    for stage in map(loops.context.definition, loops.private_producers()):
        if stage.outputs == (read.buffer,) and isinstance(source := stage.results[0], Read):
            return stride_in(source, stage.axes[axis]) == 1
    return False


def _by_tiles(axis: int, rows: int, *i: Any) -> list[Any]:
    return [i[axis] // rows, *i[:axis], *i[axis + 1 :], i[axis] % rows]


def _schedule_rows_copy(loops: StageLoops) -> None:
    """A task reads a few whole rows of the source, and writes a short run of every panel."""
    if len(loops.spatial) < 3 or loops.spatial[0].vars[0] is not loops.definition.axes[0]:
        schedule_elementwise(loops)
        return
    panels, *others, terms, vector = loops.spatial
    blocks, terms = loops.split(terms, _COPIED_ROWS)
    loops.place_tasks([*others, blocks], loops.choose_threads())
    loops.place_inner([panels, terms, vector])
    loops.stage.unroll(terms.axis)
    loops.stage.vectorize(vector.axis)


def _add_copy(
    loops: StageLoops, read: Read, layout: Callable[..., Any] | None, at: AttachPoint | None
) -> Tensor:
    assert isinstance(read.buffer, Array)
    context, readers = loops.context, sole_reader(loops, read) or [loops.stage]
    copy = context.schedule.cache_read(Tensor(read.buffer), layout=layout, readers=readers)
    stage = context.schedule[copy]
    if read.buffer in context.constant:
        context.constant.add(copy._array)
    if at:
        stage.compute_at(*at)
    if read.buffer not in loops.local:
        inline_source(context, read.buffer, stage._number)
    return copy


def inline_source(context: Context, array: Array, copy: int) -> None:
    """If an element-wise stage computes `array` only for the copy, it does so as it is copied."""
    source = context.state.producers.get(array, -1)
    if source not in context.state.plans or context.state.consumers(source) != [copy]:
        return
    stage = context.definition(source)
    is_shallow = max(x.depth for x in stage.results) < _MAX_INLINED_DEPTH
    if stage.is_map and is_shallow and context.can_attach(source) and costs.points(stage):
        context.stage(source).inline()


def schedule_copy(loops: StageLoops, group: int = 1) -> None:
    """Copy in the source's order, since the source is in a slower cache than the copy.

    For a dot-product instruction, each lane has a `group` of terms side by side.
    """
    inner = loops.spatial[-2:] if group > 1 else loops.spatial[-1:]
    outer = loops.spatial[: -len(inner)]
    if not outer or not loops.reads or inner[-1].vars[0] is not loops.definition.axes[-1]:
        schedule_elementwise(loops)
        return
    read = max(loops.reads, key=lambda read: read.buffer.size)
    if stride(read, inner[0]) != 1 or size_of(inner) > loops.lanes * loops.max_unroll:
        if group > 1:
            loops.spatial = [*outer, loops.fuse(inner)]
        schedule_elementwise(loops)
        return
    outer.sort(key=lambda dim: -abs(stride(read, dim) or 0))
    vector, threads = loops.fuse(inner), loops.choose_threads()
    if threads > 1:
        loops.place_tasks([outer.pop(0)], threads)
    loops.place_inner([*outer, vector])
    loops.stage.vectorize(vector.axis)
    far = [d for d in outer if abs(stride(read, d) or 0) * read.dtype.bytes >= _FAR_STRIDE_BYTES]
    if far and read.buffer.bytes > loops.target.l2_bytes and not loops.is_root:
        options = [0, _PREFETCHED_ROWS // 2, _PREFETCHED_ROWS]
        ahead = loops.knob("prefetch", options, _PREFETCHED_ROWS)
        if ahead and isinstance(read.buffer, Array):
            loops.stage.prefetch(Tensor(read.buffer), far[-1].axis, ahead)
