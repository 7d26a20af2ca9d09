"""Rough costs on a core that does two vector operations and two loads in a cycle."""

import math
from collections.abc import Iterable

from tensorsched.ir.expr import MATH_FUNCTIONS, Expr, Op, is_op
from tensorsched.ir.types import INDEX
from tensorsched.ir.walk import postorder, reads_in
from tensorsched.language.definition import Definition

PER_CYCLE = 2
LATENCY = 4  # cycles from one multiply-add to the next on the same total
CACHE_LINE = 64
_OPERATIONS = {**dict.fromkeys(MATH_FUNCTIONS, 16), "div": 6, "sqrt": 8, "floordiv": 16, "mod": 16}


def arithmetic(exprs: Iterable[Expr]) -> int:
    """Vector operations, without loads. Tests of indices are free away from the edges."""
    nodes = postorder(exprs, lambda node: node.dtype is not INDEX)
    return sum(
        _OPERATIONS.get(node.name, 1)
        for node in nodes
        if isinstance(node, Op) and not is_guard(node) and not _tests_indices(node)
    )


def is_guard(node: Expr) -> bool:
    return is_op(node, "select") and _tests_indices(node.args[0])


def _tests_indices(node: Expr) -> bool:
    if not is_op(node, "nonneg", "and", "or", "not") or node.reads:
        return False
    return all(var.dtype is INDEX for var in node.vars)


def operations_per_term(definition: Definition) -> int:
    """Of a reduction, its combining step included."""
    assert definition.reduction is not None
    terms, combined = definition.reduction.terms, definition.reduction.monoid.combined
    fused = is_op(terms[0], "mul") and is_op(combined[0], "add") and terms[0].dtype.is_float
    return max(arithmetic(terms) + arithmetic(combined) - fused, 1)


def operations_per_point(definition: Definition) -> int:
    """For one term of a reduction, or else one element, with its loads."""
    if definition.reduction:
        return operations_per_term(definition) + len(reads_in(definition.reduction.terms))
    return arithmetic(definition.results) + len(reads_in(definition.results))


def points(definition: Definition) -> int:
    return math.prod(axis.extent for axis in (*definition.axes, *definition.reduce_axes))


def cycles(definition: Definition, lanes: int) -> float:
    """For the whole stage, on one core."""
    stores = math.prod(definition.shape) * 2
    return (points(definition) * operations_per_point(definition) / PER_CYCLE + stores) / lanes


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def even_part(extent: int, most: int, granule: int = 1) -> int:
    """A multiple of `granule` that cuts `extent` into as few parts as `most` does, but alike."""
    granules = ceil_div(extent, granule)
    parts = ceil_div(granules, max(most // granule, 1))
    return ceil_div(granules, parts) * granule


def around(default: int, lowest: int, highest: int, reach: int = 3) -> list[int]:
    """`default`, halved and doubled up to `reach` times, within the bounds."""
    sizes = (int(default * 2.0**n) for n in range(-reach, reach + 1))
    return sorted({min(max(size, lowest), highest) for size in sizes})
