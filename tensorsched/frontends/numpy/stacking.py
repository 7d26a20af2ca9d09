"""The ways to join arrays that are concatenations of reshaped parts."""

from collections.abc import Iterable
from typing import Any

import numpy as np

from tensorsched.errors import ComputeError
from tensorsched.frontends.numpy.operands import Table, array, by_name


def append(arr: Any, values: Any, axis: int | None = None) -> Any:
    return np.concatenate([array(arr), array(values)], axis)


def column_stack(tup: Iterable[Any]) -> Any:
    return np.concatenate([x if x.ndim > 1 else np.atleast_2d(x).T for x in map(array, tup)], 1)


def dstack(tup: Iterable[Any]) -> Any:
    return np.concatenate([np.atleast_3d(array(each)) for each in tup], 2)


def block(arrays: Any) -> Any:
    leaves = _leaves(arrays, 0)
    if len(depths := {depth for depth, _ in leaves}) > 1:
        raise ComputeError("block's lists must all be nested equally deep. Wrap the bare arrays.")
    (depth,) = depths
    rank = max(depth, *(np.ndim(leaf) for _, leaf in leaves))

    def joined(item: Any, axis: int) -> Any:
        if isinstance(item, list):
            return np.concatenate([joined(each, axis + 1) for each in item], axis)
        return array(item)[(*[None] * (rank - np.ndim(item)), ...)]

    return joined(arrays, rank - depth)


def _leaves(item: Any, depth: int) -> list[tuple[int, Any]]:
    """The arrays in nested lists, each with the number of lists around it."""
    if isinstance(item, tuple) or (isinstance(item, list) and not item):
        raise ComputeError("block takes lists that are not empty, and no tuples.")
    if isinstance(item, list):
        return [leaf for each in item for leaf in _leaves(each, depth + 1)]
    return [(depth, item)]


FUNCTIONS: Table = by_name(append, column_stack, dstack, block)
