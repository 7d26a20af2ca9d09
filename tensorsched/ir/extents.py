"""Extents, which are ints or expressions of sizes, and what operators cannot do on them."""

from collections.abc import Iterable, Mapping
from typing import cast

import numpy as np

from tensorsched.ir import index, make
from tensorsched.ir.expr import Const, Expr, Op, SizeVar
from tensorsched.ir.meaning import meaning
from tensorsched.ir.walk import postorder, replace_nodes, rewrite

# What the rules aim at for a size that has no `typical`: several tiles and several tasks.
_USUAL_SIZE = 256


def as_extent(expr: Expr) -> int:
    """An int if the expression is constant. `ir.expr` says why both are annotated so."""
    if expr.lo != expr.hi and not (expr.sizes or expr.vars or expr.reads):
        # The index algebra leaves alone the test of a `where` on bools, floats or int64.
        expr = folded(expr)
    return expr.lo if expr.lo == expr.hi else cast(int, expr)


def folded(expr: Expr) -> Expr:
    """With every operator on constants evaluated, whatever its type."""
    return rewrite([expr], _evaluated_node)[0]


def _evaluated_node(node: Expr) -> Expr:
    args = [arg for arg in node.args if isinstance(arg, Const)]
    if not isinstance(node, Op) or len(args) < len(node.args):
        return node
    with np.errstate(all="ignore"):
        value = meaning(node)(*[np.asarray(arg.value, arg.dtype.numpy) for arg in args])
    return Const(np.asarray(value).item(), node.dtype)


def arithmetic(name: str, a: int | Expr, b: int | Expr) -> int:
    return as_extent(make.op(name, index.as_index(a), index.as_index(b)))


def is_fixed(*extents: int) -> bool:
    return all(isinstance(each, int) for each in extents)


def most(extent: int) -> int:
    """The highest value that the extent may have."""
    return extent if isinstance(extent, int) else extent.hi


def smaller(a: int, b: int) -> int:
    return min(a, b) if is_fixed(a, b) else as_extent(index.minimum(a, b))


def larger(a: int, b: int) -> int:
    return max(a, b) if is_fixed(a, b) else as_extent(index.maximum(a, b))


def greatest(extents: Iterable[int]) -> int:
    """The greatest of any number of extents, or 0. This tries no proof, since that is slow."""
    found = [*map(index.as_index, dict.fromkeys(extents))] or [index.as_index(0)]
    while len(found) > 1:
        a, b = found.pop(0), found.pop(0)
        gap = index.sub(a, b)
        if gap.lo >= 0 or gap.hi <= 0:
            found.append(a if gap.lo >= 0 else b)
        else:
            found.append(index.atom("max", (a, b), max(a.lo, b.lo), max(a.hi, b.hi)))
    return as_extent(found[0])


def ceil_div(a: int, b: int) -> int:
    return (a + b - 1) // b


def sizes_in(extents: Iterable[int | Expr]) -> list[SizeVar]:
    """The distinct sizes, each extent's in the order of their names."""
    groups = (each.sizes for each in extents if not isinstance(each, int))
    return list(dict.fromkeys(x for group in groups for x in sorted(group, key=lambda x: x.name)))


def evaluated(extent: int, values: Mapping[SizeVar, int]) -> int:
    """The extent with `values` in the place of those sizes."""
    if isinstance(extent, int):
        return extent
    if extent in values:
        return values[extent]
    given = {x: index.as_index(values[x]) for x in postorder([extent]) if x in values}
    return as_extent(replace_nodes([extent], given)[0])


def typical(extent: int) -> int:
    """The extent's value when each size has its typical one."""
    if isinstance(extent, int):
        return extent
    wanted = {x: _USUAL_SIZE if x.typical is None else x.typical for x in extent.sizes}
    return evaluated(extent, {x: min(max(value, x.lo), x.hi) for x, value in wanted.items()})
