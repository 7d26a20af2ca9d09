"""Which of NumPy's functions can be traced, and what stands for each."""

import contextlib
import math
import operator
from functools import partial
from typing import Any

import numpy as np

from tensorsched.frontends.numpy import (
    calculus,
    comparisons,
    counting,
    elementwise,
    indexing,
    joining,
    making,
    matrices,
    nans,
    norms,
    products,
    putting,
    quantiles,
    reductions,
    sets,
    sorting,
    stacking,
    statistics,
    ufuncs,
    views,
)
from tensorsched.frontends.numpy.operands import Function, Table, by_name
from tensorsched.frontends.numpy.variables import fresh, variable
from tensorsched.frontends.numpy.views import broadcast_to, reshape, viewed
from tensorsched.ops import checks

# NumPy's own code says what these give. They never copy, so they read no element.
_VIEWS = (
    *("transpose", "matrix_transpose", "linalg.matrix_transpose", "swapaxes", "moveaxis"),
    *("rollaxis", "squeeze", "expand_dims", "atleast_1d", "atleast_2d", "atleast_3d"),
    *("flip", "fliplr", "flipud", "rot90"),
)


def _of_numpy(name: str) -> Any:
    return operator.attrgetter(name)(np)


def _view(function: Function, a: Any, /, *args: Any, **options: Any) -> Any:
    if function is np.flip and not a.ndim:  # of which NumPy gives a scalar
        return fresh(a)
    if args and function in (np.atleast_1d, np.atleast_2d, np.atleast_3d):
        return tuple(map(function, (a, *args)))
    if function is np.squeeze and (*args, options.get("axis"))[0] is None:
        args, options = (tuple(n for n, size in enumerate(a.shape) if size == 1),), {}
    return viewed(function.__name__, lambda array: function(array, *args, **options), a)


def _split_along(axis: int, least_rank: int, ary: Any, indices_or_sections: Any) -> list[Any]:
    if ary.ndim < least_rank:
        raise ValueError(f"this split needs an array of {least_rank} or more dimensions")
    return views.split(ary, indices_or_sections, min(axis, ary.ndim - 1))


def _broadcast_arrays(*args: Any, subok: bool = False) -> tuple[Any, ...]:
    arrays = [*map(variable, args)]
    shape = checks.broadcast([each.shape for each in arrays], "the shapes")
    return tuple(broadcast_to(each, shape) for each in arrays)


# Each key heads a row of the table in docs/jit.md.
KINDS: dict[str, Table] = {
    "Element-wise": elementwise.FUNCTIONS,
    "Comparisons": comparisons.FUNCTIONS,
    "Reductions": reductions.FUNCTIONS | norms.FUNCTIONS,
    "Statistics": statistics.FUNCTIONS,
    "Skipping NaNs": nans.FUNCTIONS,
    "Products": products.FUNCTIONS,
    "Matrices": matrices.FUNCTIONS,
    "Sampled values": calculus.FUNCTIONS,
    "Searching and counting": counting.FUNCTIONS,
    "Sorting": sorting.FUNCTIONS,
    "Picking and sets": sets.FUNCTIONS,
    "Quantiles": quantiles.FUNCTIONS,
    "Views": {
        **{name: partial(_view, _of_numpy(name)) for name in _VIEWS},
        **by_name(broadcast_to, reshape, views.split, views.array_split),
        "hsplit": partial(_split_along, 1, 1),
        "vsplit": partial(_split_along, 0, 2),
        "dsplit": partial(_split_along, 2, 3),
        "lib.stride_tricks.sliding_window_view": views.sliding_window_view,
        "broadcast_arrays": _broadcast_arrays,
        "ravel": lambda a, order="C": reshape(a, -1, order),
        "unstack": lambda x, /, *, axis=0: tuple(np.moveaxis(x, axis, 0)),
    },
    "Gathers": by_name(
        indexing.repeat, indexing.take, indexing.take_along_axis, indexing.unravel_index
    ),
    "Writing": putting.FUNCTIONS,
    "Joining": {
        **by_name(joining.concatenate, joining.stack, joining.hstack, joining.vstack),
        **by_name(joining.pad, joining.roll, joining.tile),
        **stacking.FUNCTIONS,
    },
    "Making": making.FUNCTIONS,
    "Shapes and types": {
        "shape": lambda a: a.shape,
        "ndim": lambda a: a.ndim,
        "size": lambda a, axis=None: math.prod(a.shape) if axis is None else a.shape[axis],
        "result_type": ufuncs.result_type,
        "isrealobj": lambda x: True,
        "iscomplexobj": lambda x: False,
    },
}


def _by_function() -> dict[Function, Function]:
    found = {}
    for table in KINDS.values():
        for name, function in table.items():
            with contextlib.suppress(AttributeError):  # An older NumPy lacks a few, such as matvec.
                found[_of_numpy(name)] = function
    return found


FUNCTIONS = _by_function()
