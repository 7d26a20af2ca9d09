"""Lowers a reduction so that its running totals stay in registers.

The totals are a small buffer with one element for each iteration of the unrolled and vectorized
loops inside the reduction. Once those loops are unrolled, only constants and lanes index that
buffer, and LLVM keeps it in registers. This schedule

    for k in range(64):
      for j in unrolled(8):
        C[j] = C[j] + A[k, j]

becomes

    C.total: float32[8]
    for j in unrolled(8):
      C.total[j] = 0.0
    for k in range(64):
      for j in unrolled(8):
        C.total[j] = C.total[j] + A[k, j]
    for j in unrolled(8):
      C[j] = C.total[j]

A vectorized reduction loop gets a partial total in each lane, and the lanes are combined pairwise
at the end.

The totals cannot stay in registers across a serial or parallel loop over results. A reduction loop
outside such a loop therefore makes several passes: each starts from the identity, adds what the
earlier passes saved, and saves the sum. They save it in the output if they can, and else in a
scratch buffer. A long reduction is cut into passes too, which keeps its rounding error small.
"""

import math
from collections.abc import Callable, Sequence

from tensorsched import limits
from tensorsched.ir import index, make
from tensorsched.ir.expr import FALSE, TRUE, ZERO, Buffer, Const, Expr, Op, Read, Var, is_op
from tensorsched.ir.extents import most
from tensorsched.ir.stmt import Accumulator, Prefetch, Stmt, Store, block, loop, when
from tensorsched.ir.types import UINT16
from tensorsched.ir.walk import replace_nodes, substitute
from tensorsched.language.definition import combine
from tensorsched.language.kinds import Reduction
from tensorsched.lowering.loops import LoopBuilder
from tensorsched.schedule.custom_instruction import Instruction, operands_in, takes_short_groups
from tensorsched.schedule.plan import Loop

# After a pass with fewer terms than this, the saved totals are still in cache and need no prefetch.
_LONG_PASS = 64

# Makes the statement that updates the totals, given some loops and the totals' current elements.
TotalsStep = Callable[[Sequence[Loop], tuple[Read, ...]], Stmt]


def reduction_loops(
    stage: LoopBuilder,
    reduction: Reduction,
    add_terms: TotalsStep,
    combine_threads: TotalsStep | None = None,
) -> Stmt:
    """`add_terms` gets the loops of one pass. A GPU's `combine_threads` gets those of the tile."""
    plan, variables = stage.plan, stage.geometry.variables
    outer, inner = _divide_loops(stage)
    # Each lane of each vector of a vectorized reduction loop has a partial total of its own.
    spread = inner[-2:] if plan.vector_loop and plan.vector_loop.is_reduction else ()
    tile = [each for each in inner if not each.is_reduction and each not in plan.bound]
    totals = state_buffers(stage, Accumulator, "total", [*tile, *spread])
    start = stage.plain_loops([*tile, *spread], Store(totals, reduction.monoid.identity))
    steps = [start, add_terms(inner, totals)]
    accumulators = tuple(total.buffer for total in totals)
    if spread:
        fold, totals = _fold_lanes(reduction, totals, *(variables[each] for each in spread))
        steps.append(stage.plain_loops(tile, fold))
    if combine_threads:
        steps.append(combine_threads(tile, totals))

    whole = substitute(stage.definition.results, dict(zip(reduction.state, totals, strict=True)))
    faults, results = stage.lowered(whole, stage.element_guard)
    finish = stage.plain_loops(tile, block([faults, Store(stage.places, results, plan.streaming)]))
    finish = when(stage.is_leader, finish)
    passes = [x for x in outer if x.is_reduction and variables[x].hi and x not in plan.bound]
    if not passes:
        return stage.scheduled_loops(
            outer, block([*steps, finish], accumulators), stage.element_guard
        )

    at = outer.index(passes[0])
    saved, scratch = stage.places, tuple[Buffer, ...]()
    same_types = [place.dtype for place in saved] == [total.dtype for total in totals]
    is_short = math.prod(most(variables[x].extent) for x in inner if x.is_reduction) < _LONG_PASS
    # Neighbouring tasks share the cache lines at their borders. If they saved there after each
    # short pass, moving those lines between the cores could take longer than the passes do.
    is_contended = is_short and any(plan.kind(each) == "parallel" for each in outer[:at])
    is_taken = stage.nest.overwrites and stage.storage is None
    if plan.streaming or not same_types or is_contended or is_taken or _is_scattered(stage):
        apart = [x for x in plan.order[at:] if not x.is_reduction and x not in plan.bound]
        saved = state_buffers(stage, Buffer, "saved", apart)
        scratch = tuple(place.buffer for place in saved)
    first = make.all_of(index.less(variables[each], 1) for each in passes)
    last = make.all_of(index.at_most(stage.trips[x] - 1, variables[x]) for x in passes)
    if not scratch and results == totals:
        last = TRUE
    if not is_short:
        steps.insert(0, _prefetch_saved(stage, tile, saved))
    resume = stage.plain_loops(tile, Store(totals, combine(reduction.monoid, saved, totals)))
    steps += [
        when(make.op("not", first), resume),
        when(last, finish, stage.plain_loops(tile, Store(saved, totals))),
    ]
    body = stage.scheduled_loops(outer[at:], block(steps, accumulators), stage.element_guard)
    return stage.scheduled_loops(outer[:at], block([body], scratch), stage.element_guard)


