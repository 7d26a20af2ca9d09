"""Arrays that are put together from others, or from parts of themselves."""

import itertools
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from tensorsched import ops
from tensorsched.errors import ComputeError
from tensorsched.frontends.numpy import ufuncs
from tensorsched.frontends.numpy.indexing import get_item
from tensorsched.frontends.numpy.measuring import as_size
from tensorsched.frontends.numpy.variables import variable
from tensorsched.frontends.numpy.views import reshape, viewed
from tensorsched.ir import index, make
from tensorsched.ir.expr import ZERO, Buffer, Read
from tensorsched.ir.extents import typical
from tensorsched.language import Tensor, Value, compute, where
from tensorsched.language.declare import update_of
from tensorsched.language.promotion import element_type
from tensorsched.language.sizes import extent_of, is_number
from tensorsched.language.tensor import checked_shape, constant
from tensorsched.ops import checks
from tensorsched.ops.elements import broadcast_read
from tensorsched.ops.movement import as_divisor

# These are hand-set. As one map, a concatenation fuses with its neighbours, but each element must
# choose among all the parts. Past this many parts and choices, updates write the parts instead.
_FEW_PARTS, _MOST_SELECTS = 8, 1 << 20


def concatenate(arrays: Iterable[Any], /, axis: int | None = 0, *, dtype: Any = None) -> Tensor:
    parts = [reshape(each, -1) if axis is None else variable(each) for each in arrays]
    along, dtype = (
        normalize_axis_index(axis or 0, parts[0].ndim),
        dtype or ufuncs.result_type(*parts),
    )
    before, after = parts[0].shape[:along], parts[0].shape[along + 1 :]
    across = parts[0].ndim, before, after
    if any((each.ndim, each.shape[:along], each.shape[along + 1 :]) != across for each in parts):
        shapes = ", ".join(str(each.shape) for each in parts)
        raise ComputeError(f"the shapes {shapes} must be the same but for axis {along}.")
    parts = [each for each in parts if each._array.shape[along]] or parts[:1]
    starts = list(itertools.accumulate((each.shape[along] for each in parts), initial=0))

    shape = (*before, starts[-1], *after)
    work = len(parts) * math.prod(typical(extent_of(size)) for size in shape)
    if len(parts) > _FEW_PARTS and work > _MOST_SELECTS:
        blank = Buffer("concatenate", checked_shape(shape, "concatenate"), element_type(dtype))
        return _written_in_turn(parts, starts, along, blank)

    def among(first: int, last: int, i: tuple[Value, ...]) -> Value:
        """By halves, so that the expression stays shallow."""
        if first == last:
            at = (*i[:along], i[along] - starts[first], *i[along + 1 :])
            return parts[first][at].astype(dtype)
        middle = (first + last + 1) // 2
        return where(i[along] < starts[middle], among(first, middle - 1, i), among(middle, last, i))

    return compute(shape, lambda *i: among(0, len(parts) - 1, i), name="concatenate")


def _written_in_turn(
    parts: Sequence[Tensor], starts: Sequence[int], axis: int, blank: Buffer
) -> Tensor:
    def written(base: Buffer, part: Tensor, start: Any) -> Tensor:
        length, total = part.shape[axis], base.shape[axis]
        if is_number(start, length) and isinstance(total, int):
            # Read from a table, the start is no part of the code, so equal parts share a kernel.
            # Folding would turn a table of one element back into a literal.
            table = constant(np.array([start, start + length]), name="range")
            last = index.as_index(total - length + 1)
            start = Value(make.op("clamp", Read(table._array, (ZERO,)), last))

        def point(*i: Value) -> tuple[Sequence[Value], Value]:
            return (*i[:axis], start + i[axis], *i[axis + 1 :]), part[i].astype(base.dtype.name)

        return variable(update_of(base, part.shape, point, None, "concatenate"))

    result = written(blank, parts[0], starts[0])
    for part, start in zip(parts[1:], starts[1:], strict=False):
        result = written(result._array, part, start)
    return result


def _joined(arrays: Iterable[Any], shaped: Callable[[Any], Any], axis: int, dtype: Any) -> Tensor:
    return concatenate([viewed("stack", shaped, each) for each in arrays], axis, dtype=dtype)


def stack(arrays: Iterable[Any], axis: int = 0, *, dtype: Any = None) -> Tensor:
    return _joined(arrays, lambda array: np.expand_dims(array, axis), axis, dtype)


def vstack(tup: Iterable[Any], *, dtype: Any = None) -> Tensor:
    return _joined(tup, np.atleast_2d, 0, dtype)


def hstack(tup: Any, *, dtype: Any = None) -> Tensor:
    return _joined(tup, np.atleast_1d, int(np.ndim(tup[0]) > 1), dtype)


def pad(array: Any, pad_width: Any, mode: str = "constant", *, constant_values: Any = 0) -> Tensor:
    return ops.pad(variable(array), pad_width, mode=mode, constant_values=constant_values)


def roll(a: Any, shift: Any, axis: Any = None) -> Tensor:
    x = variable(a)
    if axis is None:
        return ops.reshape(roll(reshape(x, -1), shift, 0), x.shape)
    shifts = [0] * x.ndim
    steps, axes = checks.listed(shift), checks.listed(axis)
    for n, along in np.broadcast(range(len(steps)), axes):
        step = int(step) if is_number(step := as_size(steps[n])) else step
        shifts[normalize_axis_index(along, x.ndim)] += step

    def element(*i: Value) -> Value:
        return x[[(k - s) % as_divisor(n) for k, s, n in zip(i, shifts, x.shape, strict=True)]]

    return compute(x.shape, element, name="roll")


def tile(A: Any, reps: Any) -> Tensor:
    x, times = variable(A), checks.listed(reps)
    sizes = [1] * (len(times) - x.ndim) + list(x.shape)
    times = [1] * (len(sizes) - len(times)) + times

    def element(*i: Value) -> Value:
        return broadcast_read(x, [k % as_divisor(n) for k, n in zip(i, sizes, strict=True)])

    return compute([n * t for n, t in zip(sizes, times, strict=True)], element, name="tile")


def triangle(name: str, m: Any, k: int = 0) -> Tensor:
    """A "tril" or a "triu"."""
    x = variable(m)

    def element(*i: Value) -> Value:
        kept = i[-1] - i[-2] <= k if name == "tril" else i[-1] - i[-2] >= k
        return where(kept, broadcast_read(x, i), False)  # zero in every type

    return compute(x.shape * 2 if x.ndim == 1 else x.shape, element, name=name)


def diff(a: Any, n: int = 1, axis: int = -1) -> Tensor:
    x = variable(a)
    before = (slice(None),) * normalize_axis_index(axis, x.ndim)
    for _ in range(checks.integer(n, "diff's n", 0)):
        later, earlier = (get_item(x, (*before, part)) for part in (slice(1, None), slice(-1)))
        x = ufuncs.call(np.not_equal if x.dtype == "bool" else np.subtract, later, earlier)
    return x
