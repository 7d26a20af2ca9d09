"""NumPy's functions that write into an array, as assigning to `[]` does."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from tensorsched.errors import ComputeError
from tensorsched.frontends.numpy import ufuncs
from tensorsched.frontends.numpy.indexing import set_item
from tensorsched.frontends.numpy.operands import Table, array, by_name, mask_for
from tensorsched.frontends.numpy.variables import Variable, checked_to_fit, dtype_of, is_weak
from tensorsched.frontends.numpy.views import reshape, sliced, write_points
from tensorsched.language import Tensor, Value, compute
from tensorsched.language import functions as f
from tensorsched.ops import checks
from tensorsched.ops.elements import broadcast_read, stretches
from tensorsched.ops.movement import as_divisor


def _target(function: str, a: Any) -> Variable:
    if not isinstance(a, Variable):
        raise ComputeError(
            f"np.{function} cannot write traced values into one of NumPy's own arrays. Make the "
            "array with np.zeros_like(x) or np.zeros(shape, like=x)."
        )
    if a.kind is not np.ndarray:
        raise TypeError(f"np.{function} writes into an array, and was given a scalar")
    return a


def _flat_values(values: Any, x: Tensor) -> Variable:
    values = checked_to_fit(values, dtype_of(x))
    return ufuncs.astype(reshape(array(values), -1), x.dtype)


def put(a: Any, ind: Any, v: Any, mode: str = "raise") -> None:
    checks.choice(mode, ("raise", "wrap", "clip"), "put's mode")
    x, indices = _target("put", a), reshape(array(ind), -1)
    x, values = x if x.ndim else sliced(x, [None, ...]), _flat_values(v, x)
    if not indices.shape[0] or not values.shape[0]:
        return
    if dtype_of(indices).kind not in "iub":
        raise TypeError(f"put's indices must be integers, got {indices.dtype}")
    if not all(x.shape):
        raise IndexError("cannot replace elements of an empty array")
    size = math.prod(x.shape)

    def point(i: Value) -> tuple[Sequence[Value], Value]:
        flat, at = indices[i].astype("int64"), list[Value]()
        if mode != "raise":
            flat = flat % size if mode == "wrap" else f.minimum(f.maximum(flat, 0), size - 1)
        # The first axis takes what is left, so its check is that of the whole index.
        for extent in reversed(x.shape[1:]):
            flat, at = flat // extent, [flat % extent, *at]
        return [flat, *at], values[i % as_divisor(values.shape[0])]

    write_points(x, indices.shape, point, range(x.ndim))


def put_along_axis(arr: Any, indices: Any, values: Any, axis: int | None) -> None:
    x, table = _target("put_along_axis", arr), array(indices)
    if dtype_of(table).kind not in "iu":
        raise IndexError(f"indices must be integers, got {table.dtype}")
    if table.ndim != (1 if axis is None else x.ndim):
        raise ValueError(f"the indices {table.shape} need as many axes as the array {x.shape}")
    if axis is None:
        return put(x, table, ufuncs.full(table.shape, values, x.dtype))
    along = normalize_axis_index(axis, x.ndim)
    across = tuple(1 if n == along else size for n, size in enumerate(x.shape))
    shape = checks.broadcast([across, table.shape], "put_along_axis's shapes")
    written = ufuncs.full(shape, values, x.dtype)

    def point(*i: Value) -> tuple[Sequence[Any], Value]:
        at = [0 if stretches(size, k) else k for k, size in zip(i, across, strict=True)]
        return [*at[:along], broadcast_read(table, i), *at[along + 1 :]], written[i]

    return write_points(x, shape, point, [along])


def putmask(a: Any, /, mask: Any, values: Any) -> None:
    x, chosen = _target("putmask", a), reshape(array(mask), -1)
    if chosen.shape[0] != math.prod(x.shape):
        raise ValueError("putmask: mask and data must be the same size")
    if isinstance(values, Tensor | np.ndarray) and not is_weak(values):
        _require_cast(dtype_of(array(values)), x, "safe")
    flat = _flat_values(values, x)
    if flat.shape[0]:
        repeated = compute(chosen.shape, lambda i: flat[i % flat.shape[0]], name="putmask")
        x.write(ufuncs.where(reshape(chosen, x.shape), reshape(repeated, x.shape), x))


def copyto(dst: Any, src: Any, casting: Any = "same_kind", where: Any = True) -> None:
    x = _target("copyto", dst)
    source = src if is_weak(src) else array(src)
    _require_cast(ufuncs.result_type(x, src) if is_weak(src) else dtype_of(source), x, casting)
    if where is not True:
        while np.ndim(source) > x.ndim and source.shape[0] == 1:
            source = source[0]
        source = ufuncs.where(mask_for(x, where), ufuncs.full(x.shape, source, x.dtype), x)
    set_item(x, ..., source)


def _require_cast(dtype: np.dtype[Any], x: Tensor, casting: Any) -> None:
    if not np.can_cast(dtype, dtype_of(x), casting):
        raise TypeError(f"cannot cast {dtype} to {x.dtype} according to the rule {casting!r}")


FUNCTIONS: Table = by_name(copyto, put, put_along_axis, putmask)
