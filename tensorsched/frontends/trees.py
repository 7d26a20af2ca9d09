"""Nested tuples, lists and dicts, as a hashable form and a flat list of their arrays."""

import collections
from collections.abc import Callable, Hashable, Iterable
from typing import Any, NamedTuple

import numpy as np
from numpy import ndarray

from tensorsched.language.tensor import Tensor, traced_as

# (a container's type, a dict's keys, the forms inside), (a kind of leaf, shape, dtype), or
# (None, value, what tells it from equal values). Plain tuples, since each call builds them.
Form = tuple[Any, Any, Any]

# Kinds of leaves: an array, a NumPy scalar, and Python numbers, whose type is weak.
LEAVES = {ndarray, np.generic, float, int}
_DICTS = {dict, collections.OrderedDict}
_NUMBERS: dict[type, np.dtype[Any]] = {float: np.dtype("float64"), int: np.dtype("int64")}


class Leaf(NamedTuple):
    kind: type
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    path: str


def forms_of(values: Iterable[Any], arrays: list[Any]) -> tuple[Form, ...]:
    """Adds the arrays and numbers in `values` to `arrays`."""
    forms: list[Form] = []
    for value in values:
        if type(value) is ndarray:
            arrays.append(value)
            forms.append((ndarray, value.shape, value.dtype))
        else:
            forms.append(form_of(value, arrays))
    return tuple(forms)


def form_of(value: Any, arrays: list[Any]) -> Form:
    kind = type(value)
    if kind in _DICTS:
        return kind, tuple(value), forms_of(value.values(), arrays)
    if kind in _NUMBERS:
        arrays.append(np.array(value, _NUMBERS[kind]))
        return kind, (), _NUMBERS[kind]
    if kind is tuple or kind is list or _is_named_tuple(kind):
        return kind, None, forms_of(value, arrays)
    if value is None or kind is bool or isinstance(value, str):
        return None, value, kind
    if isinstance(value, Tensor) and traced_as.get():
        arrays.append(value)
        return getattr(value, "kind", ndarray), value.shape, None
    arrays.append(array := _as_array(value))
    return np.generic if isinstance(value, np.generic) else ndarray, array.shape, array.dtype


def _is_named_tuple(kind: type) -> bool:
    return issubclass(kind, tuple) and hasattr(kind, "_make")


def _as_array(value: Any) -> ndarray[Any, Any]:
    if type(value) is ndarray or isinstance(value, np.generic | np.memmap):
        return np.asarray(value)
    try:
        # Other subclasses, such as masked arrays, give operators a meaning of their own.
        if not isinstance(value, ndarray):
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
    return _container(kind, first, items)


def assembled(form: Form, take: Callable[[], Any]) -> Any:
    """A call's result of this form, from the arrays that `take` gives in turn."""
    kind, first, second = form
    if kind is None:
        return first
    if kind in LEAVES:
        return take() if kind is ndarray else take()[()] if kind is np.generic else take().item()
    items = [take() if each[0] is ndarray else assembled(each, take) for each in second]
    return _container(kind, first, items)


def _container(kind: Any, keys: Iterable[object] | None, items: list[object]) -> Any:
    if keys is not None:
        return kind(zip(keys, items))  # noqa: B905, since a keyword would slow each call
    return kind(items) if kind is tuple or kind is list else kind._make(items)
