"""Reductions and running totals."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from tensorsched.errors import ComputeError
from tensorsched.frontends.numpy import measuring, ufuncs
from tensorsched.frontends.numpy.formulas import applied
from tensorsched.frontends.numpy.operands import Table, array, failing_where, mask_for
from tensorsched.frontends.numpy.variables import dtype_of, variable
from tensorsched.frontends.numpy.views import along_axis
from tensorsched.language import Tensor, Value, compute, reduce_axis, reductions, scan
from tensorsched.language import functions as f
from tensorsched.language.promotion import element_type
from tensorsched.language.sizes import is_local
from tensorsched.ops.elements import Index, running_over, widened, working_type

_Reduce = Callable[[Value, list[Value]], Value]
# Schedules recognise these reductions, so they are not made from their ufuncs' formulas.
_BUILT_IN: dict[np.ufunc, tuple[str, _Reduce]] = {
    **{np.add: ("sum", reductions.sum), np.multiply: ("prod", reductions.prod)},
    **{np.maximum: ("max", reductions.max), np.minimum: ("min", reductions.min)},
    **{np.logical_or: ("any", reductions.max), np.logical_and: ("all", reductions.min)},
}
_UFUNCS = {name: ufunc for ufunc, (name, _) in _BUILT_IN.items()}
# The ufuncs whose `reduce`, `reduceat` and `accumulate` are traced. Terms may come in any order.
FOLDS = (
    *_BUILT_IN,
    *(np.fmax, np.fmin, np.logaddexp, np.logaddexp2),
    *(np.logical_xor, np.bitwise_and, np.bitwise_or, np.bitwise_xor),
)


def axes_of(x: Tensor, axis: Any) -> list[int]:
    is_all = axis is None or (not x.ndim and axis in (0, -1))
    return sorted(range(x.ndim) if is_all else normalize_axis_tuple(axis, x.ndim))


def reduced(name: str, x: Tensor, axis: Any, keepdims: bool, reduce: _Reduce) -> Tensor:
    axes = axes_of(x, axis)
    loops = running_over({f"k{n}": x.shape[n] for n in axes}).values()
    along = dict(zip(axes, loops, strict=True))
    kept = [n for n in range(x.ndim) if keepdims or n not in along]

    def element(*i: Value) -> Value:
        at: dict[int, Index] = dict(zip(kept, i, strict=True)) | along
        return reduce(x[[at[n] for n in range(x.ndim)]], [k for k in loops if isinstance(k, Value)])

    return compute([1 if n in along else x.shape[n] for n in kept], element, name=name)


def _folded_type(ufunc: np.ufunc, x: Tensor, dtype: Any) -> np.dtype[Any]:
    """Small integers are added up in 64 bits, for example."""
    return element_type(dtype or ufunc.reduce(np.zeros(1, dtype_of(x))).dtype).numpy


def _neutral(ufunc: np.ufunc, dtype: Any) -> Any:
    """The scalar that leaves the ufunc's other operand as it is."""
    kind = element_type(dtype)
    if ufunc.identity is not None:
        value = ufunc.identity
    elif kind.is_float and ufunc in (np.fmax, np.fmin):
        value = math.nan
    else:
        value = kind.lowest if ufunc in (np.maximum, np.fmax) else kind.highest
    return np.array(value).astype(kind.numpy)[()]


def _require_elements(name: str, x: Tensor, axis: Any) -> None:
    for size in (x.shape[n] for n in axes_of(x, axis)):
        if is_local(size):
            measuring.require(size > 0, f"ValueError: there is no element to take the {name} of")
        elif not size:
            raise ComputeError(f"the shape {x.shape} has no element to take the {name} of.")


def fold(
    ufunc: np.ufunc,
    a: Any,
    axis: Any = 0,
    dtype: Any = None,
    *,
    keepdims: bool = False,
    initial: Any = None,
    where: Any = True,
) -> Any:
    """`ufunc.reduce`."""
    x = variable(a)
    dtype = _folded_type(ufunc, x, dtype)
    name, reduce = _BUILT_IN.get(ufunc) or (ufunc.__name__, partial(_by_formula, ufunc))
    if ufunc.identity is None and initial is None:
        _require_elements(name, x, axis)
        if where is not True:
            raise ComputeError(f"where= may leave {name} with no element. Give initial= too.")
    if where is not True:
        x = ufuncs.where(mask_for(x, where), ufuncs.astype(x, dtype), _neutral(ufunc, dtype))
    result = reduced(name, x, axis, keepdims, lambda v, k: reduce(v.astype(dtype), k))
    if initial is None:
        return result
    return ufuncs.call(ufunc, ufuncs.full((), initial, dtype), result)


