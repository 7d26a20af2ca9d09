"""Puts a nest's stages together as a GPU kernel, and checks that the chip has room for it."""

import math
from collections.abc import Mapping
from dataclasses import replace

from tensorsched import limits
from tensorsched.errors import ScheduleError
from tensorsched.ir import index
from tensorsched.ir.expr import ZERO, Expr, Var
from tensorsched.ir.printer import format_buffer, quote
from tensorsched.ir.stmt import (
    BLOCK_INDICES,
    NOTHING,
    For,
    If,
    Prefetch,
    Stmt,
    is_collective,
    map_children,
    map_expressions,
    when,
)
from tensorsched.ir.walk import substitute
from tensorsched.lowering.gpu.layout import KernelLayout
from tensorsched.lowering.gpu.registers import to_registers
from tensorsched.lowering.gpu.shared_memory import allocate, bytes_for, own_buffers, room_for
from tensorsched.lowering.gpu.stages import ThreadBuilder
from tensorsched.lowering.gpu.tensor_cores import fit_warps
from tensorsched.lowering.vectors import fit_vectors
from tensorsched.schedule.gpu import copied_strides
from tensorsched.schedule.plan import Loop, Plan
from tensorsched.schedule.regions import Geometry
from tensorsched.schedule.threads import thread_digits
from tensorsched.target import Target


def fit_to_gpu(
    plan: Plan, extents: Mapping[Loop, int], target: Target
) -> tuple[Plan, Mapping[Loop, int]]:
    """Drops the steps that only a CPU has, and splits loops to fit vectors or tensor cores."""
    plan = replace(plan, lookaheads=(), streaming=False)
    if plan.definition.update:  # The emitter reorders unrolled stores, and these may collide.
        kept = {x: k for x, k in plan.kinds.items() if k != "unrolled" or x not in plan.sequential}
        plan = replace(plan, kinds=kept)
    if plan.is_shared or plan.uses_tensor_cores:
        # Other threads may still be reading what a sliding window overwrites.
        plan = replace(plan, stored_at=None)
    if plan.is_bulk_copy:  # Later steps may have moved the copy, or changed what it reads.
        is_copy = plan.is_shared and copied_strides(plan.definition) is not None
        plan = replace(plan, is_bulk_copy=is_copy and target.has("cp.async.bulk"))
    if plan.uses_tensor_cores:
        return fit_warps(plan, extents, target)
    return fit_vectors(replace(plan, instruction=None), extents, target)


def kernel_for(geometries: Mapping[int, Geometry], target: Target) -> Stmt:
    """A kernel has one loop over blocks and one over threads, whatever its stages bind.

    Each bound loop's variable becomes one mixed-radix digit of the block's or the thread's number.
    """
    layout = KernelLayout(geometries)
    root, thread = layout.geometries[0], layout.thread
    blocks = {
        loop: root.extents[loop]
        for name in BLOCK_INDICES
        for loop in root.plan.bound
        if root.plan.kind(loop) == name
    }
    block = Var("block", math.prod(blocks.values()))
    values = _digits(block, blocks, root)
    for each in layout.geometries:
        values |= _digits(thread, thread_digits(each.plan, each.extents), each)
    body = ThreadBuilder(layout, root).statement()
    body = map_expressions(body, lambda exprs: substitute(exprs, values))
    body = allocate(
        _for_threads(to_registers(body, thread) if layout.fragments else body, layout), thread
    )
    if body is NOTHING:
        return body
    _check_size(quote(root.plan.name), block.extent, body, target)
    body = For(thread, ZERO, index.as_index(thread.extent), "threads", body)
    return For(block, ZERO, index.as_index(block.extent), "blocks", body)


def _for_threads(stmt: Stmt, layout: KernelLayout) -> Stmt:
    """Removes what a GPU's thread cannot run.

    All threads must reach a barrier or a warp's operator, so a guard around those then holds if it
    does for any thread. That is safe because guards only save work, and every store has a mask.
    A thread has no lanes, so vector loops are unrolled. The emitter joins their accesses again.
    """
    stmt = map_children(stmt, lambda part: _for_threads(part, layout))
    if isinstance(stmt, For) and stmt.kind in ("vectorized", "parallel"):
        return replace(stmt, kind="unrolled" if stmt.kind == "vectorized" else "serial")
    if isinstance(stmt, If) and layout.thread in stmt.condition.vars and is_collective(stmt):
        return when(layout.for_any_thread(stmt.condition), stmt.then)
    return NOTHING if isinstance(stmt, Prefetch) else stmt


def _check_size(name: str, blocks: int, body: Stmt, target: Target) -> None:
    assert target.gpu is not None
    if blocks > limits.KERNEL_BLOCKS:
        raise ScheduleError(
            f"{name} would take {blocks:,} blocks, and a kernel has at most "
            f"{limits.KERNEL_BLOCKS:,}. Give each block more of the work."
        )
    shared, private = own_buffers(body)
    of_blocks = f"shared memory, and {target.name} gives a block"
    for buffers, size, most, memory in (
        (shared, bytes_for(shared), target.gpu.shared_bytes, of_blocks),
        (
            private,
            sum(map(room_for, private)),
            limits.THREAD_BYTES,
            "local memory, and a thread has",
        ),
    ):
        if size > most:
            largest = format_buffer(max(buffers, key=room_for))
            raise ScheduleError(
                f"{name} needs {size:,} bytes of {memory} {most:,}. The largest buffer is "
                f"{largest}. Compute it at a loop further in, or use smaller tiles."
            )


def _digits(number: Var, sizes: Mapping[Loop, int], geometry: Geometry) -> dict[Var, Expr]:
    """The bound loops' values. Threads that a stage does not need get values in range too, but
    their stores are masked."""
    values, step = {}, 1
    for loop, size in sizes.items():
        var, digit = geometry.variables[loop], index.mod(index.floordiv(number, step), size)
        values[var], step = index.minimum(digit, var.hi), step * size
    return values
