"""Compiles a graph's distinct kernels, on every core when there are enough of them.

Scheduling and lowering hold the GIL, so that takes processes. They only save time: whatever one
fails to deliver is compiled here, and so its errors are raised here too.
"""

import contextlib
import dataclasses
import json
import subprocess
import sys
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence

from tensorsched import records, settings, system
from tensorsched.builder import Trace, emitted_for, first_that_fits, module_key, schedule_for
from tensorsched.codegen.emit import Emitted
from tensorsched.codegen.module import Module
from tensorsched.ir.expr import Expr
from tensorsched.language import serial
from tensorsched.language.definition import Computation
from tensorsched.processes import start_python
from tensorsched.runtime.cache import cached_module, decode_module, encode_module, stored_module
from tensorsched.schedule import Schedule
from tensorsched.schedule.instruction_set import define_again, defined_by_users
from tensorsched.target import Target, resolve_target

# A process takes about as long to start as this many kernels take to compile.
_JOBS_A_PROCESS = 6
_QUIET_SECONDS = 1.0


@dataclasses.dataclass(frozen=True, eq=False)
class Job:
    computation: Computation
    overlapping: tuple[int, ...]  # slots that may be the same memory
    trace: Trace | None = None  # in place of the records
    facts: frozenset[Expr] = frozenset()  # as `lower_program` takes them; only for inlined code

    def key(self, trace: Trace | None, target: Target) -> str:
        ending = json.dumps(self.overlapping) if self.overlapping else ""
        return module_key(self.computation, trace, target, False) + ending

    def emitted(self, schedule: Schedule, target: Target) -> Emitted:
        return emitted_for(self.computation, schedule, target, False, self.overlapping, self.facts)


def emit_job(job: Job, target: Target, log: records.Log) -> Emitted:
    if job.trace:
        return job.emitted(schedule_for(job.computation, job.trace, target), target)
    return first_that_fits(job.computation, target, log, lambda _, s: job.emitted(s(), target))


def compile_all(jobs: Sequence[Job], target: Target, log: records.Log) -> list[Module]:
    ready: dict[str, Module] = {}
    waiting: deque[tuple[Job, Trace | None]] = deque()
    for job in jobs:
        found = [] if job.trace else records.find(job.computation, target, log)
        trace = found[0].trace if found else job.trace
        if not settings.dump_dir() and (module := stored_module(key := job.key(trace, target))):
            ready[key] = module
        else:
            waiting.append((job, trace))

    def module_of(job: Job) -> Module:
        def made(trace: Trace | None, plan: Callable[[], Schedule]) -> Module:
            if (key := job.key(trace, target)) not in ready:
                ready[key] = job.emitted(plan(), target).compiled(target)
                cached_module(key, lambda: ready[key])
            return ready[key]

        if job.trace:
            return made(job.trace, lambda: schedule_for(job.computation, job.trace, target))
        return first_that_fits(job.computation, target, log, made)

    count, own = len(waiting), {}
    helpers = min(system.usable_cores() - 1, count // _JOBS_A_PROCESS)
    if not sys.executable or getattr(sys, "frozen", False):  # It would not be Python.
        helpers = 0
    with _helping(helpers, waiting, target, ready), _progress(count) as show:
        for job, _ in _taken(waiting):
            show(count - len(waiting) - 1)
            own[job] = module_of(job)
    return [own.get(job) or module_of(job) for job in jobs]


def _taken(waiting: deque[tuple[Job, Trace | None]]) -> Iterator[tuple[Job, Trace | None]]:
    """Several threads may take from one queue."""
    with contextlib.suppress(IndexError):
        while True:
            yield waiting.popleft()


@contextlib.contextmanager
def _progress(count: int) -> Iterator[Callable[[int], None]]:
    """One line on a terminal, once the wait is long enough to wonder."""
    start, shown = time.monotonic(), False

    def show(done: int) -> None:
        nonlocal shown
        if time.monotonic() - start > _QUIET_SECONDS and sys.stderr and sys.stderr.isatty():
            print(f"\rCompiling kernel {done + 1} of {count}", end="", file=sys.stderr, flush=True)
            shown = True

    try:
        yield show
    finally:
        if shown:
            print("\r\x1b[K", end="", file=sys.stderr, flush=True)


@contextlib.contextmanager
def _helping(
    count: int, waiting: deque[tuple[Job, Trace | None]], target: Target, ready: dict[str, Module]
) -> Iterator[None]:
    """Meanwhile, `count` processes take from `waiting` and add to `ready`."""
    helpers: list[tuple[subprocess.Popen[bytes], threading.Event, threading.Thread]] = []
    try:
        for _ in range(count):
            try:
                process = start_python(
                    __name__, "serve", stdin=subprocess.PIPE, stderr=subprocess.DEVNULL
                )
            except OSError:
                break
            started = threading.Event()
            feeder = threading.Thread(target=_feed, args=(process, started, waiting, target, ready))
            helpers.append((process, started, feeder))
            feeder.start()
        yield
        for _, started, feeder in helpers:
            if started.is_set():
                feeder.join()
    finally:
        for process, _, feeder in helpers:
            process.kill()
            feeder.join()
            with contextlib.suppress(OSError), process:  # closes its pipes
                pass


def _feed(
    process: "subprocess.Popen[bytes]",
    started: threading.Event,
    waiting: deque[tuple[Job, Trace | None]],
    target: Target,
    ready: dict[str, Module],
) -> None:
    assert process.stdin and process.stdout
    with contextlib.suppress(OSError, ValueError):
        if process.stdout.readline() != b"ready\n":
            return
        started.set()
        for job, trace in _taken(waiting):
            request = serial.to_json(job.computation), job.overlapping, trace, defined_by_users()
            process.stdin.write(
                json.dumps([*request, target.name, target.threads]).encode() + b"\n"
            )
            process.stdin.flush()
            # Under the key that the helper worked out, so that any difference only wastes work.
            key, size = json.loads(process.stdout.readline())
            if size and len(body := process.stdout.read(size)) == size:
                ready[key] = decode_module(body)


def serve() -> None:
    """A helper process. It ends when its input does."""
    answers = sys.stdout.buffer
    answers.write(b"ready\n")
    answers.flush()
    for line in sys.stdin.buffer:
        data, overlapping, trace, instructions, name, threads = json.loads(line)
        key, body = "", b""
        with contextlib.suppress(Exception):
            define_again(instructions)
            # The sender has proved the reads, and a schedule needs no constants' contents.
            job = Job(serial.outline(data), tuple(overlapping))
            target = dataclasses.replace(resolve_target(name), threads=threads)
            key, schedule = job.key(trace, target), schedule_for(job.computation, trace, target)
            module = job.emitted(schedule, target).compiled(target)
            body = encode_module(cached_module(key, lambda: module))  # noqa: B023
        answers.write(json.dumps([key, len(body)]).encode() + b"\n" + body)
        answers.flush()
