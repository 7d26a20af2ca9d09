"""When more trials are unlikely to pay."""

import statistics

from autotune.budget import Budget
from autotune.measure import Outcome
from autotune.work import work_of
from tensorsched.language.definition import Computation

# Trials without a gain after which the search has stalled, if a share of the budget went on them.
PATIENCE, PATIENT_SHARE = 64, 1 / 3
LONGEST_PATIENCE = 1000
# The limits are measured too. A kernel at them still gets a few trials, and one well past them
# shows that they were measured at a bad moment.
AT_LIMIT, PATIENCE_AT_LIMIT = (0.97, 1.05), 16


class Patience:
    def __init__(self, budget: Budget, computation: Computation) -> None:
        self._budget, self._computation = budget, computation
        self._gain_trials, self._gain_share = 0, 0.0
        self._least_seconds = 0.0

    def note_gain(self, trials: int) -> None:
        self._gain_trials, self._gain_share = trials, self._budget.share_used(trials)

    def note_limits(self, limits: dict[str, float]) -> None:
        work, computation = work_of(self._computation), self._computation
        # The peak is float32's, which narrower types may pass by far.
        narrow = any(a.dtype.bits < 32 for a in (*computation.inputs, *computation.constants))
        amounts = {"flops": 0 if narrow else work.flops, "bytes": work.bytes}
        self._least_seconds = max((amounts[k] / rate for k, rate in limits.items()), default=0)

    def stalled(self, trials: int, best: Outcome) -> bool:
        """Whether the best is as fast as the machine allows, or has long stayed the best."""
        idle = trials - self._gain_trials
        if AT_LIMIT[0] <= self._least_seconds / statistics.median(best.times) <= AT_LIMIT[1]:
            return idle >= PATIENCE_AT_LIMIT
        spent = self._budget.share_used(trials) - self._gain_share
        return idle >= LONGEST_PATIENCE or (idle >= PATIENCE and spent >= PATIENT_SHARE)
