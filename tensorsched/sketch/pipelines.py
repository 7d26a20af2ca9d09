"""Fuses chains and pyramids of stencils, with overlapping tiles and sliding windows.

The last stage, the *anchor*, is cut into tasks, and each task into steps of a few rows. Its
producers, the *members*, are computed in each step and stored for the whole task. So each keeps
only a ring of rows, and computes each row once:

    A[1536, 2560] = ...                      for each strip of 192 rows, in parallel:
    B[y, x] = A[y - 1, x] + A[y + 1, x]        A: float32[8, 2560]
                                               for each step of 4 rows:
                                                 4 new rows of A
                                                 4 rows of B

Producers are tried from the anchor backwards. One joins if the best tiling with it is estimated to
be faster than the best without it, plus its own time at the root. One that stays out anchors a
pipeline of its own later, as the coarse levels of a pyramid do.
"""

import heapq
from collections.abc import Callable, Mapping
from dataclasses import dataclass

import numpy as np

from tensorsched.ir.expr import Buffer, Var, is_op
from tensorsched.ir.walk import postorder, reads_in
from tensorsched.language.definition import Array, Definition
from tensorsched.language.ranges import is_unbounded
from tensorsched.language.tensor import Tensor
from tensorsched.lowering import costs
from tensorsched.schedule import Axis
from tensorsched.sketch.context import Context
from tensorsched.sketch.footprints import Footprint, Numbers, footprints_read, own_footprint, union
from tensorsched.sketch.groups import is_contraction
from tensorsched.sketch.maps import can_join_channels
from tensorsched.sketch.pipeline_tiles import Tilings, cycles_alone, long_axes
from tensorsched.sketch.stage_loops import Dim, StageLoops

# These are hand-set limits. The first two bound the time that the search takes.
_MOST_MEMBERS, _MOST_LONG_AXES = 32, 4
# The tuner may try any choice whose estimate is within this factor of the best.
_TOLERANCE = 1.6
# An axis that may be much longer than it seems counts as this many times as long, for the caches.
_STRETCH = 4
# An anchor with this many operations for each element is slow enough to hide a prefetch.
_OPERATIONS_TO_PREFETCH = 4


@dataclass(frozen=True)
class Pipeline:
    """`stages` has the anchor first. `arrays` has those outside the pipeline that it reads."""

    stages: dict[int, Footprint]
    arrays: dict[Buffer, Footprint]
    tilings: Tilings
    gathered: frozenset[Buffer] = frozenset()  # A task may read any part of these, but not all.

    def with_stage(self, number: int, stage: Definition, own: Footprint) -> "Pipeline":
        arrays = {x: used for x, used in self.arrays.items() if x not in stage.outputs}
        for array, used in footprints_read(stage, own).items():
            arrays[array] = union([used, arrays.get(array, used)], array.shape)
        tilings = self.tilings.with_stage(stage, own, is_anchor=not self.stages)
        if not self.stages:
            for array in stage.outputs:
                tilings = tilings.with_array(array, own)
        reads = reads_in(stage.expressions)
        gathered = {x.buffer for x in reads if any(is_op(y, "clamp") for y in postorder(x.indices))}
        return Pipeline({**self.stages, number: own}, arrays, tilings, self.gathered | gathered)

    def cycles(self, threads: int) -> Numbers:
        """The estimate for each tiling."""
        tilings = self.tilings
        for array, used in self.arrays.items():
            is_anywhere = array in self.gathered and all(x.axis is None for x in used)
            tilings = (
                tilings.with_gathers(array) if is_anywhere else tilings.with_array(array, used)
            )
        return tilings.cycles(threads)


