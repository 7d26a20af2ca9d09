"""Keeps a loop true to NumPy where the arrays in its names share memory.

A name that a body assigns is carried as a value. That is exact unless an array is changed in place
while some other name, or the caller, holds it too. Three cases are told apart:

    u = step(u)                   No array in a carried name is changed in place.
    v[1:-1] = f(u); u, v = v, u   The names only trade arrays. Each gets its last contents back.
    u += 1; u = step(u)           The first array is changed and dropped, so it is lost afterwards.

Whatever else could differ from NumPy is refused.
"""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from tensorsched.frontends.numpy import ufuncs
from tensorsched.frontends.numpy.notes import notes
from tensorsched.frontends.numpy.scopes import Scope
from tensorsched.frontends.numpy.variables import Variable
from tensorsched.frontends.regions import leaves
from tensorsched.frontends.regions.leaves import Kind, Missing, Unsteady
from tensorsched.language.definition import Array

Place = tuple[Hashable, int]  # a slot, and one of its leaves


@dataclass(eq=False)
class Carried:
    """A leaf before the loop, in a trip as the param `array`, and after a trip."""

    place: Place
    kind: Kind
    entry: Any
    param: Variable
    array: Array
    end: Any = None
    object: Variable | None = field(init=False)  # the entry, if that is an array

    def __post_init__(self) -> None:
        self.object = leaves.as_object(self.entry)

    def init(self) -> Array | None:
        return None if isinstance(self.entry, Missing) else self.kind.array_of(self.entry)

    def enter_in_place(self) -> None:
        """The body must not reach the entry in another way, since it would miss the changes."""
        if self.object is not None:
            self.object._owner.lose()

    @property
    def is_changed(self) -> bool:
        is_written = self.kind.python is np.ndarray and self.param._held is not self.array
        return is_written or self.param._is_lost


class Sharing:
    """This adds to `in_place` the places whose arrays some trip changes in place."""

    def __init__(self, carried: Sequence[Carried], in_place: set[Place], scope: Scope) -> None:
        self._carried, self._scope = carried, scope
        self._memories = [leaves.memories_of(each.end) for each in carried]
        numbers = {id(each.param): n for n, each in enumerate(carried)}
        # For each place, those whose arrays it may hold after one trip.
        self._sources = [{numbers[id(x)] for x in xs if id(x) in numbers} for xs in self._memories]
        changed = {n for n, x in enumerate(carried) if x.place in in_place or x.is_changed}
        for _ in carried:
            changed.update(*(self._sources[n] for n in changed))
        in_place.update(carried[n].place for n in changed)
        self._changed = changed
        order = {n: numbers.get(id(carried[n].end), -1) for n in changed}
        # If the names only trade arrays, the place from which each gets its next one.
        self.order = order if set(order.values()) == changed else {}

    def _is_outer(self, x: Variable) -> bool:
        return x.scope is not self._scope

    def check(self, written: Mapping[int, Variable], place: str) -> None:
        live = [n for n, each in enumerate(self._carried) if not isinstance(each.entry, Missing)]
        for n in live:
            each, memories = self._carried[n], self._memories[n]
            others = [(self._carried[m], self._memories[m]) for m in live if m != n]
            shared = [*memories, *leaves.memories_of(each.object)]
            is_wrong = any(id(x) in written for x in shared)
            if n in self._changed and each.object is not None:
                first = each.object._owner
                is_wrong |= first is not each.object or first.is_frozen or bool(first.twins)
                is_wrong |= not self.order and id(first) in notes.get().arguments
                is_wrong |= any(
                    x.object is not None and x.object._owner is first for x, _ in others
                )
            if n in self._changed and memories:
                is_wrong |= any(map(self._is_outer, memories))
                is_wrong |= any(x and x[0] is memories[0] for _, x in others)
            if is_wrong:
                raise Unsteady(
                    f"the loop at {place} assigns {each.array.name}, and changes in place an array "
                    "that this name shares with another, or with the caller. Take a .copy()."
                )

    def after(
        self, results: Sequence[Variable], trips: int | None, least: int, count: Variable | None
    ) -> list[Any]:
        """What each place holds after the loop, of at least `least` trips and `count` in all."""
        finals: list[Any] = list(results)
        if self.order and trips is not None:
            for n in self.order:
                cycle = self._cycle(n)
                finals[n] = self._object(cycle[trips % len(cycle)])
                finals[n].write(results[n].frozen())
        for n in self.order if count is not None and trips is None else ():
            # After t trips, the array that began here is t places back along the cycle.
            cycle, contents = self._cycle(n), results[n]
            for t in range(1, len(cycle)):
                contents = ufuncs.where(count % len(cycle) == t, results[cycle[-t]], contents)  # type: ignore[operator]
            self._object(n).write(contents.frozen())
        for n in self._changed - self.order.keys():
            if (first := self._carried[n].object) is not None:
                first.lose()
        for n, memories in enumerate(self._may_be(least)):
            if finals[n] is results[n]:
                for x in memories.values():
                    results[n].may_share(x)
                for m, other in enumerate(self._memories[:n]):
                    if other and self._memories[n] and other[0] is self._memories[n][0]:
                        results[n].may_share(finals[m])
        return finals

    def _object(self, n: int) -> Variable:
        found = self._carried[n].object
        assert found is not None
        return found

    def _cycle(self, n: int) -> list[int]:
        cycle = [n]
        while self.order[cycle[-1]] != n:
            cycle.append(self.order[cycle[-1]])
        return cycle

    def _may_be(self, least: int) -> list[dict[int, Variable]]:
        """For each place, the outer arrays whose memory it may have after `least` trips or more."""
        held = [{id(x): x for x in leaves.memories_of(each.object)} for each in self._carried]
        outer = [{id(x): x for x in xs if self._is_outer(x)} for xs in self._memories]
        found: list[dict[int, Variable]] = [{} for _ in held]
        for trip in range(2 * len(held) + 1):
            if trip >= min(least, len(held)):
                found = [a | b for a, b in zip(found, held, strict=True)]
            held = [
                own | {key: x for m in sources for key, x in held[m].items()}
                for own, sources in zip(outer, self._sources, strict=True)
            ]
        return found
