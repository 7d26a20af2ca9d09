"""Finds the parts of a computation whose backward pass is better run a block at a time.

A *segment* starts at a product whose result is much larger than its operands and cheap to compute
again, as attention's scores are. It has the large arrays that follow from that and the statistics
of their rows, and it ends at the stages that make small arrays again. All of them must share an
axis along which their elements do not depend on each other. A block of that axis can then be
computed again and differentiated on its own, and no large array is ever stored whole.
"""

import math
from collections.abc import Callable, Container, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from tensorsched.ir import index
from tensorsched.ir.expr import Expr, Read, Var
from tensorsched.ir.extents import typical
from tensorsched.ir.walk import reads_in, rewrite, substitute
from tensorsched.language.definition import Array, Definition
from tensorsched.language.derivatives import Derivative, stated
from tensorsched.sketch.groups import is_contraction
from tensorsched.transforms.stages import finished, with_own_variables

# These are hand-set. A product starts a segment if its result has so many bytes, and is at least
# twice as large as its operands, or as many times as it has terms over `_CHEAP_TERMS`.
_LEAST_BYTES, _CHEAP_TERMS = 4 << 20, 32
# A block's arrays should stay in the caches, but a block of a product's rows is a factor of later
# products, which need so many terms to run at full speed.
_BLOCK_BYTES, _LEAST_ROWS = 1 << 20, 128


@dataclass(frozen=True, eq=False)
class Segment:
    """`rows` has, for each of its arrays in order, the axis that is cut into blocks of `height`."""

    rows: dict[Array, int]
    height: int

    @property
    def outputs(self) -> list[Array]:
        return [*self.rows]

    @property
    def extent(self) -> int:
        return next(array.shape[axis] for array, axis in self.rows.items())

    def block(self, start: Expr, count: int) -> dict[Array, Array]:
        """Each array declared again, for `count` rows from `start`."""
        copies: dict[Array, Array] = {}

        def moved(node: Expr) -> Expr:
            if not isinstance(node, Read) or node.buffer not in self.rows:
                return node
            assert isinstance(node.buffer, Array)
            indices, axis = [*node.indices], self.rows[node.buffer]
            indices[axis] = index.sub(indices[axis], start)
            return Read(copies[node.buffer], tuple(indices))

        def cut(stage: Definition, old: Var) -> tuple[Array, ...]:
            new = Var(old.name, count)
            place = {old: index.add(new, start)}
            stage = stage.map_expressions(lambda exprs: rewrite(substitute(exprs, place), moved))
            axes = tuple(new if each is old else each for each in stage.axes)
            return finished(with_own_variables(replace(stage, axes=axes)))

        for array, axis in self.rows.items():
            if array not in copies and (stage := array.producer):
                copies |= zip(stage.outputs, cut(stage, stage.axes[axis]), strict=True)
            if derivative := stated.get(array):
                operands = [copies[each] for each in derivative.operands]
                stated[copies[array]] = Derivative(operands.copy, derivative.pullback)
        return copies


def segments_in(
    order: Sequence[Array],
    results: Container[Array],
    is_plain: Callable[[Array], bool],
    operands: Callable[[Array], Sequence[Array]],
) -> Iterator[Segment]:
    """`order` has each array after all its `operands`. One that `is_plain` comes from its stage."""
    taken: set[Array] = set()
    for n, array in enumerate(order):
        if array in taken or not is_plain(array) or not _starts_a_segment(array):
            continue
        for axis, height in _ways_to_cut(array):
            rows = _grown({array: axis}, order[n + 1 :], results, is_plain, operands)
            if rows and taken.isdisjoint(rows):
                taken.update(rows)
                yield Segment(rows, height)
                break


def _starts_a_segment(array: Array) -> bool:
    stage = array.producer
    if not stage or not is_contraction(stage) or typical(array.bytes) < _LEAST_BYTES:
        return False
    reads = reads_in(stage.kind.expressions)
    terms = math.prod(typical(axis.extent) for axis in stage.reduce_axes)
    growth = typical(array.size) / max(sum(typical(read.buffer.size) for read in reads), 1)
    has_window = any(len(x.vars) > 1 for read in reads for x in read.indices)
    return not has_window and growth >= max(2, terms / _CHEAP_TERMS)


def _ways_to_cut(array: Array) -> Iterator[tuple[int, int]]:
    """Each axis that could be cut, outermost first, with the height of its blocks."""
    assert array.producer is not None
    reads = reads_in(array.producer.kind.expressions)
    for n, axis in enumerate(array.producer.axes):
        extent, is_batch = typical(axis.extent), all(axis in read.vars for read in reads)
        height = max(_BLOCK_BYTES * extent // typical(array.bytes), 1 if is_batch else _LEAST_ROWS)
        # Blocks of one height compile to simpler code.
        even = (each for each in range(height, 2 * height) if extent % each == 0)
        if 2 * (height := next(even, height)) <= extent:
            yield n, height


def _grown(
    rows: dict[Array, int],
    later: Sequence[Array],
    results: Container[Array],
    is_plain: Callable[[Array], bool],
    operands: Callable[[Array], Sequence[Array]],
) -> dict[Array, int] | None:
    """The segment that starts with the one array in `rows`, or None if it cannot be cut so."""
    (first,) = rows
    size, row = typical(first.size), min(map(typical, first.shape[-2:]))
    large, statistics, outside = {first}, set[Array](), set[Array]()
    for array in later:
        given = operands(array)
        is_inner = not large.isdisjoint(given) or not statistics.isdisjoint(given)
        may_join = is_inner and is_plain(array) and outside.isdisjoint(given)
        axis = _shared_axis(array, rows) if may_join else None
        if axis is None:
            if not large.isdisjoint(given):
                return None
            if any(each in rows or each in outside for each in given):
                outside.add(array)
            continue
        rows[array] = axis
        if 2 * typical(array.size) >= size:
            if array.producer and is_contraction(array.producer):  # It is too costly to repeat.
                return None
            large.add(array)
        elif typical(array.size) * row <= size:
            statistics.add(array)
    return None if any(each in results for each in large) else rows


def _shared_axis(array: Array, rows: dict[Any, int]) -> int | None:
    """The axis of an array's stage at which it reads the rows of all the segment's arrays."""
    stage = array.producer
    if (
        not stage
        or stage.update
        or (array in stated and not rows.keys() >= {*stated[array].operands})
    ):
        return None
    found = {x.indices[rows[x.buffer]] for x in reads_in(stage.expressions) if x.buffer in rows}
    extent = next(each.shape[axis] for each, axis in rows.items())
    for n, axis in enumerate(stage.axes):
        if found == {axis} and axis.extent == extent and axis is not stage.scan_var:
            return n
    return None
