"""One stage of a kernel, as each thread runs it, with the barriers around what is shared."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING

from tensorsched.ir import index, make
from tensorsched.ir.expr import FALSE, ZERO, Expr, Read
from tensorsched.ir.stmt import NOTHING, Barrier, Stmt, Store, block, map_expressions, when
from tensorsched.ir.walk import substitute
from tensorsched.language.definition import Array, Reduction, combine
from tensorsched.lowering.gpu.warps import combine_threads, multiply_tiles
from tensorsched.lowering.stages import StageLoops
from tensorsched.schedule.plan import Loop
from tensorsched.schedule.regions import Geometry
from tensorsched.schedule.threads import count_threads, thread_digits

if TYPE_CHECKING:
    from tensorsched.lowering.gpu.kernel import Kernel


class ThreadLoops(StageLoops):
    """A bound loop leaves no statement: `Kernel` gives its variable a value."""

    def __init__(self, kernel: Kernel, geometry: Geometry) -> None:
        super().__init__(kernel, geometry)
        self.kernel, plan = kernel, geometry.plan
        self.is_private = plan.computed_at is not None and not plan.is_shared
        # A scan reads its own results, and an idle thread must not read another's.
        self.exact = self.definition.scan is not None and not self.is_private
        digits = thread_digits(plan, geometry.extents)
        # The loop whose threads combine their totals, and how many of them there are.
        self.team = next((loop for loop in digits if loop.is_reduction), None)
        self.team_size = digits[self.team] if self.team else 1
        self.place_in_team = index.mod(kernel.thread, self.team_size)
        self.leads = index.less(self.place_in_team, 1)

    def _wanted(self) -> Expr:
        """A shared stage fills its buffer even past the tensor's end, so all of it may be read."""
        if self.is_private:
            return super()._wanted()
        is_busy = index.less(self.kernel.thread, count_threads(self.plan, self.geometry.extents))
        return make.op("and", self.in_region if self.plan.is_shared else super()._wanted(), is_busy)

    def _counted(self) -> Expr:
        size = self.geometry.extents[self.team] if self.team else 1
        return make.op("and", super()._counted(), index.less(self.place_in_team, size))

    def _places(self) -> tuple[Read, ...]:
        if self.is_private:
            return super()._places()
        mask = make.op("and", self.wanted, self.leads)
        return tuple(self.kernel.element(a, self.indices, mask) for a in self.definition.outputs)

    def lowered(self, exprs: Sequence[Expr], active: Expr) -> tuple[Stmt, tuple[Expr, ...]]:
        is_real = make.within(self.indices, self.definition.shape)
        return super().lowered(exprs, make.all_of([active, is_real]))

    def bare(self, loops: Sequence[Loop], body: Stmt) -> Stmt:
        return super().bare([each for each in loops if each not in self.plan.bound], body)

    def accumulate(
        self, reduction: Reduction, inner: Sequence[Loop], totals: tuple[Read, ...]
    ) -> Stmt:
        if self.counted is FALSE:
            return NOTHING
        faults, terms = self.lowered(reduction.terms, make.op("and", self.wanted, self.counted))
        if self.plan.instruction:
            return multiply_tiles(self, inner, totals[0], faults)
        # The innermost unrolled loops come twice: for all their terms, and for a ragged end.
        cut = len(inner)
        while cut and self._is_written_out(inner[cut - 1]):
            cut -= 1
        moving = [self.geometry.variables[each] for each in inner[cut:]]
        parts = [index.separate(part.args[0], moving) for part in make.conjuncts(self.counted)]
        whole = make.all_of(index.nonneg(index.add(still, rest.lo)) for still, rest in parts)
        grown = combine(reduction.monoid, totals, terms)
        kept = tuple(make.select(self.counted, *pair) for pair in zip(grown, totals, strict=True))
        full, ragged = (
            self.bare(inner[cut:], block([faults, Store(totals, each)])) for each in (grown, kept)
        )
        if not any(rest.vars for _, rest in parts):
            ragged = NOTHING
        return self.scheduled(inner[:cut], when(whole, full, ragged), self.counted)

    def _is_written_out(self, loop: Loop) -> bool:
        is_flat = self.plan.kind(loop) in ("unrolled", "vectorized")
        holds = loop in self.kernel.computed_at or loop in self.kernel.stored_at
        return not holds and (is_flat or self.geometry.extents[loop] == 1)

    def gather_totals(
        self, reduction: Reduction, tile: Sequence[Loop], totals: tuple[Read, ...]
    ) -> Stmt:
        return combine_threads(self, reduction, tile, totals)

    def around(self, loop: Loop, body: Stmt, test: Expr) -> Stmt:
        """A shared stage is written after its last readers end, and before the next start."""
        kernel, turn = self.kernel, self.geometry.variables[loop]
        guests = kernel.computed_at.get(loop, [])
        ahead = [g for g in guests if g.plan.definition.outputs[0] in kernel.turns]
        guests = [g for g in guests if g not in ahead]
        steps = []
        if self.comes_again(loop) and not ahead:
            steps.append(self._barrier(a for g in guests for a in g.plan.definition.outputs))
        unseen: list[Array] = []  # written since the last barrier
        for guest in guests:
            if not self._read_within(guest).isdisjoint(unseen):
                steps.append(self._barrier(unseen))
                unseen = []
            steps.append(kernel.loops_of(guest).statement())
            unseen += [array for array in guest.plan.definition.outputs if array in kernel.shared]
        stored = kernel.stored_at.get(loop, ())
        own = [kernel.shared.get(a) or kernel.storage[a].buffers[a] for a in stored]
        staged = [kernel.shared[a] for g in ahead for a in g.plan.definition.outputs]
        inside = tuple(buffer for buffer in own if buffer not in staged)
        body = when(test, block([*steps, self._barrier(unseen), body], inside))
        if not ahead:
            return self.bare([loop], body)

        copies = block(kernel.loops_of(guest).statement() for guest in ahead)

        def copies_for(value: Expr) -> Stmt:
            return map_expressions(copies, lambda exprs: substitute(exprs, {turn: value}))

        early = when(index.less(turn, turn.hi), copies_for(index.add(turn, 1)))
        turns = self.bare([loop], block([Barrier(tuple(staged)), early, body]))
        is_reused = self.comes_again(loop, itself=False)
        start = [Barrier(tuple(staged))] * is_reused
        return block([*start, copies_for(ZERO), turns], tuple(staged))

    def _barrier(self, arrays: Iterable[Array]) -> Stmt:
        buffers = tuple(self.kernel.shared[a] for a in arrays if a in self.kernel.shared)
        return Barrier(buffers) if buffers else NOTHING

    def _read_within(self, geometry: Geometry) -> set[Array]:
        found = set(geometry.plan.definition.inputs)
        for loop in geometry.plan.order:
            found = found.union(*map(self._read_within, self.kernel.computed_at.get(loop, ())))
        return found

    def comes_again(self, loop: Loop | None, itself: bool = True) -> bool:
        """Whether a thread may pass through the body of `loop` more than once."""
        geometries = {each.plan.stage: each for each in self.kernel.geometries}
        while loop is not None:
            plan, extents = geometries[loop.stage].plan, geometries[loop.stage].extents
            outside = plan.order[: plan.order.index(loop) + itself]
            if any(extents[each] > 1 and each not in plan.bound for each in outside):
                return True
            loop, itself = plan.computed_at, True
        return False
