"""What the 32 threads of a warp do together: combining totals, and multiplying tiles."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from tensorsched.ir import index, make
from tensorsched.ir.expr import TRUE, ZERO, Const, Expr, Read, Var
from tensorsched.ir.stmt import (
    NOTHING,
    Barrier,
    LoopKind,
    Shared,
    Stmt,
    Store,
    block,
    loop,
    when,
)
from tensorsched.ir.types import UINT16, UINT32
from tensorsched.ir.walk import substitute
from tensorsched.language.definition import combine
from tensorsched.language.kinds import Reduction
from tensorsched.lowering.loops import LoopBuilder
from tensorsched.schedule.custom_instruction import operands_in, runs_on
from tensorsched.schedule.plan import Loop, Plan
from tensorsched.schedule.threads import WARP, check_tile
from tensorsched.target import Target


def combine_threads(
    stage: LoopBuilder,
    reduction: Reduction,
    tile: Sequence[Loop],
    totals: tuple[Read, ...],
    thread: Var,
    group_size: int,
    is_repeated: bool,
) -> Stmt:
    """Combines the totals of each `group_size` neighbouring threads in the first of them.

    Threads in one warp use shuffles, and warps then use shared memory. If the statement
    `is_repeated`, a barrier keeps it from overwriting what the last iteration is still reading.
    """
    steps, distance = [], min(group_size, WARP)
    while distance := distance // 2:
        theirs = [make.op("shuffle", each, index.as_index(distance)) for each in totals]
        steps.append(
            stage.plain_loops(tile, Store(totals, combine(reduction.monoid, totals, theirs)))
        )
    if group_size <= WARP:
        return block(steps)
    geometry = stage.geometry
    shape = (*(geometry.extents[each] for each in tile), thread.extent // WARP)
    buffers = tuple(Shared(f"{each.buffer.name}.warps", shape, each.dtype) for each in totals)

    def slots(warps_on: Expr) -> tuple[Read, ...]:
        warp = index.add(index.floordiv(thread, WARP), warps_on)
        return tuple(Read(b, (*(geometry.values[x] for x in tile), warp)) for b in buffers)

    other = Var("warp", group_size // WARP - 1)
    add = Store(totals, combine(reduction.monoid, totals, slots(index.add(other, 1))))
    adds = loop(other, ZERO, index.as_index(other.extent), "unrolled", stage.plain_loops(tile, add))
    # The last threads may be too few to make a whole group.
    is_whole = index.at_most(thread, thread.extent - group_size)
    steps += [
        Barrier(buffers) if is_repeated else NOTHING,
        when(
            index.less(index.mod(thread, WARP), 1),
            stage.plain_loops(tile, Store(slots(ZERO), totals)),
        ),
        Barrier(buffers),
        when(make.op("and", stage.is_leader, is_whole), adds),
    ]
    return block(steps, buffers)


def fit_warps(
    plan: Plan, extents: Mapping[Loop, int], target: Target
) -> tuple[Plan, Mapping[Loop, int]]:
    """Spreads a 16 by 8 tile over a warp as `mma` does: lane `4 * g + t` has the totals of rows
    `g` and `g + 8`, in columns `2 * t` and `2 * t + 1`. The plan's last five loops then describe
    one `mma`, and `multiply_tiles` replaces them by it.
    """
    assert plan.instruction is not None
    check_tile(plan, extents)
    (rows, columns, terms), sizes = plan.loops[-3:], dict(extents)
    instruction = plan.instruction
    plan, half, group = plan.split(rows, 8)
    plan, pair, column = plan.split(columns, 2)
    plan, steps, term = plan.split(terms, 16)
    sizes |= {half: 2, group: 8, pair: 4, column: 2, steps: 1, term: 16}
    kinds: dict[Loop, LoopKind] = {half: "unrolled", group: "lane", pair: "lane"}
    plan = replace(
        plan,
        loops=(*plan.loops[:-6], steps, half, group, pair, column, term),
        kinds={**plan.kinds, **kinds, column: "unrolled"},
        instruction=instruction if runs_on(instruction, target) else None,
    )
    return plan, sizes


def multiply_tiles(stage: LoopBuilder, inner: Sequence[Loop], total: Read, faults: Stmt) -> Stmt:
    """Adds the terms with `mma.m16n8k16`. Each lane holds the fragments that PTX assigns it."""
    half, group, pair, column, term = (stage.geometry.variables[each] for each in inner[-5:])
    instruction = stage.plan.instruction
    operands = instruction and operands_in(stage.definition, instruction)
    assert instruction and operands
    _, (a, b) = stage.lowered(operands, TRUE)
    if not a.vars.isdisjoint((pair, column)) or not b.vars.isdisjoint((half, group)):
        a, b = b, a
    # Both become functions of a line, which is a row of `a` or a column of `b`, and of a term.
    line = Var("line", 16), Var("line", 8)
    (a,) = substitute([a], {half: index.floordiv(line[0], 8), group: index.mod(line[0], 8)})
    (b,) = substitute([b], {pair: index.floordiv(line[1], 2), column: index.mod(line[1], 2)})
    lanes = _Fragments(group, pair, term, stage.term_guard)
    places = tuple(
        Read(total.buffer, substitute(total.indices, {half: h, column: c}))
        for h in map(index.as_index, (0, 1))
        for c in map(index.as_index, (0, 1))
    )
    product = make.op(
        instruction.name, *places, *lanes.fragments(a, line[0]), *lanes.fragments(b, line[1])
    )
    update = Store(places, tuple(_parts(product, 4)))
    body = block([stage.plain_loops(inner[-5:], faults), update])
    return stage.scheduled_loops(inner[:-5], body, stage.term_guard)


def _parts(values: Expr, count: int) -> list[Expr]:
    return [make.op("part", values, index.as_index(n)) for n in range(count)]


class _Fragments:
    """An operand is cut into 8 by 8 matrices, lines first. Each fills one register of each lane."""

    def __init__(self, group: Var, pair: Var, term: Var, term_guard: Expr) -> None:
        self._group, self._pair, self._term, self._term_guard = group, pair, term, term_guard

    def fragments(self, operand: Expr, line: Var) -> list[Expr]:
        """The registers of this lane, with zeros past the reduction's end."""
        corners = [(x, k) for k in (0, 8) for x in range(0, line.extent, 8)]
        loaded = self._load_matrices(operand, line)
        registers = []
        for n, (x, k) in enumerate(corners):
            bits, kept = [], []
            for side in (0, 1):
                term = index.weighted_sum([(self._pair, 2)], k + side)
                at = {line: index.add(self._group, x), self._term: term}
                value, term_guard = substitute([operand, self._term_guard], at)
                word = make.cast(make.bitcast(value, UINT16), UINT32)
                bits.append(make.op("shl", word, Const(16, UINT32)) if side else word)
                kept.append(
                    make.select(term_guard, Const(0xFFFF << 16 * side, UINT32), Const(0, UINT32))
                )
            both = loaded[n] if loaded else make.op("or", *bits)
            is_whole = self._term_guard is TRUE
            registers.append(both if is_whole else make.op("and", both, make.op("or", *kept)))
        return registers

    def _load_matrices(self, operand: Expr, line: Var) -> list[Expr] | None:
        """Uses `ldmatrix` if the rows or the columns are aligned runs in shared memory."""
        if not isinstance(operand, Read) or not isinstance(operand.buffer, Shared):
            return None
        flat = index.flatten(operand.indices, operand.buffer.strides)
        if operand.mask is not TRUE or flat.reads:
            return None
        # Lane 8 * m + r names row r of matrix m.
        lane = index.weighted_sum([(self._group, 4), (self._pair, 1)])
        row, matrix, tall = index.mod(lane, 8), index.floordiv(lane, 8), line.extent // 8
        corner = {
            line: index.mul(index.mod(matrix, tall), 8),
            self._term: index.mul(index.mod(index.floordiv(matrix, tall), 2), 8),
        }
        for name, along, across in (
            ("ldmatrix", self._term, line),
            ("ldmatrix.trans", line, self._term),
        ):
            terms, offset = index.terms_of(index.sub(flat, along))
            if index.stride(flat, along) == 1 and not any(n % 8 for n in (offset, *terms.values())):
                (start,) = substitute([operand], corner | {across: index.add(corner[across], row)})
                return _parts(make.op(name, Const(2 * tall, UINT32), start), 2 * tall)
        return None
