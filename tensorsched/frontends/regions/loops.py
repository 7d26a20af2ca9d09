"""Traces a loop's body until it is known what the loop carries, and with which types.

The first pass runs on the values from before the loop, and shows which names it assigns and which
arrays it writes. It is then undone, and the next pass gets a param for each of those. A name is
carried as a value, so `sharing.py` must check that NumPy's shared memory could not tell.
"""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from tensorsched.frontends.numpy import measuring
from tensorsched.frontends.numpy.notes import current_place, notes
from tensorsched.frontends.numpy.scopes import Scope, Slot
from tensorsched.frontends.numpy.variables import MAY_SHARE, Variable
from tensorsched.frontends.regions import leaves
from tensorsched.frontends.regions.branches import truth
from tensorsched.frontends.regions.leaves import Kind, Missing, Unsteady
from tensorsched.frontends.regions.sharing import Carried, Sharing
from tensorsched.frontends.regions.spans import Span
from tensorsched.ir import control, index
from tensorsched.ir.control import Body, Loop
from tensorsched.ir.extents import sizes_in
from tensorsched.language.definition import Array
from tensorsched.language.guards import value_at
from tensorsched.language.local_sizes import LocalSize
from tensorsched.language.sizes import Size, is_local, is_number
from tensorsched.language.value import as_value

_GOING, _COUNT = Kind(bool, (), np.dtype(bool)), Kind(np.generic, (), np.dtype("int64"))


@dataclass
class Pass:
    """One trace of a body. Each result is the next value of the param in its place."""

    scope: Scope
    index: LocalSize
    offset: int
    inits: list[Callable[[], Array | None]]
    params: list[Array]
    results: list[Array]
    grows: bool = False  # Whether a Python int that starts as a plain one may soon pass 64 bits.

    def is_constant(self) -> bool:
        """Whether nothing in it depends on the call's arguments, or on a loop around it."""
        steps = [*control.steps_in(self.scope.steps)]
        regions = [step for step in steps if isinstance(step, control.Region)]
        seen: set[Any] = {None, self.index, *self.params, *map(control.size_bound_by, steps)}
        seen.update(*(x.outputs for x in regions), *(y.params for x in regions for y in x.bodies))
        pending: list[Any] = [*self.results, *(init() for init in self.inits)]
        pending += [array for step in steps for array in control.arrays_of(step)]
        pending += sizes_in(x for step in steps for x in control.expressions_of(step))
        while pending:
            if (found := pending.pop()) not in seen:
                seen.add(found)
                if not isinstance(found, Array) or (found.data is None and not found.producer):
                    return False
                pending += [*found.producer.inputs, *found.producer.sizes] if found.producer else []
        return True


