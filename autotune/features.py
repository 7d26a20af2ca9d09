"""A program's loop IR as a row of numbers that say where its time may go.

Counts are for one call on the busiest thread, so idle cores and wasted lanes show as more work.
"""

import math
from collections import defaultdict
from collections.abc import Iterable, Set
from dataclasses import dataclass, field, replace

import numpy as np
from numpy.typing import NDArray

from tensorsched.ir import index
from tensorsched.ir.expr import MATH_FUNCTIONS, TRUE, Buffer, Expr, Op, Read, Var, is_op
from tensorsched.ir.make import conjuncts
from tensorsched.ir.stmt import Accumulator, Block, For, If, Prefetch, Program, Shared, Stmt, Store
from tensorsched.ir.types import INDEX
from tensorsched.ir.walk import postorder
from tensorsched.schedule.threads import WARP
from tensorsched.target import Target

Vector = NDArray[np.floating]

NAMES = (
    # Instructions.
    *("cycles", "arithmetic", "scalar_arithmetic", "loads", "broadcasts", "stores", "scattered"),
    *("masked", "streamed", "prefetches", "spills", "divisions", "turns", "loop_entries", "code"),
    # Bytes that come into each cache, and bytes of memory set aside.
    *("l1_traffic", "l2_traffic", "l3_traffic", "local_bytes", "temporary_bytes", "derived_bytes"),
    # Threads.
    *("nests", "launches", "tasks", "serial_cycles"),
    # The statement that takes longest.
    *("hot_cycles", "hot_lanes", "hot_copies", "hot_turns", "hot_loads", "hot_depth"),
    *("hot_longest_step", "hot_shortest_step", "hot_aliased", "hot_store_step"),
    # Totals and ratios, which trees could not form from their parts.
    *("estimate", "loads_per_operation", "imbalance"),
)

LINE_BYTES = 64
# Addresses this far apart compete for the same few lines of a cache.
ALIASING_BYTES = 1024
# A rough core. The model learns how far to trust it.
ISSUED_PER_CYCLE, LATENCY, MATH_OPERATIONS, LAUNCH_CYCLES = 2, 4, 16, 4000
BYTES_PER_CYCLE = {"l1_traffic": 32, "l2_traffic": 12, "l3_traffic": 4}


def features_of(program: Program, target: Target) -> Vector:
    """The logarithm of each figure in `NAMES`."""
    figures = figures_of(program, target)
    return np.array([math.log2(figures.get(name, 0) + 2**-4) for name in NAMES], np.float32)


def figures_of(program: Program, target: Target) -> dict[str, float]:
    survey = _Survey(target)
    traffic = sum((survey.visit(nest.body, _Place()).traffic for nest in program.nests), _NONE)
    found = {**survey.counts, **survey.hottest, **dict(zip(BYTES_PER_CYCLE, traffic, strict=True))}
    waiting = sum(found[name] / rate for name, rate in BYTES_PER_CYCLE.items())
    count = survey.counts
    return found | {
        "nests": len(program.nests),
        "temporary_bytes": sum(buffer.bytes for buffer in program.temporaries),
        "derived_bytes": sum(buffer.bytes for buffer in program.derived),
        "estimate": count["cycles"] + waiting + LAUNCH_CYCLES * count["launches"],
        "loads_per_operation": (count["loads"] + count["broadcasts"]) / (count["arithmetic"] + 1),
        "imbalance": count["cycles"] * target.threads / (count["all_cycles"] + 1),
    }


_NONE = np.zeros(len(BYTES_PER_CYCLE))


@dataclass(frozen=True)
class _Place:
    """Where a statement stands. `runs` leaves out unrolled and vector loops."""

    rolled: tuple[Var, ...] = ()
    unrolled: tuple[Var, ...] = ()
    lane: Var | None = None
    runs: float = 1.0
    share: float | None = None  # of the runs, for the busiest thread; None outside parallel loops

    @property
    def own_runs(self) -> float:
        return self.runs * (self.share or 1)

    def copies(self, expr: Expr) -> int:
        """Unrolled iterations share whatever does not depend on them."""
        return math.prod(var.extent for var in self.unrolled if var in expr.vars)


