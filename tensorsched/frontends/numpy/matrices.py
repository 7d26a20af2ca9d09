"""Diagonals, and matrices with a pattern."""

import operator
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple, NoReturn

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from tensorsched.errors import ComputeError
from tensorsched.frontends.numpy import joining, reductions, ufuncs
from tensorsched.frontends.numpy.operands import Table, array, by_name
from tensorsched.frontends.numpy.variables import Variable, View, variable
from tensorsched.frontends.numpy.views import reshape, write_points
from tensorsched.language import Tensor, Value, compute, scan, where
from tensorsched.language.sizes import at_least, at_most
from tensorsched.ops import checks


def diagonal(a: Any, offset: int = 0, axis1: int = 0, axis2: int = 1) -> Any:
    x, offset = variable(a), checks.integer(offset, "a diagonal's offset")
    rows, columns = normalize_axis_tuple((axis1, axis2), x.ndim)
    starts = {rows: max(-offset, 0), columns: max(offset, 0)}
    others = [n for n in range(x.ndim) if n not in starts]
    length = at_least(at_most(*(x.shape[n] - start for n, start in starts.items())), 0)

    def read(source: Tensor) -> Tensor:
        def element(*i: Value) -> Value:
            at = dict(zip(others, i, strict=False)) | {n: i[-1] + k for n, k in starts.items()}
            return source[[at[n] for n in range(x.ndim)]]

        return compute([*(x.shape[n] for n in others), length], element, name="diagonal")

    return variable(read(x)).viewing(x, View(x, _Diagonal(read)))


class _Diagonal(NamedTuple):
    elements: Callable[[Tensor], Tensor]

    def read(self, source: Tensor) -> Tensor:
        return self.elements(source)

    def write(self, source: Tensor, value: Tensor) -> NoReturn:
        raise ComputeError("the view that diagonal gives is read-only. Change a .copy().")


def fill_diagonal(a: Any, val: Any) -> None:
    """A short `val` is repeated."""
    if not isinstance(a, Variable) or a.ndim < 2:
        raise ComputeError("fill_diagonal changes a traced array of two or more dimensions.")
    if a.ndim > 2 and any(size != a.shape[0] for size in a.shape):
        raise ValueError("all dimensions of the array must be of equal length")
    values = reshape(ufuncs.full(np.shape(val), val, a.dtype), -1)
    if values.shape[0]:
        length = at_most(*a.shape[:2])
        write_points(a, [length], lambda i: ([i] * a.ndim, values[i % values.shape[0]]))


def trace(a: Any, offset: int = 0, axis1: int = 0, axis2: int = 1, dtype: Any = None) -> Any:
    return reductions.total("sum", diagonal(a, offset, axis1, axis2), -1, dtype)


def diag(v: Any, k: int = 0) -> Any:
    x, k = variable(v), checks.integer(k, "diag's k")
    if x.ndim == 2:
        return diagonal(x, k)
    if x.ndim != 1:
        raise ComputeError(f"diag takes a vector or a matrix, got {x.shape}. Use np.diagonal.")

    def element(i: Value, j: Value) -> Value:
        along = i if k >= 0 else j
        return where((j - i == k) & (along < x.shape[0]), x[along], False)  # zero in every type

    return compute([x.shape[0] + abs(k)] * 2, element, name="diag")


def diagflat(v: Any, k: int = 0) -> Any:
    return diag(array(v).ravel(), k)


def _ones_where(
    name: str,
    test: Callable[[Any, Any], Any],
    N: int,
    M: int | None = None,
    k: Any = 0,
    dtype: Any = float,
    order: str = "C",
) -> Any:
    """Each element's diagonal is compared with `k`, which may be traced."""
    shape = [checks.extent(size, f"a size of {name}", 0) for size in (N, N if M is None else M)]

    def element(i: Value, j: Value) -> Value:
        found: Value = test(j - i, k[()] if isinstance(k, Tensor) else k)
        return found.astype(dtype or float)

    return compute(shape, element, name=name)


def vander(x: Any, N: int | None = None, increasing: bool = False) -> Any:
    base = array(x)
    if base.ndim != 1:
        raise ComputeError(f"vander takes a vector, got the shape {base.shape}. Use .ravel().")
    shape = base.shape[0], base.shape[0] if N is None else checks.extent(N, "vander's N", 0)
    dtype = ufuncs.result_type(base, "int64")

    def step(previous: Value, i: Value, j: Value) -> Value:
        return where(j > 0, previous * base[i].astype(dtype), 1)

    powers = scan(shape, step, axis=1, init=np.ones((), dtype), name="vander")
    return powers if increasing else powers[:, ::-1]


_eye = partial(_ones_where, "eye", operator.eq)

FUNCTIONS: Table = {
    **by_name(fill_diagonal, diagonal, trace, diag, diagflat, vander),
    **{name: partial(joining.triangle, name) for name in ("tril", "triu")},
    **{"eye": _eye, "tri": partial(_ones_where, "tri", operator.le)},
    "identity": lambda n, dtype=None: _eye(n, dtype=dtype),
    "linalg.diagonal": lambda x, /, *, offset=0: diagonal(x, offset, -2, -1),
    "linalg.trace": lambda x, /, *, offset=0, dtype=None: trace(x, offset, -2, -1, dtype),
}
