"""Small changes to a candidate's knobs, which lead from a good schedule to its neighbours."""

import random
from collections import defaultdict
from collections.abc import Callable, Sequence

from autotune.cost_model.knob_features import KnobName
from autotune.search.space import Candidate, Point, adjacent_options, is_ordered
from tensorsched.sketch import Knob, Option

# These are set by hand.
# A move within one stage changes 1, 2 or 3 of its knobs, with these relative odds.
CHANGED_KNOBS, CHANGED_KNOBS_ODDS = (1, 2, 3), (6, 3, 1)
# The odds of a move within one stage, of one in all like stages, and of one that borrows.
KIND_ODDS = 6, 2, 2
# The share of the steps that go to any option, and not to the next one.
LEAP_SHARE = 0.3


class Moves:
    """Draws moves from `parent`. Each stage gets a share of them in line with its weight.

    A move may borrow from one of the `others`, which joins gains that were found apart.
    """

    def __init__(
        self,
        parent: Candidate,
        others: Sequence[Candidate],
        weight_of: Callable[[int | None], float],
        rng: random.Random,
    ) -> None:
        self._parent, self._others, self._rng = parent, others, rng
        self._by_stage: dict[int | None, list[Knob]] = defaultdict(list)
        self._by_role: dict[str, list[Knob]] = defaultdict(list)
        for knob in parent.knobs:
            name = KnobName.of(knob.name)
            self._by_stage[name.stage].append(knob)
            self._by_role[name.role].append(knob)
        self._stages = list(self._by_stage.values())
        self._weights = list(map(weight_of, self._by_stage))

    def draw(self) -> Point:
        """The knobs that change, with their new values. It may be empty."""
        if not self._stages:
            return {}
        (kind,) = self._rng.choices(
            (self._in_stage, self._in_like_stages, self._borrowed), KIND_ODDS
        )
        return kind(self._rng.choices(self._stages, self._weights)[0])

    def _in_stage(self, knobs: Sequence[Knob]) -> Point:
        (count,) = self._rng.choices(CHANGED_KNOBS, CHANGED_KNOBS_ODDS)
        chosen = self._rng.sample(knobs, min(count, len(knobs)))
        return {knob.name: self._step(knob) for knob in chosen}

    def _in_like_stages(self, knobs: Sequence[Knob]) -> Point:
        """The same step for every knob of one role, as for all the levels of a pyramid."""
        model = self._rng.choice(knobs)
        option, move = self._step(model), dict[str, Option]()
        shift = model.options.index(option) - model.options.index(model.value)
        for knob in self._by_role[KnobName.of(model.name).role]:
            if is_ordered(knob) and is_ordered(model):
                place = knob.options.index(knob.value) + shift
                move[knob.name] = knob.options[min(max(place, 0), len(knob.options) - 1)]
            elif option in knob.options and knob.value == model.value:
                move[knob.name] = option
        return move

    def _borrowed(self, knobs: Sequence[Knob]) -> Point:
        """What another candidate has changed, in one stage or in all."""
        theirs, own = self._rng.choice(self._others).overrides, self._parent.values
        if self._rng.random() < 0.5:
            theirs = {knob.name: theirs.get(knob.name, knob.default) for knob in knobs}
        return {name: option for name, option in theirs.items() if own.get(name) != option}

    def _step(self, knob: Knob) -> Option:
        if self._rng.random() < LEAP_SHARE:
            return self._rng.choice([option for option in knob.options if option != knob.value])
        return self._rng.choice(adjacent_options(knob))
