"""What is gathered while one function is traced, and which of its lines the trace has reached."""

from __future__ import annotations

import itertools
import os
import sys
from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator
from contextvars import ContextVar
from dataclasses import dataclass, field
from types import FrameType
from typing import Any
from weakref import WeakKeyDictionary, WeakSet

from tensorsched.frontends.numpy.numbers import Tape
from tensorsched.frontends.numpy.scopes import Scope, Unrolling
from tensorsched.graph.ir import Origin
from tensorsched.ir.expr import SizeVar
from tensorsched.language.definition import Array, Definition

_LIBRARIES = tuple(
    os.path.dirname(sys.modules[name].__file__ or "") + os.sep for name in ("tensorsched", "numpy")
)
Rows = tuple[Array, tuple[int, ...]]  # an array, and the axes that a row runs along


@dataclass
class Notes:
    host_arrays: Any  # The `HostArrays`, which are made of variables and so cannot be named here.
    # If there can be no regions, what is being compiled for, as a message would name it.
    must_unroll: str = ""
    unrolling: Unrolling = field(default_factory=Unrolling)
    scope: Scope = field(default_factory=Scope)
    # By their ids, the lists and dicts that a region may have given another name.
    twinned: dict[int, object] = field(default_factory=dict)
    operators: int = 0  # how many have been declared
    numbers: Iterator[int] = field(default_factory=lambda: itertools.count(1))
    arguments: dict[int, Array] = field(default_factory=dict)  # by the ids of their variables
    # The operators that can still become part of the graph. One that is dropped leaves by itself.
    origins: WeakKeyDictionary[Definition, Origin] = field(default_factory=WeakKeyDictionary)
    tape: Tape = field(default_factory=Tape)
    constants: defaultdict[Hashable, list[Array]] = field(default_factory=lambda: defaultdict(list))
    # The rows that each mean is taken of, and the rows whose variance is taken.
    means: WeakKeyDictionary[Array, Rows] = field(default_factory=WeakKeyDictionary)
    variances: set[Rows] = field(default_factory=set)
    # The arrays that each stretch computes again, as it does views, so that none need be stored.
    repeated: WeakSet[Array] = field(default_factory=WeakSet)
    # Where new operators come from, if that is no line of the user's Python.
    label: str = ""
    # For each size, the argument and the axis that have it.
    size_places: dict[SizeVar, tuple[int, int]] = field(default_factory=dict)


notes: ContextVar[Notes] = ContextVar("notes")


def users_line(frames: Iterable[tuple[FrameType, int]]) -> str:
    """The first of these places that is neither in this package nor in NumPy."""
    for frame, line in frames:
        if not frame.f_code.co_filename.startswith(_LIBRARIES):
            return f"{os.path.basename(frame.f_code.co_filename)}:{line}"
    return ""


def _callers() -> Iterable[tuple[FrameType, int]]:
    frame: FrameType | None = sys._getframe()
    while frame:
        yield frame, frame.f_lineno
        frame = frame.f_back


def current_place() -> str:
    """The node or the user's line that the trace has reached."""
    return notes.get().label or users_line(_callers())
