"""Storage for attached stages, with sliding windows and storage folding.

An attached stage's buffer holds only its region. If the stage is stored at a loop further out than
the one at which it is computed, consecutive regions may overlap, and the overlap need not be
computed again. For `C[i] = P[i] + P[i + 2]`, computing and storing `P` at the same loop gives

    for ii in range(32):
      P: float32[3]
      for i in range(3):
        P[i] = A[ii + i] * 2.0
      C[ii] = P[0] + P[2]

Stored further out, the buffer is folded into a ring whose length is a power of two. Each iteration
after the first then computes only the new element:

    P: float32[4]
    for ii in range(32):
      for i in range(3):
        if i - where(ii < 1, 0, 2) >= 0:
          P[(ii + i) % 4 if i - where(ii < 1, 0, 2) >= 0] = A[ii + i] * 2.0
      C[ii] = P[ii % 4] + P[(ii + 2) % 4]

`Geometry.window` says when a region slides.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TypeVar

from tensorsched.ir import index, make
from tensorsched.ir.borders import distance
from tensorsched.ir.bounds import span
from tensorsched.ir.expr import TRUE, ZERO, Buffer, Expr, Var, is_op
from tensorsched.ir.extents import ceil_div, most
from tensorsched.language.definition import Array
from tensorsched.schedule.regions import Geometry

_Item = TypeVar("_Item")

# A last dimension of up to this many elements counts as the channels of a pixel.
MOST_CHANNELS = 4


@dataclass(frozen=True)
class Storage:
    """The buffers of an attached stage, which hold its region."""

    buffers: dict[Array, Buffer]
    starts: tuple[Expr, ...]
    ring: int | None  # The dimension that is folded, so that its index wraps around.
    is_new: Expr  # False where an earlier iteration has computed the current element.
    enclosing: frozenset[Var]  # The variables of the loops outside the stage.
    innermost: int | None = None  # A dimension that the buffers have last, out of its order.

    def locate(self, array: Array, indices: Sequence[Expr]) -> tuple[Buffer, tuple[Expr, ...]]:
        local = [index.sub(x, start) for x, start in zip(indices, self.starts, strict=True)]
        if self.ring is not None:
            local[self.ring] = index.mod(indices[self.ring], self._extents(array)[self.ring])
        return self.buffers[array], _moved_last(local, self.innermost)

    def _extents(self, array: Array) -> list[int]:
        """The buffer's extents, in the order of the tensor's dimensions."""
        extents = list(self.buffers[array].shape)
        if self.innermost is not None:
            extents.insert(self.innermost, extents.pop())
        return extents

    def holds(self, array: Array, indices: Sequence[Expr]) -> bool:
        """Whether `indices` are sure to stay in the buffer, so that the access needs no mask."""
        parts = zip(indices, self.starts, self._extents(array), strict=True)
        for n, (position, start, size) in enumerate(parts):
            local = index.sub(position, start)
            if n != self.ring and make.within([local], [size]) is not TRUE:
                covered = span(position, self.enclosing)
                first = index.sub(covered.start, start)
                if make.within([first], [size - covered.extent + 1]) is not TRUE:
                    found = distance(position, start, self.enclosing)
                    if found.start < 0 or found.stop > index.as_index(size).lo:
                        return False
        return True


def storage_for(geometry: Geometry) -> Storage:
    plan, region = geometry.plan, geometry.region
    shape = [part.extent for part in region]
    ring, is_new = _sliding(geometry)
    if ring is not None:
        shape[ring] = 1 << (shape[ring] - 1).bit_length()
    lanes = geometry.variables[plan.vector_loop] if plan.vector_loop else None
    innermost = _planar_dimension(geometry)
    row = -1 if innermost is None else innermost
    if lanes and shape and (step := index.stride(geometry.values[plan.axes[row]], lanes)):
        # Pad each row to whole vectors, so that rows are aligned and the last store needs no mask.
        width = lanes.extent * (step if step <= MOST_CHANNELS else 0)
        shape[row] = ceil_div(shape[row], width) * width if width else shape[row]
    extents = _moved_last(shape, innermost)
    buffers = {a: Buffer(a.name, extents, a.dtype) for a in plan.definition.outputs}
    starts = tuple(part.start for part in region)
    return Storage(buffers, starts, ring, is_new, geometry.enclosing, innermost)


def _planar_dimension(geometry: Geometry) -> int | None:
    """If the lanes run along the pixels of interleaved channels, the dimension of those pixels.

    The buffer then has a plane for each channel, so that neither side needs shuffles.
    """
    plan, axes = geometry.plan, geometry.plan.definition.axes
    if not plan.definition.is_map or plan.vector_axis not in axes[:-1]:
        return None
    n = axes.index(plan.vector_axis)
    channels = math.prod(most(part.extent) for part in geometry.region[n + 1 :])
    return n if channels <= MOST_CHANNELS else None


def _moved_last(items: Sequence[_Item], n: int | None) -> tuple[_Item, ...]:
    return tuple(items) if n is None else (*items[:n], *items[n + 1 :], items[n])


def _sliding(geometry: Geometry) -> tuple[int | None, Expr]:
    """The `ring` and `is_new` of the stage's storage."""
    if (window := geometry.window) is None:
        return None, TRUE
    first, n = index.less(window.step, 1), window.dimension
    if n is None:
        return None, first
    old_tiles = (geometry.region[n].extent - window.advance) // window.unit
    tile = index.floordiv(geometry.values[geometry.plan.axes[n]], window.unit)
    return n, index.at_most(make.select(first, ZERO, index.as_index(old_tiles)), tile)


def safe_to_read(buffer: Buffer, indices: Sequence[Expr]) -> Expr:
    """A mask that only keeps a read inside the buffer.

    It may let an index stray into another row, since the value of such a read is never used.
    """
    flat = index.flatten(indices, buffer.strides)
    if any(is_op(each, "size_mod") for each in indices):  # A fused loop needs no division so.
        return make.within([flat], [buffer.size])
    return (
        TRUE if make.within([flat], [buffer.size]) is TRUE else make.within(indices, buffer.shape)
    )
