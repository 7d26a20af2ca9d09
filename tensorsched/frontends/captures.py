"""Finds the values that a function takes from outside its arguments, which tracing freezes.

The search starts at the function's globals, closure, defaults and static arguments. It goes into
containers, into the user's own functions, and into those attributes of objects and modules that any
of that code names. It gives up at a name that is computed, as with `getattr`, at an installed
library, and at the limits below.
"""

import contextlib
import dis
import functools
import inspect
import itertools
import sys
import sysconfig
import types
import zlib
from collections import Counter, deque
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from tensorsched.frontends.statics import Static
from tensorsched.language import Tensor

# The search runs before and after each trace, so it must stay cheap beside one.
_MOST_OBJECTS = 10_000
_MOST_BYTES = 1 << 30
# A glance is taken at every new shape, which with a growing cache means at every call.
MOST_BYTES_AT_A_GLANCE = 64 << 10
_STANDARD_LIBRARY = sysconfig.get_path("stdlib")
_RANDOM_MODULES = "numpy.random", "random", "_random", "secrets", "scipy.stats"
_RANDOM_NAMES = "rand", "urandom", "secrets", "uuid"
# Code uses these without naming them.
_IMPLICIT_NAMES = "__call__", "__getitem__", "__getattr__", "__iter__", "__matmul__", "__rmatmul__"
NUMERIC = int, float, np.generic, np.ndarray
_LEAVES = *NUMERIC, Tensor, str, bytes, types.NoneType, np.ufunc
CONTAINERS = dict, list, tuple, deque


class Place(NamedTuple):
    """Where a value was found, as the user would write it.

    `scope` tells equal texts apart: it stands for a static argument, a module or a closure.
    """

    scope: Hashable
    text: str


class Found(NamedTuple):
    place: Place
    value: Any
    put_back: Callable[[Any], object] | None = None
    read: Callable[[], Any] | None = None  # gives what stands in its place by then


Digests = dict[Place, Hashable]


