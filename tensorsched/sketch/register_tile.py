"""The tile of totals that a reduction keeps in registers: some rows of some vectors."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TypeVar

from tensorsched.caching import cached_property
from tensorsched.ir.expr import Read
from tensorsched.ir.walk import postorder, reads_in
from tensorsched.schedule.custom_instruction import Instruction, operands_in, runs_on
from tensorsched.schedule.instruction_set import built_in
from tensorsched.sketch import costs
from tensorsched.sketch.work import Dim, Work, moves, size_of, stride

_Key = TypeVar("_Key")
# How many rows must read a panel for a copy of it to pay.
ROWS_TO_PACK = 20
_MOST_VECTORS = 8
_LONGEST_WINDOW = 7


@dataclass(frozen=True)
class Tiling:
    """What follows from running the lanes along `columns`."""

    work: Work
    columns: Dim

    @cached_property
    def panels(self) -> list[Read]:
        """The reads that are vectors and that some other loop uses again."""
        others = [dim for dim in self.work.dims if dim is not self.columns]
        vectors = [read for read in self.work.reads if moves(read, self.columns)]
        return [read for read in vectors if not all(moves(read, dim) for dim in others)]

    @cached_property
    def rows(self) -> list[Dim]:
        """The loops over which the panels stand still. The last is unrolled."""
        others = [dim for dim in self.work.dims if dim is not self.columns]
        if not self.panels:
            return others[-1:]
        largest = max(self.panels, key=lambda read: read.buffer.size)
        return [dim for dim in others if not moves(largest, dim)]

    @cached_property
    def window(self) -> Dim | None:
        """A short reduction loop in which neighbouring rows read the same vectors."""
        last = self.work.terms[-1]
        is_short = last.extent <= min(_LONGEST_WINDOW, self.work.most_copies // 4)
        has_vectors = any(moves(read, self.columns) for read in self.slides(last))
        return last if is_short and has_vectors else None

    def slides(self, term: Dim) -> list[Read]:
        """The reads in which a row, after some steps of `term`, gets to where the next started."""
        found = []
        for read in self.work.reads if self.rows else ():
            near, far = stride(read, term), stride(read, self.rows[-1])
            if near and far and far % near == 0 and 0 < far // near < term.extent:
                found.append(read)
        return found

    @cached_property
    def instruction(self) -> Instruction | None:
        work = self.work
        if not any(read.dtype.bytes < 4 for read in work.reads) or self.window:
            return None
        for each in built_in().values():
            fits = runs_on(each, work.target) and work.terms[-1].extent >= each.group
            if fits and self.panels and operands_in(work.definition, each):
                return each
        return None

    @cached_property
    def lanes(self) -> int:
        return self.instruction.lanes if self.instruction else self.work.lanes

    @cached_property
    def _operations(self) -> int:
        """For each total and term."""
        whole = costs.operations_per_term(self.work.definition)
        return 1 if self.instruction else max(whole - self._preparing, 1)

    @cached_property
    def _preparing(self) -> int:
        """Operations on one operand alone, such as casts, which a whole row or column shares."""
        if self.instruction or not self.rows:
            return 0
        both = {self.columns.vars[-1], self.rows[-1].vars[-1]}
        return costs.arithmetic(x for x in postorder(self.work.exprs) if len(both & x.vars) == 1)

    def can_pack(self, read: Read) -> bool:
        """Whether the lanes' index is one of the read's own, so that a layout can follow it."""
        column = self.columns.vars[-1]
        return read in self.panels and [x for x in read.indices if column in x.vars] == [column]

    @cached_property
    def _loads(self) -> list[tuple[float, bool, int | None]]:
        """For each read: its cost, whether it is a vector, and the window's steps in one row's."""
        found: list[tuple[float, bool, int | None]] = []
        for read in self.work.reads:
            apart = stride(read, self.columns)
            cost = 1 if apart in (0, 1) or self.can_pack(read) else self.lanes
            shift = None
            if self.rows and moves(read, self.rows[-1]):
                near, far = self.window and stride(read, self.window), stride(read, self.rows[-1])
                shift = abs(far // near) if near and far else 0
            found.append((min(cost, 2 * abs(apart or cost)), apart != 0, shift))
        return found

    def step_cycles(self, rows: int, vectors: int) -> float:
        """For one term of each total in a tile."""
        taps, loads = self.window.extent if self.window else 1, 0.0
        for cost, is_vector, shift in self._loads:
            count = 1 if shift is None else (shift * (rows - 1) + taps) / taps if shift else rows
            loads += cost * count * (vectors * 1.1 if is_vector else 1)
        work = rows * vectors * self._operations + (rows + vectors) * self._preparing / 2
        # What does not bound the time still takes room in the pipeline.
        bound = max(work, loads, costs.LATENCY * costs.PER_CYCLE) / costs.PER_CYCLE
        return bound + 0.08 * loads + 0.3

    def sweep_cycles(self, rows: int, vectors: int, height: int) -> float:
        """For one term of `height` whole rows, with the narrower tiles at the edges."""

        def cuts(extent: int, size: int) -> list[tuple[int, int]]:
            return [(size, extent // size), (extent % size, extent % size > 0)]

        across = cuts(costs.ceil_div(self.columns.extent, self.lanes), vectors)
        tiles = [(r, v, n * m) for r, n in cuts(height, rows) for v, m in across if n and m]
        # With too few rows to pack for, a tile that ends within a cache line fetches it twice.
        ragged = vectors * self.work.target.vector_bytes % costs.CACHE_LINE and across[0][1] > 4
        slower = 1.25 if ragged and size_of(self.rows) < ROWS_TO_PACK else 1
        return slower * sum(count * self.step_cycles(r, v) for r, v, count in tiles)

    def most_rows(self, vectors: int, height: int) -> int:
        """0 if not even one row of that many vectors fits."""
        work, taps = self.work, self.window.extent if self.window else 1
        held = sum(is_vector and shift is None for _, is_vector, shift in self._loads) * vectors
        spare = (
            (held if height > 1 else 0) + 1 + 2 * (self._operations > 1 or bool(self.instruction))
        )
        if self.window:
            spare = (held + vectors) * taps
        totals = (work.target.vector_registers - spare) // len(work.exprs)
        return min(min(totals, work.most_copies // taps) // vectors, height)

    def shapes(self, height: int, most_rows: int = 16) -> dict[tuple[int, int], float]:
        """The cycles for a sweep with each tile that fits, by its rows and vectors."""
        widest = min(costs.ceil_div(self.columns.extent, self.lanes), _MOST_VECTORS)
        fitting = [
            (rows, vectors)
            for vectors in range(widest, 0, -1)
            for rows in range(min(self.most_rows(vectors, height), most_rows), 0, -1)
        ]
        return {shape: self.sweep_cycles(*shape, height) for shape in fitting or [(1, 1)]}

    @cached_property
    def cycles(self) -> float:
        """An estimate for one result, to compare with other ways."""
        work, height = self.work, size_of(self.rows[-2:])
        terms = size_of(work.terms)
        sweep = min(self.shapes(height).values()) * terms / (height * self.columns.extent)
        turned = [r for r in self.panels if self.can_pack(r) and stride(r, self.columns) != 1]
        turned = [read for read in turned if read.buffer not in work.context.constant]
        packing = 0.5 * len(turned) * terms / size_of(self.rows)
        lengthwise = self.columns.vars[-1] is work.dims[-1].vars[-1]
        finishing = 1 + len(reads_in(work.definition.results))
        return sweep + packing + (1 / self.lanes if lengthwise else 2) * finishing


@dataclass(frozen=True)
class Tile:
    rows: int
    vectors: int
    joins_rows: bool  # whether it runs on from the end of one row loop into the next


def choose_tile(tiling: Tiling) -> Tile:
    work, dims = tiling.work, tiling.rows
    shapes, joined = tiling.shapes(dims[-1].extent if dims else 1), False
    if len(dims) > 1 and not tiling.window:
        # Each row then needs a register for its address.
        together = tiling.shapes(size_of(dims[-2:]), most_rows=8)
        gain = min(shapes.values()) * dims[-2].extent / min(together.values())
        joined = work.knob("join_rows", [False, True], gain > 1.005)
        shapes = together if joined else shapes
    best = min(shapes, key=shapes.__getitem__)
    vectors = work.knob("vectors", [v for _, v in _good(shapes)], best[1])
    heights = _good({rows: cost for (rows, v), cost in shapes.items() if v == vectors})
    return Tile(work.knob("rows", heights, heights[0]), vectors, joined)


def _good(cycles: dict[_Key, float]) -> list[_Key]:
    """Those near enough to the best to be worth a trial, best first."""
    limit = 1.35 * min(cycles.values())
    return sorted((key for key in cycles if cycles[key] <= limit), key=cycles.__getitem__)
