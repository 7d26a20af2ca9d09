"""Which of NumPy's functions can be traced, and what stands for each."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from tensorsched.frontends.numpy import indexing, joining, reductions, statistics, ufuncs
from tensorsched.frontends.numpy.variables import fresh, variable
from tensorsched.frontends.numpy.views import broadcast_to, reshape, viewed
from tensorsched.language import compute
from tensorsched.language.sizes import Size, at_least, is_number

Function = Callable[..., Any]

# NumPy's own code says what these give. They never copy, so they read no element.
_VIEWS: list[Function] = [
    *(np.transpose, np.matrix_transpose, np.swapaxes, np.moveaxis, np.rollaxis, np.diagonal),
    *(np.squeeze, np.expand_dims, np.atleast_1d, np.atleast_2d, np.atleast_3d),
    *(np.flip, np.fliplr, np.flipud, np.rot90, sliding_window_view),
    *(np.split, np.array_split, np.hsplit, np.vsplit),
]


def _view(function: Function, a: Any, /, *args: Any, **options: Any) -> Any:
    if function is np.flip and not a.ndim:  # of which NumPy gives a scalar
        return fresh(a)
    if args and function in (np.atleast_1d, np.atleast_2d, np.atleast_3d):
        return tuple(map(function, (a, *args)))
    if function is np.squeeze and (*args, options.get("axis"))[0] is None:
        args, options = (tuple(n for n, size in enumerate(a.shape) if size == 1),), {}
    return viewed(function.__name__, lambda array: function(array, *args, **options), a)


def _filled(value: int, shape: Any, dtype: Any = float, order: str = "C") -> Any:
    return ufuncs.full(shape, value, dtype or float, order)


def _filled_like(value: int, a: Any, dtype: Any = None, *, shape: Any = None) -> Any:
    return ufuncs.full_like(a, value, dtype, shape=shape)


def _arange(start: Any, stop: Any = None, step: Any = 1, dtype: Any = None) -> Any:
    """NumPy calls this only if it is given `like=`. Then whole bounds may be sizes."""
    start, stop = (0, start) if stop is None else (start, stop)
    bounds = start, stop, step
    if is_number(*bounds) or not all(isinstance(each, int | Size) for each in bounds):
        return variable(np.arange(*bounds, dtype=dtype)).as_array()
    count = at_least(-((start - stop) // step), 0)
    ramp = compute(count, lambda i: (start + i * step).astype(dtype or "int64"), name="arange")
    return variable(ramp).as_array()


def _trace(a: Any, offset: int = 0, axis1: int = 0, axis2: int = 1, dtype: Any = None) -> Any:
    return reductions.total("sum", np.diagonal(a, offset, axis1, axis2), -1, dtype)


def _named(function: Function, *names: str) -> dict[Function, Function]:
    return {getattr(np, name): partial(function, name) for name in names}


FUNCTIONS: dict[Function, Function] = {
    **{each: partial(_view, each) for each in _VIEWS},
    **_named(reductions.total, "sum", "prod"),
    **_named(reductions.extreme, "max", "min", "argmax", "argmin"),
    **_named(reductions.logical, "any", "all"),
    **_named(reductions.running, "cumsum", "cumprod"),
    **_named(joining.triangle, "tril", "triu"),
    **{
        getattr(np, name): getattr(module, name)
        for module, names in (
            (ufuncs, "astype clip full full_like result_type where"),
            (reductions, "count_nonzero dot einsum outer tensordot"),
            (statistics, "mean std var"),
            (indexing, "repeat take take_along_axis"),
            (joining, "concatenate diff hstack pad roll stack tile vstack"),
        )
        for name in names.split()
    },
    **{np.zeros: partial(_filled, 0), np.zeros_like: partial(_filled_like, 0)},
    **{np.empty: partial(_filled, 0), np.empty_like: partial(_filled_like, 0)},
    **{np.ones: partial(_filled, 1), np.ones_like: partial(_filled_like, 1)},
    **{np.round: ufuncs.rounded, np.around: ufuncs.rounded, np.trace: _trace},
    **{np.amax: partial(reductions.extreme, "max"), np.amin: partial(reductions.extreme, "min")},
    **{np.inner: partial(reductions.dot, last=True), np.linalg.norm: reductions.norm},
    **{np.arange: _arange, np.broadcast_to: broadcast_to},
    **{np.reshape: reshape, np.ravel: lambda a, order="C": reshape(a, -1, order)},
    **{np.shape: lambda a: a.shape, np.ndim: lambda a: a.ndim},
    np.copy: lambda a, order="K": fresh(a).as_array(),
    np.size: lambda a, axis=None: math.prod(a.shape) if axis is None else a.shape[axis],
}
