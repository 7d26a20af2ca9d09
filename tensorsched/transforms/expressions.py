"""Reverse mode within one stage's expressions, by the derivatives in the table of operators.

A cotangent carries the conditions of the selects above it, and has a meaning only where they hold.
So the side that a `where` does not take adds nothing, even if its derivative is NaN there:

    where(x > 0, log(x), 0)           gives x the cotangent g / x, under the condition x > 0
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

from tensorsched.errors import ComputeError
from tensorsched.ir import make
from tensorsched.ir.expr import FALSE, TRUE, Const, Expr, Op, is_op
from tensorsched.ir.extents import folded
from tensorsched.ir.operators import OPERATORS
from tensorsched.ir.walk import postorder
from tensorsched.transforms.stages import or_zero


class NotDifferentiable(ComputeError):
    """Its message is the reason alone. The backward pass adds which operator it is about."""


def _arithmetic(name: str, swapped: bool = False) -> Callable[[Term, Any], Term]:
    def method(self: Term, other: Any) -> Term:
        return self._like(other).call(name, self) if swapped else self.call(name, other)

    return method


class Term:
    """An expression as the table's derivatives see it. A number takes the other operand's type."""

    def __init__(self, expr: Expr) -> None:
        self.expr = expr

    def _like(self, other: Term | float) -> Term:
        return other if isinstance(other, Term) else Term(Const(other, self.expr.dtype))

    def call(self, name: str, *others: Term | float) -> Term:
        args = [self.expr, *(self._like(each).expr for each in others)]
        if name in ("mul", "pow") and args[1] is Const(1, args[1].dtype):
            return self
        node = make.op(name, *args)
        return Term(folded(node) if all(isinstance(each, Const) for each in args) else node)

    def choose(self, then: Term | float, otherwise: Term | float) -> Term:
        typed = then if isinstance(then, Term) else otherwise
        assert isinstance(typed, Term)
        return Term(make.select(self.expr, typed._like(then).expr, typed._like(otherwise).expr))

    def as_type_of(self, other: Term) -> Term:
        return Term(make.cast(self.expr, other.expr.dtype))

    def sign(self) -> Term:
        return self._like(1).call("copysign", self)

    def __neg__(self) -> Term:
        return Term(self.expr.args[0]) if is_op(self.expr, "neg") else self.call("neg")

    __add__, __radd__ = _arithmetic("add"), _arithmetic("add", True)
    __sub__, __rsub__ = _arithmetic("sub"), _arithmetic("sub", True)
    __mul__ = __rmul__ = _arithmetic("mul")
    __truediv__ = _arithmetic("div")


class Cotangent(NamedTuple):
    """It is `value` where all the `conditions` hold, and zero elsewhere."""

    value: Expr
    conditions: tuple[Expr, ...] = ()

    def given(self, condition: Expr) -> Cotangent:
        conditions = dict.fromkeys([*self.conditions, *make.conjuncts(condition)])
        return Cotangent(self.value, tuple(conditions))

    @property
    def everywhere(self) -> Expr:
        return or_zero(conjunction(self.conditions), self.value)


def has_check(expr: Expr) -> bool:
    return expr.reads and any(is_op(x, "checked") for x in postorder([expr], lambda x: x.reads))


def conjunction(conditions: Iterable[Expr]) -> Expr:
    """A test of elements is made only where those before it hold, which may guard its reads."""
    whole: Expr = TRUE
    for each in conditions:
        is_lazy = whole is not TRUE and each.reads and not is_op(each, "nonneg")
        whole = make.select(whole, each, FALSE) if is_lazy else make.op("and", whole, each)
    return whole


def added(a: Cotangent, b: Cotangent) -> Cotangent:
    shared = tuple(each for each in a.conditions if each in b.conditions)
    first, second = (conjunction(x for x in y.conditions if x not in shared) for y in (a, b))
    if second is make.op("not", first):
        return Cotangent(make.select(first, a.value, b.value), shared)
    value = make.op("add", or_zero(first, a.value), or_zero(second, b.value))
    return Cotangent(value, shared).given(make.op("or", first, second))


def pulled_back(
    seeds: Sequence[tuple[Expr, Cotangent]], is_active: Callable[[Expr], bool]
) -> dict[Expr, Cotangent]:
    """The cotangent of each read or state variable that `is_active`, from those of some nodes."""
    nodes = postorder([node for node, _ in seeds], lambda node: node.dtype.is_float)
    active: set[Expr] = set()
    for node in nodes:
        if is_op(node, "bitcast"):
            if any(map(is_active, postorder(node.args))):
                raise NotDifferentiable("it makes floats out of the bits of other floats")
        elif not active.isdisjoint(node.args) if isinstance(node, Op) else is_active(node):
            active.add(node)
    found: dict[Expr, Cotangent] = {}

    def receive(node: Expr, cotangent: Cotangent) -> None:
        if node in active and FALSE not in cotangent.conditions:
            found[node] = added(found[node], cotangent) if node in found else cotangent

    for seed in seeds:
        receive(*seed)
    for node in reversed(nodes):
        if isinstance(node, Op) and node in found:
            own, derivative = found.pop(node), OPERATORS[node.name].derivative
            assert derivative is not None, f"the table has no derivative for {node.name}"
            parts = derivative(*map(Term, (own.value, node, *node.args)))
            for arg, part, test in zip(node.args, parts, _conditions_of_use(node), strict=True):
                if part is not None:
                    receive(arg, Cotangent(part.expr, own.conditions).given(test))
    return {node: found[node] for node in nodes if node in found}


def _conditions_of_use(node: Op) -> Sequence[Expr]:
    if node.name == "select":
        return TRUE, node.args[0], make.op("not", node.args[0])
    return [TRUE] * len(node.args)
