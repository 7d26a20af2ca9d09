"""A reduction as loops: totals grow in a tile of registers, which is then written out.

for ko:                                   outer reduction loops
  for io:
    total[ii, ji] = 0
    for ki: for ii: for ji:               the tile's loops are unrolled or vectorized
      total[ii, ji] += term
    if ko > 0: total += saved[...]
    if ko is last: C[...] = result(total)
    else: saved[...] = total
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING

from tensorsched import limits
from tensorsched.ir import index, make
from tensorsched.ir.expr import FALSE, TRUE, ZERO, Buffer, Expr, Op, Read, Var
from tensorsched.ir.stmt import Accumulator, Prefetch, Stmt, Store, block, loop, when
from tensorsched.ir.types import UINT16
from tensorsched.ir.walk import replace_nodes, substitute
from tensorsched.language.definition import Reduction, combine
from tensorsched.schedule.custom_instruction import Instruction, operands_in
from tensorsched.schedule.plan import Loop

if TYPE_CHECKING:
    from tensorsched.lowering.stages import StageLoops

# With fewer terms, the totals of the last pass are still in cache.
_LONG_PASS = 64


def reduction_loops(stage: StageLoops, reduction: Reduction) -> Stmt:
    plan, variables = stage.plan, stage.geometry.variables
    outer, inner = _divide(stage)
    # Each lane of each vector of a vectorized reduction loop has a partial total of its own.
    spread = inner[-2:] if plan.vector_loop and plan.vector_loop.is_reduction else ()
    tile = [each for each in inner if not each.is_reduction and each not in plan.bound]
    totals = _buffers(stage, Accumulator, "total", [*tile, *spread])
    start = stage.bare([*tile, *spread], Store(totals, reduction.monoid.identity))
    steps = [start, stage.accumulate(reduction, inner, totals)]
    accumulators = tuple(total.buffer for total in totals)
    if spread:
        fold, totals = _fold_lanes(reduction, totals, *(variables[each] for each in spread))
        steps.append(stage.bare(tile, fold))
    steps.append(stage.gather_totals(reduction, tile, totals))

    whole = substitute(stage.definition.results, dict(zip(reduction.state, totals, strict=True)))
    faults, results = stage.lowered(whole, stage.wanted)
    finish = stage.bare(tile, block([faults, Store(stage.places, results, plan.streaming)]))
    finish = when(stage.leads, finish)
    passes = [
        x for x in outer if x.is_reduction and variables[x].extent > 1 and x not in plan.bound
    ]
    if not passes:
        return stage.scheduled(outer, block([*steps, finish], accumulators), stage.wanted)

    at = outer.index(passes[0])
    saved, scratch = stage.places, tuple[Buffer, ...]()
    same_types = [place.dtype for place in saved] == [total.dtype for total in totals]
    if plan.streaming or not same_types or _is_scattered(stage):
        apart = [x for x in plan.order[at:] if not x.is_reduction and x not in plan.bound]
        saved = _buffers(stage, Buffer, "saved", apart)
        scratch = tuple(place.buffer for place in saved)
    first = make.all_of(index.less(variables[each], 1) for each in passes)
    last = make.all_of(index.at_most(variables[x].hi, variables[x]) for x in passes)
    if not scratch and results == totals:
        last = TRUE
    if math.prod(variables[each].extent for each in inner if each.is_reduction) >= _LONG_PASS:
        steps.insert(0, _fetch(stage, tile, saved))
    resume = stage.bare(tile, Store(totals, combine(reduction.monoid, saved, totals)))
    steps += [
        when(make.op("not", first), resume),
        when(last, finish, stage.bare(tile, Store(saved, totals))),
    ]
    body = stage.scheduled(outer[at:], block(steps, accumulators), stage.wanted)
    return stage.scheduled(outer[:at], block([body], scratch), stage.wanted)


def _fetch(stage: StageLoops, tile: Sequence[Loop], saved: Sequence[Read]) -> Stmt:
    """Ask for the totals of earlier passes now, so that they are here when this one ends."""
    lanes = stage.plan.vector_loop
    if lanes is None or lanes.is_reduction:
        return block([])
    first_lane = {stage.geometry.variables[lanes]: ZERO}
    places = [Read(each.buffer, substitute(each.indices, first_lane)) for each in saved]
    return stage.bare(tile[:-1], block(map(Prefetch, places)))


def _is_scattered(stage: StageLoops) -> bool:
    """Whether the lanes of a result lie apart in memory."""
    loop, place = stage.plan.vector_loop, stage.places[0]
    flat = index.flatten(place.indices, place.buffer.strides)
    return loop is not None and index.stride(flat, stage.geometry.variables[loop]) not in (0, 1)


def _divide(stage: StageLoops) -> tuple[tuple[Loop, ...], tuple[Loop, ...]]:
    """The loops outside the totals' life, and those inside it."""
    plan, order = stage.plan, stage.plan.order
    cut = len(order) - (plan.vector_loop is not None)
    # Partial totals in the lanes and vectors of a reduction loop each take one term.
    spread = order[-2:] if plan.vector_loop and plan.vector_loop.is_reduction else ()
    terms = 1
    for n, each in reversed(list(enumerate(order))):
        if each.is_reduction:
            is_spread = each in spread or each in plan.bound
            before, terms = terms, terms * (1 if is_spread else stage.geometry.extents[each])
            if before > limits.TERMS_IN_A_TOTAL // 64 and terms > limits.TERMS_IN_A_TOTAL:
                break
            cut = n
        elif plan.kind(each) in ("serial", "parallel") and stage.geometry.extents[each] > 1:
            break
    return order[:cut], order[cut:]


