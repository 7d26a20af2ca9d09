"""Turns a program's loop IR into a row of features, which say where its time may go.

One walk over the loops counts instructions, and estimates the traffic into each cache from the
footprint of each loop. The counts are for one call on the busiest thread, so idle cores and wasted
lanes show as more work.
"""

import math
from collections import defaultdict
from collections.abc import Iterable, Set
from dataclasses import dataclass, field, replace

import numpy as np
from numpy.typing import NDArray

from tensorsched.ir import index
from tensorsched.ir.expr import TRUE, Buffer, Expr, Op, Read, Var, is_op
from tensorsched.ir.make import conjuncts
from tensorsched.ir.operators import MATH_FUNCTIONS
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

# The rest are hand-set figures for a generic core, and were not fitted to any chip. They need only
# be roughly right, because the cost model learns from measurements how far to trust each feature.
# Addresses that are a multiple of this apart compete for a few sets of the L1 cache.
ALIASING_BYTES = 1024
# Vector operations, or loads, that start in one cycle.
ISSUED_PER_CYCLE = 2
# Cycles from one multiply-add to the next on the same total.
LATENCY = 4
# The simple operations that a function such as `exp` counts as.
MATH_OPERATIONS = 16
# Cycles to start a parallel loop and wait for its end.
LAUNCH_CYCLES = 4000
# How fast each cache is filled from the next level.
BYTES_PER_CYCLE = {"l1_traffic": 32, "l2_traffic": 12, "l3_traffic": 4}
# Caches are not fully associative, so data is taken to fit only in this share of one.
USABLE_CACHE = 0.75
# The share of the L3 cache that one thread can count on, since the other cores use it too.
OWN_L3_SHARE = 0.5
# Added to each figure before its logarithm is taken, so that 0 stays finite and below 1.
LOG_OFFSET = 2**-4


def features_of(program: Program, target: Target) -> Vector:
    """The logarithm of each figure in `NAMES`."""
    figures = figures_of(program, target)
    return np.array([math.log2(figures.get(name, 0) + LOG_OFFSET) for name in NAMES], np.float32)


def figures_of(program: Program, target: Target) -> dict[str, float]:
    walker = _FeatureWalker(target)
    traffic = sum(
        (walker.visit(nest.body, _LoopContext()).traffic for nest in program.nests), _NO_TRAFFIC
    )
    found = {**walker.counts, **walker.hottest, **dict(zip(BYTES_PER_CYCLE, traffic, strict=True))}
    memory_cycles = sum(found[name] / rate for name, rate in BYTES_PER_CYCLE.items())
    count = walker.counts
    return found | {
        "nests": len(program.nests),
        "temporary_bytes": sum(buffer.bytes for buffer in program.temporaries),
        "derived_bytes": sum(buffer.bytes for buffer in program.derived),
        "estimate": count["cycles"] + memory_cycles + LAUNCH_CYCLES * count["launches"],
        "loads_per_operation": (count["loads"] + count["broadcasts"]) / (count["arithmetic"] + 1),
        "imbalance": count["cycles"] * target.threads / (count["all_cycles"] + 1),
    }


_NO_TRAFFIC = np.zeros(len(BYTES_PER_CYCLE))


@dataclass(frozen=True)
class _LoopContext:
    """The loops around a statement. `runs` counts the iterations of the rolled ones only."""

    rolled: tuple[Var, ...] = ()
    unrolled: tuple[Var, ...] = ()
    lane: Var | None = None
    runs: float = 1.0
    # The busiest thread's share of the runs. It is None outside parallel loops.
    share: float | None = None

    @property
    def own_runs(self) -> float:
        return self.runs * (self.share or 1)

    def copies(self, expr: Expr) -> int:
        """How many times unrolling writes `expr` out. Copies that would be equal are shared."""
        return math.prod(var.extent for var in self.unrolled if var in expr.vars)


@dataclass
class _Memory:
    """A statement's accesses, the loop variables inside it, and its traffic into each cache."""

    accesses: set[Read] = field(default_factory=set)
    varying: set[Var] = field(default_factory=set)
    traffic: NDArray[np.float64] = field(default_factory=_NO_TRAFFIC.copy)

    def add(self, other: "_Memory", probability: float = 1.0) -> "_Memory":
        self.accesses |= other.accesses
        self.varying |= other.varying
        self.traffic = self.traffic + probability * other.traffic
        return self


