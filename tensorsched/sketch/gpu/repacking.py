"""Copies an operand that tensor cores could only load element by element into a better layout.

Wide copies need rows that are a multiple of 16 bytes long. `ldmatrix` then needs the terms to be
contiguous, or for 16-bit types the lines, if no window shifts them. The copy is a kernel of its
own, which reads each element once where the product reads it many times. That of a constant runs
only at load.
"""

from collections.abc import Sequence

from tensorsched import limits
from tensorsched.language.definition import Array
from tensorsched.language.tensor import Tensor
from tensorsched.lowering.gpu.shared_memory import ALIGNMENT
from tensorsched.sketch.gpu.block_tiles import Side
from tensorsched.sketch.gpu.thread_mapping import (
    can_stage,
    cheap_source,
    map_to_threads,
    schedule_transpose,
)
from tensorsched.sketch.stage_loops import StageLoops, size_of, stride

# These are hand-set estimates of how often each element must be used for a copy to pay: one that
# transposes, and one that only pads rows.
_REUSE_TO_TRANSPOSE, _REUSE_TO_PAD = 64, 512


def repack_operands(loops: StageLoops, sides: Sequence[Side]) -> bool:
    """Whether any operand has got a copy. The loop over an instruction's terms must be the last."""
    terms, is_changed = loops.reducing[-1], False
    for side, other in sides, sides[::-1]:
        read, rank = side.read, len(side.read.indices)
        axes = [n for n, position in enumerate(read.indices) if terms.vars[0] in position.vars]
        if len(axes) != 1 or not can_stage(loops, read):
            continue
        is_shifted = any(dim.vars[0] in read.indices[-1].vars for dim in loops.reducing)
        is_by_lines = read.dtype.bytes > 1 and side.is_contiguous and not is_shifted
        last = rank - 1 if stride(read, terms) == 1 or is_by_lines else axes[0]
        extent = read.buffer.shape[last]
        padded = extent + -extent % (ALIGNMENT // read.dtype.bytes)
        reuse = _REUSE_TO_PAD if last == rank - 1 else _REUSE_TO_TRANSPOSE
        pays = read.buffer in loops.context.constant or size_of(other.dims) >= reuse
        if pays and (last, padded) != (rank - 1, extent) and rank < limits.RANK:
            assert isinstance(read.buffer, Array)
            _repack(loops, read.buffer, last, padded)
            is_changed = True
    return is_changed


def _repack(loops: StageLoops, array: Array, last: int, padded: int) -> None:
    """The copy has the axis `last` at its end, `padded` long. Its first axis has one element."""
    context, source = loops.context, cheap_source(loops, array)
    copy = context.schedule.cache_read(
        Tensor(array),
        scope="global",
        layout=lambda *i: (i[last] // padded, *i[:last], *i[last + 1 :], i[last] % padded),
        readers=[loops.stage],
    )
    if source is not None:
        context.stage(source).inline()
    if array in context.constant:
        context.constant.add(copy._array)
    number = context.schedule[copy]._number
    if not schedule_transpose(StageLoops(context, number)):
        map_to_threads(StageLoops(context, number))
