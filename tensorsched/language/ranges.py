"""The ranges that reductions run over, which may differ from one element to the next.

Such a range adds nothing to the IR. Its variable runs over a range that holds it for every element,
and the terms outside the element's own range are the identity:

    sum(A[i, k], k = reduce_axis(i + 1))      sum(where(k <= i, A[i, k], 0), k in range(n))

Any pass may therefore ignore it. Lowering finds those tests again with `range_tests`, and makes
them bounds of loops. An extent from data has no bound at all, so there it must.
"""

from typing import Any

from tensorsched import limits
from tensorsched.errors import ComputeError
from tensorsched.ir import index, make
from tensorsched.ir.expr import TRUE, Const, Expr, Var, is_op
from tensorsched.ir.extents import as_extent, most
from tensorsched.ir.inequalities import bound
from tensorsched.ir.printer import quote
from tensorsched.ir.types import INDEX, INT64
from tensorsched.language.functions import maximum, minimum
from tensorsched.language.kinds import Reduction
from tensorsched.language.tensor import checked_name, checked_shape
from tensorsched.language.value import Operand, Value, as_value

# The extent of a variable whose range comes from data. No tensor has as many elements.
UNBOUNDED = limits.TENSOR_ELEMENTS + 1
# A shorter loop is usually unrolled, so it keeps its tests as masks. Padded windows have such.
_SHORTEST_SKIPPED = 32


class ReduceAxis(Value):
    """An index that a reduction runs over. Terms count only where `_in_range` holds."""

    __slots__ = ("_in_range", "_var")

    def __init__(self, var: Var, first: Value, in_range: Expr = TRUE) -> None:
        position = first + Value(var)
        super().__init__(var if first._expr is index.as_index(0) else position._expr, weak=True)
        self._var, self._in_range = var, in_range


def reduce_axis(extent: Any, start: Operand = 0, *, name: str = "k") -> Value:
    """An index from `start` to `start + extent - 1`, for a reduction's `axis=`.

    It may serve several reductions. In a body, both numbers may use its indices or come from data.
    """
    first = _integer(start, "start", checked_name(name))
    if isinstance(extent, Value) and extent._expr.dtype is INDEX and not extent._expr.vars:
        extent = maximum(extent, 0)  # It may be what is left of `i - 1` where `i` can only be 0.
    if not isinstance(extent, Value) or (extent._expr.dtype is INDEX and not extent._expr.vars):
        (size,) = checked_shape((extent,), name)
        return ReduceAxis(Var(name, size), first)
    count = _integer(extent, "extent", name)._expr
    if count.dtype is not INDEX:
        data = maximum(minimum(extent.astype("int64"), limits.TENSOR_ELEMENTS), 0)._expr
        var, count = Var(name, UNBOUNDED), make.op("clamp", data, index.as_index(UNBOUNDED))
        return ReduceAxis(var, first, index.less(var, count))
    stop = index.add(first._expr, count) if first._expr.dtype is INDEX else None
    if stop is None or stop.vars:
        var = Var(name, _extent(bound(count, upper=True)))
        return ReduceAxis(var, first, index.less(var, count))
    # Where all the ranges end together, as in an upper triangle, elements share their last terms.
    lowest = bound(first._expr, upper=False)
    var = Var(name, _extent(index.sub(stop, lowest)))
    return ReduceAxis(var, Value(lowest), index.at_most(first._expr, index.add(lowest, var)))


def _integer(given: Any, what: str, name: str) -> Value:
    value = as_value(given)
    if isinstance(value._expr, Const) and value._expr.dtype.is_integer:
        return as_value(int(value._expr.value))
    if not value._expr.dtype.is_integer:
        raise ComputeError(
            f"the {what} of {quote(name)} is {value.dtype}, not an integer. "
            'Divide with //, or convert with .astype("int64").'
        )
    return value if value._expr.dtype is INDEX else value.astype(INT64.name)


def _extent(expr: Expr) -> int:
    return as_extent(index.maximum(expr, 0))


def is_unbounded(axis: Var) -> bool:
    return axis.extent == UNBOUNDED


def range_tests(reduction: Reduction) -> list[Expr]:
    """The tests that limit a long axis from one side, and without which all terms are neutral."""
    found: list[Expr] | None = None
    for term, neutral in zip(reduction.terms, reduction.monoid.identity, strict=True):
        own = []
        while is_op(term, "select") and term.args[2] is neutral:
            own += make.conjuncts(term.args[0])
            term = term.args[1]
        if term is not neutral:
            found = own if found is None else [test for test in found if test in own]
    long = [axis for axis in reduction.axes if most(axis.extent) >= _SHORTEST_SKIPPED]
    return [
        test
        for test in found or ()
        if is_op(test, "nonneg")
        and any(index.stride(test.args[0], axis) in (1, -1) for axis in long)
        and (not test.reads or any(map(is_unbounded, test.vars)))
    ]


def stop_of(reduction: Reduction, axis: Var) -> Expr | None:
    """Where the terms along `axis` end, if a test tells that.

    For an unbounded axis there always is such a test, unless all the terms are neutral.
    """
    for test in range_tests(reduction):
        if index.stride(test.args[0], axis) == -1 and (is_unbounded(axis) or not test.reads):
            return index.weighted_sum([(test.args[0], 1), (axis, 1)], 1)
    return index.as_index(0) if is_unbounded(axis) else None
