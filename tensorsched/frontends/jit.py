"""`ts.jit`: a Python function, traced and compiled once for each signature."""

from __future__ import annotations

import functools
import inspect
import itertools
import os
import sys
import types
from collections.abc import Callable, Sequence
from typing import Any, overload
from weakref import WeakValueDictionary

from tensorsched import pickling, records
from tensorsched.caching import cached_property
from tensorsched.errors import Error
from tensorsched.forks import ProcessLock
from tensorsched.frontends import outer_state
from tensorsched.frontends.captures import Captures
from tensorsched.frontends.numpy.tracing import Trace, trace, tracing
from tensorsched.frontends.randomness import traced_without_noise
from tensorsched.frontends.specialization import Specialization
from tensorsched.frontends.statics import RecentStatics, Static
from tensorsched.frontends.trees import Form, form_of, forms_of
from tensorsched.graph.compiled import Compiled, Options
from tensorsched.graph.devices import ANYWHERE, DeviceSpec, requested
from tensorsched.graph.passes import Switches, chosen
from tensorsched.language.tensor import traced_as

# The forms of the positional arguments and then of the others, the names of those, and the device
# that a scope around the call asks for.
Signature = tuple[tuple[Form, ...], tuple[str, ...], DeviceSpec | None]
Function = Callable[..., Any]
# Past this many, a function's least recently used code is unloaded. It stays on disk.
_MOST_SIGNATURES = 64
_OWN_NAME = "._by_own_name"

_clock = itertools.count()
# A lock lives as long as any thread is tracing that function for that signature.
_tracing_locks: WeakValueDictionary[tuple[int, Signature], ProcessLock] = WeakValueDictionary()
_finding_lock = ProcessLock()


class Jitted:
    """Called like the function that it wraps."""

    def __init__(self, function: Function, static: Sequence[str], options: Options) -> None:
        functools.update_wrapper(self, function, updated=())
        self._function, self._options, self._static_names = function, options, tuple(static)
        self._names = _positional_names(function, static)
        self._static = {*static, *(n for n, name in enumerate(self._names) if name in static)}
        self._entries: dict[Signature, Specialization] = {}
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
        """What a call with arguments like these runs. Nothing is run."""
        return self._prepared(args, kwargs)[0]

    def export(self, folder: str | os.PathLike[str], /, *args: Any, **kwargs: Any) -> None:
        """Write what a call with arguments like these runs, for `ts.load` and for C."""
        self.graph(*args, **kwargs).export(folder)

    def _prepared(self, args: Sequence[Any], kwargs: dict[str, Any]) -> tuple[Compiled, list[Any]]:
        """The graph for these arguments, and the array for each of its inputs."""
        arrays: list[Any] = []
        return self._entry(self._signature(args, kwargs, arrays)).compiled, arrays

    def _take_records_from(self, log: records.Log) -> None:
        self._options = self._options._replace(log=log)
        self._entries = {}

    def _signature(
        self, args: Sequence[Any], kwargs: dict[str, Any], arrays: list[Any]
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
        entries = self._entries
        if (entry := entries.get(signature)) is None:
            # Threads that need one signature share one trace. Those that need others do not wait.
            with _finding_lock.held():
                lock = _tracing_locks.setdefault((id(self), signature), ProcessLock())
            with lock.held():
                if (entry := entries.get(signature)) is None:
                    entry = entries[signature] = self._new_entry(signature)
            by_age = sorted(entries.copy().items(), key=lambda item: item[1].last_use)
            for old, _ in by_age[:-_MOST_SIGNATURES]:
                entries.pop(old, None)
        entry.last_use = next(_clock)
        return entry

    def _new_entry(self, signature: Signature) -> Specialization:
        forms, keywords, _ = signature
        count = len(forms) - len(keywords)
        names = [*self._names[:count], *(f"args.{n}" for n in range(len(self._names), count))]
        names += keywords

        def function(*values: object) -> object:
            named = dict(zip(keywords, values[count:], strict=True))
            return self._function(*values[:count], **named)

        def trace_once() -> Trace:
            with tracing():
                return trace(function, forms, names)

        pairs = zip(names, forms, strict=True)
        statics = {name: form[1] for name, form in pairs if isinstance(form[1], Static)}
        before = Captures(self._function, statics)
        frozen = before.digests()
        label = getattr(self, "__name__", "the function")
        earlier = [each.frozen for each in self._entries.copy().values()]
        outer_state.warn_of_changes(label, frozen, earlier)
        try:
            traced = traced_without_noise(trace_once, before, label)
        finally:
            outer_state.refuse_traced_stores(before, after := Captures(self._function, statics))
        outer_state.warn_of_writes(label, before, after)
        # What the function changes by itself must not be reported again at its next trace.
        frozen = {x: digest for x, digest in frozen.items() if after.is_as_in(before, x)}
        with tracing():  # A user's pass may use NumPy's functions on tensors too.
            compiled = Compiled(traced.graph, self._options)
        return Specialization(forms, traced, compiled, frozen, next(_clock))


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
) -> Any:
    """Compile a function of NumPy arrays, once for each signature that it is called with.

    The arguments that `static` names are part of the program, and are not traced. `target` and
    `log` are as in `ts.build`. `passes` switches passes on or off by name, and adds your own.
    With `soft_placement`, an operator whose device is missing runs on the target's. With `debug`,
    a NaN in a result raises a FloatingPointError that names the operator that made it.
    """
    options = Options(target, log, chosen(passes), soft_placement, debug)
    names = [static] if isinstance(static, str) else static
    if not isinstance(names, list | tuple | set) or not all(isinstance(x, str) for x in names):
        raise Error(f"static is {static!r}. Give the name of an argument, or a list of names.")
    if function is None:
        return lambda function: Jitted(function, names, options)
    if not callable(function):
        raise TypeError(f"jit takes a function, got {type(function).__name__}")
    return Jitted(function, names, options)
