"""Schedules contractions on a GPU: a tile for each block, and a smaller one for each thread.

Each block copies a slice of both operands into shared memory, where all its threads reuse it. Each
thread keeps its own tile of totals in registers. With tensor cores, a warp takes the place of a
thread. For a float32 matmul of size 2048 on sm_80:

    for i in range(2048):              for each tile of 64 x 128, in blockIdx.x(512):
      for j in range(2048):              for each of 16 x 16 threads:
        for k in range(2048):              for ko in range(128):
          C[i, j] += A[i, k] * B[k, j]       A.shared[64, 16] = ...   # double-buffered
                                             B.shared[16, 128] = ...
                                             for ki in range(16):
                                               update the thread's 4 x 8 totals

The rule gives up if there are fewer than 4 rows, columns or terms, as in a matrix-vector product.
An operand that is gathered, or read at two places, is read from global memory and not staged.
"""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass

from tensorsched import limits
from tensorsched.ir.expr import Read, is_op
from tensorsched.ir.walk import postorder
from tensorsched.lowering import costs
from tensorsched.lowering.gpu.kernel import ALIGNMENT
from tensorsched.schedule import Instruction
from tensorsched.schedule.custom_instruction import operands_in, runs_on
from tensorsched.schedule.instruction_set import tensor_cores
from tensorsched.schedule.threads import WARP
from tensorsched.sketch.context import Context
from tensorsched.sketch.gpu.thread_mapping import (
    bind_blocks,
    can_stage,
    multiprocessors,
    root_knob,
    stage_in_shared,
)
from tensorsched.sketch.groups import is_contraction
from tensorsched.sketch.stage_loops import Dim, StageLoops, size_of, stride, varies_with

# The rows, columns and terms of the tensor cores' instruction, m16n8k16.
_MMA_ROWS, _MMA_COLUMNS, _MMA_TERMS = 16, 8, 16

# These are hand-set estimates and limits.
# The sizes to consider for a side of a block's tile. Wide totals leave the largest out.
_SIDES = (32, 64, 128)
# Loading one element of a tile's row or column costs as much as this many multiply-adds.
_LOAD_COST = 32
# With fewer rows, columns or terms than this, staging reuses too little to pay.
_MIN_EXTENT = 4
# The search for the two operands looks at this many reads.
_MAX_OPERANDS = 4
# A statement that cannot be unrolled this many times is too large for the largest tile.
_MIN_UNROLL_FOR_LARGE_TILES = 16
# A block has about this many threads at most along each side, and a warp this many results.
_THREADS_PER_SIDE, _MAX_WARP_SIDE = 16, 64


@dataclass
class _Side:
    """The rows or the columns of a contraction: an operand, and the loops that only it uses."""

    read: Read
    dims: list[Dim]

    @property
    def is_contiguous(self) -> bool:
        return stride(self.read, self.dims[-1]) == 1

    def parts(self, size: int) -> tuple[int, ...]:
        """A tile's extent along each loop, chosen to make the fewest tiles of at most `size`."""
        options = [
            [1 << n for n in range(min(dim.extent, size).bit_length())]
            + [dim.extent] * (dim.extent <= 16 or dim.extent % 4 == 0)
            for dim in self.dims[-3:]
        ]
        ones = (1,) * len(self.dims[:-3])
        fitting = [(*ones, *x) for x in itertools.product(*options) if math.prod(x) <= size]
        return min(fitting, key=lambda each: (self.tiles(each), math.prod(each), -each[-1]))

    def tiles(self, parts: Sequence[int]) -> int:
        pairs = zip(self.dims, parts, strict=True)
        return math.prod(costs.ceil_div(dim.extent, part) for dim, part in pairs)


def is_staged_operand(context: Context, number: int) -> bool:
    """Whether a stage pads or reshapes an operand of a contraction.

    It is not inlined into the contraction, where its index arithmetic would run at every use of an
    element. It goes into the copy to shared memory, where that runs once.
    """
    consumers, results = context.state.consumers(number), context.definition(number).results
    return (
        len(consumers) == 1
        and is_contraction(context.definition(consumers[0]))
        and any(costs.is_guard(x) or is_op(x, "floordiv", "mod") for x in postorder(results))
    )


