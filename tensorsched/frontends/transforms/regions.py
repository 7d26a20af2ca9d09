"""The backward pass over a trace, whose loops and branches get loops and branches of their own.

The backward region carries a cotangent for each carried value that needs one, and a running total
for each outer array that the body reads. A branch computes its side again. A loop runs from the
last trip to the first, on the values that `stacks.py` keeps.
"""

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from tensorsched.frontends.numpy import measuring
from tensorsched.frontends.numpy.cutting import placeholder_like
from tensorsched.frontends.numpy.notes import notes
from tensorsched.frontends.numpy.variables import variable
from tensorsched.frontends.transforms import stacks
from tensorsched.frontends.transforms.blocks import through_blocks
from tensorsched.frontends.transforms.bodies import (
    Replay,
    in_stretch,
    leaves_of,
    new_body,
    regions_in,
    sources_of,
)
from tensorsched.graph.devices import requested
from tensorsched.ir import index, make
from tensorsched.ir.control import ENDLESS, Body, Branch, Loop, Region
from tensorsched.ir.expr import Const, Read
from tensorsched.ir.types import INT64
from tensorsched.ir.walk import in_order
from tensorsched.language.definition import Array, Definition
from tensorsched.language.local_sizes import LocalSize
from tensorsched.language.sizes import extent_of
from tensorsched.language.tensor import Tensor
from tensorsched.language.value import as_value
from tensorsched.transforms.backward import Backward
from tensorsched.transforms.copying import all_operands
from tensorsched.transforms.dependence import Stated, differentiable_operands
from tensorsched.transforms.segments import Segment, segments_in
from tensorsched.transforms.stages import filled, mapped

# What the rules aim at for the terms of a sparse matrix: enough to repay vectors and threads.
_USUAL_TERMS = 1 << 16


