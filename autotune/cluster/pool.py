"""The workers of one run, as they join, are checked on its first candidate, and leave."""

import contextlib
import os
import time
from collections.abc import Mapping
from concurrent import futures
from dataclasses import dataclass, field
from typing import Any

from autotune.cluster import choice, wire
from autotune.cluster.roster import Cluster, WorkerDevice
from autotune.measure import Outcome, TraceText
from tensorsched.errors import Error

# If this many workers in a row are lost while they measure one candidate, it is blamed.
MOST_LOSSES = 3
CLOSING_SECONDS = 1.0

Answer = futures.Future[Any]


@dataclass(eq=False)
class Member:
    """A worker in this run. Its first request, the `opening`, measures the first candidate."""

    device: WorkerDevice
    session: str = field(default_factory=lambda: os.urandom(8).hex())
    opening: Answer | None = None
    losses_before: int = 0
    ready: bool = False


class WorkerPool:
    """Workers with the same kind of chip. `first_outcome` is from the first one to answer."""

    def __init__(
        self,
        cluster: Cluster,
        requested: choice.DeviceRequest,
        workload: Mapping[str, object],
        patience: float,
    ) -> None:
        self._cluster, self._requested, self._workload = cluster, requested, workload
        self._kind = choice.choose_kind(cluster, requested, patience)
        self.target = requested.target_on(self._kind)
        self.first: TraceText | None = None
        self.first_outcome: Outcome | None = None
        self.members: list[Member] = []
        self._considered: set[tuple[str, str]] = set()
        self._problems: dict[str, str] = {}
        self._opening_losses = 0
        self._empty_since: float | None = None
        self.refresh()

    def ready(self) -> list[Member]:
        return [member for member in self.members if member.ready]

    def openings(self) -> list[Answer]:
        return [each.opening for each in self.members if each.opening and not each.ready]

    def refresh(self) -> None:
        """Take in new workers and drop lost ones, without waiting for any."""
        self._admit_new_workers()
        for member in list(self.members):
            if not member.ready:
                self._open(member)
            elif member.device.worker not in self._cluster.link.workers:
                self._lose(member)

    def ask(self, member: Member, request: str, **arguments: object) -> Answer:
        worker = member.device.worker
        return self._cluster.link.ask(worker, request, session=member.session, **arguments)

    def read(self, member: Member, answer: Answer) -> Any:
        """A worker's answer. If the worker failed, it is removed and the result is None."""
        try:
            return answer.result()
        except wire.Lost:
            self._lose(member)
        except Error as error:
            self.dismiss(member, str(error))
        return None

    def dismiss(self, member: Member, problem: str) -> None:
        """Remove a worker for good. A worker that was merely lost may join again."""
        if member in self.members:
            self.members.remove(member)
            self.ask(member, "close")
            if not self.members and self.first_outcome is None:
                raise Error(f"worker {member.device.worker}: {problem}")
            self._leave_out(member.device.worker, problem)

    def seconds_empty(self) -> float:
        """For how long there has been no worker."""
        if not self.members and self._empty_since is None:
            self._empty_since = time.monotonic()
            choice.warn("the run has no workers left, and waits for one to join.")
        return 0 if self._empty_since is None else time.monotonic() - self._empty_since

    def no_workers_error(self) -> Error:
        return choice.no_workers(
            self._cluster, self._requested, self.seconds_empty(), self._problems
        )

    def close(self) -> None:
        with contextlib.suppress(Error):  # Workers tidy up by themselves too, after a while.
            self._cluster.link.check()
            answers = [self.ask(member, "close") for member in self.members]
            for late in (*futures.wait(answers, CLOSING_SECONDS).not_done, *self.openings()):
                late.cancel()

    def _admit_new_workers(self) -> None:
        newcomers: dict[tuple[str, str], list[WorkerDevice]] = {}
        for each in self._cluster.known():
            if (identity := (each.worker, each.birth)) not in self._considered:
                newcomers.setdefault(identity, []).append(each)
        self._considered.update(newcomers)
        for (worker, _), devices in newcomers.items():
            fitting = [each for each in devices if self._requested.fits(each.spec, each.target)]
            if like := [each for each in fitting if choice.kind_of(each) == self._kind]:
                self.members.append(Member(like[0]))
                self._empty_since = None
            elif fitting:
                theirs, ours = choice.chip_of(fitting[0].target), choice.chip_of(self._kind)
                problem = f"its {theirs} is unlike this run's {ours}. Choose with device=."
                self._leave_out(worker, problem)
        for worker, problem in self._cluster.problems.items():
            self._leave_out(worker, problem)

    def _open(self, member: Member) -> None:
        device = member.device
        if member.opening is None and self.first is not None:
            run = {
                "workload": self._workload,
                "target": self._requested.target_on(device.target).name,
            }
            own = {"birth": device.birth, "slots": device.slots}
            member.opening = self.ask(member, "open", first=self.first, **run, **own)
            member.losses_before = self._opening_losses
        if member.opening is None or not member.opening.done():
            return
        if answer := self.read(member, member.opening):
            outcome = Outcome(**answer[0])
            self.first_outcome = self.first_outcome or outcome
            if outcome.status == "ok" or self.first_outcome.status != "ok":
                member.ready, self._opening_losses = True, 0
            else:
                why = f"{outcome.status}: {outcome.message}"
                self.dismiss(member, f"the untuned schedule's outcome there was {why}")
        elif isinstance(member.opening.exception(), wire.Lost):
            # Workers that are lost together, as in a power cut, count as one.
            self._opening_losses = max(self._opening_losses, member.losses_before + 1)
            if not self.members and self._opening_losses >= MOST_LOSSES:
                raise Error(
                    f"{MOST_LOSSES} workers in a row were lost while they measured the untuned "
                    "schedule. See their logs: the kernel's arrays may not fit in their memory."
                )

    def _lose(self, member: Member) -> None:
        if member in self.members:
            self.members.remove(member)
            self._cluster.forget(member.device.worker)
            self._considered.discard((member.device.worker, member.device.birth))

    def _leave_out(self, worker: str, problem: str) -> None:
        if problem not in self._problems.values():
            choice.warn(f"worker {worker} is left out: {problem}")
        self._problems[worker] = problem
