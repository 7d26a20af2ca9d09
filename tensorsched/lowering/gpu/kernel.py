"""The stages of one kernel: its size, its shared memory, and its two outermost loops."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace

from tensorsched import limits
from tensorsched.errors import ScheduleError
from tensorsched.ir import index, make
from tensorsched.ir.expr import TRUE, ZERO, Buffer, Expr, Read, Var
from tensorsched.ir.printer import format_buffer, quote
from tensorsched.ir.stmt import (
    BLOCK_INDICES,
    NOTHING,
    Block,
    For,
    If,
    Prefetch,
    Shared,
    Staged,
    Stmt,
    is_collective,
    map_children,
    map_expressions,
    statements_in,
    when,
)
from tensorsched.ir.walk import substitute
from tensorsched.language.definition import Array
from tensorsched.lowering.gpu.stages import ThreadLoops
from tensorsched.lowering.gpu.warps import fit_warps
from tensorsched.lowering.stages import Group, StageLoops
from tensorsched.lowering.storage import Storage
from tensorsched.lowering.vectors import fit_vectors
from tensorsched.schedule.gpu import can_run_ahead
from tensorsched.schedule.plan import Loop, Plan
from tensorsched.schedule.regions import Geometry
from tensorsched.schedule.threads import WARP, count_threads, thread_digits
from tensorsched.target import Target

ALIGNMENT = 16  # bytes of the widest access


def fit_to_gpu(
    plan: Plan, extents: Mapping[Loop, int], target: Target
) -> tuple[Plan, Mapping[Loop, int]]:
    """Leaves out what only a CPU has, and gives vectors and tensor cores their loops."""
    plan = replace(plan, lookaheads=(), streaming=False)
    if plan.is_shared:  # other threads may be reading what a sliding window would overwrite
        plan = replace(plan, stored_at=None)
    if plan.uses_tensor_cores:
        return fit_warps(plan, extents, target)
    return fit_vectors(replace(plan, instruction=None), extents, target)


class Kernel(Group):
    """Blocks and threads are each numbered along one line, whose digits the bound loops take."""

    def __init__(self, geometries: Mapping[int, Geometry], target: Target) -> None:
        super().__init__(geometries, exact=False)
        self.target, self.plans = target, {n: each.plan for n, each in geometries.items()}
        threads = max(count_threads(each.plan, each.extents) for each in self.geometries)
        if any(p.instruction or any(x.is_reduction for x in p.bound) for p in self.plans.values()):
            threads += -threads % WARP  # shuffles and tensor cores take whole warps
        self.thread = Var("thread", threads)
        self.shared: dict[Array, Shared] = {}
        self.turns: dict[Array, Var] = {}  # whose parity picks one of a stage's two buffers
        for geometry in self.geometries:
            if (at := geometry.plan.computed_at) and geometry.plan.is_shared:
                self._share(geometry, geometries[at.stage].variables[at])

    def _share(self, geometry: Geometry, turn: Var) -> None:
        plan, region = geometry.plan, geometry.region
        shape = tuple(part.extent for part in region)
        exact = {array: Buffer(array.name, shape, array.dtype) for array in plan.definition.outputs}
        starts = tuple(part.start for part in region)
        padded = (*shape[:-1], shape[-1] + plan.padding) if shape else ()
        twice = plan.double_buffered and turn.extent > 1 and can_run_ahead(plan, self.plans)
        for array in exact:
            self.storage[array] = Storage(exact, starts, None, TRUE, geometry.enclosing)
            self.shared[array] = Shared(array.name, padded, array.dtype)
            if twice:
                self.shared[array] = Staged(array.name, (2, *padded), array.dtype)
                self.turns[array] = turn

    def loops_of(self, geometry: Geometry) -> StageLoops:
        return ThreadLoops(self, geometry)

    def element(self, array: Array, indices: Sequence[Expr], mask: Expr | None = None) -> Read:
        """No read strays to another element, which another thread might be writing."""
        storage = self.storage.get(array)
        buffer, local = storage.locate(array, indices) if storage else (array, tuple(indices))
        if mask is None:
            is_inside = storage and storage.holds(array, indices)
            mask = TRUE if is_inside else make.within(local, buffer.shape)
        half = (index.mod(self.turns[array], 2),) if array in self.turns else ()
        return Read(self.shared.get(array, buffer), (*half, *local), mask)

    def statement(self) -> Stmt:
        root = self.geometries[0]
        blocks = {
            loop: root.extents[loop]
            for name in BLOCK_INDICES
            for loop in root.plan.bound
            if root.plan.kind(loop) == name
        }
        block = Var("block", math.prod(blocks.values()))
        values = _digits(block, blocks, root)
        for each in self.geometries:
            values |= _digits(self.thread, thread_digits(each.plan, each.extents), each)
        body = map_expressions(super().statement(), lambda exprs: substitute(exprs, values))
        body = self._in_step(body)
        if body is NOTHING:
            return body
        self._check_size(block.extent, body)
        body = For(self.thread, ZERO, index.as_index(self.thread.extent), "threads", body)
        return For(block, ZERO, index.as_index(block.extent), "blocks", body)

    def _in_step(self, stmt: Stmt) -> Stmt:
        """All threads must reach a place where they meet. Guards only save work: stores have masks.

        A thread has no lanes, so its vector loops are written out, and the emitter joins accesses.
        """
        stmt = map_children(stmt, self._in_step)
        if isinstance(stmt, For) and stmt.kind in ("vectorized", "parallel"):
            return replace(stmt, kind="unrolled" if stmt.kind == "vectorized" else "serial")
        if isinstance(stmt, If) and self.thread in stmt.condition.vars and is_collective(stmt):
            parts = make.conjuncts(stmt.condition)
            return when(make.all_of(x for x in parts if self.thread not in x.vars), stmt.then)
        return NOTHING if isinstance(stmt, Prefetch) else stmt

    def _check_size(self, blocks: int, body: Stmt) -> None:
        assert self.target.gpu is not None
        name = quote(self.geometries[0].plan.name)
        if blocks > limits.KERNEL_BLOCKS:
            raise ScheduleError(
                f"{name} would take {blocks:,} blocks, and a kernel has at most "
                f"{limits.KERNEL_BLOCKS:,}. Give each block more of the work."
            )
        shared, private = own_buffers(body)
        of_blocks = f"shared memory, and {self.target.name} gives a block"
        for buffers, most, memory in (
            (shared, self.target.gpu.shared_bytes, of_blocks),
            (private, limits.THREAD_BYTES, "local memory, and a thread has"),
        ):
            if (size := sum(map(room_for, buffers))) > most:
                largest = format_buffer(max(buffers, key=room_for))
                raise ScheduleError(
                    f"{name} needs {size:,} bytes of {memory} {most:,}. The largest buffer is "
                    f"{largest}. Compute it at a loop further in, or use smaller tiles."
                )


def _digits(number: Var, sizes: Mapping[Loop, int], geometry: Geometry) -> dict[Var, Expr]:
    """Threads that a stage has no use for repeat the values of others, and store nothing."""
    values, step = {}, 1
    for loop, size in sizes.items():
        var, digit = geometry.variables[loop], index.mod(index.floordiv(number, step), size)
        values[var], step = index.minimum(digit, var.hi), step * size
    return values


def own_buffers(body: Stmt) -> tuple[list[Buffer], list[Buffer]]:
    """Those of a kernel's blocks, and those of its threads."""
    blocks = (part for part in statements_in(body) if isinstance(part, Block))
    found = dict.fromkeys(buffer for each in blocks for buffer in each.buffers)
    shared: list[Buffer] = [buffer for buffer in found if isinstance(buffer, Shared)]
    return shared, [buffer for buffer in found if not isinstance(buffer, Shared)]


def room_for(buffer: Buffer) -> int:
    return buffer.bytes + -buffer.bytes % ALIGNMENT
