"""Measuring on a cluster: hands out candidates, and takes them back from lost workers."""

import contextlib
import dataclasses
import math
import statistics
import time
from collections import Counter, deque
from collections.abc import Callable, Generator, Mapping, Sequence
from concurrent import futures

from autotune.cluster import choice, wire
from autotune.cluster.pool import MOST_LOSSES, Answer, Member, WorkerPool
from autotune.cluster.roster import Cluster
from autotune.measure import Outcome, TraceText
from tensorsched.errors import Error

# A worker has one batch to work on and one in its queue, so it never waits for the network.
BATCHES_EACH = 2
# A task costs Dask's client and scheduler milliseconds, so many quick workers get longer batches.
MOST_TASKS_A_SECOND, MOST_ROUNDS = 50, 4
# How long to wait for a worker: in a run with no time limit, and in a short run or a final.
LONG_WAIT_SECONDS, SHORT_WAIT_SECONDS = 600.0, 60.0


@dataclasses.dataclass(frozen=True)
class Batch:
    traces: Sequence[TraceText]
    rival: Outcome | None
    answer: Answer
    sent: float = dataclasses.field(default_factory=time.monotonic)


class ClusterMeasurer:
    """A candidate is in one place at a time, the queue or a batch, so it has just one outcome."""

    def __init__(
        self,
        cluster: Cluster,
        requested: choice.DeviceRequest,
        workload: Mapping[str, object],
        seconds: float,
    ) -> None:
        self._patience = (
            LONG_WAIT_SECONDS if math.isinf(seconds) else max(seconds, SHORT_WAIT_SECONDS)
        )
        self._pool = WorkerPool(cluster, requested, workload, self._patience)
        self.target = self._pool.target
        self._queue: deque[TraceText] = deque()
        self._batches: dict[Member, list[Batch]] = {}
        self._finished: deque[Outcome] = deque()
        self._opened = False
        self._builds: deque[float] = deque(maxlen=64)
        self._rounds = 1  # how many times over a batch fills its worker's builders
        self._losses: Counter[TraceText] = Counter()
        self._rival: Callable[[], Outcome | None] = lambda: None
        self._probe: Answer | None = None
        self._limits: dict[str, float] = {}

    @property
    def slots(self) -> int:
        return max(sum(member.device.slots for member in self._pool.members), 1) * self._rounds

    @property
    def has_idle_workers(self) -> bool:
        out = sum(len(batch.traces) for batch in self._all_batches() if not batch.answer.done())
        return len(self._queue) + out < BATCHES_EACH * self.slots

    def submit(self, trace: TraceText) -> None:
        if self._pool.first is None:
            self._pool.first = trace
        else:
            self._queue.append(trace)
        self._advance(more_to_come=True)

    def results(self, rival: Callable[[], Outcome | None], seconds: float) -> Generator[Outcome]:
        self._rival, end = rival, time.monotonic() + seconds
        self._advance(more_to_come=True)
        while not self._finished and (rival() is None or time.monotonic() < end):
            if self._pool.seconds_empty() > self._patience:
                raise self._pool.no_workers_error()
            self._dispatch(more_to_come=False)
            _wait([*self._pool.openings(), *(batch.answer for batch in self._all_batches())])
            self._advance(more_to_come=True)
        while self._finished:
            self._note_pace(self._finished[0])
            yield self._finished.popleft()
        self._dispatch(more_to_come=True)

    def compare(self, finalists: Sequence[Outcome], seconds: float) -> list[Outcome]:
        # The final avoids a worker with an old unanswered batch, which may be stuck or gone.
        oldest_batch = {member: own[0].sent for member, own in self._batches.items() if own}
        self._drop_work()
        pool, sent = self._pool, [*map(wire.outcome_to_json, finalists)]
        for _ in range(MOST_LOSSES):
            if not self._await_member():
                break
            timer = max(pool.ready(), key=lambda member: oldest_batch.get(member, math.inf))
            answer = pool.ask(timer, "compare", finalists=sent, seconds=seconds)
            while not answer.done():
                _wait([answer])
                pool.refresh()
            if rounds := pool.read(timer, answer):
                pairs = zip(finalists, rounds, strict=True)
                return [dataclasses.replace(each, times=times) for each, times in pairs]
            pool.dismiss(timer, "the final broke down there")
        choice.warn(
            "no worker could time the finalists, so the untuned schedule stands. The trials are "
            "in the log: run again to have the best of them timed."
        )
        return []

    def limits(self) -> dict[str, float]:
        """The highest limits reported so far. Waiting for more would leave workers idle."""
        if self._probe and self._probe.done():
            with contextlib.suppress(wire.Lost, Error):
                found = self._probe.result().items()
                self._limits |= {k: max(rate, self._limits.get(k, 0)) for k, rate in found}
            self._probe = None
        if self._probe is None and (ready := self._pool.ready()):
            self._probe = self._pool.ask(ready[0], "limits")
        return dict(self._limits)

    def close(self) -> None:
        self._drop_work()
        self._pool.close()

    def _advance(self, more_to_come: bool) -> None:
        self._pool.refresh()
        if self._pool.first_outcome and not self._opened:
            self._opened = True
            self._finished.append(self._pool.first_outcome)
        for member, batches in list(self._batches.items()):
            for batch in [batch for batch in batches if batch.answer.done()]:
                if answer := self._pool.read(member, batch.answer):
                    batches.remove(batch)
                    self._finished += [Outcome(**each | {"rival": batch.rival}) for each in answer]
            if member not in self._pool.members:
                self._take_back(self._batches.pop(member))
        self._dispatch(more_to_come)

    def _note_pace(self, outcome: Outcome) -> None:
        if outcome.build_seconds:
            self._builds.append(outcome.build_seconds)
            tasks = len(self._pool.members) / statistics.fmean(self._builds)
            self._rounds = min(int(tasks / MOST_TASKS_A_SECOND) + 1, MOST_ROUNDS)

    def _take_back(self, batches: Sequence[Batch]) -> None:
        if batches:
            self._losses.update(batches[0].traces)  # The others had not been started.
        for batch in reversed(batches):
            batch.answer.cancel()
            for trace in reversed(batch.traces):
                if self._losses[trace] < MOST_LOSSES:
                    self._queue.appendleft(trace)
                else:
                    message = f"{MOST_LOSSES} workers were lost while they measured it"
                    self._finished.append(Outcome(trace, "crashed", message=message))

    def _dispatch(self, more_to_come: bool) -> None:
        """Only full batches go out while there is more to come."""
        rival, ready = self._rival(), self._pool.ready()
        while self._queue and ready and (rival or not (self._finished or self._all_batches())):
            member = min(ready, key=lambda member: len(self._batches.get(member, ())))
            batches = self._batches.setdefault(member, [])
            size = member.device.slots * self._rounds if rival else 1
            if len(batches) >= BATCHES_EACH or (more_to_come and len(self._queue) < size):
                return
            traces, sent = self._next_batch(size), rival and wire.outcome_to_json(rival)
            answer = self._pool.ask(member, "measure", traces=traces, rival=sent)
            batches.append(Batch(traces, rival, answer))

    def _next_batch(self, size: int) -> list[TraceText]:
        """A candidate that may have killed a worker goes alone, so that no other is blamed."""
        traces = [self._queue.popleft()]
        while self._queue and len(traces) < size:
            if traces[0] in self._losses or self._queue[0] in self._losses:
                break
            traces.append(self._queue.popleft())
        return traces

    def _await_member(self) -> bool:
        self._pool.refresh()
        while not self._pool.ready():
            if self._pool.seconds_empty() > SHORT_WAIT_SECONDS:
                return False
            _wait(self._pool.openings())
            self._pool.refresh()
        return True

    def _all_batches(self) -> list[Batch]:
        return [batch for batches in self._batches.values() for batch in batches]

    def _drop_work(self) -> None:
        for answer in filter(None, [self._probe, *(each.answer for each in self._all_batches())]):
            answer.cancel()
        self._probe = None
        self._queue.clear()
        self._batches.clear()


def _wait(answers: Sequence[Answer]) -> None:
    """Until one has come, or it is time to look for new workers."""
    if answers:
        futures.wait(answers, choice.POLL_SECONDS, futures.FIRST_COMPLETED)
    else:
        time.sleep(choice.POLL_SECONDS)
