"""The code that one jitted function has loaded, and the choice of what to compile for a call."""

import itertools
import traceback
from collections.abc import Hashable, Mapping, Sequence
from typing import Protocol
from weakref import WeakValueDictionary

from tensorsched.errors import ComputeError
from tensorsched.forks import ProcessLock
from tensorsched.frontends import outer_state
from tensorsched.frontends.captures import Digests
from tensorsched.frontends.generalization import (
    Family,
    Names,
    Place,
    Shapes,
    symbolic,
    with_shapes,
    without_extents,
)
from tensorsched.frontends.numpy.notes import users_line
from tensorsched.frontends.specialization import Specialization
from tensorsched.frontends.trees import Form
from tensorsched.graph.compiled import FixedShapesOnly, Options
from tensorsched.graph.devices import DeviceSpec
from tensorsched.ir.expr import SizeVar
from tensorsched.ir.extents import sizes_in
from tensorsched.language.arguments import refuse_hidden_sizes
from tensorsched.language.sizes import extent_of, is_number
from tensorsched.target import resolve_target

# The forms of the positional arguments and then of the others, the names of those, and the device
# that a scope around the call asks for.
Signature = tuple[tuple[Form, ...], tuple[str, ...], DeviceSpec | None]
# Past this many, a function's least recently used code is unloaded. It stays on disk.
_MOST_LOADED = 64
_MOST_RECENT = 1024
# A family that has needed so many traces with sizes asks too much about them.
_MOST_TRACES = 8
# A placeholder's size that has no `typical` is traced at about this value.
_EXAMPLE_SIZE = 64

# A lock lives as long as any thread is tracing that function for that signature or family.
_tracing_locks: WeakValueDictionary[tuple[int, Hashable], ProcessLock] = WeakValueDictionary()
_finding_lock = ProcessLock()


class Traceable(Protocol):
    """The jitted function. It is passed and not held, since a cycle would keep weights alive."""

    _options: Options

    def _axis_names(self, signature: Signature) -> Names: ...
    def _declared_sizes(self, signature: Signature) -> Mapping[Place, SizeVar]: ...

    def _glance(self, signature: Signature) -> Digests: ...

    def _new_entry(
        self, signature: Signature, example: Mapping[SizeVar, int] | None = None
    ) -> Specialization: ...


