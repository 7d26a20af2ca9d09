"""Traced tensors as NumPy code knows them: things that can be viewed, and changed in place."""

from __future__ import annotations

import os
import sys
from collections import defaultdict
from collections.abc import Hashable, Iterable, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field
from types import FrameType
from typing import Any, NamedTuple, Protocol
from weakref import WeakKeyDictionary

import numpy as np

from tensorsched import limits
from tensorsched.errors import ComputeError
from tensorsched.frontends.numpy.numbers import Tape
from tensorsched.graph.devices import requested
from tensorsched.graph.ir import Origin
from tensorsched.ir.expr import SizeVar
from tensorsched.language import compute
from tensorsched.language.definition import Array, Definition
from tensorsched.language.guards import value_at
from tensorsched.language.sizes import Size, if_it_fits
from tensorsched.language.snapshots import are_equal, sample_of
from tensorsched.language.tensor import Tensor, constant

_LIBRARIES = tuple(
    os.path.dirname(sys.modules[name].__file__ or "") + os.sep for name in ("tensorsched", "numpy")
)
Rows = tuple[Array, tuple[int, ...]]  # an array, and the axes that a row runs along


@dataclass
class Notes:
    """What is gathered while one function is traced."""

    # The operators that can still become part of the graph. One that is dropped leaves by itself.
    origins: WeakKeyDictionary[Definition, Origin] = field(default_factory=WeakKeyDictionary)
    tape: Tape = field(default_factory=Tape)
    constants: defaultdict[Hashable, list[Array]] = field(default_factory=lambda: defaultdict(list))
    # The rows that each mean is taken of, and the rows whose variance is taken.
    means: WeakKeyDictionary[Array, Rows] = field(default_factory=WeakKeyDictionary)
    variances: set[Rows] = field(default_factory=set)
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


class Window(Protocol):
    """The part of an array that a view shows."""

    def read(self, source: Variable) -> Tensor: ...

    def write(self, source: Variable, value: Tensor) -> None: ...


class View(NamedTuple):
    """`key` is the very object that `[]` was given, if that made the view."""

    base: Variable
    window: Window
    key: object = None


class Variable(Tensor):
    """Operators never change an array, so a write gives the variable a new one.

    A reshape is a view or a copy by how its source lies in memory, which tracing cannot know. So
    once either of the two has been written to, the other is refused.
    """

    __slots__ = ("_held", "_is_lost", "_other_owner", "_seen", "_view", "kind", "slot", "writes")

    def __init__(self, array: Array) -> None:
        # What NumPy code would hold here: one of `trees.LEAVES`.
        self.kind: type = np.ndarray if array.shape else np.generic
        self._held = self._seen = array  # and what the owner of the memory held at that time
        self._other_owner: Variable | None = None
        self._is_lost = False
        self.slot: int | None = None  # on the tape, if this is a Python number
        self._view: View | None = None
        self.writes = 0  # how often a part of it has been written
        if array.producer and array.producer not in (origins := notes.get().origins):
            origins[array.producer] = Origin(current_place(), requested.get())
            if len(origins) > limits.STAGES:
                raise ComputeError(
                    f"here the graph passes {limits.STAGES:,} operators, which is the limit. A "
                    "Python loop is written out once for each trip: compile its body alone, or "
                    "work on whole arrays."
                )

    @property
    def _owner(self) -> Variable:
        """The variable whose memory this one shares, which may be itself."""
        return self if self._other_owner is None else self._other_owner

    @property
    def _array(self) -> Array:  # type: ignore[override]
        is_stale = self._owner is not self and self._owner._held is not self._seen
        if self._owner._is_lost or (is_stale and self._view is None):
            raise ComputeError(
                "an array and a reshape of it may share memory, and one of them "
                "was changed in place. Take a .copy(), or write x = x + y for x += y."
            )
        if is_stale and self._view:
            self._held, self._seen = (
                self._view.window.read(self._view.base)._array,
                self._owner._held,
            )
        return self._held

    def as_array(self) -> Variable:
        """Even with no axes, this is then no scalar, and can be changed in place."""
        self.kind = np.ndarray
        return self

    def viewing(self, base: Variable, view: View | None) -> Variable:
        """Make this a view of `base`; with no `view`, one that cannot follow writes."""
        self._other_owner, self._seen, self._view = base._owner, base._owner._held, view
        return self.as_array()

    def write(self, value: Tensor) -> None:
        if self._view:
            self._view.window.write(self._view.base, value)
            return
        array = value._array
        if self._owner is not self:
            self._owner._is_lost, self._other_owner = True, None
        self._held = array


