"""Schedules maps and stencils: stages with no reduction that read in the order that they write.

A map is vectorized along its last axis, a few vectors at a time, and its outer loops become the
threads' tasks. A stencil also unrolls a few rows, which then share their loads.

A short last axis, such as the channels of an interleaved image, would leave most lanes idle. If all
channels are treated alike, it is fused with the axis before it. Otherwise the lanes run along the
pixels, and the channels are unrolled, so that code generation can shuffle them into place:

    for x in range(2560):              for xo in range(160):
      for c in range(3):                 for c in unrolled(3):
        out[x, c] = ...                    for xi in vectorized(16):
                                             out[x, c] = ...

An upsampled row, which reads at `x // 2`, is treated as if it had two channels.
"""

import math
from collections import Counter

from tensorsched.ir import index
from tensorsched.ir.borders import interior
from tensorsched.ir.expr import Expr, Read, Var, is_op
from tensorsched.ir.walk import postorder, reads_in, substitute
from tensorsched.language.definition import Array, Definition
from tensorsched.language.tensor import Tensor
from tensorsched.lowering import costs
from tensorsched.lowering.storage import MOST_CHANNELS
from tensorsched.sketch.stage_loops import Dim, StageLoops, size_of, stride, stride_in, varies_with
from tensorsched.sketch.streaming import MOST_OPEN_LINES, maybe_stream, streaming_pays

# These are hand-set estimates.
_TASKS_PER_THREAD = 16
# A row of fewer vectors than this loses a noticeable share of its lanes in its last vector.
_SHORT_ROW_VECTORS = 16
# How many vectors an iteration computes by default, and at most, over all its unrolled rows.
_USUAL_VECTORS, _MAX_VECTORS = 4, 8
_STENCIL_ROWS = 4
# A stage that reads one tensor in this many places is a stencil.
_STENCIL_READS = 4
# A row of this many vectors is not worth fusing with the next if there is a border between rows.
_BORDERED_ROW_VECTORS = 3
# The most loads that an iteration may have, before those of neighbouring rows are shared.
_UNROLLED_LOADS = 128
# Counted in the same way, a stencil's tile may have this many loads for each vector register.
_LOADS_PER_REGISTER = 2
# Unrolling makes no difference to a stage that is smaller or lighter, so it gets no knob.
_MIN_TUNED_ELEMENTS, _MIN_TUNED_OPERATIONS = 1024, 4
# With this many operations for each element, a stage is slow enough to hide a prefetch.
_PREFETCH_OPERATIONS = 12
# Without AVX-512's permutes, so many shuffled loads cost more than a planar buffer saves.
_MANY_SHUFFLES = 8
# The tuner may try the other axis for the lanes if its estimate is within this factor.
_LANES_TOLERANCE = 2


