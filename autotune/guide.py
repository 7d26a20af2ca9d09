"""Chooses what to measure next.

Candidates pass three sieves, each dearer than the one before: a model of the knobs alone ranks
hundreds of variations on the leaders, a model of the loop IR ranks the tens that are then derived
and lowered, and the best of those is compiled and timed. The second is left out while workers wait.
"""

import dataclasses
import itertools
import math
import random
import time
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from autotune.cost_model import CostModel, KnobEncoder, Objective, near_best
from autotune.features import Vector
from autotune.history import Lesson
from autotune.measure import Trace
from autotune.scoreboard import Scoreboard
from autotune.space import Candidate, Point, Space, adjacent_options
from tensorsched.sketch import Knob, Option

VARIATIONS = 200
POOL_SIZE = 400
MOST_LOWERED = 16
# How many candidates of the pool come from anywhere in the space, not from near the leaders.
RANDOM_SHARE = 0.1
# After this many draws that give nothing new, the space counts as exhausted.
MOST_MISSES = 200
# How much the trees' disagreement counts in a candidate's favour, at most.
OPTIMISM = 1.5
# While workers wait for candidates, the model is fitted again only after so many results.
HURRIED_FIT_RESULTS = 48


@dataclass(frozen=True)
class Proposal:
    candidate: Candidate
    row: Vector | None


