"""Measuring on this machine: a process for each core compiles, and one more checks and times."""

import contextlib
import dataclasses
import math
import signal
import threading
import time
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from concurrent import futures
from typing import Any

from autotune.measure import Outcome, TraceText
from autotune.measure.inputs import Case
from autotune.measure.lock import MachineLock
from autotune.measure.probes import with_size_inputs
from autotune.measure.process import Failure, Supply, Worker
from tensorsched.errors import Error
from tensorsched.language import serial
from tensorsched.language.definition import Computation
from tensorsched.schedule.instruction_set import defined_by_users
from tensorsched.target import Target, resolve_target

# Kernels are timed one at a time, so more builders than this would only wait for the timer.
MOST_BUILDERS = 8
# A candidate gets this long to compile and again to run, plus a multiple of what the first took.
GRACE_SECONDS = 3.0
GRACE_FACTOR = 10
FIRST_LIMIT_SECONDS = 600.0
LONGEST_WAIT_SECONDS = 60.0
# The share of the remaining time that may be spent waiting for other tuners to finish timing.
WAITING_SHARE = 0.25


def workload_of(computation: Computation, cases: Sequence[Case], seed: int) -> dict[str, object]:
    """What is to be measured, in a form that can be sent to another process or machine."""
    called = with_size_inputs(computation)
    empty = [b""] * (len(called.inputs) - len(computation.inputs))
    return {
        "computation": serial.to_json(called),
        "constants": [array.tobytes() for array in computation.constant_values],
        "cases": [
            [dict(sizes), None if arrays is None else [*(x.tobytes() for x in arrays), *empty]]
            for sizes, arrays in cases
        ],
        "seed": seed,
        "instructions": defined_by_users(),
    }


def builders_here() -> int:
    return min(resolve_target("cpu").threads, MOST_BUILDERS)


