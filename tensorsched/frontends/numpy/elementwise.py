"""Element-wise functions that NumPy builds from ufuncs, and ufuncs with two results."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from tensorsched.errors import ComputeError
from tensorsched.frontends.numpy import slopes, ufuncs
from tensorsched.frontends.numpy.operands import Table, array, by_name, floats
from tensorsched.frontends.numpy.variables import dtype_of, is_weak
from tensorsched.language import Value, sin, where
from tensorsched.ops.elements import widened


def _divmod(x1: Any, x2: Any, /, *, dtype: Any = None) -> tuple[Any, Any]:
    quotient = ufuncs.call(np.floor_divide, x1, x2, dtype=dtype)
    return quotient, ufuncs.call(np.remainder, x1, x2, dtype=dtype)


def modf(a: Any, /) -> tuple[Any, Any]:
    x = array(a)
    x = x.astype(np.modf.resolve_dtypes((dtype_of(x), None, None))[0])
    whole = np.trunc(x)
    return np.copysign(np.where(np.isinf(x), 0, x - whole), x), whole


def nan_to_num(
    x: Any, copy: bool = True, nan: Any = 0.0, posinf: Any = None, neginf: Any = None
) -> Any:
    given = result = array(x)
    if "float" in given.dtype:
        # np.finfo does not know bfloat16.
        most = float(np.nextafter(*np.array([math.inf, 0], dtype_of(given))))
        for is_met, value in (
            (np.isnan(given), nan),
            (given == math.inf, most if posinf is None else posinf),
            (given == -math.inf, -most if neginf is None else neginf),
        ):
            result = ufuncs.where(is_met, ufuncs.full_like(given, value), result)
    if copy or x.kind is not np.ndarray:
        return array(result)
    x[...] = result
    return x


def sinc(x: Any) -> Any:
    def formula(value: Value) -> Value:
        angle = widened(value) * math.pi
        return where(angle == 0, 1, sin(angle) / angle).astype(value.dtype)

    given = floats(x)
    return ufuncs.stating(ufuncs.mapped("sinc", formula, given), slopes.of_sinc, given)


def select(condlist: Sequence[Any], choicelist: Sequence[Any], default: Any = 0) -> Any:
    conditions = [*map(array, condlist)]
    *choices, result = (each if is_weak(each) else array(each) for each in (*choicelist, default))
    if not conditions or len(conditions) != len(choices):
        raise ComputeError("select needs at least one condition, and one choice for each.")
    if any(each.dtype != "bool" for each in conditions):
        raise ComputeError("select's conditions must hold bools. Compare them, as in m != 0.")
    result = ufuncs.astype(result, ufuncs.result_type(*choices, result))
    for condition, choice in zip(conditions[::-1], choices[::-1], strict=True):
        result = ufuncs.where(condition, choice, result)
    return result


def polyval(p: Any, x: Any) -> Any:
    """Horner's rule is written out, so the number of coefficients is part of the program."""
    at = array(x)
    result = np.zeros_like(at)
    for coefficient in array(p):
        result = result * at + coefficient
    return result


def _constant_like(value: int, dtype: Any, x: Any) -> Any:
    return array(ufuncs.full_like(x, value, dtype))


FUNCTIONS: Table = {
    **by_name(ufuncs.astype, ufuncs.clip, ufuncs.where, modf, nan_to_num, sinc, select, polyval),
    **{"round": ufuncs.rounded, "around": ufuncs.rounded, "divmod": _divmod},
    "fix": lambda x: ufuncs.call(np.trunc, x),
    "isposinf": lambda x: array(x) == math.inf,
    "isneginf": lambda x: array(x) == -math.inf,
    "real": lambda val: val,
    "imag": lambda val: _constant_like(0, None, val),
    "isreal": partial(_constant_like, 1, bool),
    "iscomplex": partial(_constant_like, 0, bool),
}
