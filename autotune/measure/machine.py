"""Measures the machine's peak arithmetic and bandwidth.

The loops are written directly in LLVM IR, so the limits do not depend on the compiler under test.
"""

import ctypes
import functools
import os
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import llvmlite.binding as llvm
import numpy as np

from autotune.measure.inputs import aligned
from tensorsched.target import resolve_target

BURST_SECONDS = 0.005
LINE_BYTES = 64
LINES_PER_STEP = 16

# Given a thread's number and a repeat count, does that many equal pieces of work.
Burst = Callable[[int, int], None]


def _cores() -> list[int]:
    """As many as a kernel uses."""
    return sorted(os.sched_getaffinity(0))[: resolve_target("cpu").threads]


class NativeLoop:
    """A compiled `void run(i64 repeats, ptr source, ptr sink)`."""

    def __init__(self, source: str, target: str = "cpu") -> None:
        llvm.initialize_native_target()
        llvm.initialize_native_asmprinter()
        named = target.partition(":")[2]
        machine = llvm.Target.from_default_triple().create_target_machine(
            cpu=named or llvm.get_host_cpu_name(),
            features="" if named else llvm.get_host_cpu_features().flatten(),
        )
        self._engine = llvm.create_mcjit_compiler(llvm.parse_assembly(source), machine)
        self._engine.finalize_object()
        signature = ctypes.CFUNCTYPE(None, ctypes.c_int64, ctypes.c_void_p, ctypes.c_void_p)
        self.run = signature(self._engine.get_function_address("run"))


class RateProbe:
    """Runs the same work on every core at once, in bursts of a few milliseconds."""

    def __init__(self, work: Burst, units_per_repeat: int) -> None:
        self._work, self._units = work, units_per_repeat
        self._repeats = 1
        work(0, 1)
        while (seconds := self._time_alone()) < BURST_SECONDS / 8:
            self._repeats *= 4
        self._repeats = max(2, round(self._repeats * BURST_SECONDS / seconds))

    def _time_alone(self) -> float:
        start = time.perf_counter()
        self._work(0, self._repeats)
        return time.perf_counter() - start

    def rate(self, bursts: int = 2) -> float:
        """Units a second over all cores, in the best burst."""
        cores = _cores()
        barrier = threading.Barrier(len(cores))

        def run(thread: int) -> list[tuple[float, float]]:
            os.sched_setaffinity(0, {cores[thread]})
            spans = []
            for _ in range(bursts):
                barrier.wait()
                start = time.perf_counter()
                self._work(thread, self._repeats)
                spans.append((start, time.perf_counter()))
            return spans

        with ThreadPoolExecutor(len(cores)) as pool:
            spans = np.array(list(pool.map(run, range(len(cores)))))
        seconds = (spans[..., 1].max(0) - spans[..., 0].min(0)).min()
        return float(len(cores) * self._repeats * self._units / seconds)


def _multiply_add_source(lanes: int, chains: int) -> str:
    vector, fmuladd = f"<{lanes} x float>", f"@llvm.fmuladd.v{lanes}f32"
    each = range(chains)
    lines = [
        f"declare {vector} {fmuladd}({vector}, {vector}, {vector})",
        "define void @run(i64 %repeats, ptr %source, ptr %sink) {",
        "entry:",
        # Volatile loads keep LLVM from seeing that the chains are all the same.
        *(f"%{x} = load volatile {vector}, ptr %source, align 4" for x in "ab"),
        *(f"%first{c} = load volatile {vector}, ptr %source, align 4" for c in each),
        "br label %loop",
        "loop:",
        "%i = phi i64 [0, %entry], [%i.next, %loop]",
        *(f"%sum{c} = phi {vector} [%first{c}, %entry], [%next{c}, %loop]" for c in each),
        *(
            f"%next{c} = call {vector} {fmuladd}({vector} %a, {vector} %b, {vector} %sum{c})"
            for c in each
        ),
        "%i.next = add i64 %i, 1",
        "%more = icmp ult i64 %i.next, %repeats",
        "br i1 %more, label %loop, label %done",
        "done:",
        *(f"store volatile {vector} %next{c}, ptr %sink, align 4" for c in each),
        "ret void }",
    ]
    return "\n".join(lines)


