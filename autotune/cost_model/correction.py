"""Corrects the trained model for the chip and the computation at hand, from measured times.

It learns the logarithm of a schedule's measured time over its estimate. That may depend on the
schedule's mix of costs, as when this chip gathers more slowly than the one that the model was
trained on. It may also depend on the schedule's traits, or on knobs that the features do not see.
"""

import math
from collections.abc import Hashable, Sequence

from autotune.cost_model.model import Estimate
from autotune.cost_model.regression import Regression, Row, difference

# How large each part of the error is expected to be, as a logarithm. They are set by hand.
# A run's own speed; the cost of each kind of work; the traits; the estimate's own size.
_SPEED, _MIX, _SIGNATURE, _SLOPE = 10.0, 0.3, 0.12, 0.25
# A time is known to within `_NOISE`. Slow schedules are slow for reasons of their own and matter
# little, so their times count as less sure, by this share of their distance from the best.
_NOISE, _NOISE_OF_SLOWNESS = 0.05, 0.15
# An earlier run, perhaps of another computation, counts as so many times noisier.
_EARLIER_RUN_NOISE = 3
# A failure counts as a schedule that is this many times slower than it was thought to be.
_FAILURE = 2.0
_THIS_RUN = "this run"


class Correction:
    """Its scores are logarithms of seconds, up to a constant until something is measured."""

    def __init__(self, untuned: Estimate) -> None:
        self._regression, self._untuned = Regression(), untuned
        self._best = math.inf
        self._earlier_runs = 0

    def score(self, estimate: Estimate, knobs: Row) -> float:
        return math.log(estimate.seconds) + self._regression.mean(self._row(estimate, knobs))

    def seconds(self, estimate: Estimate, knobs: Row) -> float | None:
        return math.exp(self.score(estimate, knobs)) if math.isfinite(self._best) else None

    def doubt(self, one: tuple[Estimate, Row], other: tuple[Estimate, Row]) -> float:
        """The standard deviation of the difference between two schedules' scores."""
        return self._regression.deviation(difference(self._row(*one), self._row(*other)))

    def of_knobs(self, change: Row) -> tuple[float, float]:
        """What a change of knobs adds to the score beyond its estimate, and the deviation."""
        return self._regression.mean(change), self._regression.deviation(change)

    def learn(self, estimate: Estimate, knobs: Row, seconds: float) -> None:
        """`seconds` is infinite for a failure."""
        self._best = min(self._best, seconds)
        if math.isinf(seconds):
            if (expected := self.seconds(estimate, knobs)) is None:
                return
            seconds = _FAILURE * max(expected, self._best)
        label, noise = math.log(seconds / estimate.seconds), _noise(seconds, self._best)
        self._regression.learn(self._row(estimate, knobs), label, noise)

    def learn_earlier_run(self, trials: Sequence[tuple[Estimate, Row, float]]) -> None:
        """Its times are comparable only with one another."""
        self._earlier_runs += 1
        best = min(seconds for *_, seconds in trials)
        for estimate, knobs, seconds in trials:
            if math.isfinite(seconds):
                row = self._row(estimate, knobs, ("run", self._earlier_runs), trials[0][0])
                noise = _EARLIER_RUN_NOISE * _noise(seconds, best)
                self._regression.learn(row, math.log(seconds / estimate.seconds), noise)

    def _row(
        self,
        estimate: Estimate,
        knobs: Row,
        run: Hashable = _THIS_RUN,
        usual: Estimate | None = None,
    ) -> dict[Hashable, float]:
        slope = _SLOPE * math.log(estimate.seconds / (usual or self._untuned).seconds)
        dense = [*(_MIX * estimate.mix).tolist(), *(_SIGNATURE * estimate.signature).tolist()]
        row: dict[Hashable, float] = {run: _SPEED, "slope": slope}
        row.update(enumerate(dense))
        row.update(knobs)
        return row


def _noise(seconds: float, best: float) -> float:
    return _NOISE + _NOISE_OF_SLOWNESS * math.log(seconds / best)
