"""Random schedules for a GPU: the usual steps, with loops bound and stages shared."""

import math
from functools import partial

from tensorsched import ScheduleError, limits
from tensorsched.ir.stmt import BLOCK_INDICES, THREAD_INDICES
from tensorsched.lowering.gpu.kernel import fit_to_gpu, kernel_for
from tensorsched.lowering.gpu.layout import KernelLayout
from tensorsched.schedule.gpu import copied_strides
from tensorsched.schedule.instruction_set import tensor_cores
from tensorsched.schedule.online import find_softmax
from tensorsched.schedule.products import product_in
from tensorsched.schedule.regions import infer
from tests.fuzz import schedules
from tests.fuzz.schedules import Steps, TooCostly

PRIMITIVES = ("bind", "store_in", "pad_rows", "double_buffer", "online_softmax")
PRIMITIVES += ("pipeline", "swizzle", "bulk_copy")
# Of statements, over all threads, since each runs whatever is not shared out.
MOST_RUNS = 300_000


class BoundSteps(Steps):
    primitives = (*schedules.PRIMITIVES, *PRIMITIVES, "bind", "bind")
    scopes = ("shared", "shared", "local")

    def schedule(self):
        if self.dice.chance(70):
            self._prepare_softmax()
        super().schedule()

    def _prepare_softmax(self):
        """The stages between an attention's sums hide its pattern."""
        stages = self.s.stages
        if any(stage.name.endswith(".weighted") for stage in stages):
            for stage in stages:
                if stage.name.endswith((".reciprocal", ".weighted", ".shift")):
                    self.take("inline", stage, "t.inline()")
            for stage in self.s.stages:
                if stage in self.s.stages:
                    self.take("online_softmax", stage)

    def _odds(self, growing):
        dice = self.dice
        return [
            *[("inline", 15), ("cache_write", 10 * growing), ("rfactor", 8 * growing)],
            *[("cache_read", 35 * growing)] * 2,
            *[("tensorize", 80), ("store_in", 60), ("compute_at", 80), ("store_at", 30)],
            *[(dice.pick(("split", "split", "tile", "fuse", "reorder")), 60) for _ in range(4)],
            *[("bind", 90), ("bind", 75), ("bind", 50), ("reorder", 30), ("vectorize", 40)],
            *[("unroll", 30), ("pad_rows", 30), ("swizzle", 45), ("parallel", 3)],
            *[("double_buffer", 40), ("pipeline", 60), ("bulk_copy", 60)],
        ]

    def _refuse_if_costly(self, primitive):
        """A kernel that does not fit the chip is refused only when it is built."""
        super()._refuse_if_costly(primitive)
        state = self.s._state
        if not any(
            plan.bound or plan.instruction or plan.computed_at for plan in state.plans.values()
        ):
            return
        for root in {state.root_of(stage) for stage in state.plans}:
            try:
                geometries = infer(state, root, partial(fit_to_gpu, target=self.target))
                kernel = KernelLayout(geometries)
                if any(x.is_bulk_copy or x.instruction for x in kernel.plans.values()):
                    kernel_for(geometries, self.target)  # That checks their preconditions.
            except ScheduleError:
                raise TooCostly from None
            private = (
                s.buffers[a].bytes for a, s in kernel.storage.items() if a not in kernel.shared
            )
            shared = sum(buffer.bytes for buffer in kernel.shared.values())
            is_large = sum(private) > limits.THREAD_BYTES / 4 or shared > 48 << 10
            if is_large or _runs(kernel, geometries) > MOST_RUNS:
                raise TooCostly

    def _loops(self, stage, fits=lambda loop: True):
        """A tensor core's three loops must stay as they are."""
        most = len(stage.loops) - 3 * (stage._plan.uses_tensor_cores and not self.wild)
        return [n for n in super()._loops(stage, fits) if n < most]

    def _at(self, primitive, loops):
        """Often at a loop that goes round, where buffers are reused and barriers matter most."""
        plans = self.s._state.plans
        rounds = [x for x in loops if x.is_reduction and x not in plans[x.stage].bound]
        loops = rounds if rounds and self.dice.chance(50) else loops
        return super()._at(primitive, [x for x in loops if self.wild or not _is_in_tile(x, plans)])

    def bind(self, stage):
        dice, plan = self.dice, stage._plan
        free = [*THREAD_INDICES, *(() if plan.computed_at else BLOCK_INDICES[:2])]
        free = [name for name in free if name not in plan.kinds.values()]
        if self.wild:
            free = [*THREAD_INDICES, *BLOCK_INDICES]
        elif not free or (plan.computed_at and not plan.is_shared):
            return None
        name = dice.pick([free[0], *free])
        may_reduce = name == "threadIdx.x" and not plan.uses_tensor_cores

        def fits(loop):
            is_short = name in BLOCK_INDICES or loop.extent <= 256
            is_free = loop._loop not in plan.sequential
            return is_short and is_free and (may_reduce or not loop.is_reduction)

        return self._on_loop(stage, f"t.bind({{}}, {name!r})", fits)

    def compute_at(self, stage):
        is_racy = stage._plan.uses_tensor_cores and stage._plan.scope != "shared"
        return None if is_racy and not self.wild else super().compute_at(stage)

    def store_at(self, stage):
        state = self.s._state
        around = state.enclosing(stage._number)
        bound = [n for n, x in enumerate(around) if x in state.plans[x.stage].bound]
        return super()._at("store_at", around if self.wild else around[max([0, *bound]) : -1])

    def store_in(self, stage):
        scope = self.dice.pick(self.scopes) if self.wild else "shared"
        return f"t.store_in({scope!r})" if self._may_move(stage) else None

    def pad_rows(self, stage):
        fits = self.wild or (stage._plan.is_shared and stage.axes)
        return f"t.pad_rows({self.dice.pick((1, 4, 8, 3))})" if fits else None

    def swizzle(self, stage):
        return "t.swizzle()" if self.wild or (stage._plan.is_shared and stage.axes[1:]) else None

    def bulk_copy(self, stage):
        plan = stage._plan
        fits = plan.is_swizzled and copied_strides(plan.definition)
        return "t.bulk_copy()" if self.wild or fits else None

    def double_buffer(self, stage):
        return self.pipeline(stage) and "t.double_buffer()"

    def pipeline(self, stage):
        plan = stage._plan
        fits = plan.is_shared and not plan.definition.reduction and not stage._state.sources(plan)
        return f"t.pipeline({self.dice.pick((3, 3, 4, 7, 1))})" if self.wild or fits else None

    def online_softmax(self, stage):
        fits = self.wild or find_softmax(self.s._state, stage._number)
        size = self.dice.pick(schedules.FACTORS) if self.dice.chance(65) else ""
        return f"t.online_softmax({size})" if fits else None

    def tensorize(self, stage):
        dice, definition = self.dice, stage._plan.definition
        fitting = [name for name, each in tensor_cores().items() if product_in(definition, each)]
        results = self._loops(stage, lambda loop: not loop.is_reduction)
        terms = self._loops(stage, lambda loop: loop.is_reduction)
        is_private = stage._plan.computed_at and not stage._plan.is_shared
        if not fitting or len(results) < 2 or not terms or is_private:
            return super().tensorize(stage) if self.wild else None
        x, y = dice.shuffled(results[-2:])
        return (
            f"x, y, k = t.loops[{x}], t.loops[{y}], t.loops[{dice.pick(terms)}]; "
            f"both = t.split(x, {dice.pick((16, 16, 11))})[1], t.split(y, 8)[1], "
            f"t.split(k, {dice.pick((16, 16, 5))})[1]; "
            f"{schedules.SINK}; t.tensorize(both[0], {fitting[0]!r})"
        )


def _is_in_tile(loop, plans):
    return plans[loop.stage].uses_tensor_cores and loop in plans[loop.stage].loops[-3:]


def _runs(kernel, geometries):
    def turns(loop):
        """How often a thread passes through a loop's body, in all the blocks."""
        if loop is None:
            return 1
        plan, extents = geometries[loop.stage].plan, geometries[loop.stage].extents
        outside = plan.order[: plan.order.index(loop) + 1]
        own = math.prod(extents[x] for x in outside if x not in plan.bound)
        return own * turns(plan.computed_at)

    root = kernel.geometries[0]
    blocks = math.prod(root.extents[x] for x in root.plan.bound - root.plan.on_threads)
    plans = (each.plan for each in kernel.geometries)
    each = sum(turns(plan.order[-1] if plan.order else plan.computed_at) for plan in plans)
    return blocks * kernel.thread.extent * each