class TracedBackward(Backward):
    """In a backward loop, some arrays are read from stacks. `stand_ins` maps each of those to the
    stage that computed it in the forward loop, through which it is differentiated."""

    def __init__(self, sources: Sequence[Array], stand_ins: Mapping[Array, Any] = {}) -> None:
        super().__init__(sources)
        self._notes, self._stand_ins = notes.get(), stand_ins
        self._regions = regions_in([x for each in self._notes.scope.outwards() for x in each.steps])
        self._segments: dict[Array, Segment] = {}
        self._sources: dict[Region, list[dict[Array, None]]] = {}

    def maker(self, array: Array) -> Any:
        if self.is_source(array):
            return None
        return self._segments.get(array) or self._own_maker(array)

    def _own_maker(self, array: Array) -> Any:
        return self._stand_ins.get(array) or self._regions.get(array) or super().maker(array)

    def group(self, roots: Sequence[Array]) -> None:
        def is_plain(array: Array) -> bool:
            return not self.is_source(array) and array not in self._stand_ins

        def operands(array: Array) -> Sequence[Array]:
            return (
                all_operands(array) if array.producer and is_plain(array) else self.operands(array)
            )

        if not self._notes.must_unroll:
            for each in [*segments_in(in_order(roots, operands), roots, is_plain, operands)]:
                self._segments |= dict.fromkeys(each.rows, each)

    def operands(self, array: Array) -> Sequence[Array]:
        region = None if self.is_source(array) else self._own_maker(array)
        if not isinstance(region, Region):
            return differentiable_operands(region) if region else ()
        params = region.bodies[0].params
        return [each for each in self._made_from(region, array) if each not in params]

    def _made_from(self, region: Region, output: Array) -> dict[Array, None]:
        if region not in self._sources:
            self._sources[region] = sources_of(region, self.operands)
        return self._sources[region][region.outputs.index(output)] if output.dtype.is_float else {}

    def measure(self, count: Array) -> int:
        if self._notes.must_unroll:
            return super().measure(count)
        return extent_of(measuring.as_length(variable(Tensor(count)), _USUAL_TERMS))

    def label(self, array: Array) -> str:
        origin = array.producer and self._notes.origins.get(array.producer)
        return super().label(array) + (f" ({origin.line})" if origin and origin.line else "")

    def visit(self, maker: Any, outputs: Sequence[Array]) -> None:
        with self._as_part_of(maker):
            if isinstance(maker, Loop):
                self._visit_loop(maker, outputs)
            elif isinstance(maker, Segment):
                self._visit_segment(maker, outputs)
            elif isinstance(maker, Branch):
                self._visit_branch(maker, outputs)
            else:
                self._repeat_views(maker)
                super().visit(maker, outputs)

    @contextlib.contextmanager
    def _as_part_of(self, maker: Any) -> Iterator[None]:
        """New operators get the line and the device of the one that they differentiate."""
        gathered, stage = self._notes, maker.outputs[0].producer
        origin, label = gathered.origins.get(stage) if stage else None, gathered.label
        gathered.label = origin.line if origin else getattr(maker, "place", label)
        token = requested.set(origin.device if origin else requested.get())
        try:
            yield
        finally:
            gathered.label = label
            requested.reset(token)

    def _repeat_views(self, maker: Definition | Stated) -> None:
        """Lets each stretch declare the views among the maker's inputs again.

        Otherwise a region between a view and the gradient that reads it would force a copy.
        """
        pending = [*(maker.derivative.operands if isinstance(maker, Stated) else maker.inputs)]
        while pending:
            stage = (array := pending.pop()).producer
            if stage and _is_view(stage) and array not in self._notes.repeated:
                self._notes.repeated.add(array)
                pending += stage.inputs

    def _read_from_outside(self, region: Region, outputs: Sequence[Array]) -> list[Array]:
        found = dict.fromkeys(x for each in outputs for x in self.operands(each))
        return [each for each in found if each in self.active]

    def _visit_segment(self, segment: Segment, outputs: Sequence[Array]) -> None:
        def inner(array: Array) -> Sequence[Array]:
            return self.operands(array) if array in segment.rows and array in self.active else ()

        for array in segment.rows:
            self._repeat_views(self._own_maker(array))
        outer = [x for x in in_order(outputs, inner) if x in self.active and x not in segment.rows]
        cotangents, totals = {x: self.take(x) for x in outputs}, [*map(self.take, outer)]
        idle = [each for each in segment.rows if each in self.idle]
        totals = through_blocks(
            segment,
            cotangents,
            idle,
            totals,
            lambda *given: TracedBackward(outer).gradients(*given),
        )
        for array, total in zip(outer, totals, strict=True):
            self.add(array, total)

    def _visit_branch(self, branch: Branch, outputs: Sequence[Array]) -> None:
        outer = self._read_from_outside(branch, outputs)
        cotangents = {branch.outputs.index(each): self.take(each) for each in outputs}
        totals, bodies = [*map(self.take, outer)], []
        for body in branch.bodies:
            with new_body() as scope:
                results = totals
                if body.results:  # A side that raises has none.
                    copies = Replay(body, {}).run()
                    seeds = [(copies[n], each) for n, each in cotangents.items()]
                    results = TracedBackward(outer).gradients(seeds, totals)
                bodies.append(Body((), tuple(scope.steps), tuple(results)))
        new = tuple(map(placeholder_like, totals))
        measuring.add_step(replace(branch, inits=tuple(totals), outputs=new, bodies=tuple(bodies)))
        for array, total in zip(outer, new, strict=True):
            self.add(array, total)

    def _visit_loop(self, loop: Loop, outputs: Sequence[Array]) -> None:
        (body,), inits, ends = loop.bodies, list[Any](loop.inits), list[Any](loop.outputs)
        needed = {x for each in outputs for x in self._made_from(loop, each)}
        carried = [
            n
            for n, param in enumerate(body.params)
            if param in needed and not self.active.isdisjoint(self.operands(ends[n]))
        ]
        leaves = leaves_of(body, self.operands)
        outer = [
            x for x in dict.fromkeys(x for n in carried for x in leaves[n]) if x in self.active
        ]
        firsts = [self.take(each) for each in (*(ends[n] for n in carried), *outer)]
        params, count = [*map(placeholder_like, firsts)], len(carried)
        loop = loop if loop.going is None else _counted(loop)
        with new_body() as scope:
            copies = (trip := stacks.Recollection(loop)).run()
            sources = [*(trip.arrays[trip.body.params[n]] for n in carried), *outer]  # type: ignore[index]
            seeds = [(copies[n], param) for n, param in zip(carried, params, strict=False)]
            inner = TracedBackward(sources, trip.stand_ins)
            results = inner.gradients(seeds, [*[None] * count, *params[count:]])
            backward = Body(tuple(params), tuple(scope.steps), tuple(results))
        trip.fill_stacks(backward)
        start, new = loop.expressions[0], tuple(map(placeholder_like, firsts))
        last = index.add(start, index.mul(stacks.trips_of(loop) - 1, loop.step))
        bounds = last, index.sub(start, 1 if loop.step > 0 else -1)
        given = tuple(firsts), new, (backward,), bounds, loop.place
        measuring.add_step(Loop(*given, loop.index, -loop.step, None))
        for array, total in zip([*(inits[n] for n in carried), *outer], new, strict=True):
            if array is not None:
                self.add(array, total)


def _is_view(stage: Definition) -> bool:
    return stage.is_map and all(isinstance(each, Read) for each in stage.results)


def _counted(loop: Loop) -> Loop:
    """A loop that a test ends counts its trips, and a copy of it then runs that many."""
    (body,), one = loop.bodies, Const(1, INT64)
    param, count = (Array("trips", (), INT64) for _ in range(2))
    with in_stretch(stacks.stretch_before(loop)):
        init = filled("trips", count)
    with in_stretch(body.steps[-1]):
        result = mapped("trips", (), make.op("add", Read(param, ()), one))
    stacks.extend(loop, [(init, param, result, count)])
    trips = as_value(measuring.as_length(variable(Tensor(count))))._expr
    scope, first = notes.get().scope, next(notes.get().numbers)
    Replay(Body((), (first, loop, next(notes.get().numbers)), ()), {}).run()
    start, position = loop.expressions[0], loop.index
    if loop.expressions[1].lo >= ENDLESS:  # A while loop's body does not use its index.
        position = LocalSize(f"trip#{first}", 0, measuring.WIDEST, measuring.USUAL_LENGTH)
    bounds = start, index.add(start, index.mul(trips, loop.step))
    copy: Loop = replace(scope.steps[-2], expressions=bounds, going=None, index=position)
    scope.steps[-2] = copy
    return copy
