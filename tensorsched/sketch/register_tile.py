"""Chooses the register tile: the rows and vectors of totals that a reduction accumulates at once.

With one total, each multiply-add needs two loads and waits for the one before it. A tile shares
each load among a row or a column of totals. For a large float32 matmul with 16 registers of 8
lanes, the tile is 6 rows of 2 vectors, so 8 loads serve 12 independent multiply-adds:

    for k in range(K):                 for k in range(K):
      C[i, j] += A[i, k] * B[k, j]       for ii in unrolled(6):
                                           for ji in vectorized(16):
                                             C[i, j] += A[i, k] * B[k, j]

Every tile that fits the registers is priced, edge tiles included, and the cheapest is the default.
The estimate counts only loads and arithmetic; the caches are left to `blocking.py`. Only one loop
supplies the rows, or two fused ones. If nothing fits, the tile is one row of one vector.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple, TypeVar

from tensorsched.caching import cached_property
from tensorsched.ir.expr import Read
from tensorsched.ir.walk import postorder, reads_in
from tensorsched.lowering import costs
from tensorsched.sketch.context import Packing
from tensorsched.sketch.stage_loops import Dim, StageLoops, size_of, stride, varies_with

_Key = TypeVar("_Key")

# All of these are hand-set estimates, and none was fitted to measurements.
# How many rows must read a panel for packing it to pay.
ROWS_TO_PACK = 20
_MAX_ROWS, _MAX_VECTORS = 16, 8
# When two row loops are fused, each row needs a scalar register for its address.
_MAX_FUSED_ROWS = 8
# Where a size decides the number of rows, an edge tile costs at least as much as a full one.
_MAX_SYMBOLIC_ROWS = 8
# Fused rows must beat the plain tile by this factor, so that a tie goes to the simpler code.
_FUSED_ROWS_GAIN = 1.005
# A window is unrolled, so it must be short and leave room to unroll this many rows too.
_MAX_WINDOW, _MIN_WINDOW_ROWS = 7, 4
# A vector load counts as slightly more than a broadcast, which breaks ties towards taller tiles.
_VECTOR_LOAD_WEIGHT = 1.1
# Cycles that each load adds even when arithmetic is the bottleneck, since it still takes a slot in
# the pipeline. Of two tiles with the same arithmetic, this favours the one with fewer loads.
_CYCLES_PER_LOAD = 0.08
# Cycles for the loop's own counter and branch in each step, which favours larger tiles.
_LOOP_CYCLES = 0.3
# An unpacked tile that ends inside a cache line shares that line with the next tile, and so it is
# fetched twice. This is the slowdown, if a row has more full tiles than `_FEW_TILES`.
_SPLIT_LINE_SLOWDOWN, _FEW_TILES = 1.25, 4
# Where a window has a border, an edge tile needs more masks than a full one. That cost a depthwise
# convolution at least this factor on a Zen 3.
_RAGGED_BORDER_SLOWDOWN = 1.15
# Cycles for each element that is transposed while it is packed.
_TRANSPOSE_CYCLES = 0.5
# Cycles to load or store one result when the lanes are not neighbours in memory.
_SCATTER_CYCLES = 2
# The tuner may try any tile whose estimate is within this factor of the best.
_TILE_TOLERANCE = 1.35


class _Load(NamedTuple):
    """How one read of the term behaves in a tile."""

    cost: float  # in plain loads; a gather costs more than one
    is_vector: bool  # otherwise it is a scalar that is broadcast
    # None if all rows share the load, and 0 if each row has its own. Otherwise the rows overlap:
    # each reads what the row before it reads this many steps of the window later.
    row_shift: int | None


def step_cycles_of(arithmetic: float, loads: float) -> float:
    bottleneck = max(arithmetic, loads, costs.LATENCY * costs.PER_CYCLE) / costs.PER_CYCLE
    return bottleneck + _CYCLES_PER_LOAD * loads + _LOOP_CYCLES


@dataclass(frozen=True)
class Tiling:
    """The tiles that are possible, and their costs, if the loop `columns` is vectorized."""

    loops: StageLoops
    columns: Dim

    @cached_property
    def reads(self) -> list[Read]:
        return self.loops.reads

    @cached_property
    def panels(self) -> list[Read]:
        """The vector reads that some other spatial loop reuses, as B in a matmul."""
        others = [dim for dim in self.loops.spatial if dim is not self.columns]
        vectors = [read for read in self.reads if varies_with(read, self.columns)]
        return [
            read
            for read in vectors
            if not all(varies_with(read, dim) for dim in others) or self._packing_of(read)
        ]

    def _packing_of(self, read: Read) -> Packing | None:
        found = self.loops.context.packing_of(read.buffer)
        is_along = found and found.layout and read.indices[found.axis] is self.columns.vars[-1]
        return found if is_along else None

    @cached_property
    def packing(self) -> Packing | None:
        """If an earlier version packed a constant along these columns, how."""
        return next(filter(None, map(self._packing_of, self.loops.reads)), None)

    @cached_property
    def rows(self) -> list[Dim]:
        """The loops in which the largest panel is invariant. The last gives the tile its rows."""
        others = [dim for dim in self.loops.spatial if dim is not self.columns]
        if not self.panels:
            return others[-1:]
        largest = max(self.panels, key=lambda read: read.buffer.size)
        return [dim for dim in others if not varies_with(largest, dim)]

    @cached_property
    def window(self) -> Dim | None:
        """A short reduction loop in which neighbouring rows read the same vectors, if any.

        The taps of a depthwise convolution are one. Unrolled, the rows share those loads.
        """
        last = self.loops.reducing[-1]
        is_short = last.extent <= min(_MAX_WINDOW, self.loops.max_unroll // _MIN_WINDOW_ROWS)
        has_vectors = any(varies_with(read, self.columns) for read in self.sliding_reads(last))
        return last if is_short and has_vectors and not self.loops.stretches(last) else None

    def sliding_reads(self, reducing: Dim) -> list[Read]:
        """The reads like `x[row + k]`, in which neighbouring rows overlap along the loop `k`."""
        found = []
        for read in self.loops.reads if self.rows else ():
            term_stride, row_stride = stride(read, reducing), stride(read, self.rows[-1])
            if not term_stride or not row_stride or row_stride % term_stride:
                continue
            if 0 < row_stride // term_stride < reducing.extent:
                found.append(read)
        return found

    @cached_property
    def lanes(self) -> int:
        return self.loops.lanes

    @cached_property
    def element_bytes(self) -> int:
        """What one term takes in the caches, for one row or one column."""
        return max((read.dtype.bytes for read in self.reads), default=4)

    @cached_property
    def _own_operations(self) -> int:
        """The operations that each total needs for each term."""
        whole = costs.operations_per_term(self.loops.definition)
        return max(whole - self._shared_operations, 1)

    @cached_property
    def _shared_operations(self) -> int:
        """Operations on one operand alone, such as casts, which a whole row or column shares."""
        if not self.rows:
            return 0
        both = {self.columns.vars[-1], self.rows[-1].vars[-1]}
        return costs.arithmetic(x for x in postorder(self.loops.exprs) if len(both & x.vars) == 1)

    def can_pack(self, read: Read) -> bool:
        """Whether a panel has the column variable alone as one index, which a layout can split."""
        column = self.columns.vars[-1]
        return read in self.panels and [x for x in read.indices if column in x.vars] == [column]

    @cached_property
    def _loads(self) -> list[_Load]:
        found = []
        for read in self.loops.reads:
            lane_stride = stride(read, self.columns)
            cost = 1 if lane_stride in (0, 1) or self.can_pack(read) else self.lanes
            # A short stride needs no gather: it takes a load and a shuffle for each vector spanned.
            cost = min(cost, 2 * abs(lane_stride or cost))
            shift = None
            if self.rows and varies_with(read, self.rows[-1]):
                tap_stride = self.window and stride(read, self.window)
                row_stride = stride(read, self.rows[-1])
                shift = abs(row_stride // tap_stride) if tap_stride and row_stride else 0
            found.append(_Load(cost, lane_stride != 0, shift))
        return found

    def step_cycles(self, rows: int, vectors: int) -> float:
        """The cycles to add one term to every total of a tile."""
        taps, loads = self.window.extent if self.window else 1, 0.0
        for cost, is_vector, shift in self._loads:
            if shift is None:
                count = 1.0
            elif shift:
                count = (shift * (rows - 1) + taps) / taps
            else:
                count = rows
            loads += cost * count * (vectors * _VECTOR_LOAD_WEIGHT if is_vector else 1)
        # The shared operations are taken to be half on the rows' operand, half on the columns'.
        shared = (rows + vectors) * self._shared_operations / 2
        arithmetic = rows * vectors * self._own_operations + shared
        return step_cycles_of(arithmetic, loads)

    def sweep_cycles(self, rows: int, vectors: int, height: int) -> float:
        """The cycles to add one term to `height` whole rows, edge tiles included."""

        def sizes_and_counts(extent: int, size: int) -> list[tuple[int, int]]:
            return [(size, extent // size), (extent % size, extent % size > 0)]

        row_vectors = costs.ceil_div(self.columns.extent, self.lanes)
        cycles = sum(
            tall_count * wide_count * self.step_cycles(tall, wide)
            for tall, tall_count in sizes_and_counts(height, rows)
            for wide, wide_count in sizes_and_counts(row_vectors, vectors)
            if tall_count and wide_count
        )
        if self.window and height % rows and self.loops.has_border_along(self.rows[-1]):
            cycles *= _RAGGED_BORDER_SLOWDOWN
        splits_lines = vectors * self.loops.target.vector_bytes % costs.CACHE_LINE
        is_unpacked = size_of(self.rows) < ROWS_TO_PACK
        if splits_lines and is_unpacked and row_vectors // vectors > _FEW_TILES:
            return _SPLIT_LINE_SLOWDOWN * cycles
        return cycles

    def max_rows(self, vectors: int, height: int) -> int:
        """How many rows of that many vectors fit in the registers. It may be 0."""
        loops, taps = self.loops, self.window.extent if self.window else 1
        shared = vectors * sum(load.is_vector and load.row_shift is None for load in self._loads)
        if self.window:
            reserved = (shared + vectors) * taps
        else:
            # Beside the vectors that the rows share, one register holds a broadcast scalar.
            temporaries = 2 if self._own_operations > 1 else 0
            reserved = (shared if height > 1 else 0) + 1 + temporaries
        totals = (loops.target.vector_registers - reserved) // len(loops.exprs)
        return min(min(totals, loops.max_unroll // taps) // vectors, height)

    def shapes(self, height: int, max_rows: int = _MAX_ROWS) -> dict[tuple[int, int], float]:
        """The `sweep_cycles` of each tile that fits, by its rows and vectors."""
        widest = min(costs.ceil_div(self.columns.extent, self.lanes), _MAX_VECTORS)
        fitting = [
            (rows, vectors)
            for vectors in range(widest, 0, -1)
            for rows in range(min(self.max_rows(vectors, height), max_rows), 0, -1)
            if self._suits_packing(vectors * self.lanes)
        ]
        return {shape: self.sweep_cycles(*shape, height) for shape in fitting or [(1, 1)]}

    def _suits_packing(self, width: int) -> bool:
        """A tile reads whole panels, or an even part of one."""
        panel = self.packing.width if self.packing else width
        return width % panel == 0 or panel % width == 0 or width >= self.columns.extent

    @cached_property
    def transposed_panels(self) -> list[Read]:
        """Those that each call has to transpose as it packs them."""
        return [
            read
            for read in self.panels
            if self.can_pack(read)
            and stride(read, self.columns) != 1
            and read.buffer not in self.loops.context.constant
        ]

    @cached_property
    def cycles(self) -> float:
        """The cycles for one result with the best tile, to compare with other vector loops."""
        loops, height = self.loops, size_of(self.rows[-2:])
        terms = size_of(loops.reducing)
        sweep = min(self.shapes(height).values()) * terms / (height * self.columns.extent)
        packing = _TRANSPOSE_CYCLES * len(self.transposed_panels) * terms / size_of(self.rows)
        is_contiguous = self.columns.vars[-1] is loops.spatial[-1].vars[-1]
        accesses = 1 + len(reads_in(loops.definition.results))  # the store and the epilogue's reads
        return sweep + packing + (1 / self.lanes if is_contiguous else _SCATTER_CYCLES) * accesses


@dataclass(frozen=True)
class Tile:
    rows: int
    vectors: int
    # Whether the last two row loops are fused, so that a tile can span two rows of an image.
    fuses_rows: bool


def choose_tile(tiling: Tiling) -> Tile:
    loops, dims = tiling.loops, tiling.rows
    is_symbolic = bool(dims) and not loops.context.symbolic.isdisjoint(dims[-1].vars)
    max_rows = _MAX_SYMBOLIC_ROWS if is_symbolic else _MAX_ROWS
    shapes, fuses_rows = tiling.shapes(dims[-1].extent if dims else 1, max_rows), False
    if len(dims) > 1 and not tiling.window:
        fused = tiling.shapes(size_of(dims[-2:]), max_rows=_MAX_FUSED_ROWS)
        gain = min(shapes.values()) * dims[-2].extent / min(fused.values())
        fuses_rows = loops.knob("join_rows", [False, True], gain > _FUSED_ROWS_GAIN)
        shapes = fused if fuses_rows else shapes
    best = min(shapes, key=shapes.__getitem__)
    vectors = loops.knob("vectors", [wide for _, wide in _worth_trying(shapes)], best[1])
    heights = _worth_trying(
        {rows: cost for (rows, wide), cost in shapes.items() if wide == vectors}
    )
    return Tile(loops.knob("rows", heights, heights[0]), vectors, fuses_rows)


def _worth_trying(cycles: dict[_Key, float]) -> list[_Key]:
    """The choices whose estimates are near the best one, best first."""
    limit = _TILE_TOLERANCE * min(cycles.values())
    return sorted((key for key in cycles if cycles[key] <= limit), key=cycles.__getitem__)
