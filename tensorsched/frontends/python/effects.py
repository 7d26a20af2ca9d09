"""Keeps Python's side effects out of regions, whose bodies are traced once and may run any times.

An object that a body has made is its own to change. A store into one that the function has made,
or was given, becomes part of the region's state. Any other effect is refused before it happens, and
a loop that can be unrolled then is.
"""

import collections
import contextlib
import types
from collections.abc import Iterator
from typing import Any

import numpy as np

from tensorsched.errors import ComputeError
from tensorsched.frontends.numpy.notes import notes

MUTABLE = list, dict, set, collections.deque, bytearray, types.SimpleNamespace
IN_PLACE_OPERATORS = (
    *("iadd", "isub", "imul", "itruediv", "ifloordiv", "imod", "ipow", "imatmul"),
    *("iand", "ior", "ixor", "ilshift", "irshift"),
)
# NumPy works on about this many elements in the time that converted code takes for an operator.
_ELEMENTS_IN_A_STEP = 1000


class SideEffect(ComputeError):
    def __init__(self, what: str) -> None:
        super().__init__(
            f"{what} inside a loop or a branch that a traced value decides, and Python runs only "
            "while the function is traced. Keep that state in a local name or in an array."
        )


def made(value: Any) -> Any:
    """Note that the function has just made this, as by an operator or a literal."""
    if gathered := notes.get(None):
        gathered.unrolling.work += 1
        if type(value) is np.ndarray:
            gathered.unrolling.work += value.size // _ELEMENTS_IN_A_STEP
            gathered.host_arrays.note_made(value)
            if gathered.unrolling.traces_makers and value.dtype.kind in "biuf":
                return gathered.host_arrays.adopt(value)
        elif isinstance(value, MUTABLE) or hasattr(type(value), "__next__"):
            own(value)
    return value


def own(value: object) -> None:
    notes.get().scope.objects[id(value)] = value


def is_private(value: object) -> bool:
    """Whether changing it here can have no effect that a region would miss."""
    if (gathered := notes.get(None)) is None:
        return True
    if id(value) in gathered.twinned:
        raise ComputeError(
            f"this {type(value).__name__} may or may not be another one, after a branch or a loop, "
            "and is changed in place. Change a copy."
        )
    return not gathered.scope.parent or id(value) in gathered.scope.objects


def is_the_functions(value: object) -> bool:
    return any(id(value) in scope.objects for scope in notes.get().scope.outwards())


def consumed(iterable: Any) -> Any:
    if hasattr(type(iterable), "__next__") and not is_private(iterable):
        raise SideEffect("an iterator is advanced")
    return iterable


def assigning(name: str) -> None:
    if notes.get().scope.parent:
        raise SideEffect(f"{name}, which is not the function's own, is assigned")


def refuse_if_speculative(what: str) -> None:
    """For what may have an effect. A region that must be one lets it happen while it is traced."""
    if notes.get().scope.is_speculative:
        raise SideEffect(what)


def entering(manager: Any) -> Any:
    """The subject of a `with`."""
    if not type(manager).__module__.startswith("numpy") and not _is_ours(manager):
        refuse_if_speculative("a context is entered")
    return _suppressing(manager) if isinstance(manager, contextlib.suppress) else manager


def _is_ours(manager: Any) -> bool:
    frame = getattr(getattr(manager, "gen", None), "gi_frame", None)
    module = frame.f_globals["__name__"] if frame else type(manager).__module__
    return str(module).startswith("tensorsched.")


@contextlib.contextmanager
def _suppressing(manager: contextlib.suppress) -> Iterator[None]:
    with manager, handling():
        yield


@contextlib.contextmanager
def handling() -> Iterator[None]:
    """The body of a `try`. No handler can see what a call raises, so loops in it are unrolled."""
    refuse_if_speculative("an exception may be caught")
    gathered = notes.get()
    before = gathered.unrolling.handler
    gathered.unrolling.handler = gathered.scope
    try:
        yield
    finally:
        gathered.unrolling.handler = before
