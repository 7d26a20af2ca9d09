"""Guards: what a trace assumes about its sizes.

While a function is traced with symbolic sizes, Python may need an answer, as in `if n > 5`. It gets
the one for the sizes of the call at hand, and the question becomes a guard. The trace serves only
those later calls whose sizes give the same answers.
"""

from collections.abc import Callable, Mapping
from contextvars import ContextVar

from tensorsched.ir import index, make
from tensorsched.ir.expr import TRUE, Const, Expr, SizeVar, is_op
from tensorsched.ir.types import Number
from tensorsched.ir.walk import replace_nodes
from tensorsched.language.interpret import interpret


def value_at(expr: Expr, sizes: Mapping[SizeVar, int]) -> Number:
    """The value of an expression of sizes, whatever its type."""
    (found,) = replace_nodes([expr], {x: index.as_index(sizes[x]) for x in expr.sizes})
    return found.value if isinstance(found, Const) else interpret([found], {})[0].item()


def _negated(condition: Expr) -> Expr:
    """The opposite of `a != b` must be the two bounds of `a == b`, which can then be solved."""
    if is_op(condition, "or"):
        return make.all_of(map(_negated, condition.args))
    return make.op("not", condition)


class Guards:
    """`example` has the sizes of the call that is traced. `place` tells where the trace is."""

    def __init__(self, example: Mapping[SizeVar, int], place: Callable[[], str]) -> None:
        self.example, self._place = example, place
        self.conditions: dict[Expr, str] = {}  # each with the place that first asked
        self.pinned: dict[SizeVar, str] = {}  # the sizes whose very numbers were asked for
        self.shapes: list[tuple[int, ...]] = []  # the arguments', which bound products of sizes

    def holds(self, condition: Expr) -> bool:
        """Whether it holds for the example. This makes no guard."""
        return bool(value_at(condition, self.example))

    def decide(self, condition: Expr) -> bool:
        answer = self.holds(condition)
        assumed = condition if answer else _negated(condition)
        if assumed is not TRUE and assumed not in self.conditions:
            self.conditions[assumed] = self._place()
        return answer

    def number(self, expr: Expr) -> Number:
        """The value for the example. The trace then serves no other value of these sizes."""
        for size in expr.sizes:
            self.pinned.setdefault(size, self._place())
            self.decide(make.op("eq", size, index.as_index(self.example[size])))
        return value_at(expr, self.example)


current: ContextVar[Guards | None] = ContextVar("guards", default=None)
