"""Reading and writing with `[]`, and the other ways to pick elements by their indices."""

import math
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np

from tensorsched.errors import ComputeError
from tensorsched.frontends.numpy import ufuncs
from tensorsched.frontends.numpy.variables import Variable, dtype_of, fresh, variable
from tensorsched.frontends.numpy.views import along_axis, reshape, sliced
from tensorsched.language import Tensor, Value, compute
from tensorsched.language.sizes import is_number
from tensorsched.ops import checks
from tensorsched.ops.elements import Index, broadcast_read, stretches


def _is_array(item: object) -> bool:
    return isinstance(item, Tensor | list | tuple | range | np.ndarray | bool | np.bool_)


def _given(key: Any) -> tuple[Any, ...]:
    return key if isinstance(key, tuple) else (key,)


def _items(key: Any) -> list[Any]:
    """With each mask as the indices that it picks, and with an ellipsis."""
    items: list[Any] = []
    for item in _given(key):
        if isinstance(item, Tensor) and item.dtype == "bool":
            raise ComputeError("the size of x[mask] depends on data. Use np.where(mask, x, 0).")
        if _is_array(item) and not isinstance(item, Tensor):
            item = np.asarray(item, None if np.size(item) else np.int64)
        items += np.nonzero(item) if getattr(item, "dtype", None) == bool else [item]  # noqa: E721
    return items if any(item is ... for item in items) else [*items, ...]


def get_item(x: Variable, key: Any) -> Variable:
    items = _items(key)
    if not any(map(_is_array, items)):
        view = sliced(x, items)
        # One element is a copy, unless the key has an ellipsis.
        has_ellipsis = any(item is ... for item in _given(key))
        return view if view.ndim or has_ellipsis else fresh(view)
    has_mask = any(
        np.asarray(x).dtype == bool
        for x in _given(key)
        if _is_array(x) and not isinstance(x, Tensor)
    )
    if not any(isinstance(item, Tensor) for item in items) and (has_mask or is_number(*x.shape)):
        np.empty(x.shape, np.dtype([]))[key]  # NumPy checks the key, on elements of no bytes.
    picking = [n for n, item in enumerate(items) if _is_array(item) or hasattr(item, "__index__")]
    rest = tuple(slice(None) if n in picking else item for n, item in enumerate(items))
    cut = sliced(x, rest)
    gap = next(n for n, item in enumerate(items) if item is ...)
    axes = [n if n < gap else n + cut.ndim - len(items) for n in picking]
    # The picked axes stay in their place only if nothing stands between them.
    front = axes[0] if picking[-1] - picking[0] == len(picking) - 1 else 0
    result = _gathered(cut, dict(zip(axes, (items[n] for n in picking), strict=True)), front)
    is_row = result.ndim and not any(np.ndim(items[n]) for n in picking)
    return result.viewing(x, None) if is_row else result


def _gathered(x: Tensor, picks: dict[int, Any], front: int) -> Variable:
    """The indices' own axes, broadcast, come after `front` of the others."""
    tables = {axis: _table(x, axis, indices) for axis, indices in picks.items()}
    picked = checks.broadcast([each.shape for each in tables.values()], "the indices' shapes")
    others = [n for n in range(x.ndim) if n not in picks]
    sizes = [x.shape[n] for n in others]
    end = front + len(picked)

    def element(*i: Value) -> Value:
        at = dict(zip(others, i[:front] + i[end:], strict=True))
        at |= {axis: broadcast_read(table, i[front:end]) for axis, table in tables.items()}
        return x[[at[n] for n in range(x.ndim)]]

    return variable(compute([*sizes[:front], *picked, *sizes[front:]], element, name="gather"))


def _table(x: Tensor, axis: int, indices: Any) -> Tensor:
    table, size = variable(indices), x.shape[axis]
    if dtype_of(table).kind not in "iu":
        raise IndexError(f"indices must be integers, got {table.dtype}")
    known = table._array.data
    if (
        known is not None
        and known.size
        and not (-size <= int(known.min()) and int(known.max()) < size)
    ):
        raise IndexError(f"an index is out of range for axis {axis}, which has size {size}")
    return table


def set_item(x: Variable, key: Any, value: Any) -> None:
    is_mask = _is_array(key) and not isinstance(key, tuple) and variable(key).dtype == "bool"
    if is_mask and np.ndim(value) == 0:
        mask = variable(key)
        if mask.shape != x.shape[: mask.ndim]:
            raise IndexError(f"a mask of shape {mask.shape} does not fit the shape {x.shape}")
        wide = get_item(mask, (..., *[None] * (x.ndim - mask.ndim)))
        x.write(ufuncs.where(wide, ufuncs.full((), value, x.dtype), x))
        return
    items = _items(key)
    if any(map(_is_array, items)):
        x.write(_scattered(x, key, ufuncs.full(get_item(x, key).shape, value, x.dtype)))
        return
    view = sliced(x, items)
    while np.ndim(value) > view.ndim and np.shape(value)[0] == 1:
        value = value[0]
    view.write(ufuncs.full(view.shape, value, x.dtype))


def _scattered(x: Variable, key: Any, values: Variable) -> Variable:
    """`x` with `values` in the places that arrays pick. Each element must know its own writer."""
    items = _given(key)
    if not any(isinstance(item, Tensor) for item in items):
        writers = np.full(x.shape, -1)
        writers[key] = np.arange(math.prod(values.shape)).reshape(values.shape)
        return ufuncs.where(writers < 0, x, take(values, writers)) if all(values.shape) else x
    rows = None if isinstance(items[0], Tensor) else items[0]
    is_one_a_row = len(items) == x.ndim == 2 and values.shape == x.shape[:1]
    if not is_one_a_row or not np.array_equal(rows, np.arange(x.shape[0])):  # type: ignore[arg-type]
        raise ComputeError(
            "of writes at traced indices, only x[np.arange(len(x)), columns] can be traced. "
            "Use np.where on a comparison with np.arange."
        )
    columns = np.arange(x.shape[1])
    is_picked = ufuncs.call(np.equal, columns, reshape(take(columns, items[1]), (-1, 1)))
    return ufuncs.where(is_picked, reshape(values, (-1, 1)), x)


def take(a: Any, indices: Any, axis: int | None = None) -> Variable:
    x, along = along_axis(a, axis)
    return _gathered(x, {along: indices}, along)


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
    if np.ndim(repeats):
        return take(x, np.arange(x.shape[along]).repeat(repeats), along)
    times = operator.index(repeats)
    shape = [size * times if n == along else size for n, size in enumerate(x.shape)]
    return compute(
        shape, lambda *i: x[(*i[:along], i[along] // max(times, 1), *i[along + 1 :])], name="repeat"
    )
