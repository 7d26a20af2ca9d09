"""Schedules reductions that are vectorized along their results, in the manner of a BLAS matmul.

That suits contractions, convolutions and pooling. `register_tile.py` chooses the tile,
`blocking.py` the blocks and `packing.py` the copies. This module builds the nest from them:

    for each task, in parallel:           # a batch, a block of columns and a block of rows
      for each block of terms:
        pack the block's panels
        for each row of tiles:
          for each tile in that row:
            for each term:
              totals += ...               # unrolled and vectorized, in registers
"""

from dataclasses import dataclass

from tensorsched.ir.expr import Read, Var
from tensorsched.ir.walk import reads_in
from tensorsched.language.definition import Array
from tensorsched.language.tensor import Tensor
from tensorsched.lowering import costs
from tensorsched.lowering.vectors import lanes_for
from tensorsched.schedule import Axis
from tensorsched.sketch.blocking import Blocks, choose_blocks
from tensorsched.sketch.elementwise import schedule_elementwise
from tensorsched.sketch.groups import is_contraction
from tensorsched.sketch.packing import AttachPoint, pack, pack_rows, panel_to_pack, sole_reader
from tensorsched.sketch.register_tile import Tile, Tiling, choose_tile
from tensorsched.sketch.stage_loops import Dim, StageLoops, size_of, stride

# These are hand-set estimates.
# A reduction loop of up to this many iterations is unrolled whole.
_SHORT_LOOP = 4
# An unroll factor that leaves a remainder is used only if the loop still runs more often than this.
_LONG_LOOP = 32
# Attaching a producer may make tasks repeat its work. Up to the first share of the consumer's time
# that is the default, and up to the second the tuner may try it.
_ATTACH_BY_DEFAULT, _ATTACH_AT_MOST = 0.01, 0.2
# With fewer rows than this there is too little arithmetic to hide a prefetch behind.
_ROWS_TO_PREFETCH = 4


@dataclass(frozen=True)
class EnclosingLoop:
    """For a stage in a group: the task loop around it, in which it runs once for each piece.

    The pieces of a task differ only in the stage's axis `var`, and have `rows` rows in all. A panel
    that does not depend on `var` can therefore be packed once for the task, `at` that loop.
    """

    at: AttachPoint
    var: Var
    rows: int


@dataclass(frozen=True)
class TileNest:
    """The loops of a tiled reduction. Only the loop over tasks has its place yet."""

    task: Axis
    block: Axis  # An iteration of it reads one block of the panels.
    outer: list[Dim]  # From there down to one tile.
    terms: list[Dim]
    tile: list[Dim]  # Its rows, if it has any, and its vector.
    column_tasks: int
    row_tasks: int


def schedule_tiles(tiling: Tiling, enclosing: EnclosingLoop | None = None) -> None:
    loops = tiling.loops
    cycles = max(
        costs.cycles(loops.definition, loops.lanes), costs.streaming_cycles(loops.definition)
    )
    threads, tile = loops.choose_threads(cycles), choose_tile(tiling)
    if len(loops.reducing) > 1 and not tiling.window and tiling.sliding_reads(loops.reducing[-1]):
        # If the sliding loop were innermost and unrolled, the elements that neighbouring rows share
        # would be kept in registers that the totals need. So it changes places with the next loop.
        loops.reducing[-2:] = loops.reducing[:-3:-1]
    is_invariant = enclosing and all(enclosing.var not in read.vars for read in tiling.panels)
    hoisted = enclosing if is_invariant else None
    panel = panel_to_pack(tiling, tile, hoisted.rows if hoisted else size_of(tiling.rows))
    is_whole = panel is not None and _is_packed_whole(loops, panel)
    repacks = panel is not None and not is_whole and not hoisted
    blocks = choose_blocks(tiling, tile, threads, panel is not None, repacks)

    nest = place_tiles(tiling, tile, blocks, threads, _SHORT_LOOP)
    _place_microkernel(tiling, tile, nest)

    if panel is not None:
        at = hoisted.at if hoisted else (loops.stage, nest.block)
        copy = pack(tiling, tile, panel, None if is_whole else at)
        _prefetch_next_block(loops, panel, copy, is_whole, nest.block, threads)
    elif blocks.streams_rows and nest.block != nest.task and loops.is_root:
        _prefetch_next_rows(tiling, nest.block)
    pack_rows(tiling, tile, blocks.depth)
    if loops.is_root:
        _prefetch_for_epilogue(tiling, nest)
        attach_producers(loops, nest)


def place_tiles(tiling: Tiling, tile: Tile, blocks: Blocks, threads: int, step: int) -> TileNest:
    """Splits the loops and places the tasks. A block has a multiple of `step` terms."""
    loops = tiling.loops
    batches = [dim for dim in loops.spatial if dim is not tiling.columns and dim not in tiling.rows]
    rows, row_blocks = list(tiling.rows), list[Dim]()
    if tile.fuses_rows:
        rows[-2:] = [loops.fuse(rows[-2:])]
    if loops.is_root:
        row_blocks, rows = loops.strip_mine(rows, blocks.height, tile.rows)
    column_blocks, columns = loops.split(tiling.columns, blocks.width)
    task = loops.place_tasks([*batches, column_blocks, *row_blocks], threads)
    assert task is not None
    term_blocks, terms = loops.strip_mine(loops.reducing, blocks.depth, step)
    tile_rows = []
    if rows:
        rows[-1], row = loops.split(rows[-1], tile.rows)
        tile_rows = [row]
    column_tiles, vector = loops.split(columns, tile.vectors * tiling.lanes)
    return TileNest(
        task=task,
        block=term_blocks[-1].axis if term_blocks else task,
        outer=[*term_blocks, *rows, column_tiles],
        terms=terms,
        tile=[*tile_rows, vector],
        column_tasks=column_blocks.extent,
        row_tasks=size_of([*batches, *row_blocks]),
    )


