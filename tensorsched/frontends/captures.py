"""Finds the values that a function takes from outside its arguments, which tracing freezes.

The search starts at the function's globals, closure, defaults and static arguments. It goes into
lists, tuples and dicts, into the user's own functions, and into those attributes of objects and
modules that any of that code names. It gives up at a name that is computed, as with `getattr`, and
at the limits below.
"""

import functools
import inspect
import itertools
import sys
import types
import warnings
import zlib
from collections import deque
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from tensorsched.errors import ComputeError
from tensorsched.frontends.statics import Static
from tensorsched.language import Tensor

# The search runs at each trace, so it must stay cheap beside one. A larger array is not read.
_MOST_OBJECTS = 50_000
_MOST_ITEMS = 2_000  # of one container
_MOST_BYTES = 1 << 30
_LIBRARIES = sys.stdlib_module_names | {"tensorsched"}
_MOST_NAMES_SHOWN = 5
_RANDOM_MODULES = "numpy.random", "random", "_random", "secrets", "scipy.stats"
_DATA = int | float | np.generic | np.ndarray


class Place(NamedTuple):
    """Where a value was found, as the user would write it. `owner` is a static argument or None."""

    owner: Hashable
    text: str


Digests = dict[Place, Hashable]


class _Found(NamedTuple):
    place: Place
    value: Any
    put_back: Callable[[Any], object] | None = None


class Captures:
    """All that `function` can reach at this moment. `statics` are its static arguments by name."""

    def __init__(self, function: object, statics: Mapping[str, Static]) -> None:
        self._data: dict[Place, _Found] = {}
        self._package = getattr(inspect.getmodule(function), "__name__", "").partition(".")[0]
        # Whether the function's code mentions any source of random numbers, and the generators.
        self.may_draw = False
        self.generators: list[Any] = []
        self._names: set[str] = set()
        self._seen: dict[int, object] = {}
        # The attributes of objects that no code seen so far has named, by their names.
        self._unnamed: dict[str, list[_Found]] = {}
        self._pending = deque([_Found(Place(None, "self"), function)])
        self._pending += (_Found(Place(each, name), each.value) for name, each in statics.items())
        for _ in range(_MOST_OBJECTS):
            if not self._pending:
                break
            self._visit(self._pending.popleft())

    def digests(self) -> Digests:
        """For each number and array, something that changes when it does."""
        found, room = Digests(), _MOST_BYTES
        for place, (_, value, _) in self._data.items():
            if isinstance(value, int | float | np.generic):
                found[place] = Static(value) if value == value else None
            elif isinstance(value, np.ndarray) and not value.dtype.hasobject:
                is_read = value.nbytes <= room and not isinstance(value, np.memmap)
                room -= value.nbytes * is_read
                found[place] = value.shape, value.dtype, is_read and _checksum(value)
        return found

    def replaced_in(self, later: "Captures") -> list[Place]:
        """The places that hold another object in `later`."""
        return [
            place
            for place, found in self._data.items()
            if place in later._data and later._data[place].value is not found.value
        ]

    def refuse_traced_stores(self, later: "Captures") -> None:
        """A traced value in the place of a captured one is a state that no call would update."""
        places = [
            place
            for place in self.replaced_in(later)
            if isinstance(later._data[place].value, Tensor)
            and isinstance(self._data[place].value, _DATA)
        ]
        for _, value, put_back in map(self._data.__getitem__, places):
            if put_back:
                put_back(value)
        if places:
            raise ComputeError(
                f"the function stores a traced value in {places[0].text}, which is outside its "
                "arguments, so no call would change it. Return the new value, or keep it in a "
                "dict or a list that you pass as an argument."
            )

    def _visit(self, found: _Found) -> None:
        value = found.value
        if isinstance(value, _DATA | Tensor):
            self._data.setdefault(found.place, found)
        elif id(value) not in self._seen and not isinstance(value, str | bytes | None):
            self._seen[id(value)] = value
            self._note_randomness(value)
            if isinstance(value, dict | list | tuple):
                self._pending += _items(found)
            elif isinstance(value, types.FunctionType):
                self._enter(value)
            else:
                self._pending += (found._replace(value=each) for each in _wrapped(value))
                self._add_attributes(found)

    def _is_library(self, value: object) -> bool:
        """Whether it belongs to an installed package other than the function's own."""
        package = _module_of(value).partition(".")[0]
        path = getattr(sys.modules.get(package), "__file__", None) or ""
        is_installed = "site-packages" in path or "dist-packages" in path
        return package in _LIBRARIES or (is_installed and package != self._package)

    def _note_randomness(self, value: object) -> None:
        owner = getattr(value, "__self__", value) if callable(value) else value
        is_random = isinstance(owner, types.ModuleType) and owner.__name__ in _RANDOM_MODULES
        if is_random or _module_of(owner).startswith(_RANDOM_MODULES):
            self.may_draw = True
            self.generators.append(owner)

    def _enter(self, function: types.FunctionType) -> None:
        if self._is_library(function):
            self._pending += (_Found(Place(None, "self"), each) for each in _wrapped(function))
            return
        names = dict.fromkeys(_names_in(function.__code__))
        self.may_draw |= "random" in names or "secrets" in names  # It may import one itself.
        self._names.update(names)
        space = function.__globals__
        for name in names:
            self._pending += self._unnamed.pop(name, ())
            if name in space:
                put_back = functools.partial(space.__setitem__, name)
                self._pending.append(_Found(Place(None, name), space[name], put_back))
        cells = zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
        for name, cell in cells:
            if cell != types.CellType():  # which is empty
                put_back = functools.partial(setattr, cell, "cell_contents")
                self._pending.append(_Found(Place(None, name), cell.cell_contents, put_back))
        defaults = [*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()]
        self._pending.append(_Found(Place(None, f"the defaults of {function.__name__}"), defaults))

    def _add_attributes(self, found: _Found) -> None:
        """They are read from dicts and slots, so that none of the user's code runs."""
        owner, text = found.place
        value = found.value
        if isinstance(value, types.ModuleType) and self._is_library(value):
            if value is np and "numpy.random" in sys.modules:
                self._add_attribute("random", _Found(Place(None, "np.random"), np.random))
            return
        classes = value.__mro__ if isinstance(value, type) else type(value).__mro__
        spaces = [vars(each) for each in reversed(classes) if not self._is_library(each)]
        attributes = {name: each for space in spaces for name, each in space.items()}
        for name, slot in list(attributes.items()):
            if isinstance(slot, types.MemberDescriptorType):
                attributes[name] = getattr(value, name, None)
        if type(value).__dictoffset__ and not isinstance(value, type):
            attributes |= object.__getattribute__(value, "__dict__")
        for name, each in attributes.items():
            place = Place(owner, text if name == "__call__" else f"{text}.{name}")
            self._add_attribute(name, _Found(place, each, functools.partial(setattr, value, name)))

    def _add_attribute(self, name: str, found: _Found) -> None:
        if name in self._names or name == "__call__":
            self._pending.append(found)
        else:
            self._unnamed.setdefault(name, []).append(found)


