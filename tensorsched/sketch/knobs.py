"""The choices that a sketch leaves to the tuner."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from typing import TypeVar

from tensorsched.errors import ScheduleError

Option = bool | int | str
_Kind = TypeVar("_Kind", bound=Option)


@dataclass(frozen=True)
class Knob:
    """One choice, and the `value` that was chosen. Options that are whole numbers are sorted."""

    name: str
    options: tuple[Option, ...]
    default: Option
    value: Option


class Knobs:
    """What a sketch calls to ask for a choice: `knob("rows", [4, 6, 8], default=6)`."""

    def __init__(self, choose: Callable[[Knob], Option] | None) -> None:
        self._choose = choose
        self._asked: dict[str, Knob] = {}

    def __call__(self, name: str, options: Iterable[_Kind], default: _Kind | None = None) -> _Kind:
        """Give one of `options`. Outside tuning that is `default`, or else the first."""
        listed = list(dict.fromkeys([*options, *([] if default is None else [default])]))
        kinds = {type(option) for option in listed}
        if not isinstance(name, str) or len(kinds) != 1 or not kinds <= {bool, int, str}:
            raise ScheduleError(
                f"knob {name!r} has the options {listed[:10]}. Give it a name, and one or more "
                "options that are all whole numbers, all strings or all bools."
            )
        if name in self._asked:
            raise ScheduleError(f"the sketch asks for knob {name!r} twice. Name each choice apart.")
        default = listed[0] if default is None else default
        if len(listed) == 1:
            return default
        knob = Knob(name, tuple(listed if str in kinds else sorted(listed)), default, default)
        value = listed[listed.index(self._choose(knob))] if self._choose else default  # type: ignore[arg-type]
        self._asked[name] = replace(knob, value=value)
        return value


def asked(knobs: Knobs) -> list[Knob]:
    return list(knobs._asked.values())
