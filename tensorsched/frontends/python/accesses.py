"""The hooks through which converted code loads names, and reads and writes items and attributes."""

import collections
import contextlib
from collections.abc import Iterator, ValuesView
from typing import Any

import numpy as np

from tensorsched.frontends.numpy.host_arrays import root_of
from tensorsched.frontends.numpy.masks import Selection
from tensorsched.frontends.numpy.notes import notes
from tensorsched.frontends.numpy.python_numbers import as_python_number
from tensorsched.frontends.numpy.scopes import Slot
from tensorsched.frontends.numpy.variables import Variable, variable
from tensorsched.frontends.python import effects
from tensorsched.frontends.python.effects import SideEffect
from tensorsched.frontends.regions.leaves import Missing
from tensorsched.language import Tensor
from tensorsched.language.sizes import Size, is_local

_IN_PLACE = [f"__{name}__" for name in effects.IN_PLACE_OPERATORS]


def load(value: Any) -> Any:
    kind = type(value)
    if kind is Missing:
        raise value.error
    if kind is np.ndarray and (gathered := notes.get(None)):
        return gathered.host_arrays.current(value)
    return value


def leaves_in(value: Any) -> Iterator[Any]:
    """What is in nested lists, tuples and slices."""
    if type(value) is slice:
        value = value.start, value.stop, value.step
    if type(value) not in (list, tuple):
        yield value
        return
    for each in value:
        yield from leaves_in(each)


def loaded(value: Any) -> Any:
    """As `load`, for all that is in nested lists and tuples."""
    if notes.get().host_arrays and isinstance(value, ValuesView):
        value = [*value]
    if not notes.get().host_arrays or all(load(x) is x for x in leaves_in(value)):
        return value
    return type(value)(map(loaded, value)) if type(value) in (list, tuple) else load(value)


def is_traced(value: Any) -> bool:
    """Whether it holds anything that is not known until the call."""
    return any(isinstance(each, Tensor | Selection) or is_local(each) for each in leaves_in(value))


class Source:
    """Stands for `x` in `x[key]`."""

    __slots__ = ("_owner",)

    def __init__(self, owner: Any) -> None:
        self._owner = owner

    def __getitem__(self, key: Any) -> Any:
        owner = self._owner
        if type(owner) is np.ndarray:
            # NumPy would need the number of a size, and the code would then serve no other.
            if is_traced(key := loaded(key)) or any(isinstance(x, Size) for x in leaves_in(key)):
                picked = notes.get().host_arrays.adopt(owner)[key]
                notes.get().unrolling.matrices += getattr(picked, "ndim", 0) == owner.ndim - 1 >= 2
                return picked
            found = owner[key]
            is_copy = type(found) is np.ndarray and root_of(found) is not root_of(owner)
            return effects.made(found) if is_copy else load(found)
        if type(owner) in (list, tuple, range, bytes) and type(key) is not slice and is_traced(key):
            return _number_in(owner, key)
        if type(owner) is list and type(key) is slice:
            return effects.made(owner[key])
        if (
            isinstance(owner, collections.defaultdict)
            and key not in owner
            and not effects.is_private(owner)
        ):
            raise SideEffect("a defaultdict gets an item")
        return load(owner[key])


def _number_in(sequence: Any, position: Any) -> Any:
    """Only numbers, or rows of them, can be picked by a traced index."""
    kinds = {type(each) for each in leaves_in([*sequence])}
    if kinds not in ({int}, {float}, {int, float}, {bool}):
        return sequence[position]  # This raises, with the reason.
    table, kind = np.array([*sequence]), float if float in kinds else kinds.pop()
    rows = table.T if table.ndim == 2 else [table]
    if (
        table.ndim > 2
        or table.dtype.kind not in "ifb"
        or table.ravel().tolist() != [*leaves_in([*sequence])]
    ):
        return sequence[position]
    numbers = [as_python_number(variable(row)[position], kind) for row in rows]
    return type(sequence[0])(numbers) if table.ndim == 2 else numbers[0]


def changing(value: Any) -> Any:
    """The left side of `+=` and its kin."""
    value = load(value)
    if type(value) is np.ndarray:
        return notes.get().host_arrays.for_writing(value, is_traced=False)
    is_mutable = any(hasattr(type(value), name) for name in _IN_PLACE)
    if is_mutable and not isinstance(value, Variable | Selection) and not effects.is_private(value):
        raise SideEffect(f"a {type(value).__name__} is changed")
    return value


class Target:
    """Stands for `x` in `x[key] = y` and `x.name = y`. Only `+=` and its kin read through it."""

    __slots__ = ("_ts_owner",)

    def __init__(self, owner: Any) -> None:
        object.__setattr__(
            self, "_ts_owner", changing(owner) if type(owner) is np.ndarray else owner
        )

    def __getitem__(self, key: Any) -> Any:
        owner = self._ts_owner
        if type(owner) is np.ndarray:
            return Source(owner)[key]
        return owner[key] if isinstance(owner, Variable) else changing(Source(owner)[key])

    def __setitem__(self, key: Any, value: Any) -> None:
        owner = self._ts_owner
        if type(owner) is np.ndarray:
            key, value = loaded(key), loaded(value)
            is_mixed = is_traced([key, value])
            owner = notes.get().host_arrays.for_writing(owner, is_mixed)
        if (
            isinstance(owner, Variable | Selection)
            or type(owner) is np.ndarray
            or effects.is_private(owner)
        ):
            owner[key] = value
            return
        if type(owner) is list and type(key) is not slice:
            key = range(len(owner))[key]
        elif not isinstance(owner, dict) or key not in owner:
            raise SideEffect(f"a {type(owner).__name__} is changed")
        slot = Slot(
            lambda: owner[key], lambda new: owner.__setitem__(key, new), f"the item {key!r}"
        )
        _store(owner, ("item", key), slot, value)

    def __getattr__(self, name: str) -> Any:
        return changing(getattr(self._ts_owner, name))

    def __setattr__(self, name: str, value: Any) -> None:
        owner = self._ts_owner
        if effects.is_private(owner):
            setattr(owner, name, value)
            return
        if not hasattr(owner, name) or isinstance(getattr(type(owner), name, None), property):
            raise SideEffect(f"the attribute {name} is set")
        slot = Slot(lambda: getattr(owner, name), lambda new: setattr(owner, name, new), name)
        _store(owner, ("attribute", name), slot, value)

    def __delitem__(self, key: Any) -> None:
        with _removing(self._ts_owner) as owner:
            del owner[key]

    def __delattr__(self, name: str) -> None:
        with _removing(self._ts_owner) as owner:
            delattr(owner, name)


@contextlib.contextmanager
def _removing(owner: Any) -> Iterator[Any]:
    if not effects.is_private(owner):
        raise SideEffect(f"a part of a {type(owner).__name__} is deleted")
    yield owner


def _store(owner: object, part: tuple[str, Any], slot: Slot, value: object) -> None:
    if not effects.is_the_functions(owner):
        raise SideEffect(f"{slot.label} of an object from outside the function is assigned")
    notes.get().scope.store((id(owner), *part), slot, value)
