"""Chooses the dot-product instruction for a sum of products, from the ranges of its two factors.

The fastest instructions multiply an unsigned byte by a signed one, and some of them saturate. So a
factor may be stored with an offset that brings it into the right type, or that makes the products
small enough. `cache_operand` takes such an offset out of the sum again.
"""

from collections.abc import Container, Iterator, Sequence
from typing import NamedTuple

from tensorsched.ir.expr import Expr, is_op
from tensorsched.ir.intervals import Interval
from tensorsched.ir.types import INT8, UINT8, DType
from tensorsched.language.definition import Definition
from tensorsched.language.stored_values import BY_DEFINITION
from tensorsched.lowering import costs
from tensorsched.schedule.custom_instruction import Instruction, admits, operands_in, runs_on
from tensorsched.schedule.instruction_set import built_in
from tensorsched.schedule.operands import UINT4, Part, factors_of, find_part, tensors_of
from tensorsched.target import Target

# An offset needs a sum of the other factor. This hand-set slowdown stands for that.
_OFFSET_SLOWDOWN = 1.02
# The plain code widens both factors, multiplies and adds. An instruction must beat that.
_PLAIN_OPERATIONS = 2


class DotProduct(NamedTuple):
    """An instruction, and the types that it wants. A factor needs its offset if it has a `Part`."""

    instruction: Instruction
    panel_type: DType
    row_type: DType
    moved_panel: Part | None = None
    moved_row: Part | None = None


def choose_dot_product(
    stage: Definition, panel: Expr, row: Expr, stored: Sequence[Part], movable: Container[Expr],
    target: Target,
) -> DotProduct | None:  # fmt: skip
    """`stored` is how the panel would be kept if the instruction did not matter. Only a factor
    that is `movable` may get an offset."""
    assert stage.reduction is not None
    if {*factors_of(stage.reduction)} != {panel, row}:
        return None
    usable = [x for x in built_in().values() if x._operations and runs_on(x, target)]
    usable = [x for x in usable if x._reduction.state[0].dtype is panel.dtype]
    if panel.dtype.is_float:
        fitting = (x for x in usable if is_op(panel, "cast") and operands_in(stage, x))
        return next((DotProduct(x, *_types_of(x)) for x in fitting), None)
    terms = stage.reduce_axes[-1].extent

    def cycles(dot: DotProduct) -> float:
        each = dot.instruction
        moved = bool(dot.moved_panel) + bool(dot.moved_row)
        operations = (each._operations or 0) * costs.ceil_div(terms, each.group)
        return operations / each.lanes * _OFFSET_SLOWDOWN**moved

    def forms(factor: Expr) -> Sequence[Part | None]:
        return [None, *(_with_offsets(stage, factor) if factor in movable else ())]

    nibbles = [x for x in stored if x.expr is panel and x.dtype is UINT4]
    panels, rows = nibbles or forms(panel), forms(row)
    found = [
        DotProduct(each, *types, kept if kept and kept.offset else None, moved_row)
        for each in usable
        for kept in panels
        for moved_row in rows
        for types in _types(each, _values(panel, kept), _values(row, moved_row))
        if not kept or kept.dtype in (UINT4, types[0])  # The type of a copy decides its offset.
    ]
    best = min(found, key=cycles, default=None)
    plain = _PLAIN_OPERATIONS * terms * panel.dtype.bytes / target.vector_bytes
    return best if best and cycles(best) < plain else None


def _with_offsets(stage: Definition, factor: Expr) -> Iterator[Part]:
    for dtype in UINT8, INT8:
        part = find_part(stage, tensors_of(factor), dtype)
        if part and part.expr is factor and part.offset:
            yield part


def _values(factor: Expr, stored: Part | None) -> Interval:
    return stored.stored_range if stored else BY_DEFINITION.interval(factor)


def _types_of(instruction: Instruction) -> tuple[DType, DType]:
    left, right = instruction._operands
    return left.dtype, right.dtype


def _types(instruction: Instruction, panel: Interval, row: Interval) -> list[tuple[DType, DType]]:
    """The ways in which the two factors can be the instruction's operands."""
    products = [a * b for a in panel for b in row]
    if not admits(instruction, Interval(min(products), max(products))):
        return []
    left, right = _types_of(instruction)
    return [(a, b) for a, b in ((right, left), (left, right)) if panel.fits(a) and row.fits(b)]
