"""What a run may spend."""

import math
import numbers
import time
from collections.abc import Callable

from tensorsched.errors import Error


class Budget:
    """Seconds of wall time from now on, and trials. Whichever is used up first ends the run."""

    def __init__(
        self, seconds: float | None, trials: int | None, clock: Callable[[], float] = time.monotonic
    ) -> None:
        self._clock, self._start = clock, clock()
        if seconds is not None and not _is_positive(seconds, numbers.Real):
            raise Error(f"seconds is {seconds!r}. Give a number above 0, or None for no limit.")
        if trials is not None and not _is_positive(trials, numbers.Integral):
            raise Error(f"trials is {trials!r}. Give a whole number from 1, or None for no limit.")
        self.seconds = math.inf if seconds is None else float(seconds)
        self.trials = math.inf if trials is None else int(trials)

    @property
    def elapsed(self) -> float:
        return self._clock() - self._start

    @property
    def remaining(self) -> float:
        return self.seconds - self.elapsed

    def share_used(self, trials: int) -> float:
        return max(self.elapsed / self.seconds, trials / self.trials)


def _is_positive(value: float, kind: type) -> bool:
    return not isinstance(value, bool) and isinstance(value, kind) and value > 0
