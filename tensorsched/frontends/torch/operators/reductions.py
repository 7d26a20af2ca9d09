"""Reductions and running totals."""

from functools import partial
from typing import Any

import numpy as np

from tensorsched.frontends.torch.operators.table import Lowering, cast, lowers
from tensorsched.ops.elements import working_type


def _axes(x: Any, dim: Any) -> Any:
    """An empty list stands for all, and a tensor with no axes may be reduced along axis 0."""
    if dim is None or not x.ndim:
        return None
    return dim if isinstance(dim, int) else tuple(dim) or None


def _total(
    function: Lowering, to: str, x: Any, dim: Any = None, keepdim: bool = False, **_: Any
) -> Any:
    return function(cast(x, to), _axes(x, dim), to, keepdims=keepdim)


def _reduced(function: Lowering, to: str, x: Any, dim: Any = None, keepdim: bool = False) -> Any:
    return cast(function(x, _axes(x, dim), keepdims=keepdim), to)


def _logical(function: Lowering, to: str, x: Any, dim: Any = None, keepdim: bool = False) -> Any:
    """Here an empty list stands for no axis."""
    return cast(cast(x, "bool"), to) if dim == [] else _reduced(function, to, x, dim, keepdim)


def _with_position(extreme: Lowering, position: Lowering, to: str, *args: Any) -> Any:
    return _reduced(extreme, to, *args), _reduced(position, "int64", *args)


def _running(function: Lowering, to: str, x: Any, dim: int, **_: Any) -> Any:
    """PyTorch keeps the running total in a wider type than a result that is float32."""
    work = "float64" if to == "float32" else working_type(to)
    totals = function(cast(x, to), _axes(x, dim), work)
    return cast(totals if x.ndim else totals.reshape(()), to)


_LOWERINGS: dict[str, Lowering] = {
    **{name: partial(_total, getattr(np, name)) for name in ("sum", "prod", "mean")},
    **{name: partial(_reduced, getattr(np, name)) for name in ("argmax", "argmin")},
    **{name: partial(_logical, getattr(np, name)) for name in ("any", "all")},
    **{name: partial(_running, getattr(np, name)) for name in ("cumsum", "cumprod")},
    "amax max.default": partial(_reduced, np.max),
    "amin min.default": partial(_reduced, np.min),
    "max.dim": partial(_with_position, np.max, np.argmax),
    "min.dim": partial(_with_position, np.min, np.argmin),
}
for _names, _lowering in _LOWERINGS.items():
    lowers(_names)(_lowering)
