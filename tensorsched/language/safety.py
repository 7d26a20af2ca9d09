"""The proof, made when a stage is declared, that every read it uses is inside its tensor."""

import math
from collections.abc import Sequence

import numpy as np

from tensorsched.errors import ComputeError
from tensorsched.ir import index, make
from tensorsched.ir.bounds import Facts
from tensorsched.ir.expr import FALSE, TRUE, Expr, Read, Reduce, is_op
from tensorsched.ir.printer import quote
from tensorsched.ir.types import BOOL, INDEX
from tensorsched.ir.walk import postorder
from tensorsched.language.interpret import interpret

# Where the algebra finds no proof, we try every index, up to this many.
_MOST_POINTS = 2**24
_MOST_CASES = 256


def refuse_unguarded_reads(name: str, exprs: Sequence[Expr]) -> None:
    nodes = postorder(exprs, lambda node: node.reads)
    unproved = {
        node: bounds
        for node in nodes
        if isinstance(node, Read) and (bounds := _unproved_bounds(node))
    }
    if not unproved:
        return
    used = _conditions_of_use(exprs, nodes)
    for read, bounds in unproved.items():
        for bound in bounds:
            if not _implies(used[read], bound):
                _search(name, read, make.op("and", used[read], make.op("not", bound)))


def _unproved_bounds(read: Read) -> list[Expr]:
    """The bounds that the indices' ranges do not prove. Indices from data are checked when run."""
    pairs = zip(read.indices, read.buffer.shape, strict=True)
    return [
        bound
        for position, extent in pairs
        if not position.reads and all(var.dtype is INDEX for var in position.vars)
        for bound in make.conjuncts(make.within([position], [extent]))
    ]


def _conditions_of_use(roots: Sequence[Expr], nodes: list[Expr]) -> dict[Expr, Expr]:
    """For each node, a condition on the indices that holds whenever its value matters."""
    used: dict[Expr, Expr] = dict.fromkeys(roots, TRUE)
    for node in reversed(nodes):
        own = used[node]
        extra: list[Expr] = [TRUE] * len(node.args)
        if is_op(node, "select"):
            extra[1:] = _outcomes(node.args[0])
        elif isinstance(node, Reduce) and not all(axis.extent for axis in node.axes):
            own = FALSE
        elif isinstance(node, Reduce):
            # An outer reduction may use the same axis. Its guards say nothing about this one's.
            own = make.all_of(c for c in make.conjuncts(own) if c.vars.isdisjoint(node.axes))
        for arg, condition in zip(node.args, extra, strict=True):
            used[arg] = make.op("or", used.get(arg, FALSE), make.op("and", own, condition))
    return used


def _outcomes(condition: Expr) -> tuple[Expr, Expr]:
    """What the indices must satisfy for the condition to be true, and for it to be false."""
    found: dict[Expr, tuple[Expr, Expr]] = {}
    for node in postorder([condition], lambda node: node.dtype is BOOL):
        if is_op(node, "not"):
            found[node] = found[node.args[0]][::-1]
        elif is_op(node, "and", "or"):
            both, either = ("and", "or") if is_op(node, "and") else ("or", "and")
            (yes, no), (also_yes, also_no) = (found[arg] for arg in node.args)
            found[node] = make.op(both, yes, also_yes), make.op(either, no, also_no)
        elif node.reads or any(var.dtype is not INDEX for var in node.vars):
            found[node] = TRUE, TRUE
        else:
            found[node] = node, make.op("not", node)
    return found[condition]


def _implies(premise: Expr, bound: Expr) -> bool:
    """Look for a contradiction in each case of `premise and not bound`."""
    # The nearest guard alone usually proves it. Trying that first keeps long chains cheap.
    guards = reversed(make.conjuncts(premise)) if is_op(bound, "nonneg") else ()
    if any(Facts().given(guard).decide(bound) is TRUE for guard in guards):
        return True
    cases = [make.op("and", premise, make.op("not", bound))]
    for _ in range(_MOST_CASES):
        if not cases:
            return True
        parts = make.conjuncts(cases.pop())
        facts = Facts().given(make.all_of(parts))
        if FALSE in parts or any(is_op(p, "nonneg") and facts.decide(p) is FALSE for p in parts):
            continue
        choice = next((part for part in parts if is_op(part, "or")), None)
        if choice is None:
            return False
        parts.remove(choice)
        cases += [make.all_of([*parts, option]) for option in choice.args]
    return False


def _search(name: str, read: Read, escapes: Expr) -> None:
    """Refuse, unless trying every index shows that `escapes` never holds."""
    parts = make.conjuncts(escapes)
    involved = set(parts[-1].vars if parts else ())
    for _ in parts:
        involved.update(*(part.vars for part in parts if not involved.isdisjoint(part.vars)))
    relevant = make.all_of(part for part in parts if part.vars <= involved)
    axes = sorted(involved, key=lambda var: var.serial)
    example = ""
    if math.prod(axis.extent for axis in axes) <= _MOST_POINTS:
        grid = np.ix_(*(np.arange(axis.extent) for axis in axes))
        (outside,) = interpret([relevant], dict(zip(axes, grid, strict=True)))
        if not np.any(outside):
            return
        outside = np.broadcast_to(outside, [axis.extent for axis in axes])
        point = np.unravel_index(np.argmax(outside), outside.shape) if axes else ()
        example = ", ".join(f"{quote(a.name)} = {n}" for a, n in zip(axes, point, strict=True))
    counted_back = any(position is index.as_index(-1) for position in read.indices)
    raise ComputeError(
        f"{quote(name)} reads {read}, which may lie outside the shape {read.buffer.shape}"
        f"{example and f', as at {example}'}. "
        + "Only an index that comes from data counts from the end. "
        * counted_back
        + "Mend the sizes, clamp the index with ts.minimum and ts.maximum, or guard the read "
        "with ts.where on its indices."
    )