def _prefetch_saved(stage: LoopBuilder, tile: Sequence[Loop], saved: Sequence[Read]) -> Stmt:
    """Prefetches the totals of earlier passes, so that they are in cache when this one ends."""
    lanes = stage.plan.vector_loop
    if lanes is None or lanes.is_reduction:
        return block([])
    first_lane = {stage.geometry.variables[lanes]: ZERO}
    places = [Read(each.buffer, substitute(each.indices, first_lane)) for each in saved]
    return stage.plain_loops(tile[:-1], block(map(Prefetch, places)))


def _is_scattered(stage: LoopBuilder) -> bool:
    """Whether the lanes of a result lie apart in memory."""
    loop, place = stage.plan.vector_loop, stage.places[0]
    flat = index.flatten(place.indices, place.buffer.strides)
    return loop is not None and index.stride(flat, stage.geometry.variables[loop]) not in (0, 1)


def _divide_loops(stage: LoopBuilder) -> tuple[tuple[Loop, ...], tuple[Loop, ...]]:
    """The loops around a pass, and the loops within one, across which totals stay in registers."""
    plan, order = stage.plan, stage.plan.order
    cut = len(order) - (plan.vector_loop is not None)
    # The lanes and vectors of a vectorized reduction loop have totals of their own, and so do not
    # add to the number of terms in any one total.
    spread = order[-2:] if plan.vector_loop and plan.vector_loop.is_reduction else ()
    terms = 1
    for n, each in reversed(list(enumerate(order))):
        if each.is_reduction:
            # A tensor core adds all the terms of its last loop at once.
            is_at_once = plan.uses_tensor_cores and each is order[-1]
            is_spread = each in spread or each in plan.bound or is_at_once
            before, terms = terms, terms * (1 if is_spread else most(stage.geometry.extents[each]))
            if before > limits.TERMS_IN_A_TOTAL // 64 and terms > limits.TERMS_IN_A_TOTAL:
                break
            cut = n
        elif plan.kind(each) in ("serial", "parallel") and stage.geometry.variables[each].hi:
            break
    return order[:cut], order[cut:]


def state_buffers(
    stage: LoopBuilder, kind: type[Buffer], role: str, loops: Sequence[Loop]
) -> tuple[Read, ...]:
    """For each component of the state, the current element of a buffer that `loops` index."""
    shape = tuple(stage.geometry.variables[each].extent for each in loops)
    indices = tuple(stage.geometry.values[each] for each in loops)
    state = stage.definition.kind.state
    names = [f"{stage.plan.name}.{role}{n if len(state) > 1 else ''}" for n in range(len(state))]
    pairs = zip(names, state, strict=True)
    return tuple(Read(kind(name, shape, var.dtype), indices) for name, var in pairs)


