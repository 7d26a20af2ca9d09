"""Products of arrays."""

import math
import string
from collections.abc import Sequence
from functools import cache, partial
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from tensorsched import ops
from tensorsched.errors import ComputeError
from tensorsched.frontends.numpy.operands import Table, array, by_name
from tensorsched.frontends.numpy.variables import dtype_of, variable
from tensorsched.frontends.numpy.views import reshape, viewed
from tensorsched.language import Tensor
from tensorsched.language.sizes import typical_of
from tensorsched.ops import checks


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


def _outer_of_vectors(x1: Any, x2: Any, /) -> Any:
    if np.ndim(x1) != 1 or np.ndim(x2) != 1:
        raise ComputeError("linalg.outer takes two vectors. Use np.outer, which flattens.")
    return outer(x1, x2)


def vdot(a: Any, b: Any, /) -> Any:
    return dot(reshape(a, -1), reshape(b, -1))


def vecdot(x1: Any, x2: Any, /, *, axis: int = -1, dtype: Any = None) -> Any:
    rows, columns = (np.moveaxis(array(each), axis, -1) for each in (x1, x2))
    if rows.shape[-1] != columns.shape[-1]:
        raise ComputeError(f"the shapes {np.shape(x1)} and {np.shape(x2)} differ along the axis.")
    return ops.einsum("...k,...k->...", rows, columns, out_dtype=dtype, name="vecdot")


def matvec(x1: Any, x2: Any, /, *, dtype: Any = None) -> Any:
    return array(matmul(_matrices("matvec", x1), array(x2)[..., :, None], dtype=dtype))[..., 0]


def vecmat(x1: Any, x2: Any, /, *, dtype: Any = None) -> Any:
    return array(matmul(array(x1)[..., None, :], _matrices("vecmat", x2), dtype=dtype))[..., 0, :]


def _matrices(name: str, a: Any) -> Any:
    if (x := array(a)).ndim < 2:
        raise ComputeError(f"{name} needs a matrix or a stack of them, got the shape {x.shape}.")
    return x


def kron(a: Any, b: Any) -> Any:
    x, y = array(a), array(b)
    rank = max(x.ndim, y.ndim)
    x, y = (each[(*[None] * (rank - each.ndim), ...)] for each in (x, y))
    blocks = x[(slice(None), None) * rank] * y[(None, slice(None)) * rank]
    return ops.reshape(blocks, [n * m for n, m in zip(x.shape, y.shape, strict=True)], name="kron")


def cross(
    a: Any, b: Any, axisa: int = -1, axisb: int = -1, axisc: int = -1, axis: int | None = None
) -> Any:
    axisa, axisb, axisc = (axisa, axisb, axisc) if axis is None else (axis,) * 3
    u, v = _components(a, axisa), _components(b, axisb)

    def minor(n: int, m: int) -> Any:
        """A vector of two components has no third, so its products are left out."""
        has_first, has_second = n < len(u) and m < len(v), m < len(u) and n < len(v)
        if has_first and has_second:
            return u[n] * v[m] - u[m] * v[n]
        return u[n] * v[m] if has_first else -(u[m] * v[n])

    if len(u) == len(v) == 2:
        return minor(0, 1).as_array()
    return np.stack([minor(1, 2), minor(2, 0), minor(0, 1)], axisc)


def _components(a: Any, axis: int) -> list[Any]:
    x = np.moveaxis(array(a), axis, 0)
    if x.shape[0] not in (3, 2):
        raise ComputeError(f"cross takes vectors of 2 or 3 components, got {x.shape[0]}.")
    return [x[n] for n in range(3 if x.shape[0] == 3 else 2)]


def _cross_in_space(x1: Any, x2: Any, /, *, axis: int = -1) -> Any:
    if np.shape(x1)[axis] != 3 or np.shape(x2)[axis] != 3:
        raise ComputeError("linalg.cross takes vectors of 3 components. np.cross also takes 2.")
    return cross(x1, x2, axis=axis)


def _matrix_power(a: Any, n: int) -> Any:
    x = _matrices("matrix_power", a)
    if x.shape[-1] != x.shape[-2]:
        raise ComputeError(f"matrix_power needs square matrices, got the shape {x.shape}.")
    if (n := checks.integer(n, "matrix_power's n")) < 0:
        raise ComputeError("a negative matrix_power needs an inverse. Pass that as an argument.")
    if n == 0:
        return np.full_like(x, np.eye(x.shape[-1], dtype=x.dtype, like=x))
    result = variable(a)
    for digit in f"{n:b}"[1:]:
        result = variable(matmul(result, result))
        result = variable(matmul(result, x)) if digit == "1" else result
    return result


def _multi_dot(arrays: Sequence[Any]) -> Any:
    """The factors are grouped in the way that takes the fewest multiplications."""
    factors = [*map(array, arrays)]
    if len(factors) == 2:
        return dot(*factors)
    ranks = [each.ndim for each in factors]
    if len(ranks) < 2 or {*ranks[1:-1]} != {2} or not {ranks[0], ranks[-1]} <= {1, 2}:
        raise ComputeError(
            "multi_dot takes two or more matrices, of which the first and the last may be "
            f"vectors, got the shapes {', '.join(str(each.shape) for each in factors)}."
        )
    sides = [math.prod(factors[0].shape[:-1]), *(each.shape[0] for each in factors[1:])]
    sides = [*map(typical_of, [*sides, math.prod(factors[-1].shape[1:])])]

    @cache
    def cheapest(start: int, stop: int) -> tuple[int, int]:
        """The cost of multiplying these factors, and the place of their last product."""
        ends = sides[start] * sides[stop]
        ways = [
            (cheapest(start, cut)[0] + cheapest(cut, stop)[0] + ends * sides[cut], cut)
            for cut in range(start + 1, stop)
        ]
        return min(ways, default=(0, start))

    def product(start: int, stop: int) -> Any:
        cut = cheapest(start, stop)[1]
        return factors[start] if cut == start else matmul(product(start, cut), product(cut, stop))

    return product(0, len(factors))


FUNCTIONS: Table = {
    **by_name(matmul, einsum, tensordot, dot, outer, vdot, vecdot, matvec, vecmat, kron, cross),
    "inner": partial(dot, last=True),
    **{"linalg.matmul": matmul, "linalg.tensordot": tensordot, "linalg.vecdot": vecdot},
    **{"linalg.outer": _outer_of_vectors, "linalg.cross": _cross_in_space},
    **{"linalg.matrix_power": _matrix_power, "linalg.multi_dot": _multi_dot},
}
