"""A worker process: compiles candidates, or checks and times them."""

import ctypes
import functools
import json
import os
import resource
import signal
import socket
import statistics
import time
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from autotune.measure import TraceText, channel, machine, timing
from autotune.measure.check import Checker
from autotune.measure.inputs import Values, aligned, example_inputs
from autotune.measure.probes import Probe, score
from autotune.measure.process import Failure
from autotune.measure.roofline import flops_and_bytes
from tensorsched import runtime
from tensorsched.builder import compile_module
from tensorsched.caching import cached_property
from tensorsched.errors import DeviceError, Error
from tensorsched.ir.expr import Buffer
from tensorsched.language import serial
from tensorsched.language.resizing import specialized
from tensorsched.language.tensor import Tensor
from tensorsched.runtime.cache import decode_module, encode_module
from tensorsched.runtime.cuda import GpuKernel, run_on_poison, to_device
from tensorsched.schedule import Schedule
from tensorsched.schedule.instruction_set import define_again
from tensorsched.target import resolve_target

_PR_SET_PDEATHSIG = 1
FINAL_ROUNDS = 31
# A candidate is dropped after its first call if that is slower than the rival by these margins,
# which cold caches and fresh pages cannot explain.
HOPELESS_RATIO, HOPELESS_SECONDS = 3, 0.05
# This is far larger than any cache, so a larger bandwidth probe would only take longer.
LARGEST_PROBE_BYTES = 1 << 28


class Builder:
    def __init__(self, computation: object, target: str) -> None:
        self._computation = serial.outline(computation)
        self._target = resolve_target(target)

    def build(self, trace: TraceText, seconds: float) -> tuple[bytes, float]:
        """The module and the processor time that it took. After `seconds`, the process dies."""
        start = time.process_time()
        signal.setitimer(signal.ITIMER_PROF, seconds)
        try:
            outputs = [Tensor(array) for array in self._computation.outputs]
            schedule = Schedule(outputs, trace=json.loads(trace))
            module = compile_module(self._computation, schedule, self._target)
        finally:
            signal.setitimer(signal.ITIMER_PROF, 0)
        return encode_module(module), time.process_time() - start


