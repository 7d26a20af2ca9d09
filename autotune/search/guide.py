"""Chooses which candidate to measure next.

The beam search runs for a while, and the schedule that then has the best chance of winning is
compiled and timed. Its time corrects the cost model, and so steers the beam from there on. While a
cluster's workers are idle, candidates are not lowered first, so that the workers get them sooner.
"""

import math
import random
import time
from collections.abc import Iterable, Sequence

from autotune.cost_model.knob_features import knob_row
from autotune.measure import TraceText
from autotune.search.beam import Beam, Node
from autotune.search.history import TrainingRecord
from autotune.search.scoreboard import Scoreboard
from autotune.search.space import Candidate, Point, Space, adjacent_options

# All of these are set by hand.
# The beam takes at most so many steps for one proposal.
MOST_STEPS = 24
# While its steps find better schedules, it may take up to this multiple of its usual time.
MOST_OVERTIME = 3
# The share of steps that go anywhere in the space, and not near the best schedules.
RANDOM_SHARE = 0.04
# After this many steps that give nothing new, the space counts as exhausted.
MOST_MISSES = 200
# The choice is among so many of the best unmeasured schedules. Each counts as better than its score
# by a random multiple of its deviation, up to `EXPLORATION`.
SHORTLIST, EXPLORATION = 24, 1.2
# That deviation is from the nearest of the leader and the pending schedules, up to so many in all.
MOST_KNOWN = 6
# A schedule with 2, 4 or 8 times the untuned one's code must promise 1, 4 or 9 times this gain,
# since several others could be compiled in its place.
CODE_PENALTY = 0.02


class Guide:
    """Proposes candidates, once `start` has been called."""

    def __init__(self, space: Space, board: Scoreboard, seed: int) -> None:
        self._space, self._board, self._rng = space, board, random.Random(seed)
        self._beam: Beam | None = None
        self._untuned: Node | None = None
        self._pending: set[TraceText] = set()
        self._is_stale = False
        # The best candidate, and the single steps from it that have not been made.
        self._descent: tuple[Node | None, list[Point]] = None, []
        self.predicted: dict[TraceText, float | None] = {}
        # Whether to propose only the neighbours of the best candidate.
        self.local_search = False
        self.has_idle_workers = False
        self.seconds_per_proposal = 0.0

    def start(self, first: Iterable[Candidate]) -> None:
        """`first` are the candidates that are measured anyway, beginning with the untuned one."""
        for candidate in first:
            if self._beam is None and (estimate := self._space.estimate(candidate.trace)):
                self._beam = Beam(self._space, estimate, self._rng)
                self._untuned = self._beam.add(candidate, estimate)
            elif self._beam:
                self._beam.add(candidate)
            self._pending.add(candidate.trace)

    def learn(self, earlier_runs: Iterable[Sequence[TrainingRecord]]) -> None:
        if (beam := self._beam) is None:
            return
        for run in earlier_runs:
            trials = [(x.estimate, knob_row(x.knobs, beam.weight_of), x.seconds) for x in run]
            beam.correction.learn_earlier_run(trials)
            self._is_stale = True

    def observe(self, candidate: Candidate, cost: float) -> None:
        self._pending.discard(candidate.trace)
        if self._beam and (node := self._beam.add(candidate)):
            self._beam.correction.learn(node.estimate, node.knobs, cost)
            node.cost, self._is_stale = cost, True

    def propose(self) -> Candidate | None:
        """A candidate that was never measured, or None if there is none."""
        if (beam := self._beam) is None:
            return self.anything_untried()
        if self._is_stale:
            beam.rescore(spared=self._pending)
            self._is_stale = False
        chosen = self._neighbour(beam) if self.local_search else self._most_promising(beam)
        if chosen is None:
            return None
        self._pending.add(trace := chosen.candidate.trace)
        self.predicted[trace] = beam.correction.seconds(chosen.estimate, chosen.knobs)
        return chosen.candidate

    def anything_untried(self) -> Candidate | None:
        for _ in range(MOST_MISSES):
            if self._space.exhausted:
                break
            candidate = self._space.unvisited(self._rng)
            if candidate and candidate.trace not in self._board:
                return candidate
        return None

    def _untried(self, beam: Beam) -> list[Node]:
        nodes = (node for trace, node in beam.nodes.items() if trace not in self._board)
        return sorted(nodes, key=lambda node: node.score)

    def _most_promising(self, beam: Beam) -> Node | None:
        self._search(beam)
        if not (shortlist := self._untried(beam)[:SHORTLIST]):
            return None
        assert self._untuned is not None
        best = self._board.best and beam.nodes.get(self._board.best.candidate.trace)
        leader, usual_code = best or self._untuned, self._untuned.estimate.code + 1
        boldness = self._rng.uniform(0, EXPLORATION)

        # What is being measured will soon be known, so a schedule like it has little to add.
        known = [leader, *(node for trace, node in beam.nodes.items() if trace in self._pending)]

        def hope(node: Node) -> float:
            own = node.estimate, node.knobs
            doubt = min(
                beam.correction.doubt(own, (x.estimate, x.knobs)) for x in known[:MOST_KNOWN]
            )
            doublings = math.log2(max(node.estimate.code / usual_code, 1))
            return node.score - boldness * doubt + CODE_PENALTY * doublings**2

        return shortlist[0] if self.has_idle_workers else min(shortlist, key=hope)

    def _search(self, beam: Beam) -> None:
        start, allowed = time.thread_time(), self.seconds_per_proposal
        best = min((node.score for node in self._untried(beam)), default=math.inf)
        for step in range(MOST_MISSES):
            spent = time.thread_time() - start
            is_enough = step >= (1 if self.has_idle_workers else MOST_STEPS) or spent > allowed
            if self._space.exhausted or (is_enough and math.isfinite(best)):
                return
            node = None
            if self._rng.random() > RANDOM_SHARE and (step < MOST_STEPS or step % 2):
                node = beam.step(lowers=not self.has_idle_workers)
            elif candidate := self._space.unvisited(self._rng):
                node = beam.add(candidate)
            if node and node.candidate.trace not in self._board and node.score < best:
                best, usual = node.score, self.seconds_per_proposal
                allowed = min(time.thread_time() - start + usual, MOST_OVERTIME * usual)

    def _neighbour(self, beam: Beam) -> Node | None:
        """An unmeasured candidate that differs from the best by one step of one knob."""
        leaders = (entry.candidate for entry in self._board.leaders if entry.candidate.knobs)
        if (centre := next(filter(None, map(beam.add, leaders)), None)) is None:
            return None
        if centre is not self._descent[0]:
            knobs = centre.candidate.knobs
            steps: list[Point] = [{x.name: each} for x in knobs for each in adjacent_options(x)]
            self._descent = centre, sorted(steps, key=lambda step: -beam.hope(centre, step))
        while steps := self._descent[1]:
            node = beam.moved(centre, steps.pop(), lowers=not self.has_idle_workers)
            if node and node.candidate.trace not in self._board:
                return node
        return None