class Captures:
    """What the search finds at this moment. `statics` are the static arguments by name."""

    def __init__(self, function: object, statics: Mapping[str, Static]) -> None:
        self.found: dict[Place, Found] = {}
        # Whether the function's code mentions any source of random numbers, and the generators.
        self.may_draw = False
        self.generators: list[Any] = []
        # For each name, how many more times the code reads it than it assigns to it.
        self.surplus_reads: Counter[str] = Counter()
        self._package = package_of(function)
        self._attribute_names = set(_IMPLICIT_NAMES)
        self._seen: dict[int, object] = {}
        self._closures: Counter[types.CodeType] = Counter()
        self._lengths: dict[Place, int] = {}
        # The attributes of objects that no code seen so far has named, by their names.
        self._unnamed: dict[str, list[Found]] = {}
        # These give one value each in turn, so that a long list does not hide what comes after it.
        self._sources: deque[Iterator[Found]] = deque()
        self._add([Found(Place(None, "self"), function)])
        self._add(Found(Place(each, name), each.value) for name, each in statics.items())
        for found in itertools.islice(self._in_turn(), _MOST_OBJECTS):
            # A proxy may raise when it is looked at, although the function never uses it.
            with contextlib.suppress(Exception):
                self._visit(found)

    def digests(self, at_a_glance: bool = False) -> Digests:
        """For each place, something that changes when its value does.

        An array that is too large to read shows only when another takes its place.
        """
        digests = Digests(self._lengths)
        room = MOST_BYTES_AT_A_GLANCE if at_a_glance else _MOST_BYTES
        for place, (_, value, *_) in self.found.items():
            if isinstance(value, np.ndarray):
                stored = value[(*(slice(None if step else 1) for step in value.strides), ...)]
                is_read = stored.nbytes <= room and not isinstance(value, np.memmap)
                room -= stored.nbytes * is_read
                content = _checksum(stored) if is_read else at_a_glance and id(value)
                digests[place] = value.shape, value.dtype, content
            elif isinstance(value, Hashable) and not isinstance(value, Tensor):
                digests[place] = Static(value)
        return digests

    def is_as_in(self, earlier: "Captures", place: Place) -> bool:
        """Whether `place` still holds the same object, or a container of the same length."""
        if place in self.found and place in earlier.found:
            return self.found[place].value is earlier.found[place].value
        return place in self._lengths and self._lengths[place] == earlier._lengths.get(place)

    def _add(self, values: Iterable[Found]) -> None:
        self._sources.append(iter(values))

    def _in_turn(self) -> Iterator[Found]:
        while self._sources:
            if found := next(source := self._sources.popleft(), None):
                self._sources.append(source)
                yield found

    def _visit(self, found: Found) -> None:
        value, kind = found.value, type(found.value)
        if issubclass(kind, _LEAVES):
            self.found.setdefault(found.place, found)
        elif id(value) not in self._seen:
            self._seen[id(value)] = value
            if issubclass(kind, CONTAINERS):
                self._lengths.setdefault(found.place, len(value))
                self._add(_items(found))
                return
            if kind is types.FunctionType:
                self.found.setdefault(found.place, Found(found.place, value.__code__))
            if kind is types.FunctionType and not self._is_library(value):
                self._enter(value)
            else:
                self._add([Found(found.place, each) for each in _wrapped(value)])
                self._add_attributes(found)
                self._note_randomness(value)

    def _is_library(self, value: object) -> bool:
        return is_library(value, self._package)

    def _note_randomness(self, value: Any) -> None:
        is_method = type(value) in (types.MethodType, types.BuiltinMethodType)
        owner = value.__self__ if is_method else value
        if _module_of(owner).startswith(_RANDOM_MODULES):
            self.may_draw = True
            self.generators.append(owner)

    def _enter(self, function: types.FunctionType) -> None:
        code, space = function.__code__, function.__globals__
        named: dict[str, Found] = {}
        for operation, name in _uses_of_names(code):
            self.may_draw |= name.startswith(_RANDOM_NAMES)
            self.surplus_reads[name] += operation.startswith("LOAD") - operation.startswith("STORE")
            if operation.endswith("GLOBAL") and name in space:
                put_back = functools.partial(space.__setitem__, name)
                read = functools.partial(space.__getitem__, name)
                named[name] = Found(Place(id(space), name), space[name], put_back, read)
            elif operation == "IMPORT_NAME":
                package = name.partition(".")[0]
                named[package] = Found(Place(None, package), sys.modules.get(package, sys))
            elif operation.endswith(("ATTR", "METHOD", "FROM")):
                self._attribute_names.add(name)
                self._add(self._unnamed.pop(name, ()))
        self._closures[code] += 1
        scope = code, self._closures[code]
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            with contextlib.suppress(ValueError):  # The cell is empty.
                put_back = functools.partial(setattr, cell, "cell_contents")
                read = functools.partial(getattr, cell, "cell_contents")
                named[name] = Found(Place(scope, name), cell.cell_contents, put_back, read)
        defaults = [*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()]
        self._add([*named.values(), Found(Place(scope, f"{code.co_name}'s defaults"), defaults)])

    def _add_attributes(self, found: Found) -> None:
        """They are read from dicts and slots, so that no property runs."""
        (scope, text), value, *_ = found
        kind = type(value)
        if issubclass(kind, types.ModuleType) and self._is_library(value):
            if value is np and "numpy.random" in sys.modules:
                self._add_attribute("random", Found(Place(None, "np.random"), np.random))
            return
        is_class = issubclass(kind, type)
        classes = [x for x in (value if is_class else kind).__mro__ if not self._is_library(x)]
        attributes = {} if is_class else dict(_own_dict(value))
        for name, each in (pair for owner in classes for pair in vars(owner).items()):
            if type(each) is types.MemberDescriptorType:
                with contextlib.suppress(AttributeError, TypeError):  # The slot is empty.
                    attributes.setdefault(name, each.__get__(value))
            elif attributes.setdefault(name, each) is not each and type(each) is types.FunctionType:
                self._add_attribute(name, Found(Place(scope, f"{text}.{name}"), each))  # by super()
        for name, each in attributes.items():
            place, put_back = (
                Place(scope, f"{text}.{name}"),
                functools.partial(setattr, value, name),
            )
            # To read a method would bind it anew, and to read a property would run it.
            read = (
                None if hasattr(type(each), "__get__") else functools.partial(getattr, value, name)
            )
            self._add_attribute(name, Found(place, each, put_back, read))

    def _add_attribute(self, name: str, found: Found) -> None:
        if name in self._attribute_names:
            self._add([found])
        else:
            self._unnamed.setdefault(name, []).append(found)


