"""Writes out unrolled loops, which turns their masks and indices into constants."""

from collections.abc import Mapping

from tensorsched import limits
from tensorsched.errors import ScheduleError
from tensorsched.ir import index
from tensorsched.ir.expr import Expr, Var
from tensorsched.ir.stmt import Block, For, Stmt, block, children, expressions, remake
from tensorsched.ir.walk import postorder, substitute


def unrolled_size(stmt: Stmt) -> int:
    """The number of expression nodes, were all unrolled loops written out."""
    parts = children(stmt)
    if not parts:
        return len(postorder(expressions(stmt)))
    copies = stmt.var.extent if isinstance(stmt, For) and stmt.kind == "unrolled" else 1
    return copies * sum(map(unrolled_size, parts))


def refuse_huge_unrolling(stmt: Stmt) -> None:
    if isinstance(stmt, For) and stmt.kind == "unrolled":
        if (size := unrolled_size(stmt)) > limits.UNROLLED_NODES:
            raise ScheduleError(
                f"unrolling loop {stmt.var} would make {size:,} operations, and the limit is "
                f"{limits.UNROLLED_NODES:,}. Split the loop, and unroll only the inner part."
            )
    else:
        for part in children(stmt):
            refuse_huge_unrolling(part)


def unroll(stmt: Stmt, values: Mapping[Var, Expr] = {}) -> Stmt:
    if isinstance(stmt, For) and stmt.kind == "unrolled":
        steps = map(index.as_index, range(stmt.var.extent))
        return _join_vectors(block(unroll(stmt.body, {**values, stmt.var: n}) for n in steps))
    exprs = substitute(expressions(stmt), values) if values else expressions(stmt)
    return _join_vectors(remake(stmt, exprs, [unroll(part, values) for part in children(stmt)]))


def _join_vectors(stmt: Stmt) -> Stmt:
    """Neighbouring vector loops over one variable become one, whose reads can be shared."""
    if not isinstance(stmt, Block):
        return stmt
    runs: list[tuple[Stmt, list[Stmt]]] = []
    for part in stmt.body:
        if not (isinstance(part, For) and part.kind == "vectorized"):
            runs.append((part, []))
        elif runs and isinstance(head := runs[-1][0], For) and runs[-1][1] and head.var is part.var:
            runs[-1][1].append(part.body)
        else:
            runs.append((part, [part.body]))
    joined = [remake(head, expressions(head), [block(run)]) if run else head for head, run in runs]
    return block(joined, stmt.buffers)
