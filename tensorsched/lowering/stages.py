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
from tensorsched.lowering.loops import LoopBuilder
from tensorsched.lowering.nest import NestLayout
from tensorsched.lowering.reductions import accumulate, reduction_loops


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
                return self._map(self._scan_results(kind))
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

    def _update(self, update: Update) -> Stmt:
        (output,), mask, guard = self.definition.outputs, update.mask, self.element_guard
        if is_op(mask, "select") and mask.args[2] is FALSE and not mask.args[0].reads:
            # As a guard of the loops, a test of their indices costs nothing in the full tiles.
            guard = make.op("and", guard, substitute(mask.args[:1], self.position)[0])
            mask = mask.args[1]
        exprs = mask, *self.definition.results, *update.target
        faults, (mask, value, *target) = self.lowered(exprs, guard)
        inside = make.all_of([guard, self.nest.element(output, target).mask])
        if update.monoid:
            old = self.nest.element(output, target, inside if self.masks_unused_accesses else None)
            (value,) = combine(update.monoid, [old], [value])
        place = Read(output, tuple(target), make.op("and", inside, mask))
        body = block([faults, Store((place,), (value,))])
        return self.scheduled_loops(self.plan.order, body, guard)

    def _scan_results(self, scan: Scan) -> Sequence[Expr]:
        """A scan runs like a map whose results read the stage's own previous element."""
        definition = self.definition
        axes, step = list[Expr](definition.axes), definition.axes[scan.scan_axis]
        axes[scan.scan_axis] = index.sub(step, 1)
        previous = [
            make.select(index.less(step, 1), initial, Read(array, tuple(axes)))
            for initial, array in zip(scan.initial, definition.outputs, strict=True)
        ]
        return substitute(definition.results, dict(zip(scan.state, previous, strict=True)))
