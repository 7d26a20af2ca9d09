"""Traced tensors as NumPy code knows them: things that can be viewed, and changed in place."""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np

from tensorsched import limits
from tensorsched.errors import ComputeError
from tensorsched.frontends.numpy.notes import current_place, notes
from tensorsched.frontends.numpy.numbers import COMPUTED
from tensorsched.frontends.trees import Deferred
from tensorsched.graph.devices import requested
from tensorsched.graph.ir import Origin
from tensorsched.language import Value, compute
from tensorsched.language.definition import Array
from tensorsched.language.guards import value_at
from tensorsched.language.interpret import RAISES
from tensorsched.language.local_sizes import NotKnown
from tensorsched.language.sizes import Size, if_it_fits, is_local
from tensorsched.language.snapshots import are_equal, sample_of
from tensorsched.language.tensor import Tensor, constant, traced_as

MAY_SHARE = (
    "two arrays may share memory, as after a reshape, a branch or a loop, and one of them was "
    "changed in place. Take a .copy(), or write x = x + y for x += y."
)


class Window(Protocol):
    """The part of an array that a view shows."""

    def read(self, source: Variable) -> Tensor: ...

    def write(self, source: Variable, value: Tensor) -> None: ...


class View(NamedTuple):
    """`key` is the very object that `[]` was given, if that made the view."""

    base: Variable
    window: Window
    key: object = None


class _State(NamedTuple):
    held: Array
    lost_at: str
    other_owner: Variable | None
    writes: int


class Variable(Tensor):
    """Operators never change an array, so a write gives the variable a new one.

    A reshape is a view or a copy by how its source lies in memory, which tracing seldom knows. So
    once either of the two has been written to, the other is refused. The same goes for *twins*:
    the result of a branch or a loop, and an array that it may or may not be.
    """

    __slots__ = (
        "__weakref__",
        "_held",
        "_lost_at",
        "_other_owner",
        "_seen",
        "_stretch",
        "_twins",
        "_view",
        "formula",
        "growth",
        "is_dense",
        "is_frozen",
        "kind",
        "narrow",
        "reach",
        "scope",
        "shifted",
        "slot",
        "wrapped",
        "writes",
    )  # fmt: skip

    def __init__(self, array: Array) -> None:
        # What NumPy code would hold here: one of `trees.LEAVES`.
        self.kind: type = np.ndarray if array.shape else np.generic
        self._held = self._seen = array  # and what the owner of the memory held at that time
        self._other_owner: Variable | None = None
        self._lost_at = ""  # where its contents ceased to be known, if they have
        self.slot: int | None = None  # on the tape, if this is a Python number
        self._view: View | None = None
        self.writes = 0  # how often a part of it has been written
        gathered = notes.get()
        self.scope, self._stretch = gathered.scope, gathered.scope.steps[-1]
        self._twins: tuple[weakref.ref[Variable], ...] = ()
        self.is_frozen = False  # It stands for an array from outside, which a call cannot change.
        self.is_dense = False  # NumPy would surely have it in row-major order, with no gaps.
        self.formula: Any = None  # the local size whose value it has, if any
        # For a computed Python int: its low 64 bits with no check for overflow, and how many times
        # a loop's carried ints it may be.
        self.wrapped: Variable | None = None
        self.growth = 0
        # If that int may instead be a NumPy scalar, its type and whether it is one.
        self.narrow: tuple[str, Variable] | None = None
        self.reach: int | None = None  # a bound on its magnitude, if it comes from indices alone
        self.shifted: tuple[Variable, int] | None = None  # another Python int, and what is added
        if array.producer and array.producer not in (origins := gathered.origins):
            origins[array.producer] = Origin(current_place(), requested.get(), self._stretch)
            gathered.operators += 1
            if len(origins) > limits.STAGES:
                raise ComputeError(
                    f"here the graph passes {limits.STAGES:,} operators, which is the limit. A "
                    "Python loop that cannot be compiled as one is written out once for each trip: "
                    f"compile its body alone, or work on whole arrays.{gathered.unrolling.reason}"
                )

    @property
    def _owner(self) -> Variable:
        """The variable whose memory this one shares, which may be itself."""
        return self if self._other_owner is None else self._other_owner

    @property
    def _array(self) -> Array:  # type: ignore[override]
        is_stale = self._owner is not self and self._owner._held is not self._seen
        if self._owner._is_lost:
            raise ComputeError(f"by {self._owner._lost_at}, {MAY_SHARE}")
        if is_stale and self._view is None:
            raise ComputeError(MAY_SHARE)
        # A view is taken again in each stretch that uses it. It would otherwise have to be stored.
        if self._view and (gathered := notes.get(None)):
            stretch = gathered.scope.steps[-1]
            if is_stale or stretch != self._stretch:
                with _tracing_as(type(self)):
                    self._held = self._view.window.read(self._view.base)._array
                self._seen, self._stretch = self._owner._held, stretch
        return self._held

    def frozen(self) -> Variable:
        """Another variable of the same kind, with the value that this one has now."""
        copy = fresh(self)
        copy.kind, copy.slot, copy.formula = self.kind, self.slot, self.formula
        copy.narrow = self.narrow
        return copy

    @property
    def twins(self) -> list[Variable]:
        """Those of a body that has been left count only for that body's other variables."""
        alive = [twin for reference in self._twins if (twin := reference()) is not None]
        return [twin for twin in alive if self.scope.is_closed or not twin.scope.is_closed]

    def may_share(self, other: Variable) -> None:
        if not other._is_lost and all(other is not twin for twin in self.twins):
            for one, new in (self, other), (other, self):
                one._twins = tuple(map(weakref.ref, [*one.twins, new]))

    def lose(self) -> None:
        """Its contents are no longer known."""
        self._remember()
        self._lost_at = current_place() or "now"

    @property
    def _is_lost(self) -> bool:
        return bool(self._lost_at)

    def _remember(self) -> None:
        """This comes before every change."""
        notes.get().host_arrays.note_changed(self)
        if (scope := notes.get().scope) is not self.scope and scope.parent:
            state = _State(self._held, self._lost_at, self._other_owner, self.writes)
            scope.saved.setdefault(id(self), (self, state))

    def receive(self, array: Array) -> None:
        """Get new contents from a region, whose bodies have already dealt with the twins."""
        self._remember()
        self._held = array

    def restore(self, state: _State) -> None:
        self._held, self._lost_at, self._other_owner, self.writes = state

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
        if self._owner.is_frozen:
            raise NotKnown(
                "this writes into one of NumPy's own arrays that is from outside the function, or "
                "from code with no readable source. Pass it as an argument, write into a .copy(), "
                "or make it with np.zeros(shape, like=x)."
            )
        array = value._array
        self._remember()
        for twin in self._owner.twins:
            twin.lose()
        if self._owner is not self:
            self._owner.lose()
        self._held, self._other_owner = array, None


