"""Lowers a stage to a statement, according to its kind."""

from collections.abc import Sequence
from functools import partial
from typing import assert_never

from tensorsched.ir import index, make
from tensorsched.ir.expr import FALSE, Expr, Read
from tensorsched.ir.stmt import NOTHING, Stmt, Store, block, when
from tensorsched.ir.walk import substitute
from tensorsched.language.kinds import Map, Reduction, Scan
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
            case _:
                assert_never(kind)

    def _map(self, results: Sequence[Expr]) -> Stmt:
        faults, values = self.lowered(results, self.element_guard)
        body = block([faults, Store(self.places, values, self.plan.streaming)])
        return self.scheduled_loops(self.plan.order, body, self.element_guard)

    def _reduction(self, reduction: Reduction) -> Stmt:
        return reduction_loops(self, reduction, partial(accumulate, self, reduction))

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
