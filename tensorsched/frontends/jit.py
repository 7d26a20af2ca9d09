"""`ts.jit`: a Python function, traced and compiled once for each signature."""

from __future__ import annotations

import functools
import inspect
import os
import types
from collections.abc import Callable, Sequence
from typing import Any, overload

import numpy as np

from tensorsched import records
from tensorsched.caching import cached_property
from tensorsched.errors import Error
from tensorsched.frontends.numpy.tracing import Trace, trace, tracing
from tensorsched.frontends.trees import Form, assembled, form_of, forms_of, static_form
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


class Jitted:
    """Called like the function that it wraps."""

    def __init__(self, function: Function, static: Sequence[str], options: Options) -> None:
        functools.update_wrapper(self, function, updated=())
        self._function, self._options = function, options
        self._names = _positional_names(function, static)
        self._static = {*static, *(n for n, name in enumerate(self._names) if name in static)}
        self._entry = functools.lru_cache(_MOST_SIGNATURES)(self._new_entry)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if traced_as.get():  # Inside another traced function, this one is part of that graph.
            return self._function(*args, **kwargs)
        arrays: list[Any] = []
        return self._entry(self._signature(args, kwargs, arrays)).call(*arrays)

    def __get__(self, instance: object, owner: object = None) -> Any:
        return self if instance is None else types.MethodType(self, instance)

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
        self._entry.cache_clear()

    def _signature(
        self, args: Sequence[Any], kwargs: dict[str, Any], arrays: list[Any]
    ) -> Signature:
        scope = None if requested.get() is ANYWHERE else requested.get()  # None hashes faster
        if not kwargs and not self._static:
            return forms_of(args, arrays), (), scope
        forms = [
            static_form(value) if key in self._static else form_of(value, arrays)
            for key, value in (*enumerate(args), *kwargs.items())
        ]
        return tuple(forms), tuple(kwargs), scope

    def _new_entry(self, signature: Signature) -> _Entry:
        forms, keywords, _ = signature
        count = len(forms) - len(keywords)
        names = [*self._names[:count], *(f"args.{n}" for n in range(len(self._names), count))]

        def function(*values: object) -> object:
            named = dict(zip(keywords, values[count:], strict=True))
            return self._function(*values[:count], **named)

        with tracing():  # which users' passes need too
            traced = trace(function, forms, [*names, *keywords])
            return _Entry(traced, Compiled(traced.graph, self._options))


class _Entry:
    """One signature's graph, and the way from its outputs to what the function returns."""

    def __init__(self, traced: Trace, compiled: Compiled) -> None:
        self._result, self._changed, self.compiled = traced.result, traced.changed, compiled

    @cached_property
    def call(self) -> Function:
        run, result, changed = self.compiled._run, self._result, self._changed
        if result[0] is np.ndarray and not changed:
            return lambda *arrays: run(*arrays)[0]
        if result[0] is tuple and not changed and all(x[0] is np.ndarray for x in result[2]):
            return run if result[2] else lambda *arrays: ()

        def call(*arrays: Any) -> Any:
            for n in changed:
                _refuse_shared(arrays, n)
            take = iter(run(*arrays)).__next__
            for n in changed:
                arrays[n][...] = take()
            return assembled(result, take)

        return call


def _refuse_shared(arrays: Sequence[Any], changed: int) -> None:
    own = arrays[changed]
    if not own.flags.writeable:
        raise ValueError("the function changes an argument in place that is read-only")
    for n, other in enumerate(arrays):
        if n != changed and np.may_share_memory(own, other) and np.shares_memory(own, other):
            raise ValueError(
                "the function changes an argument in place that shares memory with another. "
                "Pass a copy"
            )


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
