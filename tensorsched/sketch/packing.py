"""Copies of a tiled reduction's operands, in the order in which the tiles read them."""

from typing import Any

from tensorsched import limits
from tensorsched.ir.expr import Read
from tensorsched.ir.walk import reads_in
from tensorsched.language.definition import Array
from tensorsched.language.tensor import Tensor
from tensorsched.schedule import Axis, Stage
from tensorsched.sketch import costs
from tensorsched.sketch.elementwise import schedule_elementwise
from tensorsched.sketch.register_tile import ROWS_TO_PACK, Tile, Tiling
from tensorsched.sketch.work import Work, size_of, stride

Place = tuple[Stage, Axis]
_AHEAD = 8  # rows


def panel_to_pack(tiling: Tiling, tile: Tile, reuse: int) -> Read | None:
    """`reuse` is the number of rows that will read one copy."""
    work = tiling.work
    for read in sorted(tiling.panels, key=lambda read: -read.buffer.size):
        if not tiling.can_pack(read) or len(read.indices) + 2 > limits.RANK:
            continue
        if read.buffer in work.local and not is_read_once(work, read):
            continue
        if stride(read, tiling.columns) != 1 or tiling.instruction:
            return read
        if tiling.columns.extent == tile.vectors * tiling.lanes or size_of(work.terms) < 32:
            return None
        is_free = read.buffer in work.context.constant
        far = read.buffer.bytes > work.target.l1_bytes
        # Rows of a copy are whole, aligned vectors.
        is_ragged = tiling.columns.extent % tiling.lanes > 0
        pays = (far or is_ragged) and reuse >= ROWS_TO_PACK
        if is_free or work.knob("pack", [False, True], pays):
            return read
        return None
    return None


def is_read_once(work: Work, read: Read) -> bool:
    """Otherwise the other reads would go through the copy too, and need other parts of it."""
    reads = reads_in(work.definition.expressions)
    return sum(each.buffer is read.buffer for each in reads) == 1


def pack(tiling: Tiling, tile: Tile, read: Read, place: Place | None) -> Tensor:
    """Panels as wide as the tile, each with its terms one after another."""
    work, context, width = tiling.work, tiling.work.context, tile.vectors * tiling.lanes
    assert isinstance(read.buffer, Array)
    column = read.indices.index(tiling.columns.vars[-1])
    order = {dim.vars[0]: n for n, dim in enumerate(work.terms, 1)}
    depth = [max((order.get(var, 0) for var in x.vars), default=0) for x in read.indices]
    others = sorted((n for n in range(len(depth)) if n != column), key=depth.__getitem__)
    last = work.terms[-1].vars[0]
    grouped = others[-1] if others and read.indices[others[-1]] is last else None
    group = tiling.instruction.group if tiling.instruction and grouped is not None else 1

    def layout(*i: Any) -> list[Any]:
        terms = [i[n] // group if n == grouped else i[n] for n in others if depth[n]]
        inner = [i[column] % width, *([i[grouped or 0] % group] if group > 1 else [])]
        return [*(i[n] for n in others if not depth[n]), i[column] // width, *terms, *inner]

    source = context.state.producers.get(read.buffer, -1)
    is_fed = source in work.feeders() and read.buffer not in work.local
    copy = context.schedule.cache_read(Tensor(read.buffer), layout=layout, readers=[work.stage])
    stage = context.schedule[copy]
    if read.buffer in context.constant:
        context.constant.add(copy._array)
    if place:
        stage.compute_at(*place)
    if is_fed and max(each.depth for each in context.definition(source).results) < 100:
        context.stage(source).inline()  # so it is worked out as it is packed
    _schedule_copy(Work(context, stage._number), group)
    return copy


def _schedule_copy(work: Work, group: int) -> None:
    """In the order of the source, which comes from further away than the copy goes."""
    inner = work.dims[-1 - (group > 1) :]
    outer = work.dims[: -len(inner)]
    if not outer or not work.reads or inner[-1].vars[0] is not work.definition.axes[-1]:
        schedule_elementwise(work)
        return
    read = max(work.reads, key=lambda read: read.buffer.size)
    if stride(read, inner[0]) != 1 or size_of(inner) > work.lanes * work.most_copies:
        if group > 1:
            work.dims = [*outer, work.join(inner)]
        schedule_elementwise(work)
        return
    outer.sort(key=lambda dim: -abs(stride(read, dim) or 0))
    vector, threads = work.join(inner), work.threads()
    if threads > 1:
        work.share([outer.pop(0)], threads)
    work.arrange([*outer, vector])
    work.stage.vectorize(vector.axis)
    # Short runs, a page or more apart, are what the hardware does not fetch ahead.
    far = [
        d for d in outer if abs(stride(read, d) or 0) * read.dtype.bytes >= 16 * costs.CACHE_LINE
    ]
    is_large = read.buffer.bytes > work.target.l2_bytes and not work.is_root
    ahead = work.knob("prefetch", [0, _AHEAD // 2, _AHEAD], _AHEAD) if far and is_large else 0
    if ahead and isinstance(read.buffer, Array):
        work.stage.prefetch(Tensor(read.buffer), far[-1].axis, ahead)
