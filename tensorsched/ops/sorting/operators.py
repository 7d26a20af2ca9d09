"""The operators that sort: they check their arguments, and turn any axis into rows of keys."""

import math
from collections.abc import Callable, Sequence

from tensorsched.errors import ComputeError
from tensorsched.language import Tensor, Value, compute, isnan, reduce_axis, reductions, where
from tensorsched.language.derivatives import differentiated_like
from tensorsched.language.sizes import is_number, surely
from tensorsched.ops import checks
from tensorsched.ops.elements import widened, within
from tensorsched.ops.movement import reshape, transpose
from tensorsched.ops.sorting import methods
from tensorsched.ops.sorting.keys import element_of, exact_key, tying_key
from tensorsched.ops.sorting.selection import neighbours


def sort(x: Tensor, /, axis: int = -1, *, descending: bool = False, name: str = "sort") -> Tensor:
    """The elements in order along `axis`. NaN is the greatest, and -0.0 is less than 0.0."""
    along = _checked_axis("sort", x, axis)
    keys = methods.sorted_keys(_keys(x, along, exact_key, descending, name), name)
    result = _from_rows(keys, along, lambda k: element_of(~k if descending else k, x.dtype), name)

    def by_positions(y: Tensor) -> Tensor:
        return taken(y, argsort(y, along, descending=descending, name=name), along, name)

    return differentiated_like(result, by_positions, x)


def argsort(
    x: Tensor, /, axis: int = -1, *, descending: bool = False, name: str = "argsort"
) -> Tensor:
    """The int64 positions that sort `x` along `axis`. Equal elements keep their order."""
    along = _checked_axis("argsort", x, axis)
    order = methods.stable_order(_keys(x, along, tying_key, descending, name), name)
    return _from_rows(order, along, lambda position: position, name)


def top_k(
    x: Tensor, /, k: int, axis: int = -1, *, largest: bool = True, name: str = "top_k"
) -> tuple[Tensor, Tensor]:
    """The `k` largest or smallest elements along `axis`, in order, and their int64 positions."""
    along, count = _checked_axis("top_k", x, axis), checks.extent(k, "top_k's k", 0)
    length = x.shape[along]
    if surely(count > length):
        raise ComputeError(f"top_k's k is {count}, and the axis has {length} elements.")
    order = methods.lowest(_keys(x, along, tying_key, largest, name), count, name)
    if not is_number(count, length):
        order = _unless_longer_than(order, length, name)
    positions = _from_rows(order, along, lambda position: position, f"{name}.indices")
    return taken(x, positions, along, name), positions


def _unless_longer_than(rows: Tensor, length: int, name: str) -> Tensor:
    """`rows`, but a call in which they are longer reads out of range, and so raises."""
    zeros = compute(length, lambda _: 0, name=f"the axis of {name}")
    return compute(rows.shape, lambda *i: rows[i] + zeros[i[-1]], name=f"{name}.checked")


def taken(x: Tensor, positions: Tensor, axis: int, name: str) -> Tensor:
    """The elements at `positions` along `axis`, which an operator here has found."""

    def element(*i: Value) -> Value:
        return x[(*i[:axis], within(positions[i], x.shape[axis]), *i[axis + 1 :])]

    return compute(positions.shape, element, name=name)


def median(
    x: Tensor,
    /,
    axis: int | Sequence[int] | None = None,
    *,
    keepdims: bool = False,
    name: str = "median",
) -> Tensor:
    """The middle element, or the mean of the middle two. It is NaN if any element is."""
    checks.tensors("median", input=x)
    rows, shape = as_rows(x, axis, keepdims, name)
    counts = compute(rows.shape[:-1], lambda *_: rows.shape[-1], name=f"{name}.count")
    return reshape(with_nans_of(rows, median_of_lowest(rows, counts, name)), shape, name=name)


def median_of_lowest(rows: Tensor, counts: Tensor, name: str) -> Tensor:
    """The median of so many of each row's lowest elements."""
    ranks = compute(counts.shape, lambda *i: (counts[i] - 1) // 2, name=f"{name}.rank")
    pair, dtype = neighbours(rows, ranks, name), rows.dtype if "float" in rows.dtype else "float64"

    def middle(*i: Value) -> Value:
        low, high = (widened(each[i].astype(dtype)) for each in pair)
        mean = where(counts[i] > 0, (low + high) / 2, math.nan)
        return where(counts[i] % 2 > 0, low, mean).astype(dtype)

    return compute(counts.shape, middle, name=f"{name}.middle")


def with_nans_of(rows: Tensor, found: Tensor) -> Tensor:
    """`found`, whose last axes tell the row, but NaN for a row that has a NaN."""
    if "float" not in rows.dtype:
        return found
    j, first = reduce_axis(rows.shape[-1], name="j"), found.ndim - rows.ndim + 1
    nans = compute(
        rows.shape[:-1],
        lambda *i: reductions.max(isnan(rows[(*i, j)]).astype("int32"), j),
        name=f"{found.name}.nans",
    )
    return compute(
        found.shape, lambda *i: where(nans[i[first:]] > 0, math.nan, found[i]), name=found.name
    )


def as_rows(
    x: Tensor, axis: int | Sequence[int] | None, keepdims: bool, name: str
) -> tuple[Tensor, list[int]]:
    """`x` with the axes joined into a last one, and the shape of a statistic over those axes."""
    given = range(x.ndim) if axis is None else checks.listed(axis)
    axes = sorted(checks.axis(each, x, f"{name}'s axis") for each in given)
    if len(set(axes)) < len(axes):
        raise ComputeError(f"{name}'s axis names one axis twice: {axis!r}.")
    kept = [n for n in range(x.ndim) if n not in axes]
    rows = transpose(x, [*kept, *axes], name=f"{name}.moved")
    if len(axes) != 1:
        joined = [*(x.shape[n] for n in kept), math.prod(x.shape[n] for n in axes)]
        rows = reshape(rows, joined, name=f"{name}.rows")
    shape = [1 if n in axes else x.shape[n] for n in range(x.ndim) if keepdims or n in kept]
    return rows, shape


def _checked_axis(function: str, x: Tensor, axis: int) -> int:
    checks.tensors(function, input=x)
    return checks.axis(axis, x, f"{function}'s axis")


def _keys(
    x: Tensor, axis: int, key_of: Callable[[Value], Value], descending: bool, name: str
) -> Tensor:
    def key(*i: Value) -> Value:
        rising = key_of(x[(*i[:axis], i[-1], *i[axis:-1])])
        return ~rising if descending else rising

    shape = (*x.shape[:axis], *x.shape[axis + 1 :], x.shape[axis])
    return compute(shape, key, name=f"{name}.keys")


def _from_rows(rows: Tensor, axis: int, convert: Callable[[Value], Value], name: str) -> Tensor:
    shape = (*rows.shape[:axis], rows.shape[-1], *rows.shape[axis:-1])
    return compute(shape, lambda *i: convert(rows[(*i[:axis], *i[axis + 1 :], i[axis])]), name=name)
