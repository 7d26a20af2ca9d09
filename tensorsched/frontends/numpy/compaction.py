"""Keeps the elements that a mask picks, in an array whose length comes from data."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from tensorsched.frontends.numpy import measuring, ufuncs
from tensorsched.frontends.numpy.notes import notes
from tensorsched.frontends.numpy.variables import Variable, variable
from tensorsched.frontends.numpy.views import reshape, sliced
from tensorsched.graph.structure import redirected
from tensorsched.language import Value, compute, update
from tensorsched.language.definition import Array, meaning_of
from tensorsched.language.sizes import is_number

# Two masks that are written out apart are compared through this many operators.
_COMPARED_DEPTH = 8


def is_same(a: Array, b: Array, depth: int = _COMPARED_DEPTH) -> bool:
    """Whether two arrays are computed in the same way from the same ones."""
    if a is b or not (a.producer and b.producer and depth):
        return a is b
    ours, theirs = a.producer.inputs, b.producer.inputs
    if len(ours) != len(theirs) or a.producer.outputs.index(a) != b.producer.outputs.index(b):
        return False
    pairs = dict(zip(ours, theirs, strict=True))
    is_alike = all(is_same(*pair, depth - 1) for pair in pairs.items())
    return is_alike and meaning_of(redirected(a.producer, pairs)) == meaning_of(b.producer)


def _as_mask(a: Any) -> Variable:
    return ufuncs.astype(a, "bool", copy=False)


def count_of(a: Any) -> int:
    """How many elements are not zero, as a size. Equal masks get the same one."""
    mask, scope = _as_mask(a), notes.get().scope
    counted = [pair for each in scope.outwards() for pair in each.memo.get("masks", ())]
    count = next((n for other, n in counted if is_same(mask._array, other)), None)
    if count is None:
        size = math.prod(mask.shape)
        total: Any = np.count_nonzero(mask)  # type: ignore[call-overload]
        count = measuring.measured(total, 0, size, measuring.typical_number(size) // 2, "count")
        scope.memo.setdefault("masks", []).append((mask._array, count))
    return count


def compacted(a: Any, element: Callable[[Value], Value], dtype: Any) -> Variable:
    """`element(i)` for each flat position `i` at which `a` is not zero.

    Every element is written, at the number of picked ones before it, so nothing branches on the
    mask. A picked one is the last to be written at its place. One more place takes the rest.
    """
    count, flat = count_of(a), reshape(_as_mask(a), -1)
    wide = "int32" if is_number(*flat.shape) and flat.shape[0] < 2**31 else "int64"
    through: Any = np.cumsum(flat, dtype=wide)  # type: ignore[call-overload]

    def point(i: Value) -> tuple[Value, Value]:
        return through[i] - flat[i].astype(wide), element(i).astype(dtype)

    places = update(ufuncs.full(count + 1, 0, dtype), flat.shape, point, name="compact")
    return variable(compute(count, lambda i: places[i], name="picked"))


def flatnonzero(a: Any) -> Variable:
    if (known := variable(a)._array.data) is not None:
        return variable(np.flatnonzero(known))
    return compacted(a, lambda i: i, "int64")


def nonzero(a: Any) -> tuple[Variable, ...]:
    if not (shape := np.shape(a)):
        raise ValueError("nonzero takes no array with no axes. Use np.atleast_1d(a)")
    flat = flatnonzero(a)

    def along(axis: int) -> Variable:
        stride, size = (
            ufuncs.call(np.maximum, x, 1) for x in (math.prod(shape[axis + 1 :]), shape[axis])
        )
        index = flat if axis == len(shape) - 1 else ufuncs.call(np.floor_divide, flat, stride)
        return ufuncs.call(np.remainder, index, size) if axis else index

    return tuple(map(along, range(len(shape))))


def argwhere(a: Any) -> Any:
    columns: Any = nonzero(reshape(a, 1) if not np.ndim(a) else a)
    return sliced(variable(np.stack(columns, 1)), [..., slice(np.ndim(a))])
