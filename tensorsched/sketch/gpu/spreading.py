"""Spreads a stage over threads so that neighbouring threads touch neighbouring memory."""

import math
from collections.abc import Iterable, Sequence

from tensorsched import limits
from tensorsched.ir.expr import Read
from tensorsched.language.definition import Array
from tensorsched.language.tensor import Tensor
from tensorsched.schedule import Axis
from tensorsched.schedule.threads import WARP
from tensorsched.sketch import costs
from tensorsched.sketch.elementwise import crossing_read
from tensorsched.sketch.groups import is_contraction
from tensorsched.sketch.packing import is_read_once
from tensorsched.sketch.splitting import MOST_TERMS, factor_out
from tensorsched.sketch.work import Context, Dim, Work, size_of, stride

THREADS = 256
_THREADS_A_MULTIPROCESSOR = 1024
_TERMS_A_THREAD = 8  # with fewer, combining totals costs more than reading the terms
_UNROLLED_TURNS = 8


def multiprocessors(context: Context) -> int:
    assert context.target.gpu is not None
    return context.target.gpu.multiprocessors


def choice(work: Work, name: str, options: Iterable[int], default: int) -> int:
    """Only a kernel's root has knobs: what is attached follows it."""
    return work.knob(name, options, default) if work.is_root else default


def power_below(number: float) -> int:
    return 1 << max(int(number).bit_length() - 1, 0)


def bind_blocks(work: Work, dims: Sequence[Dim]) -> Axis:
    """Place `dims` first, as the loop over blocks. With none, make a loop of one block."""
    if not dims:
        rest = work.dims if work.dims else work.terms
        one, rest[0] = work.split(rest[0], rest[0].extent)
        dims = [one]
    blocks = work.share(dims, 1)
    assert blocks is not None
    work.stage.bind(blocks, "blockIdx.x")
    return blocks


def into_shared(work: Work, read: Read, at: Axis, threads: int) -> Work:
    """Have the block's threads copy what they read into shared memory, at a loop around `work`."""
    context = work.context
    assert isinstance(read.buffer, Array)
    source = context.state.producers.get(read.buffer, -1)
    is_fed = source in work.feeders() and costs.arithmetic(context.definition(source).results) < 16
    copy = context.schedule.cache_read(Tensor(read.buffer), scope="shared", readers=[work.stage])
    stage = context.schedule[copy]
    stage.compute_at(context.stage(at._loop.stage), at)
    if is_fed:
        context.stage(source).inline()
    copying = Work(context, stage._number)
    schedule_plainly(copying, threads)
    return copying


def can_stage(work: Work, read: Read) -> bool:
    return is_read_once(work, read) and not any(x.reads for x in read.indices)


def schedule_plainly(work: Work, threads: int = THREADS) -> None:
    """With no shared memory. An attached stage has `threads` at its disposal."""
    if work.is_root:
        threads = work.knob("threads", [64, 128, 256, 512], threads)
    if along := _contiguous_term(work):
        _threads_along_terms(work, along, threads)
    else:
        _threads_along_results(work, threads)


def _main_read(work: Work) -> Read | None:
    return max(work.reads, key=lambda read: read.buffer.size, default=None)


def _contiguous_term(work: Work) -> Dim | None:
    """The reduction loop for a team of threads: one along memory, or any if results are few."""
    read = _main_read(work)
    long = [dim for dim in work.terms if dim.extent >= _TERMS_A_THREAD]
    along = [dim for dim in long if read and stride(read, dim) == 1]
    if along or not long or size_of(work.dims) >= WARP:
        return along[-1] if along else None
    return max(long, key=lambda dim: dim.extent)


def _vector(work: Work, dim: Dim) -> int:
    """As many neighbours along `dim` as are sure to be aligned wherever they lie together."""
    sizes = [read.buffer.shape[-1] for read in work.reads if stride(read, dim) == 1]
    sizes += work.definition.shape[-1:] if dim.vars[-1] in work.definition.axes[-1:] else ()
    return math.gcd(power_below(min(work.lanes, work.most_copies)), dim.extent, *sizes)