class Timer:
    """Every kernel runs in this one process, on the same arrays, and is checked before it does."""

    def __init__(
        self,
        computation: object,
        target: str,
        constants: Sequence[bytes],
        cases: Sequence[tuple[Probe, Sequence[bytes] | None]],
        seed: int,
    ) -> None:
        self._computation = serial.outline(computation)
        self._target = resolve_target(target)
        self._constants = _arrays(self._computation.constants, constants)
        for declared, values in zip(self._computation.constants, self._constants, strict=True):
            np.copyto(declared.data, values)  # type: ignore[arg-type]
        self._probes = [probe for probe, _ in cases]
        self._cases: list[tuple[list[Values], Checker]] = []
        for probe, given in cases:
            fixed = specialized(self._computation, probe)
            arrays = example_inputs(fixed, seed) if given is None else _arrays(fixed.inputs, given)
            try:
                self._cases.append((arrays, Checker(fixed, arrays, seed)))
            except IndexError as error:
                raise Error(f"{error}. Give inputs whose indices are valid as example=.") from None
        # What kernels are called with. For a GPU these are copied there once.
        self._arguments: list[Sequence[object]] = [
            [to_device(x, gpu.device or 0) for x in arrays] if (gpu := self._target.gpu) else arrays
            for arrays, _ in self._cases
        ]
        self._loaded: dict[bytes, runtime.Kernel] = {}
        self._calls: dict[bytes, timing.Runnable] = {}
        self._rival_seconds = float("inf")
        self._peak = 0.0

    def race(self, module: bytes, rival: bytes | None) -> tuple[list[float], float]:
        """The kernel's median in each round, and its time over the rival's."""
        self._loaded = {code: kernel for code, kernel in self._loaded.items() if code == rival}
        self._calls = {code: call for code, call in self._calls.items() if code == rival}
        first_call = self._checked_call(module)
        if isinstance(call := self._call(module), timing.OnDevice):
            first_call = call()  # without the copies to the GPU and back
        if first_call > HOPELESS_RATIO * self._rival_seconds + HOPELESS_SECONDS and rival:
            return [first_call], first_call / self._rival_seconds
        if rival is None:
            call()  # The first fresh output takes page faults that no later one does.
            (times,) = timing.interleave([call], 4, 12 * timing.ROUND_SECONDS)
            ratio = 1.0
        else:
            times, ratio = timing.race(call, self._call(rival))
        if self._target.gpu and ratio <= 1:  # A race between threads may not show in a first run.
            self._checked_call(module)
        self._rival_seconds = statistics.median(times) / ratio
        return times, ratio

    def _checked_call(self, module: bytes) -> float:
        """Its seconds, if its results are right."""
        kernel, times = self._kernel(module), []
        for probe, given, (_, checker) in zip(
            self._probes, self._arguments, self._cases, strict=True
        ):
            outputs, start = checker.poisoned_outputs(), time.perf_counter()
            if isinstance(kernel, GpuKernel):
                run_on_poison(kernel, given, outputs)
            else:
                kernel(*given, out=outputs)
            times.append(time.perf_counter() - start)
            if problem := checker.problem():
                sizes = "".join(f"with {name} = {value}, " for name, value in probe.items())
                raise Failure("wrong", sizes + problem)
        return score(times)

    def compare(self, modules: Sequence[bytes], seconds: float) -> list[list[float]]:
        end = time.perf_counter() + seconds
        calls = [self._call(module) for module in modules]
        return timing.interleave(calls, FINAL_ROUNDS, end - time.perf_counter())

    def limits(self) -> dict[str, float]:
        if self._target.gpu:  # There are no probes for a GPU.
            return {}
        self._peak = max(self._peak, machine.multiply_add_peak(self._target.name))
        return {"flops": self._peak, "bytes": self._bandwidth}

    @cached_property
    def _bandwidth(self) -> float:
        work = flops_and_bytes(self._computation, self._probes)
        scale = min(LARGEST_PROBE_BYTES / max(work.bytes, 1), 1)
        read, written = max(int(work.bytes_read * scale), 1), int(work.bytes_written * scale)
        return machine.bandwidth(read, written)

    def _call(self, module: bytes) -> timing.Runnable:
        if module not in self._calls:
            kernel = self._kernel(module)
            calls: list[timing.Runnable] = [
                timing.OnDevice(kernel.timer(*given))
                if isinstance(kernel, GpuKernel)
                else functools.partial(kernel, *given)
                for given in self._arguments
            ]
            self._calls[module] = timing.AtProbes(calls) if calls[1:] else calls[0]
        return self._calls[module]

    def _kernel(self, module: bytes) -> runtime.Kernel:
        if module not in self._loaded:
            self._loaded[module] = runtime.load(
                decode_module(module), self._constants, self._target, single=False, source=str
            )
        return self._loaded[module]


def _arrays(declared: Iterable[Buffer], contents: Iterable[bytes]) -> list[Values]:
    return [
        aligned(np.frombuffer(data, buffer.dtype.numpy).reshape(buffer.shape))
        for buffer, data in zip(declared, contents, strict=True)
    ]


class Server:
    """The requests. A worker serves one computation at a time."""

    _task: object = None
    _builder: Builder
    _timer: Timer

    def build(
        self, computation: object, target: str, instructions: list[Any], **arguments: Any
    ) -> object:
        if self._task != (task := (computation, target, instructions)):
            define_again(instructions)
            self._builder, self._task = Builder(computation, target), task
        return self._builder.build(**arguments)

    def prepare(self, **arguments: Any) -> float:
        start = time.perf_counter()
        self._timer = Timer(**arguments)
        return time.perf_counter() - start

    def answer(self, request: str, arguments: dict[str, Any]) -> tuple[str, object]:
        try:
            handler = self if request in ("build", "prepare") else self._timer
            return "ok", getattr(handler, request)(**arguments)
        except Failure as failure:
            return failure.status, str(failure)
        except DeviceError as error:
            return "crashed", str(error)
        except Error as error:
            return "refused", str(error)
        except Exception as error:  # One candidate's fault must not end the search.
            return "crashed", f"{type(error).__name__}: {error}"


def main(descriptor: int, parent: int) -> None:
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL))
    if os.getppid() != parent:  # it died before we could ask to die with it
        return
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    signal.signal(signal.SIGPROF, signal.SIG_DFL)
    server = Server()
    with socket.socket(fileno=descriptor) as connection:
        connection.setblocking(True)
        while True:
            channel.send(connection, server.answer(*channel.receive(connection)))