def is_weak(operand: object) -> bool:
    """Whether it is a Python number, traced or not, which takes on the other operand's type."""
    return (operand.kind if isinstance(operand, Variable) else type(operand)) in (int, float)


def is_python_number(operand: object) -> bool:
    """Whether it is one of Python's own bools, ints and floats, traced or not."""
    if isinstance(operand, Variable):
        return operand.slot is not None
    return type(operand) in (bool, int, float)


def slot_of(number: object) -> int:
    """The place of a Python number on the tape."""
    slot = number.slot if isinstance(number, Variable) else None
    return notes.get().tape.literal(number) if slot is None else slot


class _LiteralOverflow(ComputeError, OverflowError):
    """NumPy's error for a number that does not fit, found while tracing."""


def require_fit(operand: object, dtype: np.dtype[Any]) -> None:
    """NumPy refuses to convert a Python number to an integer type that does not hold it."""
    if dtype.kind not in "iu" or not is_weak(operand):
        return
    if not isinstance(operand, Variable):
        try:
            np.array(operand, dtype)
        except OverflowError:
            raise _LiteralOverflow(
                f"{operand} does not fit in {dtype}. Give the other operand a wider type, with "
                ".astype() or as a NumPy scalar."
            ) from None
    elif operand.slot is not None and dtype != dtype_of(operand):
        notes.get().tape.conversion(operand.slot, operand._array, dtype)


def dtype_of(tensor: Tensor) -> np.dtype[Any]:
    return tensor._array.dtype.numpy


def variable(operand: Any) -> Variable:
    """Any operand as a traced tensor. Arrays with the same contents become one constant."""
    if isinstance(operand, Size):
        operand = size_as_operand(operand)
    if not isinstance(operand, Tensor):
        operand = _constant(operand)
    return operand if isinstance(operand, Variable) else fresh(operand)


def size_as_operand(operand: Any) -> Any:
    """A size as the Python number that it stands for. Anything else stays as it is."""
    if not isinstance(operand, Size) or not isinstance(operand := if_it_fits(operand), Size):
        return operand
    if operand.dtype == "bool":
        return bool(operand)
    expr, places = operand._expr, notes.get().size_places

    def value_in(arrays: Sequence[Any]) -> object:
        return value_at(expr, {x: arrays[places[x][0]].shape[places[x][1]] for x in expr.sizes})

    number = variable(compute((), lambda: operand, name="size"))
    number.kind = float if "float" in number.dtype else int
    number.slot = notes.get().tape.of_arrays(value_in)
    return number


def fresh(tensor: Tensor) -> Variable:
    """Another variable with the same value."""
    result = Tensor(tensor._array)
    if not isinstance(result, Variable):
        raise ComputeError(
            "a whole traced array is used inside a ts.compute, or after its function has "
            "returned. Index it to get an element, or return it."
        )
    return result


def _constant(operand: object) -> Tensor:
    new = constant(operand)
    data = new._array.data
    assert data is not None
    alike = notes.get().constants[sample_of(data)]
    for array in alike:
        if array.data is not None and are_equal(array.data, data):
            return Tensor(array)
    alike.append(new._array)
    return new
