"""Builds a pipeline's nest, with overlapping tiles and sliding windows.

The anchor is cut into tasks, and each task into steps of a few rows. The members are computed in
each step and stored for the whole task. So each keeps a ring of rows, and computes each row once:

    A[1536, 2560] = ...                      for each strip of 192 rows, in parallel:
    B[y, x] = A[y - 1, x] + A[y + 1, x]        A: float32[8, 2560]
                                               for each step of 4 rows:
                                                 4 new rows of A
                                                 4 rows of B
"""

from collections.abc import Callable

import numpy as np

from tensorsched.ir.expr import Buffer, Var
from tensorsched.language.definition import Array
from tensorsched.language.tensor import Tensor
from tensorsched.lowering import costs
from tensorsched.schedule import Axis
from tensorsched.sketch.maps import can_join_channels
from tensorsched.sketch.pipeline_tiles import long_axes
from tensorsched.sketch.pipelines import TOLERANCE, Pipeline
from tensorsched.sketch.stage_loops import Dim, StageLoops

# An anchor with this many operations for each element is slow enough to hide a prefetch.
_OPERATIONS_TO_PREFETCH = 4


def schedule_pipeline(
    anchor: StageLoops, pipeline: Pipeline, schedule_stage: Callable[[StageLoops], None]
) -> None:
    context, tilings = anchor.context, pipeline.tilings
    threads = anchor.choose_threads(float(tilings.work.min()))
    chosen = _chosen_tiling(anchor, pipeline, threads)
    slide, rows = int(tilings.slides[chosen]), int(tilings.step_rows[chosen])
    task, step = _cut(anchor, [*map(int, tilings.tasks[chosen])], slide, rows, threads)
    windows = _attach(anchor, pipeline, (task, step), slide, rows)
    definitions = [context.definition(number) for number in pipeline.stages]
    local: set[Buffer] = {array for each in definitions[1:] for array in each.outputs}
    is_planar = not all(map(can_join_channels, definitions))
    for number in pipeline.stages:
        loops = anchor if number == anchor.number else StageLoops(context, number)
        loops.local, loops.is_planar, loops.sliding = local, is_planar, windows.get(number)
        loops.is_in_a_pipeline = True
        schedule_stage(loops)
    if step is not task:
        _prefetch_next_step(anchor, pipeline, step, threads)


def _prefetch_next_step(anchor: StageLoops, pipeline: Pipeline, step: Axis, threads: int) -> None:
    """The stages run in turns, so memory would otherwise be idle while the anchor computes."""
    context, room = anchor.context, anchor.target.l2_bytes * threads
    in_steps = [anchor.definition, *map(context.definition, context.state.attached[step._loop])]
    read = {array for each in in_steps for array in each.inputs}
    arrays = [x for x in pipeline.arrays if isinstance(x, Array) and x not in pipeline.gathered]
    large = [array for array in arrays if array in read and array.bytes > room]
    pays = len(in_steps) > 1 and costs.arithmetic(anchor.exprs) >= _OPERATIONS_TO_PREFETCH
    if large and anchor.knob("fetch_step", [False, True], pays):
        for array in large:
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
            places = ["window", "step", "task"] if overlaps else ["step", "task"]
            place = context.knob(number, "place", places, places[0])
        stage.compute_at(anchor.stage, task if place == "task" else step)
        if place != "task":
            in_steps.add(number)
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
    allowed = cycles <= TOLERANCE * cycles.min()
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
