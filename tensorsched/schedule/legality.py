"""The rules that hold between stages, checked after every step on what that step touched."""

import math
from collections.abc import Mapping
from contextlib import suppress

from tensorsched import limits
from tensorsched.errors import ScheduleError
from tensorsched.ir.extents import is_fixed, most
from tensorsched.ir.printer import quote
from tensorsched.ir.walk import reads_in
from tensorsched.language.ranges import is_unbounded, stop_of
from tensorsched.schedule.custom_instruction import meaning, operands_in
from tensorsched.schedule.display import point_at
from tensorsched.schedule.plan import Fuse, Loop, Plan
from tensorsched.schedule.products import product_in
from tensorsched.schedule.regions import extents_of, infer
from tensorsched.schedule.state import State
from tensorsched.schedule.threads import check_bindings, check_tile, count_threads


def refusal(state: State, loop: Loop, problem: str, mend: str) -> ScheduleError:
    """An error that points into the nest. The schedule must be consistent when this is called."""
    nest = point_at(state.plans[loop.stage], loop, extents_of(state, loop.stage))
    return ScheduleError(f"{problem}\n{nest}\n{mend}")


def verify(state: State, changed: list[int]) -> None:
    # Check the moved stages first. An illegal move can attach a stage inside itself, and the walks
    # below would then never end.
    for stage in changed:
        _check_placement(state, state.plans[stage])
    moved = dict.fromkeys(each for stage in changed for each in state.inside(stage))
    fed = dict.fromkeys(source for stage in moved for source in state.sources(state.plans[stage]))
    for stage in moved | fed:
        _check_placement(state, state.plans[stage])
    for stage in moved:
        _check_sizes(state, state.plans[stage])
        for each in (stage, *state.consumers(stage)):
            _check_ranges(state, state.plans[each])
        _check_instruction(state.plans[stage])
        _check_threads(state, state.plans[stage])


def _check_placement(state: State, plan: Plan) -> None:
    loop, name = plan.computed_at, quote(plan.name)
    if loop is None:
        return
    where = f"{name} cannot be computed at {state.describe(loop)}"
    parent = state.plans[loop.stage]
    covered = parent.order[-2 - parent.uses_tensor_cores :] if parent.instruction else ()
    if loop is parent.vector_loop or loop in covered:
        raise ScheduleError(
            f"{where}, whose iterations run at once, as one instruction. Use a loop further out."
        )
    for consumer in state.consumers(plan.stage):
        if consumer != loop.stage and loop not in state.enclosing(consumer):
            other = quote(state.plans[consumer].name)
            raise ScheduleError(
                f"{where}: {other} reads it outside that loop. Compute {other} inside the loop "
                f"first, inline it, or compute {name} at a loop around both."
            )
    if parent.definition.reduction and any(each.is_reduction for each in _up_to(parent, loop)):
        after = {read.buffer for read in reads_in(parent.definition.results)}
        if not after.isdisjoint(plan.definition.outputs):
            raise ScheduleError(
                f"{where}: {quote(parent.name)} reads it after its reduction has ended. "
                "Use a loop outside all the reduction's loops."
            )
    if plan.stored_at:
        _check_storage(state, plan, plan.stored_at)


def _up_to(plan: Plan, loop: Loop) -> tuple[Loop, ...]:
    return plan.order[: plan.order.index(loop) + 1]


def _check_storage(state: State, plan: Plan, store: Loop) -> None:
    where = f"{quote(plan.name)} cannot be stored at {state.describe(store)}"
    around = state.enclosing(plan.stage)
    if store not in around:
        legal = ", ".join(state.describe(loop) for loop in around)
        raise ScheduleError(f"{where}: it is computed outside that loop. Use one of: {legal}.")
    for loop in around[around.index(store) + 1 :]:
        if (
            state.plans[loop.stage].kind(loop) == "parallel"
            or loop in state.plans[loop.stage].bound
        ):
            raise ScheduleError(
                f"{where}: the threads of {state.describe(loop)} would share the storage and "
                "overwrite each other. Store it at the parallel loop or inside it."
            )