def _threads_along_results(work: Work, threads: int) -> None:
    scan, read = work.definition.scan, _main_read(work)
    steps = [dim for dim in work.dims if scan and dim.vars[0] is work.definition.axes[scan.axis]]
    dims = [dim for dim in work.dims if dim not in steps]
    if work.terms and read:  # it reads more than it writes
        dims.sort(key=lambda dim: stride(read, dim) == 1)
    lanes, turns, copies = list[Dim](), list[Dim](), work.most_copies
    if dims:
        size, vector = size_of(dims), _vector(work, dims[-1])
        if work.terms and work.is_root and size < multiprocessors(work.context) * threads * vector:
            vector = 1
        if vector > 1:
            dims[-1], lane = work.split(dims[-1], vector)
            lanes, copies = [lane], copies // vector
        outer, thread = work.split(work.join(dims), threads)
        if work.is_root:
            is_large = outer.extent >= 16 * multiprocessors(work.context) and not work.terms
            each = work.knob("turns", [1, 2, 4], max(4 // vector, 1) if is_large else 1)
            blocks, outer = work.split(outer, each)
            bind_blocks(work, [blocks])
        work.stage.bind(thread.axis, "threadIdx.x")
        turns = [thread, outer]
    terms, copies = _unrolled_terms(work, work.terms, copies)
    work.arrange([*turns, *steps, *terms, *lanes])
    if turns and not (steps or terms) and turns[1].extent <= min(copies, _UNROLLED_TURNS):
        work.stage.unroll(turns[1].axis)
    for lane in lanes:
        work.stage.vectorize(lane.axis)


def _unrolled_terms(work: Work, terms: Sequence[Dim], copies: int) -> tuple[list[Dim], int]:
    """In passes that are short enough to be accurate, with the last few terms written out."""
    passes, inner = work.carve(terms, limits.TERMS_IN_A_TOTAL, _UNROLLED_TURNS)
    most = min(copies, 32 if size_of(inner) <= 32 else _UNROLLED_TURNS)
    rolled, flat = work.carve(inner, most) if most > 1 else (inner, [])
    for dim in flat:
        work.stage.unroll(dim.axis)
    return [*passes, *rolled, *flat], copies // size_of(flat)


def _threads_along_terms(work: Work, along: Dim, threads: int) -> None:
    terms, rows = [dim for dim in work.terms if dim is not along], size_of(work.dims)
    vector = _vector(work, along)
    while terms and along.extent < threads * vector and work.is_one_run(terms[-1], along):
        along = work.join([terms.pop(), along])
    team = max(along.extent * size_of(terms) // _TERMS_A_THREAD, threads // rows, WARP // 4)
    team = power_below(min(team, threads, 2 * along.extent // vector - 1))
    if not work.is_root:
        team = min(team, max(power_below(threads // rows), WARP // 4))
    along, lane = work.split(along, vector)
    turns, member = work.split(along, team)
    placed: list[Dim] = []
    if work.dims:
        outer, row = work.split(work.join(work.dims), max(threads // team, 1))
        work.stage.bind(row.axis, "threadIdx.y")
        if work.is_root:
            bind_blocks(work, [outer])
        placed = [row] if work.is_root else [outer, row]
    terms, _ = _unrolled_terms(work, [*terms, turns], work.most_copies // vector)
    work.arrange([*placed, member, *terms, lane])
    work.stage.bind(member.axis, "threadIdx.x")
    work.stage.vectorize(lane.axis)


def schedule_transpose(work: Work) -> bool:
    """A tile goes through shared memory, so that both its reads and its writes run along rows."""
    is_map = work.dims and not work.terms and not work.definition.scan
    crossing = crossing_read(work) if is_map else None
    if crossing is None or not can_stage(work, crossing[0]):
        return False
    read, across = crossing
    *others, last = (dim for dim in work.dims if dim is not across)
    side = work.knob("tile", [WARP, 2 * WARP], WARP)
    (row_tiles, rows), (column_tiles, columns) = work.split(across, side), work.split(last, side)
    blocks = bind_blocks(work, [*others, row_tiles, column_tiles])
    copying = into_shared(work, read, blocks, THREADS)
    copying.stage.pad_rows(max(4 // read.dtype.bytes, 1))
    work.dims, work.is_root = [rows, columns], False
    _threads_along_results(work, THREADS)
    return True


def split_reduction(context: Context, number: int) -> int | None:
    """Where results are too few to occupy the GPU: the stage of partial ones, if one was added."""
    definition = context.definition(number)
    if definition.reduction is None:
        return None
    results = math.prod(definition.shape)
    terms = costs.points(definition) // results
    # The threads that the stage would keep busy, and the terms that a part must leave them.
    busy, least = results, 8 * _TERMS_A_THREAD
    if is_contraction(definition):
        busy, least = results // 2, 64 * _TERMS_A_THREAD
    elif _contiguous_term(Work(context, number)):
        busy, least = results * THREADS, 2 * THREADS * _TERMS_A_THREAD
    wanted = multiprocessors(context) * _THREADS_A_MULTIPROCESSOR // max(busy, 1)
    parts = power_below(min(wanted, terms // least))
    if parts > 1:
        parts = context.knob(number, "parts", costs.around(parts, 1, terms // least, 2), parts)
    return factor_out(context, number, max(parts, costs.ceil_div(terms, MOST_TERMS)), WARP)