@contextlib.contextmanager
def _tracing_as(kind: type[Tensor]) -> Iterator[None]:
    """A view may be read inside the body of a `ts.compute`, where tensors are not traced."""
    token = traced_as.set(kind)
    try:
        yield
    finally:
        traced_as.reset(token)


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


def raising_if(x: Tensor, is_wrong: Callable[[], Value], error: str) -> Variable:
    """The scalar `x`, but a call that uses it raises `error` if a test holds."""
    only = compute(1, lambda _: x[()], name=f"{RAISES}{error} ({current_place()})")
    return variable(compute((), lambda: only[is_wrong().astype("int64")], name="check"))


def checked_to_fit(operand: Any, dtype: np.dtype[Any]) -> Any:
    """NumPy refuses to convert a Python number to an integer type that does not hold it."""
    if dtype.kind not in "iu" or not is_weak(operand):
        return operand
    if not isinstance(operand, Variable):
        try:
            np.array(operand, dtype)
        except OverflowError:
            raise _LiteralOverflow(
                f"{operand} does not fit in {dtype}. Give the other operand a wider type, with "
                ".astype() or as a NumPy scalar."
            ) from None
    elif operand.slot is not None and dtype != dtype_of(operand):
        if operand.slot == COMPUTED or notes.get().scope.parent:
            return _checked_in_the_call(operand, dtype)
        notes.get().tape.conversion(operand.slot, operand._array, dtype)
    return operand


def _checked_in_the_call(x: Variable, dtype: np.dtype[Any]) -> Variable:
    least, most = int(np.iinfo(dtype).min), min(int(np.iinfo(dtype).max), 2**63 - 1)
    if x.formula is not None and least <= x.formula._expr.lo and x.formula._expr.hi <= most:
        return x
    error = f"OverflowError: a Python number does not fit in {dtype}"
    checked = raising_if(x, lambda: ~((x[()] > least - 1.0) & (x[()] < most + 1.0)), error)
    checked.kind, checked.slot = x.kind, COMPUTED
    return checked


def dtype_of(tensor: Tensor) -> np.dtype[Any]:
    return tensor._array.dtype.numpy


def holds_tensors(operand: object) -> bool:
    """Whether it is, or is nested lists with, anything that only a call will know."""
    if isinstance(operand, list | tuple):
        return any(map(holds_tensors, operand))
    return isinstance(operand, Tensor | Deferred) or is_local(operand)


def variable(operand: Any) -> Variable:
    """Any operand as a traced tensor. Arrays with the same contents become one constant."""
    if isinstance(operand, Size | Deferred):
        operand = size_as_operand(operand)
    if isinstance(operand, list | tuple) and holds_tensors(operand):
        rows: Any = [fresh(variable(each)) for each in operand]
        operand = np.stack(rows)
    if not isinstance(operand, Tensor):
        is_host = type(operand) is np.ndarray and (arrays := notes.get().host_arrays)
        operand = arrays.current(operand) if is_host else operand
    if not isinstance(operand, Tensor):
        operand = constant_of(operand)
    return operand if isinstance(operand, Variable) else fresh(operand)


def size_as_operand(operand: Any) -> Any:
    """A size as the Python number that it stands for. A deferred array is computed."""
    if isinstance(operand, Deferred):
        return operand.array()
    if not isinstance(operand, Size) or not isinstance(operand := if_it_fits(operand), Size):
        return operand
    if is_local(operand):
        number = variable(compute((), lambda: operand, name="size"))
        number.kind = np.generic if number.dtype == "bool" else operand._python_type()
        number.slot, number.formula = COMPUTED, operand if number.kind is not float else None
        return number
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


def constant_of(operand: object) -> Tensor:
    new = constant(operand)
    data = new._array.data
    assert data is not None
    alike = notes.get().constants[sample_of(data)]
    for array in alike:
        if array.data is not None and are_equal(array.data, data):
            return Tensor(array)
    alike.append(new._array)
    return new
