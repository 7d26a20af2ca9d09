"""Turns a program's loop IR into figures for each stage, which say where its time may go.

One walk over the loops counts instructions and estimates the traffic into each cache. The counts
are for one call on the busiest thread, so idle cores, wasted lanes and recomputation all show as
more work. The loop IR is taken before partitioning, which costs many times more than this walk.
"""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from autotune.cost_model.instructions import Interiors, Loops, Tile
from autotune.cost_model.iterations import Odds
from autotune.cost_model.traffic import LEVELS, Levels, Traffic, capacities_of, missed
from tensorsched.ir import make
from tensorsched.ir.expr import Expr
from tensorsched.ir.stmt import NOTHING, Block, For, If, Nest, Prefetch, Program, Stmt, Store
from tensorsched.schedule.threads import WARP
from tensorsched.target import Target

Vector = NDArray[np.floating]
Figures = dict[str, float]

# What takes time, each with a first guess at its cycles. Training fits better ones.
COSTS = {
    # Instructions. `issue` is the cycles of whichever kind of simple ones is the most.
    **{"issue": 0.4, "arithmetic": 0.2, "choices": 0.3, "conversions": 0.3, "divisions": 3},
    **{"math": 6, "indexing": 0.5, "loads": 0.15, "broadcasts": 0.1, "split_accesses": 0.2},
    **{"shuffles": 0.5, "permutes": 6, "lookups": 0.6, "near_gathers": 0.5, "gathers": 1.2},
    **{"stores": 0.3, "interleavings": 1, "scatters": 1.5, "prefetches": 1, "spills": 0.6},
    **{"stalls": 0.7, "masked": 1, "edge_loads": 4, "edge_work": 0.3},
    # Loops and threads.
    **{"turns": 0.5, "loop_entries": 3, "launches": 5000, "tasks": 20},
    # Bytes that come into each cache, are written back or bypass the caches, and cold starts.
    **{"l1_traffic": 0.008, "l2_traffic": 0.02, "l3_traffic": 0.1, "l2_written": 0.01},
    **{"l3_written": 0.05, "streamed": 0.05, "streamed_apart": 0.2, "run_starts": 5},
    **{"shared_spills": 0.6, "jumps": 5, "moving_edges": 2, "narrow_edges": 10},
}
# What decides how far those costs hold. The first three lines are of the stage's slowest tile.
TRAITS = (
    *("lanes", "vector_fill", "copies", "tile_cycles", "inner_turns", "depth", "is_reduction"),
    *("element_bytes", "longest_step", "shortest_step", "store_step", "pages", "aliased"),
    *("store_run", "store_runs", "edge_share"),
    *("code", "is_attached", "tasks_per_thread", "imbalance", "nest_stages"),
    *("nest_code", "task_fill", "nest_fill", "program_fill", "vector_bytes"),
    *("register_fill", "row_alignment", "chain"),
)
_INSTRUCTIONS = "arithmetic", "choices", "conversions", "divisions", "math", "loads", "stores"
# How often a loop whose length comes from data is taken to run.
_TURNS_OF_DATA = 32


class Features(NamedTuple):
    """A row for each stage that a call runs, in the order of `COSTS` and `TRAITS`.

    `nests` has the number of the root stage in whose loops each runs.
    """

    stages: NDArray[np.intp]
    nests: NDArray[np.intp]
    counts: Vector
    traits: Vector


def features_of(program: Program, target: Target) -> Features:
    return features_from(figures_of(program, target))


def features_from(found: Mapping[int, Figures]) -> Features:
    def table(names: Sequence[str]) -> Vector:
        rows = [[figures[name] for name in names] for figures in found.values()]
        return np.array(rows, np.float32).reshape(len(found), len(names))

    stages, nests = np.array([*found], np.intp), table(["nest"]).ravel().astype(np.intp)
    return Features(stages, nests, table([*COSTS]), table(TRAITS))


def figures_of(program: Program, target: Target) -> dict[int, Figures]:
    """By stage number. Besides the features there are a few figures that serve explanations."""
    walkers = [_NestWalker(nest, target) for nest in program.nests if nest.body is not NOTHING]
    given = (*program.inputs, *program.outputs, *program.constants, *program.derived)
    sizes = {b: use.footprint for each in walkers for b, use in each.uses.items() if b in given}
    # Temporaries share the arena, so only those of one nest take room at a time.
    temporary = max((each.bytes_of(program.temporaries) for each in walkers), default=0)
    for walker in walkers:
        walker.add_traffic(sum(sizes.values()) + temporary, program)
    return {stage: figures for walker in walkers for stage, figures in walker.stages.items()}