def schedule_map(loops: StageLoops, threads: int) -> None:
    dims, phases, period = _with_lanes_last(loops)
    planes, budget = _planes(loops, dims[:-1], size_of(phases)), _most_copies(loops, dims[-1])
    dims, copies = [dim for dim in dims if dim not in planes], size_of([*planes, *phases]) * period
    if len(dims) > 1 and _shares_columns(loops, dims[-2], dims[-1]):
        budget = _most_copies(loops, dims[-1], across=dims[-2])
    # A streamed result is best written a cache line at a time, which takes this many vectors.
    vector_bytes = loops.lanes * period * size_of(phases) * loops.definition.outputs[0].dtype.bytes
    line = costs.ceil_div(costs.CACHE_LINE, vector_bytes) if streaming_pays(loops) else 1
    rows = _stencil_rows(loops, dims[-2], dims[-1], budget // copies, line) if len(dims) > 1 else 1
    most = max(min(budget, _MAX_VECTORS) // (rows * copies), 1)
    width = loops.lanes * period * _vectors(loops, dims[-1], most, rows)
    if rows > 1:
        dims[-2], row = loops.split(dims[-2], rows)
        planes.append(row)
    if threads > 1:
        tasks, dims = loops.strip_mine(dims, size_of(dims) // (threads * _tasks(loops)), width)
        loops.place_tasks(tasks, threads)
    chunks, vector = loops.split(dims.pop(), width)
    outer = [*dims, chunks]
    may_swap = rows > 1 and dims and min(dims[-1].extent, chunks.extent) > 1 and not loops.sliding
    if may_swap and loops.knob("order", ["rows", "columns"], "rows") == "columns":
        outer[-2:] = chunks, dims[-1]
    loops.place_inner([*outer, *planes, *phases, vector])
    for each in (*planes, *phases):
        loops.stage.unroll(each.axis)
    loops.stage.vectorize(vector.axis)
    maybe_stream(loops, default=line == 1 or size_of(planes) <= MOST_OPEN_LINES)
    if not loops.is_root and not loops.is_in_a_pipeline:
        _prefetch_next_piece(loops, chunks, size_of(dims))


def _planes(loops: StageLoops, outer: list[Dim], copies: int) -> list[Dim]:
    """The short outer loop to unroll, if any, in a statement that has so many copies already."""
    for dim in reversed(outer):
        if _shares_reads(loops, dim) and dim.extent * copies <= loops.max_unroll:
            return [dim] if loops.knob("planes", [False, True], True) else []
    return []


def _most_copies(loops: StageLoops, lanes: Dim, across: Dim | None = None) -> int:
    """Unrolling gains little in a stage that waits for shuffles or gathers, and compiles slowly.

    Copies `across` a loop repeat only the reads that change along it.
    """
    reads = [read for read in loops.reads if across is None or varies_with(read, across)]
    loads = sum(load_cost(read, lanes.vars[-1], loops.lanes) for read in reads)
    return max(min(loops.max_unroll, _UNROLLED_LOADS // max(loads, 1)), 1)


def _tasks(loops: StageLoops) -> int:
    """How many tasks each thread gets."""
    is_large = loops.definition.outputs[0].bytes > loops.target.l2_bytes
    options = [1, 4, _TASKS_PER_THREAD, 64] if is_large else []
    return loops.knob("tasks", options, _TASKS_PER_THREAD)


def _with_lanes_last(loops: StageLoops) -> tuple[list[Dim], list[Dim], int]:
    """The loops, and the one to unroll within a pixel, if any.

    The number says after how many vectors the lanes hold the same channels again.
    """
    *dims, last = loops.spatial
    if dims and last.extent <= MOST_CHANNELS < dims[-1].extent and not loops.stretches(last):
        pixels, channels = dims.pop(), last
        if not loops.is_planar and _are_alike(loops.definition, pixels.vars[0], channels.vars[0]):
            last = loops.fuse([pixels, channels])
            if any(varies_with(x, channels) and not varies_with(x, pixels) for x in loops.reads):
                return [*dims, last], [], channels.extent // math.gcd(channels.extent, loops.lanes)
        elif _along_pixels(loops, pixels, channels):
            return [*dims, pixels], [channels], 1
        else:
            dims.append(pixels)
    elif (period := _period(loops, last)) > 1 and loops.knob("phases", [False, True], True):
        last, phase = loops.split(last, period)
        return [*dims, last], [phase], 1
    # Short rows that would leave lanes idle are fused, if every read is contiguous across them.
    while dims and loops.gains_by_fusing(last) and loops.is_contiguous(dims[-1], last):
        if last.extent >= _SHORT_ROW_VECTORS * loops.lanes and not loops.stretches(last):
            break
        if last.extent >= _BORDERED_ROW_VECTORS * loops.lanes and loops.has_border_along(dims[-1]):
            break
        last = loops.fuse([dims.pop(), last])
    return [*dims, last], [], 1


def is_stencil(stage: Definition) -> bool:
    reads = Counter(read.buffer for read in reads_in(stage.results))
    return max(reads.values(), default=0) >= _STENCIL_READS


def can_join_channels(stage: Definition) -> bool:
    """Whether the stage's last two axes would be fused, if the last one is short."""
    axes = [axis for axis in stage.axes if axis.extent > 1]
    if len(axes) < 2 or axes[-1].extent > MOST_CHANNELS:
        return True
    return stage.is_map and _are_alike(stage, *axes[-2:])


def _are_alike(stage: Definition, pixel: Var, channel: Var) -> bool:
    """Whether each read runs through the channels as the stage does, or ignores the pixel."""
    if any(channel in x.args[0].vars for x in postorder(stage.results) if costs.is_guard(x)):
        return False
    for read in reads_in(stage.results):
        step = stride_in(read, channel)
        if pixel in read.vars and (not step or stride_in(read, pixel) != step * channel.extent):
            return False
    return True


def _along_pixels(loops: StageLoops, pixels: Dim, channels: Dim) -> bool:
    """Whether to run the lanes along the pixels, which makes some reads shuffles or gathers."""

    def cost(dim: Dim) -> float:
        # In a planar pipeline, the pixels of a local buffer lie side by side.
        planar = loops.local if loops.is_planar else ()
        loads = sum(
            1 if read.buffer in planar else load_cost(read, dim.vars[-1], loops.lanes)
            for read in loops.reads
        )
        store = 1 if dim is channels else 2
        return (loads + costs.arithmetic(loops.exprs) + store) / min(dim.extent, loops.lanes)

    ratio = cost(pixels) / cost(channels)
    if _leaves_shuffles_to_its_readers(loops, pixels, channels):
        ratio = 1
    if not 1 / _LANES_TOLERANCE < ratio < _LANES_TOLERANCE:
        return ratio < 1
    return (
        loops.knob("lanes", ["pixels", "channels"], "pixels" if ratio < 1 else "channels")
        == "pixels"
    )


def _leaves_shuffles_to_its_readers(loops: StageLoops, pixels: Dim, channels: Dim) -> bool:
    """Whether a long filter over an interleaved input should keep its result interleaved too."""
    reads = [read for read in loops.reads if varies_with(read, pixels)]
    if loops.target.has("avx512vbmi") or any(read.buffer in loops.local for read in reads):
        return False
    is_alike = _are_alike(loops.definition, pixels.vars[0], channels.vars[0])
    return is_alike and len(reads) >= _MANY_SHUFFLES and loops.is_contiguous(pixels, channels)


def load_cost(read: Read, lane: Var, lanes: int) -> int:
    """In plain loads. A short stride takes a load and a shuffle for each vector that it spans."""
    step = stride_in(read, lane)
    if step is None:
        flat = index.flatten(read.indices, read.buffer.strides)
        return lanes if index.separate(flat, [lane])[1].reads else 2
    return 1 if step in (0, 1) else min(abs(step) + 1, lanes)


def _period(loops: StageLoops, dim: Dim) -> int:
    """The small number that the stage divides the loop's index by, or else 1."""
    divisors = {
        node.args[1].lo
        for node in postorder(loops.exprs)
        if is_op(node, "floordiv", "mod") and _is_divided(node, dim.vars[-1])
    }
    period = math.lcm(*divisors)
    is_long = dim.extent >= period * loops.lanes and loops.max_unroll >= period
    return period if period <= MOST_CHANNELS and is_long else 1


def _is_divided(node: Expr, var: Var) -> bool:
    return node.dtype is var.dtype and bool(index.stride(interior(node.args[0]), var))


def _shares_reads(loops: StageLoops, dim: Dim) -> bool:
    """Whether the planes along a short outer loop read the same pixels, or are tested for."""
    if dim.extent > MOST_CHANNELS or dim.vars[0].extent > MOST_CHANNELS or loops.stretches(dim):
        return False
    last = loops.spatial[-1]
    for read in (each for each in loops.reads if varies_with(each, last)):
        step, along = stride(read, dim), stride(read, last)
        if step == 0 or (step and along and abs(step) < abs(along)):
            return True
    guards = filter(costs.is_guard, postorder(loops.exprs))
    return any(dim.vars[0] in each.args[0].vars for each in guards)


def _stencil_rows(loops: StageLoops, dim: Dim, lanes: Dim, most: int, line: int) -> int:
    """How many rows to unroll: more than one only if neighbouring rows share loads or indices."""
    row, plain = (
        dim.vars[-1],
        [x for x in map(_in_the_interior, loops.reads) if varies_with(x, dim)],
    )
    is_upsampled = any(
        is_op(x, "floordiv", "mod") and _is_divided(x, row) for x in postorder(loops.exprs)
    )
    shares_loads = not set(plain).isdisjoint(substitute(plain, {row: index.add(row, 1)}))
    if not (shares_loads or is_upsampled or _shares_columns(loops, dim, lanes)):
        return 1
    step = loops.sliding[1] if loops.sliding and loops.sliding[0] is row else 0
    options = [n for n in (1, 2, 4, 8) if n <= min(max(most, 1), dim.extent) and step % n == 0]
    default = max(n for n in options if n <= _STENCIL_ROWS)
    if _usual_vectors(loops, lanes, max(min(most, _MAX_VECTORS) // default, 1), default) < line:
        default = min(default, MOST_OPEN_LINES)
    return loops.knob("rows", options, default)


def _shares_columns(loops: StageLoops, rows: Dim, lanes: Dim) -> bool:
    """Whether all rows gather from the same computed columns, as in a resize."""
    indices = (x for read in loops.reads if varies_with(read, rows) for x in read.indices)
    return any(is_op(x, "clamp") and x.vars and x.vars.issubset(lanes.vars) for x in indices)


def _in_the_interior(read: Read) -> Read:
    return Read(read.buffer, tuple(map(interior, read.indices)))


def _usual_vectors(loops: StageLoops, dim: Dim, most: int, rows: int) -> int:
    vectors, default = costs.ceil_div(dim.extent, loops.lanes), min(most, _USUAL_VECTORS)
    if rows > 1:  # The loads that the rows share stay in registers, or else are spilled.
        room = _LOADS_PER_REGISTER * loops.target.vector_registers
        loads = rows * max(sum(varies_with(read, dim) for read in loops.reads), 1)
        default = min(default, costs.floor_power_of_two(room / loads))
    if loops.has_border_along(dim):  # The first and the last iteration of a row are slower.
        default = min(default, costs.floor_power_of_two(vectors / _SHORT_ROW_VECTORS))
    return default


def _vectors(loops: StageLoops, dim: Dim, most: int, rows: int) -> int:
    """How many vectors one iteration of the innermost loop computes."""
    vectors = costs.ceil_div(dim.extent, loops.lanes)
    default = _usual_vectors(loops, dim, most, rows)
    if vectors <= default:
        return vectors
    is_small = loops.definition.outputs[0].size < _MIN_TUNED_ELEMENTS
    if is_small or costs.operations_per_point(loops.definition) < _MIN_TUNED_OPERATIONS:
        return default
    return loops.knob("vectors", [n for n in (1, 2, 4, 8) if n <= most], default)


def _prefetch_next_piece(loops: StageLoops, chunks: Dim, rows: int) -> None:
    """In a group, let a stage with much arithmetic prefetch the input of the next piece.

    The stages of a group run one after another, so memory would otherwise be idle meanwhile.
    """
    if costs.arithmetic(loops.exprs) < _PREFETCH_OPERATIONS or chunks.extent == 1:
        return
    for read in loops.reads:
        is_large = read.buffer.bytes > loops.target.l2_bytes and read.buffer not in loops.local
        is_gather = any(x.reads for x in read.indices)
        is_contiguous = not is_gather and stride(read, chunks) == 1
        if is_large and is_contiguous and isinstance(read.buffer, Array):
            if loops.knob("prefetch", [False, True], True):
                loops.stage.prefetch(Tensor(read.buffer), chunks.axis, rows * chunks.extent)
            return
