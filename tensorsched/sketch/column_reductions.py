"""Schedules reductions down columns, which read each element of a matrix once.

Nothing is reused, so the goal is to read memory in the order in which it lies. A pass takes a few
whole rows, and the totals wait in a cache between passes. If there are many rows, each task takes a
part of them, and a second stage combines the parts. For 4096 rows of 4096 on 2 threads:

    for j in range(4096):              for part in parallel(4):
      for k in range(4096):              for each 8 rows of that part:
        y[j] += x[k, j]                    for each tile of 8 vectors:
                                             for each of those rows:
                                               y.partial[part, j] += x[k, j]
                                       y[j] = the sum of y.partial[:, j]

A short row would leave lanes idle, and too few totals to hide their latency. So several rows are
then joined into one, each with partial results of its own: 16 rows of 3 fill 48 lanes.
"""

import math
from itertools import compress
from typing import NamedTuple

from tensorsched import limits
from tensorsched.ir import index
from tensorsched.ir.expr import Read, Var
from tensorsched.ir.walk import reads_in
from tensorsched.language.definition import Definition
from tensorsched.lowering import costs
from tensorsched.lowering.vectors import lanes_for
from tensorsched.sketch.context import Context
from tensorsched.sketch.stage_loops import Dim, StageLoops, size_of

# These were chosen by measuring on a Zen 5. They only set the defaults.
# With fewer terms, a stage is more like a stencil, and its tiles unroll them.
_MIN_TERMS = 8
# The vectors of a tile, and those of one whose terms have so many operations that they need the
# registers for their constants.
_VECTORS, _HEAVY_VECTORS, _HEAVY_OPERATIONS = 8, 4, 16
# Each row of a pass is a stream for the hardware to prefetch, so there are fewer beyond L3.
_ROWS_IN_A_PASS, _ROWS_FROM_MEMORY = 16, 8
# The terms are unrolled if they and the tile come to no more vectors than this.
_UNROLLED_VECTORS = 16
_PARTS_PER_THREAD = 2
# Each partial result takes at least this many terms, so that combining them costs little.
_TERMS_IN_A_PARTIAL = 64
# Rows are joined only if that is faster by this factor.
_JOINING_GAIN = 1.2
# A group cuts the columns into strips of about this many bytes.
_STRIP_BYTES = 4 * costs.CACHE_LINE


class Columns(NamedTuple):
    """A reduction's `matrix`, and those of its `axes` that run along one contiguous row of it."""

    matrix: Read
    axes: tuple[Var, ...]

    @property
    def width(self) -> int:
        return math.prod(axis.extent for axis in self.axes)


def find_columns(context: Context, stage: Definition) -> Columns | None:
    """What makes a stage a reduction down columns. Constants are left to tiles, which pack them."""
    if stage.reduction is None or context.target.gpu or not costs.points(stage):
        return None
    axes = [axis for axis in stage.axes if axis.extent > 1]
    terms = [axis for axis in stage.reduce_axes if axis.extent > 1]
    reads = [x for x in reads_in(stage.reduction.terms) if x.vars.issuperset([*axes, *terms])]
    if not reads or not axes or _terms(stage) < _MIN_TERMS:
        return None
    matrix = max(reads, key=lambda read: read.buffer.size)
    strides = {axis: _stride(matrix, axis) for axis in (*axes, *terms)}
    # Windows that overlap step through the matrix alike along two axes, or span more than it has.
    overlaps = len(set(strides.values())) < len(strides)
    overlaps = overlaps or costs.points(stage) >= 2 * matrix.buffer.size
    if overlaps or strides[axes[-1]] != 1 or matrix.buffer in context.constant:
        return None
    row, by_stride = axes[-1:], {strides[axis]: axis for axis in axes}
    while outer := by_stride.get(math.prod(axis.extent for axis in row)):
        row.insert(0, outer)
    return None if None in strides.values() else Columns(matrix, tuple(row))


def _stride(read: Read, var: Var) -> int | None:
    return index.stride(index.flatten(read.indices, read.buffer.strides), var)


