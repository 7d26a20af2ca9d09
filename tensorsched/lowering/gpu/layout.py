"""The threads of a GPU kernel's block, and the shared memory that its stages have."""

from collections.abc import Mapping, Sequence

from tensorsched.ir import index, make
from tensorsched.ir.expr import TRUE, Buffer, Expr, Read, Var
from tensorsched.ir.stmt import Shared, Staged
from tensorsched.language.definition import Array
from tensorsched.lowering.nest import NestLayout
from tensorsched.lowering.storage import Storage
from tensorsched.schedule.gpu import can_run_ahead
from tensorsched.schedule.regions import Geometry
from tensorsched.schedule.threads import WARP, count_threads


class KernelLayout(NestLayout):
    """A block has as many threads as its widest stage needs, and `thread` counts them."""

    def __init__(self, geometries: Mapping[int, Geometry]) -> None:
        super().__init__(geometries, checked=False)
        self.plans = {n: each.plan for n, each in geometries.items()}
        threads = max(count_threads(each.plan, each.extents) for each in self.geometries)
        if any(p.instruction or any(x.is_reduction for x in p.bound) for p in self.plans.values()):
            threads += -threads % WARP  # Shuffles and tensor cores need whole warps.
        self.thread = Var("thread", threads)
        self.shared: dict[Array, Shared] = {}
        # For a tensor with two buffers, the loop variable whose parity chooses between them.
        self.double_buffered: dict[Array, Var] = {}
        for geometry in self.geometries:
            if (at := geometry.plan.computed_at) and geometry.plan.is_shared:
                self._share(geometry, geometries[at.stage].variables[at])

    def _share(self, geometry: Geometry, step: Var) -> None:
        plan, region = geometry.plan, geometry.region
        shape = tuple(part.extent for part in region)
        unpadded = {a: Buffer(a.name, shape, a.dtype) for a in plan.definition.outputs}
        starts = tuple(part.start for part in region)
        padded = (*shape[:-1], shape[-1] + plan.padding) if shape else ()
        twice = plan.double_buffered and step.extent > 1 and can_run_ahead(plan, self.plans)
        for array in unpadded:
            self.storage[array] = Storage(unpadded, starts, None, TRUE, geometry.enclosing)
            self.shared[array] = Shared(array.name, padded, array.dtype)
            if twice:
                self.shared[array] = Staged(array.name, (2, *padded), array.dtype)
                self.double_buffered[array] = step

    def element(self, array: Array, indices: Sequence[Expr], mask: Expr | None = None) -> Read:
        """Unlike on a CPU, the default mask keeps each index within its own dimension.

        A read that strayed into the next row might race with the thread that writes that row.
        """
        storage = self.storage.get(array)
        buffer, local = storage.locate(array, indices) if storage else (array, tuple(indices))
        if mask is None:
            is_inside = storage and storage.holds(array, indices)
            mask = TRUE if is_inside else make.within(local, buffer.shape)
        step = self.double_buffered.get(array)
        half = () if step is None else (index.mod(step, 2),)
        return Read(self.shared.get(array, buffer), (*half, *local), mask)
