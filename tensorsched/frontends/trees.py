"""Nested tuples, lists and dicts, as a hashable form and a flat list of their arrays."""

import collections
from collections.abc import Callable, Collection, Iterable
from typing import Any, NamedTuple

import numpy as np
from numpy import ndarray

from tensorsched.caching import cached_property
from tensorsched.frontends.statics import Static
from tensorsched.ir.types import ELEMENT_TYPES
from tensorsched.language.arguments import foreign_array, is_on_a_gpu, on_the_host
from tensorsched.language.sizes import Size, as_operand
from tensorsched.language.tensor import Tensor, traced_as
from tensorsched.runtime.entry import fingerprint

# (a container's type, a dict's keys, the forms inside), (a kind of leaf, shape, dtype), or
# (None, a value that is part of the program, its type). Plain tuples, since each call builds them.
Form = tuple[Any, Any, Any]

# Kinds of leaves: an array, a NumPy scalar, and Python numbers, whose type is weak.
LEAVES = {ndarray, np.generic, float, int}
_DICTS = {dict, collections.OrderedDict}
_NUMBERS: dict[type, np.dtype[Any]] = {float: np.dtype("float64"), int: np.dtype("int64")}
# From about this many arrays on, one native call was measured to be faster than a loop over them.
_MANY_ARRAYS = 8
_MOST_REMEMBERED = 64
_DTYPES: dict[object, np.dtype[Any]] = {}  # NumPy's type for each that another library has shown


class Leaf(NamedTuple):
    kind: type
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    path: str


class Deferred:
    """In a trace, an array that is computed only if it is needed as one."""

    def array(self) -> Any:
        raise NotImplementedError


class Examples(list[Any]):
    """The arguments of a call that will not be run, among which placeholders may stand."""


class _SharedForms(tuple[Form, ...]):
    """The forms of many arrays. Calls share them, so a lookup need not hash or compare each."""

    @cached_property
    def _hash(self) -> int:
        return super().__hash__()

    def __hash__(self) -> int:
        return self._hash


# The forms keep their dtypes alive, so no other dtype can get an address that a key has.
_forms_by_fingerprint: dict[bytes, _SharedForms] = {}


def _shared_forms(key: bytes, values: Iterable[Any]) -> _SharedForms:
    if (forms := _forms_by_fingerprint.get(key)) is None:
        if len(_forms_by_fingerprint) >= _MOST_REMEMBERED:
            _forms_by_fingerprint.clear()
        forms = _SharedForms((ndarray, each.shape, each.dtype) for each in values)
        _forms_by_fingerprint[key] = forms
    return forms


def forms_of(values: Collection[Any], arrays: list[Any]) -> tuple[Form, ...]:
    """Adds the arrays and numbers in `values` to `arrays`."""
    if len(values) >= _MANY_ARRAYS and (key := fingerprint(items := tuple(values))):
        arrays += items
        return _shared_forms(key, items)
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
        keys = tuple(
            [key if type(key) is str or type(key) is int else Static(key) for key in value]
        )
        return kind, keys, forms_of(value.values(), arrays)
    if kind in _NUMBERS:
        arrays.append(np.array(value, _NUMBERS[kind]))
        return kind, (), _NUMBERS[kind]
    if kind is tuple or kind is list or _is_named_tuple(kind):
        return kind, None, forms_of(value, arrays)
    if value is None or kind is bool or isinstance(value, str):
        return None, value, kind
    if isinstance(value, Size | Deferred) and (convert := as_operand.get()):
        return form_of(convert(value), arrays)
    if isinstance(value, Tensor) and not traced_as.get():  # a placeholder, in place of an example
        if type(arrays) is not Examples:
            raise _refusal(value)
        arrays.append(value)
        return ndarray, value.shape, value._array.dtype.numpy
    if isinstance(value, Tensor):
        arrays.append(value)
        is_python_bool = getattr(value, "slot", None) is not None and value.dtype == "bool"
        return int if is_python_bool else getattr(value, "kind", ndarray), value.shape, None
    if not isinstance(value, np.generic) and is_on_a_gpu(value):
        arrays.append(value)
        return _form_on_a_gpu(value)
    arrays.append(array := _as_array(value))
    return np.generic if isinstance(value, np.generic) else ndarray, array.shape, array.dtype


def _form_on_a_gpu(value: Any) -> Form:
    """It is that of an equal array in this machine's memory, since the same code serves both."""
    if not hasattr(value, "dtype"):
        interface = value.__cuda_array_interface__
        return ndarray, tuple(interface["shape"]), np.dtype(interface["typestr"])
    if (dtype := _DTYPES.get(value.dtype)) is None:
        if (name := str(value.dtype).rpartition(".")[2]) not in ELEMENT_TYPES:
            raise TypeError(
                f"an array on a GPU holds {name}. Give one of: {', '.join(ELEMENT_TYPES)}"
            )
        dtype = _DTYPES[value.dtype] = ELEMENT_TYPES[name].numpy
    return ndarray, tuple(value.shape), dtype


def is_container(value: object) -> bool:
    kind = type(value)
    return kind in _DICTS or kind is tuple or kind is list or _is_named_tuple(kind)


def items_of(value: Any) -> list[Any]:
    """What a container holds. For a dict, those are its values."""
    return list(value.values() if type(value) in _DICTS else value)


def _is_named_tuple(kind: type) -> bool:
    return issubclass(kind, tuple) and hasattr(kind, "_make")


def _as_array(value: Any) -> ndarray[Any, Any]:
    if type(value) is ndarray or isinstance(value, np.generic | np.memmap):
        return np.asarray(value)
    try:
        # Other subclasses, such as masked arrays, give operators a meaning of their own.
        if not isinstance(value, ndarray):
            return foreign_array(value)
    except (TypeError, ValueError, BufferError, RuntimeError):
        pass
    raise _refusal(value)


def _refusal(value: object) -> TypeError:
    return TypeError(
        "a jitted function takes and gives plain arrays, numbers, and "
        f"tuples, lists and dicts of them; got {type(value).__name__}. Convert it, or name the "
        "argument in static="
    )


def _unwrapped(value: object) -> Any:
    return value.value if type(value) is Static else value


def built(form: Form, leaf: Callable[[Leaf], object], path: str = "") -> Any:
    """A value of this form, with what `leaf` gives for each array in turn."""
    kind, first, second = form
    if kind is None:
        return _unwrapped(first)
    if kind in LEAVES:
        return leaf(Leaf(kind, first, second, path))
    keys = range(len(second)) if first is None else map(_unwrapped, first)
    items = [built(each, leaf, f"{path}.{key}") for key, each in zip(keys, second, strict=True)]
    return container(kind, first, items)


def assembled(form: Form, take: Callable[[], Any]) -> Any:
    """A call's result of this form, from the arrays that `take` gives in turn."""
    kind, first, second = form
    if kind is None:
        return first
    if kind in LEAVES:
        if kind is ndarray:
            return take()
        return on_the_host(take())[()] if kind is np.generic else on_the_host(take()).item()
    items = [take() if each[0] is ndarray else assembled(each, take) for each in second]
    return container(kind, first, items)


def container(kind: Any, keys: Iterable[object] | None, items: list[object]) -> Any:
    if keys is not None:
        return kind(zip(map(_unwrapped, keys), items))  # noqa: B905, as a keyword slows each call
    return kind(items) if kind is tuple or kind is list else kind._make(items)
