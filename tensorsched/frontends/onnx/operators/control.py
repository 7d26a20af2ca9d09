"""Branches and loops. Loops are unrolled."""

import itertools
from collections.abc import Sequence

import numpy as np

from tensorsched.errors import ComputeError
from tensorsched.frontends.onnx.limits import TRIPS
from tensorsched.frontends.onnx.operators.registry import operator
from tensorsched.frontends.onnx.program import Body
from tensorsched.frontends.onnx.values import (
    Data,
    Unsupported,
    ValueNeeded,
    inputs_behind,
    number,
    scalar,
)

UNROLLED = f"unrolled, up to {TRIPS:,} steps"


def refuse_too_many_trips(count: int) -> None:
    if count > TRIPS:
        raise Unsupported(
            f"it is unrolled, and takes more than {TRIPS:,} steps, which is the limit"
        )


def _is_from_data(condition: Data) -> bool:
    """A switch among the model's inputs is specialised on. Data would compile at every call."""
    return any(x.size != 1 or x.dtype.name != "bool" for x in inputs_behind(condition))


def _selected(condition: Data, first: Sequence[Data], second: Sequence[Data]) -> list[Data] | None:
    """None if the two differ in more than their elements."""
    pairs = list(zip(first, second, strict=True))
    if not all(hasattr(a, "ndim") and a.shape == getattr(b, "shape", None) for a, b in pairs):
        return None
    return [np.where(scalar(condition), a, b) for a, b in pairs]


@operator(
    "If", note="on a condition from data, both branches are computed, and must agree in shape"
)
def branch(condition: Data, *, then_branch: Body, else_branch: Body) -> Data:
    if _is_from_data(condition):
        try:
            if results := _selected(condition, then_branch(), else_branch()):
                return tuple(results)
        except ValueNeeded:
            raise
        except ComputeError:
            pass  # One branch may make no sense for these shapes.
    return then_branch() if number(condition, "the condition") else else_branch()


def _stacked(steps: Sequence[Sequence[Data]], n: int, axis: int = 0) -> Data:
    if not steps:
        raise Unsupported("it takes no step, so the shape of what it gathers is not known")
    return np.stack([each[n] for each in steps], axis)


@operator("Loop", note=UNROLLED)
def loop(most: Data = None, condition: Data = None, *state: Data, body: Body) -> Data:
    """Once data decides whether it goes on, every trip is computed, and may be discarded."""
    trips = None if most is None else number(most, "the number of trips")
    gathered = len(body.program.outputs) - 1 - len(state)
    going, steps = np.array(True) if condition is None else condition, []
    for trip in itertools.count() if trips is None else range(trips):
        can_discard = not gathered and trips is not None and trips <= TRIPS
        is_open = can_discard and _is_from_data(going)
        if not is_open and not number(going, "the condition"):
            break
        refuse_too_many_trips(trip + 1)
        again, *results = body(np.array(trip, np.int64), going, *state)
        new, step = results[: len(state)], results[len(state) :]
        if is_open and (kept := _selected(going, new, state)) is not None:
            new, again = kept, np.logical_and(going, again)
        elif is_open and not number(going, "the condition"):
            break
        state, going = tuple(new), going if condition is None else again
        steps.append(step)
    return *state, *(_stacked(steps, n) for n in range(gathered))


@operator("Scan", since=9, note=UNROLLED)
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

    state, steps = operands[:-num_scan_inputs], []
    rows = [
        np.moveaxis(x, each(scan_input_axes, n), 0)[:: -1 if each(scan_input_directions, n) else 1]
        for n, x in enumerate(operands[-num_scan_inputs:])
    ]
    refuse_too_many_trips(len(rows[0]))
    for elements in zip(*rows, strict=True):
        results = body(*state, *(np.asarray(x) if np.isscalar(x) else x for x in elements))
        state = results[: len(state)]
        steps.append(results[len(state) :])
    return *state, *(
        _stacked(
            steps[:: -1 if each(scan_output_directions, n) else 1], n, each(scan_output_axes, n)
        )
        for n in range(len(body.program.outputs) - len(state))
    )
