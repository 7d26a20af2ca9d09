"""Operators that pick, move and join elements."""

import itertools
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np

from tensorsched import ops
from tensorsched.errors import ComputeError
from tensorsched.frontends.numpy.indexing import combine_at
from tensorsched.frontends.numpy.ufuncs import mapped
from tensorsched.frontends.torch.operators.table import along, cast, lowers, number
from tensorsched.language import Value, compute, update, where
from tensorsched.language.sizes import at_least, at_most
from tensorsched.ops.movement import as_divisor, inside

_COMBINERS = {"sum": "add", "prod": "mul", "amax": "max", "amin": "min"}


@lowers("view.default _unsafe_view")
def _view(_: str, x: Any, size: Sequence[int]) -> Any:
    return ops.reshape(x, size)


@lowers("as_strided")
def _as_strided(_: str, x: Any, size: Any, stride: Sequence[int], offset: int | None = None) -> Any:
    flat = ops.reshape(x, -1)
    return compute(
        size, lambda *i: flat[sum(map(operator.mul, stride, i), offset or 0)], name="as_strided"
    )


@lowers("permute")
def _permute(_: str, x: Any, dims: Sequence[int]) -> Any:
    return ops.transpose(x, dims)


@lowers("t transpose.int")
def _transpose(_: str, x: Any, first: int = 0, second: int = -1) -> Any:
    return np.swapaxes(x, first, second) if x.ndim else x


@lowers("expand")
def _expand(_: str, x: Any, size: Sequence[int], *, implicit: bool = False) -> Any:
    shape = tuple(x.shape[n - len(size)] if each == -1 else each for n, each in enumerate(size))
    return x if shape == x.shape else np.broadcast_to(x, shape)


@lowers("squeeze")
def _squeeze(_: str, x: Any, dim: Any = None) -> Any:
    dims = range(x.ndim) if dim is None else [dim] if isinstance(dim, int) else dim
    return np.squeeze(x, tuple(n for n in dims if x.shape[n] == 1)) if x.ndim else x


@lowers("unsqueeze")
def _unsqueeze(_: str, x: Any, dim: int) -> Any:
    return np.expand_dims(x, dim)


@lowers("slice.Tensor")
def _slice(_: str, x: Any, dim: int = 0, start: Any = None, end: Any = None, step: int = 1) -> Any:
    return x[along(x, dim, slice(start, end, step))]


@lowers("select.int")
def _select(_: str, x: Any, dim: int, index: int) -> Any:
    return x[along(x, dim, index)]


@lowers("split_with_sizes")
def _split(dtype: str, x: Any, sizes: Sequence[int], dim: int = 0) -> Any:
    edges = itertools.accumulate(sizes, initial=0)
    return [_slice(dtype, x, dim, *pair) for pair in itertools.pairwise(edges)]


@lowers("diagonal")
def _diagonal(_: str, x: Any, offset: int = 0, first: int = 0, second: int = 1) -> Any:
    first, second = first % x.ndim, second % x.ndim
    others = [n for n in range(x.ndim) if n not in (first, second)]
    row, column = at_least(-offset, 0), at_least(offset, 0)
    count = at_least(at_most(x.shape[first] - row, x.shape[second] - column), 0)

    def element(*i: Value) -> Any:
        at = dict(zip(others, i, strict=False)) | {first: i[-1] + row, second: i[-1] + column}
        return x[[at[n] for n in range(x.ndim)]]

    return compute((*(x.shape[n] for n in others), count), element, name="diagonal")


@lowers("unfold")
def _unfold(_: str, x: Any, dim: int, size: int, step: int) -> Any:
    if not x.ndim:
        return x[None][:size]
    dim %= x.ndim
    shape = *x.shape[:dim], (x.shape[dim] - size) // step + 1, *x.shape[dim + 1 :], size
    return compute(
        shape, lambda *i: x[(*i[:dim], i[dim] * step + i[-1], *i[dim + 1 : -1])], name="unfold"
    )


@lowers("flip")
def _flip(_: str, x: Any, dims: Sequence[int]) -> Any:
    return np.flip(x, tuple(dims))


@lowers("roll")
def _roll(dtype: str, x: Any, shifts: Sequence[int], dims: Sequence[int] = ()) -> Any:
    """Unlike NumPy's, this takes shifts that are sizes."""
    if not dims:
        return ops.reshape(_roll(dtype, ops.reshape(x, -1), shifts, [0]), x.shape)
    moves = [0] * x.ndim
    for shift, dim in zip(shifts, dims, strict=True):
        moves[dim] += shift

    def element(*i: Value) -> Any:
        return x[[(k - by) % as_divisor(n) for k, by, n in zip(i, moves, x.shape, strict=True)]]

    return compute(x.shape, element, name="roll")


@lowers("repeat")
def _repeat(_: str, x: Any, repeats: Sequence[int]) -> Any:
    return np.tile(x, repeats)


@lowers("tril")
def _tril(_: str, x: Any, diagonal: int = 0) -> Any:
    return np.tril(x, diagonal)


@lowers("triu")
def _triu(_: str, x: Any, diagonal: int = 0) -> Any:
    return np.triu(x, diagonal)


@lowers("cat")
def _cat(dtype: str, tensors: Sequence[Any], dim: int = 0) -> Any:
    """An empty vector may be joined to anything."""
    parts = [cast(each, dtype) for each in tensors if each.shape != (0,)]
    return np.concatenate(parts, dim) if parts else cast(tensors[0], dtype)


