"""Guards: what a trace assumes about its sizes.

While a function is traced with symbolic sizes, Python may need an answer, as in `if n > 5`. It gets
the one for the sizes of the call at hand, and the question becomes a guard. The trace serves only
those later calls whose sizes give the same answers.

A question about a local size has no one answer for a call. `local_sizes.py` says what is done then.
"""

from collections.abc import Callable, Mapping
from contextvars import ContextVar

from tensorsched.ir import index, make
from tensorsched.ir.expr import FALSE, TRUE, Const, Expr, SizeVar
from tensorsched.ir.types import Number
from tensorsched.ir.walk import replace_nodes
from tensorsched.language.interpret import interpret
from tensorsched.language.local_sizes import LocalSize, NotKnown, Premises, has_locals, negated


def value_at(expr: Expr, sizes: Mapping[SizeVar, int]) -> Number:
    """The value of an expression of sizes, whatever its type."""
    (found,) = replace_nodes([expr], {x: index.as_index(sizes[x]) for x in expr.sizes})
    return found.value if isinstance(found, Const) else interpret([found], {})[0].item()


class Guards:
    """`example` has the sizes of the call that is traced. `place` tells where the trace is."""

    def __init__(self, example: Mapping[SizeVar, int], place: Callable[[], str]) -> None:
        self.example, self._place = example, place
        self.conditions: dict[Expr, str] = {}  # each with the place that first asked
        self.pinned: dict[SizeVar, str] = {}  # the sizes whose very numbers were asked for
        self.shapes: list[tuple[int, ...]] = []  # the arguments', which bound products of sizes
        self.premises: Premises | None = None  # once the trace has a local size or a region

    def holds(self, condition: Expr) -> bool:
        """Whether it holds for the example. This makes no guard."""
        typical = {x: x.typical or x.lo for x in condition.sizes if has_locals(x)}
        return bool(value_at(condition, {**self.example, **typical}))

    def proves(self, condition: Expr) -> bool:
        """Whether it holds wherever the trace now is, if need be under a new guard."""
        enough = self.premises.sufficient(condition) if self.premises else condition
        return enough is not FALSE and self.holds(enough) and self.decide(enough)

    def answer(self, condition: Expr) -> bool | None:
        """None if that depends on the values of local sizes."""
        if not has_locals(condition):
            return self.decide(condition)
        return (
            True if self.proves(condition) else False if self.proves(negated(condition)) else None
        )

    def require(self, condition: Expr, error: str) -> None:
        """From here on it holds, since a call in which it does not raises `error`."""
        assert self.premises is not None
        if not self.proves(condition):
            self.premises.require(condition, f"{error} ({self._place()})")
            self.premises = self.premises.given(condition)

    def presume(self, condition: Expr, expected: bool | None) -> bool:
        """An answer for the compiler's own code, which a call then tests.

        An operator that compares two extents expects them to be equal, as NumPy would demand. Any
        other answer might be wrong for a valid program, so unrolling is preferred where it can be.
        """
        if (known := self.answer(condition)) is not None:
            return known
        assert self.premises is not None
        error = "ValueError: the shapes of the operands do not fit"
        if expected is None:
            if {x for x in condition.sizes if isinstance(x, LocalSize)} <= self.premises.unrollable:
                raise not_known()
            expected = self.holds(condition)
            error = f"ValueError: this operation is compiled only where {condition} is {expected}"
        self.require(condition if expected else negated(condition), error)
        return expected

    def decide(self, condition: Expr) -> bool:
        if has_locals(condition):
            if (known := self.answer(condition)) is None:
                raise not_known()
            return known
        answer = self.holds(condition)
        assumed = condition if answer else negated(condition)
        if assumed is not TRUE and assumed not in self.conditions:
            self.conditions[assumed] = self._place()
        return answer

    def number(self, expr: Expr) -> Number:
        """The value for the example. The trace then serves no other value of these sizes."""
        if has_locals(expr):
            raise not_known()
        for size in expr.sizes:
            self.pinned.setdefault(size, self._place())
            self.decide(make.op("eq", size, index.as_index(self.example[size])))
        return value_at(expr, self.example)


def not_known() -> NotKnown:
    return NotKnown(
        "Python needs the number of a loop's index, or of a size that comes from data, and that is "
        "not known until the call. Use it in arithmetic, indices and slices of arrays."
    )


current: ContextVar[Guards | None] = ContextVar("guards", default=None)
