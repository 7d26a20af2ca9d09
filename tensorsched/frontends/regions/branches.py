"""Traces both sides of a branch, and merges what they leave in names and arrays."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from tensorsched.errors import RAISABLE, ComputeError
from tensorsched.frontends.numpy import measuring, ufuncs
from tensorsched.frontends.numpy.notes import current_place, notes
from tensorsched.frontends.numpy.scopes import Scope, Slot, slot_for
from tensorsched.frontends.numpy.variables import MAY_SHARE, Variable
from tensorsched.frontends.numpy.views import reshape
from tensorsched.frontends.regions import leaves
from tensorsched.frontends.regions.leaves import Kind, Missing, Unsteady
from tensorsched.graph.flow import StraightLineOnly
from tensorsched.ir import make
from tensorsched.ir.control import Body, Branch, Require
from tensorsched.ir.expr import FALSE, Expr
from tensorsched.ir.types import BOOL, INDEX
from tensorsched.language import Value
from tensorsched.language.definition import Array
from tensorsched.language.local_sizes import LocalSize, negated
from tensorsched.language.sizes import Size, answer_to, is_local, settled
from tensorsched.language.value import as_value

# An exception with this attribute was raised by the user's own statement, at the place that it has.
RAISED_AT = "_tensorsched_raised_at"


def truth(value: Any) -> Any:
    """A bool if Python can tell now. Otherwise a traced bool, or a test of local sizes."""
    if type(value) is bool:
        return value
    if isinstance(value, Variable):
        if any(extent != 1 for extent in value.shape):
            raise ValueError(
                "the truth value of an array that has not exactly one element is ambiguous. Use "
                "a.any() or a.all()"
            )
        if value.formula is not None:
            return truth(value.formula)
        return (
            value
            if (value.dtype, value.ndim) == ("bool", 0)
            else ufuncs.astype(reshape(value, ()), "bool")
        )
    if not is_local(value):
        return bool(value)
    test = value if value.dtype == "bool" else value != 0
    return test if (known := answer_to(test)) is None else known


@dataclass
class _Leaf:
    """What one side leaves in one place. `frozen` keeps its value once the side is undone."""

    value: Any
    frozen: Any = field(init=False)
    kind: Kind | None = field(init=False)

    def __post_init__(self) -> None:
        self.kind = leaves.kind_of(self.value)
        self.frozen = self.value.frozen() if isinstance(self.value, Variable) else self.value


@dataclass
class _Side:
    scope: Scope
    error: Exception | None = None
    # For each slot that it has changed, a structure and its leaves, or why it has no value.
    values: dict[Hashable, tuple[Hashable, list[_Leaf]] | Missing] = field(default_factory=dict)
    objects: dict[int, Array] = field(default_factory=dict)
    results: list[Array] = field(default_factory=list)
    containers: list[Any] = field(default_factory=list)  # the lists and dicts in those values

    def snapshot(self, value: Any) -> "tuple[Hashable, list[_Leaf]] | Missing":
        """Of a value from before the branch, as this side leaves it."""
        with measuring.entered(self.scope):
            for n, (x, _) in self.scope.saved.items():
                x.receive(self.objects[n]) if n in self.objects else x.lose()
            return _snapshot(value)


def branch(condition: Any, sides: Sequence[Callable[[], None]], slots: Sequence[Slot]) -> None:
    """Trace `if condition`, for a condition as `truth` gives it. The sides assign the slots."""
    _Branch(condition, slots).trace(sides)


def chosen(condition: Any, first: Callable[[], Any], second: Callable[[], Any]) -> Any:
    """`first() if condition else second()`."""
    if isinstance(condition := truth(condition), bool):
        return first() if condition else second()
    slot = slot_for(Missing(NameError()), "the result")
    branch(condition, [lambda: slot.set(first()), lambda: slot.set(second())], [slot])
    if isinstance(found := slot.get(), Missing):
        raise found.error
    return found


def _snapshot(value: Any) -> tuple[Hashable, list[_Leaf]] | Missing:
    if isinstance(value, Missing):
        return value
    try:
        structure, found = leaves.flattened(value)
        return structure, [*map(_Leaf, found)]
    except ComputeError as error:  # The contents are lost, which matters only if they are used.
        return Missing(error)


class _Branch:
    def __init__(self, condition: Any, slots: Sequence[Slot]) -> None:
        self._notes, self._place = notes.get(), current_place()
        self._condition, self._test = condition, None
        if not self._notes.must_unroll:
            is_traced = isinstance(condition, Variable)
            test = measuring.measured(condition, 0, 1, 1, "test") > 0 if is_traced else condition
            self._test = as_value(test)._expr
        self._slots: dict[Hashable, Slot] = dict(enumerate(slots))
        self._lost: dict[int, Variable] = {}
        self._inits: list[Array | None] = []
        self._outputs: list[Array] = []

    def trace(self, functions: Sequence[Callable[[], None]]) -> None:
        tests = [self._test, self._test and negated(self._test)]
        self._sides = sides = [*map(self._side, functions, tests)]
        self._returning = [side for side in sides if side.error is None]
        if not self._returning:
            raise next(side.error for side in sides if side.error)
        if self._test is None and self._returning != sides:
            raise StraightLineOnly(self._notes.must_unroll)
        saved = {n: x for side in self._returning for n, (x, _) in side.scope.saved.items()}
        objects = [(x, self._object(n, x)) for n, x in saved.items() if n not in self._lost]
        keys = dict.fromkeys(key for side in self._returning for key in side.values)
        kept = {key: leaves.containers_in(self._slots[key].get()) for key in keys}
        makers = {key: self._merged(key) for key in keys}
        if self._test is not None:
            bodies = tuple(Body((), tuple(x.scope.steps), tuple(x.results)) for x in sides)
            given = tuple(self._inits), tuple(self._outputs), bodies, (self._test,)
            measuring.add_step(Branch(*given, self._place))
        for x, array in objects:
            x.receive(array)
        for x in self._lost.values():
            x.lose()
        self._made: list[tuple[Variable, list[list[Variable]]]] = []
        for key, make_value in makers.items():
            if isinstance(key, int):
                self._slots[key].set(make_value())
            else:
                self._notes.scope.store(key, self._slots[key], make_value())
        copies = [self._slots[key].get() for key in keys]
        for side in self._returning:
            unchanged = [x for key in keys if key not in side.values for x in kept[key]]
            leaves.note_copies(copies, side.containers + unchanged, side.scope.objects)

    def _side(self, function: Callable[[], None], test: Expr | None) -> _Side:
        side = _Side(measuring.new_scope())
        before = {n: slot.get() for n, slot in self._slots.items() if isinstance(n, int)}
        assumed = test and measuring.tracing()
        with measuring.entered(side.scope):
            if assumed and assumed.premises and test:
                assumed.premises = assumed.premises.given(test)
            try:
                function()
                self._gather(side, before)
            except Exception as error:
                if not hasattr(error, RAISED_AT):
                    raise
                side.error = error
                side.scope.steps.insert(-1, Require(FALSE, _fault_for(error)))
            finally:
                for n, value in before.items():
                    self._slots[n].set(value)
        return side

    def _gather(self, side: _Side, before: dict[int, Any]) -> None:
        self._slots |= {key: slot for key, (slot, _) in side.scope.stores.items()}
        for key in (*before, *side.scope.stores):
            if (value := self._slots[key].get()) is not before.get(key, side):  # type: ignore[call-overload]
                side.values[key] = _snapshot(value)
                side.containers += leaves.containers_in(value)
        for n, (x, state) in side.scope.saved.items():
            if x._other_owner is not state.other_owner:
                raise Unsteady(MAY_SHARE)
            if x._is_lost:
                self._lost[n] = x
            else:
                side.objects[n] = x._held

    def _object(self, number: int, x: Variable) -> Array:
        kind = Kind(np.ndarray, x._held.shape, x._held.dtype.numpy)
        values = [kind.holding(side.objects.get(number, x._held)) for side in self._returning]
        return self._carried(kind, values, x._held, x.name)

    def _carried(self, kind: Kind, values: Sequence[Any], init: Array | None, name: str) -> Array:
        """The array that has one of these after the branch. None stands for any value."""
        zero = np.zeros((), kind.dtype)
        values = [ufuncs.full(kind.user_shape, zero) if x is None else x for x in values]
        if self._test is None:
            return kind.selected(self._condition, *values)
        for side, value in zip(self._returning, values, strict=True):
            with measuring.resumed(side.scope):
                side.results.append(kind.array_of(value))
        self._inits.append(init)
        self._outputs.append(kind.placeholder(name))
        return self._outputs[-1]

    def _merged(self, key: Hashable) -> Callable[[], Any]:
        """How to make a slot's new value. Having none is an error only once it is used."""
        slot = self._slots[key]
        entry = _snapshot(slot.get())
        ends = [side.values.get(key) or side.snapshot(slot.get()) for side in self._returning]
        failed = [x for x in ends if isinstance(x, Missing) and not isinstance(x.error, NameError)]
        known = [each for each in ends if not isinstance(each, Missing)]
        if failed or not known:
            return lambda: (failed or ends)[0]
        try:
            structure, first = known[0]
            if any(other != structure for other, _ in known):
                raise Unsteady("containers of different forms")
            inits = entry[1] if not isinstance(entry, Missing) and entry[0] == structure else None
            makers = [
                self._leaf(
                    [None if isinstance(x, Missing) else x[1][n] for x in ends],
                    inits[n] if inits else None,
                    slot.label,
                )
                for n in range(len(first))
            ]
        except Unsteady as error:
            problem = Unsteady(
                f"after the branch at {self._place}, {slot.label} may be {error}. Which side runs "
                "is not known until the call, so give it one shape and type on both."
            )
            if not isinstance(key, int):
                raise problem from None
            return lambda: Missing(problem)
        return lambda: leaves.rebuilt(structure, [each() for each in makers])

    def _leaf(self, ends: list[_Leaf | None], entry: _Leaf | None, name: str) -> Callable[[], Any]:
        """A side on which the slot has no value counts for nothing."""
        known = [each for each in ends if each]
        first, last = known[0], known[-1]
        if leaves.is_same(first.value, last.value) and self._is_outer(first.value):
            return lambda: first.value
        if (formula := self._formula(known)) is not None:
            return lambda: formula
        kind = leaves.joined(first.kind, last.kind)
        if kind is None or not all(map(self._is_outer, kind.user_shape)):
            raise Unsteady(f"{leaves.described(first.frozen)} or {leaves.described(last.frozen)}")
        fits = entry and isinstance(entry.frozen, Variable) and entry.kind == kind
        init = entry.frozen._array if entry and fits and not kind.narrow else None
        array = self._carried(kind, [each and each.frozen for each in ends], init, name)
        return lambda: self._result(kind.holding(array), ends)

    def _result(self, new: Variable, ends: Sequence[_Leaf | None]) -> Variable:
        """It may share memory with outer arrays, and with other results of the same side."""
        known = [each.value for each in ends if each]
        new.growth = max(getattr(value, "growth", 0) for value in known)
        memories = [leaves.memories_of(each and each.value) for each in ends]
        for memory in (each for side in memories for each in side if self._is_outer(each)):
            new.may_share(memory)
        for other, others in self._made:
            pairs = zip(memories, others, strict=True)
            if any(a and b and a[0] is b[0] for a, b in pairs):
                new.may_share(other)
        self._made.append((new, memories))
        return new

    def _is_outer(self, value: Any) -> bool:
        """Whether it has a meaning outside the branch."""
        if isinstance(value, Variable):
            return any(value.scope is scope for scope in self._notes.scope.outwards())
        if not is_local(value):
            return True
        premises = measuring.tracing().premises
        assert premises is not None
        return all(x in premises.ends for x in value._expr.sizes if isinstance(x, LocalSize))

    def _formula(self, ends: Sequence[_Leaf]) -> Any:
        """Whole numbers and bools that depend on sizes alone are merged into a size."""
        values, kinds = (
            [each.value for each in ends],
            {each.kind and each.kind.python for each in ends},
        )
        if self._test is None or len(ends) < 2 or kinds not in ({int}, {bool}):
            return None
        if any(isinstance(x, Variable) or not self._is_outer(x) for x in values):
            return None
        if any(not isinstance(x, Size) and abs(x) > measuring.WIDEST for x in values):
            return None
        a, b = (as_value(each)._expr for each in values)
        if a.dtype is BOOL:
            cases = make.op("and", self._test, a), make.op("and", negated(self._test), b)
            return settled(Value(make.op("or", *cases), weak=True))
        is_index = a.dtype is b.dtype is INDEX
        return settled(Value(make.select(self._test, a, b), weak=True)) if is_index else None


def _fault_for(error: Exception) -> str:
    """An exception of another type becomes the nearest built-in one, and keeps its name as text."""
    base = next(each for each in type(error).__mro__ if RAISABLE.get(each.__name__) is each)
    own = "" if base is type(error) else f"{type(error).__name__}: "
    return f"{base.__name__}: {own}{error} ({getattr(error, RAISED_AT)})"
