"""Prices every way to tile a pipeline at once, as its stages are added one by one.

A *task* is a box of the anchor. It runs in *steps* along one axis, and each stage keeps a sliding
window of the rows that later steps still need. Tasks compute their halos twice, so they should be
large. The windows should fit in a cache, so they should be narrow. Memory is read fastest in long
rows, so they should be wide. The estimate weighs these three.
"""

import itertools
import math
from dataclasses import dataclass, replace

import numpy as np

from tensorsched.ir.expr import Buffer
from tensorsched.language.definition import Definition
from tensorsched.lowering import costs
from tensorsched.lowering.storage import MOST_CHANNELS
from tensorsched.lowering.vectors import lanes_for
from tensorsched.sketch.footprints import Footprint, Numbers
from tensorsched.target import Target

# These are hand-set estimates for one core.
# The bytes that move in a cycle, if the working set fits the L1, the L2 or the L3 cache, or none.
_BYTES_PER_CYCLE = (160, 48, 12, 5)
# The cycles to start a parallel loop, to start a stage's loops, and to start on a row of memory
# that the hardware has not prefetched.
_LAUNCH_CYCLES, _START_CYCLES, _ROW_CYCLES = 3000, 60, 150
# The ends of a row take about as long as this many more vectors would.
_EDGE_VECTORS = 2
# With one task for each thread, the slowest thread takes this much longer than the average.
_IMBALANCE = 0.12
# A step of one row shares no loads between rows, which costs about this share of the time. Longer
# steps lose less, up to this many rows.
_SHORT_STEP, _SHARING_ROWS = 0.25, 4
_STEPS, _STRIPS = (1, 2, 4, 8, 16, 32), (1, 2, 4, 8, 16, 32, 64)
_OUTER_TILES, _LEAST_COLUMNS = (1, 8, 16, 32, 64), 64


def long_axes(shape: tuple[int, ...]) -> list[int]:
    return [n for n, extent in enumerate(shape) if extent > MOST_CHANNELS]


@dataclass(frozen=True)
class Tilings:
    """Each array has a row for each tiling. Costs are summed over the stages that were added."""

    shape: tuple[int, ...]
    target: Target
    slides: Numbers  # the number of the axis along which the steps go
    tasks: Numbers  # a task's size along each axis
    steps: Numbers  # a step's size along each axis
    work: Numbers  # in cycles
    moved: Numbers  # the bytes that are written to windows and read from them
    live: Numbers  # the bytes of all the windows

    @staticmethod
    def of(shape: tuple[int, ...], target: Target) -> "Tilings":
        *outer, columns = long_axes(shape)
        rows = []
        for slide in outer or [columns]:
            sizes = [_sizes(n, shape, slide, columns) for n in range(len(shape))]
            for task in itertools.product(*sizes):
                lengths = [x for x in _STEPS if x <= task[slide]] if outer else [task[slide]]
                for step in lengths:
                    whole = costs.ceil_div(task[slide], step) * step
                    rows.append([slide, step, *task[:slide], whole, *task[slide + 1 :]])
        table = np.array(rows, float)
        slides, tasks, zeros = table[:, 0], table[:, 2:], np.zeros(len(table))
        steps = np.where(np.arange(len(shape)) == slides[:, None], table[:, 1:2], tasks)
        return Tilings(shape, target, slides, tasks, steps, zeros, zeros, zeros)

    @property
    def task_count(self) -> Numbers:
        count: Numbers = np.ceil(np.array(self.shape) / self.tasks).prod(axis=1)
        return count

    @property
    def step_rows(self) -> Numbers:
        return np.asarray(self.steps[np.arange(len(self.steps)), self.slides.astype(int)])

    def with_stage(self, stage: Definition, own: Footprint, is_anchor: bool = False) -> "Tilings":
        computed, kept = self._extents(own, stage.shape)
        step_count = self.task_count * self.tasks.prod(axis=1) / self.steps.prod(axis=1)
        elements = computed.prod(axis=1) * self.task_count
        lanes, row = lanes_for(stage, self.target), (long_axes(stage.shape) or [-1])[-1]
        work = elements * costs.cycles(stage, lanes) / math.prod(stage.shape)
        if stage.shape:
            work *= 1 + _EDGE_VECTORS * lanes / kept[:, row]
        work += step_count * _START_CYCLES
        size = 0 if is_anchor else sum(array.dtype.bytes for array in stage.outputs)
        return replace(
            self,
            work=self.work + work,
            moved=self.moved + 2 * size * elements,
            live=self.live + size * kept.prod(axis=1),
        )

    def with_array(self, array: Buffer, used: Footprint) -> "Tilings":
        """Adds the traffic to an array that is stored whole."""
        read, kept = self._extents(used, array.shape)
        size, run = array.dtype.bytes, np.ones(len(read))
        is_whole = np.full(len(read), True)
        for n in reversed(range(len(array.shape))):
            run, is_whole = (
                run * np.where(is_whole, kept[:, n], 1),
                is_whole & (kept[:, n] == array.shape[n]),
            )
        each = size * cycles_per_byte(array.bytes, self.target)
        each += _ROW_CYCLES / run * (array.bytes > self.target.l2_bytes)
        work = read.prod(axis=1) * self.task_count * each
        return replace(self, work=self.work + work, live=self.live + size * kept.prod(axis=1))

    def with_gathers(self, array: Buffer) -> "Tilings":
        """Adds an array whose indices come from data. It is taken to be read once in all."""
        traffic = array.bytes * cycles_per_byte(array.bytes, self.target)
        return replace(self, work=self.work + traffic)

    def _extents(self, own: Footprint, shape: tuple[int, ...]) -> tuple[Numbers, Numbers]:
        """What a task computes, and what a step needs, along each of a tensor's axes."""
        computed, kept = np.ones((2, len(self.tasks), len(shape)))
        for n, (reach, size) in enumerate(zip(own, shape, strict=True)):
            computed[:, n], kept[:, n] = (reach.extent(x, size) for x in (self.tasks, self.steps))
            if reach.axis is not None:  # A window slides only by whole rows, and not along them.
                repeats = self.tasks[:, reach.axis] / self.steps[:, reach.axis]
                is_stuck = self.steps[:, reach.axis] % reach.scale.denominator > 0
                is_stuck |= n in long_axes(shape)[-1:]
                computed[:, n] = np.where(is_stuck, kept[:, n] * repeats, computed[:, n])
        return computed, kept

    def cycles(self, threads: int) -> Numbers:
        each = np.ceil(self.task_count / threads)
        share = each / self.task_count * (1 + _IMBALANCE / each * (threads > 1))
        rows = self.steps[:, long_axes(self.shape)[-2:][0]]
        work = self.work * (1 + _SHORT_STEP / np.minimum(rows, _SHARING_ROWS) ** 2)
        return np.asarray((work + self.moved * cycles_per_byte(self.live, self.target)) * share)


