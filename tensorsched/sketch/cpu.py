"""The rules for a CPU, in the order in which they apply.

Inlining comes first. The remaining stages are then scheduled from the outputs back to the inputs,
so that a consumer can take its producers into its own loops before they are scheduled alone.
"""

import math
from collections.abc import Sequence

from tensorsched.ir.expr import Buffer
from tensorsched.language.ranges import is_unbounded
from tensorsched.lowering import costs
from tensorsched.lowering.vectors import lanes_for
from tensorsched.sketch.block_sums import find_block_sums
from tensorsched.sketch.column_reductions import find_columns, schedule_columns
from tensorsched.sketch.context import Context
from tensorsched.sketch.elementwise import schedule_elementwise
from tensorsched.sketch.groups import MIN_PIECE_ROWS, Group, find_group, is_contraction
from tensorsched.sketch.inlining import inline_at_the_root, inline_stages
from tensorsched.sketch.narrow_products import schedule_narrow, second_name
from tensorsched.sketch.narrow_tile import NarrowTiling, narrow_tiling
from tensorsched.sketch.pipeline_loops import schedule_pipeline
from tensorsched.sketch.pipelines import find_pipeline
from tensorsched.sketch.ragged import is_a_short_gather, schedule_ragged
from tensorsched.sketch.register_tile import Tiling
from tensorsched.sketch.row_reductions import row_cycles, schedule_rows
from tensorsched.sketch.scans import tile_rows
from tensorsched.sketch.splitting import split_reduction
from tensorsched.sketch.stage_loops import Dim, StageLoops, size_of
from tensorsched.sketch.tiled_reductions import EnclosingLoop, schedule_tiles
from tensorsched.sketch.updates import schedule_update, split_update
from tensorsched.sketch.windows import expand_windows

# A stage with fewer iterations than this keeps its plain loops, which compile faster.
TINY = 4

# These are hand-set estimates.
# The tuner may try any choice of the vector loop whose estimate is within this factor of the best.
_LANES_TOLERANCE = 1.3
# A piece that is cut in whole vectors or whole tiles holds at least this many of them.
_MIN_UNITS_PER_PIECE = 4
# In a group with contractions, each thread gets this many tasks, to balance the load.
_TASKS_PER_THREAD = 4


def cpu_rules(context: Context) -> None:
    expand_windows(context)
    inline_stages(context)
    pending = context.state.stages()
    rank = {number: n for n, number in enumerate(pending)}
    while pending:
        number = pending.pop()
        if number in context.scheduled or number not in context.state.plans:
            continue
        definition = context.definition(number)
        if costs.points(definition) < TINY:
            context.scheduled.add(number)
            continue
        if definition.update:
            if number in rank and (partial := split_update(context, number)) is not None:
                pending += [context.producers(partial)[0], partial]  # its start, and itself
                _schedule_stage(StageLoops(context, number))
            else:
                schedule_update(StageLoops(context, number))
            continue
        if any(map(is_unbounded, definition.reduce_axes)):
            schedule_ragged(StageLoops(context, number))
            continue
        # A stage of partial results has no rank, and so is not split again.
        may_split = definition.reduction is not None and number in rank
        if find_block_sums(context, number):
            _schedule_stage(StageLoops(context, number))
            continue
        if may_split and (partial := split_reduction(context, number)) is not None:
            pending.append(partial)
            _schedule_stage(StageLoops(context, number))
            continue
        if definition.is_map and number in rank and inline_at_the_root(context, number):
            continue
        if pipeline := find_pipeline(context, number, rank):
            schedule_pipeline(StageLoops(context, number), pipeline, _schedule_stage)
            continue
        group = find_group(context, number, rank)
        if group.members:
            _schedule_group(StageLoops(context, number), group)
        else:
            _schedule_stage(StageLoops(context, number))


def _schedule_stage(loops: StageLoops, enclosing: EnclosingLoop | None = None) -> None:
    """Choose which loop to vectorize, which in turn decides the rule that schedules the stage."""
    if not loops.reducing:
        schedule_elementwise(loops)
        return
    if is_a_short_gather(loops):
        schedule_ragged(loops)
        return
    is_in_blocks = find_block_sums(loops.context, loops.number)
    if (
        loops.spatial
        and not is_in_blocks
        and (columns := find_columns(loops.context, loops.definition))
    ):
        schedule_columns(loops, columns)
        return
    context = loops.context
    if is_contraction(loops.definition) and (copy := second_name(loops)) is not None:
        _schedule_reduction(StageLoops(context, loops.number), enclosing)
        if copy in context.state.plans and copy not in context.scheduled:
            context.stage(copy).inline()
    else:
        _schedule_reduction(loops, enclosing)


