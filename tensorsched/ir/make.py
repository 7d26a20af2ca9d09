"""Constructors for operator nodes. They simplify only in ways that can never change a result."""

from collections.abc import Iterable, Sequence

from tensorsched.ir import index
from tensorsched.ir.expr import FALSE, TRUE, ZERO, Const, Expr, Linear, Op, Read, Reduce, is_op
from tensorsched.ir.operators import COMPARISONS, OPERATORS
from tensorsched.ir.types import BOOL, INDEX, DType


def op(name: str, *args: Expr) -> Expr:
    """Any operator but the two casts, which need a type."""
    first = args[0]
    if name in ("select", "rarely"):
        return select(*args, name=name)
    if name == "clamp":
        return index.atom(name, args, 0, max(args[1].hi - 1, 0))
    if first.dtype is INDEX:
        return _index_op(name, args)
    if first.dtype is BOOL and name in ("and", "or", "not"):
        return _logic(name, args)
    return Op(name, BOOL if name in COMPARISONS else first.dtype, args)


def _index_op(name: str, args: tuple[Expr, ...]) -> Expr:
    if build := OPERATORS[name].on_indices:
        return build(*args)
    a, b = args
    if name == "eq":
        return op("and", index.at_most(a, b), index.at_most(b, a))
    assert name == "ne", f"the index algebra has no operator {name}"
    return op("or", index.less(a, b), index.less(b, a))


def _logic(name: str, args: tuple[Expr, ...]) -> Expr:
    if name == "not":
        (a,) = args
        if isinstance(a, Const):
            return FALSE if a is TRUE else TRUE
        if is_op(a, "nonneg"):
            return index.less(a.args[0], 0)
        return a.args[0] if is_op(a, "not") else Op("not", BOOL, args)
    a, b = args
    neutral, deciding = (TRUE, FALSE) if name == "and" else (FALSE, TRUE)
    if a is neutral or a is b:
        return b
    if b is neutral:
        return a
    return deciding if a is deciding or b is deciding else Op(name, BOOL, args)


def select(condition: Expr, then: Expr, otherwise: Expr, *, name: str = "select") -> Expr:
    if isinstance(condition, Const) or then is otherwise:
        return then if condition is TRUE else otherwise
    bounds = min(then.lo, otherwise.lo), max(then.hi, otherwise.hi)
    return Op(name, then.dtype, (condition, then, otherwise), bounds)


def cast(expr: Expr, dtype: DType) -> Expr:
    if expr.dtype is dtype:
        return expr
    if isinstance(expr, Const):
        return Const(expr.value, dtype)
    return Op("cast", dtype, (expr,))


def bitcast(expr: Expr, dtype: DType) -> Expr:
    if is_op(expr, "bitcast"):
        expr = expr.args[0]
    return expr if expr.dtype is dtype else Op("bitcast", dtype, (expr,))


def conjuncts(condition: Expr) -> list[Expr]:
    """The distinct conditions whose `and` this is."""
    seen, found, pending = {TRUE, condition}, [], [] if condition is TRUE else [condition]
    while pending:
        part = pending.pop()
        if not is_op(part, "and"):
            found.append(part)
            continue
        for arg in reversed(part.args):
            if arg not in seen:
                seen.add(arg)
                pending.append(arg)
    return found


def all_of(conditions: Iterable[Expr]) -> Expr:
    result: Expr = TRUE
    for part in dict.fromkeys(part for whole in conditions for part in conjuncts(whole)):
        result = op("and", result, part)
    return result


def within(indices: Sequence[Expr], shape: Sequence[int]) -> Expr:
    """The condition that `indices` name an element of `shape`."""
    return all_of(
        bound
        for position, extent in zip(indices, shape, strict=True)
        if position.lo < 0 or position.hi >= index.as_index(extent).lo
        for bound in (index.at_most(ZERO, position), index.less(position, extent))
    )


def rebuild(node: Expr, args: tuple[Expr, ...]) -> Expr:
    """`node` with other operands, folded afresh."""
    if isinstance(node, Linear):
        return index.weighted_sum(zip(args, node.coefficients, strict=True), node.offset)
    if isinstance(node, Read):
        return Read(node.buffer, args[:-1], args[-1])
    if isinstance(node, Reduce):
        return Reduce(node.monoid, node.axes, args, node.component)
    assert isinstance(node, Op)
    if node.name in ("cast", "bitcast"):
        return (cast if node.name == "cast" else bitcast)(args[0], node.dtype)
    return op(node.name, *args)