def cycles_per_byte(working_set: Numbers | int, target: Target) -> Numbers:
    """It rises gradually from where the data takes half of a cache to where it takes twice that."""
    caches = target.l1_bytes, target.l2_bytes, max(target.l3_bytes // 4, 4 * target.l2_bytes)
    sizes = [size * share for size in caches for share in (0.5, 1.5)]
    prices = [1 / _BYTES_PER_CYCLE[(n + 1) // 2] for n in range(len(sizes))]
    return np.asarray(np.interp(working_set, sizes, prices))


def cycles_alone(stage: Definition, target: Target, growth: int) -> float:
    """For a stage at the root: its work, and the traffic of its result and its inputs.

    The arrays are taken to come from the cache that would hold `growth` times their size.
    """
    threads = target.threads
    arrays = (*stage.inputs, *stage.outputs, *stage.outputs)  # A store reads its cache line first.
    traffic = sum(x.bytes * float(cycles_per_byte(x.bytes * growth, target)) for x in arrays)
    lanes, row = lanes_for(stage, target), [*(stage.shape[n] for n in long_axes(stage.shape))]
    work = costs.cycles(stage, lanes) * (1 + _EDGE_VECTORS * lanes / max([*row[-1:], 1]))
    slowdown = 1 + _SHORT_STEP / _SHARING_ROWS**2
    return (work + traffic) * slowdown / threads + _LAUNCH_CYCLES * (threads > 1)


def _sizes(n: int, shape: tuple[int, ...], slide: int, columns: int) -> list[int]:
    """The sizes that a task may have along one axis."""
    extent = shape[n]
    if n > columns:
        return [extent]
    if n == columns:
        parts = (costs.even_part(extent, extent >> k, _LEAST_COLUMNS) for k in range(1, 20))
        return sorted({extent, *(x for x in parts if x < extent)})
    if n == slide:
        return sorted({costs.ceil_div(extent, parts) for parts in _STRIPS})
    return sorted({extent, *(x for x in _OUTER_TILES if x < extent)})
