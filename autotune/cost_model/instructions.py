"""Counts the instructions of one tile: a statement with its unrolled and vectorized loops.

The tile is not really unrolled, which would take too long. Each expression gets a hash for each of
its unrolled copies, made from the addresses that it reads. Copies with equal hashes count once, as
they do in the machine code, where the rows of a stencil share their loads and partial sums.
"""

import math
import zlib
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from autotune.cost_model.iterations import Values, typical_iteration
from autotune.cost_model.registers import pressure_of
from tensorsched.codegen import shuffles
from tensorsched.codegen.lanes import table_of
from tensorsched.codegen.permutes import permute_for
from tensorsched.ir import index
from tensorsched.ir.borders import has_data, interior, is_choice, sides, usual_peak
from tensorsched.ir.expr import Expr, Op, Read, Var, is_op
from tensorsched.ir.operators import MATH_FUNCTIONS
from tensorsched.ir.stmt import Accumulator, Shared, Store
from tensorsched.ir.types import BOOL, INDEX
from tensorsched.ir.walk import postorder
from tensorsched.lowering import costs
from tensorsched.lowering.narrow_integers import narrow_integers
from tensorsched.lowering.storage import MOST_CHANNELS
from tensorsched.schedule.threads import WARP
from tensorsched.target import Target

# Addresses that are a multiple of this apart compete for a few sets of the L1 cache.
ALIASING_BYTES = 1024
# A table of at most this size is read by permuting registers, or else from the nearest cache.
SMALL_TABLE_BYTES = 1024
# A gather whose lanes are at most this far apart shares its cache lines with its neighbours.
NEAR_STRIDE = 8
_KINDS = {
    **dict.fromkeys(MATH_FUNCTIONS, "math"),
    **dict.fromkeys(("div", "sqrt", "floordiv", "mod"), "divisions"),
    **dict.fromkeys(("min", "max", "select"), "choices"),
    "cast": "conversions",
}
# Hashes are sums of their parts, each times an odd number, modulo 2 to the 64.
_MIXERS = np.random.default_rng(0).integers(1 << 62, size=16) * 2 + 1


@dataclass(frozen=True)
class Loops:
    """The loops around a statement, outermost first. A tile has the last two kinds."""

    rolled: tuple[Var, ...] = ()
    unrolled: tuple[Var, ...] = ()
    lane: Var | None = None

    @property
    def lanes(self) -> int:
        return self.lane.extent if self.lane else 1

    @property
    def copies(self) -> int:
        return math.prod(var.extent for var in self.unrolled)


class Interiors(dict[Expr, Expr]):
    """Remembers each index's interior, which is what it becomes in all but the edge tiles."""

    def __missing__(self, expr: Expr) -> Expr:
        self[expr] = interior(expr) if expr.depth > 2 or isinstance(expr, Op) else expr
        return self[expr]


