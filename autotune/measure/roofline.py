"""Counts a computation's operations and bytes, which place it in the roofline model."""

import math
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass

from tensorsched.ir.expr import Buffer, Expr, Op
from tensorsched.ir.operators import MATH_FUNCTIONS
from tensorsched.ir.types import BOOL, INDEX
from tensorsched.ir.walk import postorder, reads_in
from tensorsched.language.definition import Computation, Definition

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


def flops_and_bytes(computation: Computation) -> FlopsAndBytes:
    """A multiply-add counts as two operations and a math function as one, in any type."""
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


def _bytes_read(computation: Computation) -> int:
    """The bytes of the inputs and constants, but of each no more than its reads can touch."""
    touched = Counter[Buffer]()
    for definition in computation.definitions:
        for read in reads_in(definition.expressions):
            is_regular = all(var.dtype is INDEX for var in read.vars)
            points = [var.extent for var in read.vars] if is_regular else definition.shape
            touched[read.buffer] += math.prod(points) * read.dtype.bytes
    given = *computation.inputs, *computation.constants
    return sum(min(array.bytes, touched[array]) for array in given)


def _stage_flops(definition: Definition) -> int:
    each = _operations(definition.results)
    if reduction := definition.reduction:
        terms = math.prod(axis.extent for axis in reduction.axes)
        each += terms * _operations((*reduction.terms, *reduction.monoid.combined))
    return each * math.prod(definition.shape)


def _operations(exprs: Iterable[Expr]) -> int:
    nodes = postorder(exprs, lambda node: node.dtype not in (INDEX, BOOL))
    return sum(isinstance(node, Op) and node.name in _ARITHMETIC for node in nodes)