def _padded(x: Any, widths: Sequence[int], mode: str, value: Any = 0) -> Any:
    """The widths start from the last axis, and a negative one cuts."""
    pairs = [*zip(widths[::2], widths[1::2], strict=True), *[(0, 0)] * x.ndim][: x.ndim][::-1]
    added = [[at_least(each, 0) for each in pair] for pair in pairs]
    grown = ops.pad(x, added, mode=mode, constant_values=value)
    cuts = tuple(slice(max(-before, 0), min(after, 0) or None) for before, after in pairs)
    return grown[cuts] if any(each < 0 for each in widths) else grown  # type: ignore[index]


@lowers("constant_pad_nd")
def _pad(dtype: str, x: Any, widths: Sequence[int], value: Any = 0) -> Any:
    return _padded(x, widths, "constant", number(value, dtype).item())


@lowers("reflection_pad1d reflection_pad2d reflection_pad3d")
def _reflect(_: str, x: Any, widths: Sequence[int]) -> Any:
    return _padded(x, widths, "reflect")


@lowers("replication_pad1d replication_pad2d replication_pad3d")
def _replicate(_: str, x: Any, widths: Sequence[int]) -> Any:
    return _padded(x, widths, "edge")


def _written(x: Any, key: Any, value: Any) -> Any:
    result = np.copy(x)
    result[key] = value
    return result


@lowers("slice_scatter")
def _slice_scatter(
    _: str, x: Any, value: Any, dim: int = 0, start: Any = None, end: Any = None, step: int = 1
) -> Any:
    return _written(x, along(x, dim, slice(start, end, step)), value)


@lowers("select_scatter")
def _select_scatter(_: str, x: Any, value: Any, dim: int, index: int) -> Any:
    return _written(x, along(x, dim, index), value)


@lowers("diagonal_scatter")
def _diagonal_scatter(
    dtype: str, x: Any, value: Any, offset: int = 0, first: int = 0, second: int = 1
) -> Any:
    first, second, value = first % x.ndim, second % x.ndim, cast(value, dtype)

    def element(*i: Value) -> Value:
        place = i[first] - at_least(-offset, 0)
        at = [*(k for n, k in enumerate(i) if n not in (first, second)), place]
        return where((i[second] - i[first] == offset) & inside(at, value.shape), value[at], x[i])

    return compute(x.shape, element, name="diagonal_scatter")


@lowers("index_put _unsafe_index_put")
def _index_put(
    dtype: str, x: Any, indices: Sequence[Any], value: Any, accumulate: bool = False
) -> Any:
    key = tuple(slice(None) if each is None else each for each in indices)
    if any(each is not None and each.dtype == "uint8" for each in indices):
        raise ComputeError("a mask of bytes is not supported")
    if not accumulate:
        return _written(x, key, value)
    combine_at(np.add, result := np.copy(x), key, cast(value, dtype))
    return result


@lowers("scatter.src scatter.value")
def _scatter(dtype: str, x: Any, dim: int, indices: Any, source: Any) -> Any:
    return _scattered(dtype, x, dim, indices, source, None)


@lowers("scatter_add")
def _scatter_add(dtype: str, x: Any, dim: int, indices: Any, source: Any) -> Any:
    return _scattered(dtype, x, dim, indices, source, "add")


@lowers("scatter_reduce.two")
def _scatter_reduce(
    dtype: str,
    x: Any,
    dim: int,
    indices: Any,
    source: Any,
    reduce: str,
    *,
    include_self: bool = True,
) -> Any:
    if reduce not in _COMBINERS or not include_self:
        raise ComputeError("a mean, and leaving out the old value, are not supported")
    return _scattered(dtype, x, dim, indices, source, _COMBINERS[reduce])


def _scattered(dtype: str, x: Any, dim: int, indices: Any, source: Any, combine: str | None) -> Any:
    """The indices may cover only the start of the source's axes, and of the other axes of `x`."""
    if not indices.size:
        return x
    base, indices = (each if each.ndim else each[None] for each in (x, indices))
    dim, values = dim % base.ndim, np.atleast_1d(np.full_like(x, source, shape=np.shape(source)))
    indices, is_number = _from_zero(indices, base.shape[dim]), not np.ndim(source)
    if combine and dtype in ("float16", "bfloat16"):
        raise ComputeError("PyTorch's rounding of 16-bit totals depends on the shapes")

    def point(*i: Value) -> Any:
        return (*i[:dim], indices[i], *i[dim + 1 :]), values[0 if is_number else i]

    return ops.reshape(update(base, indices.shape, point, combine=combine, name="scatter"), x.shape)


@lowers("index.Tensor _unsafe_index")
def _index(_: str, x: Any, indices: Sequence[Any]) -> Any:
    return x[tuple(slice(None) if each is None else each for each in indices)]


def _from_zero(indices: Any, size: int) -> Any:
    """Only `x[indices]` counts from the end. Elsewhere a negative index is out of range."""
    return mapped("indices", lambda n: where(n < 0, size, n), indices)


@lowers("embedding")
def _embedding(_: str, table: Any, indices: Any, *for_gradients: Any) -> Any:
    return np.take(table, _from_zero(indices, table.shape[0]), 0)


@lowers("index_select")
def _index_select(_: str, x: Any, dim: int, indices: Any) -> Any:
    if not x.ndim:
        return np.take(x[None], _from_zero(indices.reshape(()), 1))
    return np.take(x, _from_zero(indices.reshape(-1), x.shape[dim]), dim)


@lowers("gather")
def _gather(_: str, x: Any, dim: int, indices: Any, *, sparse_grad: bool = False) -> Any:
    """The indices may cover only the start of the other axes."""
    if not x.ndim or not indices.ndim or not indices.size:
        return np.take(x.reshape(-1), _from_zero(indices, x.size))
    used = [slice(None if n == dim % x.ndim else size) for n, size in enumerate(indices.shape)]
    return np.take_along_axis(x[tuple(used)], _from_zero(indices, x.shape[dim]), dim)