@dataclass
class _Memory:
    """What one run of a statement touches, over which loops, and what each cache must fetch."""

    accesses: set[Read] = field(default_factory=set)
    moving: set[Var] = field(default_factory=set)
    traffic: NDArray[np.float64] = field(default_factory=_NONE.copy)

    def add(self, other: "_Memory", chance: float = 1.0) -> "_Memory":
        self.accesses |= other.accesses
        self.moving |= other.moving
        self.traffic = self.traffic + chance * other.traffic
        return self


class _Survey:
    def __init__(self, target: Target) -> None:
        self._target = target
        # Real caches are not fully associative, and the last one is shared.
        self._room = 0.75 * np.array([target.l1_bytes, target.l2_bytes, target.l3_bytes / 2])
        self.counts: dict[str, float] = defaultdict(float)
        self.hottest = {"hot_cycles": 0.0}

    def visit(self, stmt: Stmt, place: _Place) -> _Memory:
        if isinstance(stmt, For):
            return self._loop(stmt, place)
        memory = _Memory()
        if isinstance(stmt, If):
            chance = _chance(stmt.condition)
            for part, share in ((stmt.then, chance), (stmt.otherwise, 1 - chance)):
                memory.add(self.visit(part, replace(place, runs=place.runs * share)), share)
        elif isinstance(stmt, Block):
            self.counts["local_bytes"] += sum(b.bytes for b in stmt.buffers if _in_memory(b))
            for part in stmt.body:
                memory.add(self.visit(part, place))
        elif isinstance(stmt, Store):
            memory.accesses = self._store(stmt, place)
            memory.traffic += _footprint(memory.accesses, memory.moving)
        elif isinstance(stmt, Prefetch):
            self.counts["prefetches"] += place.own_runs * place.copies(stmt.place)
        return memory

    def _loop(self, loop: For, place: _Place) -> _Memory:
        var, share = loop.var, 1.0
        gpu = self._target.gpu
        if loop.kind in ("vectorized", "threads"):  # a block's threads are its lanes
            warps = math.ceil(var.extent / WARP) if gpu else 1
            inside = replace(place, lane=var, runs=place.runs * warps)
        elif loop.kind == "unrolled":
            inside = replace(place, unrolled=(*place.unrolled, var))
        else:
            # Code in a rolled loop shares nothing with the copies that loops around it make.
            entries = place.runs * math.prod(each.extent for each in place.unrolled)
            inside = _Place((*place.rolled, var), (), place.lane, entries * var.extent, place.share)
            if loop.kind in ("parallel", "blocks") and place.share is None:
                workers = gpu.multiprocessors if gpu else self._target.threads
                share = math.ceil(var.extent / workers) / var.extent
                inside = replace(inside, share=share)
                self.counts["launches"] += entries
                self.counts["tasks"] += inside.runs
            self.counts["loop_entries"] += inside.own_runs / var.extent
            self.counts["turns"] += inside.own_runs
        memory = self.visit(loop.body, inside)
        # A cache that holds one iteration's data keeps it for the next.
        kept = _footprint(memory.accesses, memory.moving) <= self._room
        memory.moving.add(var)
        whole = _footprint(memory.accesses, memory.moving)
        memory.traffic = share * np.where(kept, whole, var.extent * memory.traffic)
        return memory

    def _pieces(self, access: Read, step: int, lanes: int) -> int:
        """Of an access whose lanes lie apart. A GPU joins each thread's own up to 16 bytes."""
        if self._target.gpu:
            return min(lanes, WARP) * (
                step > self._target.vector_bytes and not isinstance(access.buffer, Shared)
            )
        return lanes * (step > access.dtype.bytes)

    def _store(self, store: Store, place: _Place) -> set[Read]:
        """Count the statement's instructions, and give its accesses to memory."""
        lanes = place.lane.extent if place.lane else 1
        copies = math.prod(var.extent for var in place.unrolled)
        nodes = postorder(store.values, lambda node: node.reads or node.dtype is not INDEX)
        reads = [node for node in nodes if isinstance(node, Read) and _in_memory(node.buffer)]
        writes = [each for each in store.places if _in_memory(each.buffer)]
        each: dict[str, float] = defaultdict(float)  # in one turn of the innermost rolled loop
        for node in nodes:
            if isinstance(node, Op) and node.reads:
                cost = place.copies(node) * (MATH_OPERATIONS if node.name in MATH_FUNCTIONS else 1)
                each["arithmetic"] += cost
                each["scalar_arithmetic"] += cost * (place.lane not in node.vars)
        for accesses, kind in ((reads, "loads"), (writes, "stores")):
            for access in accesses:
                count, step = place.copies(access), _step(access, place.lane)
                each[kind if step or kind == "stores" else "broadcasts"] += count
                each["scattered"] += count * self._pieces(access, step, lanes)
                each["masked"] += count * (access.mask is not TRUE)
                each["divisions"] += _divisions(access, place.rolled[-1:])
        each["streamed"] = each["stores"] * store.streaming
        reduces = not writes and bool(reads)
        if reduces:
            live = copies * len(store.places) + min(map(place.copies, reads)) + 1
            each["spills"] = max(live - self._target.vector_registers, 0)
        loads = each["loads"] + each["broadcasts"]
        issued = max(each["arithmetic"] / (1 + reduces), loads) / ISSUED_PER_CYCLE
        each["cycles"] = max(issued, each["stores"], LATENCY * reduces)
        each["cycles"] += each["spills"] + each["scattered"] + each["divisions"]
        for name, count_each in each.items():
            self.counts[name] += count_each * place.own_runs
        cycles = each["cycles"] * place.own_runs
        self.counts["code"] += each["arithmetic"] + loads + each["stores"]
        self.counts["all_cycles"] += each["cycles"] * place.runs
        self.counts["serial_cycles"] += cycles * (place.share is None)
        if cycles > self.hottest["hot_cycles"]:
            shape = {"cycles": cycles, "lanes": lanes, "copies": copies, "loads": loads}
            shape |= _innermost_loop(reads, writes, place)
            self.hottest = {f"hot_{name}": figure for name, figure in shape.items()}
        return {*reads, *writes}