def _schedule_reduction(loops: StageLoops, enclosing: EnclosingLoop | None) -> None:
    if loops.is_root:
        loops.split_divided_indices()
    tilings = {f"axis {n}": tiling for n, tiling in enumerate(_tilings(loops)) if tiling}
    cycles = {name: tiling.cycles for name, tiling in reversed(tilings.items())}
    if not any(isinstance(x, NarrowTiling) and x.needs_tiles for x in tilings.values()):
        cycles["terms"] = row_cycles(loops)
    if shared := {name: cycles[name] for name in tilings if tilings[name].packing}:
        cycles = shared
    best = min(cycles, key=cycles.__getitem__)
    options = [name for name in cycles if cycles[name] <= _LANES_TOLERANCE * cycles[best]]
    chosen = loops.knob("lanes", options, best)
    if chosen not in tilings:
        schedule_rows(loops)
    elif isinstance(tiling := tilings[chosen], NarrowTiling):
        for number in schedule_narrow(tiling, enclosing):
            _schedule_stage(StageLoops(loops.context, number))
    else:
        schedule_tiles(tiling, enclosing)


def _tilings(loops: StageLoops) -> Sequence[Tiling | None]:
    """For each loop over results, the tiling that vectorizes it, unless that is out of the race."""
    sums = find_block_sums(loops.context, loops.number)
    narrow = [narrow_tiling(loops, dim, sums) for dim in loops.spatial]
    if any(each and each.needs_tiles for each in narrow):
        return narrow
    return [each or Tiling(loops, dim) for each, dim in zip(narrow, loops.spatial, strict=True)]


def _schedule_group(anchor: StageLoops, group: Group) -> None:
    """Cut the anchor into pieces that fit a cache, and run every member once for each piece."""
    context, target = anchor.context, anchor.target
    definitions = [context.definition(number) for number in group.axes]
    local: set[Buffer] = {array for each in definitions[1:] for array in each.outputs}
    has_contraction = any(map(is_contraction, definitions))
    cycles = sum(costs.cycles(each, lanes_for(each, target)) for each in definitions)
    threads = anchor.choose_threads(cycles)
    shared = [dim for axis in group.shared for dim in anchor.spatial if dim.vars[0] is axis]

    size, unit = _piece_size(anchor, group, shared, local, has_contraction, threads)
    pieces, inside = anchor.strip_mine(shared, size, unit)
    if not pieces:  # The members need a loop to attach to, even if it runs only once.
        once, inside[0] = anchor.split(inside[0], inside[0].extent)
        pieces = [once]
    last_cut, task, pieces_per_task = pieces[-1], None, 1
    if has_contraction:
        # A task takes several pieces, so that it packs the operands that they share only once.
        all_tasks = _TASKS_PER_THREAD * threads if threads > 1 else 1
        # A symbolic batch may be 1, or odd, so it is not counted on to feed the threads.
        sure = [dim for dim in pieces[:-1] if context.symbolic.isdisjoint(dim.vars)]
        tasks = costs.ceil_div(all_tasks, size_of(sure))
        pieces_per_task = costs.ceil_div(last_cut.extent, tasks)
        pieces[-1], within_task = anchor.split(last_cut, pieces_per_task)
        task = anchor.place_tasks(pieces, threads)
        piece = anchor.place_tasks([within_task], 1)
    else:
        piece = anchor.place_tasks(pieces, threads)
    assert piece is not None
    anchor.keep_inner_parts(shared, inside)
    anchor.is_root = False

    for number, matches in group.axes.items():
        if number not in context.state.plans:
            continue
        if number != anchor.number:
            context.stage(number).compute_at(anchor.stage, piece)
        loops = anchor if number == anchor.number else StageLoops(context, number)
        loops.local = local
        enclosing = None
        if task:
            rows = pieces_per_task * math.prod(dim.extent for dim in inside)
            enclosing = EnclosingLoop((anchor.stage, task), matches[last_cut.vars[0]].axis, rows)
        _schedule_stage(loops, enclosing)


def _piece_size(
    anchor: StageLoops,
    group: Group,
    shared: list[Dim],
    local: set[Buffer],
    has_contraction: bool,
    threads: int,
) -> tuple[int, int]:
    """How many iterations of the `shared` loops make a piece, and the unit in which it is cut."""
    target, output, count = anchor.target, anchor.definition.outputs[0], size_of(shared)
    unit = MIN_PIECE_ROWS if has_contraction else 1
    if shared[-1] is anchor.spatial[-1]:  # The cut crosses the rows, so keep cache lines whole.
        unit = max(anchor.lanes, costs.CACHE_LINE // output.dtype.bytes)
    else:  # A scan along the rows needs enough of them for its lanes.
        unit = max(unit, *(tile_rows(anchor.context.definition(x), target) for x in group.axes))
    stored = sum(array.bytes for array in local) + output.bytes
    # The rest of the cache is left for the inputs, and for a contraction's packed operand.
    room = target.l2_bytes // 4 if has_contraction else target.l1_bytes // 2
    size = max(room * count // stored, _MIN_UNITS_PER_PIECE * unit if unit > 1 else 1)
    units = max(min(size, count // threads) // unit, 1)
    units = anchor.knob("piece", costs.around(units, 1, costs.ceil_div(count, unit)), units)
    return unit * units, unit
