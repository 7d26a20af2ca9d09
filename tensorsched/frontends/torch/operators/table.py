"""The table of operators.

A lowering takes the type that PyTorch gives the (first) result, and then the operator's own
arguments, with traced tensors for PyTorch's. Of several results it may give only the first few,
and None for any of those.
"""

import math
import operator
from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np
import torch

from tensorsched.errors import ComputeError
from tensorsched.frontends.numpy.variables import is_weak, size_as_operand
from tensorsched.ir.types import ELEMENT_TYPES
from tensorsched.language import Tensor
from tensorsched.language.sizes import Size

Lowering = Callable[..., Any]
_F = TypeVar("_F", bound=Lowering)

# A traced number cannot be tested while tracing, and is taken to fit these types.
_WIDE_TYPES = "bool", "int64", "bfloat16", "float32", "float64"

LOWERINGS: dict[Any, Lowering] = {}


def lowers(names: str) -> Callable[[_F], _F]:
    """A name such as "max" stands for all its overloads but those, as "max.dim", named apart."""

    def enter(lowering: _F) -> _F:
        for name in names.split():
            path = name if name.startswith(("prims.", "tensorsched.")) else f"aten.{name}"
            LOWERINGS[operator.attrgetter(path)(torch.ops)] = lowering
        return lowering

    return enter


def lowering_of(target: Any) -> Lowering | None:
    return LOWERINGS.get(target) or LOWERINGS.get(getattr(target, "overloadpacket", None))


def cast(x: Any, dtype: str) -> Any:
    """A tensor or a number in that type. Integers wrap, and None stays."""
    if isinstance(x := size_as_operand(x), Tensor):
        return x if x.dtype == dtype and not is_weak(x) else np.astype(x, dtype)  # type: ignore[call-overload]
    return None if x is None else np.asarray(x).astype(ELEMENT_TYPES[dtype].numpy)[()]


def fits(x: Any, dtype: Any) -> bool:
    """False only for a number that is out of the range of a type of PyTorch's."""
    if not isinstance(x, int | float | Size) or dtype is torch.bool or dtype.is_complex:
        return True
    if isinstance(x, Size) and dtype.itemsize >= (4 if dtype.is_floating_point else 8):
        return True
    if isinstance(x, float) and not math.isfinite(x):
        return bool(dtype.is_floating_point)
    bounds = (torch.finfo if dtype.is_floating_point else torch.iinfo)(dtype)
    return bool(int(bounds.min) <= x <= int(bounds.max))


def number(x: Any, dtype: str) -> Any:
    """As `cast`, for an argument that PyTorch may refuse if it does not fit."""
    if is_weak(x) and isinstance(x, Tensor) and dtype not in _WIDE_TYPES:
        raise ComputeError(f"a number that varies may be out of the range of {dtype}")
    if not fits(x, getattr(torch, dtype)):
        raise ComputeError(f"{x} is out of the range of {dtype}")
    return cast(x, dtype)


def along(x: Any, dim: int, item: Any) -> tuple[Any, ...]:
    """The key that applies `item` to one axis."""
    return *[slice(None)] * (dim % x.ndim), item, ...
