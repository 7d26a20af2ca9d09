"""Early stopping: decides when more trials are unlikely to pay."""

import statistics
from collections.abc import Sequence

from autotune.measure import Outcome
from autotune.measure.probes import Probe
from autotune.measure.roofline import flops_and_bytes
from autotune.search.budget import Budget
from tensorsched.language.definition import Computation

# These are set by hand.
# The search has stalled after this many trials with no gain, if they took this share of the budget.
PATIENCE, PATIENT_SHARE = 64, 1 / 3
# After this many it has stalled whatever the budget is.
LONGEST_PATIENCE = 1000
# A kernel whose speed is within this range of the machine's measured limit gets only a few more
# trials. One that is faster still shows that the limit was measured at a bad moment.
AT_LIMIT, PATIENCE_AT_LIMIT = (0.97, 1.05), 16


class Patience:
    def __init__(self, budget: Budget, computation: Computation, probes: Sequence[Probe]) -> None:
        self._budget, self._computation, self._probes = budget, computation, probes
        self._gain_trials, self._gain_share = 0, 0.0
        self._least_seconds = 0.0

    def note_gain(self, trials: int) -> None:
        self._gain_trials, self._gain_share = trials, self._budget.share_used(trials)

    def note_limits(self, limits: dict[str, float]) -> None:
        work, computation = flops_and_bytes(self._computation, self._probes), self._computation
        # The peak is measured for float32, so it does not limit narrower types.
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