class LoopTracer:
    """`test` is asked after each trip, and `first` is its answer before the first one.

    A speculative loop could be unrolled, so it refuses more: side effects, and any change of type
    that the first trip could notice.
    """

    def __init__(
        self,
        span: Span,
        body: Callable[[Any], None],
        slots: Sequence[Slot],
        *,
        test: Callable[[], Any] | None = None,
        first: Any = True,
        is_speculative: bool = False,
    ) -> None:
        self._span, self._body, self._test, self._first = span, body, test, first
        self._is_speculative, self._place = is_speculative, current_place()
        self._slots: dict[Hashable, Slot] = dict(enumerate(slots))
        self._entry: dict[Hashable, Any] = {n: slot.get() for n, slot in enumerate(slots)}
        # For a name that has no value before the loop, what a trip leaves in it, with no contents.
        self._late: dict[Hashable, Any] = {}
        self._kinds: dict[Hashable, dict[int, Kind]] = {}  # of each slot's carried leaves
        self._objects: dict[int, Variable] = {}  # the outer arrays that the body writes
        self._lost: dict[int, Variable] = {}  # those that may share memory with what it writes
        self._in_place: set[tuple[Hashable, int]] = set()

    def trace(self) -> Pass:
        """This changes nothing until `commit`."""
        measuring.tracing()
        while (found := self._pass()) is None:
            pass
        return found

    def _pass(self) -> Pass | None:
        scope = measuring.new_scope(self._is_speculative)
        try:
            with measuring.entered(scope):
                own = Pass(scope, *self._index(), [], [], [])
                given = self._enter(own)
                self._body(measuring.number_of(own.index, own.offset))
                going = self._test and truth(self._test())
                if self._learn(own, given):
                    return None
                self._leave(own, going)
                return own
        finally:
            for key, value in self._entry.items():
                self._slots[key].set(value)

    def _index(self) -> tuple[LocalSize, int]:
        span = self._span
        if span.stop is None:
            return measuring.new_size("trip", 0, 1, 1, unrollable=False)
        ends = (span.start, span.stop - 1) if span.step > 0 else (span.stop + 1, span.start)
        if span.trips:
            ends = (span.start, span.start + (span.trips - 1) * span.step)[
                :: 1 if span.step > 0 else -1
            ]
        usual = sum(map(measuring.typical_number, ends)) // 2
        return measuring.new_size("index", *ends, usual, self._is_speculative)

    def _start(self, key: Hashable) -> Any:
        return self._late.get(key, self._entry[key])

    def _enter(self, own: Pass) -> dict[Hashable, Any]:
        """Give each carried value a param. Returns what each slot then holds."""
        given, self._carried = dict(self._entry), list[Carried]()
        for key, kinds in self._kinds.items():
            structure, values = leaves.flattened(self._start(key))
            for n, kind in kinds.items():
                param = kind.holding(array := kind.placeholder(self._slots[key].label))
                param.growth = int(type(values[n]) is int)
                self._carried.append(Carried((key, n), kind, values[n], param, array))
                values[n] = param
            given[key] = leaves.rebuilt(structure, values)
            self._slots[key].set(given[key])
        for each in self._carried:
            if each.place in self._in_place:
                each.enter_in_place()
        self._object_params = {}
        for n, x in self._objects.items():
            self._object_params[n] = Array(x.name, x._held.shape, x._held.dtype)
            x.receive(self._object_params[n])
        for x in self._lost.values():
            x.lose()
        return given

    def _learn(self, own: Pass, given: dict[Hashable, Any]) -> bool:
        """Note what this pass shows. Returns whether any of it is new."""
        scope, before = own.scope, self._knowledge()
        for key, (slot, value) in scope.stores.items():
            if key not in self._slots:
                self._slots[key], self._entry[key], given[key] = slot, value, value
        written = {n: x for n, (x, _) in scope.saved.items()}
        for key, value in given.items():
            end = self._slots[key].get()
            if isinstance(value, Missing):
                self._late[key] = end if isinstance(end, Missing) else self._define(key, end, own)
            elif end is not value:
                for n, leaf in self._changed_leaves(key, value, end):
                    # The first pass has written the entry where later ones will write the param.
                    if (x := leaves.as_object(leaf)) is not None and id(x._owner) in written:
                        self._in_place.add((key, n))
                        del written[id(x._owner)]
        for each in self._carried:
            each.end = leaves.flattened(self._slots[each.place[0]].get())[1][each.place[1]]
            written.pop(id(each.object) if each.place in self._in_place else 0, None)
        for n, x in written.items():
            state = scope.saved[n][1]
            if x._other_owner is not state.other_owner:
                raise Unsteady(MAY_SHARE)
            (self._lost if x._is_lost else self._objects)[n] = x
        self._objects = {n: x for n, x in self._objects.items() if n not in self._lost}
        self._sharing = Sharing(self._carried, self._in_place, scope)
        return self._knowledge() != before

    def _knowledge(self) -> object:
        kinds = {key: dict(each) for key, each in self._kinds.items()}
        return kinds, set(self._objects), set(self._lost), set(self._in_place)

    def _changed_leaves(self, key: Hashable, given: Any, end: Any) -> list[tuple[int, Any]]:
        """Widen the kinds of a slot's leaves. Returns the entries that were not carried so far."""
        if isinstance(end, Missing):
            raise end.error
        (structure, old), (other, new) = leaves.flattened(given), leaves.flattened(end)
        label, found = self._slots[key].label, []
        if structure != other:
            raise self._unsteady(label, given, end)
        for n, (a, b) in enumerate(zip(old, new, strict=True)):
            if leaves.is_same(a, b):
                continue
            kinds = self._kinds.setdefault(key, {})
            was = kinds.get(n) or leaves.kind_of(a)
            kind = leaves.joined(was, leaves.kind_of(b))
            if was is None or kind is None or (self._is_speculative and _is_noticed(was, kind, b)):
                raise self._unsteady(label, a, b)
            found += [] if n in kinds else [(n, a)]
            kinds[n] = kind
        return found

    def _unsteady(self, label: str, before: Any, after: Any) -> Unsteady:
        return Unsteady(
            f"{label} is {leaves.described(before)} before a trip of the loop at {self._place}, "
            f"and {leaves.described(after)} after it. Give it one shape and type throughout."
        )

    def _leave(self, own: Pass, going: Any) -> None:
        """List what the loop carries: names, arrays, a count and a test."""

        def carry(init: Callable[[], Array | None], param: Array, result: Array) -> None:
            own.inits.append(init)
            own.params.append(param)
            own.results.append(result)

        self._sharing.check(self._objects, self._place)
        self._containers = [
            x for key in self._kinds for x in leaves.containers_in(self._slots[key].get())
        ]
        for each in self._carried:
            carry(each.init, each.array, each.kind.array_of(each.end))
            own.grows |= getattr(each.end, "growth", 0) > 1
        for n, x in self._objects.items():
            carry(lambda x=x: x._held, self._object_params[n], x._held)  # type: ignore[misc]
        if self._sharing.order:
            count: Any = _COUNT.holding(_COUNT.placeholder("trips"))
            carry(lambda: _COUNT.array_of(0), count._array, _COUNT.array_of(count + 1))
        self._has_test = self._test is not None and not (going is True is self._first)
        if self._has_test:
            first = self._first
            carry(
                lambda: _GOING.array_of(first), _GOING.placeholder("test"), _GOING.array_of(going)
            )

    def _define(self, key: Hashable, end: Any, own: Pass) -> Any:
        """If no array can hold what a trip leaves in a new name, using it later is an error."""
        structure, values = leaves.flattened(end)
        label, inner = self._slots[key].label, measuring.sizes_since(own.index)
        kinds = {n: kind for n, kind in enumerate(map(leaves.kind_of, values)) if kind}
        varies = any(not inner.isdisjoint(sizes_in(kind.shape)) for kind in kinds.values())
        others = [x for n, x in enumerate(values) if n not in kinds]
        if varies or not all(x is None or isinstance(x, str) for x in others):
            what = "its shape varies" if varies else f"it is {leaves.described(end)}"
            return Missing(
                Unsteady(f"{label} is used after the loop at {self._place}, in which {what}.")
            )
        self._kinds[key] = kinds
        empty = [Missing(NameError()) if n in kinds else x for n, x in enumerate(values)]
        return leaves.rebuilt(structure, empty)

    def commit(self, own: Pass) -> None:
        span, scope = self._span, notes.get().scope
        inits = tuple(init() for init in own.inits)
        outputs = [Array(each.name, each.shape, each.dtype) for each in own.params]
        stop = control.ENDLESS if span.stop is None else span.stop
        bounds = tuple(index.sub(as_value(each)._expr, own.offset) for each in (span.start, stop))
        body = Body(tuple(own.params), tuple(own.scope.steps), tuple(own.results))
        going = len(outputs) - 1 if self._has_test else None
        given = inits, tuple(outputs), (body,), bounds, self._place
        measuring.add_step(Loop(*given, own.index, span.step, going))
        rest = iter(outputs)
        results = [each.kind.holding(next(rest)) for each in self._carried]
        for x in self._objects.values():
            x.receive(next(rest))
        trips = None if self._has_test else span.trips
        least = trips or int(self._first is True and span.has_trips() is True)
        count = _COUNT.holding(next(rest)) if self._sharing.order else None
        finals = self._sharing.after(results, trips, least, count)
        for x in self._lost.values():
            x.lose()
        values = {key: leaves.flattened(self._start(key)) for key in (*self._kinds, *self._late)}
        for each, final in zip(self._carried, finals, strict=True):
            known = self._last_value(each.end, own, trips) if least else None
            values[each.place[0]][1][each.place[1]] = final if known is None else known
        for key, value in values.items():
            new = leaves.rebuilt(*value)
            if isinstance(key, int):
                self._slots[key].set(new)
            else:
                scope.store(key, self._slots[key], new)
        leaves.note_copies(
            [self._slots[key].get() for key in self._kinds], self._containers, own.scope.objects
        )

    def _last_value(self, end: Any, own: Pass, trips: int | None) -> Any:
        """A number that the last trip leaves, if Python can know it, as it can the index."""
        if not is_local(end):
            return end if isinstance(end, Size | int | float | np.generic) else None
        if trips is None or end._expr.sizes != {own.index} or not is_number(self._span.start):
            return None
        last = self._span.start + (trips - 1) * self._span.step
        return value_at(end._expr, {own.index: last - own.offset})


def _is_noticed(before: Kind, kind: Kind, end: Any) -> bool:
    """Whether a trip could tell that a value has been converted to `kind`, beyond its rounding."""
    narrow = kind.dtype.kind in "iu" and kind.dtype != np.int64
    changed = (each for each in (before, leaves.kind_of(end)) if each and each.dtype != kind.dtype)
    return any(narrow or each.python not in (int, float) for each in changed)