def _terms(stage: Definition) -> int:
    return math.prod(axis.extent for axis in stage.reduce_axes)


def _cycles(context: Context, stage: Definition) -> float:
    return max(costs.cycles(stage, lanes_for(stage, context.target)), costs.streaming_cycles(stage))


def _most_vectors(context: Context, stage: Definition) -> int:
    """How many vectors of results a tile may have. Their totals take up to half the registers."""
    fitting = max(context.target.vector_registers // (2 * len(stage.kind.state)), 1)
    is_heavy = costs.operations_per_term(stage) >= _HEAVY_OPERATIONS
    return min(fitting, _HEAVY_VECTORS if is_heavy else _VECTORS)


def needs_whole_rows(context: Context, stage: Definition) -> bool:
    """Whether a stage is a reduction down columns that should stay out of its consumer's group.

    There it would run once for each strip of columns. That pays only if a strip stays in the L2
    cache for the group's later stages, and if its short runs need not come from beyond L3.
    """
    if (columns := find_columns(context, stage)) is None:
        return False
    target, terms = context.target, _terms(stage)
    row_bytes, room = columns.width * columns.matrix.dtype.bytes, target.l2_bytes // 2
    if math.prod(stage.shape) == columns.width and _rows_to_join(context, stage, columns) > 1:
        return True
    if terms * row_bytes <= room or terms <= _TERMS_IN_A_PARTIAL:
        return False
    return terms * _STRIP_BYTES > room or columns.matrix.buffer.bytes > target.l3_bytes // 4


def _rows_to_join(context: Context, stage: Definition, columns: Columns) -> int:
    """How many neighbouring rows to take as one, so that they fill a tile of whole vectors."""
    along, width, lanes = stage.reduce_axes[-1], columns.width, lanes_for(stage, context.target)
    if _stride(columns.matrix, along) != width or not context.symbolic.isdisjoint(columns.axes):
        return 1
    most = min(_most_vectors(context, stage) * lanes // width, along.extent // _TERMS_IN_A_PARTIAL)

    def cycles_per_row(rows: int) -> float:
        return max(costs.ceil_div(rows * width, lanes), costs.LATENCY) / rows

    best = min(range(1, max(most, 1) + 1), key=cycles_per_row)
    return best if _JOINING_GAIN * cycles_per_row(best) <= cycles_per_row(1) else 1


def _parts(context: Context, number: int, columns: Columns, joined: int) -> int:
    """Into how many parts the threads need the terms to be cut."""
    stage, threads = context.definition(number), context.target.threads
    batches = math.prod(stage.shape) // columns.width
    # A thread that reads the same part of a huge matrix in every call finds some of it in its L3.
    is_huge = columns.matrix.buffer.bytes > context.target.l3_bytes
    wanted = costs.ceil_div((1 if is_huge else _PARTS_PER_THREAD) * threads, batches)
    most = _terms(stage) // (joined * _TERMS_IN_A_PARTIAL)
    if min(threads, wanted, most) < 2 or _cycles(context, stage) < costs.PARALLEL_CYCLES:
        return 1
    usual = min(wanted, most // threads * threads or most)
    return context.knob(number, "parts", [1, *costs.around(usual, 2, most, reach=2)], usual)


def split_columns(context: Context, number: int, columns: Columns, least: int) -> int | None:
    """Make partial results for `least` parts or more, and give their stage. None if none pay."""
    definition, stage = context.definition(number), context.stage(number)
    joined = _rows_to_join(context, definition, columns)
    parts = max(_parts(context, number, columns, joined), least)
    if parts == joined == 1 or len(definition.shape) + (parts > 1) + (joined > 1) > limits.RANK:
        return None
    terms, kept = list(stage.reduce_axes), []
    extents = [axis.extent for axis in definition.reduce_axes]
    if joined > 1:
        terms[-1], row = stage.split(terms[-1], joined)
        extents[-1], kept = costs.ceil_div(extents[-1], joined), [row]
    at = next((n for n, x in enumerate(extents) if x >= parts), extents.index(max(extents)))
    if parts > 1:
        kept.insert(0, stage.split(terms[at], costs.ceil_div(extents[at], parts))[0])
    partial = context.schedule[context.schedule.rfactor(stage, kept)]._number
    # Of a symbolic axis that was cut into parts, the number of parts varies, and not their length.
    made = context.definition(partial)
    varying = [made.axes[0] if parts > 1 and n == at else x for n, x in enumerate(made.reduce_axes)]
    for kind in context.symbolic, context.stretchy:
        kind.update(compress(varying, [axis in kind for axis in definition.reduce_axes]))
    return partial


def _reads_line_by_line(context: Context, stage: Definition, columns: Columns) -> bool:
    """On a Zen 3, rows from memory arrive fastest if a tile takes one cache line of each."""
    target, is_light = context.target, costs.operations_per_term(stage) == 1
    is_huge = columns.matrix.buffer.bytes > target.l3_bytes
    return is_huge and is_light and target.vector_bytes < costs.CACHE_LINE


def schedule_columns(loops: StageLoops, columns: Columns) -> None:
    context, stage, target = loops.context, loops.definition, loops.target
    threads = loops.choose_threads(_cycles(context, stage))
    most = min(_most_vectors(context, stage), loops.max_unroll)
    outer, row = _fused_row(loops, columns, most * loops.lanes)
    vectors = costs.even_part(costs.ceil_div(row.extent, loops.lanes), most)
    if row.extent > most * loops.lanes:
        if _reads_line_by_line(context, stage, columns):
            vectors = min(costs.CACHE_LINE // target.vector_bytes, most)
        vectors = loops.knob("vectors", costs.around(most, 1, most, reach=2), vectors)
    tile = vectors * loops.lanes
    # The totals of a block stay in L1. The blocks are narrower if the threads need more of them.
    width = target.l1_bytes // 2 // sum(each.dtype.bytes for each in stage.kind.state)
    width = min(width, costs.ceil_div(row.extent, costs.ceil_div(threads, size_of(outer))))
    blocks, block = loops.split(row, costs.even_part(row.extent, width + tile - 1, tile))
    tiles, vector = loops.split(block, tile)
    loops.place_tasks([*outer, blocks], threads)

    depth = limits.TERMS_IN_A_TOTAL
    if tiles.extent > 1:
        # The passes are summed in turn, so accuracy limits their number too.
        least = min(costs.ceil_div(size_of(loops.reducing), depth), depth)
        is_large = columns.matrix.buffer.bytes > target.l3_bytes // 2
        usual = max(_ROWS_FROM_MEMORY if is_large else _ROWS_IN_A_PASS, least)
        depth = loops.knob("depth", costs.around(usual, least, depth), usual)
    passes, rows = loops.strip_mine(loops.reducing, depth)
    loops.place_inner([*passes, tiles, *rows, vector])
    is_fixed = rows and context.symbolic.isdisjoint(rows[-1].vars)
    if is_fixed and rows[-1].extent * vectors <= min(_UNROLLED_VECTORS, loops.max_unroll):
        loops.stage.unroll(rows[-1].axis)
    loops.stage.vectorize(vector.axis)


def _fused_row(loops: StageLoops, columns: Columns, tile: int) -> tuple[list[Dim], Dim]:
    """The loops around a row, and one loop along as much of it as can be fused."""
    dims = {dim.vars[0]: dim for dim in loops.spatial}
    *others, row = [dims[axis] for axis in columns.axes if axis in dims] or loops.spatial[-1:]
    fused = [row]
    for dim in reversed(others if loops.is_root else []):
        # Within one tile, it is known at compile time which element each lane reads.
        is_fixed = loops.context.symbolic.isdisjoint(dim.vars + row.vars)
        if not (is_fixed and dim.extent * row.extent <= tile) and not loops.is_contiguous(dim, row):
            break
        row, fused = loops.fuse([dim, row]), [dim, *fused]
    return [dim for dim in loops.spatial if dim not in fused], row
