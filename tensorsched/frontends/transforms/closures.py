"""Notices when the values that a function takes from outside its arguments have changed.

Tracing freezes those values. Users expect that of `ts.jit`, but JAX's transformations read them
again at each call, so ours must not answer from old ones.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from tensorsched.frontends.captures import CONTAINERS, MOST_BYTES_AT_A_GLANCE, Captures, Found

_COMPARED_BY_VALUE = int, float, np.generic, str, bytes


class OuterValues(Captures):
    """Each call checks these, so the search runs once and leaves a quick way to read each again.

    Only small arrays are compared. A large one counts as changed when another takes its place.
    """

    def __init__(self, function: object) -> None:
        self._watched: list[tuple[str, Callable[[], Any], Any]] = []
        self._room = MOST_BYTES_AT_A_GLANCE
        super().__init__(function, {})

    def _visit(self, found: Found) -> None:
        name, value = found.place.text, found.value
        if found.read:
            self._watched.append((name, found.read, value))
        if issubclass(type(value), CONTAINERS):
            self._watched.append((name, value.__len__, len(value)))
        elif type(value) is np.ndarray and value.nbytes <= self._room:
            self._room -= value.nbytes
            self._watched.append((name, value.tobytes, value.tobytes()))
        super()._visit(found)

    def first_change(self) -> str | None:
        """The name of a value that is no longer the same, if there is one."""
        for name, read, old in self._watched:
            try:
                new = read()
            except (LookupError, AttributeError, ValueError):  # It has been deleted.
                return name
            if new is not old and not (
                type(new) is type(old) and isinstance(old, _COMPARED_BY_VALUE) and new == old
            ):
                return name
        return None
