"""`ts.jit`: a Python function, traced and compiled for the arguments that it is called with."""

from __future__ import annotations

import contextlib
import functools
import inspect
import itertools
import os
import sys
import types
from collections.abc import Callable, Mapping, Sequence
from typing import Any, overload

import numpy as np

from tensorsched import pickling, records
from tensorsched.caching import cached_property
from tensorsched.errors import ComputeError, Error
from tensorsched.frontends import outer_state
from tensorsched.frontends.captures import Captures, Digests
from tensorsched.frontends.declared_sizes import declared_sizes, sizes_by_place
from tensorsched.frontends.entries import Entries
from tensorsched.frontends.entries import Signature as Signature
from tensorsched.frontends.generalization import Names, Place
from tensorsched.frontends.numpy.tracing import Trace
from tensorsched.frontends.python.calls import called
from tensorsched.frontends.randomness import traced_without_noise
from tensorsched.frontends.specialization import Specialization
from tensorsched.frontends.statics import RecentStatics, Static
from tensorsched.frontends.tracer import Tracer
from tensorsched.frontends.trees import Examples, form_of, forms_of
from tensorsched.graph.compiled import Compiled, Options
from tensorsched.graph.devices import ANYWHERE, requested
from tensorsched.graph.passes import Switches, chosen
from tensorsched.ir.expr import SizeVar
from tensorsched.language.tensor import traced_as

Function = Callable[..., Any]
_OWN_NAME = "._by_own_name"

_clock = itertools.count()


class Jitted:
    """Called like the function that it wraps."""

    def __init__(self, function: Function, static: Sequence[str], options: Options) -> None:
        functools.update_wrapper(self, function, updated=())
        self._function, self._options, self._static_names = function, options, tuple(static)
        dynamic = [each.argument for each in options.declared_sizes]
        self._names = _positional_names(function, static=static, dynamic=dynamic)
        self._static = {*static, *(n for n, name in enumerate(self._names) if name in static)}
        self._needed_ints: set[Any] = set()  # the arguments whose numbers Python turned out to need
        self._entries = Entries()
        self._statics = RecentStatics()

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if traced_as.get():  # Inside another traced function, this one is part of that graph.
            return called(self._function, *args, **kwargs)
        arrays: list[Any] = []
        try:
            entry = self._entry(self._signature(args, kwargs, arrays))
        except ComputeError:
            if not self._finds_needed_ints(args, kwargs):
                raise
            entry = self._entry(self._signature(args, kwargs, arrays := []))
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
        try:
            signature = self._signature(args, kwargs, arrays := Examples(), True)
            return self._exact_entry(signature).compiled, arrays
        except ComputeError:
            if not self._finds_needed_ints(args, kwargs):
                raise
        return self._prepared(args, kwargs)

    def _finds_needed_ints(self, args: Sequence[Any], kwargs: dict[str, Any]) -> bool:
        """After a refusal, makes as few int arguments static as let the function be traced."""
        given = dict((*enumerate(args), *kwargs.items()))
        ints = {
            key
            for key, x in given.items()
            if isinstance(x, int | np.integer) and type(x) is not bool
        }

        def is_enough(static: set[Any]) -> bool:
            signature = self._signature_with(self._static | static, args, kwargs, Examples())
            with contextlib.suppress(Exception):
                return bool(self._tracer(signature, {}).trace(""))
            return False

        if ints <= self._static | self._needed_ints or not is_enough(ints):
            return False
        for key in sorted(ints - self._static - self._needed_ints, key=str):
            if len(ints - self._static - self._needed_ints) > 1 and is_enough(ints - {key}):
                ints.remove(key)
        self._needed_ints |= ints
        return True

    def _take_records_from(self, log: records.Log) -> None:
        self._options = self._options._replace(log=log)
        self._entries = Entries()

    def _signature(
        self, args: Sequence[Any], kwargs: dict[str, Any], arrays: list[Any], is_exact: bool = False
    ) -> Signature:
        static = self._static
        if self._needed_ints:
            given = (*enumerate(args), *kwargs.items())
            static = static | {
                key
                for key, x in given
                if key in self._needed_ints and isinstance(x, int | np.integer)
            }
        return self._signature_with(static, args, kwargs, arrays)

    def _signature_with(
        self, static: set[Any], args: Sequence[Any], kwargs: dict[str, Any], arrays: list[Any]
    ) -> Signature:
        scope = None if requested.get() is ANYWHERE else requested.get()  # None hashes faster
        if not kwargs and not static:
            return forms_of(args, arrays), (), scope
        forms = [
            (None, self._statics.of(value), None) if key in static else form_of(value, arrays)
            for key, value in (*enumerate(args), *kwargs.items())
        ]
        return tuple(forms), tuple(kwargs), scope

    def _entry(self, signature: Signature) -> Specialization:
        entry = self._entries.recent.get(signature) or self._entries.serving(signature, self)
        entry.last_use = next(_clock)
        return entry

    def _exact_entry(self, signature: Signature) -> Specialization:
        return self._entries.exact(signature, self)

    def _axis_names(self, signature: Signature) -> Names:
        return {}

    def _declared_sizes(self, signature: Signature) -> Mapping[Place, SizeVar]:
        names = self._argument_names(signature)
        return sizes_by_place(self._options.declared_sizes, names, signature[0])

    def _argument_names(self, signature: Signature) -> list[str]:
        forms, keywords, _ = signature
        count = len(forms) - len(keywords)
        unnamed = (f"args.{n}" for n in range(len(self._names), count))
        return [*self._names[:count], *unnamed, *keywords]

    def _captures(self, signature: Signature) -> Captures:
        pairs = zip(self._argument_names(signature), signature[0], strict=True)
        statics = {name: form[1] for name, form in pairs if isinstance(form[1], Static)}
        return Captures(self._function, statics)

    def _glance(self, signature: Signature) -> Digests:
        return self._captures(signature).digests(at_a_glance=True)

    def _tracer(self, signature: Signature, example: Mapping[SizeVar, int]) -> Tracer:
        (forms, keywords, _), names = signature, self._argument_names(signature)
        return Tracer(self._function, forms, names, keywords, example, self._options)

    def _new_entry(
        self, signature: Signature, example: Mapping[SizeVar, int] | None = None
    ) -> Specialization:
        """`example` has a value for each size in the signature."""
        tracer = self._tracer(signature, example or {})
        before = self._captures(signature)
        frozen, glance = before.digests(), before.digests(at_a_glance=True)
        label = getattr(self, "__name__", "the function")
        earlier = [each.frozen for each in self._entries.loaded()]
        outer_state.warn_of_changes(label, frozen, earlier)

        def traced(must_unroll: str) -> Trace:
            try:
                return traced_without_noise(lambda: tracer.trace(must_unroll), before, label)
            finally:
                outer_state.refuse_traced_stores(before, self._captures(signature))

        trace, compiled = tracer.compiled(traced)
        outer_state.warn_of_writes(label, before, after := self._captures(signature))
        # What the function changes by itself must not be reported again at its next trace.
        frozen = {x: digest for x, digest in frozen.items() if after.is_as_in(before, x)}
        glance = {x: digest for x, digest in glance.items() if x in frozen}
        return Specialization(signature[0], trace, compiled, frozen, glance, next(_clock))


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


