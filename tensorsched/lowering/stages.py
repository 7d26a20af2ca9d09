"""Lowers a stage to a statement, according to its kind."""

from collections.abc import Sequence
from functools import partial
from typing import assert_never

from tensorsched.ir import index, make
from tensorsched.ir.expr import FALSE, Expr, Read, is_op
from tensorsched.ir.stmt import NOTHING, Stmt, Store, block, when
from tensorsched.ir.walk import substitute
from tensorsched.language.definition import combine
from tensorsched.language.kinds import Map, Reduction, Scan, Update
from tensorsched.language.overlaps import atomic_operator
from tensorsched.lowering.loops import LoopBuilder
from tensorsched.lowering.nest import NestLayout
from tensorsched.lowering.reductions import accumulate, reduction_loops
from tensorsched.lowering.scans import reading_the_output, scan_in_registers


def nest_statement(nest: NestLayout) -> Stmt:
    return StageBuilder(nest, nest.geometries[0]).statement()


class StageBuilder(LoopBuilder):
    def statement(self) -> Stmt:
        has_elements = make.all_of(index.less(0, extent) for extent in self.definition.shape)
        return NOTHING if has_elements is FALSE else when(has_elements, self._of_its_kind())

    def _of_its_kind(self) -> Stmt:
        definition = self.definition
        match kind := definition.kind:
            case Map():
                return self._map(definition.results)
            case Reduction():
                return self._reduction(kind)
            case Scan():
                return self._scan(kind)
            case Update():
                return self._update(kind)
            case _:
                assert_never(kind)

    def _map(self, results: Sequence[Expr]) -> Stmt:
        faults, values = self.lowered(results, self.element_guard)
        body = block([faults, Store(self.places, values, self.plan.streaming)])
        return self.scheduled_loops(self.plan.order, body, self.element_guard)

    def _reduction(self, reduction: Reduction) -> Stmt:
        return reduction_loops(self, reduction, partial(accumulate, self, reduction))

    def _scan(self, scan: Scan) -> Stmt:
        return scan_in_registers(self, scan) or self._map(reading_the_output(self.definition, scan))

    def _update(self, update: Update) -> Stmt:
        (output,), mask, guard = self.definition.outputs, update.mask, self.element_guard
        if is_op(mask, "select") and mask.args[2] is FALSE and not mask.args[0].reads:
            # As a guard of the loops, a test of their indices costs nothing in the full tiles.
            guard = make.op("and", guard, substitute(mask.args[:1], self.position)[0])
            mask = mask.args[1]
        exprs = mask, *self.definition.results, *update.target
        faults, (mask, value, *target) = self.lowered(exprs, guard)
        inside = make.all_of([guard, self.nest.element(output, target).mask])
        is_contested = not self.plan.sequential.isdisjoint(self.plan.bound)
        atomic = atomic_operator(self.definition) if is_contested else ""
        if update.monoid and not atomic:
            old = self.nest.element(output, target, inside if self.masks_unused_accesses else None)
            (value,) = combine(update.monoid, [old], [value])
        place = Read(output, tuple(target), make.op("and", inside, mask))
        body = block([faults, Store((place,), (value,), atomic=atomic)])
        return self.scheduled_loops(self.plan.order, body, guard)
