"""Schedules scans. A user's step need not be associative, so the steps always stay in order.

The lanes therefore run along another axis. If the scan goes down the columns, that is the last one,
and a task takes a strip of them. If it goes along the rows, each lane takes a row. The steps are
then unrolled, so that code generation moves whole blocks and transposes them in registers:

    for i in range(512):                   for io in parallel(64):
      for j in range(1024):                  for jo in range(128):
        y[i, j] = y[i, j - 1] + x[i, j]        for ji in unrolled(8):
                                                 for ii in vectorized(8):
                                                   y[i, j] = y[i, j - 1] + x[i, j]

A scan with a single row runs one element at a time. So do rows that a size makes very short.
"""

import math

from tensorsched.ir.expr import Read
from tensorsched.ir.walk import postorder
from tensorsched.language.definition import Definition
from tensorsched.lowering import costs
from tensorsched.lowering.storage import MOST_CHANNELS
from tensorsched.lowering.vectors import lanes_for
from tensorsched.sketch.stage_loops import Dim, StageLoops, size_of, stride
from tensorsched.sketch.streaming import maybe_stream
from tensorsched.target import Target

# These are hand-set estimates.
_VECTORS = 4
# A scan reads its previous step back, so a task's elements must fit in L1 at this many bytes each.
_BYTES_PER_ELEMENT = 16
# Threads that share rows in shorter strips than this are faster with strips of one tile, whose
# state stays in registers. That was measured on a Zen 3.
_LONG_STRIP_BYTES = 2048
# Each step waits for the one before, so a tile takes this many rows for each operation that the
# state passes through. On a Zen 5 that is about as fast as the L3 cache delivers them.
_ROWS_PER_OPERATION = 8
_MIN_ROWS, _MAX_ROWS, _MAX_VECTORS = 4, 32, 2
# Rows that lie a multiple of this far apart share a set of the L1 cache, which has about so many
# ways. A tile with more rows is slower, unless its steps take many operations.
_CACHE_WAY_BYTES, _CACHE_WAYS, _MANY_OPERATIONS = 4096, 8, 4
# The most steps that are unrolled: a cache line of float32, or a 16-byte block of bytes.
_MAX_STEPS = 16


def schedule_scan(loops: StageLoops, threads: int) -> None:
    along = loops.definition.scan_var
    others = [dim for dim in loops.spatial if dim.vars[0] is not along]
    steps = [dim for dim in loops.spatial if dim.vars[0] is along]
    at = loops.spatial.index(steps[0]) if steps else 0
    if not others or (at == len(others) and _is_all_edge(loops, steps[0])):
        loops.place_tasks(others, threads)
        loops.place_inner(steps)
    elif at and _are_channels(loops, others[at:]):
        _along_rows(loops, others[:at], steps[0], others[at:], threads)
    elif steps and any(stride(read, steps[0]) in (1, -1) for read in _by_column(loops)):
        _along_rows(loops, others, steps[0], [], threads)
    else:
        _down_columns(loops, others, steps, threads)


def _is_all_edge(loops: StageLoops, steps: Dim) -> bool:
    """Whether a size makes the rows shorter than a block, and the step cannot repay gathers."""
    is_short = not loops.context.symbolic.isdisjoint(steps.vars) and steps.extent < _MAX_STEPS
    return is_short and costs.arithmetic(loops.exprs) < _MANY_OPERATIONS


def _are_channels(loops: StageLoops, dims: list[Dim]) -> bool:
    is_fixed = all(loops.context.symbolic.isdisjoint(dim.vars) for dim in dims)
    return is_fixed and size_of(dims) <= min(MOST_CHANNELS, loops.max_unroll)


def _by_column(loops: StageLoops) -> list[Read]:
    """The reads that would be gathers if the lanes ran along the last axis."""
    return [read for read in loops.reads if stride(read, loops.spatial[-1]) not in (0, 1, -1)]


