"""Reductions whose lanes run along the results: contractions, convolutions, pools, column sums.

for each task:                        a batch, a block of columns and a run of rows
  for each block of terms:
    pack the block's panels
    for each tile's rows:
      for each tile's columns:
        for each term: totals += ...  in registers
"""

from dataclasses import dataclass

from tensorsched.ir.expr import Read, Var
from tensorsched.language.definition import Array
from tensorsched.language.tensor import Tensor
from tensorsched.lowering.vectors import lanes_for
from tensorsched.schedule import Axis
from tensorsched.sketch import costs
from tensorsched.sketch.blocking import choose_blocks
from tensorsched.sketch.elementwise import schedule_elementwise
from tensorsched.sketch.packing import Place, is_read_once, pack, panel_to_pack
from tensorsched.sketch.register_tile import Tile, Tiling, choose_tile
from tensorsched.sketch.work import Dim, Work, size_of

_SHORT_LOOP = 4


@dataclass(frozen=True)
class Repetition:
    """A stage runs again for each step of `var`, `rows` in all, inside a loop at `place`."""

    place: Place | None
    var: Var
    rows: int


def schedule_tiles(tiling: Tiling, repetition: Repetition | None = None) -> None:
    work = tiling.work
    threads, tile = work.threads(), choose_tile(tiling)
    if len(work.terms) > 1 and not tiling.window and tiling.slides(work.terms[-1]):
        # Unrolled, it would keep the rows' common elements in registers that the totals need.
        work.terms[-2:] = work.terms[:-3:-1]
    repeats = repetition and all(repetition.var not in read.vars for read in tiling.panels)
    hoisted = repetition if repeats else None
    panel = panel_to_pack(tiling, tile, hoisted.rows if hoisted else size_of(tiling.rows))
    whole = panel is not None and _is_packed_whole(work, panel)
    repacks = panel is not None and not whole and not hoisted
    blocks = choose_blocks(tiling, tile, threads, panel is not None, repacks)

    batches = [dim for dim in work.dims if dim is not tiling.columns and dim not in tiling.rows]
    rows = list(tiling.rows)
    if tile.joins_rows:
        rows[-2:] = [work.join(rows[-2:])]
    runs, rows = work.carve(rows, blocks.height, tile.rows) if work.is_root else ([], rows)
    column_blocks, columns = work.split(tiling.columns, blocks.width)
    task = work.share([*batches, column_blocks, *runs], threads)
    assert task is not None
    group = tiling.instruction.group if tiling.instruction else 1
    passes, terms = work.carve(work.terms, blocks.depth, max(group, _SHORT_LOOP))
    unrolled_rows = []
    if rows:
        rows[-1], row = work.split(rows[-1], tile.rows)
        unrolled_rows = [row]
    column_tiles, vector = work.split(columns, tile.vectors * tiling.lanes)
    _innermost(tiling, tile, [*passes, *rows, column_tiles], terms, unrolled_rows, vector)

    if panel is not None:
        block = work.stage, passes[-1].axis if passes else task
        copy = pack(tiling, tile, panel, None if whole else hoisted.place if hoisted else block)
        assert isinstance(panel.buffer, Array)
        far = copy if whole else Tensor(panel.buffer)
        is_far = work.is_root and far._array.bytes > work.target.l2_bytes * threads
        copy_stage = work.context.schedule[copy]._number
        # An operand that is worked out as it is packed is nowhere in memory.
        is_stored = whole or panel.buffer in work.context.definition(copy_stage).inputs
        if is_far and is_stored and work.knob("fetch_panels", [False, True], whole):
            work.stage.prefetch(far, block[1])
    if work.is_root:
        _attach_feeders(work, task, column_blocks.extent, size_of([*batches, *runs]))


def _is_packed_whole(work: Work, panel: Read) -> bool:
    return panel.buffer in work.context.constant or not is_read_once(work, panel)


def _innermost(
    tiling: Tiling, tile: Tile, outer: list[Dim], terms: list[Dim], rows: list[Dim], vector: Dim
) -> None:
    work, instruction = tiling.work, tiling.instruction
    room = max(work.most_copies // (tile.rows * tile.vectors), 1)
    if instruction:
        terms[-1], group = work.split(terms[-1], instruction.group)
        vectors, lanes = work.split(vector, instruction.lanes)
        unrolled, inner = [*rows, vectors], [lanes, group]
    elif tiling.window and len(terms) > 1:
        # Row after row, so that only one window's vectors are live.
        unrolled, inner = [*rows, terms.pop()], [vector]
    elif terms[-1].extent <= min(_SHORT_LOOP, room) or tiling.window:
        unrolled, inner = [terms.pop(), *rows], [vector]
    else:
        options = [n for n in (1, 2, 4) if n <= room]
        default = max(n for n in options if terms[-1].extent % n == 0 or terms[-1].extent > 32 * n)
        terms[-1], turn = work.split(terms[-1], work.knob("unroll", options, default))
        unrolled, inner = [turn, *rows], [vector]
    work.arrange([*outer, *terms, *unrolled, *inner])
    for dim in unrolled:
        work.stage.unroll(dim.axis)
    if instruction:
        work.stage.tensorize(inner[0].axis, instruction)
    else:
        work.stage.vectorize(vector.axis)


def _attach_feeders(work: Work, task: Axis, repeats: int, parts: int) -> None:
    """Each task works out its own part of an element-wise operand, such as a padded image.

    `repeats` tasks need the same one of the `parts`.
    """
    context = work.context
    for source in work.feeders():
        feeder = context.definition(source)
        reads = [read for read in work.reads if read.buffer in feeder.outputs]
        if not reads or any(x.reads for read in reads for x in read.indices):
            continue
        own = costs.cycles(feeder, lanes_for(feeder, work.target))
        again = own * (repeats - 1) / costs.cycles(work.definition, work.lanes)
        fits = feeder.outputs[0].bytes / parts <= work.target.l2_bytes
        if again < 0.2 and context.knob(source, "attach", [False, True], fits and again < 0.01):
            context.stage(source).compute_at(work.stage, task)
            schedule_elementwise(Work(context, source))
