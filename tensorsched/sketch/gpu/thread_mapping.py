"""Maps a stage's loops to a GPU's blocks and threads, so that its accesses are coalesced.

Neighbouring threads should touch neighbouring memory. So threads run along the results of a map,
and along the terms of a reduction that reads whole rows. In the second case a *team* of threads
shares each result, and combines its totals at the end. For the sums of 1024 rows of 512:

    for i in range(1024):              for io in blockIdx.x(256):
      for k in range(512):               for ii in threadIdx.y(4):
        y[i] += x[i, k]                    for koi in threadIdx.x(64):      # the team
                                             for koo in unrolled(2):
                                               for ki in vectorized(4):
                                                 y[i] += x[i, k]

A transpose goes through shared memory, and a reduction with too few results to occupy the GPU is
first split into partial ones. In a reduction, only the largest read decides the mapping, so the
others may be uncoalesced. A scan runs serially in each thread, and so do the points of an update
that may collide, unless they are combined atomically.
"""

import math
from collections.abc import Iterable, Sequence

from tensorsched import limits
from tensorsched.ir.expr import Read, Var
from tensorsched.language.definition import Array
from tensorsched.language.overlaps import atomic_operator, colliding_axes
from tensorsched.language.tensor import Tensor
from tensorsched.lowering import costs
from tensorsched.schedule import Axis
from tensorsched.schedule.threads import WARP
from tensorsched.sketch.context import Context
from tensorsched.sketch.elementwise import transposed_read
from tensorsched.sketch.groups import is_contraction
from tensorsched.sketch.splitting import MAX_TERMS, factor_out
from tensorsched.sketch.stage_loops import Dim, StageLoops, size_of, stride
from tensorsched.target import Target

# These are hand-set estimates.
# The threads in a block by default, and how many it takes to keep a multiprocessor busy.
THREADS, _THREADS_PER_MULTIPROCESSOR = 256, 1024
# If a thread has fewer terms, combining the team's totals costs more than reading the terms.
_TERMS_PER_THREAD = 8
# A team of this many threads reads a whole 32-byte sector of float32.
MIN_TEAM = WARP // 4
# How far a thread's loop is unrolled, and the most terms of a reduction that is unrolled whole.
_UNROLL, _SHORT_REDUCTION = 8, 32
# A map with this many blocks for each multiprocessor gives each thread `_ELEMENTS_PER_THREAD`.
_MANY_BLOCKS, _ELEMENTS_PER_THREAD = 16, 4
# A producer with fewer operations is computed as it is copied into shared memory.
_MAX_INLINED_OPERATIONS = 16
# The fewest terms in one part of a split reduction: if a thread computes each result alone, if the
# stage is a contraction, and if a whole block shares each result.
_MIN_PART = 8 * _TERMS_PER_THREAD
_MIN_CONTRACTION_PART = 64 * _TERMS_PER_THREAD
_MIN_BLOCK_PART = 2 * THREADS * _TERMS_PER_THREAD
# An update with no more points that may collide takes them in order, and so stays deterministic.
_FEW_POINTS = 16
# The width of one bank of shared memory.
_BANK_BYTES = 4


def multiprocessors(context: Context) -> int:
    assert context.target.gpu is not None
    return context.target.gpu.multiprocessors


def resident_threads(target: Target) -> int:
    """How many threads it takes to keep the whole GPU busy."""
    assert target.gpu is not None
    return target.gpu.multiprocessors * _THREADS_PER_MULTIPROCESSOR


def root_knob(loops: StageLoops, name: str, options: Iterable[int], default: int) -> int:
    """A knob for the root stage of a kernel. An attached stage always gets the default."""
    return loops.knob(name, options, default) if loops.is_root else default


def bind_blocks(loops: StageLoops, dims: Sequence[Dim]) -> Axis:
    """Place `dims` first, as the loop over blocks. With none, make a loop of one block."""
    if not dims:
        rest = loops.spatial if loops.spatial else loops.reducing
        one, rest[0] = loops.split(rest[0], rest[0].extent)
        dims = [one]
    blocks = loops.place_tasks(dims, 1)
    assert blocks is not None
    loops.stage.bind(blocks, "blockIdx.x")
    return blocks


def stage_in_shared(
    loops: StageLoops, read: Read, at: Axis, threads: int, along: Axis | None = None
) -> StageLoops:
    """Let the block's threads copy an operand into shared memory, at the loop `at`.

    Gives the loops of the copy. Of several reads of one tensor, it is that `along` this axis.
    """
    context = loops.context
    assert isinstance(read.buffer, Array)
    source = cheap_source(loops, read.buffer)
    copy = context.schedule.cache_read(
        Tensor(read.buffer), scope="shared", readers=[along or loops.stage]
    )
    stage = context.schedule[copy]
    stage.compute_at(context.stage(at._loop.stage), at)
    if source is not None:
        context.stage(source).inline()
    copying = StageLoops(context, stage._number)
    map_to_threads(copying, threads)
    return copying


