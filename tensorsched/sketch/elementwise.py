"""Stages with no reduction: maps, stencils, transposes and scans."""

from tensorsched.codegen.shuffles import BLOCK_BYTES
from tensorsched.compute.definition import Array
from tensorsched.compute.tensor import Tensor
from tensorsched.ir.expr import Read
from tensorsched.sketch import costs
from tensorsched.sketch.work import Dim, Work, size_of, stride

_TASKS_A_THREAD = 16
_FEW_VECTORS = 16


def schedule_elementwise(work: Work) -> None:
    threads = work.threads()
    if work.definition.scan:
        _scan(work, work.definition.axes[work.definition.scan.axis], threads)
    elif not work.dims:
        work.arrange([])
    elif crossing := _crossing(work):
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
    most = min(work.most_copies, 8)
    fewest = max(costs.CACHE_LINE // work.target.vector_bytes, 1)
    width = work.lanes * _unrolled(work, last, most, default=min(2 * fewest, most))
    if threads > 1:
        tasks, dims = work.carve(dims, size_of(dims) // (threads * _TASKS_A_THREAD), width)
        work.share(tasks, threads)
    turns, vector = work.split(dims.pop(), width)
    work.arrange([*dims, turns, vector])
    work.stage.vectorize(vector.axis)
    _maybe_stream(work)


def _unrolled(work: Work, dim: Dim, most: int, default: int) -> int:
    """The vectors in one turn of a loop."""
    vectors = costs.ceil_div(dim.extent, work.lanes)
    if vectors <= min(most, 4):
        return vectors
    if work.definition.outputs[0].size < 1024 or costs.operations_per_point(work.definition) < 2:
        return default
    return work.knob("vectors", [n for n in (1, 2, 4, 8) if n <= most], default)


def _maybe_stream(work: Work) -> None:
    """A result that would push its own inputs out of the last cache goes around it."""
    definition, target = work.definition, work.target
    written = sum(array.bytes for array in definition.outputs)
    is_whole = work.context.state.plans[work.number].computed_at is None
    if target.arch != "x86_64" or not is_whole or written < 2 * target.l2_bytes * target.threads:
        return
    whole_lines = definition.outputs[0].shape[-1] * definition.outputs[0].dtype.bytes % 64 == 0
    if work.knob("stream", [False, True], whole_lines and written >= target.l3_bytes // 2):
        work.stage.stream()


def _crossing(work: Work) -> tuple[Read, Dim] | None:
    """A read that lies in memory along another loop than the result does, and that loop."""
    *others, last = work.dims
    for read in work.reads:
        apart = stride(read, last)
        along = [dim for dim in others if stride(read, dim) == 1]
        if apart is not None and abs(apart) > 4 and along and along[-1].extent >= 4:
            return read, along[-1]
    return None


def _transpose(work: Work, read: Read, across: Dim, threads: int) -> None:
    """Square tiles, which the emitter turns in registers, within blocks that stay in cache."""
    *others, last = (dim for dim in work.dims if dim is not across)
    size = read.dtype.bytes
    line, block = costs.CACHE_LINE // size, BLOCK_BYTES // size
    vectors = max(min(line // work.lanes, work.most_copies // block), 1)
    width = vectors * work.lanes
    is_large = work.is_root and size_of(work.dims) * size > work.target.l1_bytes
    tall, wide = line, 8 * line
    if is_large:
        tall = work.knob("block_rows", costs.around(4 * line, line, 64 * line), 4 * line)
        wide = work.knob("block_columns", costs.around(4 * line, width, 64 * line), 4 * line)
    row_blocks, rows = work.split(across, tall)
    column_blocks, columns = work.split(last, costs.even_part(last.extent, wide, width))
    row_tiles, row = work.split(rows, block if work.most_copies >= block else 1)
    column_tiles, vector = work.split(columns, width)
    blocks = [*others, row_blocks, column_blocks]
    if threads > 1:
        work.share(blocks, threads)
    work.arrange([*(blocks if threads == 1 else ()), row_tiles, column_tiles, row, vector])
    work.stage.unroll(row.axis)
    work.stage.vectorize(vector.axis)
    if is_large and isinstance(read.buffer, Array):
        if work.knob("prefetch", [False, True], False):
            work.stage.prefetch(Tensor(read.buffer), row_tiles.axis, 2 * line // block)
    _maybe_stream(work)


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
