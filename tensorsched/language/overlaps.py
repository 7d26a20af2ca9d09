"""Which of a stage's accesses meet in memory. That decides what may run at once, or in place."""

from collections.abc import Sequence

from tensorsched.ir import index
from tensorsched.ir.expr import Buffer, Expr, Read, Var
from tensorsched.ir.walk import reads_in
from tensorsched.language.definition import Array, Definition
from tensorsched.language.reductions import monoid_of


def is_in_step(read: Read, stage: Definition) -> bool:
    """Whether `read` is at the same flat offset in its array as the element `stage` writes."""
    own = stage.outputs[0]
    written = stage.update.target if stage.update else stage.axes
    place = index.flatten(read.indices, read.buffer.strides)
    return read.buffer.size == own.size and place is index.flatten(written, own.strides)


def reshaped_from(stage: Definition) -> Array | None:
    """If `stage` only copies an array's elements in their order in memory, that array."""
    first, *others = stage.results
    if others or not stage.is_map or not isinstance(first, Read) or not is_in_step(first, stage):
        return None
    assert isinstance(first.buffer, Array)
    return first.buffer


def colliding_axes(stage: Definition) -> list[Var]:
    """The axes of an update along which two points may write the same element.

    In `H[labels[i], j]` that is `i` alone, since points with different `j` never meet.
    """
    assert stage.update is not None
    apart = {var for position in stage.update.target for var in _told_apart_by(position)}
    return [axis for axis in stage.axes if axis.hi and axis not in apart]


def atomic_operator(stage: Definition) -> str:
    """The operator by which a GPU's threads can combine an update's values at once, or ""."""
    monoid, dtype = stage.update and stage.update.monoid, stage.outputs[0].dtype
    known = ("add", "max", "min") if dtype.bytes >= 4 else ()
    return next((name for name in known if monoid is monoid_of(name, dtype)), "")


def _told_apart_by(position: Expr) -> list[Var]:
    """The variables that can be worked out from an index, as digits can from a number."""
    steps = {atom: abs(n) for atom, n in index.terms_of(position)[0].items() if atom.vars}
    digits = sorted((atom for atom in steps if isinstance(atom, Var)), key=steps.__getitem__)
    reach = 0
    for var in digits:
        if steps[var] <= reach:
            return []
        reach += steps[var] * var.hi
    return digits if len(digits) == len(steps) else []


def may_write_over(stage: Definition, array: Buffer, exprs: Sequence[Expr]) -> bool:
    """Whether an update that evaluates `exprs` at each point can run in the memory of `array`.

    It can if no point reads an element that another point writes. So `a[0] *= 2` can, while
    `a[1:] = a[:-1]` would read what it has just written. A lone point reads before it writes.
    """
    if not any(axis.hi for axis in stage.axes):
        return True
    reads = [read for read in reads_in(exprs) if read.buffer is array]
    return not reads or (not colliding_axes(stage) and all(is_in_step(x, stage) for x in reads))
