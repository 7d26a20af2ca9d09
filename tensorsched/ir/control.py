"""Control flow around kernels: regions, which are loops and branches, and steps on sizes.

The other steps do the work. They are graphs at first, then kernels, and at last calls of those.
Arrays are values here: a region takes `inits` and gives `outputs`, and only the plan of memory
makes the two one buffer.

    for i in range(1, n):               Loop(i, 1, n, inits=[a], outputs=[a2],
        a[i] += a[i - 1]                     Body(params=[a0], steps=[a1 = ...], results=[a1]))
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self, TypeVar

from tensorsched.ir.expr import Buffer, Expr, SizeVar

Step = Any
# The stop of a loop that only its test ends.
ENDLESS = 2**62
_Array = TypeVar("_Array", bound=Buffer)


@dataclass(frozen=True, eq=False)
class Measure:
    """Gives a local size the value of the int64 scalar `source`, which lies within its range."""

    size: SizeVar
    source: Buffer


@dataclass(frozen=True, eq=False)
class Require:
    """Ends the call with the fault `error` unless a test of sizes holds."""

    condition: Expr
    error: str


@dataclass(frozen=True, eq=False)
class Body:
    """Its steps may also read any array from around the region."""

    params: tuple[Buffer, ...]
    steps: tuple[Step, ...]
    results: tuple[Buffer, ...]


@dataclass(frozen=True, eq=False)
class Region:
    """An init of None is a value that no body reads. `place` is the user's line."""

    inits: tuple[Buffer | None, ...]
    outputs: tuple[Buffer, ...]
    bodies: tuple[Body, ...]
    expressions: tuple[Expr, ...]
    place: str

    def with_steps(self, change: Callable[[Sequence[Step]], Iterable[Step]]) -> Self:
        bodies = (replace(body, steps=tuple(change(body.steps))) for body in self.bodies)
        return replace(self, bodies=tuple(bodies))


@dataclass(frozen=True, eq=False)
class Loop(Region):
    """Runs its body for `index` in `range(*expressions, step)`. Each trip's results are the next
    one's params. It also stops before a trip if the carried bool at position `going` is false."""

    index: SizeVar
    step: int
    going: int | None
    least_shared: int | None = None  # From so many trips on, threads share them, in any order.


@dataclass(frozen=True, eq=False)
class Branch(Region):
    """Runs its first body if its one expression is true, and else its second."""


def steps_in(steps: Iterable[Step]) -> Iterator[Step]:
    """In order, with each region before the steps of its bodies."""
    for step in steps:
        yield step
        for body in step.bodies if isinstance(step, Region) else ():
            yield from steps_in(body.steps)


def is_work(step: Step) -> bool:
    return not isinstance(step, Region | Measure | Require)


def with_work(steps: Iterable[Step], change: Callable[[Step], Iterable[Step]]) -> Iterator[Step]:
    """With any number of other steps in the place of each one that does work, at every depth."""
    for step in steps:
        if isinstance(step, Region):
            yield step.with_steps(lambda inner: with_work(inner, change))
        else:
            yield from change(step) if is_work(step) else [step]


def renamed(
    steps: Iterable[Step], array: Callable[[Any], _Array], expression: Callable[[Expr], Expr]
) -> Iterator[Step]:
    """With other arrays and expressions in all but the steps that do work."""
    for step in steps:
        if isinstance(step, Region):
            bodies = [
                Body(
                    tuple(map(array, body.params)),
                    tuple(renamed(body.steps, array, expression)),
                    tuple(map(array, body.results)),
                )
                for body in step.bodies
            ]
            yield replace(
                step,
                inits=tuple(each and array(each) for each in step.inits),
                outputs=tuple(map(array, step.outputs)),
                bodies=tuple(bodies),
                expressions=tuple(map(expression, step.expressions)),
            )
        elif isinstance(step, Measure):
            yield replace(step, source=array(step.source))
        elif isinstance(step, Require):
            yield replace(step, condition=expression(step.condition))
        else:
            yield step


def expressions_of(step: Step) -> tuple[Expr, ...]:
    if isinstance(step, Require):
        return (step.condition,)
    return step.expressions if isinstance(step, Region) else ()


def arrays_of(step: Step) -> list[Buffer]:
    """Those that a step which does no work names itself."""
    if not isinstance(step, Region):
        return [step.source] if isinstance(step, Measure) else []
    inner = (array for body in step.bodies for array in (*body.params, *body.results))
    return [*filter(None, step.inits), *step.outputs, *inner]


def size_bound_by(step: Step) -> SizeVar | None:
    if isinstance(step, Loop):
        return step.index
    return step.size if isinstance(step, Measure) else None
