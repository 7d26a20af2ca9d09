"""The norms of vectors and matrices that need no singular values."""

import math
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from tensorsched.errors import ComputeError
from tensorsched.frontends.numpy.operands import Table, array, floats


def _vector_norm(x: Any, /, *, axis: Any = None, keepdims: bool = False, ord: Any = 2) -> Any:
    values = floats(x)
    if isinstance(ord, str):
        raise ComputeError(f"a vector has no norm of order {ord!r}. Give a number.")
    if ord in (None, 2):
        return np.sqrt(np.square(values).sum(axis, keepdims=keepdims))
    if ord == math.inf:
        return abs(values).max(axis, keepdims=keepdims, initial=0)
    if ord == -math.inf:
        return abs(values).min(axis, keepdims=keepdims)
    if ord == 0:
        return (values != 0).sum(axis, values.dtype, keepdims=keepdims)
    if ord == 1:
        return abs(values).sum(axis, keepdims=keepdims)
    return (abs(values) ** float(ord)).sum(axis, keepdims=keepdims) ** (1 / float(ord))


def _norm(x: Any, ord: Any = None, axis: Any = None, keepdims: bool = False) -> Any:
    values = array(x)
    axes = tuple(range(values.ndim)) if axis is None else normalize_axis_tuple(axis, values.ndim)
    if len(axes) == 1 or ord is None:
        return _vector_norm(values, axis=axes, keepdims=keepdims, ord=ord)
    if len(axes) == 2 and ord in ("fro", "f"):
        return _vector_norm(values, axis=axes, keepdims=keepdims)
    if len(axes) != 2 or ord not in (1, -1, math.inf, -math.inf):
        raise ComputeError(
            f"the norm of order {ord!r} over {len(axes)} axes is not traced. A matrix's order may "
            'be "fro", 1, -1, inf or -inf. For the norm of its elements, use linalg.vector_norm.'
        )
    summed = axes[0 if abs(ord) == 1 else 1]
    sums = _vector_norm(values, axis=summed, keepdims=True, ord=1)
    return _vector_norm(sums, axis=axes, keepdims=keepdims, ord=math.copysign(math.inf, ord))


def _matrix_norm(x: Any, /, *, keepdims: bool = False, ord: Any = "fro") -> Any:
    return _norm(x, ord, (-2, -1), keepdims)


FUNCTIONS: Table = {
    "linalg.norm": _norm,
    "linalg.vector_norm": _vector_norm,
    "linalg.matrix_norm": _matrix_norm,
}
