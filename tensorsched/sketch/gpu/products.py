"""Contractions: a tile for each block, staged in shared memory, and one for each thread or warp."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass

from tensorsched import limits
from tensorsched.ir.expr import Read, is_op
from tensorsched.ir.walk import postorder
from tensorsched.lowering.gpu.kernel import ALIGNMENT
from tensorsched.schedule import Instruction
from tensorsched.schedule.custom_instruction import operands_in, runs_on
from tensorsched.schedule.instruction_set import tensor_cores
from tensorsched.schedule.threads import WARP
from tensorsched.sketch import costs
from tensorsched.sketch.gpu.spreading import (
    bind_blocks,
    can_stage,
    choice,
    into_shared,
    multiprocessors,
)
from tensorsched.sketch.groups import is_contraction
from tensorsched.sketch.work import Context, Dim, Work, moves, size_of, stride

_SIDES = (32, 64, 128)
# A tile's loads cost as much as this many more rows and columns of arithmetic would.
_MARGIN = 32


@dataclass
class _Side:
    """The rows or the columns of a product: the loops that move one of its reads alone."""

    read: Read
    dims: list[Dim]

    @property
    def is_contiguous(self) -> bool:
        return stride(self.read, self.dims[-1]) == 1

    def parts(self, size: int) -> tuple[int, ...]:
        """How much of each loop a tile of up to `size` takes, so that the tiles are fewest."""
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
    """Padding and reshaping are best done as a tile is staged, not at each use of an element."""
    consumers, results = context.state.consumers(number), context.definition(number).results
    return (
        len(consumers) == 1
        and is_contraction(context.definition(consumers[0]))
        and any(costs.is_guard(x) or is_op(x, "floordiv", "mod") for x in postorder(results))
    )


def _sides(work: Work) -> tuple[_Side, _Side] | None:
    operands = [read for read in work.reads if any(moves(read, term) for term in work.terms)]
    for a, b in itertools.combinations(operands[:4], 2):
        rows, columns = (
            _Side(own, [dim for dim in work.dims if moves(own, dim) and not moves(other, dim)])
            for own, other in ((a, b), (b, a))
        )
        if min(size_of(rows.dims), size_of(columns.dims)) >= 4:
            is_last = work.dims.index(columns.dims[-1]) > work.dims.index(rows.dims[-1])
            return (rows, columns) if is_last else (columns, rows)
    return None


def schedule_product(work: Work) -> bool:
    if work.is_root and work.terms:
        work.split_at_periods()
    if (sides := _sides(work)) is None or size_of(work.terms) < 4:
        return False
    instruction = _tensor_core(work)
    batch = [dim for dim in work.dims if all(dim not in side.dims for side in sides)]
    if work.is_root:
        tiles, (rows, columns) = _block_tile(work, sides, size_of(batch))
        bind_blocks(work, [*batch, *tiles])
        batch = []
    else:
        rows, columns = (work.join(side.dims) for side in sides)

    # Lanes read down the columns of such an operand, so its rows must fill the banks and then move.
    padded = [
        side for side in sides if instruction or (side is sides[1] and not side.is_contiguous)
    ]
    depth = (8 if padded else 4) * ALIGNMENT // max(side.read.dtype.bytes for side in sides)
    depth = choice(work, "depth", [depth // 2, depth, 2 * depth], depth)
    steps, terms = work.carve(work.terms, depth, depth)
    if not steps:
        steps, terms[0] = [(cut := work.split(terms[0], terms[0].extent))[0]], cut[1]
    passes, step = work.split(work.join(steps), max(limits.TERMS_IN_A_TOTAL // size_of(terms), 1))
    if instruction:
        bound, inner = _warp_tile(work, rows, columns, terms)
    else:
        bound, inner = _thread_tile(work, sides, rows, columns, terms)
    work.arrange([*batch, *bound, passes, step, *inner])
    for dim, name in zip(bound, ("threadIdx.y", "threadIdx.x"), strict=True):
        work.stage.bind(dim.axis, name)
    if instruction:
        work.stage.tensorize(inner[-3].axis, instruction)

    threads = size_of(bound) * (WARP if instruction else 1)
    ahead = step.extent > 1 and choice(work, "buffers", [1, 2], 1 + work.target.has("cp.async")) > 1
    for side in (side for side in sides if can_stage(work, side.read)):
        copying = into_shared(work, side.read, step.axis, threads)
        row = copying.dims[-1].extent * side.read.dtype.bytes if copying.dims else 1
        if side in padded and row % (2 * ALIGNMENT) == 0:
            copying.stage.pad_rows(ALIGNMENT // side.read.dtype.bytes)
        if ahead:
            copying.stage.double_buffer()
    return True


def _tensor_core(work: Work) -> Instruction | None:
    for each in tensor_cores().values():
        operands = operands_in(work.definition, each)
        is_deep = work.terms[-1].extent >= each.group // 2
        if operands and runs_on(each, work.target) and is_deep:
            return each if choice(work, "tensor_cores", [0, 1], 1) else None
    return None


def _block_tile(work: Work, sides: Sequence[_Side], batch: int) -> tuple[list[Dim], list[Dim]]:
    """The loops over tiles, and one tile's rows and columns. The default should end soonest."""
    is_wide = sum(term.dtype.bytes for term in work.exprs) > 4 or work.most_copies < 16
    options = [{math.prod(p): p for p in map(s.parts, _SIDES[: 3 - is_wide])} for s in sides]

    def time(sizes: tuple[int, ...]) -> float:
        tiles = math.prod(s.tiles(o[n]) for s, o, n in zip(sides, options, sizes, strict=True))
        waves = costs.ceil_div(batch * tiles, multiprocessors(work.context))
        return waves * (math.prod(sizes) + _MARGIN * sum(sizes))

    best = min(itertools.product(*options), key=time)
    outer, inner = [], []
    for name, side, parts, size in zip(("rows", "columns"), sides, options, best, strict=True):
        cuts = list(map(work.split, side.dims, parts[work.knob(name, parts, size)]))
        outer += [tiles for tiles, _ in cuts]
        inner.append(work.join([part for _, part in cuts]))
    return outer, inner


