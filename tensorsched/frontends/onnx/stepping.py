"""The loop of `Loop`, `Scan` and the recurrent layers. It carries a state, and gathers rows."""

from collections.abc import Callable, Sequence
from contextvars import ContextVar
from typing import Any

import numpy as np

from tensorsched.errors import ComputeError
from tensorsched.frontends.numpy import measuring, ufuncs
from tensorsched.frontends.numpy.notes import notes
from tensorsched.frontends.numpy.scopes import slot_for
from tensorsched.frontends.onnx.limits import TRIPS
from tensorsched.frontends.onnx.shape_arithmetic import table_of
from tensorsched.frontends.onnx.values import Data, Unsupported, scalar, tensor
from tensorsched.frontends.regions import leaves
from tensorsched.frontends.regions.branches import truth
from tensorsched.frontends.regions.loops import LoopTracer
from tensorsched.frontends.regions.spans import Span
from tensorsched.ir.extents import sizes_in
from tensorsched.language import compute
from tensorsched.language.sizes import at_least, is_number
from tensorsched.language.value import as_value

# Takes a trip's number, its rows and the state. Gives whether to go on, the next state and outputs.
Step = Callable[..., tuple[Data, Sequence[Data], Sequence[Data]]]
# The numbers of the trips of all the loops around here.
trips_around: ContextVar[tuple[Any, ...]] = ContextVar("trips_around", default=())
# If data ends a loop, its outputs get room for all the trips that it may take, up to this much.
# Past that it runs twice, first only to count them, so that memory follows what is used.
_MOST_SPARE_BYTES = 4 << 20


def stepped(
    step: Step, state: Sequence[Data], most: Any, first: Data = True, rows: Sequence[Data] = ()
) -> tuple[Sequence[Data], Sequence[Data]]:
    """The last state, and each output of all the trips. With `most` as None, only data ends it."""
    state = [*map(tensor, state)]

    def trip(position: Any, values: Sequence[Data]) -> Any:
        token = trips_around.set((*trips_around.get(), position))
        try:
            number = table_of([as_value(position).astype("int64")._expr], ())
            return step(number, *(_row(x, position) for x in rows), *values)
        finally:
            trips_around.reset(token)

    if first is True and rows and (notes.get().must_unroll or (is_number(most) and most == 1)):
        return _written_out(trip, state, most)
    again, kinds = _dry_run(trip, state, rows, most)
    first = truth(scalar(first) if first is not True else first)
    if again is True is first:
        if most is None:
            raise ComputeError("it has no number of trips and no condition, so it never ends")
        return _region(trip, state, most, True, kinds, at_least(most, 0))[:2]
    each_trip = sum(np.prod(x.shape, dtype=object) * x.dtype.itemsize for x in kinds)
    is_small = most is not None and is_number(most) and isinstance(each_trip, int)
    is_small = is_small and most * each_trip <= _MOST_SPARE_BYTES
    last, outputs, count = _region(trip, state, most, first, kinds if is_small else [], most)
    if not kinds:
        return last, []
    length = measuring.measured(
        count, 0, max(most, 0) if is_small else measuring.WIDEST, measuring.USUAL_LENGTH, "trips"
    )
    if is_small:
        return last, [each[:length] for each in outputs]
    return last, _region(trip, state, length, True, kinds, length)[1]


def _row(x: Data, position: Any) -> Data:
    if not is_number(position):
        return x[position]
    # With the step as data, all written-out steps share one kernel. A lone number would be code.
    place = tensor(np.array([position, position]))
    return tensor(compute(x.shape[1:], lambda *i: x[(place[0], *i)], name="step"))


def _written_out(trip: Any, state: Sequence[Data], count: int) -> tuple[Sequence[Data], list[Data]]:
    if not 0 < count <= TRIPS:
        raise Unsupported(f"on a GPU it is unrolled, and must take from 1 to {TRIPS:,} steps")
    steps = []
    for position in range(count):
        _, state, outputs = trip(position, state)
        steps.append(outputs)
    return state, [*map(np.stack, zip(*steps, strict=True))]


def _dry_run(
    trip: Any, state: Sequence[Data], rows: Sequence[Data], most: Any
) -> tuple[Any, list[leaves.Kind]]:
    """Traces a trip and drops it, to see whether the loop always goes on, and what it gathers."""
    measuring.tracing()
    with measuring.entered(measuring.new_scope()):
        last = measuring.WIDEST if most is None else most - 1
        size, offset = measuring.new_size("index", 0, last, 1, unrollable=False)
        kinds = [x for x in map(leaves.kind_of, state) if x]
        given = [each.holding(each.placeholder("state")) for each in kinds]
        again, _, outputs = trip(measuring.number_of(size, offset), given)
        found = [leaves.kind_of(tensor(each)) for each in outputs]
        inner = measuring.sizes_since(size)
        if not all(each and inner.isdisjoint(sizes_in(each.shape)) for each in found):
            raise leaves.Unsteady("the shape of what it gathers differs from trip to trip")
        return again is True or (isinstance(again, np.ndarray) and bool(again)), [
            *filter(None, found)
        ]


def _region(
    trip: Any, state: Sequence[Data], most: Any, first: Any, kinds: Sequence[leaves.Kind], room: Any
) -> tuple[Sequence[Data], list[Data], Data]:
    """The last state, arrays with `room` for so many trips' outputs, and the count of trips."""
    outputs = [ufuncs.full((at_least(room, 0), *x.user_shape), 0, x.dtype) for x in kinds]
    carried, count, going = slot_for([*state]), slot_for(tensor(np.int64(0))), slot_for(first)

    def body(position: Any) -> None:
        again, new, rows = trip(position, carried.get())
        for output, row in zip(outputs, rows, strict=False):
            output[position] = row  # type: ignore[index]
        carried.set([*map(tensor, new)])
        count.set(count.get() + 1)
        going.set(again if again is True else scalar(again))

    stop = (
        measuring.WIDEST
        if most is None
        else most
        if not is_number(most)
        else min(most, measuring.WIDEST)
    )
    if first is not False and (span := Span(0, stop)).has_trips() is not False:
        tracer = LoopTracer(span, body, [carried, count], test=going.get, first=first)
        tracer.commit(tracer.trace())
    return carried.get(), outputs, count.get()