class _FeatureWalker:
    def __init__(self, target: Target) -> None:
        self._target = target
        sizes = [target.l1_bytes, target.l2_bytes, target.l3_bytes * OWN_L3_SHARE]
        self._capacities = USABLE_CACHE * np.array(sizes)
        self.counts: dict[str, float] = defaultdict(float)
        self.hottest = {"hot_cycles": 0.0}

    def visit(self, stmt: Stmt, context: _LoopContext) -> _Memory:
        if isinstance(stmt, For):
            return self._loop(stmt, context)
        memory = _Memory()
        if isinstance(stmt, If):
            probability = _probability(stmt.condition)
            for part, share in ((stmt.then, probability), (stmt.otherwise, 1 - probability)):
                memory.add(self.visit(part, replace(context, runs=context.runs * share)), share)
        elif isinstance(stmt, Block):
            self.counts["local_bytes"] += sum(b.bytes for b in stmt.buffers if _in_memory(b))
            for part in stmt.body:
                memory.add(self.visit(part, context))
        elif isinstance(stmt, Store):
            memory.accesses = self._store(stmt, context)
            memory.traffic += _footprint(memory.accesses, memory.varying)
        elif isinstance(stmt, Prefetch):
            self.counts["prefetches"] += context.own_runs * context.copies(stmt.place)
        return memory

    def _loop(self, loop: For, context: _LoopContext) -> _Memory:
        var, share = loop.var, 1.0
        gpu = self._target.gpu
        if loop.kind in ("vectorized", "threads"):  # a block's threads are its lanes
            warps = math.ceil(var.extent / WARP) if gpu else 1
            inside = replace(context, lane=var, runs=context.runs * warps)
        elif loop.kind == "unrolled":
            inside = replace(context, unrolled=(*context.unrolled, var))
        else:
            # If an outer loop is unrolled, each of its copies enters this loop separately.
            entries = context.runs * math.prod(each.extent for each in context.unrolled)
            inside = _LoopContext(
                (*context.rolled, var), (), context.lane, entries * var.extent, context.share
            )
            if loop.kind in ("parallel", "blocks") and context.share is None:
                workers = gpu.multiprocessors if gpu else self._target.threads
                share = math.ceil(var.extent / workers) / var.extent
                inside = replace(inside, share=share)
                self.counts["launches"] += entries
                self.counts["tasks"] += inside.runs
            self.counts["loop_entries"] += inside.own_runs / var.extent
            self.counts["turns"] += inside.own_runs
        memory = self.visit(loop.body, inside)
        # A cache that holds one iteration's data keeps it for the next, and so fetches the loop's
        # footprint only once. A smaller one fetches each iteration's data anew.
        kept = _footprint(memory.accesses, memory.varying) <= self._capacities
        memory.varying.add(var)
        whole = _footprint(memory.accesses, memory.varying)
        memory.traffic = share * np.where(kept, whole, var.extent * memory.traffic)
        return memory

    def _scattered_parts(self, access: Read, step: int, lanes: int) -> int:
        """How many separate accesses a vector takes if its lanes are not contiguous, else 0.

        On a GPU, threads that are at most one vector apart still count as coalesced.
        """
        if self._target.gpu:
            return min(lanes, WARP) * (
                step > self._target.vector_bytes and not isinstance(access.buffer, Shared)
            )
        return lanes * (step > access.dtype.bytes)

    def _store(self, store: Store, context: _LoopContext) -> set[Read]:
        """Count the statement's instructions, and give its accesses to memory."""
        lanes = context.lane.extent if context.lane else 1
        copies = math.prod(var.extent for var in context.unrolled)
        nodes = postorder(store.values, lambda node: node.reads or node.dtype is not INDEX)
        reads = [node for node in nodes if isinstance(node, Read) and _in_memory(node.buffer)]
        writes = [each for each in store.places if _in_memory(each.buffer)]
        each: dict[str, float] = defaultdict(float)  # per iteration of the innermost rolled loop
        for node in nodes:
            if isinstance(node, Op) and node.reads:
                cost = context.copies(node) * (
                    MATH_OPERATIONS if node.name in MATH_FUNCTIONS else 1
                )
                each["arithmetic"] += cost
                each["scalar_arithmetic"] += cost * (context.lane not in node.vars)
        for accesses, kind in ((reads, "loads"), (writes, "stores")):
            for access in accesses:
                count, step = context.copies(access), _stride_bytes(access, context.lane)
                each[kind if step or kind == "stores" else "broadcasts"] += count
                each["scattered"] += count * self._scattered_parts(access, step, lanes)
                each["masked"] += count * (access.mask is not TRUE)
                each["divisions"] += _divisions(access, context.rolled[-1:])
        each["streamed"] = each["stores"] * store.streaming
        reduces = not writes and bool(reads)
        if reduces:
            live = copies * len(store.places) + min(map(context.copies, reads)) + 1
            each["spills"] = max(live - self._target.vector_registers, 0)
        loads = each["loads"] + each["broadcasts"]
        # In a reduction, each multiplication and addition are taken to fuse into one instruction.
        issued = max(each["arithmetic"] / (1 + reduces), loads) / ISSUED_PER_CYCLE
        each["cycles"] = max(issued, each["stores"], LATENCY * reduces)
        each["cycles"] += each["spills"] + each["scattered"] + each["divisions"]
        for name, count_each in each.items():
            self.counts[name] += count_each * context.own_runs
        cycles = each["cycles"] * context.own_runs
        self.counts["code"] += each["arithmetic"] + loads + each["stores"]
        self.counts["all_cycles"] += each["cycles"] * context.runs
        self.counts["serial_cycles"] += cycles * (context.share is None)
        if cycles > self.hottest["hot_cycles"]:
            shape = {"cycles": cycles, "lanes": lanes, "copies": copies, "loads": loads}
            shape |= _innermost_loop(reads, writes, context)
            self.hottest = {f"hot_{name}": figure for name, figure in shape.items()}
        return {*reads, *writes}


