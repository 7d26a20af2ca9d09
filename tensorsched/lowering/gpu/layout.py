"""The threads of a GPU kernel's block, and the memory that its stages have."""

from collections.abc import Mapping, Sequence

from tensorsched.errors import ScheduleError
from tensorsched.ir import index, make
from tensorsched.ir.expr import TRUE, ZERO, Buffer, Expr, Read, Var, is_op
from tensorsched.ir.printer import quote
from tensorsched.ir.stmt import Shared, Staged
from tensorsched.language.definition import Array
from tensorsched.lowering.gpu.registers import Fragments
from tensorsched.lowering.gpu.shared_memory import swizzled_shape
from tensorsched.lowering.nest import NestLayout
from tensorsched.lowering.storage import Storage
from tensorsched.schedule.gpu import can_run_ahead
from tensorsched.schedule.plan import Loop, Plan
from tensorsched.schedule.regions import Geometry
from tensorsched.schedule.threads import WARP, count_threads, threads_of


class KernelLayout(NestLayout):
    """A block has as many threads as its widest stage needs, and `thread` counts them."""

    def __init__(self, geometries: Mapping[int, Geometry]) -> None:
        super().__init__(geometries, checked=False)
        self.plans = {n: each.plan for n, each in geometries.items()}
        plans = self.plans.values()
        threads = max(count_threads(each.plan, each.extents) for each in self.geometries)
        if any(p.instruction or any(x.is_reduction for x in p.bound) for p in plans):
            # Shuffles and tensor cores need whole warps.
            threads += -threads % max(threads_of(plan.instruction) for plan in plans)
        self.thread = Var("thread", threads)
        self.thread_vars = {self.thread}.union(
            each.variables[loop] for each in self.geometries for loop in each.plan.on_threads
        )
        self.shared: dict[Array, Shared] = {}
        self.fragments: dict[Array, Fragments] = {}
        # For each pipelined loop, how many slots it has. For each of its tensors, the slot in use.
        self.depths: dict[Loop, int] = {}
        self.slots: dict[Array, Expr] = {}
        for at, attached in self.computed_at.items():
            step = geometries[at.stage].variables[at]
            ahead = [each.plan for each in attached if self._is_asynchronous(each.plan, step)]
            if ahead:
                is_deep = all(can_run_ahead(plan, self.plans) for plan in ahead)
                self.depths[at] = min(max(x.depth for x in ahead), step.extent) if is_deep else 1
                is_looping = at not in self.plans[at.stage].bound
                slot = index.mod(step, self.depths[at]) if is_looping else ZERO
                self.slots |= {array: slot for x in ahead for array in x.definition.outputs}
            for geometry in attached:
                if geometry.plan.is_shared:
                    self._share(geometry, self.depths.get(at, 1))
                elif _warps_of(geometry):
                    self._spread(geometry, geometries[at.stage])
        # What tensor cores read is padded with zeros, which spares them most masks.
        self.zero_filled = {
            array
            for plan in plans
            for array in (plan.definition.inputs if plan.uses_tensor_cores else ())
            if array in self.shared
        }.intersection(
            x for plan in plans if plan.definition.is_map for x in plan.definition.outputs
        )
        self.read_by_wgmma = {
            array
            for plan in plans
            for array in (plan.definition.inputs if threads_of(plan.instruction) > WARP else ())
        }

    def _is_asynchronous(self, plan: Plan, step: Var) -> bool:
        is_deep = plan.depth > 1 and step.extent > 1 and can_run_ahead(plan, self.plans)
        is_global = self.storage.keys().isdisjoint(plan.definition.inputs)
        return is_deep or (plan.is_bulk_copy and is_global)

    def _share(self, geometry: Geometry, depth: int) -> None:
        plan = geometry.plan
        shape = tuple(part.extent for part in geometry.region)
        self._keep_region(geometry)
        for array in plan.definition.outputs:
            padded, panel_bytes = (*shape[:-1], shape[-1] + plan.padding) if shape else (), 0
            if plan.is_swizzled:
                padded, panel_bytes = swizzled_shape(padded, array.dtype)
            self.shared[array] = Shared(array.name, padded, array.dtype, panel_bytes)
            if array in self.slots:
                self.shared[array] = Staged(array.name, (depth, *padded), array.dtype, panel_bytes)

    def _spread(self, geometry: Geometry, host: Geometry) -> None:
        """Gives a stage whose scope is "warp" its fragments. `host` is where it is computed."""
        plan, position = geometry.plan, geometry.position(geometry.values)
        *_, group, pair = (geometry.variables[x] for x in plan.loops if plan.kind(x) == "lane")
        rows, columns = (
            [n for n, axis in enumerate(plan.definition.axes) if lane in position[axis].vars]
            for lane in (group, pair)
        )
        if _warps_of(host) != _warps_of(geometry) or len(rows) != 1 or len(columns) != 1:
            raise ScheduleError(
                f"{quote(plan.name)} cannot stay in a warp's registers. Its rows and its columns "
                "must each run along one axis, and it must be computed inside a stage on tensor "
                'cores with as many rows. Otherwise call store_in("shared").'
            )
        shape = self._keep_region(geometry)
        for x in plan.definition.outputs:
            self.fragments[x] = Fragments(
                x.name, shape, x.dtype, rows[0], columns[0], _warps_of(host)
            )

    def _keep_region(self, geometry: Geometry) -> tuple[int, ...]:
        """Gives the stage a buffer of just its region's shape, with no ring and no other order."""
        shape = tuple(part.extent for part in geometry.region)
        plain = {a: Buffer(a.name, shape, a.dtype) for a in geometry.plan.definition.outputs}
        starts = tuple(part.start for part in geometry.region)
        self.storage |= dict.fromkeys(plain, Storage(plain, starts, None, TRUE, geometry.enclosing))
        return shape

    def buffer_of(self, array: Array) -> Buffer:
        return (
            self.shared.get(array)
            or self.fragments.get(array)
            or self.storage[array].buffers[array]
        )

    def element(self, array: Array, indices: Sequence[Expr], mask: Expr | None = None) -> Read:
        """Unlike on a CPU, the default mask keeps each index within its own dimension.

        A read that strayed into the next row might race with the thread that writes that row.
        """
        storage = self.storage.get(array)
        buffer, local = storage.locate(array, indices) if storage else (array, tuple(indices))
        if mask is None:
            is_inside = array in self.fragments or (storage and storage.holds(array, indices))
            mask = TRUE if is_inside else make.within(local, buffer.shape)
        slot = (self.slots[array],) if array in self.slots else ()
        return Read(self.buffer_of(array) if storage else array, (*slot, *local), mask)

    def for_any_thread(self, test: Expr) -> Expr:
        """A test that all threads agree on, and that holds if `test` does for any of them."""
        parts = [x for x in make.conjuncts(test) if is_op(x, "nonneg") and not x.reads]
        uniform = [x for x in make.conjuncts(test) if x.vars.isdisjoint(self.thread_vars)]
        split = (index.separate(each.args[0], self.thread_vars) for each in parts)
        return make.all_of([*uniform, *(index.nonneg(index.add(x, y.hi)) for x, y in split)])


def _warps_of(geometry: Geometry) -> int:
    """How many warps share each tile of a stage on tensor cores. For any other stage, 0."""
    lanes = [loop for loop in geometry.plan.loops if geometry.plan.kind(loop) == "lane"]
    return geometry.extents[lanes[0]] if lanes else 0