class LocalMeasurer:
    """Builders are stopped while a kernel is timed, and go on from there afterwards."""

    # Here the search and the timing take turns, so proposing faster would not help.
    has_idle_workers = False

    def __init__(
        self,
        workload: Mapping[str, object],
        target: Target,
        *,
        slots: int | None = None,
        lock: MachineLock | None = None,
        supply: Supply | None = None,
    ) -> None:
        self.slots = slots or builders_here()
        self._on_gpu = target.gpu is not None
        self._workload, self._supply = {**workload, "target": target.name}, supply or Supply()
        self._task = {key: self._workload[key] for key in ("computation", "target")}
        self._task["instructions"] = self._workload.pop("instructions")  # only builders need them
        self._run_limit = FIRST_LIMIT_SECONDS
        self._first_build: futures.Future[Outcome] | None = None
        self._pending: dict[TraceText, futures.Future[Outcome]] = {}
        self._builders: dict[int, Worker] = {}  # by the thread that talks to each
        self._building = True
        self._builder_threads = futures.ThreadPoolExecutor(self.slots)
        self._timer_thread = futures.ThreadPoolExecutor(1)
        self._lock = lock or MachineLock()
        self._lock.acquire(exclusive=False, patience=GRACE_SECONDS / 10)
        self._start_timer()

    def submit(self, trace: TraceText) -> None:
        if first := self._first_build:
            build = self._builder_threads.submit(self._build_later, trace, first)
        else:
            build = self._builder_threads.submit(self._build, trace, FIRST_LIMIT_SECONDS)
            self._first_build = build
        self._pending[trace] = build

    def results(self, rival: Callable[[], Outcome | None], seconds: float) -> Generator[Outcome]:
        end = time.monotonic() + seconds
        first = rival() is None
        if first:
            futures.wait([self._timer_ready, *list(self._pending.values())[:1]])
        self._await_builds((time.monotonic() + end) / 2)  # what is built must be timed too
        with self._alone(end):
            for trace, build in list(self._pending.items()):
                against = rival()
                if time.monotonic() >= end if against else not build.done():
                    break
                if build.done():
                    del self._pending[trace]
                    yield self._race(build.result(), against)

    def compare(self, finalists: Sequence[Outcome], seconds: float) -> list[Outcome]:
        end = time.monotonic() + seconds
        self._dismiss_builders()
        modules = [each.module for each in finalists]
        limit = seconds + self._run_limit * len(modules)
        with self._alone(end), contextlib.suppress(Failure):
            timer = self._ready_timer()
            left = max(end - time.monotonic(), (1 - WAITING_SHARE) * seconds)
            rounds = timer.ask("compare", limit, modules=modules, seconds=left)
            pairs = zip(finalists, rounds, strict=True)
            return [dataclasses.replace(each, times=times) for each, times in pairs]
        return []

    def limits(self) -> dict[str, float]:
        with self._alone(time.monotonic() + GRACE_SECONDS), contextlib.suppress(Failure):
            return dict(self._ready_timer().ask("limits", self._run_limit))
        return {}

    def close(self) -> None:
        if preparing := not self._timer_ready.done():
            self._timer.signal(signal.SIGKILL)
        self._dismiss_builders()
        self._timer_thread.shutdown()
        (Worker.close if preparing else self._supply.leave)(self._timer)
        self._lock.close()

    def _await_builds(self, end: float) -> None:
        """Wait only until a builder is idle, so that one slow build does not hold up the rest."""
        builds = list(self._pending.values())
        while unfinished := [build for build in builds if not build.done()]:
            left = min(end - time.monotonic(), LONGEST_WAIT_SECONDS)
            if left <= 0 or len(unfinished) < min(self.slots, len(builds)):
                return
            futures.wait(unfinished, left, futures.FIRST_COMPLETED)

    @contextlib.contextmanager
    def _alone(self, end: float) -> Iterator[None]:
        def acquire(exclusive: bool) -> None:
            patience = min((end - time.monotonic()) * WAITING_SHARE, LONGEST_WAIT_SECONDS)
            self._lock.acquire(exclusive=exclusive, patience=patience)

        self._signal_builders(signal.SIGSTOP)
        acquire(exclusive=True)
        yield
        if self._building:
            acquire(exclusive=False)
            self._signal_builders(signal.SIGCONT)

    def _race(self, built: Outcome, rival: Outcome | None) -> Outcome:
        if built.status != "ok":
            return built
        timer, start = self._ready_timer(), time.monotonic()
        try:
            against = rival and rival.module
            times, ratio = timer.ask("race", self._run_limit, module=built.module, rival=against)
        except Failure as failure:
            # It may have spoilt the inputs for those that follow, or the GPU's context for good.
            if failure.status == "wrong" or self._on_gpu:
                timer.close()
            return Outcome(built.trace, failure.status, message=str(failure))
        if self._run_limit == FIRST_LIMIT_SECONDS:
            # A result that looks wrong costs several more evaluations of the reference.
            first = time.monotonic() - start + self._timer_ready.result()
            self._run_limit = GRACE_SECONDS + GRACE_FACTOR * first
        return dataclasses.replace(built, times=times, ratio=ratio)

    def _start_timer(self) -> None:
        self._timer = self._supply.take()
        self._timer_ready: futures.Future[Any] = self._timer_thread.submit(
            self._timer.ask, "prepare", FIRST_LIMIT_SECONDS, **self._workload
        )

    def _ready_timer(self) -> Worker:
        if self._timer_ready.done() and not self._timer.alive:
            self._timer.close()
            self._start_timer()
        try:
            self._timer_ready.result()
        except Failure as failure:
            raise Error(f"cannot check candidates against the reference: {failure}") from None
        return self._timer

    def _build_later(self, trace: TraceText, first: futures.Future[Outcome]) -> Outcome:
        """Build any candidate but the first, whose build time sets the time limit.

        If the first is not built yet, try with a short limit, and wait for it only after a timeout.
        """
        if not first.done():
            outcome = self._build(trace, GRACE_SECONDS)
            if outcome.status != "timeout":
                return outcome
        return self._build(trace, GRACE_SECONDS + GRACE_FACTOR * first.result().build_seconds)

    def _build(self, trace: TraceText, limit: float) -> Outcome:
        thread = threading.get_ident()
        if thread in self._builders and not self._builders[thread].alive:
            self._builders.pop(thread).close()
        if thread not in self._builders:
            self._builders[thread] = self._supply.take()
        if not self._building:  # it may have started just too late to be dismissed
            self._builders[thread].signal(signal.SIGKILL)
        try:
            # Its limit is on processor time, which stands still while it is stopped.
            module, seconds = self._builders[thread].ask(
                "build", math.inf, **self._task, trace=trace, seconds=limit
            )
        except Failure as failure:
            return Outcome(trace, failure.status, message=str(failure))
        return Outcome(trace, "ok", module=module, build_seconds=seconds)

    def _signal_builders(self, number: int) -> None:
        for builder in list(self._builders.values()):
            builder.signal(number)

    def _dismiss_builders(self) -> None:
        self._building = False
        self._builder_threads.shutdown(wait=False, cancel_futures=True)
        idle = not self._pending
        self._signal_builders(signal.SIGCONT if idle else signal.SIGKILL)
        self._builder_threads.shutdown()
        self._pending.clear()
        while self._builders:
            (self._supply.leave if idle else Worker.close)(self._builders.popitem()[1])