def cheap_source(loops: StageLoops, array: Array) -> int | None:
    """The stage that makes an operand, if a copy of the operand can do that work on its way."""
    context = loops.context
    source = context.state.producers.get(array, -1)
    if source not in loops.private_producers() or source in context.stored_whole:
        return None
    is_cheap = costs.arithmetic(context.definition(source).results) < _MAX_INLINED_OPERATIONS
    return source if is_cheap else None


def can_stage(loops: StageLoops, read: Read) -> bool:
    """Whether the part of an operand that a block reads is a box that can be copied."""
    is_read_once = sum(each.buffer is read.buffer for each in loops.all_reads) == 1
    return is_read_once and not any(x.reads for x in read.indices)


def map_to_threads(loops: StageLoops, threads: int = THREADS) -> None:
    """Schedule a stage with no shared memory. An attached stage may use `threads` threads."""
    if loops.is_root:
        threads = loops.knob("threads", [64, 128, 256, 512], threads)
    if along := _contiguous_term(loops):
        _threads_along_terms(loops, along, threads)
    else:
        _threads_along_results(loops, threads)


def _largest_read(loops: StageLoops) -> Read | None:
    return max(loops.reads, key=lambda read: read.buffer.size, default=None)


def _contiguous_term(loops: StageLoops) -> Dim | None:
    """The reduction loop for a team to share: a contiguous one, or any if results are few."""
    read = _largest_read(loops)
    long = [dim for dim in loops.reducing if dim.extent >= _TERMS_PER_THREAD]
    along = [dim for dim in long if read and stride(read, dim) == 1]
    if along or not long or size_of(loops.spatial) >= WARP:
        return along[-1] if along else None
    return max(long, key=lambda dim: dim.extent)


def _vector_width(loops: StageLoops, dim: Dim) -> int:
    """The widest vector along `dim` for which every contiguous access is sure to be aligned."""
    sizes = [read.buffer.shape[-1] for read in loops.reads if stride(read, dim) == 1]
    sizes += loops.definition.shape[-1:] if dim.vars[-1] in loops.definition.axes[-1:] else ()
    return math.gcd(
        costs.floor_power_of_two(min(loops.lanes, loops.max_unroll)), dim.extent, *sizes
    )


def schedule_update(loops: StageLoops) -> None:
    """Points that may collide take turns in one thread, unless many can combine atomically."""
    colliding = colliding_axes(loops.definition)
    steps = [dim for dim in loops.spatial if dim.vars[0] in colliding]
    is_full = size_of(loops.spatial) // size_of(steps) >= resident_threads(loops.target)
    in_order = is_full or size_of(steps) <= _FEW_POINTS
    if steps and atomic_operator(loops.definition):
        in_order = loops.knob("in_order", [False, True], in_order)
        if not in_order:
            blocks, thread = loops.split(loops.fuse(loops.spatial), THREADS)
            bind_blocks(loops, [blocks])
            loops.stage.bind(thread.axis, "threadIdx.x")
            return
    _threads_along_results(loops, THREADS, colliding)


