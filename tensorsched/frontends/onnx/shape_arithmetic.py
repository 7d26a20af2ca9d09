"""Follows a model's arithmetic on shapes, where those have sizes in them.

`Shape` then gives a small tensor whose elements are expressions of sizes, and the usual operators
work on it. Where a shape is needed, as by `Reshape`, the definitions are written out for each
element, and their int64 arithmetic is taken back into the index algebra:

    Concat(Gather(Shape(x), 0) * 12, -1)      ->      [batch * 12, -1]
"""

import contextlib
import itertools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from tensorsched.errors import ComputeError
from tensorsched.ir import index, make
from tensorsched.ir.expr import Const, Expr, Op, Read, Var, is_op
from tensorsched.ir.extents import is_fixed
from tensorsched.ir.operators import COMPARISONS
from tensorsched.ir.types import INDEX, INT32, INT64
from tensorsched.ir.walk import rewrite, substitute
from tensorsched.language import Tensor, Value, compute
from tensorsched.language.definition import Array, combine
from tensorsched.language.gathers import as_gather, is_solvable
from tensorsched.language.interpret import interpret
from tensorsched.language.sizes import as_size_if_so
from tensorsched.language.value import apply

# Up to this many elements, what is known stays an array. Shapes and axes are far below it.
SMALL = 64
# Each node's result is written out at once, so a real one is never many stages deep.
_MOST_STAGES = 32


class _NotOfSizes(Exception):
    """An element depends on more than sizes and small constants."""


def elements_of(x: Tensor) -> list[Expr] | None:
    """Each element as an expression of sizes, if the tensor is small and depends on no more."""
    array = x._array
    if is_fixed(*array.shape) and array.size <= SMALL:
        with contextlib.suppress(_NotOfSizes):
            return [_element(array, at, _MOST_STAGES) for at in np.ndindex(array.shape)]
    return None


def element_of(x: Tensor, at: Sequence[int]) -> Expr | None:
    """As `elements_of`, for one element. Others may come from data."""
    with contextlib.suppress(_NotOfSizes):
        return _element(x._array, at, _MOST_STAGES)
    return None


def _element(array: Array, at: Sequence[int], stages: int) -> Expr:
    if array.data is not None:
        return Const(array.data[tuple(at)].item(), array.dtype)
    stage = array.producer
    if stage and stage.update and is_solvable(stage):
        return _element(as_gather(stage), at, stages)
    if stage is None or stage.scan_var or stage.update or not stages:
        raise _NotOfSizes
    place: dict[Var, Expr] = dict(zip(stage.axes, map(index.as_index, at), strict=True))

    def written_out(exprs: Sequence[Expr], values: dict[Var, Expr]) -> Sequence[Expr]:
        return rewrite(substitute(exprs, values), lambda node: _folded(node, stages - 1))

    if reduction := stage.reduction:
        extents = [axis.extent for axis in reduction.axes]
        if not is_fixed(*extents) or math.prod(extents) > SMALL:
            raise _NotOfSizes
        totals: Sequence[Expr] = reduction.monoid.identity
        for k in itertools.product(*map(range, extents)):
            terms = written_out(
                reduction.terms,
                place | dict(zip(reduction.axes, map(index.as_index, k), strict=True)),
            )
            totals = combine(reduction.monoid, totals, terms)
        place |= dict(zip(reduction.state, totals, strict=True))
    return written_out([stage.results[stage.outputs.index(array)]], place)[0]


def _folded(node: Expr, stages: int) -> Expr:
    if isinstance(node, Read):
        assert isinstance(node.buffer, Array)
        pairs = zip(node.indices, node.buffer.shape, strict=True)
        if not all(isinstance(x, Const) and is_fixed(n) and 0 <= x.lo < n for x, n in pairs):
            raise _NotOfSizes
        return _element(node.buffer, [x.lo for x in node.indices], stages)
    if not isinstance(node, Op):
        return node
    if node.name == "checked":
        element, position, extent, _ = node.args
        if not (isinstance(position, Const) and -extent.lo <= position.value < extent.lo):
            raise _NotOfSizes  # The call raises the error.
        return element
    if all(isinstance(arg, Const) for arg in node.args):
        return Const(interpret([node], {})[0].item(), node.dtype)
    return _in_the_algebra(node) or node


def _as_index(expr: Expr) -> Expr | None:
    """No size reaches 2**31 in a model that takes its shapes through int32."""
    if expr.dtype not in (INT32, INT64):
        return None
    if isinstance(expr, Const):
        return index.as_index(int(expr.value))
    return expr.args[0] if is_op(expr, "cast") and expr.args[0].dtype is INDEX else None


def _in_the_algebra(node: Op) -> Expr | None:
    is_select = node.name == "select"
    args = [found for arg in node.args[is_select:] if (found := _as_index(arg))]
    if len(args) < len(node.args) - is_select:
        return None
    if is_select or node.name == "cast":
        found = make.select(node.args[0], *args) if is_select else args[0]
        return make.cast(found, node.dtype) if node.dtype in (INT32, INT64) else None
    with contextlib.suppress(ComputeError):
        found = apply(node.name, *map(Value, args))._expr
        if found.dtype is INDEX or node.name in COMPARISONS:
            return make.cast(found, node.dtype)
    return None


def as_numbers(elements: Sequence[Expr]) -> list[Any]:
    """Python's numbers, and sizes."""
    plain = [_as_index(each) or each for each in elements]
    return [x.value if isinstance(x, Const) else as_size_if_so(Value(x, weak=True)) for x in plain]


def table_of(elements: Sequence[Expr], shape: Sequence[int]) -> Any:
    """An array if all the elements are numbers, and else a tensor that reads no other."""
    if all(isinstance(each, Const) for each in elements):
        return np.array(as_numbers(elements), elements[0].dtype.numpy).reshape(shape)

    def element(*i: Value) -> Value:
        strides = [math.prod(shape[n + 1 :]) for n in range(len(shape))]
        flat, found = index.flatten([each._expr for each in i], strides), elements[-1]
        for n in reversed(range(len(elements) - 1)):
            found = make.select(index.at_most(flat, n), elements[n], found)
        return Value(found)

    return compute(shape, element, name="shape")


def is_table(x: object) -> bool:
    """Whether it is a tensor as `table_of` makes them."""
    stage = x._array.producer if isinstance(x, Tensor) else None
    return stage is not None and not stage.inputs and bool(stage.sizes) and is_fixed(*stage.shape)
