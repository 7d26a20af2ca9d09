"""Sorting, and the elements of a given rank. Of equal elements the first comes first."""

import math
from typing import Any

import numpy as np

from tensorsched import ops
from tensorsched.frontends.torch.operators.table import cast, lowers
from tensorsched.language import compute
from tensorsched.ops.sorting.operators import taken, with_nans_of
from tensorsched.ops.sorting.selection import neighbours


def _of_a_scalar(x: Any) -> tuple[Any, Any]:
    return x, np.zeros_like(x, "int64")


@lowers("sort.default sort.stable")
def sort(to: str, x: Any, dim: int = -1, descending: bool = False, *, stable: Any = None) -> Any:
    if not x.ndim:
        return _of_a_scalar(x)
    order = ops.argsort(x, dim, descending=descending)
    return taken(x, order, dim % x.ndim, "sort"), order


@lowers("topk.default")
def topk(to: str, x: Any, k: int, dim: int = -1, largest: bool = True, sorted: bool = True) -> Any:
    return ops.top_k(x, k, dim, largest=largest) if x.ndim else _of_a_scalar(x)


@lowers("median.default")
def median(to: str, x: Any) -> Any:
    """PyTorch's median is the lower of the middle two."""
    if not x.size:
        return np.full_like(x, cast(math.nan, to), shape=())
    row, rank = x.reshape(-1), compute((), lambda: (x.size - 1) // 2, name="median.rank")
    return with_nans_of(row, neighbours(row, rank, "median")[0])


@lowers("median.dim")
def median_along(to: str, x: Any, dim: int, keepdim: bool = False) -> Any:
    """A row with NaNs gives the first of them."""
    if not x.ndim:
        return _of_a_scalar(x)
    axis = dim % x.ndim
    length, nans = x.shape[axis], np.sum(np.isnan(x), axis, keepdims=True)
    rank: Any = np.where(nans > 0, length - nans, (length - 1) // 2)
    positions = taken(ops.argsort(x, axis), rank, axis, "median.indices")
    found: Any = taken(x, positions, axis, "median"), positions
    return found if keepdim else tuple(np.squeeze(each, axis) for each in found)
