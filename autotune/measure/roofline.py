"""Counts a computation's operations and bytes, which place it in the roofline model."""

import math
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import astuple, dataclass

from autotune.measure.probes import Probe, probes_of, score
from tensorsched.ir.expr import Buffer, Expr, Op, Var
from tensorsched.ir.extents import ceil_div
from tensorsched.ir.operators import MATH_FUNCTIONS
from tensorsched.ir.types import BOOL, INDEX
from tensorsched.ir.walk import postorder, reads_in
from tensorsched.language.definition import Computation, Definition
from tensorsched.language.ranges import is_unbounded, stop_of
from tensorsched.language.resizing import specialized

_ARITHMETIC = MATH_FUNCTIONS | {"add", "sub", "mul", "div", "floordiv", "mod", "min", "max", "sqrt"}


@dataclass(frozen=True)
class FlopsAndBytes:
    """The arithmetic of one call, and the least memory that it must read and write."""

    flops: int
    bytes_read: int
    bytes_written: int

    @property
    def bytes(self) -> int:
        return self.bytes_read + self.bytes_written


def flops_and_bytes(computation: Computation, probes: Sequence[Probe] = ()) -> FlopsAndBytes:
    """A multiply-add counts as two operations and a math function as one, in any type.

    With sizes, the counts at the probes are averaged as times are, so that rates come out right.
    """
    if computation.sizes:
        fixed = (specialized(computation, probe) for probe in probes or probes_of(computation))
        counts = zip(*(astuple(flops_and_bytes(each)) for each in fixed), strict=True)
        return FlopsAndBytes(*(round(score(each)) for each in counts))
    varying = set(computation.inputs)
    flops = 0
    for definition in computation.definitions:
        # What reads only constants is computed once, at build time.
        if not definition.inputs or not varying.isdisjoint(definition.inputs):
            varying.update(definition.outputs)
            flops += _stage_flops(definition)
    return FlopsAndBytes(
        flops, _bytes_read(computation), sum(array.bytes for array in computation.outputs)
    )


def usual_extent(stage: Definition, axis: Var) -> int:
    """An axis's extent. If that comes from data, the ranges are taken to divide what they read
    evenly among them, as the rows of a sparse matrix do."""
    if not (stage.reduction and is_unbounded(axis)):
        return axis.extent
    reads = reads_in(stage.reduction.terms)
    along = [
        n for x in reads for at, n in zip(x.indices, x.buffer.shape, strict=True) if axis in at.vars
    ]
    stop = stop_of(stage.reduction, axis)
    ranges = math.prod(var.extent for var in stage.axes if stop is not None and var in stop.vars)
    return ceil_div(max(along, default=1), max(ranges, 1))


def _bytes_read(computation: Computation) -> int:
    """The bytes of the inputs and constants, but of each no more than its reads can touch."""
    touched = Counter[Buffer]()
    for definition in computation.definitions:
        for read in reads_in(definition.expressions):
            is_regular = all(var.dtype is INDEX for var in read.vars)
            points = (
                [usual_extent(definition, v) for v in read.vars] if is_regular else definition.shape
            )
            touched[read.buffer] += math.prod(points) * read.dtype.bytes
    given = *computation.inputs, *computation.constants
    return sum(min(array.bytes, touched[array]) for array in given)


def _stage_flops(definition: Definition) -> int:
    each = _operations(definition.results)
    if reduction := definition.reduction:
        terms = math.prod(usual_extent(definition, axis) for axis in reduction.axes)
        each += terms * _operations((*reduction.terms, *reduction.monoid.combined))
    return each * math.prod(definition.shape)


def _operations(exprs: Iterable[Expr]) -> int:
    nodes = postorder(exprs, lambda node: node.dtype not in (INDEX, BOOL))
    return sum(isinstance(node, Op) and node.name in _ARITHMETIC for node in nodes)