def _multiply_add_probe(lanes: int, chains: int, target: str) -> RateProbe:
    loop = NativeLoop(_multiply_add_source(lanes, chains), target)
    source, sink = np.ones((2, lanes), np.float32)
    return RateProbe(
        lambda _, repeats: loop.run(repeats, source.ctypes.data, sink.ctypes.data),
        2 * lanes * chains,
    )


@functools.cache
def _fastest_multiply_add(target: str) -> RateProbe:
    # For 128-, 256- and 512-bit registers. One that does not fit the target spills and loses.
    shapes = [(4, 24), (8, 12), (16, 12)]
    return max((_multiply_add_probe(*shape, target) for shape in shapes), key=RateProbe.rate)


def multiply_add_peak(target: str = "cpu") -> float:
    """float32 operations a second on all cores, with the instructions of `target`.

    That is "cpu", or a named CPU that this machine can run, such as "cpu:x86-64-v3".
    """
    return _fastest_multiply_add(target).rate()


def _stream_source(steps: int, reads: int, writes: int, streams: int, bypass_cache: bool) -> str:
    """Each step reads and writes so many cache lines; the reads come from several streams."""
    line = f"<{LINE_BYTES // 4} x float>"
    hint = ", !nontemporal !{i32 1}" if bypass_cache else ""
    body = []
    first = 0
    for stream, share in enumerate(np.array_split(range(reads), streams)):
        body.append(f"%step{stream} = mul i64 %i, {len(share)}")
        body.append(f"%from{stream} = getelementptr {line}, ptr %source, i64 %step{stream}")
        for offset, r in enumerate(share):
            body.append(f"%p{r} = getelementptr {line}, ptr %from{stream}, i64 {first + offset}")
            body.append(f"load volatile {line}, ptr %p{r}, align {LINE_BYTES}")
        first += len(share) * steps
    body.append(f"%to = getelementptr [{writes} x {line}], ptr %sink, i64 %i")
    for w in range(writes):
        body.append(f"%q{w} = getelementptr {line}, ptr %to, i64 {w}")
        body.append(f"store {line} %value, ptr %q{w}, align {LINE_BYTES}{hint}")
    lines = [
        "define void @run(i64 %repeats, ptr %source, ptr %sink) {",
        "entry:",
        f"%value = load {line}, ptr %source",
        "br label %sweep",
        "sweep:",
        "%r = phi i64 [0, %entry], [%r.next, %swept]",
        "br label %step",
        "step:",
        "%i = phi i64 [0, %sweep], [%i.next, %step]",
        *body,
        "%i.next = add i64 %i, 1",
        f"%more = icmp ult i64 %i.next, {steps}",
        "br i1 %more, label %step, label %swept",
        "swept:",
        "%r.next = add i64 %r, 1",
        "%again = icmp ult i64 %r.next, %repeats",
        "br i1 %again, label %sweep, label %done",
        "done:",
        "ret void }",
    ]
    return "\n".join(lines)


def bandwidth(bytes_read: int, bytes_written: int) -> float:
    """Bytes a second on all cores, sweeping this footprint again and again.

    The best of plain and streaming stores, and of one read stream and several.
    """
    cores = len(_cores())
    footprint = bytes_read + bytes_written
    steps = max(1, footprint // (cores * LINES_PER_STEP * LINE_BYTES))
    reads = max(1, round(LINES_PER_STEP * bytes_read / footprint))
    writes = LINES_PER_STEP - reads
    # Ones, because untouched pages would all be the kernel's one page of zeros.
    memory = aligned(np.ones((cores, steps * LINES_PER_STEP, LINE_BYTES), np.uint8))
    addresses = [(own.ctypes.data, own[steps * reads :].ctypes.data) for own in memory]

    def measure(streams: int, bypass_cache: bool) -> float:
        loop = NativeLoop(_stream_source(steps, reads, writes, streams, bypass_cache))
        probe = RateProbe(
            lambda core, repeats: loop.run(repeats, *addresses[core]), memory[0].nbytes
        )
        return probe.rate(bursts=4)

    stores = (False, True) if writes else (False,)
    return max(measure(streams, bypass) for streams in (1, 4) for bypass in stores)
