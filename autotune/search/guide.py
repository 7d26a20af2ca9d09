"""Chooses which candidate to measure next.

Candidates pass three filters, each more expensive than the one before. A model of the knobs alone
ranks hundreds of mutations of the leading candidates. The best tens of those are derived and
lowered, and a model of the loop IR ranks them. The best of those is compiled and timed. While a
cluster's workers are idle, the second filter is skipped, so that they get work sooner.
"""

import dataclasses
import itertools
import math
import random
import time
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from autotune.cost_model.features import Vector
from autotune.cost_model.forest import CostModel, Objective, near_best
from autotune.cost_model.knob_features import KnobEncoder
from autotune.measure import TraceText
from autotune.search.history import TrainingRecord
from autotune.search.scoreboard import Scoreboard
from autotune.search.space import Candidate, Point, Space, adjacent_options
from tensorsched.sketch import Knob, Option

# All of these are set by hand.
# How many mutations the model of the knobs ranks at a time.
MUTATIONS = 200
# A mutation changes 1, 2, 3 or 4 knobs, with these relative odds.
CHANGED_KNOBS, CHANGED_KNOBS_ODDS = (1, 2, 3, 4), (4, 3, 2, 1)
# The odds that a leader is mutated fall with its rank, to this power.
PARENT_RANK_EXPONENT = 1.5
# How many lowered candidates are kept for later, and how many each proposal adds at most.
POOL_SIZE = 400
MOST_LOWERED = 16
# The share of candidates that come from anywhere in the space, and not from near the leaders.
RANDOM_SHARE = 0.1
# After this many draws that give nothing new, the space counts as exhausted.
MOST_MISSES = 200
# A candidate's score is the trees' mean, plus a random multiple of their standard deviation, up to
# this one. The model of the knobs knows less, so it explores twice as boldly.
EXPLORATION = 1.5
# While workers are idle, the model is fitted again only after this many results.
RESULTS_PER_FIT_WHILE_IDLE = 48


@dataclass(frozen=True)
class Proposal:
    candidate: Candidate
    row: Vector | None


