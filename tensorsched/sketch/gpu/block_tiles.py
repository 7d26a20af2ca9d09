"""What all contractions on a GPU have in common: their two sides, a block's tile, and its steps."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass

from tensorsched import limits
from tensorsched.ir.expr import Read, is_op
from tensorsched.ir.walk import postorder
from tensorsched.lowering import costs
from tensorsched.schedule import Axis
from tensorsched.schedule.regions import extents_of
from tensorsched.sketch.context import Context
from tensorsched.sketch.gpu.thread_mapping import bind_blocks, multiprocessors
from tensorsched.sketch.groups import is_contraction
from tensorsched.sketch.stage_loops import Dim, StageLoops, size_of, stride, varies_with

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
# Neighbouring blocks go down this many tiles before they go across, so that those which run at once
# share both operands in the L2 cache.
_GROUP = 8


@dataclass
class Side:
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


def find_sides(loops: StageLoops) -> tuple[Side, Side] | None:
    """The rows and the columns, if the stage is a contraction that is worth tiling."""
    if loops.is_root and loops.reducing:
        loops.split_divided_indices()
    if size_of(loops.reducing) < _MIN_EXTENT:
        return None
    operands = [
        read for read in loops.reads if any(varies_with(read, term) for term in loops.reducing)
    ]
    for a, b in itertools.combinations(operands[:_MAX_OPERANDS], 2):
        rows, columns = (
            Side(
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


def batch_of(loops: StageLoops, sides: Sequence[Side]) -> list[Dim]:
    return [dim for dim in loops.spatial if all(dim not in side.dims for side in sides)]


def bind_block_tiles(
    loops: StageLoops,
    sides: Sequence[Side],
    sizes: Sequence[int] = _SIDES,
    load_cost: int = _LOAD_COST,
) -> tuple[Axis, list[list[Dim]]]:
    """Gives each block a tile. Returns the loop over blocks, and each side's loops within a tile.

    The default minimises the time of one tile times the number of waves of blocks. Only the tuner
    tries any of `sizes` that are larger than usual.
    """
    is_heavy = (
        sum(term.dtype.bytes for term in loops.exprs) > 4
        or loops.max_unroll < _MIN_UNROLL_FOR_LARGE_TILES
    )
    most, batch = _SIDES[-2 if is_heavy else -1], batch_of(loops, sides)
    sizes = [n for n in sizes if n <= most or not is_heavy]
    options = [{math.prod(p): p for p in map(side.parts, sizes)} for side in sides]

    def time(tile: tuple[int, ...]) -> float:
        tiles = math.prod(s.tiles(o[n]) for s, o, n in zip(sides, options, tile, strict=True))
        waves = costs.ceil_div(size_of(batch) * tiles, multiprocessors(loops.context))
        return waves * (math.prod(tile) + load_cost * sum(tile))

    best = min((x for x in itertools.product(*options) if max(x) <= most), key=time)
    outer, inner = [], []
    for name, side, parts, size in zip(("rows", "columns"), sides, options, best, strict=True):
        cuts = list(map(loops.split, side.dims, parts[loops.knob(name, parts, size)]))
        outer.append([tiles for tiles, _ in cuts])
        inner.append([part for _, part in cuts])
    rows, columns = outer
    if size_of(columns) > 2 * _GROUP and (group := divisor_near(rows[-1].extent, _GROUP)) > 1:
        rows[-1], in_group = loops.split(rows[-1], group)
        columns.append(in_group)
    return bind_blocks(loops, [*batch, *rows, *columns]), inner


def cut_into_steps(loops: StageLoops, depth: int, at_once: int = 1) -> tuple[Dim, Dim, list[Dim]]:
    """The loops over passes, over a pass's steps of about `depth` terms, and within a step.

    A pass is short enough to be accurate, if an instruction adds `at_once` terms.
    """
    steps, terms = loops.strip_mine(loops.reducing, depth, depth)
    if not steps:  # The copies need a loop to attach to, even if it runs only once.
        once, terms[0] = loops.split(terms[0], terms[0].extent)
        steps = [once]
    most = max(limits.TERMS_IN_A_TOTAL * at_once // size_of(terms), 1)
    return *loops.split(loops.fuse(steps), most), terms


def _region_of(copying: StageLoops) -> list[int]:
    extents = extents_of(copying.context.state, copying.number)
    return [extents[loop] for loop in copying.stage._plan.axes]


def row_bytes(copying: StageLoops) -> int:
    """The length of a row of the buffer that a stage fills."""
    return math.prod(_region_of(copying)[-1:]) * copying.definition.outputs[0].dtype.bytes


def buffer_bytes(copying: StageLoops) -> int:
    *outer, row = _region_of(copying) or [1]
    padded = row + copying.stage._plan.padding
    return math.prod(outer) * padded * copying.definition.outputs[0].dtype.bytes


def divisor_near(extent: int, wanted: int) -> int:
    """A divisor of `extent` near `wanted`, so that no thread's tile is ragged."""
    divisors = [n for n in range(1, 2 * wanted) if extent % n == 0]
    return min(divisors, key=lambda n: abs(math.log(n / wanted)))