def package_of(function: object) -> str:
    return getattr(inspect.getmodule(function), "__name__", "").partition(".")[0]


def is_library(value: object, own_package: str) -> bool:
    """Whether it belongs to an installed package other than the traced function's own."""
    package = _module_of(value).partition(".")[0]
    path = getattr(sys.modules.get(package), "__file__", None) or ""
    if package == "tensorsched" or "site-packages" in path or "dist-packages" in path:
        return package != own_package or package in ("tensorsched", "numpy")
    return package in sys.stdlib_module_names and (not path or path.startswith(_STANDARD_LIBRARY))


def _items(found: Found) -> Iterator[Found]:
    (scope, text), value, *_ = found
    pairs: Iterable[tuple[Any, Any]]
    pairs = dict.items(value) if isinstance(value, dict) else enumerate(value)
    if not isinstance(value, list | tuple):  # Another thread may change its size meanwhile.
        pairs = list(itertools.islice(pairs, _MOST_OBJECTS))
    for key, each in pairs:
        put_back = None if isinstance(value, tuple) else functools.partial(value.__setitem__, key)
        read = put_back and functools.partial(value.__getitem__, key)
        yield Found(Place(scope, f"{text}[{key!r}]"), each, put_back, read)


def _own_dict(value: object) -> Mapping[str, Any]:
    return object.__getattribute__(value, "__dict__") if type(value).__dictoffset__ else {}


def _wrapped(value: Any) -> list[object]:
    """What a method, a partial function, a property or a decorated function stands for."""
    kind = type(value)
    if kind is types.MethodType:
        return [value.__func__, value.__self__]
    if issubclass(kind, functools.partial):
        return [value.func, value.args, value.keywords]
    if issubclass(kind, property):
        return [value.fget]
    if issubclass(kind, staticmethod | classmethod):
        return [value.__func__]
    own = _own_dict(value)
    return [own["__wrapped__"]] if "__wrapped__" in own else []


@functools.lru_cache(maxsize=1024)
def _uses_of_names(code: types.CodeType) -> list[tuple[str, str]]:
    """The instructions that use a name other than a local's, also those of inner functions."""
    uses = [
        (each.opname, each.argval)
        for each in dis.get_instructions(code)
        if each.opcode in dis.hasname or each.opname in ("LOAD_DEREF", "STORE_DEREF")
    ]
    inner = [each for each in code.co_consts if isinstance(each, types.CodeType)]
    return [*uses, *(use for each in inner for use in _uses_of_names(each))]


def _module_of(value: Any) -> str:
    kind = type(value)
    if issubclass(kind, types.ModuleType):
        return str(value.__name__)
    is_definition = issubclass(kind, type) or "function" in kind.__name__
    return str(getattr(value if is_definition else kind, "__module__", ""))


def _checksum(array: np.ndarray[Any, Any]) -> int:
    flat = np.asarray(array).ravel("K")
    return zlib.crc32(flat.tobytes() if flat.dtype.hasobject else flat.view(np.uint8).data)