class Guide:
    """Proposes candidates. Until `start_learning` is called, they are random mutations."""

    def __init__(
        self, space: Space, board: Scoreboard, seed: int, objective: Objective = near_best
    ) -> None:
        self._space, self._board, self._seed, self._objective = space, board, seed, objective
        self._rng = random.Random(seed)
        self._encoder = KnobEncoder()
        self._models: tuple[CostModel, CostModel] | None = None  # of the knobs and of the loop IR
        self._unfitted = RESULTS_PER_FIT_WHILE_IDLE  # results that the model of knobs has not seen
        self._loops_stale = True
        self._origin = space.at({})
        self._queue: list[Point] = []  # points to derive, with the most promising last
        self._derived: set[int] = set()
        self._pool: dict[TraceText, Proposal] = {}
        self._rows: dict[TraceText, Vector | None] = {}  # features of those being measured
        self._neighbourhood: tuple[Candidate | None, list[Candidate]] = None, []
        self.predicted: dict[TraceText, float | None] = {}
        # Whether to try the best candidate's neighbours before anything else.
        self.local_search = False
        self.has_idle_workers = False
        self.seconds_per_proposal = 0.0

    def start_learning(self, earlier_runs: Iterable[Sequence[TrainingRecord]]) -> None:
        knob_model, loop_model = (CostModel(self._seed, self._objective) for _ in range(2))
        self._models, self._pool, self._derived = (knob_model, loop_model), {}, set()
        self._unfitted, self._loops_stale = RESULTS_PER_FIT_WHILE_IDLE, True
        for group in earlier_runs:
            rows = [self._row(each.knobs, each.features) for each in group]
            loop_model.add_earlier_run(rows, [each.seconds for each in group])
            if tuned := [each for each in group if each.knobs]:
                rows = [self._encoder.row(each.knobs) for each in tuned]
                knob_model.add_earlier_run(rows, [each.seconds for each in tuned])

    def observe(self, candidate: Candidate, cost: float) -> None:
        self._unfitted += 1
        row = self._rows.pop(candidate.trace, None)
        if self._models:
            if candidate.knobs:
                self._models[0].add(self._encoder.row(candidate.knobs), cost)
            if row is None and not self.has_idle_workers:
                row = self._lowered(candidate)
            if row is not None:
                self._models[1].add(row, cost)
                self._loops_stale = True

    def untried_neighbours(self) -> list[Candidate]:
        """The unmeasured candidates that differ from the best by one step of one knob."""
        centre = next(iter(self._parents()), None)
        if centre and centre is not self._neighbourhood[0]:
            steps = [(knob, option) for knob in centre.knobs for option in adjacent_options(knob)]
            found = [self._space.at({**centre.overrides, k.name: option}) for k, option in steps]
            self._neighbourhood = centre, [each for each in found if each]
        return [each for each in self._neighbourhood[1] if each.trace not in self._board]

    def propose(self) -> Candidate | None:
        """A candidate that was never measured, or None if there is none."""
        if self._unfitted >= (RESULTS_PER_FIT_WHILE_IDLE if self.has_idle_workers else 1):
            self._unfitted, self._queue = 0, []
            if self._models:
                self._models[0].fit()
        if self.has_idle_workers and (candidate := self._first_untried()):
            return candidate
        if self._models and self._loops_stale:
            self._loops_stale = False
            self._models[1].fit()
        self._pool = {trace: each for trace, each in self._pool.items() if trace not in self._board}
        choices: list[Proposal] = []
        if self.local_search:
            choices = [p for p in map(self._admit, self.untried_neighbours()) if p]
        if not choices:
            self._grow_pool()
            choices = list(self._pool.values())
        return self._take(choices) if choices else None

    def anything_untried(self) -> Candidate | None:
        for _ in range(MOST_MISSES):
            if self._space.exhausted:
                break
            candidate = self._space.unvisited(self._rng)
            if candidate and candidate.trace not in self._board:
                return candidate
        return None

    def _take(self, choices: Sequence[Proposal]) -> Candidate:
        chosen = self._rng.choice(choices)
        if self._models:
            model = self._models[1]
            mean, spread = model.scores([each.row for each in choices if each.row is not None])
            order = np.argsort(-(mean + self._rng.uniform(0, EXPLORATION) * spread))
            chosen = choices[order[0]]
            self.predicted[chosen.candidate.trace] = model.seconds(mean[order[0]])
            for position in order[POOL_SIZE:]:
                del self._pool[choices[position].candidate.trace]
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
        """A candidate that is chosen by the model of the knobs alone, without being lowered."""
        neighbours = self.untried_neighbours() if self.local_search else []
        drawn = itertools.chain(neighbours, self._draws())
        return next((each for each in drawn if each and each.trace not in self._board), None)

    def _draws(self) -> Iterator[Candidate | None]:
        """The most promising mutations, mixed with a few random points. An illegal one is None."""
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
            self._queue = self._ranked_mutations()
        if not self._queue:
            return None
        self._derived.add(_identity(self._queue[-1]))
        return self._queue.pop()

    def _ranked_mutations(self) -> list[Point]:
        parents = self._parents()
        weights = [1 / rank**PARENT_RANK_EXPONENT for rank in range(1, len(parents) + 1)]
        found: dict[int, Candidate] = {}
        for parent in self._rng.choices(parents, weights, k=MUTATIONS) if parents else ():
            guess = Candidate("", self._mutated(parent.knobs, self._rng.choice(parents).values))
            if (identity := _identity(guess.overrides)) not in self._derived:
                found[identity] = guess
        guesses = list(found.values())
        if self._models:
            mean, spread = self._models[0].scores([self._encoder.row(g.knobs) for g in guesses])
            exploration = np.array([self._rng.uniform(0, 2 * EXPLORATION) for _ in guesses])
            guesses = [guesses[n] for n in np.argsort(mean + exploration * spread)]
        return [guess.overrides for guess in guesses]

    def _mutated(self, knobs: Sequence[Knob], other: Point) -> list[Knob]:
        """Change a few knobs: each by a step, to its value in the leader `other`, or at random."""
        mutated = list(knobs)
        movable = [n for n, knob in enumerate(knobs) if len(knob.options) > 1]
        count = self._rng.choices(CHANGED_KNOBS, CHANGED_KNOBS_ODDS)[0]
        for n in self._rng.sample(movable, min(count, len(movable))):
            knob = knobs[n]
            theirs: list[Option] = [other[knob.name]] if knob.name in other else []
            ways = (adjacent_options(knob), theirs, knob.options)
            allowed = [[o for o in way if o != knob.value and o in knob.options] for way in ways]
            options = self._rng.choice([way for way in allowed if way] or [[knob.value]])
            mutated[n] = dataclasses.replace(knob, value=self._rng.choice(options))
        return mutated

    def _parents(self) -> list[Candidate]:
        leaders = [entry.candidate for entry in self._board.leaders if entry.candidate.knobs]
        return leaders or ([self._origin] if self._origin else [])


def _identity(point: Point) -> int:
    return hash(frozenset(point.items()))
