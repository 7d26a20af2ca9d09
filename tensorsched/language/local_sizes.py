"""Local sizes: a loop's index, or a number that a call takes from its data.

To the index algebra and to a kernel, a local size is a size like any other. But it changes within
a call, so a trace cannot be guarded on it. What is asked about one is proved from the loops and the
branches around it, or else becomes a test that runs with the program.
"""

from collections.abc import Callable
from dataclasses import dataclass, field, replace

from tensorsched.errors import ComputeError
from tensorsched.ir import index, inequalities, make
from tensorsched.ir.expr import FALSE, TRUE, Expr, SizeVar, Var, is_op
from tensorsched.ir.extents import as_extent
from tensorsched.ir.walk import replace_nodes


class LocalSize(SizeVar):
    __slots__ = ()


class NotKnown(ComputeError):
    """Python needs a value while it traces, and only a call will have it."""


def has_locals(expr: object) -> bool:
    return isinstance(expr, Expr) and any(isinstance(x, LocalSize) for x in expr.sizes)


def negated(condition: Expr) -> Expr:
    """The opposite of `a != b` must be the two bounds of `a == b`, which can then be solved."""
    if is_op(condition, "or"):
        return make.all_of(map(negated, condition.args))
    return make.op("not", condition)


@dataclass(frozen=True)
class Premises:
    """What holds at one place in a trace.

    `ends` has the lowest and the highest value of each local size, the outermost first. The loops
    of the `unrollable` ones could still be written out, which would give Python their numbers.
    `require` adds a test to the program, with the error that a failure raises.
    """

    require: Callable[[Expr, str], None]
    ends: dict[LocalSize, tuple[Expr, Expr]] = field(default_factory=dict)
    conditions: tuple[Expr, ...] = ()
    unrollable: frozenset[SizeVar] = frozenset()

    def given(self, condition: Expr) -> "Premises":
        return replace(self, conditions=(*self.conditions, *make.conjuncts(condition)))

    def with_size(self, size: LocalSize, least: Expr, most: Expr, unrollable: bool) -> "Premises":
        inside = make.op("and", index.at_most(least, size), index.at_most(size, most))
        ends, more = {**self.ends, size: (least, most)}, {size} if unrollable else set()
        return replace(self.given(inside), ends=ends, unrollable=self.unrollable | more)

    def sufficient(self, condition: Expr) -> Expr:
        """A condition on the call's own sizes under which this one holds here. It may be false."""
        if condition is TRUE or condition in self.conditions:
            return TRUE
        if is_op(condition, "and"):
            return make.all_of(map(self.sufficient, condition.args))
        if is_op(condition, "or"):
            return make.op("or", *map(self.sufficient, condition.args))
        if is_op(condition, "nonneg") and not condition.reads:
            return self._sufficient_for_nonneg(condition.args[0])
        return FALSE

    def _sufficient_for_nonneg(self, expr: Expr) -> Expr:
        """Each local size, from the innermost outwards, is replaced by its worst end."""
        facts = [each.args[0] for each in self.conditions if is_op(each, "nonneg")]
        while not inequalities.is_nonneg(expr, facts):
            if not expr.vars:
                size = next((x for x in reversed(self.ends) if x in expr.sizes), None)
                if size is None:
                    return FALSE if has_locals(expr) else index.nonneg(expr)
                least, most = self.ends[size]
                step = Var(size.name, as_extent(index.add(index.sub(most, least), 1)))
                (expr,) = replace_nodes([expr], {size: index.add(least, step)})
            expr = inequalities.bound(expr, upper=False)
        return TRUE
