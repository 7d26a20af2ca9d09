"""Sorting and partitioning. A partition is a whole sort, which is one of the valid answers."""

from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from tensorsched import ops
from tensorsched.frontends.numpy.operands import Table, array, by_name
from tensorsched.frontends.numpy.variables import Variable, variable
from tensorsched.frontends.numpy.views import along_axis
from tensorsched.language import Tensor
from tensorsched.language.sizes import is_number
from tensorsched.ops import checks
from tensorsched.ops.sorting.operators import taken


def _is_stable(kind: Any, order: Any, stable: Any) -> bool:
    np.sort(np.empty(0), kind=kind, order=order, stable=stable)  # NumPy checks the options.
    return bool(stable) or (kind or "q")[0].lower() in ("m", "s")


def sort(
    a: Any, axis: int | None = -1, kind: Any = None, order: Any = None, *, stable: Any = None
) -> Tensor:
    if axis is not None:
        normalize_axis_index(axis, np.ndim(a))
    x, along = along_axis(a, axis)
    # Only floats can be equal and still be told apart, as -0.0 and 0.0 can.
    if _is_stable(kind, order, stable) and "float" in x.dtype:
        return taken(x, ops.argsort(x, along), along, "sort")
    return ops.sort(x, along)


def argsort(
    a: Any, axis: int | None = -1, kind: Any = None, order: Any = None, *, stable: Any = None
) -> Tensor:
    _is_stable(kind, order, stable)
    return ops.argsort(*along_axis(a, axis))


def _check_kth(a: Any, kth: Any, axis: int | None, kind: Any, order: Any) -> None:
    np.partition(np.empty(1), 0, kind=kind, order=order)  # NumPy checks the options.
    x, along = along_axis(a, axis)
    for each in () if isinstance(kth, Tensor) else checks.listed(kth):
        if isinstance(each, Tensor):
            continue
        if is_number(each) and not isinstance(each, int | np.integer):
            raise TypeError(f"kth must hold integers, got {each!r}")
        if not -x.shape[along] <= each < x.shape[along] and x.shape[along]:
            raise ValueError(f"kth(={each}) out of bounds ({x.shape[along]})")


def partition(
    a: Any, kth: Any, axis: int | None = -1, kind: Any = "introselect", order: Any = None
) -> Tensor:
    _check_kth(a, kth, axis, kind, order)
    return sort(a, axis)


def argpartition(
    a: Any, kth: Any, axis: int | None = -1, kind: Any = "introselect", order: Any = None
) -> Tensor:
    _check_kth(a, kth, axis, kind, order)
    return argsort(a, axis)


def lexsort(keys: Any, axis: int = -1) -> Tensor:
    """Each sort is stable, so the earlier keys settle the ties of the later ones."""
    columns = [*map(array, keys)]
    if not columns:
        raise TypeError("need sequence of keys with len > 0 in lexsort")
    if any(each.shape != columns[0].shape for each in columns):
        raise ValueError("all keys need to be the same shape")
    if not columns[0].ndim:
        return variable(np.int64(0))
    along = normalize_axis_index(axis, columns[0].ndim)
    order = ops.argsort(columns[0], along)
    for column in columns[1:]:
        moves = ops.argsort(taken(column, order, along, "lexsort.keys"), along)
        order = taken(order, moves, along, "lexsort")
    return order


def in_place(function: Any, a: Variable, *args: Any, **options: Any) -> None:
    """An array's method that does what `function` does, but to the array itself."""
    result = function(a, *args, **options)
    if result.ndim != a.ndim:
        raise TypeError(f"an array's .{function.__name__} needs an integer for its axis")
    a.write(result)


FUNCTIONS: Table = by_name(argpartition, argsort, lexsort, partition, sort)
