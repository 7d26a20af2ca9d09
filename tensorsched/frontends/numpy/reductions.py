"""Reductions, running totals and products of arrays."""

import string
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from tensorsched import ops
from tensorsched.errors import ComputeError
from tensorsched.frontends.numpy import ufuncs
from tensorsched.frontends.numpy.variables import dtype_of, variable
from tensorsched.frontends.numpy.views import along_axis, reshape, viewed
from tensorsched.language import Tensor, Value, compute, reductions, scan
from tensorsched.ops.elements import Index, running_over

_Reduce = Callable[[Value, list[Value]], Value]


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


def _total_type(x: Tensor, dtype: Any) -> Any:
    """Small integers are added up in 64 bits."""
    return dtype or np.add.reduce(np.zeros(1, dtype_of(x))).dtype


def total(name: str, a: Any, axis: Any = None, dtype: Any = None, *, keepdims: bool = False) -> Any:
    """A "sum" or a "prod"."""
    x = variable(a)
    reduce = partial(getattr(reductions, name), dtype=_total_type(x, dtype))
    return reduced(name, x, axis, keepdims, reduce)


def extreme(name: str, a: Any, axis: Any = None, *, keepdims: bool = False) -> Tensor:
    """A "max", "min", "argmax" or "argmin"."""
    x = variable(a)
    if not all(x.shape[n] for n in axes_of(x, axis)):
        raise ComputeError(f"the shape {x.shape} has no element to take the {name} of.")
    return reduced(name, x, axis, keepdims, getattr(reductions, name))


def logical(name: str, a: Any, axis: Any = None, *, keepdims: bool = False) -> Tensor:
    """An "any" or an "all"."""
    reduce = reductions.max if name == "any" else reductions.min
    return reduced(name, variable(a), axis, keepdims, lambda v, k: reduce(v.astype("bool"), k))


def count_nonzero(a: Any, axis: Any = None, *, keepdims: bool = False) -> Any:
    return total("sum", ufuncs.astype(a, "bool"), axis, keepdims=keepdims)


def norm(x: Any, ord: Any = None, axis: Any = None, keepdims: bool = False) -> Any:
    x = variable(x)
    is_vector = len(axes_of(x, axis)) == 1
    if ord not in (None, *((1, 2, np.inf) if is_vector else ("fro",))):
        raise ComputeError(
            f"the norm of order {ord!r} over {len(axes_of(x, axis))} axes is not traced."
        )
    x = x if "float" in x.dtype else ufuncs.astype(x, "float64")
    if ord in (1, np.inf):
        reduce = partial(total, "sum") if ord == 1 else partial(extreme, "max")
        return reduce(ufuncs.call(np.absolute, x), axis, keepdims=keepdims)
    return ufuncs.call(np.sqrt, total("sum", ufuncs.call(np.square, x), axis, keepdims=keepdims))


def running(name: str, a: Any, axis: int | None = None, dtype: Any = None) -> Any:
    """A "cumsum" or a "cumprod"."""
    x, along = along_axis(a, axis)
    dtype, is_sum = _total_type(x, dtype), name == "cumsum"

    def step(previous: Value, *i: Value) -> Value:
        return previous + x[i].astype(dtype) if is_sum else previous * x[i].astype(dtype)

    return scan(x.shape, step, axis=along, init=not is_sum, name=name)


def matmul(a: Any, b: Any, /, *, dtype: Any = None) -> Tensor:
    x, y = variable(a), variable(b)
    usual = np.matmul.resolve_dtypes((dtype_of(x), dtype_of(y), None))[-1]
    return ops.matmul(x, y, out_dtype=dtype or usual)


def einsum(subscripts: str, /, *operands: Any, optimize: object = False, dtype: Any = None) -> Any:
    """The order of the products is always chosen, whatever `optimize` says."""
    first, *_ = arrays = [*map(variable, operands)]
    result = ops.einsum(subscripts, *arrays, out_dtype=dtype)
    probe, alone = np.zeros((1,) * first.ndim), partial(np.einsum, subscripts)
    # Of one operand with nothing to sum, NumPy gives a view.
    is_view = len(arrays) == 1 and dtype is None and np.shares_memory(alone(probe), probe)
    return viewed("einsum", alone, first) if is_view else result


def tensordot(a: Any, b: Any, axes: Any = 2) -> Any:
    x, y = variable(a), variable(b)
    given = axes if isinstance(axes, Sequence) else (range(-axes, 0), range(axes))
    ours, theirs = normalize_axis_tuple(given[0], x.ndim), normalize_axis_tuple(given[1], y.ndim)
    if [x.shape[n] for n in ours] != [y.shape[n] for n in theirs]:
        raise ComputeError(f"the shapes {x.shape} and {y.shape} differ along the summed axes.")
    left, right = string.ascii_lowercase[: x.ndim], list(string.ascii_uppercase[: y.ndim])
    for n, m in zip(ours, theirs, strict=True):
        right[m] = left[n]
    kept = [label for label in (*left, *right) if (label in left) != (label in right)]
    return ops.einsum(f"{left},{''.join(right)}->{''.join(kept)}", x, y, name="dot")


def dot(a: Any, b: Any, *, last: bool = False) -> Any:
    """With `last`, an inner product."""
    x, y = variable(a), variable(b)
    if not x.ndim or not y.ndim:
        return tensordot(x, y, 0)
    return tensordot(x, y, (-1, -1 if last or y.ndim == 1 else -2))


def outer(a: Any, b: Any) -> Any:
    return tensordot(reshape(a, -1), reshape(b, -1), 0)
