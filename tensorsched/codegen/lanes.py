"""What is known at compile time about each lane of a vector."""

import operator
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from tensorsched.ir import index, make
from tensorsched.ir.expr import Const, Expr, Linear, Op, Read, Var
from tensorsched.ir.types import BOOL, INDEX
from tensorsched.ir.walk import postorder
from tensorsched.language.elementwise import meaning

Table = tuple[int, ...]

# The operators of the index algebra and of its conditions.
_FOLDED = {"floordiv", "mod", "mul", "min", "max", "nonneg", "and", "or", "not", "select"}


def table_of(expr: Expr, lane: Var) -> Table | None:
    """The value in each lane, for an index or a condition that depends on nothing else."""
    if (
        expr.reads
        or expr.sizes
        or expr.dtype not in (INDEX, BOOL)
        or len(expr.vars) > (lane in expr.vars)
    ):
        return None
    return _table(expr, lane.extent)


@lru_cache(maxsize=256)
def _table(expr: Expr, lanes: int) -> Table | None:
    values: dict[Expr, Any] = {}
    for node in postorder([expr]):
        if node.dtype not in (INDEX, BOOL):
            return None
        args = [values[arg] for arg in node.args]
        # Indices are held as Python's integers, since a literal need not fit in an int64.
        if isinstance(node, Var):
            values[node] = np.arange(lanes, dtype=object)
        elif isinstance(node, Const):
            values[node] = np.full(lanes, node.value, object if node.dtype is INDEX else bool)
        elif isinstance(node, Linear):
            values[node] = sum(map(operator.mul, args, node.coefficients), node.offset)
        elif isinstance(node, Op) and node.name in _FOLDED:
            values[node] = meaning(node)(*args)
        else:
            return None
    return tuple(map(int, values[expr].tolist()))


class Access(NamedTuple):
    """A place in memory, taken apart by how each piece depends on the lane."""

    base: Expr
    """The flat index, without its constant and what depends on the lane."""
    shift: int
    spread: Expr
    """The part that depends on the lane."""
    offsets: Table | None
    """The same as numbers, if it depends on nothing else."""
    everywhere: Expr
    """The part of the mask that is the same in all lanes."""
    active: Table
    """The part of the mask that is known at compile time, for each lane."""
    varying: Expr
    """The rest of the mask."""

    @property
    def is_contiguous(self) -> bool:
        offsets = self.offsets
        return offsets is not None and all(x == offsets[0] + n for n, x in enumerate(offsets))


def access_of(place: Read, lane: Var) -> Access:
    outside, spread = index.separate(index.flatten(place.indices, place.buffer.strides), [lane])
    terms, shift = index.terms_of(outside)
    everywhere, varying, active = [], [], (1,) * lane.extent
    for part in make.conjuncts(place.mask):
        if lane not in part.vars:
            everywhere.append(part)
        elif table := table_of(part, lane):
            active = tuple(map(min, active, table))
        else:
            varying.append(part)
    return Access(
        index.weighted_sum(terms.items()),
        shift,
        spread,
        table_of(spread, lane),
        make.all_of(everywhere),
        active,
        make.all_of(varying),
    )
