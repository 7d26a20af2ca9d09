"""Rough costs of expressions and stages, and the arithmetic of sizes that the rules share.

The costs are for a generic core. They, and the constants in the rules' own modules, are estimates
that were set by hand. They choose only the defaults, and the tuner measures the alternatives.
"""

import math
from collections.abc import Iterable

from tensorsched.ir import index
from tensorsched.ir.expr import TRUE, Expr, Op, is_op
from tensorsched.ir.extents import ceil_div as ceil_div
from tensorsched.ir.extents import larger, typical
from tensorsched.ir.operators import MATH_FUNCTIONS
from tensorsched.ir.types import INDEX
from tensorsched.ir.walk import postorder, reads_in
from tensorsched.language.definition import Definition
from tensorsched.language.ranges import is_unbounded
from tensorsched.lowering.vectors import lanes_for
from tensorsched.schedule.plan import Plan
from tensorsched.target import Target

# The core starts two vector operations and two loads in each cycle, as most recent ones can.
PER_CYCLE = 2
# The cycles from one multiply-add to the next on the same total.
LATENCY = 4
CACHE_LINE = 64
# How many simple operations a slow one counts as.
_OPERATIONS = {**dict.fromkeys(MATH_FUNCTIONS, 16), "div": 6, "sqrt": 8, "floordiv": 16, "mod": 16}
_STORE_CYCLES = 2
# A Zen 5 core was measured to read about this much from its second-level cache.
_BYTES_A_CYCLE, _MOST_BYTES_A_TERM = 24, 8
# Below this many cycles, waking a second thread costs about as much as it saves.
PARALLEL_CYCLES = 16_000


def arithmetic(exprs: Iterable[Expr]) -> int:
    """Count the vector operations, without the loads.

    Tests of indices are free, because loop partitioning removes them everywhere but at the edges.
    """
    nodes = postorder(exprs, lambda node: node.dtype is not INDEX)
    return sum(
        _OPERATIONS.get(node.name, 1)
        for node in nodes
        if isinstance(node, Op) and not is_guard(node) and not _tests_indices(node)
    )


def is_guard(node: Expr) -> bool:
    """Whether a node selects by a test of indices, as padding does."""
    return is_op(node, "select") and _tests_indices(node.args[0])


def _tests_indices(node: Expr) -> bool:
    if not is_op(node, "nonneg", "and", "or", "not") or node.reads:
        return False
    return all(var.dtype is INDEX for var in node.vars)


def operations_per_term(definition: Definition) -> int:
    """The operations for one term of a reduction, including the one that combines it."""
    assert definition.reduction is not None
    terms, combined = definition.reduction.terms, definition.reduction.monoid.combined
    term = terms[0].args[1] if is_guard(terms[0]) else terms[0]
    fused = is_op(term, "mul") and is_op(combined[0], "add") and term.dtype.is_float
    return max(arithmetic(terms) + arithmetic(combined) - fused, 1)


def operations_per_point(definition: Definition) -> int:
    """The operations and loads for one term of a reduction, or else for one element."""
    if definition.reduction:
        return operations_per_term(definition) + len(reads_in(definition.reduction.terms))
    return arithmetic(definition.results) + len(reads_in(definition.results))


def points(definition: Definition) -> int:
    """How many times the stage's innermost statement runs."""
    return math.prod(axis.extent for axis in (*definition.axes, *definition.reduce_axes))


def cycles(definition: Definition, lanes: int) -> float:
    """The cycles for the whole stage on one core, if it is fully vectorized."""
    stores = math.prod(definition.shape) * _STORE_CYCLES
    return (points(definition) * operations_per_point(definition) / PER_CYCLE + stores) / lanes


def streaming_cycles(definition: Definition) -> float:
    """The least cycles for a reduction to read its operands, as a matrix times a vector must."""
    read = sum(typical(array.bytes) for array in definition.inputs)
    return min(read, points(definition) * _MOST_BYTES_A_TERM) / _BYTES_A_CYCLE


def threads_pay(plans: Iterable[Plan], target: Target) -> Expr:
    """The test of the sizes that tells whether these stages are work enough for threads."""
    work, scale = 0, 64  # Whole numbers serve, if the unit is a fraction of a cycle.
    for plan in plans:
        each, lanes = plan.definition, lanes_for(plan.definition, target)
        if any(map(is_unbounded, each.reduce_axes)):
            return TRUE
        per_point = ceil_div(scale * operations_per_point(each), PER_CYCLE * lanes)
        per_element = ceil_div(scale * _STORE_CYCLES, lanes)
        # A short row takes a whole vector's time, however many of its lanes are idle.
        padded = math.prod(
            larger(axis.extent, lanes) if axis is plan.vector_axis else axis.extent
            for axis in (*each.axes, *each.reduce_axes)
        )
        work += padded * per_point + math.prod(each.shape) * per_element
    return index.at_most(PARALLEL_CYCLES * scale, work)


def floor_power_of_two(number: float) -> int:
    """The largest power of two that is at most `number`, but at least 1."""
    return 1 << max(int(number).bit_length() - 1, 0)


def even_part(extent: int, most: int, multiple: int = 1) -> int:
    """A block size of at most about `most` that cuts `extent` into nearly equal blocks.

    It makes no more blocks than needed, and is a multiple of `multiple`. For example, an extent of
    100 with blocks of at most 64 gives 50, and not 64 with a remainder of 36.
    """
    units = ceil_div(extent, multiple)
    parts = ceil_div(units, max(most // multiple, 1))
    return ceil_div(units, parts) * multiple


def around(default: int, lowest: int, highest: int, reach: int = 3) -> list[int]:
    """A knob's options: `default`, halved and doubled up to `reach` times, within the bounds."""
    sizes = (int(default * 2.0**n) for n in range(-reach, reach + 1))
    return sorted({min(max(size, lowest), highest) for size in sizes})
