"""The state that all rules share while they derive one schedule."""

from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeVar

from tensorsched.ir.expr import Buffer, Var
from tensorsched.language.definition import Definition
from tensorsched.schedule import Schedule, Stage
from tensorsched.sketch.knobs import Knobs, Option
from tensorsched.target import Target

_Kind = TypeVar("_Kind", bound=Option)


class Packing(NamedTuple):
    """How a constant is packed: along which of its axes, in panels how wide, by which layout.

    A narrow product's constants have several layouts, which follow from the width. It gives none,
    and the axis is its own.
    """

    axis: int
    width: int
    layout: Callable[..., Any] | None


@dataclass
class Context:
    """A schedule under construction. The rules refer to its stages by their numbers."""

    schedule: Schedule
    knobs: Knobs
    target: Target
    scheduled: set[int] = field(default_factory=set)  # stages that a rule has already taken
    stored_whole: set[int] = field(default_factory=set)  # those that no other stage may take in
    constant: set[Buffer] = field(default_factory=set)  # arrays that are known at build time
    # For a schedule with sizes, which the rules see with a number for each. `symbolic` has the axes
    # whose extents are such numbers, and `stretchy` those that may be much longer than they seem.
    # All versions share `packings`, so that each constant is held once: the first chooses them and
    # each other one `follows`. `version` tells their knobs apart.
    symbolic: set[Var] = field(default_factory=set)
    stretchy: set[Var] = field(default_factory=set)
    unsteady: set[int] = field(default_factory=set)  # stages that depend on a size in any way
    packings: dict[Buffer, Packing] | None = None
    follows: bool = False
    version: str = ""

    def __post_init__(self) -> None:
        self.state, self._asked = self.schedule._state, Counter[tuple[int, str]]()
        self.has_updates = any(plan.definition.update for plan in self.state.plans.values())
        self.constant.update(array for array in self.state.arrays if array.data is not None)
        for number in self.state.stages():
            definition = self.definition(number)
            is_steady = self.symbolic.isdisjoint(definition.variables)
            if self.state.is_written_in_place(number) or number in self.unsteady:
                continue
            if definition.inputs and self.constant.issuperset(definition.inputs) and is_steady:
                self.constant.update(definition.outputs)

    def packing_of(self, array: Buffer) -> Packing | None:
        """The packing that an earlier version chose, if any."""
        return self.packings.get(array) if self.packings and self.follows else None

    def inherit(self, new: int, old: Definition) -> None:
        """The axes of a stage that `rfactor` has made are symbolic as those of `old` were."""
        for kind in self.symbolic, self.stretchy:
            names = {axis.name for axis in old.variables if axis in kind}
            kind.update(x for x in self.definition(new).variables if x.name in names)

    def stage(self, number: int) -> Stage:
        return Stage(self.state, number)

    def definition(self, number: int) -> Definition:
        return self.state.plans[number].definition

    def producers(self, number: int) -> list[int]:
        """The distinct stages whose results this stage reads."""
        return list(dict.fromkeys(self.state.sources(self.state.plans[number])))

    def can_attach(self, number: int) -> bool:
        """Whether a stage may still be computed inside the loops of another.

        A stage that reads only constants is excluded: left alone, it runs once at build time.
        """
        is_fixed = number in self.scheduled or self.state.is_output(number)
        is_fixed = is_fixed or self.state.is_written_in_place(number)
        return not is_fixed and self.definition(number).outputs[0] not in self.constant

    def knob(self, number: int, name: str, options: Iterable[_Kind], default: _Kind) -> _Kind:
        """Ask for one of a stage's choices.

        The knob's name holds the stage's number and not its name or shape, so a choice that was
        tuned for one shape can be tried on another.
        """
        # A stage that runs at build time adds nothing to a call, so there is nothing to tune.
        if self.definition(number).outputs[0] in self.constant:
            return default
        # A stage that stays out of one consumer's loops may be asked again, for another's.
        self._asked[number, name] += 1
        again = "'" * (self._asked[number, name] - 1)
        return self.knobs(f"{self.version}{number}.{name}{again}", options, default)