def _innermost_loop(
    reads: list[Read], writes: list[Read], context: _LoopContext
) -> dict[str, float]:
    innermost = context.rolled[-1] if context.rolled else None
    steps = [_stride_bytes(read, innermost) for read in reads]
    apart = [
        _stride_bytes(access, var)
        for access in reads + writes
        for var in (innermost, *context.unrolled)
    ]
    return {
        "depth": len(context.rolled),
        "turns": innermost.extent if innermost else 1,
        "longest_step": max(steps, default=0),
        "shortest_step": min(steps, default=0),
        "store_step": max((_stride_bytes(write, innermost) for write in writes), default=0),
        "aliased": sum(step > 0 and step % ALIASING_BYTES == 0 for step in apart),
    }


def _in_memory(buffer: Buffer) -> bool:
    return not isinstance(buffer, Accumulator)


def _stride_bytes(access: Read, var: Var | None) -> int:
    """Bytes from one iteration's element to the next one's; a cache line where that varies."""
    if var is None or var not in access.vars:
        return 0
    step = index.stride(index.flatten(access.indices, access.buffer.strides), var)
    return LINE_BYTES if step is None else abs(step) * access.dtype.bytes


def _divisions(access: Read, innermost: Iterable[Var]) -> int:
    varying = postorder(access.indices, lambda node: not node.vars.isdisjoint(innermost))
    return sum(is_op(node, "floordiv", "mod") for node in varying)


def _probability(condition: Expr) -> float:
    """How often a test of indices holds, if each index is uniform over its range."""
    probability = 1.0
    for part in conjuncts(condition):
        if is_op(part, "not"):
            probability *= 1 - _probability(part.args[0])
        elif is_op(part, "nonneg"):
            probability *= (part.args[0].hi + 1) / (part.args[0].hi - part.args[0].lo + 1)
    return probability


def _footprint(accesses: Iterable[Read], varying: Set[Var]) -> int:
    """The bytes of the cache lines touched over all values of the `varying` variables.

    Of several accesses to one buffer, only the largest counts, since they usually overlap.
    """
    largest: dict[Buffer, int] = {}
    for access in accesses:
        buffer = access.buffer
        run, runs, whole = buffer.dtype.bytes, 1, True
        for position, extent in zip(access.indices[::-1], buffer.shape[::-1], strict=True):
            reach = min(_index_range(position, varying), extent)
            run, runs = (run * reach, runs) if whole else (run, runs * reach)
            whole = whole and reach == extent
        largest[buffer] = max(largest.get(buffer, 0), runs * (run + -run % LINE_BYTES))
    return sum(largest.values())


def _index_range(position: Expr, varying: Set[Var]) -> int:
    """About how many values an index takes."""
    used = position.vars & varying
    if not used:
        return 1
    terms = index.terms_of(position)[0].items()
    width = sum(abs(c) * (atom.hi - atom.lo) for atom, c in terms if not atom.vars.isdisjoint(used))
    return min(width + 1, math.prod(var.extent for var in used))
