"""Stand-ins for those of Python's and NumPy's functions that take no traced value.

Each is used only when some argument is not known until the call.
"""

import functools
import math
import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from tensorsched.frontends.numpy import ufuncs
from tensorsched.frontends.numpy.masks import Selection
from tensorsched.frontends.numpy.notes import notes
from tensorsched.frontends.numpy.operands import array
from tensorsched.frontends.numpy.python_numbers import as_python_number
from tensorsched.frontends.numpy.variables import (
    Variable,
    dtype_of,
    raising_if,
    size_as_operand,
    variable,
)
from tensorsched.frontends.regions import leaves
from tensorsched.frontends.regions.branches import truth
from tensorsched.language import Tensor, Value
from tensorsched.language import functions as f
from tensorsched.language.local_sizes import NotKnown
from tensorsched.language.sizes import at_least, at_most


def _scalar(x: Any) -> Any:
    if math.prod((x := variable(x)).shape) != 1:
        raise TypeError("only an array of one element can be converted to a Python number")
    return x.reshape(()) if x.ndim else x


def _kind_of(x: Any) -> type | None:
    return kind.python if (kind := leaves.kind_of(x)) else None


def _number(kind: type, x: Any) -> Any:
    if _kind_of(x) is kind and not getattr(x, "narrow", None):
        return x
    return as_python_number(_scalar(truth(x) if kind is bool else x), kind)


def _rounded(x: Any, digits: Any = None) -> Any:
    if digits is not None:
        if _kind_of(x) is float and notes.get().scope.is_speculative:
            raise NotKnown("Python rounds a float by its exact decimal digits, and NumPy does not.")
        result = np.round(array(x), digits)
        return _number(kind, result) if (kind := _kind_of(x)) in (int, float) else result
    return _whole(np.rint, x)


def _whole(ufunc: np.ufunc, x: Any) -> Any:
    return _number(int, ufunc(x) if dtype_of(variable(x)).kind == "f" else x)


def picked(condition: Any, a: Any, b: Any) -> Any:
    """`a if condition else b`, for two values that are at hand."""
    if isinstance(condition := truth(condition), bool):
        return a if condition else b
    kind = leaves.joined(leaves.kind_of(a), leaves.kind_of(b))
    if kind is None:
        raise leaves.Unsteady(f"this gives {leaves.described(a)} or {leaves.described(b)}.")
    result = kind.holding(kind.selected(condition, a, b))
    result.growth = max(getattr(each, "growth", 0) for each in (a, b))
    return result


def _extreme(builtin: Any, *args: Any, **options: Any) -> Any:
    """As in Python, the first one wins a tie, and a NaN stays only if it comes first."""
    if options:
        return builtin(*args, **options)
    if len(args) == 1 and isinstance(row := size_as_operand(args[0]), Variable) and row.ndim == 1:
        best = (np.fmin if builtin is min else np.fmax).reduce(array(row))
        return ufuncs.where(row[0] != row[0], row[0], best)[()] if "float" in row.dtype else best

    def better(a: Any, b: Any) -> Any:
        if all(_kind_of(x) is int and not isinstance(x, Variable) for x in (a, b)):
            return (at_most if builtin is min else at_least)(a, b)
        return picked(b < a if builtin is min else b > a, b, a)

    return functools.reduce(better, args if len(args) > 1 else args[0])


def _sum(items: Any, start: Any = 0) -> Any:
    if not isinstance(items, Variable | Selection):
        return sum(items, start)
    rows: Any = items
    return start + np.sum(rows, axis=0, dtype=None if rows.dtype == "bool" else rows.dtype)


def _quantified(builtin: Any, items: Any) -> Any:
    is_row = isinstance(items, Variable) and items.ndim == 1
    tests = items if is_row else array([*map(truth, items)])
    return _number(bool, getattr(np, builtin.__name__)(tests))


def _of_math(ufunc: Any, error: str, *args: Any) -> Any:
    """`math` raises where finite arguments give no finite result."""
    given = [ufuncs.astype(_scalar(each), "float64") for each in args]
    result = ufunc(*given)

    def is_wrong() -> Value:
        if ufunc is np.sqrt:  # This test does not wait for the root.
            return given[0][()] < 0
        finite = [~(f.isnan(x[()]) | (abs(x[()]) == math.inf)) for x in (result, *given)]
        return functools.reduce(operator.and_, finite[1:], ~finite[0])

    checked = raising_if(result, is_wrong, error) if error else result
    return as_python_number(checked, bool if result.dtype == "bool" else float)


def _logarithm(x: Any, base: Any = None) -> Any:
    return _of_math(np.log, _DOMAIN, x) / (1 if base is None else _logarithm(base))


def _erf(x: Any) -> Any:
    return ufuncs.mapped("erf", f.erf, x)


def _as_array(
    copies: bool, x: Any, dtype: Any = None, *, copy: Any = None, order: Any = None, ndmin: int = 0
) -> Any:
    is_same = getattr(x, "kind", None) is np.ndarray and (dtype is None or dtype_of(x) == dtype)
    if is_same and not (copy or (copies and copy is None)):
        result = x
    else:
        result = array(x)
        result = (result if dtype is None else result.astype(dtype)).as_array()
    return result[(None,) * (ndmin - result.ndim)] if ndmin > result.ndim else result


def _numpy_scalar(kind: type, x: Any) -> Any:
    return ufuncs.full(array(x).shape, array(x) if isinstance(x, list | tuple) else x, kind)[()]


_DOMAIN, _RANGE = "ValueError: math domain error", "OverflowError: math range error"
_MATH: dict[str, tuple[Any, ...]] = {
    _DOMAIN: ("sqrt", "log2", "log10", "log1p", "asin", "acos", "acosh", "atanh", "pow", "fmod"),
    _RANGE: ("exp", "exp2", "expm1", "sinh", "cosh"),
    "": (
        *("sin", "cos", "tan", "atan", "atan2", "tanh", "asinh", "cbrt", "fabs", "copysign"),
        *("degrees", "radians", "isnan", "isinf", "isfinite"),
    ),
}
_partial = functools.partial
OVERLOADS: dict[Any, Callable[..., Any]] = {
    **{kind: _partial(_number, kind) for kind in (int, float, bool)},
    **{each: _partial(_extreme, each) for each in (min, max)},
    **{each: _partial(_quantified, each) for each in (any, all)},
    len: lambda x: x.shape[0] if isinstance(x, Tensor | Selection) and x.ndim else len(x),
    round: _rounded,
    sum: _sum,
    **{getattr(math, x): _partial(_whole, getattr(np, x)) for x in ("floor", "ceil", "trunc")},
    **{
        getattr(math, name): _partial(_of_math, getattr(np, name), error)
        for error, names in _MATH.items()
        for name in names
    },
    math.log: _logarithm,
    math.erf: _partial(_of_math, _erf, ""),
    math.hypot: _partial(_of_math, lambda *args: functools.reduce(np.hypot, args, 0.0), ""),
    np.array: _partial(_as_array, True),
    **dict.fromkeys((np.asarray, np.asanyarray, np.ascontiguousarray), _partial(_as_array, False)),
    **{x: _partial(_numpy_scalar, x) for x in {np.dtype(code).type for code in "?bhilqBHILQefd"}},
}
