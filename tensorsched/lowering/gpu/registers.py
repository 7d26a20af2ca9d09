"""Results that stay spread over a warp's registers, just as its tensor cores left them.

Lane `4 * g + t` has the rows `g`, `g + 8` and so on, and in each run of 8 columns those at `2 * t`
and `2 * t + 1`. A reader may name only its own lane's elements. A product that takes these results
as its left operand does so, since that operand has the same layout.
"""

from dataclasses import dataclass
from functools import cache

from tensorsched.errors import ScheduleError
from tensorsched.ir import index, make
from tensorsched.ir.expr import Buffer, Expr, Read, Var
from tensorsched.ir.printer import quote
from tensorsched.ir.stmt import Block, Stmt, block, map_children, map_expressions
from tensorsched.ir.walk import rewrite
from tensorsched.schedule.threads import WARP, WARP_ROWS


@dataclass(frozen=True, eq=False)
class Fragments(Buffer):
    """The region of a stage whose scope is "warp". `warps` share each tile's rows."""

    row_axis: int
    column_axis: int
    warps: int


def to_registers(body: Stmt, thread: Var) -> Stmt:
    """Replaces each buffer of fragments by one that holds only a thread's own part."""

    @cache
    def own_part(whole: Fragments) -> Buffer:
        axes = whole.row_axis, whole.column_axis
        shape = [-(-extent // 8) if n in axes else extent for n, extent in enumerate(whole.shape)]
        return Buffer(whole.name, (*shape, 2), whole.dtype)

    def own_element(node: Expr) -> Expr:
        if not isinstance(node, Read) or not isinstance(whole := node.buffer, Fragments):
            return node
        warp = index.mod(index.floordiv(thread, WARP), whole.warps)
        group = index.mod(index.floordiv(thread, 4), 8)
        first_row = index.weighted_sum([(warp, WARP_ROWS), (group, 1)])
        indices = list(node.indices)
        row = index.sub(indices[whole.row_axis], first_row)
        column = index.sub(indices[whole.column_axis], index.mul(index.mod(thread, 4), 2))
        is_own = not index.mod(row, 8).hi and index.mod(row, WARP_ROWS * whole.warps).hi < WARP_ROWS
        if not is_own or index.mod(column, 8).hi > 1:
            raise ScheduleError(
                f"{quote(whole.name)} cannot stay in a warp's registers, since one lane would need "
                "what another has. Make it the left operand of a product on tensor cores with the "
                'same rows, in whole tiles, or call store_in("shared").'
            )
        indices[whole.row_axis] = index.floordiv(row, 8)
        indices[whole.column_axis] = index.floordiv(column, 8)
        own = (*indices, index.mod(column, 8))
        inside = make.within(own, own_part(whole).shape)
        return Read(own_part(whole), own, make.op("and", node.mask, inside))

    def declared(stmt: Stmt) -> Stmt:
        stmt = map_children(stmt, declared)
        if not isinstance(stmt, Block):
            return stmt
        buffers = (own_part(x) if isinstance(x, Fragments) else x for x in stmt.buffers)
        return block(stmt.body, tuple(buffers))

    return declared(map_expressions(body, lambda xs: rewrite(xs, own_element, lambda x: x.reads)))