def warn_of_changes(name: str, now: Digests, earlier: Iterable[Digests]) -> None:
    """`earlier` has what the function's other traces froze, the oldest first."""
    latest = {place: digest for each in earlier for place, digest in each.items()}
    if changed := [place.text for place in now if latest.get(place, now[place]) != now[place]]:
        warnings.warn(
            f"{', '.join(changed[:_MOST_NAMES_SHOWN])} changed since {name} was last traced. What "
            "a jitted function takes from outside its arguments is frozen when it is traced, so "
            "earlier shapes keep the old values and this one takes the new. Pass what changes as "
            "an argument, or call ts.jit again.",
            RuntimeWarning,
            stacklevel=5,
        )


def _items(found: _Found) -> Iterator[_Found]:
    (owner, text), value, _ = found
    pairs = value.items() if isinstance(value, dict) else enumerate(value)
    for key, each in list(itertools.islice(pairs, _MOST_ITEMS)):
        put_back = None if isinstance(value, tuple) else functools.partial(value.__setitem__, key)
        yield _Found(Place(owner, f"{text}[{key!r}]"), each, put_back)


def _wrapped(value: object) -> list[object]:
    """What a method, a partial function, a property or a decorated function stands for."""
    if isinstance(value, types.MethodType):
        return [value.__func__, value.__self__]
    if isinstance(value, functools.partial):
        return [value.func, value.args, value.keywords]
    if isinstance(value, property):
        return [value.fget]
    own = object.__getattribute__(value, "__dict__") if type(value).__dictoffset__ else {}
    is_method = isinstance(value, staticmethod | classmethod)
    return [value.__func__ if is_method else own.get("__wrapped__")]  # type: ignore[attr-defined]


def _names_in(code: types.CodeType) -> Iterator[str]:
    yield from code.co_names
    for each in code.co_consts:
        if isinstance(each, types.CodeType):
            yield from _names_in(each)


def _module_of(value: object) -> str:
    if isinstance(value, types.ModuleType):
        return value.__name__
    is_definition = (
        isinstance(value, type | types.FunctionType) or "function" in type(value).__name__
    )
    return str(getattr(value if is_definition else type(value), "__module__", ""))


def _checksum(array: np.ndarray[Any, Any]) -> int:
    return zlib.crc32(np.asarray(array).ravel("K").view(np.uint8).data)
