"""Timing calls as users make them: one after another, with warm caches."""

import math
import statistics
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from autotune.measure.probes import score
from tensorsched.caching import cached_property

Runnable = Callable[[], object]

# Calls shorter than this are timed in groups, which hides the cost of reading the clock.
GROUP_SECONDS, DEVICE_GROUP_SECONDS = 20e-6, 500e-6
# After a call this long, cold caches and sleeping threads no longer show.
LONG_CALL_SECONDS = 0.008
ROUND_SECONDS = 0.003
# A race ends after round n if the challenger is slower than its rival by more than the nth ratio.
# The first is generous, since the first calls after the builders have run are often slow.
GIVE_UP_RATIOS = (1.6, 1.1, 1.01)
# A winner must then win again in fresh rounds, except for a share of them. Slow kernels get fewer
# rounds, so that this takes about `CONFIRMING_SECONDS`.
CONFIRMING_ROUNDS, CONFIRMING_SECONDS, LOSING_SHARE = 7, 0.1, 0.3


@dataclass(frozen=True)
class OnDevice:
    """A call on arrays that are on a GPU already, which is timed many at once."""

    seconds_each: Callable[[int], float]  # the mean time of that many calls in a row
    group_seconds: float = DEVICE_GROUP_SECONDS

    def __call__(self) -> float:
        return self.seconds_each(1)

    @cached_property
    def _group(self) -> int:
        """A power of two, since a kernel's timer makes a CUDA graph for each such count."""
        calls = 1
        while calls * max(self.seconds_each(calls), 1e-6) < self.group_seconds:
            calls *= 2
        return calls

    def samples(self, seconds: float) -> list[float]:
        end = time.perf_counter() + seconds
        calls = self._group
        times = [self.seconds_each(calls)]
        while time.perf_counter() < end:
            times.append(self.seconds_each(calls))
        return times


@dataclass(frozen=True)
class AtProbes:
    """A kernel with sizes, as a call for each probe. Its time is the score of theirs."""

    calls: Sequence[Runnable]

    def __call__(self) -> None:
        for call in self.calls:
            call()

    def samples(self, seconds: float) -> list[float]:
        """Each call gets all of `seconds`, since a shorter time would be too noisy."""
        return [score([statistics.median(time_kernel(call, seconds)) for call in self.calls])]


def time_kernel(call: Runnable, seconds: float) -> list[float]:
    """Samples of one call's time, at least one, taken in about `seconds` with the warm-up."""
    if isinstance(call, OnDevice | AtProbes):
        return call.samples(seconds)
    clock = time.perf_counter
    start = clock()
    call()
    now = clock()
    times = [now - start] if now - start >= LONG_CALL_SECONDS else []
    last = now - start
    while now < start + seconds / 4 and not times:
        call()
        before, now = now, clock()
        last = now - before
    group = range(math.ceil(GROUP_SECONDS / max(last, 1e-8)))
    while now < start + seconds or not times:
        for _ in group:
            call()
        before, now = now, clock()
        times.append((now - before) / len(group))
    return times


def interleave(calls: Sequence[Runnable], rounds: int, seconds: float) -> list[list[float]]:
    """Each call's median in each of the rounds that fit in `seconds`; at least one does."""
    end = time.perf_counter() + seconds
    share = min(max(seconds / rounds / len(calls), ROUND_SECONDS), 4 * ROUND_SECONDS)
    medians: list[list[float]] = [[] for _ in calls]
    for _ in range(rounds):
        start = time.perf_counter()
        for call, own in zip(calls, medians, strict=True):
            own.append(statistics.median(time_kernel(call, share)))
        if 2 * time.perf_counter() - start > end:
            break
    return medians


def quiet_seconds(times: Sequence[float]) -> float:
    """The time on an undisturbed machine: the lower quartile, since noise only adds time."""
    return sorted(times)[len(times) // 4]


def benchmark(calls: Sequence[Runnable], seconds_each: float) -> list[float]:
    """Each call's time, from rounds in which they take turns."""
    rounds = 1 + int(seconds_each / (4 * ROUND_SECONDS))
    return [*map(quiet_seconds, interleave(calls, rounds, seconds_each * len(calls)))]


def race(challenger: Runnable, rival: Runnable) -> tuple[list[float], float]:
    """The challenger's median in each round, and its time over the rival's.

    They take turns, so that whatever else slows the machine slows both, and only for as long as
    the challenger may win. A win is measured afresh, since luck may have had a part in it.
    """
    ours: list[float] = []
    theirs: list[float] = []

    def play_round() -> float:
        for call, medians in ((challenger, ours), (rival, theirs)):
            medians.append(statistics.median(time_kernel(call, ROUND_SECONDS)))
        return ours[-1] / theirs[-1]

    ratios = []
    for give_up in GIVE_UP_RATIOS:
        ratios.append(play_round())
        if min(ratios[-1], min(ours) / min(theirs)) > give_up:
            break
    if statistics.median_low(ratios) >= 1:
        return ours, statistics.median_low(ratios)
    rounds = max(min(int(CONFIRMING_SECONDS / (ours[-1] + theirs[-1])), CONFIRMING_ROUNDS), 3)
    spare, ratios = int(LOSING_SHARE * rounds), []
    while len(ratios) < rounds and sum(ratio >= 1 for ratio in ratios) <= spare:
        ratios.append(play_round())
    if statistics.median(ratios) >= 1:
        return ours, statistics.median(ratios)
    # Report only the gain that held in all but the `spare` worst rounds. Of many near ties some win
    # by luck, and their full gains would add up to progress that is not real.
    return ours, sorted(ratios)[-1 - spare]
