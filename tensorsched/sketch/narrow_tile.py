"""The register tile of a product of narrow types. `register_tile.py` explains tiles in general.

Such a tile differs in three ways. A dot-product instruction adds several terms in one step. The
panel may need unpacking, which few rows do in registers, and many rows once for a block. And the
product may be summed in blocks, as `block_sums.py` explains. The tile is then the outer stage's.
"""

from __future__ import annotations

import math
from dataclasses import dataclass

from tensorsched.caching import cached_property
from tensorsched.ir.expr import Buffer, Read, Var
from tensorsched.ir.walk import reads_in, substitute
from tensorsched.lowering import costs
from tensorsched.schedule.custom_instruction import Instruction
from tensorsched.schedule.operands import tensors_of
from tensorsched.sketch.block_sums import BlockSums, has_narrow_reads
from tensorsched.sketch.context import Packing
from tensorsched.sketch.narrow_operands import Operands, bytes_of
from tensorsched.sketch.register_tile import Tiling, step_cycles_of
from tensorsched.sketch.stage_loops import Dim, StageLoops, size_of

# From this many rows on, a panel is unpacked once into a buffer. The estimate is set by hand.
ROWS_TO_UNPACK = 24


def narrow_tiling(loops: StageLoops, columns: Dim, sums: BlockSums | None) -> NarrowTiling | None:
    """The tiling along `columns`, if the stage is a product of narrow types."""
    is_declared = all(dim.vars[0] in loops.definition.axes for dim in loops.spatial)
    if not is_declared or not (sums or has_narrow_reads(loops.definition)):
        return None
    tiling = NarrowTiling(loops, columns, sums)
    return tiling if tiling.product.panels and tiling.product.rows else None


@dataclass(frozen=True)
class NarrowTiling(Tiling):
    sums: BlockSums | None = None
    unpacks_once: bool | None = None  # The default follows from the number of rows.

    @cached_property
    def reads(self) -> list[Read]:
        if self.sums is None:
            return self.loops.reads
        inner = self.loops.context.definition(self.sums.number)
        assert inner.reduction is not None
        places = dict(zip(inner.axes, self.sums.read.indices, strict=True))
        own = [read for read in self.loops.reads if read is not self.sums.read]
        return [*reads_in(substitute(inner.reduction.terms, places)), *own]

    @cached_property
    def outer(self) -> Operands:
        loops, row = self.loops, self.rows[-1].vars[-1] if self.rows else None
        terms = [dim.vars[0] for dim in loops.reducing]
        column = self.columns.vars[-1]
        return Operands(loops.context, loops.number, loops.definition, column, row, terms)

    @cached_property
    def product(self) -> Operands:
        """The operands of the stage that multiplies."""
        outer = self.outer
        if self.sums is None:
            return outer
        inner = outer.context.definition(self.sums.number)
        own = dict(zip(self.sums.read.indices, inner.axes, strict=True))
        terms: list[Var] = [*(own[x] for x in outer.terms if x in own), *inner.reduce_axes]
        row = own[outer.row] if outer.row else None
        return Operands(outer.context, self.sums.number, inner, own[outer.column], row, terms)

    @property
    def instruction(self) -> Instruction | None:
        return self.product.dot_product.instruction if self.product.dot_product else None

    @cached_property
    def lanes(self) -> int:
        return self.instruction.lanes if self.instruction else self.loops.lanes

    @cached_property
    def window(self) -> Dim | None:
        return None

    @cached_property
    def weights(self) -> Buffer | None:
        """The largest tensor of the panel, if that is a constant."""
        tensors = [array for panel in self.product.panels for array in tensors_of(panel)]
        largest = max(tensors, key=lambda array: array.size)
        return largest if largest in self.loops.context.constant else None

    @property
    def needs_tiles(self) -> bool:
        """No other rule packs narrow weights, or keeps the sums of blocks in registers."""
        return bool(self.weights or self.sums) and self.columns.extent >= self.lanes

    @cached_property
    def packing(self) -> Packing | None:
        found = self.loops.context.packing_of(self.weights) if self.weights else None
        column = self.loops.definition.axes.index(self.columns.vars[-1])
        return found if found and found.layout is None and found.axis == column else None

    @cached_property
    def unpacking(self) -> int:
        return sum(map(self.product.unpacking, self.product.panels))

    @cached_property
    def copies_panel(self) -> bool:
        """Whether each block of the panel is first copied, in the type that the tile multiplies."""
        if self.weights is None and (self.instruction or self.transposed_panels):
            return True
        is_many = size_of(self.rows) >= ROWS_TO_UNPACK
        return self.unpacking > 0 and (is_many if self.unpacks_once is None else self.unpacks_once)

    @property
    def _block(self) -> int:
        """How many products one of this stage's terms stands for."""
        return self.product.terms[-1].extent if self.sums else 1

    @cached_property
    def element_bytes(self) -> int:
        product, dot = self.product, self.product.dot_product
        parts = [part for each in product.stored.values() for part in each]
        if self.copies_panel or not parts:
            size = float(dot.panel_type.bytes if dot else product.panels[0].dtype.bytes)
        else:
            size = max(parts, key=bytes_of).dtype.bits / 8
        return math.ceil(max(size, dot.row_type.bytes if dot else 4) * self._block)

    def step_cycles(self, rows: int, vectors: int) -> float:
        each, product = self.instruction, self.product
        group, pieces = (each.group, each._steps) if each else (1, 1)
        if each:
            own = each._operations or 1
        else:
            shared = costs.arithmetic([*product.panels, *product.rows])
            own = max(costs.operations_per_term(product.stage) - shared, 1)
        unpacking = 0 if self.copies_panel else self.unpacking
        arithmetic = rows * vectors * own + vectors * pieces * unpacking
        step = step_cycles_of(arithmetic, (rows + vectors) * pieces)
        terms = product.terms[-1].extent
        per_term = step * costs.ceil_div(terms, group) / terms
        if self.sums is None:
            return per_term
        scaling = rows * vectors * costs.operations_per_term(self.loops.definition)
        return per_term * terms + scaling / costs.PER_CYCLE

    def max_rows(self, vectors: int, height: int) -> int:
        each, product = self.instruction, self.product
        if each:
            # An instruction of several operations holds its products, and perhaps a constant.
            temporaries = min(int(each._operations or 1) - 1, 3)
            held = each._steps if height > 1 or self.sums else 0
            held += height == 1 and self.sums is not None  # The outer totals stay in registers too.
        else:
            temporaries = 0 if self.copies_panel else min(self.unpacking - 1, 2)
            parts = sum(map(len, product.stored.values()))
            held = 1 if self.copies_panel else max(parts, 1) + (parts > 1 and height > 1)
        reserved = vectors * held + 1 + max(temporaries, 0)
        totals = (self.loops.target.vector_registers - reserved) // len(self.loops.exprs)
        return min(totals // vectors, height)