def _is_packed_whole(loops: StageLoops, panel: Read) -> bool:
    """Whether the whole operand is packed before the nest starts, and not block by block."""
    return panel.buffer in loops.context.constant or not sole_reader(loops, panel)


def _place_microkernel(tiling: Tiling, tile: Tile, nest: TileNest) -> None:
    """Order the loops that update one tile, and unroll and vectorize them."""
    loops, terms, (*rows, vector) = tiling.loops, nest.terms, nest.tile
    max_unroll = max(loops.max_unroll // (tile.rows * tile.vectors), 1)
    is_fixed = loops.context.stretchy.isdisjoint(terms[-1].vars)
    if tiling.window and len(terms) > 1:
        # The window goes inside the rows, so that only one row's window of vectors is live.
        unrolled = [*rows, terms.pop()]
    elif tiling.window or (is_fixed and terms[-1].extent <= min(_SHORT_LOOP, max_unroll)):
        unrolled = [terms.pop(), *rows]
    else:
        extent, options = terms[-1].extent, [n for n in (1, 2, 4) if n <= max_unroll]
        default = max(n for n in options if extent % n == 0 or extent > _LONG_LOOP * n)
        terms[-1], steps = loops.split(terms[-1], loops.knob("unroll", options, default))
        unrolled = [steps, *rows]
    loops.place_inner([*nest.outer, *terms, *unrolled, vector])
    for dim in unrolled:
        loops.stage.unroll(dim.axis)
    loops.stage.vectorize(vector.axis)


def _prefetch_next_block(
    loops: StageLoops, panel: Read, copy: Tensor, is_whole: bool, block: Axis, threads: int
) -> None:
    """If the panels are too large for the L2 caches, fetch the next block during this one."""
    assert isinstance(panel.buffer, Array)
    source = copy if is_whole else Tensor(panel.buffer)
    is_large = loops.is_root and source._array.bytes > loops.target.l2_bytes * threads
    packing = loops.context.definition(loops.context.schedule[copy]._number)
    # An operand that was inlined into its packing is not in memory, so it cannot be fetched.
    is_stored = is_whole or panel.buffer in packing.inputs
    if is_large and is_stored and loops.knob("fetch_panels", [False, True], is_whole):
        loops.stage.prefetch(source, block)


def _prefetch_next_rows(tiling: Tiling, block: Axis) -> None:
    """Keep memory busy during the arithmetic, if a matrix that is read in place exceeds L3."""
    loops = tiling.loops
    matrix = max((read.buffer for read in tiling.panels), key=lambda x: x.bytes, default=None)
    if isinstance(matrix, Array) and matrix.bytes > loops.target.l3_bytes // 2:
        pays = size_of(tiling.rows) >= _ROWS_TO_PREFETCH and matrix.bytes > loops.target.l3_bytes
        if loops.knob("fetch_rows", [False, True], pays):
            loops.stage.prefetch(Tensor(matrix), block)


def _prefetch_for_epilogue(tiling: Tiling, nest: TileNest) -> None:
    """Fetch what the epilogue will read for the next row of tiles, such as a residual.

    The hardware does not foresee a task's strip of a large array. A long epilogue also fills the
    core's window of instructions, and then waits for its cache misses one by one.
    """
    loops = tiling.loops
    is_strip = nest.column_tasks > 1 and nest.block == nest.task and len(nest.tile) > 1
    if not is_strip or not is_contraction(loops.definition):
        return
    operands = {read.buffer for read in loops.reads}
    arrays = [
        read.buffer
        for read in reads_in(loops.definition.results)
        if isinstance(read.buffer, Array) and read.buffer not in operands
        if read.buffer.bytes > loops.target.l2_bytes and stride(read, tiling.columns) == 1
    ]
    if arrays and loops.knob("fetch_epilogue", [False, True], True):
        for array in dict.fromkeys(arrays):
            loops.stage.prefetch(Tensor(array), nest.outer[-2].axis)


def attach_producers(loops: StageLoops, nest: TileNest) -> None:
    """Let each task compute its own part of an element-wise operand, such as a padded image."""
    # The tasks divide the operand into `parts` parts, and `repeats` tasks need each of them.
    context, repeats, parts = loops.context, nest.column_tasks, nest.row_tasks
    for number in loops.private_producers():
        producer = context.definition(number)
        reads = [read for read in loops.reads if read.buffer in producer.outputs]
        # With an index that comes from data, a task might need any part of the operand.
        if not reads or any(x.reads for read in reads for x in read.indices):
            continue
        cycles = costs.cycles(producer, lanes_for(producer, loops.target))
        overhead = cycles * (repeats - 1) / costs.cycles(loops.definition, loops.lanes)
        # A part that spills from L2 to L3 still costs less than a trip of the whole to memory.
        room = max(loops.target.l2_bytes, loops.target.l3_bytes // (2 * loops.target.threads))
        fits = producer.outputs[0].bytes / parts <= room
        pays = fits and overhead < _ATTACH_BY_DEFAULT
        if overhead < _ATTACH_AT_MOST and context.knob(number, "attach", [False, True], pays):
            context.stage(number).compute_at(loops.stage, nest.task)
            schedule_elementwise(StageLoops(context, number))
