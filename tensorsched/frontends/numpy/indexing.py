"""Reading and writing with `[]`, and the other ways to pick elements by their indices."""

import math
import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from tensorsched.errors import ComputeError
from tensorsched.frontends.numpy import ufuncs
from tensorsched.frontends.numpy.masks import Selection, is_traced_mask
from tensorsched.frontends.numpy.measuring import as_length, typical_number
from tensorsched.frontends.numpy.notes import notes
from tensorsched.frontends.numpy.operands import array, failing_where
from tensorsched.frontends.numpy.progressions import progression
from tensorsched.frontends.numpy.variables import (
    Variable,
    View,
    dtype_of,
    fresh,
    holds_tensors,
    variable,
)
from tensorsched.frontends.numpy.views import along_axis, sliced, write_points
from tensorsched.language import Tensor, Value, compute, reducer
from tensorsched.language.sizes import is_local, is_number
from tensorsched.ops import checks
from tensorsched.ops.elements import Index, broadcast_read, stretches

COMBINERS: dict[np.ufunc, Any] = {
    **{np.add: "add", np.subtract: "add", np.multiply: "mul", np.maximum: "max", np.minimum: "min"},
    np.bitwise_or: reducer(operator.or_, False),
    np.bitwise_xor: reducer(operator.xor, False),
}


def _is_array(item: object) -> bool:
    return isinstance(item, Tensor | list | tuple | range | np.ndarray | bool | np.bool_)


def _given(key: Any) -> tuple[Any, ...]:
    return key if isinstance(key, tuple) else (key,)


def _items(key: Any, keeps_mask: bool = True) -> list[Any]:
    """With masks as the indices that they pick, and with an ellipsis.

    A traced mask may be kept, if it is the only array.
    """
    items: list[Any] = []
    given = [each.array() if isinstance(each, Selection) else each for each in _given(key)]
    keeps_mask &= sum(_is_array(x) and getattr(x, "formula", None) is None for x in given) == 1
    item: Any
    for item in given:
        if isinstance(item, Variable) and item.formula is not None and item.kind is int:
            item = item.formula
        if isinstance(item, list | tuple) and holds_tensors(item):
            item = array(item)
        if _is_array(item) and not isinstance(item, Tensor):
            item = np.asarray(item, None if np.size(item) else np.int64)
        is_known_mask = isinstance(item, np.ndarray) and item.dtype.kind == "b"
        is_listed = is_known_mask or (is_traced_mask(item) and not keeps_mask)
        items += np.nonzero(item) if is_listed else [item]
    return items if any(item is ... for item in items) else [*items, ...]


def get_item(x: Variable, key: Any) -> Any:
    items = _items(key)
    if any(map(is_traced_mask, items)):
        return Selection.of(x, items).read()
    if not any(map(_is_array, items)):
        result = sliced(x, items)
        # One element is a copy, unless the key has an ellipsis.
        if not result.ndim and not any(item is ... for item in _given(key)):
            return fresh(result)
        assert result._view is not None
        return result.viewing(x, result._view._replace(key=key))
    picks = _Picks.of(x, key)
    if not picks.shape or any(table.ndim for table in picks.tables.values()):
        return picks.read()
    # Integers give a view, even where they are not known until the call.
    is_steady = all(item.kind is not np.ndarray for item in items if isinstance(item, Variable))
    rows = _Rows(tuple(fresh(item) if isinstance(item, Tensor) else item for item in _given(key)))
    return picks.read().viewing(x, View(x, rows, key if is_steady else None))


class _Rows(NamedTuple):
    """The view that traced integers pick."""

    key: tuple[Any, ...]

    def read(self, source: Variable) -> Tensor:
        return _Picks.of(source, self.key).read()

    def write(self, source: Variable, value: Tensor) -> None:
        _Picks.of(source, self.key).write(value)


