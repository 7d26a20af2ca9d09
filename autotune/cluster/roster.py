"""Which workers a cluster has at the moment, and what each says of its devices."""

import contextlib
import itertools
import re
import time
from collections.abc import Iterator
from concurrent import futures
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from autotune.cluster import wire
from tensorsched.errors import Error
from tensorsched.graph.devices import DeviceSpec
from tensorsched.target import Target

if TYPE_CHECKING:
    from autotune.cluster.link import Link

# A worker that is busy with other tasks is not waited for any longer. It may still join later.
ANSWER_SECONDS = 10.0
_USUAL_JOB = "worker"
# `dask worker --name gpu --nworkers 2` makes gpu-0 and gpu-1, and a LocalCluster 0 and 1.
_NAME = re.compile(r"([A-Za-z][\w.-]*?)(?:-(\d{1,9}))?|(\d{1,9})", re.ASCII)


@dataclass(frozen=True)
class WorkerDevice:
    """A worker's processor, or one of its GPUs. `target` is as that worker resolves it."""

    spec: DeviceSpec
    target: Target
    worker: str
    """The worker's address."""
    slots: int
    """How many candidates the worker compiles at once."""
    birth: str = field(repr=False)
    """A random token that changes when the worker restarts, even at the same address."""


class Cluster:
    """A connection that can serve many runs. `problems` says why some workers cannot be used."""

    def __init__(self, link: "Link") -> None:
        self.link = link
        self.problems: dict[str, str] = {}
        self.kinds: dict[object, Target] = {}  # the kind of chip chosen for each request
        self.unanswered: dict[str, futures.Future[Any]] = {}
        self._asked_at = 0.0
        self._devices: dict[str, list[WorkerDevice]] = {}

    def devices(self) -> list[WorkerDevice]:
        """The devices of all workers that answer within a few seconds, sorted by name."""
        self._ask_newcomers()
        futures.wait(self.unanswered.values(), self._asked_at + ANSWER_SECONDS - time.monotonic())
        return sorted(self.known(), key=lambda each: (each.spec.job, each.spec.task))

    def known(self) -> list[WorkerDevice]:
        """The devices of the workers that have answered so far."""
        self._ask_newcomers()
        for worker in sorted(w for w, answer in self.unanswered.items() if answer.done()):
            try:
                self._register(worker, **self.unanswered.pop(worker).result())
            except Error as error:
                self.problems[worker] = str(error)
            except wire.Lost:
                continue
        return [device for own in self._devices.values() for device in own]

    def forget(self, worker: str) -> None:
        """Drop what is known of a worker. If it is still there or comes back, it is asked again."""
        self._devices.pop(worker, None)
        self.problems.pop(worker, None)

    def close(self) -> None:
        for answer in self.unanswered.values():
            answer.cancel()
        self.link.close()

    def _ask_newcomers(self) -> None:
        self.link.check()
        present, heard = self.link.workers, self._devices.keys() | self.problems.keys()
        for worker in heard - present:
            self.forget(worker)
        for worker in present - heard - self.unanswered.keys():
            self.unanswered[worker] = self.link.ask(worker, "describe")
            self._asked_at = time.monotonic()

    def _register(
        self, worker: str, name: str, birth: str, slots: int, targets: list[dict[str, Any]]
    ) -> None:
        job, task = self._job_and_task(name)
        self._devices[worker] = []
        for target in map(wire.target_from_json, targets):
            kind, number = ("GPU", target.gpu.device) if target.gpu else ("CPU", 0)
            spec = DeviceSpec(job, 0, task, kind, number)
            self._devices[worker].append(WorkerDevice(spec, target, worker, slots, birth))

    def _job_and_task(self, name: str) -> tuple[str, int]:
        if match := _NAME.fullmatch(name):
            return match[1] or _USUAL_JOB, int(match[2] or match[3] or 0)
        taken = {(own[0].spec.job, own[0].spec.task) for own in self._devices.values()}
        return next(
            n for n in zip(itertools.repeat(_USUAL_JOB), itertools.count()) if n not in taken
        )


@contextlib.contextmanager
def connect(cluster: object) -> Iterator[Cluster]:
    """From an address, a `distributed.Client` or a `Cluster`. It closes only what it opens."""
    if isinstance(cluster, Cluster):
        yield cluster
        return
    try:
        from autotune.cluster.link import Link
    except ImportError as error:
        raise Error(
            f'tuning on a cluster needs Dask: {error}. Run: pip install "tensorsched[cluster]"'
        ) from None
    with contextlib.closing(Cluster(Link(cluster))) as opened:
        yield opened
