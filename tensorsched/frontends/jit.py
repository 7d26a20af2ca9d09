"""`ts.jit`: a Python function, traced and compiled for the arguments that it is called with."""

from __future__ import annotations

import functools
import inspect
import itertools
import os
import sys
import traceback
import types
import warnings
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, overload
from weakref import WeakValueDictionary

from tensorsched import pickling, records
from tensorsched.caching import cached_property
from tensorsched.errors import ComputeError, Error
from tensorsched.forks import ProcessLock
from tensorsched.frontends import outer_state
from tensorsched.frontends.captures import Captures
from tensorsched.frontends.generalization import (
    Family,
    Names,
    Shapes,
    simplified,
    symbolic,
    with_shapes,
    without_extents,
)
from tensorsched.frontends.numpy.tracing import Trace, trace, tracing
from tensorsched.frontends.numpy.variables import current_place, users_line
from tensorsched.frontends.randomness import traced_without_noise
from tensorsched.frontends.specialization import Specialization
from tensorsched.frontends.statics import RecentStatics, Static
from tensorsched.frontends.trees import Form, form_of, forms_of
from tensorsched.graph.compiled import Compiled, FixedShapesOnly, Options
from tensorsched.graph.devices import ANYWHERE, DeviceSpec, requested
from tensorsched.graph.passes import Switches, chosen
from tensorsched.ir.expr import SizeVar
from tensorsched.ir.extents import sizes_in
from tensorsched.language.arguments import refuse_hidden_sizes
from tensorsched.language.guards import Guards
from tensorsched.language.sizes import extent_of, is_number
from tensorsched.language.tensor import traced_as
from tensorsched.target import resolve_target

# The forms of the positional arguments and then of the others, the names of those, and the device
# that a scope around the call asks for.
Signature = tuple[tuple[Form, ...], tuple[str, ...], DeviceSpec | None]
Function = Callable[..., Any]
# Past this many, a function's least recently used code is unloaded. It stays on disk.
_MOST_SIGNATURES = 64
_MOST_RECENT = 1024
# A placeholder's size with no `typical` is traced at about this value.
_EXAMPLE_SIZE = 64
_OWN_NAME = "._by_own_name"

_clock = itertools.count()
# A lock lives as long as any thread is tracing that function for that signature.
_tracing_locks: WeakValueDictionary[tuple[int, Hashable], ProcessLock] = WeakValueDictionary()
_finding_lock = ProcessLock()


