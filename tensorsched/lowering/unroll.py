"""Replaces unrolled loops by copies of their bodies, in which masks and indices then fold."""

from collections.abc import Callable, Mapping, Sequence

from tensorsched import limits
from tensorsched.errors import ScheduleError
from tensorsched.ir import index
from tensorsched.ir.expr import Expr, Read, Var
from tensorsched.ir.make import rebuild
from tensorsched.ir.stmt import Block, For, Stmt, block, children, expressions, remake
from tensorsched.ir.walk import postorder

_Substitution = Callable[[Sequence[Expr], Mapping[Var, Expr]], Sequence[Expr]]


def unrolled_size(stmt: Stmt) -> int:
    """The number of expression nodes that `stmt` will have after unrolling."""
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


def unroll(stmt: Stmt) -> Stmt:
    # Most reads recur in several copies and are costly to rebuild, so they are memoised.
    reads: dict[tuple[Expr | None, ...], Expr] = {}

    def written_out(exprs: Sequence[Expr], values: Mapping[Var, Expr]) -> Sequence[Expr]:
        done: dict[Expr, Expr] = {}

        def is_new(node: Expr) -> bool:
            if isinstance(node, Read) and (known := reads.get(key(node))):
                done[node] = known
                return False
            return not node.vars.isdisjoint(values)

        def key(read: Read) -> tuple[Expr | None, ...]:
            return read, *map(values.get, read.vars)

        for node in postorder(exprs, is_new):
            args = tuple([done.get(arg, arg) for arg in node.args])
            done[node] = values[node] if isinstance(node, Var) else rebuild(node, args)
            if isinstance(node, Read):
                reads[key(node)] = done[node]
        return [done.get(expr, expr) for expr in exprs]

    return _unrolled(stmt, {}, written_out)


def _unrolled(stmt: Stmt, values: Mapping[Var, Expr], written_out: _Substitution) -> Stmt:
    if isinstance(stmt, For) and stmt.kind == "unrolled":
        steps = map(index.as_index, range(stmt.var.extent))
        copies = (_unrolled(stmt.body, {**values, stmt.var: n}, written_out) for n in steps)
        return _join_vectors(block(copies))
    exprs = written_out(expressions(stmt), values) if values else expressions(stmt)
    parts = [_unrolled(each, values, written_out) for each in children(stmt)]
    return _join_vectors(remake(stmt, exprs, parts))


def _join_vectors(stmt: Stmt) -> Stmt:
    """Fuses neighbouring vector loops over one variable, so that they can share their loads."""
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
