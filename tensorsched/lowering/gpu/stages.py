"""Lowers one stage of a kernel as each thread runs it, with barriers around shared stages."""

from collections.abc import Iterable, Sequence
from functools import partial

from tensorsched.ir import index, make
from tensorsched.ir.expr import FALSE, ZERO, Const, Expr, Read, Var, is_op
from tensorsched.ir.stmt import NOTHING, Barrier, Command, For, Stmt, Store, block, when
from tensorsched.language.definition import Array, combine
from tensorsched.language.kinds import Reduction, Scan
from tensorsched.lowering.gpu.layout import KernelLayout
from tensorsched.lowering.gpu.pipelines import Pipeline
from tensorsched.lowering.gpu.softmax import Softmax
from tensorsched.lowering.gpu.tensor_cores import CORE_LOOPS, Batch
from tensorsched.lowering.gpu.warps import combine_threads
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
        # For a loop whose iterations end with products in flight, what waits for the last ones.
        self._in_flight: dict[Loop, Stmt] = {}

    def _element_guard(self) -> Expr:
        """A shared stage fills its whole buffer, even past the tensor's end, so that its readers
        need no masks."""
        if self.definition.outputs[0] in self.kernel.fragments:
            return self.in_region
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
        if self.is_private and self.definition.outputs[0] not in self.kernel.fragments:
            return super()._places()
        mask = make.op("and", self.element_guard, self.is_leader)
        return tuple(self.kernel.element(a, self.indices, mask) for a in self.definition.outputs)

    def lowered(self, exprs: Sequence[Expr], active: Expr) -> tuple[Stmt, tuple[Expr, ...]]:
        is_real = make.within(self.indices, self.definition.shape)
        return super().lowered(exprs, make.all_of([active, is_real]))

    def plain_loops(self, loops: Sequence[Loop], body: Stmt) -> Stmt:
        return super().plain_loops([each for each in loops if each not in self.plan.bound], body)

    def _map(self, results: Sequence[Expr]) -> Stmt:
        if self.kernel.zero_filled.isdisjoint(self.definition.outputs):
            return super()._map(results)
        inside = make.within(self.indices, self.definition.shape)
        return super()._map([make.select(inside, x, Const(0, x.dtype)) for x in results])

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
            return self._on_tensor_cores(inner, totals, faults)
        # The innermost unrolled loops get two versions: one with no guard for when all their terms
        # exist, and one with guards for the end of the reduction.
        cut = self._start_of_unrolled(inner)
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

    def _on_tensor_cores(
        self, inner: Sequence[Loop], totals: tuple[Read, ...], faults: Stmt
    ) -> Stmt:
        cut = self._start_of_unrolled(inner[:-CORE_LOOPS])
        batch = Batch(self, self.kernel, inner[cut:-CORE_LOOPS], totals[-1])
        softmax = None
        if batch.product.is_softmax:
            tile = [x for x in inner if not x.is_reduction and x not in self.plan.bound]
            softmax = Softmax(batch, tile, totals)
            step = softmax.step()
        else:
            step, lags = batch.sum_of_products(
                may_lag=cut > 0 and self._only_copies(inner[cut - 1])
            )
            if lags:
                self._in_flight[inner[cut - 1]] = batch.wait()
        step = block([self.plain_loops(inner[cut:], faults), step])
        # A serial loop makes these tests itself. A second branch would end the products' overlap.
        if not (
            cut and inner[cut - 1] in self._in_flight and inner[cut - 1] not in self.plan.kinds
        ):
            step = when(batch.entry, step)
        whole = self.scheduled_loops(inner[:cut], step, batch.guard)
        return softmax.around(whole) if softmax else whole

    def _only_copies(self, loop: Loop) -> bool:
        """Whether a loop over terms runs a pipeline, and computes no other stage."""
        arrays = (x.plan.definition.outputs[0] for x in self.kernel.computed_at.get(loop, ()))
        is_deep = loop.is_reduction and self.kernel.depths.get(loop, 1) > 1
        return is_deep and all(x in self.kernel.slots for x in arrays)

    def _start_of_unrolled(self, loops: Sequence[Loop]) -> int:
        """The place from which all of `loops` become straight code, with no stage attached."""
        cut = len(loops)
        while cut and self._is_unrolled(loops[cut - 1]):
            cut -= 1
        return cut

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
        """Barriers separate the writing of a shared stage from its readers before and after."""
        kernel = self.kernel
        attached = kernel.computed_at.get(loop, [])
        ahead = [g for g in attached if g.plan.definition.outputs[0] in kernel.slots]
        attached = [g for g in attached if g not in ahead]
        steps = []
        if self.is_repeated(loop) and not ahead:
            steps.append(self._barrier(a for g in attached for a in g.plan.definition.outputs))
        unsynchronized: list[Array] = []  # These were written since the last barrier.
        for other in attached:
            if not self._read_within(other).isdisjoint(unsynchronized):
                steps.append(self._publish(unsynchronized))
                unsynchronized = []
            steps.append(self.attached_statement(other))
            unsynchronized += [x for x in other.plan.definition.outputs if x in kernel.shared]
        own = tuple(
            kernel.buffer_of(x) for x in kernel.stored_at.get(loop, ()) if x not in kernel.slots
        )
        body = block([*steps, self._publish(unsynchronized), body], own)
        if not ahead:
            return self.plain_loops([loop], when(test, body))

        var, trips = self.geometry.variables[loop], index.as_index(self.trips[loop])
        if self.plan.kind(loop) == "serial":  # No copy is started for steps that are all skipped.
            trips, test = _shortened(var, trips, test, kernel)

        def repeat(step: Stmt) -> Stmt:
            is_plain = self.plan.kind(loop) != "serial" or not var.hi
            return (
                self.plain_loops([loop], step)
                if is_plain
                else For(var, ZERO, trips, "serial", step)
            )

        counter = var if var.hi and loop not in self.plan.bound else None
        pipeline = Pipeline(kernel, ahead, self.attached_statement, counter, trips)
        is_repeated = self.is_repeated(loop, itself=False)
        return pipeline.statement(when(test, body), repeat, is_repeated, self._in_flight.get(loop))

    def _barrier(self, arrays: Iterable[Array]) -> Stmt:
        buffers = tuple(self.kernel.shared[a] for a in arrays if a in self.kernel.shared)
        return Barrier(buffers) if buffers else NOTHING

    def _publish(self, arrays: Sequence[Array]) -> Stmt:
        """Lets all threads, and the tensor cores, read what some have written to `arrays`."""
        fence = [Command("fence")] * (not self.kernel.read_by_wgmma.isdisjoint(arrays))
        return block([*fence, self._barrier(arrays)])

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


def _shortened(var: Var, trips: Expr, test: Expr, kernel: KernelLayout) -> tuple[Expr, Expr]:
    """Turns the tests that end a loop early into its length. Gives that, and the tests left."""
    left = []
    for part in make.conjuncts(test):
        agreed = kernel.for_any_thread(part)
        step = index.stride(agreed.args[0], var) if is_op(agreed, "nonneg") else None
        if step is not None and step < 0:
            last = index.floordiv(index.sub(agreed.args[0], index.mul(var, step)), -step)
            trips = index.minimum(trips, index.add(last, 1))
        else:
            left.append(part)
    return trips, make.all_of(left)
