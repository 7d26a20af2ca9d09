"""`sum`, `min`, `max`, `any` and `all` of a comprehension, as loops that can become regions."""

import functools
from collections.abc import Callable
from typing import Any, NoReturn

from tensorsched.frontends.numpy.notes import notes
from tensorsched.frontends.numpy.scopes import slot_for
from tensorsched.frontends.python import control, effects
from tensorsched.frontends.python.accesses import load
from tensorsched.frontends.python.libraries import library_call
from tensorsched.frontends.python.loops import for_statement
from tensorsched.frontends.regions.branches import chosen, truth
from tensorsched.frontends.regions.leaves import Missing

_STARTS: dict[Any, Any] = {sum: 0, any: False, all: True}


def _no_names() -> None:
    """Its empty closure tells a loop that the body assigns no name."""


class Fold:
    """Converted code calls `over` for each `for` clause, and `add` for each element."""

    def __init__(self, function: Any, is_lazy: bool) -> None:
        self._function, self._is_lazy = function, is_lazy
        self._total = slot_for(_STARTS.get(function, Missing(NameError())), "the total")
        self._has_any = slot_for(function in _STARTS)
        effects.own(self)

    def over(self, iterable: Any, body: Callable[[Any], None]) -> None:
        stops_early = self._is_lazy and self._function in (any, all)
        for_statement(
            iterable, body, self._goes_on if stops_early else None, _no_names, _no_names, False
        )

    def _goes_on(self) -> Any:
        return self._total.get() if self._function is all else control.negation(self._total.get())

    def add(self, element: Any) -> None:
        function, before = self._function, self._total.get
        if function is sum:
            total = load(before()) + element
        elif function in (any, all):
            total = truth(library_call(function, [before(), element]))
        else:
            better = functools.partial(library_call, function)
            total = chosen(
                self._has_any.get(), lambda: better(load(before()), element), lambda: element
            )
        for n, (slot, value) in enumerate([(self._total, total), (self._has_any, True)]):
            notes.get().scope.store((id(self), n), slot, value)

    def result(self) -> Any:
        def refuse() -> NoReturn:
            raise control.raised(ValueError(f"{self._function.__name__}() of no elements"))

        return chosen(self._has_any.get(), lambda: load(self._total.get()), refuse)


class Collection:
    """Stands in for a fold where the name, such as `sum`, is not the built-in's."""

    def __init__(self) -> None:
        self.items: list[Any] = effects.made([])

    def over(self, iterable: Any, body: Callable[[Any], None]) -> None:
        for_statement(iterable, body, None, _no_names, _no_names, False)

    def add(self, element: Any) -> None:
        library_call(self.items.append, element)
