"""Decides what a call in converted code runs, and lists the hooks that such code has."""

import functools
import sys
import types
from collections.abc import Callable
from typing import Any

from tensorsched.frontends.captures import is_library
from tensorsched.frontends.numpy.notes import notes
from tensorsched.frontends.python import accesses, control, effects, loops
from tensorsched.frontends.python.conversion import converted
from tensorsched.frontends.python.folds import Collection, Fold
from tensorsched.frontends.python.inspections import identical
from tensorsched.frontends.python.iterables import counted_call
from tensorsched.frontends.python.libraries import library_call
from tensorsched.frontends.python.sourceless import with_traced_makers
from tensorsched.frontends.regions import branches
from tensorsched.language.tensor import Tensor, traced_as


def called(function: Any, /, *args: Any, **options: Any) -> Any:
    """Call one of the user's functions. In a trace, its converted twin runs."""
    return callee(function)(*args, **options)


def callee(function: Any) -> Any:
    if not traced_as.get() or not notes.get().unrolling.converts:
        return function
    kind = type(function)
    if kind.__module__.startswith("tensorsched.frontends.") and hasattr(function, "__wrapped__"):
        return function  # What `jit` or `grad` gives has the user's names, but is no unknown code.
    if kind is functools.partial:
        return functools.partial(callee(function.func), *function.args, **function.keywords)
    if kind is types.MethodType and _is_the_users(function.__func__):
        return functools.partial(callee(function.__func__), function.__self__)
    if _is_the_users(function):
        twin = converted(function, _HOOKS)
        notes.get().unrolling.has_converted |= twin is not None
        return twin or functools.partial(_as_it_is, function)
    if _is_the_users(method := getattr(kind, "__call__", None)):  # noqa: B004
        return functools.partial(callee(method), function)
    if kind is type and function.__new__ is object.__new__ and _is_the_users(function.__init__):
        return functools.partial(_constructed, function)
    is_record = kind is type and issubclass(function, tuple | BaseException)
    return (
        function
        if is_record or not callable(function)
        else functools.partial(library_call, function)
    )


def _is_the_users(function: object) -> bool:
    is_python = type(function) is types.FunctionType
    return is_python and not is_library(function, notes.get().unrolling.package)


def _as_it_is(function: Any, /, *args: Any, **options: Any) -> Any:
    effects.refuse_if_speculative(f"{function.__name__} is called, which cannot be converted,")
    gathered = notes.get()
    gathered.unrolling.has_unconverted = True
    if gathered.unrolling.traces_makers:
        function = with_traced_makers(function, callee)
    result = function(*args, **options)
    return (
        effects.made(result) if isinstance(result, types.GeneratorType) else accesses.load(result)
    )


def _constructed(kind: Any, /, *args: Any, **options: Any) -> Any:
    """A dataclass's `__init__` has no source, but it changes only the new object."""
    effects.own(new := object.__new__(kind))
    (converted(kind.__init__, _HOOKS) or kind.__init__)(new, *args, **options)
    return new


def _attribute(owner: Any, name: str) -> Any:
    found = getattr(type(owner), name, None)
    if type(found) is property and traced_as.get() and _is_the_users(found.fget):
        return called(found.fget, owner)
    return accesses.load(getattr(owner, name))


class _UsersContainer:
    """Stands for an object whose `__getitem__` or `__setitem__` is the user's own code."""

    def __init__(self, owner: Any, plain: Any) -> None:
        vars(self).update(_ts_owner=owner, _ts_plain=plain)

    def __getitem__(self, key: Any) -> Any:
        return called(self._ts_owner.__getitem__, key)

    def __setitem__(self, key: Any, value: Any) -> None:
        called(self._ts_owner.__setitem__, key, value)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._ts_plain, name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self._ts_plain, name, value)

    def __delattr__(self, name: str) -> None:
        delattr(self._ts_plain, name)

    def __delitem__(self, key: Any) -> None:
        called(self._ts_owner.__delitem__, key)


def _indexed(stand_in: Any, owner: Any) -> Any:
    methods = (getattr(type(owner), name, None) for name in ("__getitem__", "__setitem__"))
    is_users = (
        traced_as.get() and not isinstance(owner, Tensor) and any(map(_is_the_users, methods))
    )
    return _UsersContainer(owner, stand_in(owner)) if is_users else stand_in(owner)


def _folded(function: Any, run: Callable[[Any], None], is_lazy: bool) -> Any:
    if any(function is each for each in (sum, min, max, any, all)):
        run(fold := Fold(function, is_lazy))
        return fold.result()
    run(collection := Collection())
    return called(function, effects.made(iter(collection.items)) if is_lazy else collection.items)


_HOOKS = types.SimpleNamespace(
    callee=callee,
    attribute=_attribute,
    folded=_folded,
    counting=lambda function: functools.partial(counted_call, function, callee(function)),
    load=accesses.load,
    source=functools.partial(_indexed, accesses.Source),
    target=functools.partial(_indexed, accesses.Target),
    identical=identical,
    entering=effects.entering,
    caught=sys.exception,
    changing=accesses.changing,
    made=effects.made,
    consumed=effects.consumed,
    assigning=effects.assigning,
    handling=effects.handling,
    truth=branches.truth,
    chosen=branches.chosen,
    if_statement=control.if_statement,
    both=control.both,
    either=control.either,
    negation=control.negation,
    chained=control.chained,
    raised=control.raised,
    shown=control.shown,
    for_statement=loops.for_statement,
    while_statement=loops.while_statement,
)