def _threads_along_results(loops: StageLoops, threads: int, serial: Sequence[Var] = ()) -> None:
    serial, read = serial or [*filter(None, [loops.definition.scan_var])], _largest_read(loops)
    steps = [dim for dim in loops.spatial if dim.vars[0] in serial]
    dims = [dim for dim in loops.spatial if dim not in steps]
    # A reduction reads more than it writes, so the threads follow its read and not its result.
    if loops.reducing and read:
        dims.sort(key=lambda dim: stride(read, dim) == 1)
    lanes, per_thread, copies = list[Dim](), list[Dim](), loops.max_unroll
    if dims:
        size, vector = size_of(dims), _vector_width(loops, dims[-1])
        if (
            (loops.reducing or steps)
            and loops.is_root
            and size < multiprocessors(loops.context) * threads * vector
        ):
            vector = 1
        if vector > 1:
            dims[-1], lane = loops.split(dims[-1], vector)
            lanes, copies = [lane], copies // vector
        outer, thread = loops.split(loops.fuse(dims), threads)
        if loops.is_root:
            is_large = outer.extent >= _MANY_BLOCKS * multiprocessors(loops.context)
            is_large_map = is_large and not loops.reducing
            default = max(_ELEMENTS_PER_THREAD // vector, 1) if is_large_map else 1
            each = loops.knob("turns", [1, 2, 4], default)
            blocks, outer = loops.split(outer, each)
            bind_blocks(loops, [blocks])
        loops.stage.bind(thread.axis, "threadIdx.x")
        per_thread = [thread, outer]
    terms, copies = _unrolled_terms(loops, loops.reducing, copies)
    loops.place_inner([*per_thread, *steps, *terms, *lanes])
    if per_thread and not (steps or terms) and per_thread[1].extent <= min(copies, _UNROLL):
        loops.stage.unroll(per_thread[1].axis)
    for lane in lanes:
        loops.stage.vectorize(lane.axis)


def _unrolled_terms(loops: StageLoops, terms: Sequence[Dim], copies: int) -> tuple[list[Dim], int]:
    """Cut the terms into blocks that are short enough to be accurate, and unroll the innermost.

    Gives the loops, and how many of the allowed `copies` of the statement are left.
    """
    term_blocks, inner = loops.strip_mine(terms, limits.TERMS_IN_A_TOTAL, _UNROLL)
    most = min(copies, _SHORT_REDUCTION if size_of(inner) <= _SHORT_REDUCTION else _UNROLL)
    rolled, unrolled = loops.strip_mine(inner, most) if most > 1 else (inner, [])
    for dim in unrolled:
        loops.stage.unroll(dim.axis)
    return [*term_blocks, *rolled, *unrolled], copies // size_of(unrolled)


def _threads_along_terms(loops: StageLoops, along: Dim, threads: int) -> None:
    terms, rows = [dim for dim in loops.reducing if dim is not along], size_of(loops.spatial)
    vector = _vector_width(loops, along)
    while terms and along.extent < threads * vector and loops.is_contiguous(terms[-1], along):
        along = loops.fuse([terms.pop(), along])
    team = max(along.extent * size_of(terms) // _TERMS_PER_THREAD, threads // rows, MIN_TEAM)
    team = costs.floor_power_of_two(min(team, threads, 2 * along.extent // vector - 1))
    if not loops.is_root:
        team = min(team, max(costs.floor_power_of_two(threads // rows), MIN_TEAM))
    along, lane = loops.split(along, vector)
    per_thread, member = loops.split(along, team)
    placed: list[Dim] = []
    if loops.spatial:
        outer, row = loops.split(loops.fuse(loops.spatial), max(threads // team, 1))
        loops.stage.bind(row.axis, "threadIdx.y")
        if loops.is_root:
            bind_blocks(loops, [outer])
        placed = [row] if loops.is_root else [outer, row]
    terms, _ = _unrolled_terms(loops, [*terms, per_thread], loops.max_unroll // vector)
    loops.place_inner([*placed, member, *terms, lane])
    loops.stage.bind(member.axis, "threadIdx.x")
    loops.stage.vectorize(lane.axis)


def schedule_transpose(loops: StageLoops) -> bool:
    """A tile goes through shared memory, so that both its reads and its writes run along rows."""
    is_map = loops.spatial and not loops.reducing and not loops.definition.scan_var
    transposed = transposed_read(loops) if is_map else None
    if transposed is None or not can_stage(loops, transposed[0]):
        return False
    read, across = transposed
    *others, last = (dim for dim in loops.spatial if dim is not across)
    side = loops.knob("tile", [WARP, 2 * WARP], WARP)
    (row_tiles, rows), (column_tiles, columns) = loops.split(across, side), loops.split(last, side)
    blocks = bind_blocks(loops, [*others, row_tiles, column_tiles])
    copying = stage_in_shared(loops, read, blocks, THREADS)
    copying.stage.pad_rows(max(_BANK_BYTES // read.dtype.bytes, 1))
    loops.spatial, loops.is_root = [rows, columns], False
    _threads_along_results(loops, THREADS)
    return True


def split_reduction(context: Context, number: int) -> int | None:
    """Split a reduction whose results are too few to occupy the GPU, and give the new stage."""
    definition = context.definition(number)
    if definition.reduction is None:
        return None
    results = math.prod(definition.shape)
    terms = costs.points(definition) // results
    # `busy` is how many threads the stage would occupy, and `least` the fewest terms in a part.
    busy, least = results, _MIN_PART
    if is_contraction(definition):
        busy, least = results // 2, _MIN_CONTRACTION_PART
    elif _contiguous_term(StageLoops(context, number)):
        busy, least = results * THREADS, _MIN_BLOCK_PART
    wanted = resident_threads(context.target) // max(busy, 1)
    parts = costs.floor_power_of_two(min(wanted, terms // least))
    if parts > 1:
        parts = context.knob(number, "parts", costs.around(parts, 1, terms // least, 2), parts)
    return factor_out(
        context,
        number,
        max(parts, costs.ceil_div(terms, MAX_TERMS)),
        WARP,
        is_contraction(definition),
    )
