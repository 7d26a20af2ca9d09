"""Tells the user when a jitted function depends on changing state outside its arguments.

A function's Python runs only while it is traced. So what it reads from outside is frozen, and what
it writes there is written once, and not at each call.
"""

import inspect
import traceback
import warnings
from collections.abc import Iterable

from tensorsched.errors import ComputeError
from tensorsched.frontends.captures import NUMERIC, Captures, Digests, Place
from tensorsched.frontends.numpy.notes import users_line
from tensorsched.language import Tensor

_MOST_NAMES_SHOWN = 5
_KEEP_IN_ARGUMENTS = "Return the new value, or keep it in a dict or a list that is an argument."


def warn_of_changes(name: str, now: Digests, earlier: Iterable[Digests]) -> None:
    """`earlier` has what the function's other traces froze, the oldest first."""
    latest = {place: digest for each in earlier for place, digest in each.items()}
    if changed := [place for place in now if latest.get(place, now[place]) != now[place]]:
        warn_the_caller(
            f"{_listed(changed)} changed since {name} was last traced. What a jitted function "
            "takes from outside its arguments is frozen when it is traced, so this shape takes the "
            "new values and earlier ones may keep the old. Pass what changes as an argument, or "
            "call ts.jit again."
        )


def refuse_traced_stores(before: Captures, after: Captures) -> None:
    """A traced value in the place of a number or an array is state that no call would update."""
    lost = [before.found[x] for x in _stored(before, after) if x in before.found]
    lost = [each for each in lost if isinstance(each.value, NUMERIC)]
    for _, value, put_back, _ in lost:
        if put_back:
            put_back(value)
    if lost:
        raise ComputeError(
            f"the function stores a traced value in {lost[0].place.text}, which is outside its "
            f"arguments, so no call would change it. {_KEEP_IN_ARGUMENTS}"
        )


def warn_of_writes(name: str, before: Captures, after: Captures) -> None:
    """Of a traced value that is left outside, and of a value that the trace changed and uses.

    A value that is read only to be written again, such as a count of traces, does no harm.
    """
    steps = [
        place
        for place in _replaced(before, after)
        if place in before.found
        and isinstance(before.found[place].value, int | float)
        and before.found[place].value != after.found[place].value
        and before.surplus_reads[place.text.rpartition(".")[2]] > 0
    ]
    if places := [*_stored(before, after), *steps]:
        warn_the_caller(
            f"{name} writes to {_listed(places)}, outside its arguments. That happens while it is "
            f"traced, and in no later call. {_KEEP_IN_ARGUMENTS}"
        )


def _replaced(before: Captures, after: Captures) -> list[Place]:
    return [
        place
        for place, found in after.found.items()
        if place not in before.found or before.found[place].value is not found.value
    ]


def _stored(before: Captures, after: Captures) -> list[Place]:
    return [x for x in _replaced(before, after) if isinstance(after.found[x].value, Tensor)]


def _listed(places: list[Place]) -> str:
    return ", ".join(place.text for place in places[:_MOST_NAMES_SHOWN])


def warn_the_caller(message: str) -> None:
    """The warning stands at the user's line that called the function."""
    frames = enumerate(traceback.walk_stack(inspect.currentframe()), start=1)
    depth = next((depth for depth, frame in frames if users_line([frame])), 1)
    warnings.warn(message, RuntimeWarning, stacklevel=depth)