def tile_rows(definition: Definition, target: Target) -> int:
    """How many rows a stage takes at once, if it is a scan along them. Otherwise 1."""
    at = definition.kind.scan_axis
    if at is None or math.prod(definition.shape[at + 1 :]) > MOST_CHANNELS:
        return 1
    return _usual_rows(definition, target)


def _usual_rows(definition: Definition, target: Target) -> int:
    """Enough rows to hide the latency of a step, and half a vector at least."""
    state, lanes, output = (
        set(definition.kind.state),
        lanes_for(definition, target),
        definition.outputs[0],
    )
    waiting = [x for x in postorder(definition.results) if not state.isdisjoint(x.vars)]
    early = [arg for x in waiting for arg in x.args if state.isdisjoint(arg.vars)]
    operations = costs.arithmetic(waiting) - costs.arithmetic(early)
    rows = costs.floor_power_of_two(_ROWS_PER_OPERATION * operations)
    row_bytes = math.prod(output.shape[definition.kind.scan_axis :]) * output.dtype.bytes
    if row_bytes % _CACHE_WAY_BYTES == 0 and operations < _MANY_OPERATIONS:
        rows = _CACHE_WAYS
    return min(max(rows, lanes // 2, _ROWS_PER_OPERATION), _MAX_VECTORS * lanes, _MAX_ROWS)


def is_one_row(definition: Definition) -> bool:
    """Whether a stage is a scan with no other axis for its lanes."""
    along = definition.scan_var
    return along is not None and all(x is along or x.extent == 1 for x in definition.axes)


def _down_columns(loops: StageLoops, others: list[Dim], steps: list[Dim], threads: int) -> None:
    width = loops.lanes * min(loops.max_unroll, _VECTORS)
    fitting = loops.target.l1_bytes // _BYTES_PER_ELEMENT
    piece = min(others[-1].extent, size_of(others) // threads, fitting)
    if size_of(others[:-1]) < threads:  # The strips of a row must then divide among the threads.
        strips = costs.ceil_div(costs.ceil_div(others[-1].extent, max(piece, 1)), threads) * threads
        piece = costs.ceil_div(others[-1].extent, strips * width) * width
        is_short = piece * loops.definition.outputs[0].dtype.bytes < _LONG_STRIP_BYTES
        if threads > 1 and piece > width and loops.knob("narrow", [False, True], is_short):
            piece = width
    tasks, inside = loops.strip_mine(others, piece, width)
    loops.place_tasks(tasks, threads)
    chunks, vector = loops.split(inside.pop(), width)
    loops.place_inner([*inside, *steps, chunks, vector])
    loops.stage.vectorize(vector.axis)


def _along_rows(
    loops: StageLoops, rows: list[Dim], steps: Dim, channels: list[Dim], threads: int
) -> None:
    """Each lane takes one of the `rows`. The `channels` lie side by side in each step."""
    height = _usual_rows(loops.definition, loops.target)
    *outer, last = rows
    while outer and loops.is_root and last.extent % height and loops.is_contiguous(outer[-1], last):
        last = loops.fuse([outer.pop(), last])
    while height > _MIN_ROWS and size_of([*outer, last]) <= height * threads // 2:
        height //= 2
    height = loops.knob("rows", costs.around(height, _MIN_ROWS, 2 * _MAX_ROWS, 2), height)
    tiles, vector = loops.split(last, height)
    vectors = costs.ceil_div(vector.extent, loops.lanes) * size_of(channels)
    width = min(loops.lanes, _MAX_STEPS, costs.floor_power_of_two(loops.max_unroll / vectors))
    width = loops.knob("unroll", costs.around(width, 1, width, 2), width)
    blocks, block = loops.split(steps, width)
    loops.place_tasks([*outer, tiles], threads)
    loops.place_inner([blocks, block, *channels, vector])
    for each in block, *channels:
        loops.stage.unroll(each.axis)
    loops.stage.vectorize(vector.axis)
    # The rows lie far apart, so streaming pays only if one store fills a cache line.
    if min(width, vector.extent) * loops.definition.outputs[0].dtype.bytes >= costs.CACHE_LINE:
        maybe_stream(loops, default=True)