def _check_sizes(state: State, plan: Plan) -> None:
    loops = [*state.enclosing(plan.stage), *plan.loops]
    if len(loops) > limits.LOOP_DEPTH:
        raise ScheduleError(
            f"{quote(plan.name)} would lie inside {len(loops)} loops, and the limit is "
            f"{limits.LOOP_DEPTH}. Fuse some, or attach it further out."
        )
    unrolled = [loop for loop in loops if state.plans[loop.stage].kind(loop) == "unrolled"]
    # The extents for whole tensors are an upper bound, which usually saves bounds inference.
    parents = [state.plans[stage] for stage in {loop.stage for loop in unrolled}]
    extents: Mapping[Loop, int] = {
        loop: size
        for parent in parents
        for loop, size in parent.extents(parent.definition.shape).items()
    }
    if math.prod(most(extents[loop]) for loop in unrolled) > limits.UNROLLED_COPIES:
        geometries = infer(state, state.root_of(plan.stage))
        extents = {loop: geometries[loop.stage].extents[loop] for loop in unrolled}
        copies = math.prod(map(most, extents.values()))
        if copies > limits.UNROLLED_COPIES:
            count = f"{copies:,}" if is_fixed(*extents.values()) else math.prod(extents.values())
            raise ScheduleError(
                f"unrolling would make {count} copies of {quote(plan.name)}, and the limit is "
                f"{limits.UNROLLED_COPIES:,}. Split the loop, and unroll only the inner part."
            )


def _check_ranges(state: State, plan: Plan) -> None:
    """A range that comes from data has no bound, so it must be known before its loops start."""
    definition, reduction = plan.definition, plan.definition.reduction
    for axis in filter(is_unbounded, definition.reduce_axes):
        assert reduction is not None
        roots = dict(zip(definition.variables, (*plan.axes, *plan.reduce_axes), strict=False))
        stop, own = stop_of(reduction, axis), plan.parts_of(roots[axis])
        what = f"the range of {quote(axis.name)} in {quote(plan.name)} comes from data"
        if stop is None or stop.vars - roots.keys():
            raise ScheduleError(f"{what}, and no longer has an end.")
        if any(x.whole in own and (isinstance(x, Fuse) or x.into_parts) for x in plan.relations):
            raise ScheduleError(f"{what}, so its length is unknown. Split it by a factor.")
        first = next(n for n, loop in enumerate(plan.order) if loop in own)
        deciding = {loop for var in stop.vars for loop in plan.parts_of(roots[var])}
        for loop in plan.order[first:]:
            if loop in deciding or (loop in own and loop in plan.bound):
                raise ScheduleError(
                    f"{what}, so its loops must run in order, inside {quote(loop.name)}. "
                    "Reorder them, and vectorize another loop."
                )
        for read in reads_in([stop]):
            source = state.producers.get(read.buffer)  # type: ignore[call-overload]
            if source is not None and state.plans[source].computed_at:
                raise ScheduleError(
                    f"{what} in {quote(read.buffer.name)}. Compute that at the root, or inline it."
                )


def _check_threads(state: State, plan: Plan) -> None:
    def check(extents: Mapping[Loop, int]) -> None:
        if plan.uses_tensor_cores:
            check_tile(plan, extents)
        count_threads(plan, extents)

    if plan.bound or plan.uses_tensor_cores:
        check_bindings(plan)
        if plan.definition.sizes:  # A GPU's code is made for each call's sizes, and checked then.
            return
        # Bounds inference is needed only if the check fails with the whole tensor's extents.
        with suppress(ScheduleError):
            return check(plan.extents(plan.definition.shape))
        check(extents_of(state, plan.stage))


def _check_instruction(plan: Plan) -> None:
    if plan.instruction is None:
        return
    what = f"{quote(plan.name)} cannot use the instruction {quote(plan.instruction.name)}"
    group = plan.order[-2:][0]
    if not plan.uses_tensor_cores and (not group.is_reduction or plan.kind(group) != "unrolled"):
        raise ScheduleError(f"{what} unless its two loops stay innermost. Reorder the others.")
    matches = product_in if plan.uses_tensor_cores else operands_in
    if matches(plan.definition, plan.instruction) is None:
        raise ScheduleError(
            f"{what}, which reduces {meaning(plan.instruction)}. The stage must have the same "
            "reduction, operators and types around its operands."
        )
