"""What the transformations share: their nested arguments and results, and how they are called."""

import copy
import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tensorsched import pickling
from tensorsched.errors import ComputeError
from tensorsched.frontends.entries import Entries, Signature
from tensorsched.frontends.jit import Jitted, _named_like
from tensorsched.frontends.numpy.notes import notes
from tensorsched.frontends.numpy.numbers import COMPUTED
from tensorsched.frontends.numpy.variables import Variable, is_weak, variable
from tensorsched.frontends.outer_state import warn_the_caller
from tensorsched.frontends.specialization import Specialization
from tensorsched.frontends.transforms.closures import OuterValues
from tensorsched.frontends.trees import Deferred, container, is_container, items_of
from tensorsched.graph.compiled import Options
from tensorsched.graph.passes import chosen
from tensorsched.ir import make
from tensorsched.ir.expr import Read
from tensorsched.language.definition import Array, Definition
from tensorsched.language.sizes import Size, for_users
from tensorsched.language.tensor import Tensor, constant, traced_as
from tensorsched.language.value import Value
from tensorsched.transforms.stages import axes_for, finished, mapped

_NUMERIC = Tensor, np.ndarray, np.generic, int, float, Size, Deferred


def leaves_in(value: Any) -> list[Any]:
    return (
        [x for each in items_of(value) for x in leaves_in(each)] if is_container(value) else [value]
    )


def with_leaves(like: Any, take: Callable[[Any], Any]) -> Any:
    """Containers of the same form, with what `take` gives for each leaf in turn."""
    if not is_container(like):
        return take(like)
    keys = tuple(like) if isinstance(like, dict) else None
    return container(type(like), keys, [with_leaves(each, take) for each in items_of(like)])


def is_bare(value: Any) -> bool:
    """Whether it holds tensors or elements that no jitted function is tracing."""
    return not traced_as.get() and any(isinstance(x, Tensor | Value) for x in leaves_in(value))


def require_function(function: object, name: str) -> None:
    if not callable(function):
        raise TypeError(f"{name} takes a function, got {type(function).__name__}")


def own_copy(array: Array) -> Tensor:
    """A copy that can be told apart from the array. It costs nothing, since passes remove it."""
    axes = axes_for(array.shape)
    (new,) = finished(Definition(array.name, axes, (Read(array, axes),)))
    if traced_as.get():
        notes.get().repeated.add(new)
    return Tensor(new)


def as_tensor(leaf: Any) -> Tensor:
    if traced_as.get():
        return variable(leaf)
    return leaf if isinstance(leaf, Tensor) else constant(leaf)


class Tree:
    """Nested containers, and the `arrays` in them as they are now, before any later write.

    With a `role`, which names the value in errors, each leaf must be an array or None.
    """

    def __init__(self, value: Any, role: str = "") -> None:
        self.value = with_leaves(value, lambda x: as_tensor(x) if isinstance(x, _NUMERIC) else x)
        self._given, leaves = value, leaves_in(self.value)
        for each in leaves:
            if isinstance(each, Value) or (
                role and each is not None and not isinstance(each, Tensor)
            ):
                what = "one element" if isinstance(each, Value) else f"a {type(each).__name__}"
                raise ComputeError(
                    f"{role or 'the argument'} must be whole arrays or tensors, perhaps in tuples, "
                    f"lists and dicts, and it has {what}."
                )
        self.arrays = [each._array for each in leaves if isinstance(each, Tensor)]
        self.is_one_array = isinstance(self.value, Tensor)

    def __str__(self) -> str:
        return str(with_leaves(self.value, _Described)).replace("'", "")

    @staticmethod
    def copied(value: Any) -> Any:
        return with_leaves(value, copy.copy)

    def holding(self, arrays: Sequence[Array]) -> Any:
        """The same containers with other arrays. A Python float stays one, and so stays weak."""
        rest = iter(arrays)

        def take(given: Any) -> Any:
            return _like(given, next(rest)) if isinstance(given, _NUMERIC) else given

        return with_leaves(self._given, take)

    def mapped(self, change: Callable[[Array], Array], floats_only: bool = False) -> Any:
        """Constants and sizes stay as they are, and so do other types with `floats_only`."""
        rest = iter(self.arrays)

        def take(given: Any) -> Any:
            array = next(rest) if isinstance(given, _NUMERIC) else None
            is_known = not isinstance(given, Tensor) and array and array.data is not None
            if array is None or is_known or isinstance(given, Size):
                return given
            return (
                given if floats_only and not array.dtype.is_float else _like(given, change(array))
            )

        return with_leaves(self._given, take)

    def matched(self, cotangent: Any) -> list[Array]:
        """The cotangent of each array, in that array's type."""

        def pairs(own: Any, other: Any) -> list[tuple[Any, Any]]:
            if not is_container(own):
                return [(own, other)] if isinstance(own, Tensor) else []
            is_dict = isinstance(own, dict)
            fits = is_container(other) and is_dict == isinstance(other, dict)
            if not fits or (own.keys() != other.keys() if is_dict else len(own) != len(other)):
                raise ComputeError(f"the cotangent must have the form of the result, {self}.")
            return [
                x
                for key in (own if is_dict else range(len(own)))
                for x in pairs(own[key], other[key])
            ]

        found = []
        for array, (_, given) in zip(self.arrays, pairs(self.value, cotangent), strict=True):
            if not array.dtype.is_float:  # Its cotangent is not looked at.
                found.append(array)
                continue
            if not isinstance(given, _NUMERIC) or as_tensor(given).shape != for_users(array.shape):
                raise ComputeError(
                    f"the cotangent of {_Described(Tensor(array))!r} is {_Described(given)!r}. "
                    "Give one of the same shape."
                )
            found.append(_converted(as_tensor(given)._array, array))
        return found