class _Picks:
    """The elements of `x` that arrays of indices pick along some of its axes.

    The indices' own axes, broadcast, come after `front` of the others.
    """

    def __init__(self, x: Variable, picks: dict[int, Any], front: int) -> None:
        self.tables = {axis: _table(x, axis, indices) for axis, indices in picks.items()}
        shapes = [each.shape for each in self.tables.values()]
        picked = checks.broadcast(shapes, "the indices' shapes")
        self._x, self._others = x, [n for n in range(x.ndim) if n not in picks]
        self._front, self._end = front, front + len(picked)
        sizes = [x.shape[n] for n in self._others]
        self.shape = (*sizes[:front], *picked, *sizes[front:])

    @classmethod
    def of(cls, x: Variable, key: Any) -> "_Picks":
        items = _items(key, keeps_mask=False)
        is_known = not any(isinstance(each, Tensor) or is_local(each) for each in items)
        has_mask = is_known and any(
            np.asarray(each).dtype == bool
            for each in _given(key)
            if _is_array(each) and not isinstance(each, Tensor)
        )
        if is_known and (has_mask or is_number(*x.shape)):
            np.empty(x.shape, np.dtype([]))[key]  # NumPy checks the key, on elements of no bytes.
        picking = [
            n for n, each in enumerate(items) if _is_array(each) or hasattr(each, "__index__")
        ]
        if not any(np.ndim(each) for each in items if _is_array(each)):
            # Among scalars, a known integer means the same as a slice, which needs no check.
            picking = [n for n in picking if _is_array(items[n])] or picking
        cut = sliced(x, [slice(None) if n in picking else each for n, each in enumerate(items)])
        kept = [n for n, x in enumerate(items) if n in picking or not hasattr(x, "__index__")]
        items, picking = [items[n] for n in kept], [*map(kept.index, picking)]
        gap = next(n for n, item in enumerate(items) if item is ...)
        axes = [n if n < gap else n + cut.ndim - len(items) for n in picking]
        # The picked axes stay in their place only if nothing stands between them.
        front = axes[0] if picking[-1] - picking[0] == len(picking) - 1 else 0
        return cls(cut, dict(zip(axes, (items[n] for n in picking), strict=True)), front)

    def _place(self, i: Sequence[Value]) -> list[Value]:
        front, end = self._front, self._end
        at = dict(zip(self._others, (*i[:front], *i[end:]), strict=True))
        at |= {axis: broadcast_read(table, i[front:end]) for axis, table in self.tables.items()}
        return [at[n] for n in range(self._x.ndim)]

    def read(self) -> Variable:
        def element(*i: Value) -> Value:
            place = self._place(i)
            for axis, table in self.tables.items():
                size = self._x.shape[axis]
                if is_number(size) and (formula := progression(table._array.data, size)):
                    place[axis] = formula(*i[self._front : self._end])
            return self._x[place]

        return variable(compute(self.shape, element, name="gather"))

    def write(self, value: Any, combine: Any = None) -> None:
        values = _fitted(value, self.shape, self._x.dtype)
        picked = [*self.tables]
        write_points(self._x, self.shape, lambda *i: (self._place(i), values[i]), picked, combine)


def _table(x: Tensor, axis: int, indices: Any) -> Tensor:
    table, size = variable(indices), x.shape[axis]
    if dtype_of(table).kind not in "iu":
        raise IndexError(f"indices must be integers, got {table.dtype}")
    known = table._array.data
    if (
        known is not None
        and known.size
        and not is_local(size)
        and not (-size <= int(known.min()) and int(known.max()) < size)
    ):
        raise IndexError(f"an index is out of range for axis {axis}, which has size {size}")
    return table


def _fitted(value: Any, shape: Sequence[int], dtype: str) -> Variable:
    if isinstance(value, list | tuple):
        value = array(value) if holds_tensors(value) else value
    while np.ndim(value) > len(shape) and np.shape(value)[0] == 1:
        value = value[0]
    return ufuncs.full(shape, value, dtype)


