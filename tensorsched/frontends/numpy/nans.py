"""The reductions that leave NaNs out."""

import inspect
import math
from functools import partial
from typing import Any

import numpy as np

from tensorsched.frontends.numpy import reductions, statistics, ufuncs
from tensorsched.frontends.numpy.operands import Function, Table, array, failing_where, mask_for


def _replaced(x: Any, value: float) -> Any:
    return np.where(np.isnan(x), value, x) if "float" in x.dtype else x


def _numbers_among(x: Any, where: Any) -> Any:
    """The `where=` that also leaves out the NaNs."""
    if "float" not in x.dtype:
        return where
    return ~np.isnan(x) if where is True else ~np.isnan(x) & mask_for(x, where)


def _with_signature_of(function: Function, own: Function) -> Function:
    """Calls are checked against the signature, so that a refusal names the argument."""
    own.__dict__["__signature__"] = inspect.signature(function)
    return own


def _replacing(value: float, function: Function) -> Function:
    def replaced(a: Any, *args: Any, **options: Any) -> Any:
        return function(_replaced(array(a), value), *args, **options)

    return _with_signature_of(function, replaced)


def _mean(
    a: Any, axis: Any = None, dtype: Any = None, *, keepdims: bool = False, where: Any = True
) -> Any:
    x = array(a)
    return statistics.mean(x, axis, dtype, keepdims=keepdims, where=_numbers_among(x, where))


def _spread(name: str) -> Function:
    function = partial(statistics.spread, name)

    def spread(a: Any, axis: Any = None, *args: Any, where: Any = True, **options: Any) -> Any:
        x = array(a)
        mask = _numbers_among(x, where)
        result = function(x, axis, *args, where=mask, **options)
        if "float" not in x.dtype:
            return result
        # With no degree of freedom left, `var` gives infinity and `nanvar` NaN.
        count = np.sum(mask, axis, keepdims=options.get("keepdims", False))
        ddof = options.get("correction") or options.get("ddof", 0)
        return array(ufuncs.where(count > ddof, result, math.nan))

    return _with_signature_of(function, spread)


def _extreme(
    ufunc: np.ufunc,
    a: Any,
    axis: Any = None,
    *,
    keepdims: bool = False,
    initial: Any = None,
    where: Any = True,
) -> Any:
    return reductions.fold(ufunc, a, axis, keepdims=keepdims, initial=initial, where=where)


def _position(name: str, worst: float, a: Any, axis: Any = None, *, keepdims: bool = False) -> Any:
    x = array(a)
    found = reductions.position(name, _replaced(x, worst), axis, keepdims=keepdims)
    if "float" not in x.dtype:
        return found
    has_none = np.all(np.isnan(x), axis, keepdims=keepdims)
    return failing_where(has_none, found, f"nan{name} of an all-NaN slice")


FUNCTIONS: Table = {
    "nansum": _replacing(0, reductions.FUNCTIONS["sum"]),
    "nanprod": _replacing(1, reductions.FUNCTIONS["prod"]),
    "nancumsum": _replacing(0, reductions.FUNCTIONS["cumsum"]),
    "nancumprod": _replacing(1, reductions.FUNCTIONS["cumprod"]),
    **{"nanmean": _mean, "nanvar": _spread("var"), "nanstd": _spread("std")},
    **{"nanmax": partial(_extreme, np.fmax), "nanmin": partial(_extreme, np.fmin)},
    "nanargmax": partial(_position, "argmax", -math.inf),
    "nanargmin": partial(_position, "argmin", math.inf),
}