def cycles_of(figures: Mapping[str, float]) -> float:
    return sum(cycles * figures[name] for name, cycles in COSTS.items() if name in figures)


@dataclass(frozen=True)
class _Place:
    """Where a statement stands. `runs` counts the iterations of the rolled loops, with no tests."""

    stage: int
    loops: Loops = Loops()  # noqa: RUF009 - it is frozen
    tests: tuple[Expr, ...] = ()
    runs: float = 1.0
    # The busiest thread's share of the runs, and its tasks. The share is None with no threads.
    share: float | None = None
    tasks: float = 0.0


class _NestWalker:
    def __init__(self, nest: Nest, target: Target) -> None:
        self._nest, self._target, self._capacities = nest, target, capacities_of(target)
        self._owners = {var: stage for stage, loops in nest.stages.items() for var in loops}
        self._odds, self._interiors, self._root = Odds(), Interiors(), next(iter(nest.stages))
        self._slowest: dict[int, tuple[float, Tile, _Place]] = {}
        self._share, self._task_bytes = 1.0, 0
        self.stages: dict[int, Figures] = defaultdict(lambda: defaultdict(float))
        traffic = self._visit(nest.body, _Place(self._root))
        self.uses = {
            nest.arguments.get(buffer, buffer): use for buffer, use in traffic.uses.items()
        }
        self._bytes = traffic.footprint
        code = sum(figures["code"] for figures in self.stages.values())
        for stage, figures in self.stages.items():
            figures |= {"nest": self._root, "is_attached": stage != self._root, "nest_code": code}
            figures |= {"nest_stages": len(self.stages), "vector_bytes": target.vector_bytes}
            if stage in self._slowest:
                figures |= self._traits(*self._slowest[stage][1:])

    def bytes_of(self, buffers: Sequence[object]) -> int:
        return sum(use.footprint for buffer, use in self.uses.items() if buffer in buffers)

    def add_traffic(self, program_bytes: int, program: Program) -> None:
        """Calls follow each other, so what the nest reads first may still be in a cache."""
        threads = np.array([self._share, self._share, 1])  # Each has its own L1 and L2.
        for buffer, use in self.uses.items():
            between = self._bytes if buffer in program.temporaries else program_bytes
            first = np.minimum(use.footprint * use.own_share, use.traffic)
            kept: Levels = first * (1 - missed(between * threads, self._capacities))
            traffic, stages = use.traffic - kept, use.readers | use.writers
            for stage in stages:
                figures = self.stages[stage]
                for level, amount in zip(LEVELS, traffic / len(stages), strict=True):
                    figures[f"{level}_traffic"] += amount
                    if stage in use.writers and not figures["streamed"] + figures["streamed_apart"]:
                        figures[f"{level}_written"] += amount
                figures["jumps"] += traffic[1] / (use.inner_run or use.run) / len(stages)
                figures["run_starts"] += (
                    use.starts * traffic[1] / (use.traffic[1] + 1) / len(stages)
                )
        _, l2, l3 = self._capacities
        fills = {"task_fill": self._task_bytes / l2, "nest_fill": self._bytes / l2}
        for figures in self.stages.values():
            figures |= fills | {"program_fill": program_bytes / l3}

    def _visit(self, stmt: Stmt, place: _Place) -> Traffic:
        if isinstance(stmt, For):
            return self._loop(stmt, place)
        if isinstance(stmt, Store):
            return self._store(stmt, place)
        traffic = Traffic()
        if isinstance(stmt, If):
            before, then = self._odds(place.tests), tuple(make.conjuncts(stmt.condition))
            branches = [(stmt.then, then), (stmt.otherwise, (make.op("not", stmt.condition),))]
            # A test of data is taken to hold.
            for part, tests in branches[: 1 if stmt.condition.reads else 2]:
                inside = replace(place, tests=place.tests + tests)
                if part is not NOTHING and (odds := self._odds(inside.tests)):
                    traffic.add(self._visit(part, inside), min(odds / before, 1))
        elif isinstance(stmt, Block):
            for part in stmt.body:
                traffic.add(self._visit(part, place))
        elif isinstance(stmt, Prefetch):
            self.stages[place.stage]["prefetches"] += self._runs(place) * place.loops.copies
        return traffic

    def _runs(self, place: _Place, *tests: Expr) -> float:
        """How often the busiest thread gets here, and passes some more tests."""
        odds = self._odds([*place.tests, *tests], place.loops.lane)
        return place.runs * (place.share or 1) * odds

    def _loop(self, loop: For, place: _Place) -> Traffic:
        var, loops, gpu, share = loop.var, place.loops, self._target.gpu, 1.0
        place = replace(place, stage=self._owners.get(var, place.stage))
        if loop.kind in ("vectorized", "threads"):  # A block's threads are its lanes.
            warps = math.ceil(var.extent / WARP) if gpu else 1
            inside = replace(place, loops=replace(loops, lane=var), runs=place.runs * warps)
        elif loop.kind == "unrolled":
            inside = replace(place, loops=replace(loops, unrolled=(*loops.unrolled, var)))
        else:
            # If an outer loop is unrolled, each of its copies enters this loop separately.
            around = Loops((*loops.rolled, *loops.unrolled, var), (), loops.lane)
            turns = min(var.extent, _TURNS_OF_DATA) if loop.stop.reads else var.extent
            inside = replace(place, loops=around, runs=place.runs * loops.copies * turns)
            figures, share = self.stages[place.stage], turns / var.extent
            entries = self._runs(place) * loops.copies
            if loop.kind in ("parallel", "blocks") and place.share is None:
                workers = gpu.multiprocessors if gpu else self._target.threads
                tasks = math.ceil(var.extent / workers)
                share = self._share = tasks / var.extent
                inside = replace(inside, share=share, tasks=tasks)
                figures["launches"] += entries
                figures["tasks"] += entries * tasks
            figures["loop_entries"] += entries
            figures["turns"] += self._runs(inside)
        traffic = self._visit(loop.body, inside)
        if inside.share != place.share:
            self._task_bytes = traffic.footprint
        traffic.repeat(var, share, self._capacities, var in inside.loops.rolled)
        return traffic

    def _store(self, store: Store, place: _Place) -> Traffic:
        tile = Tile(store, place.loops, self._target, self._interiors)
        # A mask that fails in whole copies, as a sliding window's does, removes their work.
        is_live = tuple(make.conjuncts(store.places[0].mask))
        runs, figures = self._runs(place, *is_live), self.stages[place.stage]
        edge_runs = runs - self._runs(place, *is_live, *tile.is_full) if tile.edge_counts else 0
        cycles = runs * cycles_of(tile.counts) + edge_runs * cycles_of(tile.edge_counts)
        for counts, times in (tile.counts, runs), (tile.edge_counts, max(edge_runs, 0)):
            for name, count in counts.items():
                figures[name] += count * times
        every_thread = runs / (place.share or 1)
        figures["all_operations"] += tile.counts["element_operations"] * every_thread
        points = every_thread * place.loops.copies * place.loops.lanes
        figures["points"] = max(figures["points"], points)
        figures["code"] += sum(tile.counts[name] for name in _INSTRUCTIONS)
        if place.stage not in self._slowest or cycles > self._slowest[place.stage][0]:
            self._slowest[place.stage] = cycles, tile, place
            figures["edge_share"] = max(edge_runs, 0) / (runs or 1)
        return Traffic.of(tile.reads, tile.writes, place.stage, self._interiors)

    def _traits(self, tile: Tile, place: _Place) -> Figures:
        loops, target = place.loops, self._target
        innermost = loops.rolled[-1] if loops.rolled else None
        steps, (pages, aliased) = tile.steps(tile.reads, innermost), tile.streams()
        return {
            "lanes": loops.lanes,
            "vector_fill": min(loops.lanes * tile.widest / target.vector_bytes, 1),
            "copies": loops.copies,
            "tile_cycles": cycles_of(tile.counts),
            "inner_turns": innermost.extent if innermost else 1,
            "depth": len(loops.rolled),
            "is_reduction": tile.is_reduction,
            "element_bytes": tile.widest,
            "longest_step": max(steps, default=0),
            "shortest_step": min(steps, default=0),
            "store_step": max(tile.steps(tile.writes, innermost), default=0),
            "store_run": tile.store_run,
            "store_runs": tile.store_runs,
            "register_fill": tile.register_fill,
            "row_alignment": tile.row_alignment(),
            "chain": tile.chain,
            "pages": pages,
            "aliased": aliased,
            "tasks_per_thread": place.tasks,
            "imbalance": (place.share or 1) * target.threads,
        }
