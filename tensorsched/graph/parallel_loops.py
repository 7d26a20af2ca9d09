"""Finds the loops whose trips threads can share.

Such a loop carries only arrays that it changes in place, and each trip keeps to its own rows of
them: along one axis, every read and write has the same index, which moves with the loop's.

    for i in range(n):               for i in range(n):
        y[i] += a[i, :k] @ x[:k]         y[i] += a[i, :i] @ y[:i]
    can be shared                    cannot
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace

from tensorsched.graph.kernel_calls import KernelCall, usual_trips
from tensorsched.ir import control, index
from tensorsched.ir.control import Loop, Region, Step
from tensorsched.ir.expr import Buffer, Expr
from tensorsched.ir.extents import typical
from tensorsched.ir.walk import reads_in, replace_nodes
from tensorsched.lowering import costs
from tensorsched.lowering.vectors import lanes_for
from tensorsched.target import Target

# A kernel that threads could share by itself is left to them in a loop with fewer trips than this.
_TRIPS_TO_BALANCE = 8


class _Unknown(Exception):
    """An array is used in a way that says nothing about its rows."""


def with_shared_trips(steps: Sequence[Step], target: Target) -> Iterator[Step]:
    """The outermost loop of each nest that can be shared gets its `least_shared`."""
    for step in steps:
        if isinstance(step, Loop) and target.threads > 1 and _is_independent(step):
            (body,) = step.bodies
            least = max(math.ceil(2 * costs.PARALLEL_CYCLES / _cycles(body.steps, target)), 2)
            calls = filter(control.is_work, control.steps_in(body.steps))
            if any(_cycles([call], target) >= costs.PARALLEL_CYCLES for call in calls):
                least = max(least, _TRIPS_TO_BALANCE)
            if least * abs(step.step) <= abs(step.index.hi - step.index.lo) + 1:
                yield replace(step, least_shared=least)
                continue
        is_region = isinstance(step, Region)
        yield step.with_steps(lambda inner: with_shared_trips(inner, target)) if is_region else step


def _is_independent(loop: Loop) -> bool:
    (body,) = loop.bodies
    if loop.going is not None or not loop.outputs or body.results != loop.outputs:
        return False
    steps = [*control.steps_in(body.steps)]
    inner = {control.size_bound_by(step) for step in steps}

    def moves_with_the_loop(position: Expr) -> bool:
        rest = index.sub(
            position, index.mul(loop.index, index.terms_of(position)[0].get(loop.index, 0))
        )
        is_steady = not rest.vars and not rest.reads and rest.sizes.isdisjoint({*inner, loop.index})
        return is_steady and rest is not position

    for array in loop.outputs:
        try:
            places = {place for step in steps for place in _places(step, array)}
        except _Unknown:
            return False
        axes = map(set, zip(*places, strict=True))
        if places and not any(len(x) == 1 and moves_with_the_loop(x.pop()) for x in axes):
            return False
    return True


def _places(step: Step, array: Buffer) -> Iterator[tuple[Expr, ...]]:
    """The indices at which a step itself reads or writes the array."""
    if isinstance(step, Region):
        for sources in step.inits, *(body.results for body in step.bodies):
            if any(
                (x is array) != (y is array) for x, y in zip(sources, step.outputs, strict=True)
            ):
                raise _Unknown
    elif not isinstance(step, KernelCall):
        if array in control.arrays_of(step):
            raise _Unknown
    elif array in (*step.inputs, *step.outputs):
        yield from _places_in_a_kernel(step, array)


def _places_in_a_kernel(call: KernelCall, array: Buffer) -> Iterator[tuple[Expr, ...]]:
    kernel = call.computation
    named = dict(zip((size.name for size in kernel.distinct_sizes), call.sizes, strict=True))
    meanings: dict[Expr, Expr] = {size: named[size.name] for size in kernel.sizes}
    read, written = (
        {own for own, given in zip(*pair, strict=True) if given is array}
        for pair in ((kernel.inputs, call.inputs), (kernel.outputs, call.outputs))
    )
    shape = [*map(index.as_index, array.shape)]
    if any(
        [*replace_nodes([*map(index.as_index, x.shape)], meanings)] != shape for x in read | written
    ):
        raise _Unknown
    for stage in kernel.definitions:
        places = [x.indices for x in reads_in(stage.expressions) if x.buffer in read | written]
        starts_from_it = bool(stage.update and stage.update.base in read)
        if starts_from_it == written.isdisjoint(stage.outputs):
            raise _Unknown
        places += [stage.update.target] if stage.update and starts_from_it else []
        yield from (tuple(replace_nodes(place, meanings)) for place in places)


def _cycles(steps: Sequence[Step], target: Target) -> float:
    """A rough time for one run of the steps, at typical sizes."""
    total = 1.0
    for step in steps:
        if isinstance(step, Region):
            bodies = [_cycles(body.steps, target) for body in step.bodies]
            total += sum(bodies) * (usual_trips(step, {}) if isinstance(step, Loop) else 0.5)
        elif isinstance(step, KernelCall):
            for stage in step.computation.definitions:
                vectors = -(-typical(costs.points(stage)) // lanes_for(stage, target))
                total += vectors * max(costs.operations_per_point(stage), 1) / (2 * costs.PER_CYCLE)
    return total
