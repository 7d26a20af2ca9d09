"""New arrays: filled ones, ranges and grids."""

import math
from functools import partial
from typing import Any

import numpy as np

from tensorsched.errors import ComputeError
from tensorsched.frontends.numpy import ufuncs
from tensorsched.frontends.numpy.measuring import as_length
from tensorsched.frontends.numpy.operands import Table, array, by_name
from tensorsched.frontends.numpy.variables import fresh, is_weak, size_as_operand, variable
from tensorsched.frontends.numpy.views import broadcast_to, reshape
from tensorsched.language import Tensor, compute
from tensorsched.language.promotion import element_type
from tensorsched.language.sizes import Size, at_least, is_local, is_number
from tensorsched.ops import checks


def _filled(value: int, shape: Any, dtype: Any = float, order: str = "C") -> Any:
    new = ufuncs.full(shape, value, dtype or float, order)
    new.is_dense = order == "C"
    return new


def _filled_like(value: int, a: Any, dtype: Any = None, *, shape: Any = None) -> Any:
    return ufuncs.full_like(a, value, dtype, shape=shape)


def _is_whole(number: Any) -> bool:
    return (
        number.dtype != "float64"
        if isinstance(number, Size)
        else isinstance(number, int | np.integer)
    )


def _arange(start: Any, stop: Any = None, step: Any = 1, dtype: Any = None) -> Any:
    start, stop = (0, start) if stop is None else (start, stop)
    given = start, stop, step
    bounds: Any = [x if getattr(x, "formula", None) is None else x.formula for x in given]
    start, stop, step = bounds
    if not is_number(*bounds) and all(map(_is_whole, bounds)):
        count = at_least(-((start - stop) // step), 0)
        ramp: Any = compute(
            count, lambda i: (start + i * step).astype(dtype or "int64"), name="arange"
        )
        return variable(ramp).as_array()
    if not any(isinstance(each, Tensor) or is_local(each) for each in bounds):
        numbers: Any = [x if is_number(x) else x._number() for x in bounds]
        return variable(np.arange(*numbers, dtype=dtype)).as_array()
    wide = np.result_type(ufuncs.result_type(*bounds), "int64")
    start, stop, step = (array(each).astype(wide) for each in bounds)
    count = np.ceil((stop - start) / step) if wide.kind == "f" else -((start - stop) // step)
    ramp = _arange(as_length(np.maximum(count.astype("int64"), 0))) * step + start
    return ramp.astype(dtype or wide)


def linspace(
    start: Any,
    stop: Any,
    num: int = 50,
    endpoint: bool = True,
    retstep: bool = False,
    dtype: Any = None,
    axis: int = 0,
) -> Any:
    num = checks.extent(as_length(num), "linspace's num", 0)
    ends = [each if is_weak(each) else array(each) for each in map(size_as_operand, (start, stop))]
    work = ufuncs.result_type(*ends, 1.0)
    first, last = (array(each).astype(work) for each in ends)
    span, gaps = last - first, num - 1 if endpoint else num
    count = _arange(num)[(..., *[None] * span.ndim)]
    step = span / at_least(gaps, 1)
    # A step that underflows to zero would lose the whole span.
    ramp = count.astype(work)
    result = np.where(step == 0, ramp / at_least(gaps, 1) * span, ramp * step) + first
    if endpoint:
        result = np.where((count == gaps) & (count > 0), last, result)
    if dtype is not None:
        result = (np.floor(result) if element_type(dtype).is_integer else result).astype(dtype)
    result = np.moveaxis(result, 0, axis) if axis else result
    return (result, step if gaps > 0 else math.nan) if retstep else result


def logspace(
    start: Any,
    stop: Any,
    num: int = 50,
    endpoint: bool = True,
    base: Any = 10.0,
    dtype: Any = None,
    axis: int = 0,
) -> Any:
    if np.ndim(base):
        raise ComputeError("logspace is traced with one base. Write base ** np.linspace(...).")
    result = np.power(base, linspace(start, stop, num, endpoint, axis=axis))
    return result if dtype is None else result.astype(dtype)


def meshgrid(*xi: Any, copy: bool = True, sparse: bool = False, indexing: str = "xy") -> Any:
    checks.choice(indexing, ("xy", "ij"), "meshgrid's indexing")
    axes = [*range(len(xi))]
    if indexing == "xy":
        axes[:2] = axes[:2][::-1]
    grids = [
        reshape(x, [math.prod(np.shape(x)) if n == axis else 1 for n in range(len(xi))])
        for x, axis in zip(xi, axes, strict=True)
    ]
    if not sparse:
        shape = checks.broadcast([each.shape for each in grids], "the grids' shapes")
        grids = [broadcast_to(each, shape) for each in grids]
    return tuple(map(fresh, grids) if copy else grids)


FUNCTIONS: Table = {
    **by_name(ufuncs.full, ufuncs.full_like, linspace, logspace, meshgrid),
    **{"zeros": partial(_filled, 0), "zeros_like": partial(_filled_like, 0)},
    **{"empty": partial(_filled, 0), "empty_like": partial(_filled_like, 0)},
    **{"ones": partial(_filled, 1), "ones_like": partial(_filled_like, 1)},
    "arange": _arange,
    "copy": lambda a, order="K": fresh(a).as_array(),
}
