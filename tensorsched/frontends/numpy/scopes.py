"""The scopes of a trace: the whole function, and each body of a loop or a branch within it."""

from __future__ import annotations

import enum
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from tensorsched.ir.control import Step


class Slot(NamedTuple):
    """A name, an item or an attribute that a body may assign. `label` is for messages."""

    get: Callable[[], Any]
    set: Callable[[Any], None]
    label: str


def slot_for(value: Any, label: str = "the state") -> Slot:
    """One that has a place of its own."""
    cell = [value]
    return Slot(lambda: cell[0], lambda new: cell.__setitem__(0, new), label)


@dataclass(eq=False)
class Scope:
    """`steps` are in the order of the program. A number among them stands for a *stretch*: the
    operators that were declared between two other steps. The last step is always a stretch.

    A body is traced on trial, so it notes how to undo what it changes outside itself.
    """

    parent: Scope | None = None
    # Whether a loop around here would be unrolled if its body turned out to have a side effect.
    is_speculative: bool = False
    steps: list[Step] = field(default_factory=lambda: [0])
    is_closed: bool = False
    # The outer variables that it has written, by their ids, each with its earlier state.
    saved: dict[int, tuple[Any, Any]] = field(default_factory=dict)
    # The items and attributes of outer objects that it has assigned, each with its earlier value.
    stores: dict[Hashable, tuple[Slot, Any]] = field(default_factory=dict)
    # The Python objects that were made in it, by their ids. Changing those is no side effect.
    objects: dict[int, object] = field(default_factory=dict)
    # What has been worked out from data already, such as the size that a scalar gives.
    memo: dict[Hashable, Any] = field(default_factory=dict)

    def outwards(self) -> Iterator[Scope]:
        scope: Scope | None = self
        while scope:
            yield scope
            scope = scope.parent

    def recall(self, key: Hashable) -> Any:
        return next((each.memo[key] for each in self.outwards() if key in each.memo), None)

    def store(self, key: Any, slot: Slot, value: object) -> None:
        """`key` is a tuple that starts with the id of the object whose part the slot is."""
        if self.parent and key[0] not in self.objects:
            self.stores.setdefault(key, (slot, slot.get()))
        slot.set(value)

    def undo(self) -> None:
        self.is_closed = True
        for variable, state in self.saved.values():
            variable.restore(state)
        for slot, value in self.stores.values():
            slot.set(value)


class Verdict(enum.Enum):
    """Why a loop was unrolled, which spares it the trial when it is reached again."""

    SHORT, CONSTANT, FAILED = enum.auto(), enum.auto(), enum.auto()


@dataclass
class Unrolling:
    """How one trace treats Python's loops, and what it has seen of them so far."""

    converts: bool = True
    speculates: bool = True  # whether a loop that could be unrolled may become a region
    package: str = ""  # the traced function's, which is converted even if it is installed
    traces_makers: bool = False  # whether `np.zeros` and its kin give traced arrays at once
    has_spoiled: bool = False
    has_converted: bool = False
    has_unconverted: bool = False
    verdicts: dict[int, Verdict] = field(default_factory=dict)  # by the id of a body's code
    reason: str = ""  # why the latest loop that failed its trial is unrolled
    handler: Scope | None = None  # that of the innermost `try` around here
    # While a loop on constants runs in NumPy: the operators at its start, and the most `work`.
    host_run: tuple[int, int] | None = None
    work: int = 0  # Python's own steps
    trips: int = 0  # those that were written out
    saved_trips: int = 0  # those of the regions that could have been unrolled
    loops: int = 0  # regions
    wide_ints: int = 0  # how often an int that Python would know may have passed 64 bits
    matrices: int = 0  # how often a traced index has picked a matrix from a constant
