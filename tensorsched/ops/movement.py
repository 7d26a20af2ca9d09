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
from tensorsched.language.sizes import at_least, is_number, is_one, surely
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
    sizes = [checks.extent(each, "a size in reshape", -1) for each in checks.listed(shape)]
    count, open_axes = math.prod(x.shape), [n for n, size in enumerate(sizes) if size == -1]
    if len(open_axes) == 1 and not any(surely(size == 0) for size in sizes):
        sizes[open_axes[0]] = count // -math.prod(sizes)
    if -1 in sizes or math.prod(sizes) != count:
        raise ComputeError(f"reshape cannot put the elements of {x.shape} in the shape {shape!r}.")

    def element(*indices: Value) -> Value:
        flat: Index = 0
        for index, size in zip(indices, sizes, strict=True):
            flat = flat * size + index
        strides = [math.prod(x.shape[axis + 1 :]) for axis in range(x.ndim)]
        pairs = zip(map(as_divisor, strides), map(as_divisor, x.shape), strict=True)
        return x[[flat // step % size for step, size in pairs]]

    return compute(sizes, element, name=name)


def as_divisor(extent: int) -> int:
    """An extent to divide an index by. If it is 0 there are no elements, and any number will do."""
    return extent or 1 if is_number(extent) else extent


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
    widths = [[checks.extent(x, what, 0) for x in checks.repeated(pair, 2, what)] for pair in pairs]
    shape = [size + sum(pair) for size, pair in zip(x.shape, widths, strict=True)]
    fill = _literal(constant_values, x.dtype)
    if mode != "constant" and any(
        surely(old == 0) and new for old, new in zip(x.shape, shape, strict=True)
    ):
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
    if is_number(*widths) and not any(widths):
        return index
    if mode == "wrap":
        return index % size
    if mode == "edge" or is_one(size):
        return minimum(maximum(index, 0), last)
    is_narrow = is_number(last, *widths) and max(widths) <= last
    folded = abs(index) if is_narrow else index % at_least(2 * last, 1)
    return last - abs(folded - last)


def _literal(value: Any, dtype: str) -> float:
    """The number as the kind of literal that takes on `dtype`."""
    if isinstance(value, numbers.Real | np.bool_):
        if "float" in dtype:
            return float(value)
        if float(value).is_integer():
            return bool(value) if dtype == "bool" else int(value)  # type: ignore[arg-type]
    raise ComputeError(f"pad's constant_values must be one {dtype} number, got {value!r}.")
