"""The workers of one run, as they join, prove themselves on its first candidate, and go."""

import contextlib
import os
import time
from collections.abc import Mapping
from concurrent import futures
from dataclasses import dataclass, field
from typing import Any

from autotune.cluster import choice, wire
from autotune.cluster.roster import Cluster, Device
from autotune.measure import Outcome, Trace
from tensorsched.errors import Error

# After so many workers in a row were lost over one candidate, it is taken for the cause.
MOST_LOSSES = 3
CLOSING_SECONDS = 1.0

Answer = futures.Future[Any]


@dataclass(eq=False)
class Station:
    """A worker in this run. Its first request, the `opening`, measures the first candidate."""

    device: Device
    session: str = field(default_factory=lambda: os.urandom(8).hex())
    opening: Answer | None = None
    losses_before: int = 0
    ready: bool = False


class Crew:
    """All are of one kind. `first_outcome` is from whichever was the quickest to open."""

    def __init__(
        self, cluster: Cluster, wish: choice.Wish, workload: Mapping[str, object], patience: float
    ) -> None:
        self._cluster, self._wish, self._workload = cluster, wish, workload
        self._kind = choice.choose_kind(cluster, wish, patience)
        self.target = wish.target_on(self._kind)
        self.first: Trace | None = None
        self.first_outcome: Outcome | None = None
        self.stations: list[Station] = []
        self._considered: set[tuple[str, str]] = set()
        self._problems: dict[str, str] = {}
        self._opening_losses = 0
        self._deserted_at: float | None = None
        self.muster()

    def ready(self) -> list[Station]:
        return [station for station in self.stations if station.ready]

    def openings(self) -> list[Answer]:
        return [each.opening for each in self.stations if each.opening and not each.ready]

    def muster(self) -> None:
        """Catch up with who has come and gone. It does not wait."""
        self._enlist()
        for station in list(self.stations):
            if not station.ready:
                self._open(station)
            elif station.device.worker not in self._cluster.link.workers:
                self._lose(station)

    def ask(self, station: Station, request: str, **arguments: object) -> Answer:
        worker = station.device.worker
        return self._cluster.link.ask(worker, request, session=station.session, **arguments)

    def read(self, station: Station, answer: Answer) -> Any:
        """None if the worker failed, and then it is no longer one of the stations."""
        try:
            return answer.result()
        except wire.Lost:
            self._lose(station)
        except Error as error:
            self.dismiss(station, str(error))
        return None

    def dismiss(self, station: Station, problem: str) -> None:
        """Unlike a lost worker, it cannot join this run again."""
        if station in self.stations:
            self.stations.remove(station)
            self.ask(station, "close")
            if not self.stations and self.first_outcome is None:
                raise Error(f"worker {station.device.worker}: {problem}")
            self._leave_out(station.device.worker, problem)

    def absence(self) -> float:
        """For how long there has been no worker."""
        if not self.stations and self._deserted_at is None:
            self._deserted_at = time.monotonic()
            choice.warn("the run has no workers left, and waits for one to join.")
        return 0 if self._deserted_at is None else time.monotonic() - self._deserted_at

    def absence_error(self) -> Error:
        return choice.no_workers(self._cluster, self._wish, self.absence(), self._problems)

    def close(self) -> None:
        with contextlib.suppress(Error):  # Workers tidy up by themselves too, after a while.
            self._cluster.link.check()
            answers = [self.ask(station, "close") for station in self.stations]
            for late in (*futures.wait(answers, CLOSING_SECONDS).not_done, *self.openings()):
                late.cancel()

    def _enlist(self) -> None:
        newcomers: dict[tuple[str, str], list[Device]] = {}
        for each in self._cluster.known():
            if (identity := (each.worker, each.birth)) not in self._considered:
                newcomers.setdefault(identity, []).append(each)
        self._considered.update(newcomers)
        for (worker, _), devices in newcomers.items():
            fitting = [each for each in devices if self._wish.fits(each.spec, each.target)]
            if like := [each for each in fitting if choice.kind_of(each) == self._kind]:
                self.stations.append(Station(like[0]))
                self._deserted_at = None
            elif fitting:
                theirs, ours = choice.chip_of(fitting[0].target), choice.chip_of(self._kind)
                problem = f"its {theirs} is unlike this run's {ours}. Choose with device=."
                self._leave_out(worker, problem)
        for worker, problem in self._cluster.problems.items():
            self._leave_out(worker, problem)

    def _open(self, station: Station) -> None:
        device = station.device
        if station.opening is None and self.first is not None:
            run = {"workload": self._workload, "target": self._wish.target_on(device.target).name}
            own = {"birth": device.birth, "slots": device.slots}
            station.opening = self.ask(station, "open", first=self.first, **run, **own)
            station.losses_before = self._opening_losses
        if station.opening is None or not station.opening.done():
            return
        if answer := self.read(station, station.opening):
            outcome = Outcome(**answer[0])
            self.first_outcome = self.first_outcome or outcome
            if outcome.status == "ok" or self.first_outcome.status != "ok":
                station.ready, self._opening_losses = True, 0
            else:
                why = f"{outcome.status}: {outcome.message}"
                self.dismiss(station, f"the untuned schedule's outcome there was {why}")
        elif isinstance(station.opening.exception(), wire.Lost):
            # Workers that are lost together, as in a power cut, count as one.
            self._opening_losses = max(self._opening_losses, station.losses_before + 1)
            if not self.stations and self._opening_losses >= MOST_LOSSES:
                raise Error(
                    f"{MOST_LOSSES} workers in a row were lost while they measured the untuned "
                    "schedule. See their logs: the kernel's arrays may not fit in their memory."
                )

    def _lose(self, station: Station) -> None:
        if station in self.stations:
            self.stations.remove(station)
            self._cluster.forget(station.device.worker)
            self._considered.discard((station.device.worker, station.device.birth))

    def _leave_out(self, worker: str, problem: str) -> None:
        if problem not in self._problems.values():
            choice.warn(f"worker {worker} is left out: {problem}")
        self._problems[worker] = problem
