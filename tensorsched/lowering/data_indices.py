"""Moves constants out of the indices that come from data, where those are known to be in range.

The two reads of an interpolation, `A[i]` and `A[i + 1]`, each turn their own number into an index.
If `i` is known to lie between 0 and 98, they can share one:

    A[clamp(i, 100)] + A[clamp(i + 1, 100)]      A[clamp(i, 99)] + A[clamp(i, 99) + 1]

Code generation then sees that they are neighbours, and loads both at once.
"""

from collections.abc import Sequence

from tensorsched.ir import index, make
from tensorsched.ir.expr import Const, Expr, is_op
from tensorsched.ir.intervals import Interval, intervals_of
from tensorsched.ir.types import INDEX, INT64
from tensorsched.ir.walk import rewrite


def share_data_indices(exprs: Sequence[Expr]) -> tuple[Expr, ...]:
    return rewrite(exprs, lambda node: _shared(node) if is_op(node, "clamp") else node)


def _shared(clamp: Expr) -> Expr:
    value, extent = clamp.args
    known = intervals_of([value])
    if known[value].lo < 0 or known[value].hi >= extent.lo:
        return clamp
    core, shift = value, 0
    while (step := _step_in(core)) and _is_exact(known[core], known[step[0]], step[1]):
        core, shift = step[0], shift + step[1]
    lowest, highest = map(int, known[core])
    position = make.cast(core, INT64)
    if lowest:
        position = make.op("sub", position, Const(lowest, INT64))
    return index.add(
        make.op("clamp", position, index.as_index(highest - lowest + 1)), lowest + shift
    )


def _step_in(node: Expr) -> tuple[Expr, int] | None:
    """The integer that `node` is a copy of, or is a constant away from, and that constant."""
    if is_op(node, "cast") and node.args[0].dtype.is_integer and node.args[0].dtype is not INDEX:
        return node.args[0], 0
    if is_op(node, "add", "sub") and isinstance(last := node.args[1], Const):
        return node.args[0], int(last.value) * (1 if is_op(node, "add") else -1)
    return None


def _is_exact(result: Interval, operand: Interval, constant: int) -> bool:
    """Otherwise the step may have wrapped around."""
    return result == (operand.lo + constant, operand.hi + constant)
