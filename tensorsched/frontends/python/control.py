"""The hooks for `if`, for the operators that stand for one, and for `raise`."""

import contextlib
import types
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from tensorsched.errors import ComputeError
from tensorsched.frontends.numpy import ufuncs
from tensorsched.frontends.numpy.notes import current_place, notes
from tensorsched.frontends.numpy.python_numbers import as_python_number
from tensorsched.frontends.numpy.scopes import Slot
from tensorsched.frontends.numpy.variables import Variable
from tensorsched.frontends.python.accesses import is_traced
from tensorsched.frontends.regions.branches import RAISED_AT, branch, chosen, truth
from tensorsched.frontends.regions.leaves import Missing
from tensorsched.language.local_sizes import negated
from tensorsched.language.sizes import Size


def slots_of(names: Any) -> list[Slot]:
    """For the names in the closure of the function `names`."""
    pairs = zip(names.__code__.co_freevars, names.__closure__ or (), strict=True)
    return [
        _slot(cell, "the result" if name.startswith("retval_") else name) for name, cell in pairs
    ]


def _slot(cell: types.CellType, name: str) -> Slot:
    def get() -> Any:
        try:
            return cell.cell_contents
        except ValueError:
            return Missing(UnboundLocalError(f"the local variable {name!r} has no value here"))

    return Slot(get, lambda value: setattr(cell, "cell_contents", value), name)


@contextlib.contextmanager
def restored(slots: list[Slot]) -> Iterator[None]:
    values = [slot.get() for slot in slots]
    try:
        yield
    finally:
        for slot, value in zip(slots, values, strict=True):
            slot.set(value)


def forget(slots: list[Slot]) -> None:
    """These names seem dead after a region. If one is read after all, it must not be stale."""
    for slot in slots:
        text = f"{slot.label} is read after the loop or the branch at {current_place()}, which has "
        slot.set(Missing(ComputeError(text + "not kept it. Assign it again, or pass it on.")))


def if_statement(
    test: Any, then: Callable[[], None], otherwise: Callable[[], None], live: Any, dead: Any
) -> None:
    if type(test) is bool:
        (then if test else otherwise)()
        return
    others = slots_of(dead)
    branch(test, [restored(others)(side) for side in (then, otherwise)], slots_of(live))
    forget(others)


def both(first: Any, second: Callable[[], Any]) -> Any:
    test = truth(first)
    return chosen(test, second, lambda: False if test is first else first)


def either(first: Any, second: Callable[[], Any]) -> Any:
    test = truth(first)
    return chosen(test, lambda: True if test is first else first, second)


def negation(test: Any) -> Any:
    if type(test) is bool:
        return not test
    if isinstance(test, Variable):
        return as_python_number(ufuncs.call(np.invert, test), bool)
    return Size(negated(test._expr), weak=True)


def chained(left: Any, compare: Any, right: Callable[[], Any], *rest: Any) -> Any:
    """`a < b < c`, as `a`, and then a comparison and its right side for each link."""
    middle = right()
    result = compare(left, middle)
    return both(result, lambda: chained(middle, *rest)) if rest else result


def raised(error: Any) -> Any:
    """Marks what a `raise` statement raises. Under a traced condition, a call raises it."""
    gathered = notes.get()
    error = error() if isinstance(error, type) else error
    if gathered.scope.parent and isinstance(error, Exception):
        if gathered.unrolling.handler not in (None, gathered.scope):
            raise ComputeError(
                "whether this raises is not known until the call, so no `except` can catch it. "
                "Test the condition with `if`, or move the `try` outside the jitted function."
            )
        setattr(error, RAISED_AT, current_place())
    return error


class _Unknown(str):
    __slots__ = ()

    def __format__(self, specification: str) -> str:
        return str(self)


def shown(value: Any, text: str) -> Any:
    """The message of an error that a call raises is fixed, so it names what it cannot show."""
    return _Unknown(f"{{{text}}}") if notes.get().scope.parent and is_traced(value) else value
