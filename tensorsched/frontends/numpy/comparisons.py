"""Comparisons of whole arrays, and within a tolerance."""

from typing import Any

import numpy as np

from tensorsched.frontends.numpy.operands import Table, array, by_name, floats
from tensorsched.frontends.numpy.variables import is_weak, size_as_operand
from tensorsched.language.sizes import is_number

# Up to this many test elements, comparing with each in vectors beats a binary search.
_FEW = 64


def isclose(a: Any, b: Any, rtol: Any = 1e-5, atol: Any = 1e-8, equal_nan: bool = False) -> Any:
    given = map(size_as_operand, (a, b, rtol, atol))
    x, y, rtol, atol = (each if is_weak(each) else array(each) for each in given)
    y = y * 1.0 if is_weak(y) else floats(y)  # The difference of integers could wrap.
    result = (abs(x - y) <= atol + rtol * abs(y)) & np.isfinite(y) | (x == y)
    return array(result | np.isnan(x) & np.isnan(y) if equal_nan else result)


def allclose(a: Any, b: Any, rtol: Any = 1e-5, atol: Any = 1e-8, equal_nan: bool = False) -> Any:
    return isclose(a, b, rtol, atol, equal_nan).all()


def array_equal(a1: Any, a2: Any, equal_nan: bool = False) -> Any:
    x, y = array(a1), array(a2)
    if x.shape != y.shape:
        return False
    return np.all((x == y) | np.isnan(x) & np.isnan(y) if equal_nan else x == y)


def isin(
    element: Any,
    test_elements: Any,
    assume_unique: bool = False,
    invert: bool = False,
    *,
    kind: str | None = None,
) -> Any:
    """`assume_unique` and `kind` change no result."""
    x, others = array(element), array(test_elements).ravel()
    if is_number(*others.shape) and others.size <= _FEW:
        found = (x[..., None] == others).any(-1)
    else:
        places = np.searchsorted(others := np.sort(others), x)
        padded = np.concatenate([others, np.zeros_like(others, shape=1)])
        found = (places < others.size) & (padded[places] == x)
    return (~found if invert else found).as_array()


FUNCTIONS: Table = by_name(isclose, allclose, array_equal, isin)