def _sides(loops: StageLoops) -> tuple[_Side, _Side] | None:
    operands = [
        read for read in loops.reads if any(varies_with(read, term) for term in loops.reducing)
    ]
    for a, b in itertools.combinations(operands[:_MAX_OPERANDS], 2):
        rows, columns = (
            _Side(
                own,
                [
                    dim
                    for dim in loops.spatial
                    if varies_with(own, dim) and not varies_with(other, dim)
                ],
            )
            for own, other in ((a, b), (b, a))
        )
        if min(size_of(rows.dims), size_of(columns.dims)) >= _MIN_EXTENT:
            is_last = loops.spatial.index(columns.dims[-1]) > loops.spatial.index(rows.dims[-1])
            return (rows, columns) if is_last else (columns, rows)
    return None


def schedule_contraction(loops: StageLoops) -> bool:
    if loops.is_root and loops.reducing:
        loops.split_divided_indices()
    if (sides := _sides(loops)) is None or size_of(loops.reducing) < _MIN_EXTENT:
        return False
    instruction = _tensor_core(loops)
    batch = [dim for dim in loops.spatial if all(dim not in side.dims for side in sides)]
    if loops.is_root:
        tiles, (rows, columns) = _block_tile(loops, sides, size_of(batch))
        bind_blocks(loops, [*batch, *tiles])
        batch = []
    else:
        rows, columns = (loops.fuse(side.dims) for side in sides)

    # The threads of a warp read down a column of these operands. To avoid bank conflicts, each row
    # spans all the banks of shared memory and is then padded, so the next starts in another bank.
    padded = [
        side for side in sides if instruction or (side is sides[1] and not side.is_contiguous)
    ]
    depth = (8 if padded else 4) * ALIGNMENT // max(side.read.dtype.bytes for side in sides)
    depth = root_knob(loops, "depth", [depth // 2, depth, 2 * depth], depth)
    steps, terms = loops.strip_mine(loops.reducing, depth, depth)
    if not steps:  # The copies need a loop to attach to, even if it runs only once.
        once, terms[0] = loops.split(terms[0], terms[0].extent)
        steps = [once]
    term_blocks, step = loops.split(
        loops.fuse(steps), max(limits.TERMS_IN_A_TOTAL // size_of(terms), 1)
    )
    if instruction:
        bound, inner = _warp_tile(loops, rows, columns, terms)
    else:
        bound, inner = _thread_tile(loops, sides, rows, columns, terms)
    loops.place_inner([*batch, *bound, term_blocks, step, *inner])
    for dim, name in zip(bound, ("threadIdx.y", "threadIdx.x"), strict=True):
        loops.stage.bind(dim.axis, name)
    if instruction:
        loops.stage.tensorize(inner[-3].axis, instruction)

    threads = size_of(bound) * (WARP if instruction else 1)
    is_double_buffered = (
        step.extent > 1
        and root_knob(loops, "buffers", [1, 2], 1 + loops.target.has("cp.async")) > 1
    )
    for side in (side for side in sides if can_stage(loops, side.read)):
        copying = stage_in_shared(loops, side.read, step.axis, threads)
        row = copying.spatial[-1].extent * side.read.dtype.bytes if copying.spatial else 1
        if side in padded and row % (2 * ALIGNMENT) == 0:
            copying.stage.pad_rows(ALIGNMENT // side.read.dtype.bytes)
        if is_double_buffered:
            copying.stage.double_buffer()
    return True


def _tensor_core(loops: StageLoops) -> Instruction | None:
    for each in tensor_cores().values():
        operands = operands_in(loops.definition, each)
        is_deep = loops.reducing[-1].extent >= each.group // 2
        if operands and runs_on(each, loops.target) and is_deep:
            return each if root_knob(loops, "tensor_cores", [0, 1], 1) else None
    return None


def _block_tile(
    loops: StageLoops, sides: Sequence[_Side], batch: int
) -> tuple[list[Dim], list[Dim]]:
    """Split off the block's tile. Gives the loops over tiles, and the tile's rows and columns.

    The default minimises the time of one tile times the number of waves of blocks.
    """
    is_heavy = (
        sum(term.dtype.bytes for term in loops.exprs) > 4
        or loops.max_unroll < _MIN_UNROLL_FOR_LARGE_TILES
    )
    max_sides = _SIDES[:-1] if is_heavy else _SIDES
    options = [{math.prod(p): p for p in map(side.parts, max_sides)} for side in sides]

    def time(sizes: tuple[int, ...]) -> float:
        tiles = math.prod(s.tiles(o[n]) for s, o, n in zip(sides, options, sizes, strict=True))
        waves = costs.ceil_div(batch * tiles, multiprocessors(loops.context))
        return waves * (math.prod(sizes) + _LOAD_COST * sum(sizes))

    best = min(itertools.product(*options), key=time)
    outer, inner = [], []
    for name, side, parts, size in zip(("rows", "columns"), sides, options, best, strict=True):
        cuts = list(map(loops.split, side.dims, parts[loops.knob(name, parts, size)]))
        outer += [tiles for tiles, _ in cuts]
        inner.append(loops.fuse([part for _, part in cuts]))
    return outer, inner


def divisor_near(extent: int, wanted: int) -> int:
    """A divisor of `extent` near `wanted`, so that no thread's tile is ragged."""
    divisors = [n for n in range(1, 2 * wanted) if extent % n == 0]
    return min(divisors, key=lambda n: abs(math.log(n / wanted)))


def _thread_tile(
    loops: StageLoops, sides: Sequence[_Side], rows: Dim, columns: Dim, terms: list[Dim]
) -> tuple[list[Dim], list[Dim]]:
    """Give the loops to bind to threads, and the loops that each thread runs.

    Threads are interleaved along a side, by whole vectors if its operand is contiguous along it.
    """
    bound, tile = list[Dim](), list[Dim]()
    for name, side, dim in zip(("rows", "columns"), sides, (rows, columns), strict=True):
        least = max(dim.extent // _THREADS_PER_SIDE, 1)
        options = {divisor_near(dim.extent, n) for n in (2, 4, 8) if n >= least}
        default = divisor_near(
            dim.extent, min(max(least, min(dim.extent // 8, 4) * loops.is_root), 8)
        )
        count = root_knob(loops, f"thread_{name}", options, default)
        vector = math.gcd(count, ALIGNMENT // side.read.dtype.bytes) if side.is_contiguous else 1
        runs, lane = loops.split(dim, vector)
        turn, thread = loops.split(runs, dim.extent // count)
        bound, tile = [*bound, thread], [*tile, turn, lane]
    most = min(16, max(8 * loops.max_unroll // size_of(tile), 1))
    unrolled = root_knob(loops, "unrolled", [n for n in (4, 8, 16) if n <= most], min(most, 8))
    *rolled, last = terms
    outer_terms, inner_terms = loops.split(last, divisor_near(last.extent, unrolled))
    for dim in (inner_terms, *tile):
        loops.stage.unroll(dim.axis)
    return bound, [*rolled, outer_terms, inner_terms, *tile]


def _warp_tile(
    loops: StageLoops, rows: Dim, columns: Dim, terms: list[Dim]
) -> tuple[list[Dim], list[Dim]]:
    """As `_thread_tile`, for warps. The last three loops are those of the instruction."""
    warps, tile, core = list[Dim](), list[Dim](), list[Dim]()
    for name, dim, size in (("rows", rows, _MMA_ROWS), ("columns", columns, _MMA_COLUMNS)):
        pieces, piece = loops.split(dim, size)
        wanted = min(max(pieces.extent // 2, 1), 4)
        options = {divisor_near(pieces.extent, n) for n in (2, 4, 8) if n <= _MAX_WARP_SIDE // size}
        warp, own = loops.split(
            pieces, root_knob(loops, f"warp_{name}", options, divisor_near(pieces.extent, wanted))
        )
        warps, tile, core = [*warps, warp], [*tile, own], [*core, piece]
    *rolled, last = terms
    outer_terms, inner_terms = loops.split(last, _MMA_TERMS)
    for dim in (outer_terms, *tile):
        loops.stage.unroll(dim.axis)
    return warps, [*rolled, outer_terms, *tile, *core, inner_terms]
