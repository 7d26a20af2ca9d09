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
from tensorsched.ir.types import ELEMENT_TYPES
from tensorsched.language import Tensor

Lowering = Callable[..., Any]
_F = TypeVar("_F", bound=Lowering)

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
    if isinstance(x, Tensor):
        return x if x.dtype == dtype else np.astype(x, dtype)  # type: ignore[call-overload]
    return None if x is None else np.asarray(x).astype(ELEMENT_TYPES[dtype].numpy)[()]


def fits(x: Any, dtype: Any) -> bool:
    """False only for a Python number that is out of the range of a type of PyTorch's."""
    if not isinstance(x, int | float) or dtype is torch.bool or dtype.is_complex:
        return True
    if dtype.is_floating_point:
        return not math.isfinite(x) or bool(abs(x) <= torch.finfo(dtype).max)
    return bool(torch.iinfo(dtype).min <= x <= torch.iinfo(dtype).max)


def number(x: Any, dtype: str) -> Any:
    """As `cast`, for an argument that PyTorch may refuse if it does not fit."""
    if not fits(x, getattr(torch, dtype)):
        raise ComputeError(f"{x} is out of the range of {dtype}")
    return cast(x, dtype)


def along(x: Any, dim: int, item: Any) -> tuple[Any, ...]:
    """The key that applies `item` to one axis."""
    return *[slice(None)] * (dim % x.ndim), item, ...
