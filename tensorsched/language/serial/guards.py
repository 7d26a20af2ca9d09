"""The proof of bounds for stages that were not declared in this process.

A declaration makes its proof before reductions become stages of their own, so the `where` that
guards a read may stand in a later stage. Such reductions are put back into their readers here.
"""

from collections.abc import Mapping, Sequence

from tensorsched.errors import ComputeError
from tensorsched.ir import make
from tensorsched.ir.expr import Buffer, Expr, Read, Reduce, Var
from tensorsched.ir.printer import quote
from tensorsched.ir.walk import postorder, rewrite, substitute
from tensorsched.language.definition import Computation, Definition
from tensorsched.language.safety import refuse_unguarded_reads

# The axes and the expression of each tensor whose readers have to guard it.
Unguarded = Mapping[Buffer, tuple[tuple[Var, ...], Expr]]


def refuse_unguarded_stages(computation: Computation) -> Unguarded:
    """Refuse as a declaration would, or return the reductions that rely on their readers."""
    unguarded: dict[Buffer, tuple[tuple[Var, ...], Expr]] = {}
    # A declared reduction is put back in one place only. Only forged data can grow past this size.
    most = 8 * sum(len(postorder(stage.expressions)) for stage in computation.definitions)
    for stage in computation.definitions:
        # A read that sizes take outside its tensor is masked, so is safe without a proof.
        if not all(stage.shape) or stage.sizes:
            continue
        exprs = as_declared(stage, unguarded)
        if unguarded and len(postorder(exprs)) > most:
            raise ComputeError(f"{quote(stage.name)} relies on reads that nothing guards.")
        if (update := stage.update) and update.base.size:  # Otherwise nothing is ever written.
            refuse_unguarded_reads(
                stage.name, stage.axes, [Read(update.base, update.target)], "writes"
            )
        try:
            refuse_unguarded_reads(stage.name, stage.axes, exprs)
        except ComputeError:
            bare = stage.reduction and stage.results == stage.reduction.state
            if not bare or not set(stage.outputs).isdisjoint(computation.outputs):
                raise
            for array, expr in zip(stage.outputs, exprs, strict=True):
                unguarded[array] = stage.axes, expr
    return unguarded


def as_declared(stage: Definition, unguarded: Unguarded) -> Sequence[Expr]:
    """The stage's expressions, with reductions standing inside them."""

    def put_back(node: Expr) -> Expr:
        if not isinstance(node, Read) or node.buffer not in unguarded:
            return node
        axes, expr = unguarded[node.buffer]
        plain = all(isinstance(position, Var) for position in node.indices)
        if not plain or make.conjuncts(make.within(node.indices, node.buffer.shape)):
            raise ComputeError(f"{quote(stage.name)} relies on reads that nothing guards.")
        return substitute([expr], dict(zip(axes, node.indices, strict=True)))[0]

    if not unguarded.keys().isdisjoint(stage.inputs):
        stage = stage.map_expressions(lambda exprs: rewrite(exprs, put_back))
    if (reduction := stage.reduction) is None:
        return stage.expressions
    totals: dict[Var, Expr] = {
        var: Reduce(reduction.monoid, reduction.axes, reduction.terms, component)
        for component, var in enumerate(reduction.state)
    }
    return substitute(stage.results, totals)
