"""Lowers one stage of a kernel as each thread runs it, with barriers around shared stages."""

from collections.abc import Iterable, Sequence
from functools import partial

from tensorsched.ir import index, make
from tensorsched.ir.expr import FALSE, ZERO, Expr, Read
from tensorsched.ir.stmt import NOTHING, Barrier, Stmt, Store, block, map_expressions, when
from tensorsched.ir.walk import substitute
from tensorsched.language.definition import Array, combine
from tensorsched.language.kinds import Reduction, Scan
from tensorsched.lowering.gpu.layout import KernelLayout
from tensorsched.lowering.gpu.warps import combine_threads, multiply_tiles
from tensorsched.lowering.reductions import reduction_loops
from tensorsched.lowering.scans import reading_the_output
from tensorsched.lowering.stages import StageBuilder
from tensorsched.schedule.plan import Loop
from tensorsched.schedule.regions import Geometry
from tensorsched.schedule.threads import WARP, count_threads, thread_digits


class ThreadBuilder(StageBuilder):
    """A bound loop gets no `For`. `kernel_for` replaces its variable by a digit of the thread's
    or the block's number."""

    def __init__(self, kernel: KernelLayout, geometry: Geometry) -> None:
        super().__init__(kernel, geometry)
        self.kernel, plan = kernel, geometry.plan
        self.is_private = plan.computed_at is not None and not plan.is_shared
        # A scan reads its own results, and an idle thread must not read another's.
        self.masks_unused_accesses = self.definition.scan_var is not None and not self.is_private
        digits = thread_digits(plan, geometry.extents)
        # The loop whose threads combine their totals, and how many of them there are.
        self.reduced_loop = next((loop for loop in digits if loop.is_reduction), None)
        self.group_size = digits[self.reduced_loop] if self.reduced_loop else 1
        self.rank_in_group = index.mod(kernel.thread, self.group_size)
        self.is_leader = index.less(self.rank_in_group, 1)

    def _element_guard(self) -> Expr:
        """A shared stage fills its whole buffer, even past the tensor's end, so that its readers
        need no masks."""
        if self.is_private:
            return super()._element_guard()
        is_busy = index.less(self.kernel.thread, count_threads(self.plan, self.geometry.extents))
        return make.op(
            "and", self.in_region if self.plan.is_shared else super()._element_guard(), is_busy
        )

    def _term_guard(self) -> Expr:
        size = self.geometry.extents[self.reduced_loop] if self.reduced_loop else 1
        return make.op("and", super()._term_guard(), index.less(self.rank_in_group, size))

    def _places(self) -> tuple[Read, ...]:
        if self.is_private:
            return super()._places()
        mask = make.op("and", self.element_guard, self.is_leader)
        return tuple(self.kernel.element(a, self.indices, mask) for a in self.definition.outputs)

    def lowered(self, exprs: Sequence[Expr], active: Expr) -> tuple[Stmt, tuple[Expr, ...]]:
        is_real = make.within(self.indices, self.definition.shape)
        return super().lowered(exprs, make.all_of([active, is_real]))

    def plain_loops(self, loops: Sequence[Loop], body: Stmt) -> Stmt:
        return super().plain_loops([each for each in loops if each not in self.plan.bound], body)

    def _reduction(self, reduction: Reduction) -> Stmt:
        add_terms = partial(self._accumulate, reduction)
        return reduction_loops(self, reduction, add_terms, partial(self._combine, reduction))

    def _scan(self, scan: Scan) -> Stmt:
        return self._map(reading_the_output(self.definition, scan))

    def _accumulate(
        self, reduction: Reduction, inner: Sequence[Loop], totals: tuple[Read, ...]
    ) -> Stmt:
        if self.term_guard is FALSE:
            return NOTHING
        faults, terms = self.lowered(
            reduction.terms, make.op("and", self.element_guard, self.term_guard)
        )
        if self.plan.instruction:
            return multiply_tiles(self, inner, totals[0], faults)
        # The innermost unrolled loops get two versions: one with no guard for when all their terms
        # exist, and one with guards for the end of the reduction.
        cut = len(inner)
        while cut and self._is_unrolled(inner[cut - 1]):
            cut -= 1
        moving = [self.geometry.variables[each] for each in inner[cut:]]
        parts = [index.separate(part.args[0], moving) for part in make.conjuncts(self.term_guard)]
        whole = make.all_of(index.nonneg(index.add(fixed, rest.lo)) for fixed, rest in parts)
        grown = combine(reduction.monoid, totals, terms)
        kept = tuple(
            make.select(self.term_guard, *pair) for pair in zip(grown, totals, strict=True)
        )
        full, ragged = (
            self.plain_loops(inner[cut:], block([faults, Store(totals, each)]))
            for each in (grown, kept)
        )
        if not any(rest.vars for _, rest in parts):
            ragged = NOTHING
        return self.scheduled_loops(inner[:cut], when(whole, full, ragged), self.term_guard)

    def _is_unrolled(self, loop: Loop) -> bool:
        is_flat = self.plan.kind(loop) in ("unrolled", "vectorized")
        has_attached = loop in self.kernel.computed_at or loop in self.kernel.stored_at
        return not has_attached and (is_flat or self.geometry.extents[loop] == 1)

    def _combine(
        self, reduction: Reduction, tile: Sequence[Loop], totals: tuple[Read, ...]
    ) -> Stmt:
        needs_barrier = self.group_size > WARP and self.is_repeated(self.plan.order[-1])
        thread, size = self.kernel.thread, self.group_size
        return combine_threads(self, reduction, tile, totals, thread, size, needs_barrier)

    def scheduled_loop(self, loop: Loop, body: Stmt, test: Expr) -> Stmt:
        """Barriers separate the writing of a shared stage from its readers before and after.

        A double-buffered stage is computed one iteration ahead, into its other buffer.
        """
        kernel, var = self.kernel, self.geometry.variables[loop]
        attached = kernel.computed_at.get(loop, [])
        ahead = [g for g in attached if g.plan.definition.outputs[0] in kernel.double_buffered]
        attached = [g for g in attached if g not in ahead]
        steps = []
        if self.is_repeated(loop) and not ahead:
            steps.append(self._barrier(a for g in attached for a in g.plan.definition.outputs))
        unsynchronized: list[Array] = []  # These were written since the last barrier.
        for other in attached:
            if not self._read_within(other).isdisjoint(unsynchronized):
                steps.append(self._barrier(unsynchronized))
                unsynchronized = []
            steps.append(self.attached_statement(other))
            unsynchronized += [
                array for array in other.plan.definition.outputs if array in kernel.shared
            ]
        stored = kernel.stored_at.get(loop, ())
        own = [kernel.shared.get(a) or kernel.storage[a].buffers[a] for a in stored]
        staged = [kernel.shared[a] for g in ahead for a in g.plan.definition.outputs]
        inside = tuple(buffer for buffer in own if buffer not in staged)
        body = when(test, block([*steps, self._barrier(unsynchronized), body], inside))
        if not ahead:
            return self.plain_loops([loop], body)

        copies = block(self.attached_statement(other) for other in ahead)

        def copies_for(value: Expr) -> Stmt:
            return map_expressions(copies, lambda exprs: substitute(exprs, {var: value}))

        next_copies = when(index.less(var, var.hi), copies_for(index.add(var, 1)))
        pipelined = self.plain_loops([loop], block([Barrier(tuple(staged)), next_copies, body]))
        is_reused = self.is_repeated(loop, itself=False)
        start = [Barrier(tuple(staged))] * is_reused
        return block([*start, copies_for(ZERO), pipelined], tuple(staged))

    def _barrier(self, arrays: Iterable[Array]) -> Stmt:
        buffers = tuple(self.kernel.shared[a] for a in arrays if a in self.kernel.shared)
        return Barrier(buffers) if buffers else NOTHING

    def _read_within(self, geometry: Geometry) -> set[Array]:
        found = set(geometry.plan.definition.inputs)
        for loop in geometry.plan.order:
            found = found.union(*map(self._read_within, self.kernel.computed_at.get(loop, ())))
        return found

    def is_repeated(self, loop: Loop | None, itself: bool = True) -> bool:
        """Whether a thread may pass through the body of `loop` more than once."""
        geometries = {each.plan.stage: each for each in self.kernel.geometries}
        while loop is not None:
            plan, extents = geometries[loop.stage].plan, geometries[loop.stage].extents
            outside = plan.order[: plan.order.index(loop) + itself]
            if any(extents[each] > 1 and each not in plan.bound for each in outside):
                return True
            loop, itself = plan.computed_at, True
        return False
