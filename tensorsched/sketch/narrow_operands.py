"""Finds the operands of a product of narrow types, and the narrowest form to keep each in.

A register tile shares one part of the term among its rows, the *panel*, and another among its
columns. Either may be a whole expression, as dequantised weights are:

    C[i, j] += A[i, k] * ((float32(Q[j, k]) - Z[j, k // 32]) * S[j, k // 32])

Here the panel reads Q, Z and S. If those are constants, each is packed in its own type, or in four
bits if its values are known to fit. Nothing here knows a format: it all follows from the types,
the ranges and the indices.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from tensorsched.caching import cached_property
from tensorsched.ir import index
from tensorsched.ir.expr import Buffer, Expr, Var, is_op
from tensorsched.ir.types import INDEX, INT8, INT16, UINT8, UINT16, DType
from tensorsched.ir.walk import postorder, reads_in
from tensorsched.language.definition import Definition
from tensorsched.lowering import costs
from tensorsched.schedule.operands import UINT4, Part, find_part, tensors_of, why_not_cached
from tensorsched.sketch.context import Context
from tensorsched.sketch.dot_products import DotProduct, choose_dot_product

# Several tensors are kept as one if that takes at most this many times their bytes.
_MOST_GROWTH = 1.25
# A smaller panel of floats is stored as it is used, which saves converting it.
_SMALL_BYTES = 2048
# With an offset on the rows, each column needs a sum of its own, which this many terms repay.
_TERMS_TO_MOVE_ROWS = 16


def bytes_of(part: Part) -> float:
    return part.array.size * part.dtype.bits / 8


@dataclass(frozen=True)
class Operands:
    """The two sides of a stage's terms, for tiles along `column` and `row`.

    `terms` has the variables along which a tile reads its panel, outermost first.
    """

    context: Context
    number: int
    stage: Definition
    column: Var
    row: Var | None
    terms: Sequence[Var]

    @cached_property
    def _sides(self) -> tuple[list[Expr], list[Expr]]:
        assert self.stage.reduction is not None
        panels, rows = list[Expr](), list[Expr]()

        def is_mixed(node: Expr) -> bool:
            if not node.reads or node.vars.isdisjoint(self.terms):
                return False
            if node.dtype is INDEX:
                return True
            if self.column not in node.vars:
                rows.append(node)
            elif self.row not in node.vars if self.row else self.is_constant(node):
                panels.append(node)
            else:
                return True
            return False

        postorder(self.stage.reduction.terms, is_mixed)
        return panels, rows

    @property
    def panels(self) -> list[Expr]:
        return self._sides[0]

    @property
    def rows(self) -> list[Expr]:
        return self._sides[1]

    def is_constant(self, expr: Expr) -> bool:
        return self.context.constant.issuperset(tensors_of(expr))

    def whole(self, side: Expr, dtype: DType | None = None) -> Part | None:
        """A side as `cache_operand` would find it. One that shares its tensors cannot be named."""
        part = find_part(self.stage, tensors_of(side), dtype)
        return part if part and part.expr is side and not why_not_cached(part) else None

    def narrowest(self, panel: Expr) -> list[Part]:
        """The parts in which a constant panel is kept. There are none for any other."""
        whole, tensors = self.whole(panel), tensors_of(panel)
        if not self.is_constant(panel):
            return []
        if whole and panel.dtype.is_float and bytes_of(whole) <= _SMALL_BYTES:
            return [whole]
        apart = [part for array in tensors if (part := self._least([array]))]
        joined = self._least(tensors)
        if joined and bytes_of(joined) <= _MOST_GROWTH * sum(map(bytes_of, apart)):
            return [joined]
        return apart

    def _least(self, tensors: Sequence[Buffer]) -> Part | None:
        own = dict.fromkeys(array.dtype for array in tensors)
        parts = [
            part
            for dtype in (UINT4, INT8, UINT8, INT16, UINT16, *own)
            if (part := find_part(self.stage, tensors, dtype))
            and self.column in part.axes
            and not why_not_cached(part)
            and (dtype is not UINT4 or self.along_terms(part) is not None)
        ]
        # Of two that are as small, the larger expression leaves less to do in each call.
        return min(parts, key=lambda x: (bytes_of(x), -x.expr.depth, x.offset != 0), default=None)

    def along_terms(self, part: Part) -> int | None:
        """The axis of the part that advances by one with each term."""
        steps = (index.stride(axis, self.terms[-1]) for axis in part.axes)
        return next((n for n, step in enumerate(steps) if step == 1), None)

    @cached_property
    def dot_product(self) -> DotProduct | None:
        if len(self.panels) != 1 or len(self.rows) != 1:
            return None
        (panel,), (row,) = self._sides
        if not (whole := self.whole(panel)) or not self.whole(row):
            return None
        terms = math.prod(axis.extent for axis in self.stage.reduce_axes)
        # A panel that slides, as x[j + k] does, is read where it lies, so it can get no offset.
        movable = [panel] if self.column in whole.axes else []
        if self.is_constant(panel) and terms >= _TERMS_TO_MOVE_ROWS:
            movable.append(row)
        stored, target = self.narrowest(panel), self.context.target
        return choose_dot_product(self.stage, panel, row, stored, movable, target)

    @cached_property
    def stored(self) -> dict[Expr, list[Part]]:
        """For each panel, the parts that are packed once, when the kernel is loaded."""
        found = {panel: self.narrowest(panel) for panel in self.panels}
        if (dot := self.dot_product) and dot.moved_panel and found[self.panels[0]]:
            found[self.panels[0]] = [dot.moved_panel]
        return found

    def unpacking(self, panel: Expr) -> int:
        """The operations that turn what is stored of a panel into what the tile multiplies."""
        parts, dot = self.stored[panel], self.dot_product
        below = {node for part in parts for node in postorder([part.expr])}
        left = postorder([panel], lambda x: x not in below and self.terms[-1] in x.vars)
        count = costs.arithmetic(left) - costs.arithmetic(
            {a for x in left for a in x.args} - {*left}
        )
        wanted = dot.panel_type if dot else panel.dtype
        for part in parts:
            widens = part.dtype.bytes < min(wanted.bytes, part.expr.dtype.bytes)
            count += 2 if part.dtype is UINT4 else widens
        return count - (
            bool(dot) and not parts and max(x.dtype.bits for x in reads_in([panel])) == wanted.bits
        )

    @property
    def block(self) -> int:
        """Some read of a panel stays the same for this many terms, as a block's scale does."""
        parts = [part for each in self.stored.values() for part in each]
        axes = [axis for part in parts for axis in part.axes if is_op(axis, "floordiv")]
        return max((x.args[1].lo for x in axes if x.args[0] is self.terms[-1]), default=1)