def accumulate(
    stage: LoopBuilder, reduction: Reduction, inner: Sequence[Loop], totals: tuple[Read, ...]
) -> Stmt:
    if stage.term_guard is FALSE:
        return block([])
    active = make.op("and", stage.element_guard, stage.term_guard)
    faults, terms = stage.lowered(reduction.terms, active)
    # x86 tests the first operand of a minimum or maximum for NaN. If that is the term, the test
    # need not wait for the step before.
    is_extreme = all(is_op(each, "min", "max") for each in reduction.monoid.combined)
    first, second = (terms, totals) if is_extreme else (totals, terms)
    pairs = zip(combine(reduction.monoid, first, second), totals, strict=True)
    grown = tuple(make.select(stage.term_guard, new, old) for new, old in pairs)
    if stage.plan.instruction is None:
        return stage.scheduled_loops(inner, block([faults, Store(totals, grown)]), stage.term_guard)
    update = Store(totals, (_by_instruction(stage, stage.plan.instruction, totals[0], grown[0]),))
    body = block([stage.plain_loops(inner[-3:], faults), stage.plain_loops(inner[-2:], update)])
    return stage.scheduled_loops(inner[:-3], body, stage.term_guard)


def _by_instruction(stage: LoopBuilder, instruction: Instruction, total: Read, grown: Expr) -> Expr:
    """`total` after a group of terms.

    In a sum of integer products, the terms that an incomplete group lacks get a factor of zero. Any
    other incomplete group is added one term at a time.
    """
    term, _, lane = (stage.geometry.variables[each] for each in stage.plan.order[-3:])
    operands = operands_in(stage.definition, instruction)
    assert operands is not None
    _, operands = stage.lowered(operands, make.op("and", stage.element_guard, stage.term_guard))
    width = instruction.group // instruction._steps
    wide, given = Var("lane", lane.extent * width), list[Expr]()
    for step in range(instruction._steps):
        position = index.add(index.mod(wide, width), step * width)
        spread = {lane: index.floordiv(wide, width), term: index.minimum(position, term.hi)}
        guard, *values = substitute([stage.term_guard, *operands], spread)
        if takes_short_groups(instruction):
            # That is done to the operand which the rows of a tile share.
            n, is_there = int(lane in operands[1].vars), index.less(position, term.extent)
            values[n] = make.select(
                make.op("and", guard, is_there), values[n], Const(0, values[n].dtype)
            )
        given += [
            make.bitcast(x, UINT16) if x.dtype.is_float and x.dtype.bits == 16 else x
            for x in values
        ]
    at_once = Op(f"@{instruction.name}", total.dtype, (total, wide, *given))
    if takes_short_groups(instruction):
        return at_once
    stepwise: Expr = total
    whole: Expr = TRUE
    for n in range(term.extent):
        one, term_guard = substitute([grown, stage.term_guard], {term: index.as_index(n)})
        (stepwise,) = replace_nodes([one], {total: stepwise})
        whole = make.op("and", whole, term_guard)
    return make.select(whole, at_once, stepwise)


def _fold_lanes(
    reduction: Reduction, totals: tuple[Read, ...], vectors: Var, lanes: Var
) -> tuple[Stmt, tuple[Read, ...]]:
    """The statement that combines the partial totals pairwise, and where it leaves the results."""

    def at(vector: int, lane: Expr) -> tuple[Read, ...]:
        return tuple(
            Read(t.buffer, (*t.indices[:-2], index.as_index(vector), lane)) for t in totals
        )

    def merge(lane: Var, vector: int, other: int, shift: int) -> Stmt:
        here = lane if lane.extent > 1 else ZERO
        into = at(vector, here)
        store = Store(into, combine(reduction.monoid, into, at(other, index.add(here, shift))))
        if lane.extent == 1:
            return store
        return loop(lane, ZERO, index.as_index(lane.extent), "vectorized", store)

    steps, count, width = [], vectors.extent, lanes.extent
    while count > 1:
        half = (count + 1) // 2
        steps += [merge(lanes, n, n + half, 0) for n in range(count - half)]
        count = half
    while width := width // 2:
        steps.append(merge(Var("lane", width), 0, 0, width))
    return block(steps), at(0, ZERO)
