"""Schedules updates: writes into part of a tensor, scatters and histograms.

The loops in which writes cannot collide are treated as a map's are: the one along the output's rows
is vectorized, and outer ones become the threads' tasks. The others stay serial and in order. If
only such loops are long, and the update has a combiner, each thread gets partial results:

    for i in range(1048576):           for io in parallel(2):
      H[x[i]] += 1                       for ii in range(524288):
                                           H.partial[io, x[io * 524288 + ii]] += 1
                                       H[j] += sum over io of H.partial[io, j]

An update that cannot be vectorized takes its costly operands from stages that can be, a chunk at a
time. A large scatter that overwrites runs on one thread.
"""

from tensorsched.ir import index
from tensorsched.ir.expr import Var
from tensorsched.language.definition import Definition
from tensorsched.language.overlaps import colliding_axes
from tensorsched.lowering import costs
from tensorsched.lowering.vectors import lanes_for
from tensorsched.sketch.context import Context
from tensorsched.sketch.elementwise import schedule_elementwise
from tensorsched.sketch.stage_loops import StageLoops, size_of

# These are hand-set estimates.
_TASKS_PER_THREAD, _VECTORS = 8, 4
# Partial results must be filled and combined, so each needs this many points for each element.
_POINTS_PER_ELEMENT = 2
# Threads may share out a row only in pieces of this many bytes, since each then visits every row.
_LEAST_PIECE_BYTES = 1024
# The points for which an attached operand is computed at a time. They stay in the L1 cache.
_CHUNK = 1024


def vector_axis(stage: Definition) -> Var | None:
    """The axis along which an update writes neighbouring elements, with no collisions."""
    assert stage.update is not None
    flat = index.flatten(stage.update.target, stage.update.base.strides)
    apart = (axis for axis in stage.axes if axis.hi and axis not in colliding_axes(stage))
    return next((axis for axis in apart if index.stride(flat, axis) == 1), None)


def _cycles(context: Context, stage: Definition) -> float:
    lanes = lanes_for(stage, context.target) if vector_axis(stage) else 1
    return costs.cycles(stage, lanes)


def split_update(context: Context, number: int) -> int | None:
    """Give each thread partial results if that pays, and then give the update that makes them."""
    stage, threads = context.definition(number), context.target.threads
    assert stage.update is not None
    colliding, along = colliding_axes(stage), vector_axis(stage)
    others = [axis for axis in stage.axes if axis not in colliding and axis is not along]
    longest = max(colliding, key=lambda axis: axis.extent, default=None)
    if threads == 1 or not stage.update.monoid or longest is None or longest.extent < threads:
        return None
    if any(axis.extent >= threads for axis in others):
        return None
    repays = costs.points(stage) >= _POINTS_PER_ELEMENT * threads * stage.update.base.size
    if not repays or _cycles(context, stage) < 2 * costs.PARALLEL_CYCLES:
        return None
    # At other sizes the base may dwarf the points, and partial results would cost far more.
    if not context.symbolic.isdisjoint(context.definition(context.producers(number)[0]).axes):
        return None
    if not context.knob(number, "partial_results", [False, True], True):
        return None
    handle = context.stage(number)
    parts, _ = handle.split(handle.axes[stage.axes.index(longest)], parts=threads)
    if parts is not handle.loops[0]:
        handle.reorder(parts, *(each for each in handle.loops if each != parts))
    partial = context.schedule[context.schedule.rfactor(handle, parts)]._number
    for kind in context.symbolic, context.stretchy:
        if not kind.isdisjoint(stage.axes):
            kind.update(context.definition(partial).axes[1:])
    return partial


def schedule_update(loops: StageLoops) -> None:
    stage, context = loops.definition, loops.context
    colliding, axis = colliding_axes(stage), vector_axis(stage)
    threads = loops.choose_threads(_cycles(context, stage))
    along = next((dim for dim in loops.spatial if dim.vars[0] is axis), None)
    apart = [dim for dim in loops.spatial if dim is not along and dim.vars[0] not in colliding]
    width = loops.lanes * min(_VECTORS, loops.max_unroll)
    inside = list(loops.spatial)
    if threads > 1:
        cut, least = list(apart), 1
        if along and size_of(apart) < threads:
            cut, least = [*apart, along], _LEAST_PIECE_BYTES // stage.outputs[0].dtype.bytes
        size = max(size_of(cut) // (threads * (1 if colliding else _TASKS_PER_THREAD)), least)
        tasks, rest = loops.strip_mine(cut, size, width if along in cut else 1)
        loops.place_tasks(tasks, threads)
        loops.keep_inner_parts(cut, rest)
        inside = loops.spatial
    if along := next((dim for dim in inside if dim.vars[0] is axis), None):
        chunks, vector = loops.split(along, width)
        loops.place_inner([*(dim for dim in inside if dim is not along), chunks, vector])
        loops.stage.vectorize(vector.axis)
        return
    operands = [x for x in loops.private_producers() if _is_read_along(loops, x)]
    if not operands or not inside:
        loops.place_inner(inside)
        return
    outer, inner = loops.strip_mine(inside, _CHUNK)
    if not outer:
        once, inner[0] = loops.split(inner[0], max(inner[0].extent, _CHUNK))
        outer = [once]
    loops.place_inner([*outer, *inner])
    for number in operands:
        context.stage(number).compute_at(loops.stage, outer[-1].axis)
        schedule_elementwise(StageLoops(context, number))


def _is_read_along(loops: StageLoops, producer: int) -> bool:
    """Whether each point reads an element of its own, so that a chunk needs only its own part."""
    outputs = loops.context.definition(producer).outputs
    reads = [x for x in loops.all_reads if x.buffer in outputs]
    moving = {axis for axis in loops.definition.axes if axis.hi}
    return bool(reads) and all(
        x.indices == reads[0].indices and moving <= x.vars and not any(n.reads for n in x.indices)
        for x in reads
    )