class Entries:
    def __init__(self) -> None:
        self.recent: dict[Signature, Specialization] = {}  # what has served these calls
        self._exact: dict[Signature, Specialization] = {}
        self._general: dict[Specialization, Hashable] = {}  # Each serves a part of this family.
        self._families: dict[Hashable, Family] = {}
        self._has_warned = False

    def loaded(self) -> list[Specialization]:
        return [*self._exact.copy().values(), *self._general.copy()]

    def serving(self, signature: Signature, function: Traceable) -> Specialization:
        """What serves a call. It is traced now if nothing does."""
        if (entry := self._found(signature, function)) is None:
            options = function._options
            if options.dynamic is False or resolve_target(options.target).gpu:
                entry = self.exact(signature, function)
            else:
                with self._lock(_family_of(signature)[0]).held():
                    entry = self._found(signature, function)
                    entry = entry or self._for_new_shapes(signature, function)
        if len(self.recent) >= _MOST_RECENT:
            self.recent.clear()
        self.recent[signature] = entry
        return entry

    def exact(self, signature: Signature, function: Traceable) -> Specialization:
        """The code for just these shapes, which may have a user's own sizes in them."""
        with self._lock(signature).held():
            if (entry := self._exact.get(signature)) is None:
                extents = itertools.chain(*_family_of(signature)[1])
                sizes = sizes_in(map(extent_of, extents))
                entry = self._exact[signature] = _traced(signature, sizes, function)
                self._unload_oldest()
        return entry

    def _lock(self, key: Hashable) -> ProcessLock:
        """Threads that need the same trace share one. Those that need others do not wait."""
        with _finding_lock.held():
            return _tracing_locks.setdefault((id(self), key), ProcessLock())

    def _found(self, signature: Signature, function: Traceable) -> Specialization | None:
        """A new shape sees outer values as they are now, whether or not its code is new."""
        if entry := self._exact.get(signature):
            return entry
        key, shapes = _family_of(signature)
        general = (each for each, family in self._general.copy().items() if family == key)
        fitting = [each for each in general if each.reach.includes(shapes)]
        glance = function._glance(signature) if fitting else {}
        return next((each for each in reversed(fitting) if each.is_current(glance)), None)

    def _for_new_shapes(self, signature: Signature, function: Traceable) -> Specialization:
        key, shapes = _family_of(signature)
        declared = function._declared_sizes(signature)
        family = self._families[key] = self._families.pop(key, Family())
        family.see(shapes)
        self._fix_needed_axes(family, function)
        names, all_vary = function._axis_names(signature), bool(function._options.dynamic)
        sizes = family.sizes_for(names, all_vary, declared)
        if not sizes:
            return self.exact(signature, function)
        general, example = symbolic(shapes, sizes)
        forms = with_shapes(signature[0], iter(general))
        try:
            entry = function._new_entry((forms, *signature[1:]), example)
        except Exception as error:
            # A mistake of the caller's own is raised again here, in terms of the real shapes.
            entry, family.gave_up = self.exact(signature, function), True
            if not isinstance(error, FixedShapesOnly):
                self._warn(function, _described(error))
            return entry
        self._note_guards(family, sizes, entry, function)
        self._keep_general(entry, key, function._glance(signature))
        return entry

    def _note_guards(
        self,
        family: Family,
        sizes: Mapping[Place, SizeVar],
        entry: Specialization,
        function: Traceable,
    ) -> None:
        pinned = entry.assumed.pinned
        family.pinned |= {place: pinned[x] for place, x in sizes.items() if x in pinned}
        self._fix_needed_axes(family, function)
        conditions = entry.assumed.conditions
        new = [place for x, place in conditions.items() if str(x) not in family.guards]
        family.guards.update(map(str, conditions))
        family.traces += bool(new)
        if family.traces > _MOST_TRACES:
            self._warn(function, f"{new[-1]} asks something else about the sizes each time")
            family.gave_up = True

    def _fix_needed_axes(self, family: Family, function: Traceable) -> None:
        for place, where in family.pinned.items():
            if family.has_changed(place):
                family.fixed.add(place)
                self._warn(function, f"{where} needs the number of an extent that changes")

    def _warn(self, function: Traceable, reason: str) -> None:
        if not self._has_warned:
            self._has_warned = True
            outer_state.warn_the_caller(
                f"{getattr(function, '__name__', 'the function')} is compiled again for each new "
                f"shape, since {reason}. Pass dynamic=False to accept that."
            )

    def _keep_general(self, entry: Specialization, key: Hashable, glance: Digests) -> None:
        """Code that it replaces is unloaded first, so that no weight is held twice."""
        for other, family in self._general.copy().items():
            if family == key and not other.is_current(glance):
                self._general.pop(other, None)
        for signature in self._exact.copy():
            family, shapes = _family_of(signature)
            is_fixed = family == key and is_number(*itertools.chain(*shapes))
            if is_fixed and entry.reach.includes(shapes):
                self._exact.pop(signature, None)
        self._general[entry] = key
        self.recent.clear()
        self._unload_oldest()

    def _unload_oldest(self) -> None:
        oldest = set(sorted(self.loaded(), key=lambda each: each.last_use)[:-_MOST_LOADED])
        for signature, entry in self._exact.copy().items():
            if entry in oldest:
                self._exact.pop(signature, None)
        for entry in oldest:
            self._general.pop(entry, None)
            self.recent.clear()
        for key in [*self._families.copy()][:-_MOST_LOADED]:
            self._families.pop(key, None)


def _family_of(signature: Signature) -> tuple[Hashable, Shapes]:
    shapes: Shapes = []
    return (without_extents(signature[0], shapes), *signature[1:]), shapes


def _traced(signature: Signature, sizes: Sequence[SizeVar], function: Traceable) -> Specialization:
    """With a user's own sizes, Python gets its answers at their typical values."""
    example = {x: min(x.typical or _EXAMPLE_SIZE + n, x.hi) for n, x in enumerate(sizes)}
    entry = function._new_entry(signature, example)
    for size, place in entry.assumed.pinned.items():
        raise ComputeError(
            f"{place} needs the number of the size {size}, so the code would serve no other. "
            "Give that extent as a number, or change that place."
        )
    refuse_hidden_sizes(entry.compiled._traced.inputs, entry.compiled._traced.sizes)
    return entry


def _described(error: Exception) -> str:
    """An error of the trace with sizes, at the user's line."""
    line = users_line(reversed(list(traceback.walk_tb(error.__traceback__))))
    text = str(error).removeprefix(f"{line}: ").rstrip(".")
    return f"{line or 'it'} cannot be traced with symbolic sizes ({type(error).__name__}: {text})"
