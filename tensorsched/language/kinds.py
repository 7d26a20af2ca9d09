"""The kinds of stage. A kind holds what a stage has besides its axes and its results.

Every kind answers the same questions, so code that only walks or rewrites a stage needs no cases:

- `expressions` are the kind's own, and `with_expressions` gives a copy that has others.
- `reduce_axes` and `state` are the variables that it binds. The results may use `state`.
- `scan_axis` is the position of an axis whose elements must be computed in order, if there is one.

Code that must treat each kind in its own way uses a `match` that ends in `assert_never`. When a
kind is added to `StageKind`, the type checker then lists those places.
"""

from dataclasses import dataclass, replace
from typing import ClassVar, Self

from tensorsched.ir.expr import Buffer, Expr, Monoid, Var


@dataclass(frozen=True, eq=False)
class Map:
    """Each element is computed on its own."""

    expressions: ClassVar[tuple[Expr, ...]] = ()
    reduce_axes: ClassVar[tuple[Var, ...]] = ()
    state: ClassVar[tuple[Var, ...]] = ()
    scan_axis: ClassVar[None] = None

    def with_expressions(self, expressions: tuple[Expr, ...]) -> Self:
        return self


@dataclass(frozen=True, eq=False)
class Reduction:
    """`terms` are combined over `axes`. In the stage's results, `state` stands for the totals."""

    monoid: Monoid
    axes: tuple[Var, ...]
    terms: tuple[Expr, ...]
    state: tuple[Var, ...]
    scan_axis: ClassVar[None] = None

    @property
    def expressions(self) -> tuple[Expr, ...]:
        return self.terms

    @property
    def reduce_axes(self) -> tuple[Var, ...]:
        return self.axes

    def with_expressions(self, expressions: tuple[Expr, ...]) -> Self:
        return replace(self, terms=expressions)


@dataclass(frozen=True, eq=False)
class Scan:
    """In the stage's results, `state` stands for the results one step back along `scan_axis`.

    In the first step, it stands for `initial`.
    """

    scan_axis: int
    initial: tuple[Expr, ...]
    state: tuple[Var, ...]
    reduce_axes: ClassVar[tuple[Var, ...]] = ()

    @property
    def expressions(self) -> tuple[Expr, ...]:
        return self.initial

    def with_expressions(self, expressions: tuple[Expr, ...]) -> Self:
        return replace(self, initial=expressions)


@dataclass(frozen=True, eq=False)
class Update:
    """The output is `base`, with the stage's one result written at `target` for each point of the
    stage's axes, in order. With a `monoid`, the result is combined with what is there.

    A point writes only where `mask` holds. That also has the checks which raise for a bad index.
    If `base` is a plain buffer and no tensor, the elements that are not written have any value.
    """

    base: Buffer
    mask: Expr
    target: tuple[Expr, ...]
    monoid: Monoid | None
    reduce_axes: ClassVar[tuple[Var, ...]] = ()
    state: ClassVar[tuple[Var, ...]] = ()
    scan_axis: ClassVar[None] = None

    @property
    def expressions(self) -> tuple[Expr, ...]:
        return self.mask, *self.target

    def with_expressions(self, expressions: tuple[Expr, ...]) -> Self:
        return replace(self, mask=expressions[0], target=expressions[1:])


StageKind = Map | Reduction | Scan | Update
MAP = Map()
