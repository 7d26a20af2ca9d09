"""The proof, made when a stage is declared, that every read it uses is inside its tensor.

With sizes, a read may be inside for some calls only, as `A[0]` is unless `n` is 0. A trace then
guards on the sizes for which it is. Any other such read is checked when the kernel runs.
"""

import math
from collections.abc import Mapping, Sequence

import numpy as np

from tensorsched.errors import ComputeError
from tensorsched.ir import index, inequalities, make
from tensorsched.ir.bounds import Facts
from tensorsched.ir.expr import FALSE, TRUE, ZERO, Expr, Read, Reduce, Var, is_op
from tensorsched.ir.printer import quote
from tensorsched.ir.types import BOOL, INDEX, INT64
from tensorsched.ir.walk import postorder
from tensorsched.language import guards
from tensorsched.language.interpret import interpret
from tensorsched.language.local_sizes import has_locals
from tensorsched.language.resizing import Resizer

# Where the algebra finds no proof, we try every index, up to this many.
_MOST_POINTS = 2**24
_MOST_CASES = 256
# The size at which we look for an example of a read outside its tensor.
_SMALL_SIZE = 5


def with_safe_reads(name: str, axes: Sequence[Var], exprs: Sequence[Expr]) -> Sequence[Expr]:
    """`exprs`, with a check on each read that only some sizes take outside its tensor."""
    doubtful = refuse_unguarded_reads(name, axes, exprs)
    return _with_checks(exprs, doubtful) if doubtful else exprs


def _with_checks(exprs: Sequence[Expr], doubtful: Mapping[Read, list[Expr]]) -> Sequence[Expr]:
    done: dict[Expr, Expr] = {}
    for node in postorder(exprs, lambda node: node.reads):
        args = tuple([done.get(arg, arg) for arg in node.args])
        done[node] = element = node if args == node.args else make.rebuild(node, args)
        if not isinstance(node, Read) or node not in doubtful:
            continue
        for axis, (position, extent) in enumerate(
            zip(node.indices, node.buffer.shape, strict=True)
        ):
            data, number = make.cast(position, INT64), index.as_index(axis)
            if index.less(position, extent) in doubtful[node]:
                element = make.op("checked", element, data, index.as_index(extent), number)
            if (is_inside := index.nonneg(position)) in doubtful[node]:
                # A check lets an index count from the end. Against an extent of 0, none can.
                outside = make.op("checked", element, data, ZERO, number)
                element = make.select(is_inside, element, outside)
        done[node] = element
    return [done.get(expr, expr) for expr in exprs]


def refuse_unguarded_reads(
    name: str, axes: Sequence[Var], exprs: Sequence[Expr], verb: str = "reads"
) -> dict[Read, list[Expr]]:
    """Gives the reads that depend on sizes, each with the bounds that may fail."""
    nodes = postorder(exprs, lambda node: node.reads)
    unproved = {
        node: bounds
        for node in nodes
        if isinstance(node, Read) and (bounds := _unproved_bounds(node))
    }
    if not unproved or not all(axis.extent for axis in axes):
        return {}
    used, doubtful = _conditions_of_use(exprs, nodes, _not_empty(axes)), dict[Read, list[Expr]]()
    subject = f"{quote(name)} {verb}"
    for read, bounds in unproved.items():
        for bound in bounds:
            if _implies(used[read], bound):
                continue
            escapes = make.op("and", used[read], make.op("not", bound))
            if not escapes.sizes:
                _search(subject, read, escapes)
            elif not _is_guarded_by_sizes(subject, read, bound, escapes):
                doubtful.setdefault(read, []).append(bound)
    return doubtful


def _not_empty(axes: Sequence[Var]) -> Expr:
    return make.all_of(index.less(0, axis.extent) for axis in axes)


def _is_guarded_by_sizes(subject: str, read: Read, bound: Expr, escapes: Expr) -> bool:
    """Refuses a read that is outside at every size, such as `A[i + 1]` for each `i` of `A`."""
    tracing = guards.current.get()
    if tracing and has_locals(escapes):
        return tracing.proves(bound)
    enough: Expr = FALSE
    if bound is not FALSE:
        enough = index.nonneg(inequalities.bound(bound.args[0], upper=False))
    if tracing and tracing.example.keys() >= enough.sizes and tracing.holds(enough):
        return tracing.decide(enough)
    if enough is FALSE:
        values = {x: min(max(_SMALL_SIZE, x.lo), x.hi) for x in escapes.sizes}
        sizes = "".join(sorted(f"{x} = {value}, " for x, value in values.items()))
        _search(subject, read, Resizer(values).expressions([escapes])[0], sizes)
    return False


def _unproved_bounds(read: Read) -> list[Expr]:
    """The bounds that the indices' ranges do not prove. Indices from data are checked when run."""
    pairs = zip(read.indices, read.buffer.shape, strict=True)
    return [
        bound
        for position, extent in pairs
        if not position.reads and all(var.dtype is INDEX for var in position.vars)
        for bound in make.conjuncts(make.within([position], [extent]))
    ]


def _conditions_of_use(roots: Sequence[Expr], nodes: list[Expr], given: Expr) -> dict[Expr, Expr]:
    """For each node, a condition on the indices that holds whenever its value matters."""
    used: dict[Expr, Expr] = dict.fromkeys(roots, given)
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
            own = make.op("and", own, _not_empty(node.axes))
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


def _search(subject: str, read: Read, escapes: Expr, sizes: str = "") -> None:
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
        f"{subject} {read}, which may lie outside the shape {read.buffer.shape}"
        f"{example and f', as at {sizes}{example}'}. "
        + "Only an index that comes from data counts from the end. "
        * counted_back
        + "Mend the sizes, clamp the index with ts.minimum and ts.maximum, or guard a read "
        "with ts.where on its indices."
    )
