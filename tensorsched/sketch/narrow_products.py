"""Schedules a product of narrow types, with its weights kept narrow in memory.

The nest is that of `tiled_reductions.py`. What differs is how the operands get to the tile:

    once, when the kernel is loaded:      pack each constant of the panel, in its narrowest form
    convert the rows' operand, if the tile wants it in another type
    for each task, in parallel:
      for each block of terms:
        unpack the block's panels         # only for many rows; a few do it in registers
        for each tile: ...

`narrow_operands.py` finds the operands, and `narrow_tile.py` prices the tiles.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from tensorsched import limits
from tensorsched.ir.expr import Read, Var
from tensorsched.ir.intervals import unwidened
from tensorsched.ir.types import DType
from tensorsched.ir.walk import reads_in
from tensorsched.language.definition import Array
from tensorsched.language.tensor import Tensor
from tensorsched.lowering import costs
from tensorsched.schedule import Axis
from tensorsched.schedule.custom_instruction import operands_in
from tensorsched.schedule.operands import UINT4, Part, find_part, tensors_of
from tensorsched.sketch.block_sums import has_narrow_reads
from tensorsched.sketch.blocking import choose_blocks
from tensorsched.sketch.context import Context, Packing
from tensorsched.sketch.narrow_operands import Operands
from tensorsched.sketch.narrow_tile import ROWS_TO_UNPACK, NarrowTiling
from tensorsched.sketch.packing import inline_source, schedule_copy, sole_reader
from tensorsched.sketch.register_tile import Tile, choose_tile
from tensorsched.sketch.stage_loops import Dim, StageLoops, size_of, stride_in
from tensorsched.sketch.tiled_reductions import (
    EnclosingLoop,
    TileNest,
    attach_producers,
    place_tiles,
)

# Without an instruction, a word of 32 bits holds one lane's next 8 nibbles. With one, a byte holds
# the nibbles of two steps, so that a mask and a shift give whole operands.
_NIBBLES_IN_A_LANE, _NIBBLES_IN_A_BYTE = 8, 2
# The loop over a tile's steps is unrolled to about this many updates of a total.
_UNROLLED_UPDATES = 32
# How far the hints run ahead of a stream of weights. This was the best on a Zen 3.
_PREFETCHED_BYTES = 2048


def schedule_narrow(tiling: NarrowTiling, enclosing: EnclosingLoop | None) -> list[int]:
    """Gives the stages that it has added and left for the other rules."""
    loops, context = tiling.loops, tiling.loops.context
    if tiling.unpacking and size_of(tiling.rows) >= ROWS_TO_UNPACK // 4:
        tiling = replace(
            tiling, unpacks_once=loops.knob("unpack", [False, True], tiling.copies_panel)
        )
    product, first_new = tiling.product, len(context.state.stage_names)
    cycles = max(costs.cycles(product.stage, loops.lanes), costs.streaming_cycles(product.stage))
    threads, tile = loops.choose_threads(cycles), choose_tile(tiling)
    blocks = choose_blocks(tiling, tile, threads, packs=True, repacks=tiling.copies_panel)
    layouts = _Layouts(tiling, tile)

    _convert_rows(tiling, tile)
    packed = _pack_constants(product, layouts)
    if tiling.sums:
        packed += _pack_constants(tiling.outer, layouts)
    copies = _unpack_panels(product, layouts) if tiling.copies_panel else []
    for number in copies:
        _inline_sources(context, number, loops)
    around = context.state.plans[loops.number].computed_at
    piece = loops.placed[-1] if loops.placed and not loops.is_root else None

    step = 1 if tiling.sums else max(product.block, layouts.word(product), layouts.group)
    nest = place_tiles(tiling, tile, blocks, threads, step)
    if tiling.sums is None:
        _place_microkernel(tiling, loops, tile, layouts, nest.outer, nest.terms, nest.tile)
    else:
        loops.place_inner([*nest.outer, *nest.terms, *nest.tile])
        _mark_tile(loops, nest.tile)
        context.stage(product.number).compute_at(loops.stage, nest.terms[-1].axis)
        inner = StageLoops(context, product.number)
        own = sorted(inner.spatial, key=lambda dim: dim.vars[0] is product.column)
        _place_microkernel(tiling, inner, tile, layouts, [], inner.reducing, own)

    is_invariant = enclosing and all(enclosing.var not in x.vars for x in tiling.panels)
    at = enclosing.at if enclosing and is_invariant else (loops.stage, nest.block)
    for number in copies:
        context.stage(number).compute_at(*at)
        _schedule_unpacking(StageLoops(context, number), product, layouts)
    if loops.is_root:
        _prefetch(tiling, tile, nest, packed)

    added = [n for n in context.state.stages() if n >= first_new and n not in context.scheduled]
    if loops.is_root and tiling.sums is None:
        loops.reads = reads_in(context.definition(loops.number).expressions)
        attach_producers(loops, nest)
    elif not loops.is_root:
        for number in reversed(added):  # They may read what is computed for each piece.
            if context.can_attach(number):
                owner = context.stage(around.stage) if around else loops.stage
                place = Axis(context.state, around) if around else piece
                assert place is not None
                context.stage(number).compute_at(owner, place)
    return [number for number in added if number not in context.scheduled]


def second_name(loops: StageLoops) -> int | None:
    """In `a @ a`, adds a copy for one operand, since `cache_operand` tells them by their tensors.

    The caller inlines that stage again, once the product is scheduled.
    """
    if not loops.is_root or not has_narrow_reads(loops.definition):
        return None
    for read in reversed(loops.reads):
        readers = sole_reader(loops, read)
        if readers and readers != [loops.stage] and isinstance(read.buffer, Array):
            copy = loops.context.schedule.cache_read(Tensor(read.buffer), readers=readers)
            if read.buffer in loops.context.constant:
                loops.context.constant.add(copy._array)
            return loops.context.schedule[copy]._number
    return None


def _prefetch(tiling: NarrowTiling, tile: Tile, nest: TileNest, packed: Sequence[Array]) -> None:
    """A model's other layers push even small weights out of the caches between two calls."""
    loops, size = tiling.loops, sum(array.bytes for array in packed)
    if size <= loops.target.l2_bytes // 4 or not loops.knob("fetch_panels", [False, True], True):
        return
    loop, distance = nest.block, 1
    if size_of(tiling.rows) <= tile.rows and not tiling.copies_panel:
        # Each weight is read once, so the hints run a short way ahead of the reads.
        plan = loops.context.state.plans[loops.number]
        steps = [x for x in loops.stage.loops if x.is_reduction and x._loop not in plan.kinds]
        loop = next((x for x in reversed(steps) if x.extent > 1), nest.block)
        trips = math.prod(x.extent for x in steps) * tiling.columns.extent
        each = size / trips * tile.vectors * tiling.lanes
        distance = 1 if loop == nest.block else math.ceil(_PREFETCHED_BYTES / each)
    for array in packed:
        loops.stage.prefetch(Tensor(array), loop, distance)


