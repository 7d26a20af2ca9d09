"""An attribute that is computed on first use, with no lock.

Python 3.11's `functools.cached_property` holds one lock for all instances of a class. One thread's
compilation would then stall every other thread, and a child forked meanwhile would wait for ever.
"""

from collections.abc import Callable
from typing import Any, Generic, TypeVar

_Value = TypeVar("_Value")


class cached_property(Generic[_Value]):
    """Threads that race may each compute the value. All of them get the one stored first."""

    def __init__(self, compute: Callable[[Any], _Value]) -> None:
        self._compute, self.__doc__ = compute, compute.__doc__

    def __get__(self, instance: object, owner: object = None) -> _Value:
        if instance is None:
            return self  # type: ignore[return-value]
        name, value = self._compute.__name__, self._compute(instance)
        if getattr(type(instance), name) is not self:
            return value  # An override asks through `super()`, and will store its own value.
        stored: _Value = vars(instance).setdefault(name, value)
        return stored
