"""The rules for a processor, in the order in which they apply."""

import math

from tensorsched.ir.expr import Buffer
from tensorsched.lowering.vectors import lanes_for
from tensorsched.sketch import costs
from tensorsched.sketch.elementwise import schedule_elementwise
from tensorsched.sketch.groups import TILE_ROWS, Group, find_group, is_contraction
from tensorsched.sketch.inlining import inline_stages
from tensorsched.sketch.register_tile import Tiling
from tensorsched.sketch.rows import row_cycles, schedule_rows
from tensorsched.sketch.splitting import split_reduction
from tensorsched.sketch.tiles import Repetition, schedule_tiles
from tensorsched.sketch.work import Context, Work, size_of

# A stage this small runs as plain loops, which compile faster.
TINY = 4


def cpu_rules(context: Context) -> None:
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
        may_split = definition.reduction is not None and number in rank
        if may_split and (partial := split_reduction(context, number)) is not None:
            pending.append(partial)
            _schedule_stage(Work(context, number))
            continue
        group = find_group(context, number, rank)
        if group.members:
            _schedule_group(Work(context, number), group)
        else:
            _schedule_stage(Work(context, number))


def _schedule_stage(work: Work, repetition: Repetition | None = None) -> None:
    """Choose which loop the lanes run along, and with that the rule."""
    if not work.terms:
        schedule_elementwise(work)
        return
    if work.is_root:
        work.split_at_periods()
    tilings = {f"axis {n}": Tiling(work, dim) for n, dim in enumerate(work.dims)}
    ways = {name: tiling.cycles for name, tiling in reversed(tilings.items())}
    ways["terms"] = row_cycles(work)
    best = min(ways, key=ways.__getitem__)
    way = work.knob("lanes", [name for name in ways if ways[name] <= 1.3 * ways[best]], best)
    if way in tilings:
        schedule_tiles(tilings[way], repetition)
    else:
        schedule_rows(work)


def _schedule_group(anchor: Work, group: Group) -> None:
    """Cut the anchor into pieces that fit a cache, and run every member once for each piece."""
    context, target = anchor.context, anchor.target
    definitions = [context.definition(number) for number in group.ties]
    local: set[Buffer] = {array for each in definitions[1:] for array in each.outputs}
    products = any(map(is_contraction, definitions))
    threads = anchor.threads(sum(costs.cycles(d, lanes_for(d, target)) for d in definitions))
    shared = [dim for axis in group.shared for dim in anchor.dims if dim.vars[0] is axis]
    count = size_of(shared)

    granule = TILE_ROWS if products else 1
    if shared[-1] is anchor.dims[-1]:
        granule = max(anchor.lanes, costs.CACHE_LINE // anchor.definition.outputs[0].dtype.bytes)
    stored = sum(array.bytes for array in local) + anchor.definition.outputs[0].bytes
    room = target.l2_bytes // 4 if products else target.l1_bytes // 2
    size = max(room * count // stored, 4 * granule if granule > 1 else 1)
    for n, dim in enumerate(shared):  # what pieces have in common is worked out twice
        halo = max(ties[dim.vars[0]].halo for ties in group.ties.values())
        size = max(size, 8 * halo * size_of(shared[n + 1 :]))
    size = max(min(size, count // threads) // granule, 1)
    size = granule * anchor.knob(
        "piece", costs.around(size, 1, costs.ceil_div(count, granule)), size
    )

    pieces, inside = anchor.carve(shared, size, granule)
    if not pieces:
        pieces, inside[0] = [(cut := anchor.split(inside[0], inside[0].extent))[0]], cut[1]
    stepped, task, steps = pieces[-1], None, 1
    if products:  # a task takes several pieces, for which it packs the other operands once
        wanted = costs.ceil_div(4 * threads if threads > 1 else 1, size_of(pieces[:-1]))
        steps = costs.ceil_div(stepped.extent, wanted)
        pieces[-1], turns = anchor.split(stepped, steps)
        task = anchor.share(pieces, threads)
        piece = anchor.share([turns], 1)
    else:
        piece = anchor.share(pieces, threads)
    assert piece is not None
    within = {dim.vars[0]: dim for dim in inside}
    anchor.dims = [
        within.get(d.vars[0], d) for d in anchor.dims if d not in shared or d.vars[0] in within
    ]
    anchor.is_root = False

    for number, ties in group.ties.items():
        if number not in context.state.plans:
            continue
        if number != anchor.number:
            context.stage(number).compute_at(anchor.stage, piece)
        work = anchor if number == anchor.number else Work(context, number)
        work.local = local
        rows = steps * math.prod(dim.extent for dim in inside)
        place = (anchor.stage, task) if task else None
        _schedule_stage(work, Repetition(place, ties[stepped.vars[0]].axis, rows) if task else None)