def find_pipeline(context: Context, anchor: int, rank: Mapping[int, int]) -> Pipeline | None:
    """None unless a producer that could join is read through a stencil, or tiles pay anyway."""
    head, threads = context.definition(anchor), context.target.threads
    axes = long_axes(head.shape)
    if not _may_join(head) or head.scan_var or not 0 < len(axes) <= _MOST_LONG_AXES:
        return None
    has_members = _has_stencil(context, anchor, rank)
    if not has_members and not _outgrows_a_cache(context, head):
        return None
    growth = _STRETCH ** len(context.symbolic.intersection(head.axes))
    empty = Pipeline({}, {}, Tilings.of(head.shape, context.target))
    pipeline = empty.with_stage(anchor, head, own_footprint(head))
    best, pending = pipeline.cycles(threads).min(), _Producers(context, rank, anchor)
    while len(pipeline.stages) <= _MOST_MEMBERS and (number := pending.next()) is not None:
        member = context.definition(number)
        larger = pipeline.with_stage(number, member, _needed(member, pipeline.arrays))
        joined = larger.cycles(threads).min()
        apart = best + cycles_alone(member, context.target, growth)
        may_pay, pays = joined < _TOLERANCE * apart, bool(joined < apart)
        if may_pay and context.knob(number, "join", [False, True], pays):
            pipeline, best = larger, joined
            pending.take(number)
    if len(pipeline.stages) > 1:
        return pipeline
    is_tiled = _outgrows_a_cache(context, head) and context.knob(
        anchor, "tiled", [False, True], True
    )
    return pipeline if is_tiled else None


def _outgrows_a_cache(context: Context, stage: Definition) -> bool:
    """Whether a stencil in plain order would lose a plane or a row before it reads that again."""
    for array, used in footprints_read(stage, own_footprint(stage)).items() if stage.is_map else ():
        for n, reach in enumerate(used[:-1]):
            if reach.axis is not None and reach.halo > 0:
                kept = (reach.halo + 1) * array.strides[n] * array.dtype.bytes
                if kept > context.target.l2_bytes // 2:
                    return True
    return False


def _may_join(stage: Definition) -> bool:
    is_ragged = any(map(is_unbounded, stage.reduce_axes))
    return not (stage.update or is_ragged or is_contraction(stage)) and costs.points(stage) > 0


def _needed(member: Definition, arrays: Mapping[Buffer, Footprint]) -> Footprint:
    used = union((arrays[x] for x in member.outputs if x in arrays), member.shape)
    if (n := member.kind.scan_axis) is None:
        return used
    whole = used[n]._replace(axis=None, scale=0 * used[n].scale, lo=0, hi=member.shape[n] - 1)
    return (*used[:n], whole, *used[n + 1 :])


class _Producers:
    """Gives each stage that could be attached, once all its consumers have been taken."""

    def __init__(self, context: Context, rank: Mapping[int, int], anchor: int) -> None:
        self._context, self._rank = context, rank
        self._taken, self._seen, self._heap = set[int](), set[int](), list[tuple[int, int]]()
        self.take(anchor)

    def take(self, number: int) -> None:
        self._taken.add(number)
        for producer in set(self._context.producers(number)) - self._seen:
            self._seen.add(producer)
            if producer in self._rank and self._context.can_attach(producer):
                heapq.heappush(self._heap, (-self._rank[producer], producer))

    def next(self) -> int | None:
        while self._heap:
            _, number = heapq.heappop(self._heap)
            is_private = self._taken.issuperset(self._context.state.consumers(number))
            if is_private and _may_join(self._context.definition(number)):
                return number
        return None


def _has_stencil(context: Context, anchor: int, rank: Mapping[int, int]) -> bool:
    head, pending = context.definition(anchor), _Producers(context, rank, anchor)
    number, arrays = pending.next(), dict[Buffer, Footprint]()
    stage, own = head, own_footprint(head)
    for _ in range(_MOST_MEMBERS):
        if number is None:
            break
        for array, used in footprints_read(stage, own).items():
            arrays[array] = union([used, arrays.get(array, used)], array.shape)
        stage = context.definition(number)
        own = _needed(stage, arrays)
        if any(x.axis is not None and (x.halo > 0 or x.scale != 1) for x in own):
            return True
        pending.take(number)
        number = pending.next()
    return False