class Jitted:
    """Called like the function that it wraps."""

    def __init__(self, function: Function, static: Sequence[str], options: Options) -> None:
        functools.update_wrapper(self, function, updated=())
        self._function, self._options, self._static_names = function, options, tuple(static)
        self._names = _positional_names(function, static)
        self._static = {*static, *(n for n, name in enumerate(self._names) if name in static)}
        self._forget()
        self._statics = RecentStatics()

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if traced_as.get():  # Inside another traced function, this one is part of that graph.
            return self._function(*args, **kwargs)
        arrays: list[Any] = []
        entry = self._entry(self._signature(args, kwargs, arrays))
        if entry.changes_containers:
            return entry.call(*arrays, given=[*args, *kwargs.values()])
        return entry.call(*arrays)

    def __get__(self, instance: object, owner: object = None) -> Any:
        return self if instance is None else types.MethodType(self, instance)

    def __copy__(self) -> Jitted:
        new = object.__new__(type(self))
        vars(new).update(vars(self))
        return new

    def __reduce__(self) -> pickling.Recipe:
        """Only the function and its options travel. The code is compiled again, or is on disk."""
        function = self._by_own_name if _named_like(self) is self else self._function
        return pickling.recipe(_restored, function, self._static_names, self._options)

    @cached_property
    def _by_own_name(self) -> Function:
        """The function, under a name by which `pickle` finds it.

        After `@ts.jit def f`, the name `f` is this object's, and the function is `f._by_own_name`.
        """
        old = self._function
        if not isinstance(old, types.FunctionType):
            return old
        new = types.FunctionType(
            old.__code__, old.__globals__, None, old.__defaults__, old.__closure__
        )
        new.__module__, new.__name__ = old.__module__, old.__name__
        new.__kwdefaults__, new.__dict__ = old.__kwdefaults__, dict(vars(old))
        new.__qualname__ = f"{old.__qualname__}{_OWN_NAME}"
        return new

    def graph(self, /, *args: Any, **kwargs: Any) -> Compiled:
        """What a call with exactly these shapes runs. Placeholders may stand for arrays."""
        return self._prepared(args, kwargs)[0]

    def export(self, folder: str | os.PathLike[str], /, *args: Any, **kwargs: Any) -> None:
        """Write what a call with arguments like these runs, for `ts.load` and for C."""
        self.graph(*args, **kwargs).export(folder)

    def _prepared(self, args: Sequence[Any], kwargs: dict[str, Any]) -> tuple[Compiled, list[Any]]:
        """The graph for these arguments, and the array for each of its inputs."""
        arrays: list[Any] = []
        return self._exact_entry(self._signature(args, kwargs, arrays, True)).compiled, arrays

    def _take_records_from(self, log: records.Log) -> None:
        self._options = self._options._replace(log=log)
        self._forget()

    def _forget(self) -> None:
        self._entries: dict[Signature, Specialization] = {}  # Each serves exactly its signature.
        self._general: dict[Specialization, Hashable] = {}  # Each serves a part of its family.
        self._families: dict[Hashable, Family] = {}
        self._recent: dict[Signature, Specialization] = {}  # What served these calls.
        self._has_warned = False

    def _signature(
        self, args: Sequence[Any], kwargs: dict[str, Any], arrays: list[Any], is_exact: bool = False
    ) -> Signature:
        scope = None if requested.get() is ANYWHERE else requested.get()  # None hashes faster
        if not kwargs and not self._static:
            return forms_of(args, arrays), (), scope
        forms = [
            (None, self._statics.of(value), None) if key in self._static else form_of(value, arrays)
            for key, value in (*enumerate(args), *kwargs.items())
        ]
        return tuple(forms), tuple(kwargs), scope

    def _entry(self, signature: Signature) -> Specialization:
        """What serves a call."""
        if (entry := self._recent.get(signature)) is None:
            shapes: Shapes = []
            key = without_extents(signature[0], shapes), *signature[1:]
            if not is_number(*itertools.chain(*shapes)):
                raise TypeError("a placeholder has no values to call with. Give it to .graph().")
            if (entry := self._serving(signature, key, shapes)) is None:
                with self._tracing_lock(key).held():
                    entry = self._serving(signature, key, shapes)
                    entry = entry or self._for_new_shapes(signature, key, shapes)
            if len(self._recent) >= _MOST_RECENT:
                self._recent.clear()
            self._recent[signature] = entry
        entry.last_use = next(_clock)
        return entry

    def _tracing_lock(self, key: Hashable) -> ProcessLock:
        """Threads that need the same trace share one. Those that need others do not wait."""
        with _finding_lock.held():
            return _tracing_locks.setdefault((id(self), key), ProcessLock())

    def _serving(
        self, signature: Signature, key: Hashable, shapes: Shapes
    ) -> Specialization | None:
        general = (each for each, family in self._general.copy().items() if family == key)
        found = (each for each in general if each.reach.includes(shapes))
        return self._entries.get(signature) or next(found, None)

    def _exact_entry(self, signature: Signature) -> Specialization:
        with self._tracing_lock(signature).held():
            if (entry := self._entries.get(signature)) is None:
                without_extents(signature[0], shapes := Shapes())
                sizes = sizes_in(extent_of(extent) for shape in shapes for extent in shape)
                entry = self._declared(signature, sizes) if sizes else self._new_entry(signature)
                self._entries[signature] = entry
                self._unload_oldest()
        return entry

    def _declared(self, signature: Signature, sizes: Sequence[SizeVar]) -> Specialization:
        """For placeholders with the user's own sizes. Python gets its answers at typical ones."""
        example = {x: min(x.typical or _EXAMPLE_SIZE + n, x.hi) for n, x in enumerate(sizes)}
        entry = self._new_entry(signature, example)
        for size, place in entry.pinned.items():
            raise ComputeError(
                f"{place} needs the number of the size {size}, so the code would serve no other. "
                "Give that extent as a number, or change that place."
            )
        refuse_hidden_sizes(entry.compiled._traced.inputs, entry.compiled._traced.sizes)
        return entry

    def _for_new_shapes(
        self, signature: Signature, key: Hashable, shapes: Shapes
    ) -> Specialization:
        dynamic = self._options.dynamic
        if dynamic is False or resolve_target(self._options.target).gpu:
            return self._exact_entry(signature)
        family = self._families[key] = self._families.pop(key, None) or Family()
        family.see(shapes)
        self._fix_what_is_needed(family)
        if sizes := family.sizes_for(self._axis_names(signature), bool(dynamic)):
            general, example = symbolic(shapes, sizes)
            try:
                entry = self._new_entry(
                    (with_shapes(signature[0], iter(general)), *signature[1:]), example
                )
            except Exception as error:
                # A mistake of the caller's own is raised again here, in terms of real shapes.
                entry, family.gave_up = self._exact_entry(signature), True
                if not isinstance(error, FixedShapesOnly):
                    self._warn_of_compiling(_described(error))
                return entry
            family.pinned |= {at: entry.pinned[x] for at, x in sizes.items() if x in entry.pinned}
            self._fix_what_is_needed(family)
            self._keep_general(entry, key)
            return entry
        return self._exact_entry(signature)

    def _axis_names(self, signature: Signature) -> Names:
        return {}

    def _fix_what_is_needed(self, family: Family) -> None:
        for place, where in family.pinned.items():
            if family.has_changed(place):
                family.fixed.add(place)
                self._warn_of_compiling(f"{where} needs the number of an extent that changes")

    def _warn_of_compiling(self, reason: str) -> None:
        if not self._has_warned:
            self._has_warned = True
            warnings.warn(
                f"{getattr(self, '__name__', 'the function')} is compiled again for each new "
                f"shape, since {reason}. Pass dynamic=False to accept that.",
                RuntimeWarning,
                stacklevel=5,
            )

    def _keep_general(self, entry: Specialization, key: Hashable) -> None:
        """Fixed code that it can replace is unloaded first, so that weights are not held twice."""
        for signature in self._entries.copy():
            if (without_extents(signature[0], shapes := Shapes()), *signature[1:]) == key:
                if is_number(*itertools.chain(*shapes)) and entry.reach.includes(shapes):
                    self._entries.pop(signature, None)
        self._general[entry] = key
        self._recent.clear()
        self._unload_oldest()

    def _unload_oldest(self) -> None:
        held = {
            **dict.fromkeys(self._general.copy()),
            **{x: s for s, x in self._entries.copy().items()},
        }
        for old in sorted(held, key=lambda each: each.last_use)[:-_MOST_SIGNATURES]:
            self._general.pop(old, None)
            self._entries.pop(held[old], None)  # type: ignore[arg-type]
            self._recent.clear()
        for key in [*self._families][:-_MOST_SIGNATURES]:
            self._families.pop(key, None)

    def _new_entry(
        self, signature: Signature, example: Mapping[SizeVar, int] | None = None
    ) -> Specialization:
        """`example` has a value for each size in the signature."""
        assumed = Guards(example or {}, current_place)
        forms, keywords, _ = signature
        count = len(forms) - len(keywords)
        names = [*self._names[:count], *(f"args.{n}" for n in range(len(self._names), count))]
        names += keywords

        def function(*values: object) -> object:
            named = dict(zip(keywords, values[count:], strict=True))
            return self._function(*values[:count], **named)

        def trace_once() -> Trace:
            with tracing():
                return trace(function, forms, names, assumed if example else None)

        pairs = zip(names, forms, strict=True)
        statics = {name: form[1] for name, form in pairs if isinstance(form[1], Static)}
        before = Captures(self._function, statics)
        frozen = before.digests()
        label = getattr(self, "__name__", "the function")
        earlier = [each.frozen for each in (*self._entries.copy().values(), *self._general.copy())]
        outer_state.warn_of_changes(label, frozen, earlier)
        try:
            traced = traced_without_noise(trace_once, before, label)
        finally:
            outer_state.refuse_traced_stores(before, after := Captures(self._function, statics))
        outer_state.warn_of_writes(label, before, after)
        # What the function changes by itself must not be reported again at its next trace.
        frozen = {x: digest for x, digest in frozen.items() if after.is_as_in(before, x)}
        graph, guard = simplified(traced.graph, assumed)
        with tracing():  # A user's pass may use NumPy's functions on tensors too.
            compiled = Compiled(graph, self._options, guard)
        traced = traced._replace(graph=graph)
        return Specialization(forms, traced, compiled, frozen, next(_clock), assumed.pinned)


