"""What is known about a vector's lanes when the code is written."""

from collections.abc import Callable
from functools import lru_cache
from typing import Any, NamedTuple

from tensorsched.ir import index, make
from tensorsched.ir.expr import Const, Expr, Linear, Op, Read, Var
from tensorsched.ir.types import BOOL, INDEX
from tensorsched.ir.walk import postorder

Table = tuple[int, ...]

_FOLDS: dict[str, Callable[..., Any]] = {
    "floordiv": lambda a, b: a // b,
    "mod": lambda a, b: a % b,
    "mul": lambda a, b: a * b,
    "min": min,
    "max": max,
    "nonneg": lambda a: a >= 0,
    "and": lambda a, b: a and b,
    "or": lambda a, b: a or b,
    "not": lambda a: not a,
    "select": lambda c, a, b: a if c else b,
}


def table_of(expr: Expr, lane: Var) -> Table | None:
    """The value in each lane, for an index or a condition that depends on nothing else."""
    if expr.reads or expr.dtype not in (INDEX, BOOL) or len(expr.vars) > (lane in expr.vars):
        return None
    return _table(expr, lane.extent)


@lru_cache(maxsize=256)
def _table(expr: Expr, lanes: int) -> Table | None:
    tables: dict[Expr, Table] = {}
    for node in postorder([expr]):
        rows = zip(*(tables[arg] for arg in node.args), strict=True)
        if node.dtype not in (INDEX, BOOL):
            return None
        if isinstance(node, Var):
            tables[node] = tuple(range(lanes))
        elif isinstance(node, Const):
            tables[node] = (int(node.value),) * lanes
        elif isinstance(node, Linear):
            weights, start = node.coefficients, node.offset
            tables[node] = tuple(sum(map(int.__mul__, weights, row), start) for row in rows)
        elif isinstance(node, Op) and node.name in _FOLDS:
            tables[node] = tuple(int(_FOLDS[node.name](*row)) for row in rows)
        else:
            return None
    return tables[expr]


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
    """The part of the mask that is known now."""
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