def _buffers(
    stage: StageLoops, kind: type[Buffer], role: str, loops: Sequence[Loop]
) -> tuple[Read, ...]:
    """For each component of the state, the current element of a buffer that `loops` index."""
    assert stage.definition.reduction is not None
    shape = tuple(stage.geometry.extents[each] for each in loops)
    indices = tuple(stage.geometry.values[each] for each in loops)
    state = stage.definition.reduction.state
    names = [f"{stage.plan.name}.{role}{n if len(state) > 1 else ''}" for n in range(len(state))]
    pairs = zip(names, state, strict=True)
    return tuple(Read(kind(name, shape, var.dtype), indices) for name, var in pairs)


def accumulate(
    stage: StageLoops, reduction: Reduction, inner: Sequence[Loop], totals: tuple[Read, ...]
) -> Stmt:
    if stage.counted is FALSE:
        return block([])
    active = make.op("and", stage.wanted, stage.counted)
    faults, terms = stage.lowered(reduction.terms, active)
    pairs = zip(combine(reduction.monoid, totals, terms), totals, strict=True)
    grown = tuple(make.select(stage.counted, new, old) for new, old in pairs)
    if stage.plan.instruction is None:
        return stage.scheduled(inner, block([faults, Store(totals, grown)]), stage.counted)
    update = Store(totals, (_by_instruction(stage, stage.plan.instruction, totals[0], grown[0]),))
    body = block([stage.bare(inner[-3:], faults), stage.bare(inner[-2:], update)])
    return stage.scheduled(inner[:-3], body, stage.counted)


def _by_instruction(stage: StageLoops, instruction: Instruction, total: Read, grown: Expr) -> Expr:
    """`total` after a whole group of terms; plain steps do for a group that is cut short."""
    term, _, lane = (stage.geometry.variables[each] for each in stage.plan.order[-3:])
    operands = operands_in(stage.definition, instruction)
    assert operands is not None
    _, operands = stage.lowered(operands, make.op("and", stage.wanted, stage.counted))
    wide = Var("lane", lane.extent * term.extent)
    spread = {lane: index.floordiv(wide, term.extent), term: index.mod(wide, term.extent)}
    given = [
        make.bitcast(each, UINT16) if each.dtype.is_float and each.dtype.bits == 16 else each
        for each in substitute(operands, spread)
    ]
    stepwise: Expr = total
    whole: Expr = TRUE
    for n in range(term.extent):
        step, counted = substitute([grown, stage.counted], {term: index.as_index(n)})
        (stepwise,) = replace_nodes([step], {total: stepwise})
        whole = make.op("and", whole, counted)
    return make.select(
        whole, Op(f"@{instruction.name}", total.dtype, (total, wide, *given)), stepwise
    )


def _fold_lanes(
    reduction: Reduction, totals: tuple[Read, ...], vectors: Var, lanes: Var
) -> tuple[Stmt, tuple[Read, ...]]:
    """Combine the partial totals pairwise, and tell where the whole ones are."""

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
