"""Tells a small kernel what its program knows about its sizes and its buffers.

A kernel is right at any sizes, so it masks `x[i]` with `i < n`. In a loop of scalar steps that test
costs more than the step, and keeps LLVM from vectorizing. But a read that is neither guarded nor
checked was proved to be inside its array, wherever the program runs this kernel.
"""

from tensorsched.ir import index, make
from tensorsched.ir.expr import Buffer, Expr, Read, is_op
from tensorsched.ir.walk import postorder
from tensorsched.language.definition import Computation, Definition
from tensorsched.language.resizing import Resizer
from tensorsched.schedule.versions import within


def proved_bounds(kernel: Computation) -> set[Expr]:
    """Tests of sizes that hold in every call from the program."""
    return {
        bound
        for stage in kernel.definitions
        for position, extent in _sure_indices(stage)
        if not position.vars
        for bound in make.conjuncts(make.within([position], [extent]))
    }


def without_start(kernel: Computation, input_in_place: int) -> Computation:
    """The kernel for calls whose output is that input's own memory. Its update copies nothing."""
    *_, last = kernel.definitions
    base, update = kernel.inputs[input_in_place], last.update
    if not update or update.base is not base or update.monoid or kernel.outputs != last.outputs:
        return kernel
    bare = last.with_base(Buffer(base.name, base.shape, base.dtype)).with_new_outputs()
    return _if_called_alike(Computation(kernel.inputs, bare.outputs), kernel)


def _if_called_alike(new: Computation, old: Computation) -> Computation:
    names = [[size.name for size in each.distinct_sizes] for each in (new, old)]
    return new if names[0] == names[1] and new.constants == old.constants else old


def without_empty_axes(kernel: Computation) -> Computation:
    """An axis that is surely read has an element, so it needs no version for having none."""
    read: set[object] = {
        extent for stage in kernel.definitions for _, extent in _sure_indices(stage)
    }
    ranges = {x.name: (1, x.hi) for x in kernel.sizes if x in read and x.lo == 0 and x.hi > 1}
    narrower = Resizer(within([*kernel.sizes], ranges)).computation(kernel) if ranges else kernel
    return _if_called_alike(narrower, kernel)


def _sure_indices(stage: Definition) -> list[tuple[Expr, int]]:
    """The indices that every run uses, other than from data, each with its axis's extent."""
    checks = [x for x in postorder(stage.expressions) if is_op(x, "checked")]
    may_be_empty = any(index.as_index(x.extent).lo < 1 for x in (*stage.axes, *stage.reduce_axes))
    if may_be_empty or any(not check.args[1].reads for check in checks):
        return []
    found = [*zip(stage.update.target, stage.output_shape, strict=True)] if stage.update else []
    seen, pending = set[Expr](), [*stage.expressions]
    while pending:
        if (node := pending.pop()) not in seen:
            seen.add(node)
            found += (
                zip(node.indices, node.buffer.shape, strict=True) if isinstance(node, Read) else ()
            )
            pending += node.args[:1] if is_op(node, "select") else node.args
    return [(position, extent) for position, extent in found if not position.reads]
