"""Hopper's bulk tensor copies: one instruction moves a box of a tensor into one swizzled panel.

The limits are those of `cuTensorMapEncodeTiled`. Elements outside the tensor arrive as zeros.
"""

import math

from tensorsched.errors import ScheduleError
from tensorsched.ir import index
from tensorsched.ir.expr import ZERO, Read
from tensorsched.ir.printer import quote
from tensorsched.ir.stmt import BulkView, Command, Stmt, block
from tensorsched.lowering.gpu.layout import KernelLayout
from tensorsched.schedule.gpu import BULK_ALIGNMENT, copied_strides
from tensorsched.schedule.regions import Geometry

_MOST_AXES, _MOST_BOX, _MOST_EXTENT, _MOST_STRIDE_BYTES = 5, 256, 2**31 - 1, 2**40 - 1


def bulk_copies(kernel: KernelLayout, geometry: Geometry, mbarrier: Read) -> tuple[Stmt, int]:
    """The copies that fill a stage's current slot, and how many bytes they bring."""
    definition, region = geometry.plan.definition, geometry.region
    (array,), (source,) = definition.outputs, definition.results
    buffer, strides = kernel.shared[array], copied_strides(definition)
    assert strides is not None and isinstance(source, Read)
    size, last = array.dtype.bytes, len(region) - 1
    box = [*(part.extent for part in region[:-1]), buffer.swizzle_bytes // size]
    # A tensor map lists its axes by rising stride, and the box is stored in that order.
    outer = (n for n in range(last) if array.shape[n] > 1)
    axes = [last, *sorted(outer, key=lambda n: (strides[n], -n))]
    wide = [n for n in axes if box[n] > 1]
    has_gaps = math.prod(box[:-2]) > 1 and buffer.shape[-2] > box[-2]
    problems = {
        f"it has more than {_MOST_AXES} axes": len(axes) > _MOST_AXES,
        f"its region is over {_MOST_BOX} long": max(box) > _MOST_BOX,
        "its tensor is too large": max(array.shape) > _MOST_EXTENT
        or max(strides) * size > _MOST_STRIDE_BYTES,
        "it transposes its region": wide != sorted(wide, reverse=True),
        "the rows of its region do not come in whole eights": has_gaps,
        f"its rows may not start at a multiple of {BULK_ALIGNMENT} bytes": bool(
            index.mod(region[-1].start, BULK_ALIGNMENT // size).hi
        ),
        "its region depends on data": any(part.start.reads for part in region),
    }
    for problem in filter(problems.__getitem__, problems):
        raise ScheduleError(
            f"{quote(array.name)} cannot be a bulk copy, since {problem}. Choose other tiles, or "
            "let threads copy it."
        )
    view = BulkView(*(tuple(each[n] for n in axes) for each in (array.shape, strides, box)))
    whole, copies = Read(source.buffer, (ZERO,) * len(source.buffer.shape)), []
    for column in range(0, region[-1].extent, box[-1]):
        panel = Read(buffer, (kernel.slots[array], *[ZERO] * last, index.as_index(column)))
        corner = [index.add(region[n].start, column * (n == last)) for n in axes]
        copies.append(Command("bulk_copy", (panel, mbarrier, whole, *corner), view))
    return block(copies), len(copies) * math.prod(box) * size
