"""`sum`, `min`, `max`, `any` and `all` of a comprehension, as loops that can become regions."""

import functools
from collections.abc import Callable
from typing import Any

from tensorsched.frontends.numpy.notes import notes
from tensorsched.frontends.numpy.scopes import Slot
from tensorsched.frontends.python import control, effects
from tensorsched.frontends.python.accesses import load
from tensorsched.frontends.python.libraries import library_call
from tensorsched.frontends.python.loops import for_statement
from tensorsched.frontends.regions.branches import truth


def _no_names() -> None:
    """Its empty closure tells a loop that the body assigns no name."""


class Fold:
    """Converted code calls `over` for each `for` clause, and `add` for each element."""

    def __init__(self, function: Any, is_lazy: bool) -> None:
        self._function, self._is_lazy = function, is_lazy
        self._total: Any = {sum: 0, any: False, all: True}.get(function)
        self._slot = Slot(
            lambda: self._total, functools.partial(setattr, self, "_total"), "the total"
        )
        effects.own(self)

    def over(self, iterable: Any, body: Callable[[Any], None]) -> None:
        stops_early = self._is_lazy and self._function in (any, all)
        for_statement(
            iterable, body, self._goes_on if stops_early else None, _no_names, _no_names, False
        )

    def _goes_on(self) -> Any:
        return self._total if self._function is all else control.negation(self._total)

    def add(self, element: Any) -> None:
        function, total = self._function, load(self._total)
        if function is sum:
            total = total + element
        elif function in (any, all):
            total = truth(library_call(function, [total, element]))
        else:
            total = element if total is None else library_call(function, total, element)
        notes.get().scope.store((id(self),), self._slot, total)

    def result(self) -> Any:
        return self._function([]) if self._total is None else load(self._total)


class Collection:
    """Stands in for a fold where the name, such as `sum`, is not the built-in's."""

    def __init__(self) -> None:
        self.items: list[Any] = effects.made([])

    def over(self, iterable: Any, body: Callable[[Any], None]) -> None:
        for_statement(iterable, body, None, _no_names, _no_names, False)

    def add(self, element: Any) -> None:
        library_call(self.items.append, element)
