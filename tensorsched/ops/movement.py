"""Operators that only move elements."""

import functools
import math
import numbers
import operator
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from tensorsched.errors import ComputeError
from tensorsched.language import Tensor, Value, compute, maximum, minimum, where
from tensorsched.ops import checks
from tensorsched.ops.elements import Index

Widths = Sequence[Sequence[int]]


def transpose(
    x: Tensor, /, axes: Sequence[int] | None = None, *, name: str = "transpose"
) -> Tensor:
    """Axis n of the result is `axes[n]` of `x`. By default the axes are reversed."""
    checks.tensors("transpose", input=x)
    given = range(x.ndim)[::-1] if axes is None else checks.listed(axes)
    order = [checks.axis(each, x, "one of transpose's axes") for each in given]
    if sorted(order) != list(range(x.ndim)):
        raise ComputeError(f"transpose's axes must name each of {x.ndim} once, got {axes!r}.")
    shape = [x.shape[axis] for axis in order]
    return compute(shape, lambda *i: x[[i[order.index(n)] for n in range(x.ndim)]], name=name)


def reshape(x: Tensor, /, shape: int | Sequence[int], *, name: str = "reshape") -> Tensor:
    """The same elements in row-major order. One size may be -1, for whatever is left."""
    checks.tensors("reshape", input=x)
    sizes = [checks.integer(each, "a size in reshape", -1) for each in checks.listed(shape)]
    count = math.prod(x.shape)
    if sizes.count(-1) == 1 and 0 not in sizes:
        sizes[sizes.index(-1)] = count // -math.prod(sizes)
    if -1 in sizes or math.prod(sizes) != count:
        raise ComputeError(f"reshape cannot put the elements of {x.shape} in the shape {shape!r}.")

    def element(*indices: Value) -> Value:
        flat: Index = 0
        for index, size in zip(indices, sizes, strict=True):
            flat = flat * size + index
        strides = [math.prod(x.shape[axis + 1 :]) or 1 for axis in range(x.ndim)]
        return x[[flat // step % (size or 1) for step, size in zip(strides, x.shape, strict=True)]]

    return compute(sizes, element, name=name)


def pad(
    x: Tensor,
    /,
    pad_width: int | Sequence[int] | Widths,
    *,
    mode: str = "constant",
    constant_values: float = 0,
    name: str = "pad",
) -> Tensor:
    """`x` with a border: one width, one `(before, after)`, or such a pair for each axis."""
    checks.tensors("pad", input=x)
    checks.choice(mode, ("constant", "edge", "reflect", "wrap"), "pad's mode")
    given, what = checks.listed(pad_width), "pad's pad_width"
    flat = given and not any(isinstance(each, Iterable) for each in given)
    pairs = checks.repeated([given] if flat else given, x.ndim, what)
    widths = [checks.integers(pair, 2, what, 0) for pair in pairs]
    shape = [size + sum(pair) for size, pair in zip(x.shape, widths, strict=True)]
    fill = _literal(constant_values, x.dtype)
    if mode != "constant" and any(new and not old for old, new in zip(x.shape, shape, strict=True)):
        raise ComputeError(f'pad cannot extend an empty axis of {x.shape}. Use mode="constant".')

    def element(*indices: Value) -> Value:
        moved = [index - before for index, (before, _) in zip(indices, widths, strict=True)]
        if mode == "constant":
            return where(inside(moved, x.shape), x[moved], fill)
        return x[[_source(mode, *each) for each in zip(moved, x.shape, widths, strict=True)]]

    return compute(shape, element, name=name)


def inside(indices: Sequence[Index], shape: Sequence[int]) -> Any:
    """The condition that `indices` name an element of `shape`."""
    bounds = [(index >= 0) & (index < size) for index, size in zip(indices, shape, strict=True)]
    return functools.reduce(operator.and_, bounds, True)


def _source(mode: str, index: Value, size: int, widths: Sequence[int]) -> Index:
    last = size - 1
    if not any(widths):
        return index
    if mode == "wrap":
        return index % size
    if mode == "edge" or not last:
        return minimum(maximum(index, 0), last)
    folded = abs(index) if max(widths) <= last else index % (2 * last)
    return last - abs(folded - last)


def _literal(value: Any, dtype: str) -> float:
    """The number as the kind of literal that takes on `dtype`."""
    if isinstance(value, numbers.Real | np.bool_):
        if "float" in dtype:
            return float(value)
        if float(value).is_integer():
            return bool(value) if dtype == "bool" else int(value)  # type: ignore[arg-type]
    raise ComputeError(f"pad's constant_values must be one {dtype} number, got {value!r}.")
