"""Stages with no reduction: maps, stencils, transposes and scans."""

from tensorsched.codegen.shuffles import BLOCK_BYTES
from tensorsched.ir import index
from tensorsched.ir.expr import Read
from tensorsched.ir.walk import substitute
from tensorsched.language.definition import Array
from tensorsched.language.tensor import Tensor
from tensorsched.sketch import costs
from tensorsched.sketch.work import Dim, Work, moves, size_of, stride

_TASKS_A_THREAD = 16
_FEW_VECTORS = 16
_HEAVY = 12  # operations for each element


def schedule_elementwise(work: Work) -> None:
    threads = work.threads()
    if work.definition.scan:
        _scan(work, work.definition.axes[work.definition.scan.axis], threads)
    elif not work.dims:
        work.arrange([])
    elif crossing := crossing_read(work):
        _transpose(work, *crossing, threads)
    else:
        _map(work, threads)


def _map(work: Work, threads: int) -> None:
    *dims, last = work.dims
    # Short rows that leave lanes idle are joined, where memory allows.
    while dims and last.extent % work.lanes and last.extent < _FEW_VECTORS * work.lanes:
        if not work.is_one_run(dims[-1], last):
            break
        last = work.join([dims.pop(), last])
    dims.append(last)
    rows = _stencil_rows(work, dims[-2]) if len(dims) > 1 else 1
    width = work.lanes * _vectors(work, last, max(min(work.most_copies, 8) // rows, 1))
    tile = []
    if rows > 1:
        dims[-2], row = work.split(dims[-2], rows)
        tile = [row]
    if threads > 1:
        tasks, dims = work.carve(dims, size_of(dims) // (threads * _TASKS_A_THREAD), width)
        work.share(tasks, threads)
    turns, vector = work.split(dims.pop(), width)
    work.arrange([*dims, turns, *tile, vector])
    for each in tile:
        work.stage.unroll(each.axis)
    work.stage.vectorize(vector.axis)
    _maybe_stream(work, default=True)
    if not work.is_root:
        _fetch_next_piece(work, turns, size_of(dims))


def _stencil_rows(work: Work, dim: Dim) -> int:
    """Neighbouring rows of a stencil, written out together, share what they read and work out."""
    step = {dim.vars[-1]: index.add(dim.vars[-1], 1)}
    moving = [read for read in work.reads if moves(read, dim)]
    if set(moving).isdisjoint(substitute(moving, step)):
        return 1
    options = [n for n in (1, 2, 4, 8) if n <= min(work.most_copies, dim.extent)]
    return work.knob("rows", options, max(n for n in options if n <= 4))


def _vectors(work: Work, dim: Dim, most: int) -> int:
    """In one turn of the innermost loop."""
    vectors, default = costs.ceil_div(dim.extent, work.lanes), min(most, 4)
    if vectors <= default:
        return vectors
    if work.definition.outputs[0].size < 1024 or costs.operations_per_point(work.definition) < 4:
        return default
    return work.knob("vectors", [n for n in (1, 2, 4, 8) if n <= most], default)


def _fetch_next_piece(work: Work, turns: Dim, rows: int) -> None:
    """Stages take turns in a group, so memory would idle while this one does its arithmetic."""
    if costs.arithmetic(work.exprs) < _HEAVY or turns.extent == 1:
        return
    for read in work.reads:
        is_far = read.buffer.bytes > work.target.l2_bytes and read.buffer not in work.local
        is_far = is_far and not any(x.reads for x in read.indices)
        if is_far and stride(read, turns) == 1 and isinstance(read.buffer, Array):
            if work.knob("prefetch", [False, True], True):
                work.stage.prefetch(Tensor(read.buffer), turns.axis, rows * turns.extent)
            return


def _maybe_stream(work: Work, default: bool) -> None:
    """A result that would push its own inputs out of the last cache goes around it."""
    output, target = work.definition.outputs[0], work.target
    is_whole = work.context.state.plans[work.number].computed_at is None
    if target.arch != "x86_64" or not is_whole or output.bytes < 2 * target.l2_bytes:
        return
    whole_lines = output.shape[-1] * output.dtype.bytes % costs.CACHE_LINE == 0
    default = default and whole_lines and output.bytes >= target.l3_bytes // 2
    if work.knob("stream", [False, True], default):
        work.stage.stream()


def crossing_read(work: Work) -> tuple[Read, Dim] | None:
    """A read that lies in memory along another loop than the result does, and that loop."""
    *others, last = work.dims
    for read in work.reads:
        apart = stride(read, last)
        along = [dim for dim in others if stride(read, dim) == 1]
        if apart is not None and abs(apart) > 4 and along and along[-1].extent >= 4:
            return read, along[-1]
    return None


def _transpose(work: Work, read: Read, across: Dim, threads: int) -> None:
    """Tiles that the emitter turns in registers. They follow the source, and write whole lines."""
    *others, last = (dim for dim in work.dims if dim is not across)
    size = read.dtype.bytes
    line, block = costs.CACHE_LINE // size, BLOCK_BYTES // size
    width = max(min(line // work.lanes, work.most_copies // block), 1) * work.lanes
    tall, wide = 4 * line, max(line, width)
    if work.is_root and size_of(work.dims) * size > work.target.l1_bytes:
        tall = work.knob("block_rows", costs.around(tall, line, 64 * line), tall)
        wide = work.knob("block_columns", costs.around(wide, width, 64 * line), wide)
    row_blocks, rows = work.split(across, tall)
    column_blocks, columns = work.split(last, costs.even_part(last.extent, wide, width))
    row_tiles, row = work.split(rows, block if work.most_copies >= block else 1)
    column_tiles, vector = work.split(columns, width)
    work.share([*others, row_blocks, column_blocks], threads)
    work.arrange([column_tiles, row_tiles, row, vector])
    work.stage.unroll(row.axis)
    work.stage.vectorize(vector.axis)
    _maybe_stream(work, default=False)


def _scan(work: Work, along: object, threads: int) -> None:
    """Vectors across the steps, where another axis lies innermost."""
    others = [dim for dim in work.dims if dim.vars[0] is not along]
    steps = [dim for dim in work.dims if dim.vars[0] is along]
    if not others or others[-1] is not work.dims[-1]:
        work.share(others, threads)
        work.arrange(steps)
        return
    width = work.lanes * min(work.most_copies, 4)
    piece = min(others[-1].extent, size_of(others) // threads, work.target.l1_bytes // 16)
    tasks, inside = work.carve(others, piece, width)
    work.share(tasks, threads)
    turns, vector = work.split(inside.pop(), width)
    work.arrange([*inside, *steps, turns, vector])
    work.stage.vectorize(vector.axis)
