"""Values that are part of a program, such as static arguments, as keys of compiled code.

Python's equality is too loose for that: 2 == 2.0 == np.float32(2) and 0.0 == -0.0, also as fields
of a dataclass or items of a set, and each of them gives another result.
"""

import contextlib
from collections.abc import Hashable
from typing import Any

import numpy as np

_EXACT = frozenset({int, str, bool, bytes, type(None)})
_MOST_RECENT = 256


class Static:
    """Equal only to another whose value has the same types and the same bits throughout."""

    __slots__ = ("_hash", "_key", "value")

    def __init__(self, value: object) -> None:
        if not isinstance(value, Hashable):
            raise TypeError(f"a static argument must be hashable, got {type(value).__name__}")
        self.value, self._key = value, _exact_key(value, {})
        self._hash = hash(self._key)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Static) and self._key == other._key

    def __hash__(self) -> int:
        return self._hash


class RecentStatics:
    """Gives an object that was passed before the key that it had then, if its hash is the same.

    A call then costs nothing for the object's size, and a cache or a counter inside the object
    does not make it another program.
    """

    def __init__(self) -> None:
        self._by_identity: dict[tuple[int, int], Static] = {}

    def of(self, value: object) -> Static:
        if type(value) in _EXACT or not isinstance(value, Hashable):
            return Static(value)
        if (static := self._by_identity.get(key := (id(value), hash(value)))) is None:
            if len(self._by_identity) >= _MOST_RECENT:
                self._by_identity = {}
            static = self._by_identity[key] = Static(value)
        return static


def _exact_key(value: Any, enclosing: dict[int, int]) -> object:
    """`enclosing` has the depth of each object that `value` lies inside, to end a cycle."""
    kind: Any = type(value)
    if kind in _EXACT:
        return kind, value
    if isinstance(value, float | complex | np.generic | np.ndarray):
        array = np.asarray(value)
        return kind, array.dtype, array.shape, array.tobytes()
    if kind.__eq__ is object.__eq__ and isinstance(value, Hashable):
        return value  # It is equal to nothing but itself.
    if id(value) in enclosing:
        return enclosing[id(value)]
    inside = enclosing | {id(value): len(enclosing)}
    if isinstance(value, tuple | list | set | frozenset | dict):
        items = value.items() if isinstance(value, dict) else value
        keys = [_exact_key(item, inside) for item in items]
        own: object = frozenset(keys) if isinstance(value, set | frozenset) else tuple(keys)
        if kind.__module__ == "builtins":
            return kind, own
    else:
        own = None
        with contextlib.suppress(TypeError):  # An unhashable field is known by its attributes.
            own = hash(value), value
    if callable(getattr(value, "__func__", None)):
        return kind, own  # a method
    # This gives the attributes in the object's dict and in its slots. A type that is written in C,
    # such as Decimal or range, has none, but its text shows what its equality ignores.
    attributes = object.__getstate__(value) if _has_attributes(kind) else repr(value)
    return kind, own, _exact_key(attributes, inside)


def _has_attributes(kind: type) -> bool:
    return bool(kind.__dictoffset__) or hasattr(kind, "__slots__")