def _described(error: Exception) -> str:
    """An error of the trace with sizes, at the user's line."""
    line = users_line(reversed(list(traceback.walk_tb(error.__traceback__))))
    text = str(error).removeprefix(f"{line}: ").rstrip(".")
    return f"{line or 'it'} cannot be traced with symbolic sizes ({type(error).__name__}: {text})"


def _named_like(function: object) -> object:
    """What stands under a function's own name in its module."""
    found: object = sys.modules.get(getattr(function, "__module__", ""))
    for name in getattr(function, "__qualname__", "").removesuffix(_OWN_NAME).split("."):
        found = getattr(found, name, None)
    return found


def _restored(function: Function, static: Sequence[str], options: Options) -> Jitted:
    """A decorated function that this process has too keeps the code that it has loaded."""
    found = _named_like(function)
    if isinstance(found, Jitted) and found._by_own_name is function:
        return found
    return Jitted(function, static, options)


def _positional_names(function: Function, static: Sequence[str]) -> list[str]:
    try:
        parameters = [*inspect.signature(function).parameters.values()]
    except ValueError:  # A built-in may not tell.
        parameters = []
    known = [each.name for each in parameters]
    if not any(each.kind is each.VAR_KEYWORD for each in parameters):
        for name in set(static) - set(known):
            raise Error(f"static names {name!r}, which is not among: {', '.join(known)}.")
    return [each.name for each in parameters if each.kind <= each.POSITIONAL_OR_KEYWORD]


