"""What a run has tried, and which candidates lead."""

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass, replace

from autotune.measure import Outcome, TraceText
from autotune.measure.timing import quiet_seconds
from autotune.search.space import Candidate

# These are set by hand.
KEPT_LEADERS = 12
# A smaller gain counts as a tie. Each candidate is timed relative to the leader, so without this
# a chain of lucky measurements would look like steady progress.
LEAST_GAIN = 0.01
# The share of the final's rounds that a finalist must win to displace the untuned schedule.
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
        # Each candidate's cost: infinite if it failed, and None until it is measured. The key is
        # the trace's hash, which saves memory in long runs.
        self._costs: dict[int, float | None] = {}

    def __contains__(self, trace: TraceText) -> bool:
        return hash(trace) in self._costs

    @property
    def best(self) -> Entry | None:
        return self.leaders[0] if self.leaders else None

    def cost_of(self, trace: TraceText) -> float | None:
        return self._costs.get(hash(trace))

    def claim(self, trace: TraceText, cost: float | None = None) -> None:
        """Note that a candidate is being measured, or was by an earlier run."""
        self._costs[hash(trace)] = cost

    def enter(self, candidate: Candidate, outcome: Outcome) -> Entry:
        """Add a candidate that was timed against the leader of that moment."""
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
    """The challenger's time over the leader's, corrected for noise.

    Other programs may slow the leader more than its challenger throughout a race. So a winner takes
    the lead, but by no more than the ratio of the two's fastest rounds.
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

    def normalized(outcome: Outcome) -> Outcome:
        return replace(outcome, times=_normalized(outcome.times, leader.times))

    def is_settled(outcome: Outcome) -> bool:
        ratio = _median(normalized(outcome)) / _median(normalized(baseline))
        wins = sum(a < b for a, b in zip(outcome.times, baseline.times, strict=True))
        return ratio > 1 or (ratio <= 1 - LEAST_GAIN and wins >= WINNING_SHARE * len(outcome.times))

    return sorted(map(normalized, [baseline, *filter(is_settled, others)]), key=_median)


def _normalized(times: Sequence[float], reference: Sequence[float]) -> list[float]:
    """Divide each round's time by the factor by which that round slowed the reference kernel.

    A shared machine changes speed from moment to moment by more than finalists differ.
    """
    quiet = quiet_seconds(reference)
    return [quiet * (own / other) for own, other in zip(times, reference, strict=True)]


def _median(outcome: Outcome) -> float:
    return statistics.median(outcome.times)
