"""Branches and loops, as regions."""

import contextlib
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tensorsched.errors import ComputeError
from tensorsched.frontends.numpy.notes import notes
from tensorsched.frontends.onnx.limits import TRIPS
from tensorsched.frontends.onnx.operators.registry import operator
from tensorsched.frontends.onnx.program import Body
from tensorsched.frontends.onnx.stepping import Step, stepped
from tensorsched.frontends.onnx.values import (
    Data,
    Unsupported,
    ValueNeeded,
    count_of_trips,
    is_from_data,
    number,
    scalar,
    tensor,
)
from tensorsched.frontends.regions.branches import chosen
from tensorsched.frontends.regions.leaves import Unsteady
from tensorsched.language import Tensor
from tensorsched.language.sizes import is_local

_WHY_UNROLLED = "it is unrolled, as on a GPU or where a carried value changes its shape"


def _traced(values: Any) -> Any:
    return [*map(_traced, values)] if isinstance(values, list | tuple) else tensor(values)


@operator("If", note="on a condition from data, the branches must agree in shape")
def branch(condition: Data, *, then_branch: Body, else_branch: Body) -> Data:
    def either(test: Data) -> Data:
        return tuple(chosen(test, lambda: _traced(then_branch()), lambda: _traced(else_branch())))

    if is_from_data(condition):
        try:
            return either(scalar(condition))
        except ValueNeeded:
            raise
        except ComputeError:
            pass  # One branch may make no sense for these shapes, or give others.
    test = number(condition, "the condition")
    return either(test) if is_local(test) else then_branch() if test else else_branch()


@operator("Loop", note=f"if a carried value changes its shape, unrolled, up to {TRIPS:,} steps")
def loop(most: Data = None, condition: Data = None, *state: Data, body: Body) -> Data:
    def step(trip: Any, *values: Data) -> tuple[Data, Sequence[Data], Sequence[Data]]:
        again, *results = body(trip, np.array(True), *values)
        return True if condition is None else again, results[: len(values)], results[len(values) :]

    is_plain = all(hasattr(each, "ndim") for each in state)
    if is_plain and not notes.get().must_unroll:
        first = True if condition is None else condition
        if isinstance(first, Tensor) and not is_from_data(first):
            first = np.array(bool(number(first, "the condition")))
        with contextlib.suppress(Unsteady):
            last, gathered = stepped(
                step, state, most if most is None else count_of_trips(most), first
            )
            return *last, *gathered
    gathered_count = len(body.program.outputs) - 1 - len(state)
    return _unrolled(step, most, condition, state, gathered_count)


def _unrolled(
    step: Step, most: Data, condition: Data, state: Sequence[Data], gathered: int
) -> Data:
    """Once data decides whether it goes on, each trip stands in a branch."""
    trips = None if most is None else number(most, "the number of trips")
    going: Data = True if condition is None else condition
    steps: list[Sequence[Data]] = []
    for trip in itertools.count() if trips is None else range(trips):
        position = np.array(trip, np.int64)

        def next_values(position: Data = position, state: Any = state) -> Any:
            again, new, _ = step(position, *state)
            return _traced([scalar(again), *new])

        if not gathered and trips is not None and trips <= TRIPS and is_from_data(going):
            with contextlib.suppress(Unsteady):
                kept: Callable[[], Any] = lambda: _traced([scalar(going), *state])  # noqa: B023, E731
                going, *state = chosen(scalar(going), next_values, kept)
                continue
        if not number(going, "the condition"):
            break
        if trip >= TRIPS:
            raise Unsupported(f"{_WHY_UNROLLED}, and takes more than {TRIPS:,} steps, the limit")
        going, state, outputs = step(position, *state)
        steps.append(outputs)
    if gathered and not steps:
        raise Unsupported("it takes no step, so the shape of what it gathers is not known")
    return *state, *map(np.stack, zip(*steps, strict=True))


@operator("Scan", since=9)
def scan(
    *operands: Data,
    body: Body,
    num_scan_inputs: int,
    scan_input_axes: Sequence[int] = (),
    scan_input_directions: Sequence[int] = (),
    scan_output_axes: Sequence[int] = (),
    scan_output_directions: Sequence[int] = (),
) -> Data:
    def each(given: Sequence[int], n: int) -> int:
        return given[n] if given else 0

    def turned(x: Data, directions: Sequence[int], n: int) -> Data:
        return x[::-1] if each(directions, n) else x

    rows = [
        turned(np.moveaxis(tensor(x), each(scan_input_axes, n), 0), scan_input_directions, n)
        for n, x in enumerate(operands[-num_scan_inputs:])
    ]
    if any(x.shape[0] != rows[0].shape[0] for x in rows):
        raise ComputeError("the inputs that it scans differ in length")

    def step(trip: Any, *values: Data) -> tuple[Data, Sequence[Data], Sequence[Data]]:
        results = body(*values[len(rows) :], *values[: len(rows)])
        count = len(values) - len(rows)
        return True, results[:count], results[count:]

    last, gathered = stepped(step, operands[:-num_scan_inputs], rows[0].shape[0], rows=rows)
    return *last, *(
        np.moveaxis(turned(x, scan_output_directions, n), 0, each(scan_output_axes, n))
        for n, x in enumerate(gathered)
    )
