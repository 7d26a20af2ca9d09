"""Where the elements of each tensor are kept."""

from collections.abc import Sequence
from dataclasses import dataclass

from tensorsched.ir import index, make
from tensorsched.ir.bounds import span
from tensorsched.ir.expr import TRUE, ZERO, Buffer, Expr, Var
from tensorsched.language.definition import Array
from tensorsched.schedule.regions import Geometry


@dataclass(frozen=True)
class Storage:
    """The buffers of an attached stage, which hold its region."""

    buffers: dict[Array, Buffer]
    starts: tuple[Expr, ...]
    ring: int | None  # the dimension that wraps around
    is_new: Expr  # whether the stage's current element is not left from an earlier iteration
    still: frozenset[Var]  # the loops outside the stage

    def locate(self, array: Array, indices: Sequence[Expr]) -> tuple[Buffer, tuple[Expr, ...]]:
        buffer = self.buffers[array]
        return buffer, tuple(
            index.mod(position, buffer.shape[n]) if n == self.ring else index.sub(position, start)
            for n, (position, start) in enumerate(zip(indices, self.starts, strict=True))
        )

    def holds(self, array: Array, indices: Sequence[Expr]) -> bool:
        """Whether `indices` stay in the buffer, where the bounds of their parts would not tell."""
        if self.ring is not None:
            return False
        for position, start, size in zip(
            indices, self.starts, self.buffers[array].shape, strict=True
        ):
            local = index.sub(position, start)
            if local.lo < 0 or local.hi >= size:
                covered = span(position, self.still)
                first = index.sub(covered.start, start)
                if first.lo < 0 or first.hi + covered.extent > size:
                    return False
        return True


def storage_for(geometry: Geometry, step: Var) -> Storage:
    """`step` is the variable of the loop that the stage is computed at."""
    plan, region = geometry.plan, geometry.region
    shape = [part.extent for part in region]
    ring, is_new = _sliding(geometry, step)
    if ring is not None:
        shape[ring] = 1 << (shape[ring] - 1).bit_length()
    lanes = geometry.variables[plan.vector_loop] if plan.vector_loop else None
    if lanes and shape and index.stride(geometry.values[plan.axes[-1]], lanes) == 1:
        # Rows of whole vectors are aligned, and give the last vector room to be stored whole.
        shape[-1] += -shape[-1] % lanes.extent
    buffers = {a: Buffer(a.name, tuple(shape), a.dtype) for a in plan.definition.outputs}
    return Storage(buffers, tuple(part.start for part in region), ring, is_new, geometry.enclosing)


def _sliding(geometry: Geometry, step: Var) -> tuple[int | None, Expr]:
    plan, region = geometry.plan, geometry.region
    if plan.stored_at in (None, plan.computed_at) or step.extent == 1:
        return None, TRUE
    first = index.less(step, 1)
    moving = [n for n, part in enumerate(region) if step in part.start.vars]
    if not moving:
        return None, first
    n = moving[0]
    advance = index.stride(region[n].start, step)
    # A ring along the lanes would break vectors apart.
    across_lanes = n == len(region) - 1 and plan.vector_loop is not None
    if len(moving) > 1 or advance is None or not 0 < advance < region[n].extent or across_lanes:
        return None, TRUE
    kept = make.select(first, ZERO, index.as_index(region[n].extent - advance))
    return n, index.at_most(kept, geometry.values[plan.axes[n]])


def safe_to_read(buffer: Buffer, indices: Sequence[Expr]) -> Expr:
    """A mask for memory's sake alone: a value from the wrong place is never used."""
    flat = index.flatten(indices, buffer.strides)
    return TRUE if flat.lo >= 0 and flat.hi < buffer.size else make.within(indices, buffer.shape)