def schedule_pipeline(
    anchor: StageLoops, pipeline: Pipeline, schedule_stage: Callable[[StageLoops], None]
) -> None:
    context, tilings = anchor.context, pipeline.tilings
    threads = anchor.choose_threads(float(tilings.work.min()))
    chosen = _chosen_tiling(anchor, pipeline, threads)
    slide, rows = int(tilings.slides[chosen]), int(tilings.step_rows[chosen])
    task, step = _cut(anchor, [*map(int, tilings.tasks[chosen])], slide, rows, threads)
    members = [*pipeline.stages][1:]
    windows = _attach(anchor, pipeline, (task, step), slide, rows)
    definitions = [context.definition(number) for number in pipeline.stages]
    local: set[Buffer] = {array for each in definitions[1:] for array in each.outputs}
    is_planar = not all(map(can_join_channels, definitions))
    for number in anchor.number, *members:
        loops = anchor if number == anchor.number else StageLoops(context, number)
        loops.local, loops.is_planar, loops.sliding = local, is_planar, windows.get(number)
        loops.is_in_a_pipeline = True
        schedule_stage(loops)
    # The stages run in turns, so memory would be idle while the later ones compute.
    room, at = context.target.l2_bytes * threads, step._loop
    in_steps = [anchor.definition, *map(context.definition, context.state.attached[at])]
    read = {array for each in in_steps for array in each.inputs}
    large = [x for x in pipeline.arrays if isinstance(x, Array) and x in read and x.bytes > room]
    large = [x for x in large if x not in pipeline.gathered]
    if large and step is not task:
        pays = bool(members) and costs.arithmetic(anchor.exprs) >= _OPERATIONS_TO_PREFETCH
        for array in large if anchor.knob("fetch_step", [False, True], pays) else ():
            anchor.stage.prefetch(Tensor(array), step)


def _attach(
    anchor: StageLoops, pipeline: Pipeline, loops: tuple[Axis, Axis], slide: int, rows: int
) -> dict[int, tuple[Var, int]]:
    """Places the members. For each that slides, it gives the axis and the rows of one step."""
    context, (task, step) = anchor.context, loops
    windows, in_steps = dict[int, tuple[Var, int]](), {anchor.number}
    for number, own in [*pipeline.stages.items()][1:]:
        stage, moving = context.stage(number), [n for n, x in enumerate(own) if x.axis == slide]
        place = "task"
        if step is not task and in_steps.issuperset(context.state.consumers(number)):
            overlaps = not moving or own[moving[0]].halo > 0
            places = ["window", "step", "task"][not overlaps :]
            place = context.knob(number, "place", places, places[0])
        stage.compute_at(anchor.stage, task if place == "task" else step)
        in_steps.update([] if place == "task" else [number])
        if place == "window":
            stage.store_at(anchor.stage, task)
            for n in moving[:1]:
                windows[number] = context.definition(number).axes[n], int(rows * own[n].scale)
    return windows


def _chosen_tiling(anchor: StageLoops, pipeline: Pipeline, threads: int) -> int:
    """Asks for one size after another. The default of each is the best, given those before it."""
    tilings, cycles = pipeline.tilings, pipeline.cycles(threads)
    choices = {"slide_axis": tilings.slides, "step": tilings.step_rows}
    choices |= {f"tile{n}": sizes for n, sizes in reversed([*enumerate(tilings.tasks.T)])}
    allowed = cycles <= _TOLERANCE * cycles.min()
    for name, values in choices.items():
        default = int(values[np.where(allowed, cycles, np.inf).argmin()])
        allowed &= values == anchor.knob(name, map(int, np.unique(values[allowed])), default)
    return int(allowed.argmax())


def _cut(
    anchor: StageLoops, sizes: list[int], slide: int, rows: int, threads: int
) -> tuple[Axis, Axis]:
    """Places the anchor's loops over tasks and over steps, and gives those two."""
    axes, tasks, steps, inside = anchor.definition.axes, list[Dim](), list[Dim](), list[Dim]()
    columns = long_axes(anchor.definition.shape)[-1]
    for dim in anchor.spatial:
        n = axes.index(dim.vars[0])
        if sizes[n] < dim.extent or n == slide or (anchor.stretches(dim) and n < columns):
            outer, dim = anchor.split(dim, sizes[n])
            tasks.append(outer)
        if n == slide and rows < dim.extent:
            outer, dim = anchor.split(dim, rows)
            steps.append(outer)
        inside.append(dim)
    task = anchor.place_tasks(tasks, threads)
    assert task is not None
    step = anchor.place_tasks(steps, 1) or task
    anchor.placed += [dim.axis for dim in inside if dim.extent == 1]
    anchor.spatial = [dim for dim in inside if dim.extent > 1]
    anchor.is_root = False
    return task, step