def set_item(x: Variable, key: Any, value: Any) -> None:
    own = value._view if isinstance(value, Variable) else None
    if own and own.base is x and own.key is key and key is not None:
        return  # This ends `x[key] += y`, which has written through the view already.
    is_known_mask = isinstance(key, np.ndarray | np.bool_ | bool) and np.result_type(key) == "bool"
    if is_known_mask and not isinstance(value, Selection) and not np.ndim(value):
        key = variable(key)
    items = _items(key)
    if any(map(is_traced_mask, items)) and Selection.of(x, items).write(value):
        return
    if any(map(_is_array, items)):
        _Picks.of(x, key).write(value)
    else:
        view = sliced(x, items)
        view.write(_fitted(value, view.shape, x.dtype))


def combine_at(ufunc: np.ufunc, x: Any, key: Any, value: Any = None) -> None:
    """`ufunc.at`: an element that the key picks several times is changed each time."""
    if not isinstance(x, Variable):
        x = notes.get().host_arrays.for_writing(x, is_traced=True)
    own, needed = dtype_of(x), ufuncs.result_type(x, 0 if value is None else value)
    # Where the value is narrowed first, only arithmetic that wraps or rounds gives the same.
    commutes = own == needed or own.kind == "f" or ufunc not in (np.maximum, np.minimum)
    if ufunc not in COMBINERS or not commutes or not np.can_cast(needed, own, "same_kind"):
        names = ", ".join(each.__name__ for each in COMBINERS)
        raise ComputeError(
            f"{ufunc.__name__}.at cannot be traced for {own} and {needed}. Use one of {names}, and "
            "convert the values to the array's type first."
        )
    if ufunc is np.subtract:
        value = ufuncs.call(np.negative, ufuncs.full(np.shape(value), value, own))
    items = _items(key)
    if any(map(is_traced_mask, items)) or not any(map(_is_array, items)):
        set_item(x, key, (np.add if ufunc is np.subtract else ufunc)(get_item(x, key), value))
    else:
        _Picks.of(x, key).write(value, COMBINERS[ufunc])


def take(a: Any, indices: Any, axis: int | None = None) -> Variable:
    x, along = along_axis(a, axis)
    return _Picks(x, {along: indices}, along).read()


def take_along_axis(arr: Any, indices: Any, axis: int | None = -1) -> Tensor:
    x, along = along_axis(arr, axis)
    table = _table(x, along, indices)
    if table.ndim != x.ndim:
        raise ComputeError(f"the indices {table.shape} need as many axes as the array {x.shape}.")
    across = tuple(1 if n == along else size for n, size in enumerate(x.shape))

    def element(*i: Value) -> Value:
        at: Sequence[Index] = [
            0 if stretches(size, k) else k for k, size in zip(i, across, strict=True)
        ]
        return x[(*at[:along], broadcast_read(table, i), *at[along + 1 :])]

    shape = checks.broadcast([across, table.shape], "take_along_axis's shapes")
    return compute(shape, element, name="take_along_axis")


def repeat(a: Any, repeats: Any, axis: int | None = None) -> Tensor:
    x, along = along_axis(a, axis)
    if isinstance(repeats, Tensor) or is_local(repeats):
        ends = np.cumsum(np.broadcast_to(array(repeats), x.shape[along]))
        length = as_length(np.max(ends, initial=0), 2 * typical_number(x.shape[along]))
        sources = np.cumsum(np.bincount(ends, minlength=length + 1)[:length])
        return take(x, sources, along)
    if np.ndim(repeats):
        return take(x, np.arange(x.shape[along]).repeat(repeats), along)
    times = operator.index(repeats)
    shape = [size * times if n == along else size for n, size in enumerate(x.shape)]
    return compute(
        shape, lambda *i: x[(*i[:along], i[along] // max(times, 1), *i[along + 1 :])], name="repeat"
    )


def unravel_index(indices: Any, shape: Any) -> tuple[Any, ...]:
    flat, sizes = array(indices).astype("int64"), checks.listed(shape)
    flat = failing_where((flat < 0) | (flat >= math.prod(sizes)), flat, "unravel_index")
    return tuple(array(flat) // math.prod(sizes[n + 1 :]) % size for n, size in enumerate(sizes))
