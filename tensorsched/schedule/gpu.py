"""The primitives for GPUs, and their rules. `Stage` documents them.

A root stage is a kernel. What is attached to it belongs to the whole block if its scope is
"shared", to a warp if that is "warp" and it runs on tensor cores, and else to each thread.
"""

from collections.abc import Mapping
from dataclasses import replace

from tensorsched.errors import ScheduleError
from tensorsched.ir import index
from tensorsched.ir.expr import Read
from tensorsched.ir.printer import quote
from tensorsched.ir.stmt import THREAD_INDICES, LoopKind
from tensorsched.language.definition import Definition
from tensorsched.schedule.dataflow import movable
from tensorsched.schedule.display import element_of
from tensorsched.schedule.legality import refusal
from tensorsched.schedule.loops import mark
from tensorsched.schedule.plan import Loop, Plan
from tensorsched.schedule.state import State

BULK_ALIGNMENT = 16


def bind(state: State, loop: Loop, index: LoopKind) -> None:
    plan = state.plans[loop.stage]
    what = f"cannot bind {state.describe(loop)} to {index}"
    if loop.is_reduction and index != THREAD_INDICES[0]:
        raise refusal(
            state,
            loop,
            f"{what}: it is a reduction, so they would race on {element_of(plan.definition)}.",
            "Bind it to threadIdx.x, whose totals are combined, or give each its own partial "
            f"result first: F = s.rfactor({quote(plan.name)}, {quote(loop.name)})",
        )
    for other, kind in plan.kinds.items():
        if kind == index and other is not loop:
            problem = f"{what}: loop {quote(other.name)} is bound to it already."
            raise refusal(state, loop, problem, "Use another index, or fuse the two first.")
    mark(state, loop, index)


def store_in(state: State, stage: int, scope: str) -> None:
    state.put(replace(movable(state, stage, "change the scope of"), scope=scope))


def pad_rows(state: State, stage: int, count: int) -> None:
    plan = state.plans[stage]
    if plan.scope != "shared" or not plan.definition.shape:
        raise ScheduleError(
            f"cannot pad the rows of {quote(plan.name)}: it has none in shared memory. "
            'Call store_in("shared") first.'
        )
    state.put(replace(plan, padding=count))


def swizzle(state: State, stage: int) -> None:
    plan = state.plans[stage]
    if plan.scope != "shared" or len(plan.definition.shape) < 2:
        raise ScheduleError(
            f"cannot swizzle {quote(plan.name)}: it has no rows in shared memory. It needs two "
            'dimensions or more, and store_in("shared").'
        )
    state.put(replace(plan, is_swizzled=True))


def double_buffer(state: State, stage: int) -> None:
    pipeline(state, stage, 2, "double-buffer")


def pipeline(state: State, stage: int, depth: int, action: str = "pipeline") -> None:
    plan = state.plans[stage]
    kernel = {each: state.plans[each] for each in state.inside(state.root_of(stage))}
    if not can_run_ahead(plan, kernel):
        raise ScheduleError(
            f"cannot {action} {quote(plan.name)}. It must be an element-wise stage in shared "
            "memory that reads nothing else of its kernel, computed at a loop that is not bound."
        )
    state.put(replace(plan, depth=depth))


def bulk_copy(state: State, stage: int) -> None:
    plan = state.plans[stage]
    what = f"{quote(plan.name)} cannot be a bulk copy"
    if not (plan.is_shared and plan.is_swizzled):
        raise ScheduleError(f"{what} until it is attached, in shared memory, and swizzled.")
    if copied_strides(plan.definition) is None:
        raise ScheduleError(
            f"{what}. It must copy a tensor, or a view that starts where that does, with rows that "
            f"are contiguous and lie a multiple of {BULK_ALIGNMENT} bytes apart."
        )
    state.put(replace(plan, is_bulk_copy=True))


def copied_strides(copy: Definition) -> list[int] | None:
    """The stride in its source of each axis of a copy, if the copy engine can do it."""
    source, *others = copy.results
    if others or not copy.is_map or not isinstance(source, Read) or copy.sizes:
        return None
    terms, offset = index.terms_of(index.flatten(source.indices, source.buffer.strides))
    strides = [terms.pop(axis, 0) for axis in copy.axes]
    outer = [n for n, axis in zip(strides, copy.axes[:-1], strict=False) if axis.extent > 1]
    is_aligned = all(n > 0 and n * source.dtype.bytes % BULK_ALIGNMENT == 0 for n in outer)
    return strides if not terms and not offset and strides[-1] == 1 and is_aligned else None


def can_run_ahead(plan: Plan, kernel: Mapping[int, Plan]) -> bool:
    """Whether a stage could be computed iterations ahead. `kernel` has all the nest's plans."""
    definition, loop = plan.definition, plan.computed_at
    made = {array for each in kernel.values() for array in each.definition.outputs}
    return (
        loop is not None
        and plan.is_shared
        and loop not in kernel[loop.stage].bound
        and definition.is_map
        and made.isdisjoint(definition.inputs)
    )