def share_of(extent: int, wanted: int) -> int:
    """A divisor of `extent` near `wanted`, so that no thread's tile is ragged."""
    divisors = [n for n in range(1, 2 * wanted) if extent % n == 0]
    return min(divisors, key=lambda n: abs(math.log(n / wanted)))


def _thread_tile(
    work: Work, sides: Sequence[_Side], rows: Dim, columns: Dim, terms: list[Dim]
) -> tuple[list[Dim], list[Dim]]:
    """Threads take turns along a side, a vector at a time where its operand lies that way."""
    bound, tile = list[Dim](), list[Dim]()
    for name, side, dim in zip(("rows", "columns"), sides, (rows, columns), strict=True):
        least = max(dim.extent // 16, 1)
        options = {share_of(dim.extent, n) for n in (2, 4, 8) if n >= least}
        default = share_of(dim.extent, min(max(least, min(dim.extent // 8, 4) * work.is_root), 8))
        count = choice(work, f"thread_{name}", options, default)
        vector = math.gcd(count, ALIGNMENT // side.read.dtype.bytes) if side.is_contiguous else 1
        runs, lane = work.split(dim, vector)
        turn, thread = work.split(runs, dim.extent // count)
        bound, tile = [*bound, thread], [*tile, turn, lane]
    most = min(16, max(8 * work.most_copies // size_of(tile), 1))
    unrolled = choice(work, "unrolled", [n for n in (4, 8, 16) if n <= most], min(most, 8))
    *rolled, last = terms
    turns, flat = work.split(last, share_of(last.extent, unrolled))
    for dim in (flat, *tile):
        work.stage.unroll(dim.axis)
    return bound, [*rolled, turns, flat, *tile]


def _warp_tile(
    work: Work, rows: Dim, columns: Dim, terms: list[Dim]
) -> tuple[list[Dim], list[Dim]]:
    warps, tile, core = list[Dim](), list[Dim](), list[Dim]()
    for name, dim, size in (("rows", rows, 16), ("columns", columns, 8)):
        pieces, piece = work.split(dim, size)
        wanted = min(max(pieces.extent // 2, 1), 4)
        options = {share_of(pieces.extent, n) for n in (2, 4, 8) if n <= 64 // size}
        warp, own = work.split(
            pieces, choice(work, f"warp_{name}", options, share_of(pieces.extent, wanted))
        )
        warps, tile, core = [*warps, warp], [*tile, own], [*core, piece]
    *rolled, last = terms
    turns, flat = work.split(last, 16)
    for dim in (turns, *tile):
        work.stage.unroll(dim.axis)
    return warps, [*rolled, turns, *tile, *core, flat]