class _Layouts:
    """Panels of one width, in which each lane has the terms of one step side by side."""

    def __init__(self, tiling: NarrowTiling, tile: Tile) -> None:
        each, context = tiling.instruction, tiling.loops.context
        self.group, self.width = each.group if each else 1, tile.vectors * tiling.lanes
        self.in_a_lane = each.group // each._steps if each else 1
        self.constant_width, self._product = self.width, tiling.product
        if tiling.packing:
            self.constant_width = tiling.packing.width
        elif context.packings is not None and tiling.weights:
            column = tiling.loops.definition.axes.index(tiling.columns.vars[-1])
            context.packings.setdefault(tiling.weights, Packing(column, self.width, None))

    def _nibbles(self) -> int:
        return _NIBBLES_IN_A_BYTE if self.in_a_lane > 1 else _NIBBLES_IN_A_LANE

    def word(self, operands: Operands) -> int:
        """How many terms a lane gets from one load of nibbles, or else 1."""
        parts = (part for each in operands.stored.values() for part in each)
        return self.in_a_lane * self._nibbles() if any(x.dtype is UINT4 for x in parts) else 1

    def of(self, operands: Operands, part: Part, width: int) -> Callable[..., Any]:
        column, along = part.axes.index(operands.column), operands.along_terms(part)
        levels = {var: n for n, var in enumerate(operands.terms, 1)}
        level = [max(levels.get(var, 0) for var in axis.vars) for axis in part.axes]
        others = sorted((n for n in range(len(level)) if n != column), key=level.__getitem__)
        group = self.in_a_lane if operands is self._product and along is not None else 1
        nibbles = self._nibbles() if part.dtype is UINT4 else 1

        def layout(*i: Any) -> list[Any]:
            terms = [i[n] // (group * nibbles) if n == along else i[n] for n in others if level[n]]
            place = [*(i[n] for n in others if not level[n]), i[column] // width, *terms]
            place += [i[column] % width, *([i[along or 0] % group] if group > 1 else [])]
            return [*place, *([i[along or 0] // group % nibbles] if nibbles > 1 else [])]

        return layout


def _cached(
    operands: Operands, part: Part, layout: Callable[..., Any] | None = None
) -> tuple[int, Array]:
    """Applies `cache_operand`, and gives the new stage and its tensor."""
    context, first_new = operands.context, len(operands.context.state.stage_names)
    tensors = [Tensor(array) for array in tensors_of(part.expr) if isinstance(array, Array)]
    stage = context.stage(operands.number)
    copy = context.schedule.cache_operand(stage, tensors, dtype=part.dtype.name, layout=layout)
    for number in range(first_new, len(context.state.stage_names)):
        made = context.definition(number)
        if context.constant.issuperset(made.inputs) and context.symbolic.isdisjoint(part.expr.vars):
            context.constant.update(made.outputs)
    for axis, own in zip(part.axes, context.definition(first_new).axes, strict=False):
        for kind in (context.symbolic, context.stretchy) if layout is None else ():
            kind.update([] if kind.isdisjoint(axis.vars) else [own])
    if first_new + 1 < len(context.state.stage_names):
        context.inherit(first_new + 1, operands.stage)
    return first_new, copy._array


def _convert_rows(tiling: NarrowTiling, tile: Tile) -> None:
    """Every tile of columns reads the rows' operand again, so it is converted only once."""
    product, dot = tiling.product, tiling.product.dot_product
    for row in product.rows:
        part = dot.moved_row if dot and dot.moved_row else product.whole(row, dot and dot.row_type)
        if dot and row.dtype.is_float:
            part = find_part(product.stage, tensors_of(row), dot.row_type)
        if part is None:
            continue
        source = unwidened(part.expr)
        is_ready = isinstance(source, Read) and source.dtype.bits == part.dtype.bits
        if isinstance(source, Read) and dot:
            is_ready = is_ready and stride_in(source, product.terms[-1]) == 1
        is_reused = tiling.columns.extent > tile.vectors * tiling.lanes
        if part.offset or (is_reused and not is_ready):
            _inline_sources(product.context, _cached(product, part)[0], tiling.loops)


def _pack_constants(operands: Operands, layouts: _Layouts) -> list[Array]:
    packed = []
    for part in (part for each in operands.stored.values() for part in each):
        if operands.column in part.axes and len(part.axes) + 3 <= limits.RANK:
            layout = layouts.of(operands, part, layouts.constant_width)
            number, array = _cached(operands, part, layout)
            schedule_copy(StageLoops(operands.context, number), layouts.in_a_lane)
            packed.append(array)
    return packed


def _unpack_panels(product: Operands, layouts: _Layouts) -> list[int]:
    """Adds a stage for each panel, which the caller attaches."""
    context, dot, made = product.context, product.dot_product, []
    now = replace(product, stage=context.definition(product.number))
    for panel in now.panels:
        dtype: DType | None = dot.panel_type if dot else None
        part = find_part(now.stage, tensors_of(panel), dtype) if now.whole(panel) else None
        if part and product.column in part.axes and len(part.axes) + 2 <= limits.RANK:
            made.append(_cached(now, part, layouts.of(product, part, layouts.width))[0])
    return made


def _inline_sources(context: Context, copy: int, loops: StageLoops) -> None:
    for array in context.definition(copy).inputs:
        if array not in loops.local:
            inline_source(context, array, copy)


def _mark_tile(loops: StageLoops, tile: Sequence[Dim]) -> None:
    for dim in tile[:-1]:
        loops.stage.unroll(dim.axis)
    loops.stage.vectorize(tile[-1].axis)


def _place_microkernel(
    tiling: NarrowTiling, loops: StageLoops, tile: Tile, layouts: _Layouts,
    outer: Sequence[Dim], terms: Sequence[Dim], own: Sequence[Dim],
) -> None:  # fmt: skip
    """Orders the loops that update one tile, whose rows and vector are `own`."""
    product, instruction, (*terms, last) = tiling.product, tiling.instruction, terms
    steps = costs.floor_power_of_two(min(_UNROLLED_UPDATES // (tile.rows * tile.vectors), 4))
    unroll = layouts.group * (steps if layouts.group == layouts.in_a_lane else 1)
    while unroll > layouts.group and last.extent % unroll:
        unroll //= 2
    if not tiling.copies_panel:
        # The shift that takes a nibble is then a constant, and a block's scale leaves the loop.
        unroll = max(unroll, layouts.word(product))
        if product.block > unroll and product.block % unroll == 0:
            blocks, last = loops.split(last, product.block)
            terms.append(blocks)
    rolled, unrolled = loops.split(last, unroll)
    # The instruction was chosen before the operands were copied, which may have hidden a range.
    if instruction is None or not operands_in(loops.context.definition(loops.number), instruction):
        loops.place_inner([*outer, *terms, rolled, unrolled, *own])
        _mark_tile(loops, [unrolled, *own])
        return
    unrolled, group = loops.split(unrolled, instruction.group)
    vectors, lanes = loops.split(own[-1], instruction.lanes)
    loops.place_inner([*outer, *terms, rolled, unrolled, *own[:-1], vectors, lanes, group])
    for dim in unrolled, *own[:-1], vectors:
        loops.stage.unroll(dim.axis)
    loops.stage.tensorize(lanes.axis, instruction)


def _schedule_unpacking(loops: StageLoops, product: Operands, layouts: _Layouts) -> None:
    """What is packed already lies in the copy's order, so the copy only follows it."""
    count = 1 + (layouts.in_a_lane > 1)
    axes: Sequence[Var] = loops.definition.axes[-count - 1 :]
    inner = loops.spatial[-count - 1 :]
    if not any(product.stored.values()) or [dim.vars[0] for dim in inner] != [*axes]:
        schedule_copy(loops, layouts.in_a_lane)
        return
    outer, last, vector = loops.spatial[: -count - 1], inner[0], loops.fuse(inner[1:])
    word, block = (max(n // layouts.in_a_lane, 1) for n in (layouts.word(product), product.block))
    if block > word and block % word == 0:
        blocks, last = loops.split(last, block)
        outer.append(blocks)
    last, unrolled = loops.split(last, max(word, 2))
    loops.place_inner([*outer, last, unrolled, vector])
    _mark_tile(loops, [unrolled, vector])
