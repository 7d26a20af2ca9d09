"""The traced body of a region: what belongs to it, what it depends on, and copies of it.

A body's steps are its inner regions and, between those, the numbers of its stretches. An operator
is not listed there. Its `Origin` names the stretch that it was declared in.
"""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

from tensorsched.frontends.numpy import measuring
from tensorsched.frontends.numpy.cutting import placeholder_like
from tensorsched.frontends.numpy.notes import notes
from tensorsched.frontends.numpy.scopes import Scope
from tensorsched.graph.ir import Origin
from tensorsched.ir import control
from tensorsched.ir.control import Body, Loop, Measure, Region, Step
from tensorsched.ir.walk import in_order
from tensorsched.language.definition import Array, Definition
from tensorsched.transforms.copying import Copier

Operands = Callable[[Array], Sequence[Array]]


def regions_in(steps: Sequence[Step]) -> dict[Any, Region]:
    """The region that gives each array, at any depth."""
    found = (step for step in control.steps_in(steps) if isinstance(step, Region))
    return {array: region for region in found for array in region.outputs}


class Inside:
    """Tests whether a body makes an array. An operator that was declared outside any trace has no
    origin, and counts as a part of every body that reads it."""

    def __init__(self, body: Body) -> None:
        steps = [*control.steps_in(body.steps)]
        regions = [step for step in steps if isinstance(step, Region)]
        self._stretches = {step for step in steps if isinstance(step, int)}
        self._given = {*body.params, *(x for each in regions for x in each.outputs)}
        self._given.update(x for each in regions for inner in each.bodies for x in inner.params)
        self.sizes = {size for step in steps if (size := control.size_bound_by(step))}

    def __call__(self, array: Array) -> bool:
        if array.producer is None:
            return array in self._given
        origin = notes.get().origins.get(array.producer)
        return origin is None or origin.stretch in self._stretches


def leaves_of(body: Body, operands: Operands) -> list[dict[Array, None]]:
    """For each result, the params and the outer arrays that it is made from, in order."""
    is_inside, found = Inside(body), dict[Array, dict[Array, None]]()
    results: Any = body.results

    def is_leaf(array: Array) -> bool:
        return array in body.params or not is_inside(array)

    for array in in_order(results, lambda x: () if is_leaf(x) else operands(x)):
        below = [{array: None}] if is_leaf(array) else [found[x] for x in operands(array)]
        found[array] = below[0] if len(below) == 1 else {x: None for each in below for x in each}
    return [found[each] for each in results]


def sources_of(region: Region, operands: Operands) -> list[dict[Array, None]]:
    """For each output, the outer arrays that it is made from, and for a loop the params too."""
    if not isinstance(region, Loop):
        sides = [leaves_of(body, operands) for body in region.bodies if body.results]
        return [{x: None for side in each for x in side} for each in zip(*sides, strict=True)]
    (body,) = region.bodies
    steps: dict[Any, list[Any]] = {
        param: [*leaves, *filter(None, [init])]
        for param, leaves, init in zip(
            body.params, leaves_of(body, operands), region.inits, strict=True
        )
    }
    return [dict.fromkeys(in_order([each], lambda x: steps.get(x, ()))) for each in steps]


@contextlib.contextmanager
def new_body() -> Iterator[Scope]:
    measuring.tracing()
    with measuring.entered(scope := measuring.new_scope()):
        yield scope


@contextlib.contextmanager
def in_stretch(stretch: int) -> Iterator[None]:
    """Operators that are declared here belong to an earlier stretch."""
    with measuring.resumed(Scope(notes.get().scope, steps=[stretch])):
        yield


class Replay(Copier):
    """Declares a body again where the trace now is. `arrays` has the replacements of its params.

    A stage is copied when it is first needed, but goes into the copy of its own stretch.
    """

    def __init__(self, body: Body, arrays: dict[Array, Array], batch: int = 1) -> None:
        self.body, self.is_inside = body, Inside(body)
        super().__init__(arrays, self.is_inside, batch)
        self._notes = gathered = notes.get()
        steps = control.steps_in(body.steps)
        first, *others = (step for step in steps if isinstance(step, int))
        self._stretches = {first: gathered.scope.steps[-1]}
        self._stretches |= {each: next(gathered.numbers) for each in others}

    def run(self) -> list[Array]:
        """Adds the steps, and gives the results."""
        body = self._body(self.body, ())
        self._notes.scope.steps[-1:] = body.steps
        return [*map(self.copy, self.body.results)]  # type: ignore[arg-type]

    def needs_a_copy(self, array: Array) -> bool:
        return True

    def declared(self, new: Definition, old: Definition | None) -> Sequence[Array]:
        outputs, gathered = super().declared(new, old), self._notes
        origin: Origin | None = gathered.origins.get(old) if old else None
        if origin and old and outputs[0].producer:
            stretch = self._stretches[origin.stretch]
            gathered.origins[outputs[0].producer] = replace(origin, stretch=stretch)
            gathered.operators += 1
            if old.outputs[0] in gathered.repeated:
                gathered.repeated.update(outputs)
        return outputs

    def _body(self, body: Body, batched: Sequence[bool]) -> Body:
        steps = tuple(map(self._step, body.steps))
        results: list[Any] = [*body.results]
        with in_stretch(steps[-1]):
            copies = [
                self.stored(each) if is_batched else self.copy(each)
                for each, is_batched in zip(
                    results, batched or [False] * len(results), strict=False
                )
            ]
        return Body(tuple(self.arrays[x] for x in body.params), steps, tuple(copies))  # type: ignore[index]

    def _step(self, step: Step) -> Step:
        if isinstance(step, int):
            self._stretch = self._stretches[step]
            return self._stretch
        if isinstance(step, Measure):
            return self.measure(step)
        return self._region(step) if isinstance(step, Region) else step

    def measure(self, step: Measure) -> Measure:
        return replace(step, source=self.copy(step.source))  # type: ignore[arg-type]

    def batched_outputs(self, region: Region) -> list[bool]:
        return [False] * len(region.outputs)

    def stored(self, array: Array) -> Array:
        """The batched copy of an array that a region carries, which must belong to a stretch."""
        new = self.batched(array)
        if new.producer and new.producer not in self._notes.origins:
            self._notes.origins[new.producer] = Origin(stretch=self._notes.scope.steps[-1])
        return new

    def _region(self, region: Region) -> Region:
        batched, given = self.batched_outputs(region), list[Any](region.inits)
        with in_stretch(self._stretch):
            inits = [
                x and (self.stored(x) if is_batched else self.copy(x))
                for x, is_batched in zip(given, batched, strict=True)
            ]

        def rename(arrays: Sequence[Any]) -> None:
            for old, is_batched in zip(arrays, batched, strict=False):
                shape = (self._batch, *old.shape) if is_batched else old.shape
                self.arrays[old] = replace(placeholder_like(old), shape=shape)

        for body in region.bodies:
            rename(body.params)
        bodies = tuple(self._body(body, batched) for body in region.bodies)
        rename(region.outputs)
        outputs = tuple(self.arrays[x] for x in region.outputs)  # type: ignore[index]
        return replace(region, inits=tuple(inits), outputs=outputs, bodies=bodies)