def _innermost_loop(reads: list[Read], writes: list[Read], place: _Place) -> dict[str, float]:
    turning = place.rolled[-1] if place.rolled else None
    steps = [_step(read, turning) for read in reads]
    apart = [_step(access, var) for access in reads + writes for var in (turning, *place.unrolled)]
    return {
        "depth": len(place.rolled),
        "turns": turning.extent if turning else 1,
        "longest_step": max(steps, default=0),
        "shortest_step": min(steps, default=0),
        "store_step": max((_step(write, turning) for write in writes), default=0),
        "aliased": sum(step > 0 and step % ALIASING_BYTES == 0 for step in apart),
    }


def _in_memory(buffer: Buffer) -> bool:
    return not isinstance(buffer, Accumulator)


def _step(access: Read, var: Var | None) -> int:
    """Bytes from one iteration's element to the next one's; a cache line where that varies."""
    if var is None or var not in access.vars:
        return 0
    step = index.stride(index.flatten(access.indices, access.buffer.strides), var)
    return LINE_BYTES if step is None else abs(step) * access.dtype.bytes


def _divisions(access: Read, turning: Iterable[Var]) -> int:
    moving = postorder(access.indices, lambda node: not node.vars.isdisjoint(turning))
    return sum(is_op(node, "floordiv", "mod") for node in moving)


def _chance(condition: Expr) -> float:
    """How often a test of indices holds, were each spread evenly over its range."""
    chance = 1.0
    for part in conjuncts(condition):
        if is_op(part, "not"):
            chance *= 1 - _chance(part.args[0])
        elif is_op(part, "nonneg"):
            chance *= (part.args[0].hi + 1) / (part.args[0].hi - part.args[0].lo + 1)
    return chance


def _footprint(accesses: Iterable[Read], moving: Set[Var]) -> int:
    """Bytes of the cache lines touched as the variables move. A buffer's largest access counts."""
    largest: dict[Buffer, int] = {}
    for access in accesses:
        buffer = access.buffer
        run, runs, whole = buffer.dtype.bytes, 1, True
        for position, extent in zip(access.indices[::-1], buffer.shape[::-1], strict=True):
            reach = min(_reach(position, moving), extent)
            run, runs = (run * reach, runs) if whole else (run, runs * reach)
            whole = whole and reach == extent
        largest[buffer] = max(largest.get(buffer, 0), runs * (run + -run % LINE_BYTES))
    return sum(largest.values())


def _reach(position: Expr, moving: Set[Var]) -> int:
    """About how many values an index takes."""
    used = position.vars & moving
    if not used:
        return 1
    terms = index.terms_of(position)[0].items()
    width = sum(abs(c) * (atom.hi - atom.lo) for atom, c in terms if not atom.vars.isdisjoint(used))
    return min(width + 1, math.prod(var.extent for var in used))
