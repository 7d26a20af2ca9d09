"""Recognises a constant list of indices that is a progression with a border.

NumPy's users write a clamped shift as `a[np.clip(np.arange(n) + 1, 0, n - 1)]`. As a table that is
a gather, which needs all of `a`. As an expression of the index it is a plain load but at the ends.
"""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tensorsched import language

# A shorter list fills no vector, and so gains nothing.
_LEAST_LENGTH = 16

# It takes a module with `minimum` and `maximum`, and a position in the list.
_Formula = Callable[[Any, Any], Any]


def progression(table: NDArray[Any] | None, size: int) -> Callable[..., Any] | None:
    """A function of the table's indices that gives its element, which is an index below `size`."""
    if table is None or table.size < _LEAST_LENGTH or table.size not in table.shape:
        return None
    values, axis = table.ravel().astype(np.int64), table.shape.index(table.size) - table.ndim
    if values.min() < 0:
        return None
    for formula in _formulas(values, size):
        if np.array_equal(formula(np, np.arange(len(values))), values):
            return _on_axis(formula, axis)
    return None


def _on_axis(formula: _Formula, axis: int) -> Callable[..., Any]:
    return lambda *indices: formula(language, indices[axis])


def _formulas(values: NDArray[np.int64], size: int) -> Iterator[_Formula]:
    """The line through the middle of the list, with each kind of border."""
    middle, low, high = len(values) // 2, int(values.min()), int(values.max())
    step = int(values[middle + 1] - values[middle])
    start = int(values[middle]) - step * middle

    def clipped(functions: Any, index: Any) -> Any:
        return functions.minimum(functions.maximum(index, low), high)

    if step:
        yield lambda f, i: clipped(f, start + step * i)
        yield lambda f, i: clipped(f, high - abs(high - abs(start + step * i)))
        yield lambda f, i: (start + step * i) % size