class Tile:
    """`counts` are for one run of a full tile, and `edge_counts` what an edge tile adds to them.

    `is_full` has the tests of the outer loops that tell the two apart.
    """

    def __init__(self, store: Store, loops: Loops, target: Target, interiors: Interiors) -> None:
        self._loops, self._target, self._interiors = loops, target, interiors
        extents = [var.extent for var in loops.unrolled]
        copies = zip(loops.unrolled, np.indices(extents, sparse=True), strict=True)
        self._outer = (*loops.rolled, *loops.unrolled)
        self._at = Values(typical_iteration(loops.rolled) | dict(copies) | _first(loops.lane))
        self.counts: dict[str, float] = defaultdict(float)
        self.edge_counts: dict[str, float] = defaultdict(float)
        self._spreads: dict[object, tuple[str, float]] = {}

        values = store.values if target.gpu else narrow_integers(store.values)
        nodes = postorder(values, lambda node: node.dtype is not INDEX or has_data(node))
        self.chain = max(value.depth for value in values)
        self.reads = [node for node in nodes if isinstance(node, Read) and _is_in_memory(node)]
        self.writes = [place for place in store.places if _is_in_memory(place)]
        self.is_reduction = not self.writes and bool(self.reads)
        self.widest = max(x.dtype.bytes for x in (*store.places, *nodes) if x.dtype is not INDEX)
        self._addresses = {x: self._address(x) for x in (*self.reads, *store.places)}
        hashes = self._count_values(nodes)
        for place in self.writes:
            self._count_access(place, loops.copies, "stores")
        self.store_run, self.store_runs = self._runs_written()
        # The chip combines such stores well only into long runs of whole lines.
        if store.streaming:
            kind = "streamed" if self.store_run > costs.CACHE_LINE else "streamed_apart"
            self.counts[kind] = self.store_run * self.store_runs
        if self.edge_counts.get("edge_loads"):  # The rows of an edge tile share nothing.
            self.edge_counts["edge_work"] = sum(node.reads for node in nodes) * loops.copies
        every = postorder([*store.places, *store.values])
        self._count_indices(every)
        self.is_full = self._tests_of_fullness(every)
        self._count_stalls(store, hashes)

    def steps(self, accesses: Sequence[Read], var: Var | None) -> list[int]:
        """For each distinct stream of `accesses`, the bytes that it moves when `var` counts on."""
        moves = {(x.buffer, self._stride(x, var)) for x in accesses}
        return [
            costs.CACHE_LINE if step is None else abs(step) * buffer.dtype.bytes
            for buffer, step in moves
        ]

    def row_alignment(self) -> int:
        """The largest power of two, up to a cache line, at which all the result's rows start."""
        buffers = [place.buffer for place in self.writes]
        rows = [n * x.dtype.bytes for x in buffers for n in x.strides if n > MOST_CHANNELS]
        return math.gcd(costs.CACHE_LINE, *rows)

    def streams(self) -> tuple[int, int]:
        """How many pages the tile touches, and the most of those that compete for a cache set."""
        pages, sets = 0, np.zeros(ALIASING_BYTES // costs.CACHE_LINE, int)
        by_buffer = defaultdict(list)
        for access in (*self.reads, *self.writes):
            by_buffer[access.buffer].append(np.ravel(self._addresses[access]))
        for buffer, addresses in by_buffer.items():
            lines = np.unique(np.concatenate(addresses) * buffer.dtype.bytes // costs.CACHE_LINE)
            pages += 1 + int(np.count_nonzero(np.diff(lines) >= len(sets)))
            sets = np.maximum(sets, np.bincount(lines % len(sets), minlength=len(sets)))
        return pages, int(sets.max())

    def _runs_written(self) -> tuple[float, int]:
        """The bytes of each contiguous run that the tile writes, and how many runs there are."""
        if not self.writes:
            return 0, 0
        place, lanes = self.writes[0], self._loops.lanes
        starts = np.unique(self._addresses[place])
        reach = lanes * (self._stride(place, self._loops.lane) or 1)
        runs = 1 + int(np.count_nonzero(np.diff(starts) > reach))
        return len(starts) * lanes * place.dtype.bytes / runs, runs * len(self.writes)

    def _address(self, access: Read) -> Any:
        pairs = zip(access.indices, access.buffer.strides, strict=True)
        return sum((self._at(position) * step for position, step in pairs), np.int64(0))

    def _count_values(self, nodes: Sequence[Expr]) -> dict[Expr, Any]:
        """Gives each node's hashes."""
        hashes: dict[Expr, Any] = {}
        # The nodes of one group cost the same, and only they can be copies of each other.
        groups: dict[object, list[Expr]] = defaultdict(list)
        with np.errstate(over="ignore"):
            for node in nodes:
                if isinstance(node, Read):
                    place = (
                        self._addresses[node] if node in self._addresses else self._address(node)
                    )
                    hashes[node] = place * _MIXERS[-1] + id(node.buffer)
                    if _is_in_memory(node):
                        groups[node.buffer, node.vars].append(node)
                elif isinstance(node, Op) and (node.reads or _is_from_indices(node)):
                    if node.reads and costs.is_guard(
                        node
                    ):  # Partitioning leaves only the side that reads.
                        hashes[node] = next(hashes[x] for x in node.args if x.reads)
                        continue
                    total = zlib.crc32(node.name.encode())
                    for arg, mixer in zip(node.args, _MIXERS, strict=False):
                        is_index = arg.dtype is INDEX and arg not in hashes
                        own = self._at(arg) if is_index else hashes.get(arg, arg.serial)
                        total = total + mixer * own
                    hashes[node] = total
                    groups[node.name, node.dtype, node.vars].append(node)
        for members in groups.values():
            first, distinct = members[0], _distinct([hashes[each] for each in members])
            if not isinstance(first, Read):
                self._count_operation(first, distinct)
                continue
            each = distinct / len(members)
            for read in members:
                assert isinstance(read, Read)
                self._count_access(read, each, "loads")
        return hashes

    def _vectors(self, size: int) -> int:
        """How many registers the lanes of a value take."""
        if self._target.gpu:
            return 1
        return costs.ceil_div(self._loops.lanes * size, self._target.vector_bytes)

    def _is_hoisted(self, node: Expr) -> bool:
        """Whether it is the same in all turns of the innermost loop, and so is computed outside."""
        return bool(self._loops.rolled) and self._loops.rolled[-1] not in node.vars

    def _count_operation(self, node: Expr, count: float) -> None:
        assert isinstance(node, Op)
        if self._is_hoisted(node) and not self.is_reduction:
            count /= self._loops.rolled[-1].extent
        is_vector = self._loops.lane in node.vars
        if is_element_operation(node):
            self.counts["element_operations"] += count * (self._loops.lanes if is_vector else 1)
        # Elsewhere integers are narrowed until the lanes fit one register.
        if is_vector and self.is_reduction:
            count *= self._vectors(max(x.dtype.bytes for x in (node, *node.args[:1])))
        # A sum's multiplication and addition become one instruction.
        is_fused = self.is_reduction and is_op(node, "mul") and node.dtype.is_float
        self.counts[_KINDS.get(node.name, "arithmetic")] += 0 if is_fused else count

    def _count_access(self, access: Read, count: float, kind: str) -> None:
        lane, size = self._loops.lane, access.dtype.bytes
        if kind == "loads" and self._is_hoisted(access):
            self.counts["hoisted"] += count
            count /= self._loops.rolled[-1].extent
        if lane not in access.vars or all(lane not in x.vars for x in access.indices):
            self.counts["broadcasts" if kind == "loads" else kind] += count
            return
        moving = tuple(x if lane in x.vars else None for x in access.indices)
        if (key := (access.buffer, moving, kind)) not in self._spreads:
            self._spreads[key] = self._spread(access, kind)
        form, pieces = self._spreads[key]
        if form:
            self.counts[form] += count * pieces
        if form not in ("gathers", "near_gathers", "lookups", "scatters"):
            self.counts[kind] += count * max(pieces, self._vectors(size))
            start = int(np.ravel(self._addresses[access])[0]) * size
            width = self._loops.lanes * size
            if start % min(width, costs.CACHE_LINE) and not self._target.gpu:
                self.counts["split_accesses"] += count * min(width / costs.CACHE_LINE, 1)
            if bordered := [x for x in moving if x is not None and self._interiors[x] is not x]:
                self._count_edge(bordered[0], size)
        if lane in access.mask.vars:
            self.edge_counts["masked"] += count

    def _count_edge(self, position: Expr, size: int) -> None:
        """Partitioning cannot settle a border that several loops move. Each lane then finds its
        own place, and narrow elements are loaded one by one on a chip with no permute for them."""
        self.edge_counts["edge_loads"] += self._loops.copies
        if len(position.vars.intersection(self._loops.rolled)) > 1:
            is_narrow = size < 4 and not self._target.has("avx512bw")
            self.edge_counts["narrow_edges" if is_narrow else "moving_edges"] += self._loops.copies

    def _spread(self, access: Read, kind: str) -> tuple[str, float]:
        """What else than a plain vector the access is, if anything, and in how many pieces."""
        lane, lanes = self._loops.lane, self._loops.lanes
        assert lane is not None
        step, apart = self._stride(access, lane), "gathers" if kind == "loads" else "scatters"
        if self._target.gpu:  # Threads that are at most one vector apart still coalesce.
            is_near = (
                step is not None and abs(step) * access.dtype.bytes <= self._target.vector_bytes
            )
            is_near = is_near or isinstance(access.buffer, Shared)
            return ("", 1) if is_near else (apart, min(lanes, WARP))
        if step == 1:
            return "", 1
        spread = index.separate(self._flat(access), [lane])[1]
        if (offsets := table_of(spread, lane)) is None and kind == "loads":
            if spread.reads:
                is_small = (spread.hi - spread.lo) * access.dtype.bytes < SMALL_TABLE_BYTES
                return "lookups" if is_small else apart, lanes
            ends = Values(typical_iteration(self._outer) | {lane: np.array([0, lane.hi])})
            if (width := int(np.ptp(ends(spread)))) < shuffles.WIDEST_SPAN * lanes:
                can_permute = permute_for(self._target, access.dtype.bytes, lanes, width + 1)
                return ("permutes", 1 + width // lanes) if can_permute else ("near_gathers", lanes)
        if offsets is None:
            return apart, lanes
        span = max(offsets) - min(offsets) + 1
        # Unrolled copies that fill each other's gaps are transposed, or interleaved, together.
        filling = [var for var in self._loops.unrolled if self._stride(access, var) == 1]
        together = max((var.extent for var in filling), default=1)
        if span <= shuffles.WIDEST_SPAN * lanes and (kind == "loads" or together > 1):
            return "shuffles" if kind == "loads" else "interleavings", costs.ceil_div(span, lanes)
        if kind == "loads" and together * access.dtype.bytes >= shuffles.BLOCK_BYTES:
            return "shuffles", max(lanes * access.dtype.bytes / shuffles.BLOCK_BYTES, 1)
        if kind == "loads" and shuffles.runs_in(offsets):
            return "shuffles", 2
        is_near = kind == "loads" and span <= NEAR_STRIDE * lanes
        return "near_gathers" if is_near else apart, lanes

    def _flat(self, access: Read) -> Expr:
        return index.flatten([self._interiors[x] for x in access.indices], access.buffer.strides)

    def _stride(self, access: Read, var: Var | None) -> int | None:
        total = 0
        for position, step in zip(access.indices, access.buffer.strides, strict=True):
            if var is not None and var in position.vars:
                if (own := index.stride(self._interiors[position], var)) is None:
                    return index.stride(self._flat(access), var)  # A fused loop's parts may rejoin.
                total += own * step
        return total

    def _count_indices(self, nodes: Sequence[Expr]) -> None:
        """Divisions, rings and clamps of an index cost scalar instructions in every turn."""
        for node in nodes:
            is_scalar = self._loops.lane not in node.vars and not self._is_hoisted(node)
            if isinstance(node, Op) and node.dtype is INDEX and not node.reads and is_scalar:
                copies = math.prod(x.extent for x in self._loops.unrolled if x in node.vars)
                self.counts["indexing"] += copies

    def _tests_of_fullness(self, nodes: Sequence[Expr]) -> list[Expr]:
        """Where all of these hold, no lane is clamped or masked."""
        inner, margins = [self._loops.lane, *self._loops.unrolled], dict[Expr, int]()
        for node in nodes:
            if self._loops.lane in node.vars and is_choice(node):
                test = self._interiors[sides(node)[0]]
                usual = max(test, index.sub(-1, test), key=usual_peak)
                outside, inside = index.separate(usual, [*filter(None, inner)])
                if outside.vars:
                    terms, offset = index.terms_of(outside)
                    moving, least = index.weighted_sum(terms.items()), offset + inside.lo
                    margins[moving] = min(margins.get(moving, least), least)
        return [index.nonneg(index.add(moving, least)) for moving, least in margins.items()]

    def _count_stalls(self, store: Store, hashes: dict[Expr, Any]) -> None:
        """What the counts alone do not tell: too many live values, or too few to hide latency."""
        counts, written = self.counts, {place.buffer for place in self.writes}
        operations = counts["arithmetic"] + counts["choices"] + counts["conversions"]
        loads = counts["loads"] + counts["broadcasts"]
        counts["issue"] = max(max(operations, loads) / costs.PER_CYCLE, counts["stores"])
        live, terms = counts.pop("hoisted", 0), 1
        if self.is_reduction:
            # Unrolled terms follow each other on the same totals, and need no more registers.
            across = [var for var in self._loops.unrolled if var in store.places[0].vars]
            terms = self._loops.copies // (totals := math.prod(var.extent for var in across))
            live += totals * sum(self._vectors(x.dtype.bytes) for x in store.places) + 1
            live += min(math.prod(v.extent for v in across if v in x.vars) for x in self.reads)
            counts["stalls"] = max(costs.LATENCY * terms - counts["issue"], 0)
        # A scan reads back what the turn before has stored, if its axis is the innermost loop.
        for read in (each for each in self.reads if each.buffer in written):
            gap = np.ravel(self._addresses[self.writes[0]] - self._addresses[read])[0]
            if self._loops.rolled and gap == self._stride(read, self._loops.rolled[-1]):
                counts["stalls"] = max(2 * costs.LATENCY - counts["issue"], 0)
        registers = self._target.vector_registers
        counts["spills"] = max(live - registers, 0) * terms
        if not self.is_reduction and not self._target.gpu:
            pressure = pressure_of(hashes, [var.extent for var in self._loops.unrolled], registers)
            counts["shared_spills"], live = pressure.spills, live + pressure.peak
        self.register_fill = live / registers


def is_element_operation(node: Expr) -> bool:
    """Whether it is arithmetic on data, which no schedule adds or removes but by repeating it."""
    is_on_data = isinstance(node, Op) and node.reads and node.dtype not in (INDEX, BOOL)
    return is_on_data and not is_op(node, "cast", "select", "checked")


def _is_from_indices(node: Expr) -> bool:
    """Whether it is an element that is computed from the loops alone, as a resize's weights are."""
    return bool(node.vars) and node.dtype not in (INDEX, BOOL)


def _first(lane: Var | None) -> dict[Var, int]:
    return {lane: 0} if lane else {}


def _is_in_memory(access: Read) -> bool:
    return not isinstance(access.buffer, Accumulator)


def _distinct(hashes: Sequence[Any]) -> int:
    if len(hashes) == 1:
        return len(set(np.ravel(hashes[0]).tolist()))
    return len(set(np.concatenate(hashes, axis=None).tolist()))
