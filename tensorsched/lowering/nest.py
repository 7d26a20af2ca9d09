"""The stages of one nest: at which loop each is computed, and where its elements are kept."""

from collections.abc import Mapping, Sequence

from tensorsched.ir.expr import TRUE, Expr, Read
from tensorsched.language.definition import Array
from tensorsched.lowering.storage import Storage, safe_to_read, storage_for
from tensorsched.schedule.plan import Loop
from tensorsched.schedule.regions import Geometry


class NestLayout:
    """A root stage and all that is attached to it. `geometries` has them consumers first."""

    def __init__(
        self, geometries: Mapping[int, Geometry], checked: bool, overwrites: bool = False
    ) -> None:
        # Whether an output may be in an input's memory, and so must get each element only once.
        self.overwrites = overwrites
        self.geometries, self.checked = list(geometries.values()), checked
        self.storage: dict[Array, Storage] = {}
        self.computed_at: dict[Loop, list[Geometry]] = {}
        self.stored_at: dict[Loop, list[Array]] = {}
        for geometry in reversed(self.geometries):
            plan, at = geometry.plan, geometry.plan.computed_at
            if at is not None:
                storage = storage_for(geometry)
                self.storage.update(dict.fromkeys(plan.definition.outputs, storage))
                self.computed_at.setdefault(at, []).append(geometry)
                self.stored_at.setdefault(plan.stored_at or at, []).extend(plan.definition.outputs)

    def element(self, array: Array, indices: Sequence[Expr], mask: Expr | None = None) -> Read:
        """Where a tensor's element is kept. The default mask only keeps it inside the buffer."""
        storage = self.storage.get(array)
        buffer, local = storage.locate(array, indices) if storage else (array, tuple(indices))
        if mask is None:
            is_inside = storage and storage.holds(array, indices)
            mask = TRUE if is_inside else safe_to_read(buffer, local)
        return Read(buffer, local, mask)
