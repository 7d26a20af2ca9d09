"""Matrix products on tensor cores: `mma`, by one warp, and Hopper's `wgmma`, by four.

Both spread their totals alike. Each warp has 16 rows, and its lane `4 * g + t` has the rows `g` and
`g + 8`, at the columns `2 * t` and `2 * t + 1` of every 8. The unrolled loops around the
instruction make a *batch*, whose `wgmma` are started together and waited for together.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from tensorsched.errors import ScheduleError
from tensorsched.ir import index, make
from tensorsched.ir.expr import TRUE, ZERO, Buffer, Expr, Read, Var
from tensorsched.ir.printer import quote
from tensorsched.ir.stmt import Command, LoopKind, Stmt, Store, block, when
from tensorsched.ir.types import UINT32
from tensorsched.ir.walk import substitute
from tensorsched.lowering.gpu.layout import KernelLayout
from tensorsched.lowering.gpu.operands import Operand, parts
from tensorsched.lowering.loops import LoopBuilder
from tensorsched.schedule.custom_instruction import runs_on
from tensorsched.schedule.plan import Loop, Plan
from tensorsched.schedule.products import Product, product_in
from tensorsched.schedule.threads import WARP_ROWS, axes_moved, check_tile
from tensorsched.target import Target


class Core(NamedTuple):
    """The variables of the loops that one instruction does, which end a stage's plan.

    A row is `16 * warp + 8 * half + group`, and a column `8 * octet + 2 * pair + side`.
    """

    warp: Var
    half: Var
    group: Var
    octet: Var
    pair: Var
    side: Var
    term: Var


CORE_LOOPS = len(Core._fields)
# `ptxas` cannot spill a `wgmma`'s totals, and asks for 26 registers or a few more beside them.
_REGISTERS_OF_A_BLOCK, _OTHER_REGISTERS = 65_536, 40


def fit_warps(
    plan: Plan, extents: Mapping[Loop, int], target: Target
) -> tuple[Plan, Mapping[Loop, int]]:
    """Splits the loops of a tile into those of a `Core`."""
    instruction = plan.instruction
    assert instruction is not None
    check_tile(plan, extents)
    (rows, columns, terms), sizes = plan.loops[-3:], dict(extents)
    plan, warp, of_warp = plan.split(rows, WARP_ROWS)
    plan, half, group = plan.split(of_warp, 8)
    plan, octet, of_octet = plan.split(columns, 8)
    plan, pair, side = plan.split(of_octet, 2)
    plan, once, term = plan.split(terms, instruction.group)
    sizes |= {warp: instruction.rows // WARP_ROWS, of_warp: WARP_ROWS, half: 2, group: 8}
    sizes |= {octet: -(-extents[columns] // 8), of_octet: 8, pair: 4, side: 2}
    sizes |= {once: 1, term: instruction.group}
    kinds: dict[Loop, LoopKind] = dict.fromkeys((warp, group, pair), "lane")
    kinds |= dict.fromkeys((half, octet, side), "unrolled")
    plan = replace(
        plan,
        loops=(*plan.loops[: -CORE_LOOPS - 1], once, warp, half, group, octet, pair, side, term),
        kinds={**plan.kinds, **kinds},
        instruction=instruction if runs_on(instruction, target) else None,
    )
    return plan, sizes


class Batch:
    """The instructions of the unrolled `loops`, which add a stage's terms to `total`."""

    def __init__(
        self, stage: LoopBuilder, kernel: KernelLayout, loops: Sequence[Loop], total: Read
    ) -> None:
        plan, variables = stage.plan, stage.geometry.variables
        self.stage, self.kernel, self.loops, self.total = stage, kernel, loops, total
        core_loops = dict(zip(Core._fields, plan.loops[-CORE_LOOPS:], strict=True))
        self.core = Core(*map(variables.__getitem__, core_loops.values()))
        self.moving = {*self.core, *(variables[each] for each in loops)}
        found = plan.instruction and product_in(stage.definition, plan.instruction)
        assert found and plan.instruction
        product = found.oriented(*(axes_moved(plan, core_loops[x]) for x in ("group", "pair")))
        assert product is not None
        self.product: Product = product
        self.is_asynchronous = plan.instruction.rows > WARP_ROWS
        _, (self.a, self.b, guard) = stage.lowered([product.a, product.b, product.guard], TRUE)
        self.guard = make.all_of([stage.term_guard, guard])
        # These tests are the same throughout the batch, so one branch around it can make them.
        fixed = self.moving | kernel.thread_vars
        self.entry = make.all_of(x for x in make.conjuncts(self.guard) if x.vars.isdisjoint(fixed))
        self.tests = [x for x in make.conjuncts(self.guard) if not x.vars.isdisjoint(fixed)]
        self._name = plan.instruction.name
        if product.a.dtype is not product.b.dtype and not product.is_softmax:
            self._name = f"mma.{product.a.dtype}_{product.b.dtype}"

    def masks_for(self, declared: Expr, lowered: Expr) -> list[Expr]:
        """The tests where an operand must be made zero, because it is not padded with zeros."""
        if not isinstance(declared, Read) or declared.buffer not in self.kernel.zero_filled:
            return self.tests
        if not isinstance(lowered, Read) or lowered.mask is not TRUE:
            return self.tests
        at = substitute(declared.indices, self.stage.position)
        padded = make.conjuncts(make.within(at, declared.buffer.shape))
        return [test for test in self.tests if test not in padded]

    def holds_throughout(self, tests: Sequence[Expr]) -> Expr:
        """A test that all threads agree on, and that implies `tests` in the whole batch."""
        moving = self.moving | self.kernel.thread_vars
        split = (index.separate(test.args[0], moving) for test in tests)
        return make.all_of(index.nonneg(index.add(fixed, rest.lo)) for fixed, rest in split)

    def sum_of_products(self, may_lag: bool) -> tuple[Stmt, bool]:
        """The batch, and whether it is left in flight, for its pipeline to commit and wait for."""
        a_tests = self.masks_for(self.product.a, self.a)
        b_tests = self.masks_for(self.product.b, self.b)
        return self.multiply(self.a, a_tests, b_tests, may_lag)

    def multiply(
        self, a: Expr, a_tests: Sequence[Expr], b_tests: Sequence[Expr], may_lag: bool = False
    ) -> tuple[Stmt, bool]:
        """Multiplies `a` by the right operand, each with zeros where its tests fail."""
        if self.is_asynchronous:
            return self._wgmma(a, make.all_of(a_tests), make.all_of(b_tests), may_lag)
        # Masks cost instructions, so all steps but the last get a version that has none.
        is_whole = self.holds_throughout([*a_tests, *b_tests])
        masked = self._mma(a, make.all_of(a_tests), make.all_of(b_tests))
        return when(is_whole, self._mma(a, TRUE, TRUE), masked), False

    def _rows(self, a: Expr, guard: Expr, of_all_warps: bool = False) -> Operand:
        core = self.core
        return self._along("row", a, guard, core.group, core.half, *[core.warp] * of_all_warps)

    def _columns(self, guard: Expr) -> Operand:
        return self._along("column", self.b, guard, self.core.side, self.core.pair, self.core.octet)

    def _along(self, name: str, value: Expr, guard: Expr, *digits: Var) -> Operand:
        """The operand as a function of one variable, which has these `digits`, lowest first."""
        line, at, step = Var(name, math.prod(each.extent for each in digits)), {}, 1
        for digit in digits:
            at[digit], step = (
                index.mod(index.floordiv(line, step), digit.extent),
                step * digit.extent,
            )
        return Operand(substitute([value], at)[0], line, self.core.term, guard)

    def _totals(self) -> tuple[Read, ...]:
        """A lane's totals of one instruction, in the order of its registers."""
        core, indices = self.core, self.total.indices
        places = (
            dict(zip((core.octet, core.half, core.side), map(index.as_index, at), strict=True))
            for at in itertools.product(range(core.octet.extent), (0, 1), (0, 1))
        )
        return tuple(Read(self.total.buffer, substitute(indices, at)) for at in places)

    def _mma(self, a: Expr, a_guard: Expr, b_guard: Expr) -> Stmt:
        core, totals, right = self.core, self._totals(), self._columns(b_guard)
        tiles = [self.stage.geometry.variables[x] for x in self.loops if not x.is_reduction]
        tiles = [var for var in tiles if var in right.value.vars and var.extent % 2 == 0]
        words = self._rows(a, a_guard).words(core.group, core.pair)
        words += right.words(core.group, core.pair, tiles[-1] if tiles else None)
        return self.stage.plain_loops(self.loops, _update(self._name, totals, *words))

    def _wgmma(self, a: Expr, a_guard: Expr, b_guard: Expr, may_lag: bool) -> tuple[Stmt, bool]:
        stage, core, totals = self.stage, self.core, self._totals()
        what = f"{quote(stage.plan.name)} cannot use the instruction {quote(self._name)}"
        if isinstance(right := self._columns(b_guard).descriptor(), str):
            raise ScheduleError(f"{what}: the operand along its columns {right}.")
        threads = self.kernel.thread.extent
        if len(totals) + _OTHER_REGISTERS > _REGISTERS_OF_A_BLOCK // threads:
            raise ScheduleError(
                f"{what}: {threads:,} threads have too few registers for {2 * len(totals)} "
                "columns. Use fewer threads, or fewer columns."
            )
        before, buffers = list[Stmt](), tuple[Buffer, ...]()
        if not isinstance(described := self._rows(a, a_guard, of_all_warps=True).descriptor(), str):
            left: Sequence[Expr] = [described]
        else:  # All of the batch's words must be in their registers before its fence.
            words = self._rows(a, a_guard).words(core.group, core.pair)
            variables = stage.geometry.variables
            loops = [x for x in self.loops if any(variables[x] in each.vars for each in words)]
            shape = (*(variables[x].extent for x in loops), len(words))
            buffers = (Buffer(f"{stage.plan.name}.operand", shape, UINT32),)
            at = [variables[x] for x in loops]
            left = kept = tuple(Read(buffers[0], (*at, index.as_index(n))) for n in range(4))
            pinned = parts(make.op("before_wgmma", *words), len(words))
            before.append(stage.plain_loops(loops, Store(kept, tuple(pinned))))
        tiles = [each for each in self.loops if not each.is_reduction]
        before.append(stage.plain_loops(tiles, _update("before_wgmma", totals)))
        products = stage.plain_loops(self.loops, _update(self._name, totals, *left, right))
        lags = may_lag and not buffers
        end = [] if lags else [Command("wgmma.commit"), self.wait()]
        return block([*before, Command("wgmma.fence"), products, *end], buffers), lags

    def wait(self) -> Stmt:
        """Waits for all the products in flight, so that their totals can be read."""
        tiles = [each for each in self.loops if not each.is_reduction]
        settle = self.stage.plain_loops(tiles, _update("after_wgmma", self._totals()))
        return block([Command("wgmma.wait", (ZERO,)), settle])


def _update(name: str, totals: tuple[Read, ...], *operands: Expr) -> Stmt:
    return Store(totals, tuple(parts(make.op(name, *totals, *operands), len(totals))))