class _Described:
    def __init__(self, leaf: Any) -> None:
        self._leaf = leaf

    def __repr__(self) -> str:
        x = self._leaf
        return f"{x.dtype}{list(x.shape)}" if hasattr(x, "shape") else f"a {type(x).__name__}"


def _converted(cotangent: Array, like: Array) -> Array:
    axes = axes_for(like.shape)
    return mapped(cotangent.name, axes, make.cast(Read(cotangent, axes), like.dtype))


def _like(given: Any, array: Array) -> Tensor:
    new = Tensor(array)
    if isinstance(new, Variable) and not array.shape:
        if is_weak(given):
            new.kind, new.slot = getattr(given, "kind", type(given)), COMPUTED
        elif isinstance(given, np.ndarray) or getattr(given, "kind", None) is np.ndarray:
            new.as_array()
    return new


class _Wrapper:
    """A transformed function. The user's own gives it its name, and its frozen values."""

    def __init__(self, function: Callable[..., Any], run: Callable[..., Any]) -> None:
        functools.update_wrapper(self, function, updated=())
        self._run = run

    def __call__(self, /, *args: Any, **options: Any) -> Any:
        return self._run(*args, **options)


class Transformed(Jitted):
    """Called with arrays, it is a jitted function. Called with bare tensors, it declares others.

    A call is `run(function, *settings, *args, **kwargs)`. Unless the user has jitted `function`, it
    is traced again when a value that it takes from outside its arguments changes.
    """

    def __init__(
        self, run: Callable[..., Any], function: Callable[..., Any], *settings: Any
    ) -> None:
        self._recipe = run, function, *settings
        static, options = (), Options("cpu", None, chosen(None), False, False)
        if isinstance(function, Jitted):  # The inner function's options then serve the whole.
            static, options = function._static_names, function._options  # type: ignore[assignment]
        super().__init__(
            _Wrapper(function, functools.partial(run, function, *settings)), static, options
        )
        self._is_frozen: bool = is_frozen(function)
        self._outer: OuterValues | None = None
        self._has_warned = False

    def __reduce__(self) -> Any:
        if _named_like(self) is self:  # It decorates the function, whose name is now its own.
            return self.__qualname__  # type: ignore[attr-defined]
        return pickling.recipe(Transformed, *self._recipe)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if is_bare((args, kwargs)):
            return self._function(*args, **kwargs)
        return super().__call__(*args, **kwargs)

    def _signature(self, *given: Any) -> Signature:
        if self._outer and (name := self._outer.first_change()):
            self._entries, self._outer = Entries(), None
            if not self._has_warned:
                self._has_warned = True
                warn_the_caller(
                    f"{getattr(self, '__name__', 'the function')} is compiled again each time that "
                    f"{name} changes, since that is not among its arguments. Pass it as one."
                )
        return super()._signature(*given)

    def _new_entry(self, *given: Any) -> Specialization:
        entry = super()._new_entry(*given)
        self._outer = None if self._is_frozen else OuterValues(self._function)
        return entry


def is_frozen(function: object) -> bool:
    """Whether `ts.jit` has promised that its outer values stay as they were."""
    return isinstance(function, Jitted) and getattr(function, "_is_frozen", True)
