"""Nested tuples, lists and dicts, as a hashable form and a flat list of their arrays."""

import collections
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import numpy as np

from tensorsched.compute.tensor import Tensor, traced_as

# (a container's type, a dict's keys, the forms inside), (a kind of leaf, shape, dtype), or
# (None, value, what tells it from equal values). Plain tuples, since each call builds them.
Form = tuple[Any, Any, Any]

# Kinds of leaves: an array, a NumPy scalar, and Python numbers, whose type is weak.
LEAVES = np.ndarray, np.generic, float, int
_DICTS = dict, collections.OrderedDict
_NUMBERS: dict[type, np.dtype[Any]] = {float: np.dtype("float64"), int: np.dtype("int64")}


class Leaf(NamedTuple):
    kind: type
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    path: str


def form_of(value: Any, arrays: list[Any]) -> Form:
    """Adds the arrays and numbers in `value` to `arrays`."""
    kind = type(value)
    if kind is np.ndarray:
        arrays.append(value)
        return kind, value.shape, value.dtype
    if kind is tuple or kind is list or _is_named_tuple(kind):
        return kind, None, tuple([form_of(each, arrays) for each in value])
    if kind in _NUMBERS:
        arrays.append(np.array(value, _NUMBERS[kind]))
        return kind, (), _NUMBERS[kind]
    if kind in _DICTS:
        return kind, tuple(value), tuple([form_of(each, arrays) for each in value.values()])
    if value is None or kind is bool or isinstance(value, str):
        return None, value, kind
    if isinstance(value, Tensor) and traced_as.get():
        arrays.append(value)
        return getattr(value, "kind", np.ndarray), value.shape, None
    arrays.append(array := _as_array(value))
    return np.generic if isinstance(value, np.generic) else np.ndarray, array.shape, array.dtype


def _is_named_tuple(kind: type) -> bool:
    return issubclass(kind, tuple) and hasattr(kind, "_make")


def _as_array(value: Any) -> np.ndarray[Any, Any]:
    if isinstance(value, np.generic | np.memmap):
        return np.asarray(value)
    try:
        # Other subclasses, such as masked arrays, give operators a meaning of their own.
        if not isinstance(value, np.ndarray):
            is_dlpack = hasattr(value, "__dlpack__")
            return np.from_dlpack(value) if is_dlpack else np.asarray(memoryview(value))
    except (TypeError, ValueError, BufferError, RuntimeError):
        pass
    raise TypeError(
        "a jitted function takes and gives plain arrays in this machine's memory, numbers, and "
        f"tuples, lists and dicts of them; got {type(value).__name__}. Convert it, or name the "
        "argument in static="
    )


def static_form(value: object) -> Form:
    """The form of a value that is part of the program. 1, 1.0 and True are three programs."""
    if not isinstance(value, Hashable):
        raise TypeError(f"a static argument must be hashable, got {type(value).__name__}")
    if isinstance(value, tuple):
        return None, value, tuple(map(static_form, value))
    return None, value, repr(value) if isinstance(value, float) else type(value)


def built(form: Form, leaf: Callable[[Leaf], object], path: str = "") -> Any:
    """A value of this form, with what `leaf` gives for each array in turn."""
    kind, first, second = form
    if kind is None:
        return first
    if kind in LEAVES:
        return leaf(Leaf(kind, first, second, path))
    keys = range(len(second)) if first is None else first
    items = [built(each, leaf, f"{path}.{key}") for key, each in zip(keys, second, strict=True)]
    if first is not None:
        return kind(zip(first, items, strict=True))
    return kind._make(items) if _is_named_tuple(kind) else kind(items)


def assembled(form: Form, take: Callable[[], Any]) -> Any:
    """As `built`, for a call's results, where time counts."""
    kind, first, second = form
    if kind is np.ndarray:
        return take()
    if kind is None or kind in LEAVES:
        return first if kind is None else take()[()] if kind is np.generic else take().item()
    items = [assembled(each, take) for each in second]
    if first is not None:
        return kind(zip(first, items, strict=True))
    return kind(items) if kind is tuple or kind is list else kind._make(items)
