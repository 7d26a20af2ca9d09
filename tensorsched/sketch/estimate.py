"""Estimates the time of a schedule with sizes at given ones, to tell whether a version would pay.

It counts what goes wrong when a schedule meets a much smaller size than it was made for: idle
lanes and rows in a tile, copies that too little work reuses, totals too few to hide an addition's
latency, and threads with no task. It knows nothing of the caches.
"""

import math
from collections.abc import Mapping

from tensorsched.ir.expr import SizeVar
from tensorsched.ir.extents import ceil_div, most
from tensorsched.lowering import costs
from tensorsched.lowering.vectors import lanes_for
from tensorsched.schedule.plan import Loop, Plan
from tensorsched.schedule.regions import Geometry, infer
from tensorsched.schedule.state import State
from tensorsched.target import Target

# These are hand-set estimates, in cycles: to wait for the stage before and start the loops, to
# combine one vector of totals with the others, to load and store one vector, and to work out the
# bounds of a loop over terms or over an edge.
_START_CYCLES, _FOLD_CYCLES, _MOVE_CYCLES, _BOUNDS_CYCLES = 40, 6, 2, 10
# To gather one element and scatter its result, as measured on a Zen 5.
_GATHER_CYCLES = 4


def estimated_cycles(state: State, sizes: Mapping[SizeVar, int], target: Target) -> float:
    fixed, total = state.resized(sizes), 0.0
    steady = {array for array in fixed.arrays if array.data is not None}
    for root in fixed.stages():
        definition = fixed.plans[root].definition
        if definition.inputs and steady.issuperset(definition.inputs):
            steady.update(definition.outputs)
        elif fixed.plans[root].computed_at is None:
            actual, general = infer(fixed, root), infer(state, root)
            cycles = sum(_stage_cycles(fixed, x, actual, general, target) for x in actual)
            total += cycles / _speed_up(actual[root], cycles, target.threads)
    return total


def _stage_cycles(
    fixed: State,
    stage: int,
    actual: Mapping[int, Geometry],
    general: Mapping[int, Geometry],
    target: Target,
) -> float:
    plan, extents = actual[stage].plan, actual[stage].extents
    definition, lanes = plan.definition, lanes_for(plan.definition, target)
    runs = math.prod(actual[x.stage].extents[x] for x in fixed.enclosing(stage))
    # A tile has its full shape however small the sizes are.
    tile = {x: min(most(general[stage].extents[x]), 4 * extents[x] + 64) for x in plan.kinds}
    if plan.vector_loop:
        tile[plan.vector_loop] = ceil_div(tile[plan.vector_loop], lanes)
    tile = {x: n for x, n in tile.items() if plan.kind(x) != "parallel"}
    rolled = [x for x in plan.loops if x not in tile]
    steps, vectors = math.prod(extents[x] for x in rolled), math.prod(tile.values())
    if definition.reduction is None:
        used = math.prod(_used(plan, x, extents[x], n, lanes) for x, n in tile.items())
        each = costs.operations_per_point(definition) / costs.PER_CYCLE + _MOVE_CYCLES
        edge = _BOUNDS_CYCLES if used < vectors else 0
        gathered = _gathered_elements(plan, extents, tile) * _GATHER_CYCLES
        return runs * (steps * (used * each + edge) + gathered + _START_CYCLES)
    totals = math.prod(n for x, n in tile.items() if not x.is_reduction or x is plan.vector_loop)
    step = vectors * costs.operations_per_term(definition) / costs.PER_CYCLE
    results = math.prod(extents[x] for x in rolled if not x.is_reduction)
    finish = _FOLD_CYCLES if plan.vector_loop and plan.vector_loop.is_reduction else _MOVE_CYCLES
    latency = costs.LATENCY * vectors / totals
    term_loops = sum(x.is_reduction and general[stage].extents[x] != 1 for x in rolled)
    each = totals * finish + term_loops * _BOUNDS_CYCLES
    return runs * (steps * max(step, latency) + results * each + _START_CYCLES)


def _gathered_elements(plan: Plan, extents: Mapping[Loop, int], tile: Mapping[Loop, int]) -> int:
    """A scan along rows transposes whole blocks of steps. It gathers the steps that are left."""
    definition = plan.definition
    block = math.prod(n for x, n in tile.items() if x in plan.sequential)
    if definition.kind.scan_axis is None or block == 1:
        return 0
    steps = extents[plan.axes[definition.kind.scan_axis]]
    return math.prod(extents[x] for x in plan.axes) // steps * (steps % block)


def _used(plan: Plan, loop: Loop, extent: int, whole: int, lanes: int) -> int:
    """At its edge, a map's tile skips the rows and the vectors that are past the end."""
    return min(ceil_div(extent, lanes) if loop is plan.vector_loop else extent, whole)


def _speed_up(root: Geometry, cycles: float, threads: int) -> float:
    tasks = math.prod(n for x, n in root.extents.items() if root.plan.kind(x) == "parallel")
    return tasks / ceil_div(tasks, threads) if cycles >= costs.PARALLEL_CYCLES else 1
