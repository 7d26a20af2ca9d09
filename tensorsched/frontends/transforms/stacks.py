"""Keeps values from each trip of a loop, for the loop that runs backwards.

A *stack* is an array with a row for each trip, which the forward loop carries and fills. The
backward loop declares the body again, with reads of stacks in place of the params and of what is
costly to compute. Only the stacks that it then really reads are added to the forward loop.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from tensorsched.frontends.numpy.cutting import placeholder_like
from tensorsched.frontends.numpy.notes import notes
from tensorsched.frontends.transforms.bodies import Inside, Replay, in_stretch
from tensorsched.ir import control, index
from tensorsched.ir.control import Body, Loop
from tensorsched.ir.expr import ZERO, Buffer, Expr, Read
from tensorsched.ir.extents import as_extent, sizes_in, typical
from tensorsched.ir.walk import in_order
from tensorsched.language.definition import Array, Definition
from tensorsched.transforms.copying import all_operands
from tensorsched.transforms.dependence import Stated, maker_of
from tensorsched.transforms.segments import segments_in
from tensorsched.transforms.stages import axes_for, mapped, updated


def trips_of(loop: Loop) -> int:
    start, stop = loop.expressions
    span = index.sub(stop, start) if loop.step > 0 else index.sub(start, stop)
    trips = index.floordiv(index.add(span, abs(loop.step) - 1), abs(loop.step))
    return as_extent(index.maximum(trips, 0))


def trip_number(loop: Loop) -> Expr:
    distance = index.sub(loop.index, loop.expressions[0])
    return index.floordiv(index.mul(distance, 1 if loop.step > 0 else -1), abs(loop.step))


def extend(loop: Loop, carried: Sequence[tuple[Any, Array, Array, Array]]) -> None:
    """Has a loop of the trace also carry these: each an init, a param, a result and an output."""
    steps, position = _place_of(loop)
    inits, params, results, outputs = zip(*carried, strict=True)
    old = steps[position]
    (body,) = old.bodies
    bodies = (Body(body.params + params, body.steps, body.results + results),)
    steps[position] = replace(
        old, inits=old.inits + inits, outputs=old.outputs + outputs, bodies=bodies
    )


def stretch_before(loop: Loop) -> int:
    steps, position = _place_of(loop)
    return int(steps[position - 1])


def _place_of(loop: Loop) -> tuple[list[Any], int]:
    """The list of steps that holds a loop, and its position there.

    It is known by its first output, since `extend` may have replaced it with one that carries more.
    """
    return next(
        (scope.steps, n)
        for scope in notes.get().scope.outwards()
        for n, step in enumerate(scope.steps)
        if isinstance(step, Loop) and step.outputs and step.outputs[0] is loop.outputs[0]
    )


class Recollection(Replay):
    """One trip of a loop, declared again in the backward loop.

    A read of a stack is differentiated as the stage that it stands for, which `stand_ins` has.
    """

    def __init__(self, loop: Loop) -> None:
        (body,) = loop.bodies
        self._loop, self._trip, self._trips = loop, trip_number(loop), trips_of(loop)
        self._stacks: dict[Any, Array] = {}
        self._kept = _worth_keeping(loop)
        # A result is the next trip's param, so the two share a stack with one more row.
        self._next = dict(zip(body.results, body.params, strict=True))
        self.stand_ins: dict[Array, Definition | Stated] = {}
        super().__init__(body, {x: self._recalled(x) for x in list[Any](body.params)})

    def _recalled(self, array: Array, ahead: int = 0) -> Array:
        if array not in self._stacks:
            rows = self._trips + (array in self._next.values())
            self._stacks[array] = Array(f"{array.name}.stack", (rows, *array.shape), array.dtype)
        axes = axes_for(array.shape)
        row = Read(self._stacks[array], (index.add(self._trip, ahead), *axes))
        notes.get().repeated.add(found := mapped(array.name, axes, row))
        return found

    def stage(self, old: Definition) -> Sequence[Array]:
        copies = super().stage(old)
        if not self._kept.issuperset(old.outputs):
            return copies
        # An inner region may be the first to ask for it. The read must still stand outside that
        # region, where the stage did, or the region's own backward pass would end at the stack.
        with in_stretch(self._stretches[self._notes.origins[old].stretch]):
            rows = tuple(
                self._recalled(self._next[x], 1) if x in self._next else self._recalled(x)  # type: ignore[arg-type]
                for x in old.outputs
            )
        assert copies[0].producer is not None
        stage = replace(copies[0].producer, outputs=rows)
        for row, copy in zip(rows, copies, strict=True):
            maker = maker_of(copy)
            self.stand_ins[row] = replace(maker, result=row) if isinstance(maker, Stated) else stage
        return rows

    def fill_stacks(self, backward: Body) -> None:
        """Call this outside the backward loop, whose body is given."""
        named = [x for step in control.steps_in(backward.steps) for x in control.arrays_of(step)]
        roots: list[Any] = [*backward.results, *named]
        is_inside = Inside(backward)
        read = {
            *in_order(roots, lambda x: x.producer.inputs if x.producer and is_inside(x) else ())
        }
        carried = [self._filling(x, stack) for x, stack in self._stacks.items() if stack in read]
        if carried:
            extend(self._loop, carried)

    def _filling(self, array: Array, stack: Array) -> tuple[Array | None, Array, Array, Array]:
        init, param, row, axes = None, placeholder_like(stack), self._trip, axes_for(array.shape)
        if array in self.body.params:
            position = self.body.params.index(array)
            array, row = self.body.results[position], index.add(row, 1)  # type: ignore[assignment]
            if first := self._loop.inits[position]:
                blank = Buffer(stack.name, stack.shape, stack.dtype)
                with in_stretch(stretch_before(self._loop)):
                    init = updated(stack.name, blank, axes, (ZERO, *axes), Read(first, axes))
        with in_stretch(self.body.steps[-1]):
            return (
                init,
                param,
                updated(stack.name, param, axes, (row, *axes), Read(array, axes)),
                stack,
            )


def _worth_keeping(loop: Loop) -> set[Array]:
    """The results, what costs more than a map to compute, and small parts of carried arrays.

    Nothing of a segment is kept, since the backward pass computes that again block by block.
    """
    (body,) = loop.bodies
    is_inside, origins = Inside(body), notes.get().origins
    named = [x for step in control.steps_in(body.steps) for x in control.arrays_of(step)]
    roots: list[Any] = [*body.results, *named]
    arrays = in_order(roots, lambda x: x.producer.inputs if x.producer and is_inside(x) else ())
    blocked = _in_segments(roots, is_inside)
    kept, own = set[Array](), {step for step in body.steps if isinstance(step, int)}
    # For each array, the nearest ones that change from trip to trip and are stored.
    sources: defaultdict[Array, set[Array]] = defaultdict(set)
    for array in filter(is_inside, arrays):
        if (stage := array.producer) is None:
            sources[array] = {array}
            continue
        below = sources[array] = {x for each in stage.inputs for x in sources[each]}
        carried = (x for x in below if x.producer is None or x.producer.update or x in body.results)
        largest = max((typical(each.size) for each in carried), default=0)
        costly = [x for x in below if x.producer and x not in body.results and x.size == array.size]
        is_worth_it = array not in blocked and (
            array in body.results
            or (not stage.is_map and not stage.update)
            or (stage.is_map and (len(costly) > 1 or 2 * typical(array.size) < largest))
        )
        is_steady = {*is_inside.sizes, loop.index}.isdisjoint(sizes_in(array.shape))
        if is_worth_it and is_steady and stage in origins and origins[stage].stretch in own:
            kept.add(array)
            sources[array] = {array}
    return kept


def _in_segments(roots: Sequence[Array], is_inside: Inside) -> set[Array]:
    def operands(array: Array) -> Sequence[Array]:
        return all_operands(array) if is_inside(array) else ()

    found = segments_in(in_order(roots, operands), roots, is_inside, operands)
    return {array for segment in found for array in segment.rows}