class Guide:
    """Until `start_learning`, it proposes variations on the leaders at random."""

    def __init__(
        self, space: Space, board: Scoreboard, seed: int, objective: Objective = near_best
    ) -> None:
        self._space, self._board, self._seed, self._objective = space, board, seed, objective
        self._rng = random.Random(seed)
        self._encoder = KnobEncoder()
        self._models: tuple[CostModel, CostModel] | None = None  # of knobs, and of the loop IR
        self._unfitted = HURRIED_FIT_RESULTS  # results that the model of knobs has not seen
        self._loops_stale = True
        self._origin = space.at({})
        self._queue: list[Point] = []  # to derive, the most promising last
        self._derived: set[int] = set()
        self._pool: dict[Trace, Proposal] = {}
        self._rows: dict[Trace, Vector | None] = {}  # of those being measured
        self._around: tuple[Candidate | None, list[Candidate]] = None, []
        self.predicted: dict[Trace, float | None] = {}
        self.descending = False
        self.hurried = False
        self.seconds_per_proposal = 0.0

    def start_learning(self, lessons: Iterable[Sequence[Lesson]]) -> None:
        of_knobs, of_loops = (CostModel(self._seed, self._objective) for _ in range(2))
        self._models, self._pool, self._derived = (of_knobs, of_loops), {}, set()
        self._unfitted, self._loops_stale = HURRIED_FIT_RESULTS, True
        for group in lessons:
            rows = [self._row(each.knobs, each.features) for each in group]
            of_loops.borrow(rows, [each.seconds for each in group])
            if tuned := [each for each in group if each.knobs]:
                rows = [self._encoder.row(each.knobs) for each in tuned]
                of_knobs.borrow(rows, [each.seconds for each in tuned])

    def observe(self, candidate: Candidate, cost: float) -> None:
        self._unfitted += 1
        row = self._rows.pop(candidate.trace, None)
        if self._models:
            if candidate.knobs:
                self._models[0].add(self._encoder.row(candidate.knobs), cost)
            if row is None and not self.hurried:
                row = self._lowered(candidate)
            if row is not None:
                self._models[1].add(row, cost)
                self._loops_stale = True

    def untried_neighbours(self) -> list[Candidate]:
        """What one step of one knob makes of the best candidate."""
        centre = next(iter(self._parents()), None)
        if centre and centre is not self._around[0]:
            steps = [(knob, option) for knob in centre.knobs for option in adjacent_options(knob)]
            found = [self._space.at({**centre.overrides, k.name: option}) for k, option in steps]
            self._around = centre, [each for each in found if each]
        return [each for each in self._around[1] if each.trace not in self._board]

    def propose(self) -> Candidate | None:
        """A candidate that was never measured, or None if there is none."""
        if self._unfitted >= (HURRIED_FIT_RESULTS if self.hurried else 1):
            self._unfitted, self._queue = 0, []
            if self._models:
                self._models[0].fit()
        if self.hurried and (candidate := self._first_untried()):
            return candidate
        if self._models and self._loops_stale:
            self._loops_stale = False
            self._models[1].fit()
        self._pool = {trace: each for trace, each in self._pool.items() if trace not in self._board}
        among: list[Proposal] = []
        if self.descending:
            among = [p for p in map(self._admit, self.untried_neighbours()) if p]
        if not among:
            self._grow_pool()
            among = list(self._pool.values())
        return self._take(among) if among else None

    def anything_untried(self) -> Candidate | None:
        for _ in range(MOST_MISSES):
            if self._space.exhausted:
                break
            candidate = self._space.unvisited(self._rng)
            if candidate and candidate.trace not in self._board:
                return candidate
        return None

    def _take(self, among: Sequence[Proposal]) -> Candidate:
        chosen = self._rng.choice(among)
        if self._models:
            model = self._models[1]
            mean, spread = model.scores([each.row for each in among if each.row is not None])
            order = np.argsort(-(mean + self._rng.uniform(0, OPTIMISM) * spread))
            chosen = among[order[0]]
            self.predicted[chosen.candidate.trace] = model.seconds(mean[order[0]])
            for position in order[POOL_SIZE:]:
                del self._pool[among[position].candidate.trace]
        self._rows[chosen.candidate.trace] = chosen.row
        del self._pool[chosen.candidate.trace]
        return chosen.candidate

    def _grow_pool(self) -> None:
        end = time.thread_time() + self.seconds_per_proposal
        wanted = len(self._pool) + (MOST_LOWERED if self._models else 1)
        for candidate in self._draws():
            if candidate:
                self._admit(candidate)
            if len(self._pool) >= wanted or (self._pool and time.thread_time() > end):
                return

    def _first_untried(self) -> Candidate | None:
        """The choice of the first sieve alone."""
        neighbours = self.untried_neighbours() if self.descending else []
        drawn = itertools.chain(neighbours, self._draws())
        return next((each for each in drawn if each and each.trace not in self._board), None)

    def _draws(self) -> Iterator[Candidate | None]:
        """Mostly the most promising variations. One that is illegal comes as None."""
        for _ in range(MOST_MISSES):
            point = self._next_point() if self._rng.random() > RANDOM_SHARE else None
            if point is None and self._space.exhausted and not self._queue:
                return
            yield self._space.unvisited(self._rng) if point is None else self._space.at(point)

    def _admit(self, candidate: Candidate) -> Proposal | None:
        trace = candidate.trace
        if trace not in self._board and trace not in self._pool:
            row = self._lowered(candidate) if self._models else None
            if self._models and row is None:
                self._board.claim(trace, math.inf)
            else:
                self._pool[trace] = Proposal(candidate, row)
        return self._pool.get(trace)

    def _lowered(self, candidate: Candidate) -> Vector | None:
        features = self._space.features(candidate.trace)
        return None if features is None else self._row(candidate.knobs, features)

    def _row(self, knobs: Sequence[Knob], features: Vector) -> Vector:
        return np.concatenate([features, self._encoder.row(knobs)])

    def _next_point(self) -> Point | None:
        if not self._queue and not self._space.exhausted:
            self._queue = self._ranked_variations()
        if not self._queue:
            return None
        self._derived.add(_identity(self._queue[-1]))
        return self._queue.pop()

    def _ranked_variations(self) -> list[Point]:
        parents = self._parents()
        weights = [1 / rank**1.5 for rank in range(1, len(parents) + 1)]
        found: dict[int, Candidate] = {}
        for parent in self._rng.choices(parents, weights, k=VARIATIONS) if parents else ():
            guess = Candidate("", self._varied(parent.knobs, self._rng.choice(parents).values))
            if (identity := _identity(guess.overrides)) not in self._derived:
                found[identity] = guess
        guesses = list(found.values())
        if self._models:
            mean, spread = self._models[0].scores([self._encoder.row(g.knobs) for g in guesses])
            boldness = np.array([self._rng.uniform(0, 2 * OPTIMISM) for _ in guesses])
            guesses = [guesses[n] for n in np.argsort(mean + boldness * spread)]
        return [guess.overrides for guess in guesses]

    def _varied(self, knobs: Sequence[Knob], other: Point) -> list[Knob]:
        """A few knobs moved: by a step, to where another leader has them, or anywhere."""
        varied = list(knobs)
        movable = [n for n, knob in enumerate(knobs) if len(knob.options) > 1]
        count = self._rng.choices((1, 2, 3, 4), (4, 3, 2, 1))[0]
        for n in self._rng.sample(movable, min(count, len(movable))):
            knob = knobs[n]
            theirs: list[Option] = [other[knob.name]] if knob.name in other else []
            ways = (adjacent_options(knob), theirs, knob.options)
            allowed = [[o for o in way if o != knob.value and o in knob.options] for way in ways]
            options = self._rng.choice([way for way in allowed if way] or [[knob.value]])
            varied[n] = dataclasses.replace(knob, value=self._rng.choice(options))
        return varied

    def _parents(self) -> list[Candidate]:
        leaders = [entry.candidate for entry in self._board.leaders if entry.candidate.knobs]
        return leaders or ([self._origin] if self._origin else [])


def _identity(point: Point) -> int:
    return hash(frozenset(point.items()))