def checked_dynamic(dynamic: object) -> bool | None:
    if dynamic is not None and not isinstance(dynamic, bool):
        raise Error(f"dynamic is {dynamic!r}. Give True, False or None.")
    return dynamic


@overload
def jit(function: Function, /, **options: Any) -> Jitted: ...
@overload
def jit(**options: Any) -> Callable[[Function], Jitted]: ...
def jit(  # type: ignore[misc]
    function: Function | None = None,
    /,
    *,
    static: str | Sequence[str] = (),
    target: str = "cpu",
    log: records.Log = None,
    passes: Switches | None = None,
    soft_placement: bool = False,
    debug: bool = False,
    dynamic: bool | None = None,
) -> Any:
    """Compile a function of NumPy arrays when it is called.

    The arguments that `static` names are part of the program, and are not traced. `target` and
    `log` are as in `ts.build`. `passes` switches passes on or off by name, and adds your own.
    With `soft_placement`, an operator whose device is missing runs on the target's. With `debug`,
    a NaN in a result raises a FloatingPointError that names the operator that made it.

    The first shapes get fixed code, and axes that then change become sizes. With `dynamic=True`
    all axes are sizes at once, and with False each shape is compiled apart.
    """
    options = Options(target, log, chosen(passes), soft_placement, debug, checked_dynamic(dynamic))
    names = [static] if isinstance(static, str) else static
    if not isinstance(names, list | tuple | set) or not all(isinstance(x, str) for x in names):
        raise Error(f"static is {static!r}. Give the name of an argument, or a list of names.")
    if function is None:
        return lambda function: Jitted(function, names, options)
    if not callable(function):
        raise TypeError(f"jit takes a function, got {type(function).__name__}")
    return Jitted(function, names, options)
