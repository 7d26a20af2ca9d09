"""The part that runs in a Dask worker. Candidates run in child processes, so none can kill it."""

import contextlib
import math
import os
import threading
import time
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from distributed import get_worker

from autotune.cluster import wire
from autotune.measure import Outcome, TraceText, channel
from autotune.measure.local import FIRST_LIMIT_SECONDS, LocalMeasurer, builders_here
from autotune.measure.lock import MachineLock
from autotune.measure.process import Supply, Worker
from tensorsched.errors import Error
from tensorsched.graph.placement import devices
from tensorsched.target import resolve_target

# A run that is idle for this long is closed, since a client that was killed never closes it.
IDLE_SECONDS = 120.0
# Dask's nanny sets this. It makes allocating a kernel's outputs slower than it is for users.
_DASK_SETTING = "MALLOC_TRIM_THRESHOLD_"


class PatientLock(MachineLock):
    """The client keeps the budget, so a worker waits for as long as a measurement may take."""

    def acquire(self, *, exclusive: bool, patience: float = 0) -> bool:
        return super().acquire(exclusive=exclusive, patience=FIRST_LIMIT_SECONDS)


class WarmSupply(Supply):
    """Keeps processes for the next run, which then need not wait for their imports."""

    def __init__(self) -> None:
        self._idle: list[tuple[float, Worker]] = []
        self._guard = threading.Lock()
        self._starter = ThreadPoolExecutor(1)  # A process dies with the thread that started it.

    def take(self) -> Worker:
        self.sweep()
        with self._guard:
            if self._idle:
                return self._idle.pop()[1]
        environment = {name: text for name, text in os.environ.items() if name != _DASK_SETTING}
        return self._starter.submit(Worker, environment).result()

    def leave(self, worker: Worker) -> None:
        with self._guard:
            self._idle.append((time.monotonic(), worker))

    def sweep(self) -> None:
        with self._guard:
            for since, worker in list(self._idle):
                if time.monotonic() - since > IDLE_SECONDS or not worker.alive:
                    self._idle.remove((since, worker))
                    worker.close()


class Session:
    """One run on one device. Between requests it does no work and holds no lock."""

    def __init__(
        self, workload: Mapping[str, object], target: str, slots: int, supply: Supply
    ) -> None:
        self.turn, self.used = threading.Lock(), time.monotonic()
        self._lock = PatientLock()
        self._measurer = LocalMeasurer(
            workload, resolve_target(target), slots=slots, lock=self._lock, supply=supply
        )
        self._lock.release()

    def measure(self, traces: Sequence[TraceText], rival: dict[str, Any] | None) -> object:
        against = Outcome(**rival) if rival else None
        outcomes: list[Outcome] = []
        with self._working():
            for trace in traces:
                self._measurer.submit(trace)
            while len(outcomes) < len(traces):
                outcomes += self._measurer.results(lambda: against, math.inf)
        return [*map(wire.outcome_to_json, outcomes)]

    def compare(self, finalists: Sequence[dict[str, Any]], seconds: float) -> object:
        with self._working():
            outcomes = self._measurer.compare([Outcome(**each) for each in finalists], seconds)
        return [each.times for each in outcomes]

    def limits(self) -> object:
        with self._working():
            return self._measurer.limits()

    def close(self) -> None:
        self._measurer.close()

    @contextlib.contextmanager
    def _working(self) -> Iterator[None]:
        self._lock.acquire(exclusive=False)
        try:
            yield
        finally:
            self._lock.release()
            self.used = time.monotonic()


class Agent:
    """The requests, which may come from several clients and on several of Dask's threads."""

    def __init__(self) -> None:
        # A worker that is started again may get the same address, even with another chip.
        self._birth = os.urandom(8).hex()
        self._sessions: dict[str, Session] = {}
        self._supply = WarmSupply()
        threading.Thread(target=self._keep_tidy, daemon=True).start()

    def describe(self) -> object:
        worker = get_worker()
        targets = [resolve_target("cpu")]
        for device in devices("cpu")[1:]:
            with contextlib.suppress(Error):  # a GPU that is too old
                targets.append(resolve_target(device.target))
        return {
            "name": str(worker.name),
            "birth": self._birth,
            "slots": min(worker.state.nthreads, builders_here()),
            "targets": [*map(wire.target_to_json, targets)],
        }

    def open(self, session: str, birth: str, first: TraceText, **arguments: Any) -> object:
        """`first` sets the time limits here, and the results that later ones are checked by."""
        if birth != self._birth:
            raise wire.Lost
        self._sessions[session] = Session(supply=self._supply, **arguments)
        return self.within(session, "measure", traces=[first], rival=None)

    def within(self, session: str, request: str, **arguments: object) -> object:
        if (found := self._sessions.get(session)) is None:
            raise wire.Lost
        with found.turn:
            if session not in self._sessions:
                raise wire.Lost
            if request == "close":
                del self._sessions[session]
            return getattr(found, request)(**arguments)

    def tidy(self) -> None:
        for name, session in list(self._sessions.items()):
            if time.monotonic() - session.used > IDLE_SECONDS and not session.turn.locked():
                with contextlib.suppress(wire.Lost):
                    self.within(name, "close")
        self._supply.sweep()

    def _keep_tidy(self) -> None:
        while True:
            time.sleep(IDLE_SECONDS / 4)
            self.tidy()


_agent = Agent()


def serve(release: str, message: bytes) -> bytes | str:
    """The one task that clients send. If the releases differ, the answer is this one's name."""
    if release != wire.release():
        return wire.release()
    request, arguments = channel.unpack(message)
    try:
        if request in ("describe", "open"):
            return channel.pack(["ok", getattr(_agent, request)(**arguments)])
        return channel.pack(["ok", _agent.within(request=request, **arguments)])
    except wire.Lost:
        return channel.pack(["lost", None])
    except Error as error:
        return channel.pack(["error", str(error)])
