"""Lowers a scan, with its state in registers where the schedule allows that.

Each step needs the result of the one before. Read back from the output, that result would have to
pass through memory, and with lanes across rows it would take a gather. So the state is a small
buffer, like a reduction's totals, with an element for each unrolled copy and lane. This schedule

    for j in range(64):
      for i in vectorized(8):
        C[i, j] = C[i, j - 1] * 0.5 + A[i, j]

becomes

    C.state: float32[8]
    for i in vectorized(8):
      C.state[i] = 0.0
    for j in range(64):
      for i in vectorized(8):
        C.state[i] = C.state[i] * 0.5 + A[i, j]
        C[i, j] = C.state[i]

That takes a nest in which every other loop inside the first loop over steps is unrolled or
vectorized. In any other nest, a step reads the previous element of the output.
"""

from collections.abc import Sequence

from tensorsched.ir import index, make
from tensorsched.ir.expr import ZERO, Expr, Read
from tensorsched.ir.stmt import NOTHING, ScanState, Stmt, Store, block
from tensorsched.ir.walk import reads_in, substitute
from tensorsched.language.definition import Definition
from tensorsched.language.kinds import Scan
from tensorsched.lowering.loops import LoopBuilder
from tensorsched.lowering.reductions import state_buffers


def reading_the_output(definition: Definition, scan: Scan) -> Sequence[Expr]:
    """The scan as the results of a map, which read the stage's own previous element."""
    axes, step = list[Expr](definition.axes), definition.axes[scan.scan_axis]
    axes[scan.scan_axis] = index.sub(step, 1)
    previous = [
        make.select(index.less(step, 1), initial, Read(array, tuple(axes)))
        for initial, array in zip(scan.initial, definition.outputs, strict=True)
    ]
    return substitute(definition.results, dict(zip(scan.state, previous, strict=True)))


def scan_in_registers(stage: LoopBuilder, scan: Scan) -> Stmt | None:
    """The stage's statement, or None if its loops do not let the state stay in registers."""
    plan, variables, guard = stage.plan, stage.geometry.variables, stage.element_guard
    first = next(n for n, each in enumerate(plan.order) if each in plan.sequential)
    outer, inner = plan.order[:first], plan.order[first:]
    tile = [each for each in inner if each not in plan.sequential]
    others = (axis for n, axis in enumerate(plan.axes) if n != scan.scan_axis)
    is_fused = any(plan.sequential & plan.parts_of(axis) for axis in others)
    is_rolled = any(plan.kind(x) in ("serial", "parallel") and variables[x].hi for x in tile)
    if is_fused or is_rolled:
        return None
    # The first state is worked out before the loops, and whether or not a step comes to use it.
    late = {
        a
        for x in inner
        for each in stage.nest.computed_at.get(x, ())
        for a in each.plan.definition.outputs
    }
    first_step = {variables[each]: ZERO for each in inner if each in plan.sequential}
    (first_guard,) = substitute([guard], first_step)
    faults, initial = stage.lowered(scan.initial, first_guard)
    if faults is not NOTHING or any(read.buffer in late for read in reads_in(scan.initial)):
        return None

    state = state_buffers(stage, ScanState, "state", tile)
    results = substitute(stage.definition.results, dict(zip(scan.state, state, strict=True)))
    faults, results = stage.lowered(results, guard)
    is_a_step = make.all_of(x for x in make.conjuncts(guard) if not x.vars.isdisjoint(first_step))
    kept = tuple(make.select(is_a_step, new, old) for new, old in zip(results, state, strict=True))
    step = block([faults, Store(state, kept), Store(stage.places, state, plan.streaming)])
    steps = [
        stage.plain_loops(tile, Store(state, initial)),
        stage.scheduled_loops(inner, step, guard),
    ]
    return stage.scheduled_loops(outer, block(steps, tuple(x.buffer for x in state)), guard)