def _positional_names(function: Function, **options: Sequence[str]) -> list[str]:
    """Each of the `options` names some of the arguments, which must exist."""
    try:
        parameters = [*inspect.signature(function).parameters.values()]
    except ValueError:  # A built-in may not tell.
        parameters = []
    known = [each.name for each in parameters]
    if not any(each.kind is each.VAR_KEYWORD for each in parameters):
        for option, names in options.items():
            for name in set(names) - set(known):
                raise Error(f"{option} names {name!r}, which is not among: {', '.join(known)}.")
    return [each.name for each in parameters if each.kind <= each.POSITIONAL_OR_KEYWORD]


def checked_dynamic(dynamic: object) -> bool | None:
    if dynamic is not None and not isinstance(dynamic, bool):
        raise Error(f"dynamic is {dynamic!r}. Give True, False or None, or to ts.jit a dict.")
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
    dynamic: bool | Mapping[str, Mapping[int, Any]] | None = None,
) -> Any:
    """Compile a function of NumPy arrays when it is called.

    The arguments that `static` names are part of the program, and are not traced. `target` and
    `log` are as in `ts.build`. `passes` switches passes on or off by name, and adds your own.
    With `soft_placement`, an operator whose device is missing runs on the target's. With `debug`,
    a NaN in a result raises a FloatingPointError that names the operator that made it.

    The first shapes get fixed code, and axes that then change become sizes. With `dynamic=True`
    all axes are sizes at once, and with False each shape is compiled apart. A dict such as
    `{"x": {0: ts.size("n")}}` names the axes that are sizes from the first call on.
    """
    options = Options(target, log, chosen(passes), soft_placement, debug)
    if isinstance(dynamic, Mapping):
        options = options._replace(declared_sizes=declared_sizes(dynamic))
    else:
        options = options._replace(dynamic=checked_dynamic(dynamic))
    names = [static] if isinstance(static, str) else static
    if not isinstance(names, list | tuple | set) or not all(isinstance(x, str) for x in names):
        raise Error(f"static is {static!r}. Give the name of an argument, or a list of names.")
    if function is None:
        return lambda function: Jitted(function, names, options)
    if not callable(function):
        raise TypeError(f"jit takes a function, got {type(function).__name__}")
    return Jitted(function, names, options)
