"""The primitives that reshape or mark one stage's loops. `Stage` documents them."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import pairwise

from tensorsched.errors import ScheduleError
from tensorsched.ir.extents import most
from tensorsched.ir.printer import quote
from tensorsched.ir.stmt import BLOCK_INDICES, THREAD_INDICES, LoopKind
from tensorsched.language.definition import Array
from tensorsched.language.overlaps import atomic_operator
from tensorsched.schedule.custom_instruction import Instruction
from tensorsched.schedule.display import element_of
from tensorsched.schedule.legality import refusal
from tensorsched.schedule.plan import Fuse, Lookahead, Loop, Plan
from tensorsched.schedule.regions import extents_of
from tensorsched.schedule.state import State


def _consume(state: State, loop: Loop, action: str) -> Plan:
    """The plan of a loop that `action` replaces. Refuses if the loop is marked or holds a stage."""
    plan = state.plans[loop.stage]
    users = [f"is {plan.kind(loop)}"] if loop in plan.kinds else []
    users += [f"prefetches {quote(a.array.name)}" for a in plan.lookaheads if a.loop is loop]
    for other in (state.plans[stage] for stage in state.inside(loop.stage)[1:]):
        if loop in (other.computed_at, other.stored_at):
            users.append(f"holds {quote(other.name)}")
    if users:
        problem = f"cannot {action} {state.describe(loop)}: it {users[0]}."
        raise refusal(state, loop, problem, f"{action.capitalize()} it before that step.")
    state.removal_notes[loop] = f"was consumed by step {len(state.trace) + 1}, {action}"
    return plan


def split(state: State, loop: Loop, size: int, into_parts: bool = False) -> tuple[Loop, Loop]:
    plan, outer, inner = _consume(state, loop, "split").split(loop, size, into_parts)
    state.put(plan)
    return outer, inner


def split_into(state: State, loop: Loop, parts: int) -> tuple[Loop, Loop]:
    return split(state, loop, parts, into_parts=True)


def fuse(state: State, loops: Sequence[Loop]) -> Loop:
    plan, outer = state.plans[loops[0].stage], loops[0]
    for before, inner in pairwise(loops):
        _consume(state, before, "fuse"), _consume(state, inner, "fuse")
        what = f"cannot fuse {state.describe(before)} with {quote(inner.name)}"
        at = plan.loops.index(outer)
        if plan.loops[at + 1 : at + 2] != (inner,):
            problem = f"{what}: the second is not directly inside the first."
            raise refusal(state, inner, problem, "Make them neighbours first, with reorder.")
        if outer.is_reduction != inner.is_reduction:
            problem = f"{what}: one is a reduction, and the other runs over results."
            raise refusal(state, inner, problem, "Fuse loops of one kind.")
        plan, (whole,) = plan.new_loops([f"{outer.name}_{inner.name}"], outer.is_reduction)
        plan = replace(
            plan,
            relations=(*plan.relations, Fuse(outer, inner, whole)),
            loops=(*plan.loops[:at], whole, *plan.loops[at + 2 :]),
        )
        outer = whole
    state.put(plan)
    return outer


def reorder(state: State, loops: Sequence[Loop]) -> None:
    plan, given = state.plans[loops[0].stage], iter(loops)
    order = tuple(next(given) if loop in loops else loop for loop in plan.loops)
    before, after = ([x for x in each if x in plan.sequential] for each in (plan.loops, order))
    update = plan.definition.update
    if before != after and not (update and update.monoid):
        names = ", ".join(quote(loop.name) for loop in before)
        why = "the last write to an element wins" if update else "a scan takes its steps in order"
        problem = f"cannot reorder {quote(plan.name)} so: {why}."
        raise refusal(state, after[0], problem, f"Keep {names} in this order; the rest may move.")
    state.put(replace(plan, loops=order))


def mark(state: State, loop: Loop, kind: LoopKind) -> None:
    plan = state.plans[loop.stage]
    what = f"cannot make {state.describe(loop)} {kind}"
    if plan.kinds.get(loop, kind) != kind:
        problem = f"{what}: it is {plan.kind(loop)} already."
        raise refusal(state, loop, problem, "Split it first, and mark each part.")
    is_atomic = kind in (*BLOCK_INDICES, *THREAD_INDICES) and atomic_operator(plan.definition)
    if kind != "unrolled" and loop in plan.sequential and not is_atomic:
        why, mend = "each step of a scan needs the one before", "Use a loop over another axis."
        if update := plan.definition.update:
            why = "two of its iterations may write the same element"
            mend += " Or give each its own partial result, with s.rfactor." * bool(update.monoid)
        raise refusal(state, loop, f"{what}: {why}.", mend)
    state.put(replace(plan, kinds={**plan.kinds, loop: kind}))


def unroll(state: State, loop: Loop) -> None:
    mark(state, loop, "unrolled")


def parallel(state: State, loop: Loop) -> None:
    plan = state.plans[loop.stage]
    if loop.is_reduction:
        raise refusal(
            state,
            loop,
            f"cannot run {state.describe(loop)} in parallel: it is a reduction, so threads would "
            f"race on {element_of(plan.definition)}.",
            "Give each thread its own partial result first: "
            f"F = s.rfactor({quote(plan.name)}, {quote(loop.name)})",
        )
    mark(state, loop, "parallel")


def vectorize(state: State, loop: Loop) -> None:
    plan = state.plans[loop.stage]
    if plan.vector_loop not in (None, loop):
        problem = f"cannot vectorize {state.describe(loop)}: a stage has one vector loop."
        raise refusal(state, loop, problem, "Unroll this one, or fuse the two first.")
    if any(each.loop is loop for each in plan.lookaheads):
        problem = f"cannot vectorize {state.describe(loop)}: it prefetches."
        raise refusal(state, loop, problem, "Prefetch at a loop further out.")
    mark(state, loop, "vectorized")


def tensorize(state: State, loop: Loop, instruction: Instruction) -> None:
    plan = state.plans[loop.stage]
    what = f"cannot tensorize {state.describe(loop)} with {quote(instruction.name)}"
    covered = plan.loops[plan.loops.index(loop) :]
    if instruction.rows > 1:  # `legality` checks a tensor core's loops after every step.
        if len(covered) != 3:
            problem = f"{what}: it stands for the three innermost loops: rows, columns and terms."
            raise refusal(state, loop, problem, "Split and reorder to get those loops.")
        state.put(replace(plan, instruction=instruction))
        return
    extents = extents_of(state, loop.stage)
    if [each.is_reduction for each in covered] != [False, True] or any(
        most(extents[each]) > size
        for each, size in zip(covered, (instruction.lanes, instruction.group), strict=True)
    ):
        problem = (
            f"{what}: it stands for the two innermost loops, one over up to {instruction.lanes} "
            f"results around one over up to {instruction.group} terms."
        )
        raise refusal(state, loop, problem, "Split and reorder to get those loops.")
    vectorize(state, covered[0])
    unroll(state, covered[1])
    state.put(replace(state.plans[loop.stage], instruction=instruction))


def prefetch(state: State, array: Array, loop: Loop, distance: int) -> None:
    plan = state.plans[loop.stage]
    what = f"cannot prefetch {quote(array.name)} at {state.describe(loop)}"
    if loop is plan.vector_loop:
        raise refusal(state, loop, f"{what}: it is vectorized.", "Use a loop further out.")
    if not any(s == loop.stage or loop in state.enclosing(s) for s in state.readers[array]):
        raise ScheduleError(f"{what}: nothing in that loop reads it. Name a tensor that is read.")
    state.put(replace(plan, lookaheads=(*plan.lookaheads, Lookahead(array, loop, distance))))


def stream(state: State, stage: int) -> None:
    if state.plans[stage].definition.update:
        raise ScheduleError(
            f"cannot stream {quote(state.stage_names[stage])}: an update writes into cache lines "
            "that hold other elements. Stream its start."
        )
    state.put(replace(state.plans[stage], streaming=True))
