"""Checks of operators' arguments. `what` names one for the error, as in "conv's stride"."""

import functools
import numbers
import operator
from collections.abc import Iterable, Sequence
from typing import Any, cast

from tensorsched.errors import ComputeError
from tensorsched.language import Tensor, Value
from tensorsched.language.sizes import Size, is_number, is_one, settled, surely


def tensors(function: str, **given: object) -> None:
    for name, value in given.items():
        if not isinstance(value, Tensor):
            raise ComputeError(
                f"{function}'s {name} must be a tensor, got {type(value).__name__}. "
                "Declare it with ts.placeholder, or wrap an array in ts.constant."
            )


def floats(function: str, **given: Tensor) -> None:
    tensors(function, **given)
    for name, tensor in given.items():
        if "float" not in tensor.dtype:
            raise ComputeError(
                f"{function}'s {name} must hold floats, got {tensor.dtype}. "
                "Convert it with .astype() in a ts.compute."
            )


def optional(function: str, shape: tuple[int, ...], **given: Tensor | None) -> None:
    """Each is None or a tensor of this shape."""
    for name, tensor in given.items():
        if tensor is not None:
            tensors(function, **{name: tensor})
            if tensor.shape != shape:
                raise ComputeError(
                    f"{function}'s {name} must have shape {shape}, got {tensor.shape}."
                )


def real(value: object, what: str) -> float:
    if isinstance(value, Size):
        return cast(float, value * 1.0)
    if not isinstance(value, numbers.Real):
        raise ComputeError(f"{what} must be a number, got {value!r}.")
    return float(value)


def integer(value: Any, what: str, least: int | None = None) -> int:
    try:
        found = operator.index(value)
    except TypeError:
        raise ComputeError(f"{what} must be a whole number, got {value!r}.") from None
    if least is not None and found < least:
        raise ComputeError(f"{what} must be at least {least}, got {found}.")
    return found


def extent(value: Any, what: str, least: int | None = None) -> int:
    """As `integer`, but a size stays one."""
    value = settled(value) if isinstance(value, Value) else value
    if not isinstance(value, Size):
        return integer(value, what, least)
    if least is not None and surely(value < least):
        raise ComputeError(f"{what} must be at least {least}, got {value}.")
    return cast(int, value)


def listed(value: Any) -> list[Any]:
    """The items of a sequence or an array; anything else as the only one."""
    several = isinstance(value, Iterable) and not isinstance(value, str | Tensor)
    return list(value) if several and getattr(value, "ndim", None) != 0 else [value]


def repeated(value: object, count: int, what: str) -> list[Any]:
    """`count` items, from that many or from one that stands for all."""
    items = listed(value)
    if len(items) not in (1, count):
        raise ComputeError(f"{what} must be one value or {count}, got {value!r}.")
    return items if len(items) == count else items * count


def integers(value: object, count: int, what: str, least: int) -> list[int]:
    return [integer(item, what, least) for item in repeated(value, count, what)]


def axis(value: object, tensor: Tensor, what: str) -> int:
    found = integer(value, what)
    if not -tensor.ndim <= found < tensor.ndim:
        raise ComputeError(f"{what} is {found}, but the shape {tensor.shape} has no such axis.")
    return found % tensor.ndim


def choice(value: object, allowed: Sequence[str], what: str) -> None:
    if not isinstance(value, str) or value not in allowed:
        raise ComputeError(f"{what} must be one of {', '.join(map(repr, allowed))}, got {value!r}.")


def broadcast(shapes: Sequence[tuple[int, ...]], what: str) -> tuple[int, ...]:
    found = []
    for back in range(max(map(len, shapes)), 0, -1):
        sizes = [shape[-back] for shape in shapes if len(shape) >= back]
        found.append(functools.reduce(broadcast_extent, sizes))
        if found[-1] is MISFIT:
            raise ComputeError(
                f"{what} {', '.join(map(str, shapes))} do not broadcast. "
                "Counted from the end, sizes must be equal or 1."
            )
    return tuple(found)


MISFIT = -1


def broadcast_extent(a: int, b: int) -> int:
    """A symbolic extent stretches only in a trace that is guarded on its being 1."""
    if a is MISFIT or is_one(b):
        return a
    if is_one(a):
        return b
    if a == b:
        return a if is_number(a) else b
    return b if a == 1 else a if b == 1 else MISFIT