def fold_segments(
    ufunc: np.ufunc, a: Any, indices: Any, axis: int = 0, dtype: Any = None
) -> Tensor:
    """`ufunc.reduceat`. A segment whose end is not past its start is the one element there."""
    (x, axis), given = along_axis(a, axis), array(indices)
    dtype, length, count = _folded_type(ufunc, x, dtype), x.shape[axis], given.shape[0]
    name, reduce = _BUILT_IN.get(ufunc) or (ufunc.__name__, partial(_by_formula, ufunc))
    starts: Any = failing_where((given < 0) | (given >= length), given.astype("int64"), "reduceat")

    def element(*i: Value) -> Value:
        n = i[axis]
        end = f.where(n + 1 < count, starts[f.minimum(n + 1, count - 1)], length)
        k = reduce_axis(
            f.maximum(f.minimum(end, length) - f.maximum(starts[n], 0), 1), start=starts[n]
        )
        return reduce(x[(*i[:axis], k, *i[axis + 1 :])].astype(dtype), [k])

    return compute((*x.shape[:axis], count, *x.shape[axis + 1 :]), element, name=name)


def _by_formula(ufunc: np.ufunc, value: Value, along: list[Value]) -> Value:
    neutral = _neutral(ufunc, working_type(value.dtype))
    reduce = reductions.reducer(partial(applied, ufunc.__name__), neutral)
    result: Value = reduce(widened(value), along)
    return result.astype(value.dtype)


def total(
    name: str,
    a: Any,
    axis: Any = None,
    dtype: Any = None,
    *,
    keepdims: bool = False,
    initial: Any = None,
    where: Any = True,
) -> Any:
    """A "sum" or a "prod"."""
    return fold(_UFUNCS[name], a, axis, dtype, keepdims=keepdims, initial=initial, where=where)


def extreme(
    name: str,
    a: Any,
    axis: Any = None,
    *,
    keepdims: bool = False,
    initial: Any = None,
    where: Any = True,
) -> Any:
    """A "max" or a "min"."""
    return fold(_UFUNCS[name], a, axis, keepdims=keepdims, initial=initial, where=where)


def position(name: str, a: Any, axis: Any = None, *, keepdims: bool = False) -> Tensor:
    """An "argmax" or an "argmin"."""
    x = variable(a)
    _require_elements(name, x, axis)
    return reduced(name, x, axis, keepdims, getattr(reductions, name))


def logical(
    name: str, a: Any, axis: Any = None, *, keepdims: bool = False, where: Any = True
) -> Any:
    """An "any" or an "all"."""
    return fold(_UFUNCS[name], a, axis, keepdims=keepdims, where=where)


def count_nonzero(a: Any, axis: Any = None, *, keepdims: bool = False) -> Any:
    return total("sum", ufuncs.astype(a, "bool"), axis, keepdims=keepdims)


def ptp(a: Any, axis: Any = None, *, keepdims: bool = False) -> Any:
    return extreme("max", a, axis, keepdims=keepdims) - extreme("min", a, axis, keepdims=keepdims)


def accumulate(ufunc: np.ufunc, a: Any, axis: int | None = 0, dtype: Any = None) -> Any:
    """`ufunc.accumulate`."""
    x, along = along_axis(a, axis)
    dtype = _folded_type(ufunc, x, dtype)

    def step(previous: Value, *i: Value) -> Value:
        return applied(ufunc.__name__, previous, x[i].astype(dtype)).astype(dtype)

    name = f"cum{_BUILT_IN[ufunc][0] if ufunc in _BUILT_IN else ufunc.__name__}"
    # Adding to +0.0 would lose the sign of a first element of -0.0.
    first = np.array(-0.0).astype(dtype) if ufunc is np.add else _neutral(ufunc, dtype)
    return scan(x.shape, step, axis=along, init=first, name=name)


def running(name: str, a: Any, axis: int | None = None, dtype: Any = None) -> Any:
    """A "cumsum" or a "cumprod"."""
    return accumulate(_UFUNCS[name.removeprefix("cum")], a, axis, dtype)


def _cumulative(
    ufunc: np.ufunc,
    x: Any,
    /,
    *,
    axis: int | None = None,
    dtype: Any = None,
    include_initial: bool = False,
) -> Any:
    if axis is None and array(x).ndim > 1:
        raise ComputeError(f"a running total of the shape {x.shape} needs axis=.")
    result = accumulate(ufunc, x, axis, dtype)
    if not include_initial:
        return result
    (along,) = axes_of(result, axis or 0)
    widths = [(int(n == along), 0) for n in range(result.ndim)]
    return np.pad(result, widths, constant_values=ufunc.identity)


FUNCTIONS: Table = {
    **{name: partial(total, name) for name in ("sum", "prod")},
    **{name: partial(extreme, name.lstrip("a")) for name in ("max", "min", "amax", "amin")},
    **{name: partial(position, name) for name in ("argmax", "argmin")},
    **{name: partial(logical, name) for name in ("any", "all")},
    **{name: partial(running, name) for name in ("cumsum", "cumprod")},
    "cumulative_sum": partial(_cumulative, np.add),
    "cumulative_prod": partial(_cumulative, np.multiply),
    "count_nonzero": count_nonzero,
    "ptp": ptp,
}
