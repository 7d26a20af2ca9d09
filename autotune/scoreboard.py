"""What a run has tried, and which candidates lead."""

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass, replace

from autotune.measure import Outcome, Trace
from autotune.space import Candidate
from autotune.timing import quiet_seconds

KEPT_LEADERS = 12
# A smaller gain is a tie. Chained through many ties, noise would pass for steady progress.
LEAST_GAIN = 0.01
# Of the final's rounds, for a finalist to displace the untuned schedule.
WINNING_SHARE = 0.7


@dataclass(frozen=True)
class Entry:
    candidate: Candidate
    outcome: Outcome
    cost: float
    """Seconds a call, as they would have been when the run's first candidate was timed."""


class Scoreboard:
    def __init__(self) -> None:
        self.leaders: list[Entry] = []
        # By the trace's hash, to keep long runs small: infinite for a failure, None until measured.
        self._costs: dict[int, float | None] = {}

    def __contains__(self, trace: Trace) -> bool:
        return hash(trace) in self._costs

    @property
    def best(self) -> Entry | None:
        return self.leaders[0] if self.leaders else None

    def cost_of(self, trace: Trace) -> float | None:
        return self._costs.get(hash(trace))

    def claim(self, trace: Trace, cost: float | None = None) -> None:
        """Note that a candidate is being measured, or was by an earlier run."""
        self._costs[hash(trace)] = cost

    def enter(self, candidate: Candidate, outcome: Outcome) -> Entry:
        """Add a candidate that was timed against the best one, or one that was so then."""
        if outcome.status != "ok":
            cost = math.inf
        elif self.best is None:
            cost = statistics.median(outcome.times)
        else:
            rival = outcome.rival or self.best.outcome
            cost = (self.cost_of(rival.trace) or math.inf) * _believed_ratio(outcome, rival)
        entry = Entry(candidate, outcome, cost)
        self.claim(candidate.trace, cost)
        if outcome.status == "ok":
            self.leaders = sorted([*self.leaders, entry], key=lambda e: e.cost)[:KEPT_LEADERS]
        return entry


def _believed_ratio(outcome: Outcome, best: Outcome) -> float:
    """Other programs may hinder the best more than its challenger, for a whole race.

    So a winner takes the lead, but by no more than the two's quietest rounds bear out.
    """
    if outcome.ratio > 1 - LEAST_GAIN:
        return max(outcome.ratio, 1)
    return max(outcome.ratio, min(min(outcome.times) / min(best.times), 1 - LEAST_GAIN))


def standings(baseline: Outcome, others: Sequence[Outcome]) -> list[Outcome]:
    """Finalists that were timed in the same rounds, best first.

    One that is ahead of the baseline only by what may be luck is left out, so that it cannot win
    here or through the log.
    """
    leader = min([baseline, *others], key=lambda outcome: quiet_seconds(outcome.times))

    def steadied(outcome: Outcome) -> Outcome:
        return replace(outcome, times=_on_a_quiet_machine(outcome.times, leader.times))

    def is_settled(outcome: Outcome) -> bool:
        ratio = _median(steadied(outcome)) / _median(steadied(baseline))
        wins = sum(a < b for a, b in zip(outcome.times, baseline.times, strict=True))
        return ratio > 1 or (ratio <= 1 - LEAST_GAIN and wins >= WINNING_SHARE * len(outcome.times))

    return sorted(map(steadied, [baseline, *filter(is_settled, others)]), key=_median)


def _on_a_quiet_machine(times: Sequence[float], yardstick: Sequence[float]) -> list[float]:
    """Each round's time, less the factor by which that round slowed the yardstick kernel.

    A shared machine changes speed from moment to moment by more than finalists differ.
    """
    quiet = quiet_seconds(yardstick)
    return [quiet * (own / other) for own, other in zip(times, yardstick, strict=True)]


def _median(outcome: Outcome) -> float:
    return statistics.median(outcome.times)
