"""Says in words why a kernel is slow, from the features that the cost model sees.

Nothing is measured here. Each reason comes with the share of the kernel's time that the cost model
lays to it, which is only an estimate.
"""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from autotune.cost_model.features import COSTS, Figures, features_from, figures_of
from autotune.cost_model.instructions import is_element_operation
from autotune.cost_model.model import CYCLES_PER_SECOND, cost_model
from autotune.measure.probes import Probe
from autotune.measure.roofline import flops_and_bytes, usual_extent
from autotune.search.versions import stand_ins
from tensorsched.ir.printer import quote
from tensorsched.ir.walk import postorder
from tensorsched.language.definition import Computation, Definition
from tensorsched.language.tensor import Tensor
from tensorsched.lowering import costs
from tensorsched.lowering.program import program_for
from tensorsched.schedule import Schedule
from tensorsched.schedule.schedule import state_for
from tensorsched.target import Target

# These are set by hand.
# A reason is given if it seems to cost this share of the time.
LEAST_SHARE = 0.1
# Halos and edge tiles add some work to any good schedule. Beyond this factor it is worth a word.
NOTABLE_FACTOR = 1.25
MOST_NAMES = 3
_FAR_TRAFFIC = [
    kind for kind in COSTS if kind.startswith(("l2_", "l3_", "streamed", "run_", "jumps"))
]
_GATHERS = "gathers", "near_gathers", "lookups"
_EDGES = "masked", "edge_loads", "edge_work", "moving_edges", "narrow_edges"
# Kinds of work that a better schedule can mostly avoid, and the words for them.
_AVOIDABLE = {
    _GATHERS: "gathered lanes: {} loads vectors one element at a time",
    ("scatters",): "scattered lanes: {} stores vectors one element at a time",
    _EDGES: "edge tiles: {} is often near a border",
    ("spills", "shared_spills"): "spills: the tile of {} has more values than there are registers",
    ("stalls",): "latency: each step of {} waits for the one before",
    ("turns", "loop_entries", "indexing"): "loop overhead: {} does little in each iteration",
    ("launches", "tasks"): "thread overhead: {} starts many small parallel loops or tasks",
}


class _Finding(NamedTuple):
    """`words` has a gap for the names of the stages, and perhaps one for `figure`."""

    words: str
    stage: int
    share: float
    figure: object = None


def reasons_for(
    computation: Computation, schedule: Schedule, target: Target, sizes: Probe
) -> tuple[str, ...]:
    """The costliest come first. A GPU's kernel, or one that takes a few microseconds, has none."""
    if target.gpu:
        return ()
    kernel = _Kernel(computation, schedule, target, sizes)
    if kernel.cycles < costs.PARALLEL_CYCLES:
        return ()
    alike: dict[str, list[_Finding]] = defaultdict(list)
    for finding in sorted(kernel.findings(), key=lambda each: -each.share):
        alike[finding.words].append(finding)
    reasons = []
    for words, findings in alike.items():
        if (share := sum(each.share for each in findings)) >= LEAST_SHARE:
            names = kernel.names([each.stage for each in findings[:1]])
            others = kernel.names([each.stage for each in findings[1:] if each.share])
            text = words.format(names, findings[0].figure)
            text += f"; so it is with {others}" if others else ""
            reasons.append((share, f"{text} (about {min(share, 1):.0%} of the time)"))
    return tuple(text for _, text in sorted(reasons, reverse=True))


class _Kernel:
    def __init__(
        self, computation: Computation, schedule: Schedule, target: Target, sizes: Probe
    ) -> None:
        plain = Schedule([*map(Tensor, computation.outputs)])
        self._state, self._plain = (
            stand_ins(state_for(computation, each), [sizes])[0][0] for each in (schedule, plain)
        )
        self._target, self._model = target, cost_model(is_for_gpu=False)
        self._needed_bytes = flops_and_bytes(computation, [sizes]).bytes
        self._figures = figures_of(program_for(computation, self._state, target, False), target)
        estimate = self._model.estimate([(features_from(self._figures), 1)])
        self._shares, self.cycles = estimate.shares, estimate.seconds * CYCLES_PER_SECOND

    def names(self, stages: Sequence[int]) -> str:
        names = [quote(self._state.stage_names[stage]) for stage in stages[:MOST_NAMES]]
        names += [f"{len(stages) - MOST_NAMES} more"] * (len(stages) > MOST_NAMES)
        return " and ".join(filter(None, [", ".join(names[:-1]), *names[-1:]]))

    def findings(self) -> Iterator[_Finding]:
        for stage, figures in self._figures.items():
            yield from self._repeated_work(stage, figures)
            yield from self._idle_hardware(stage, figures)
            for kinds, words in _AVOIDABLE.items():
                if figures["lanes"] > 1 or "turns" not in kinds:  # Scalar code has its own words.
                    yield _Finding(words, stage, self._share(stage, kinds))
        yield from self._traffic()

    def _share(self, stage: int, kinds: Iterable[str]) -> float:
        """The share of the kernel's time that a stage spends on some kinds of work."""
        pairs = zip(COSTS, self._model.costs.tolist(), strict=True)
        cycles = {kind: cost * self._figures[stage][kind] for kind, cost in pairs}
        return (
            self._shares[stage] * sum(map(cycles.__getitem__, kinds)) / (sum(cycles.values()) + 1)
        )

    def _in_core(self, stage: int) -> float:
        return self._shares[stage] - self._share(stage, _FAR_TRAFFIC)

    def _repeated_work(self, stage: int, figures: Figures) -> Iterator[_Finding]:
        times = figures["points"] / max(_points(self._state.plans[stage].definition), 1)
        if times > NOTABLE_FACTOR:
            words = "recomputation: {} is computed {:.1f} times over, in regions that overlap"
            if not figures["is_attached"]:
                words = "idle lanes: the tiles of {} cover {:.1f} times its elements"
            yield _Finding(words, stage, self._in_core(stage) * (1 - 1 / times), times)
        if inlined := self._inlined_into(stage):
            needed = sum(_operations(self._plain.plans[x].definition) for x in (stage, *inlined))
            growth = figures["all_operations"] / max(times, 1) / max(needed, 1)
            if growth > NOTABLE_FACTOR:
                words = "recomputation: {} does {} inlined into it"
                figure = f"{growth:.1f} times the arithmetic, with {self.names(inlined)}"
                yield _Finding(words, stage, self._in_core(stage) * (1 - 1 / growth), figure)

    def _inlined_into(self, stage: int) -> list[int]:
        found = [stage] if stage in self._plain.plans else []
        for each in found:
            sources = self._plain.sources(self._plain.plans[each])
            found += dict.fromkeys(x for x in sources if x not in (*found, *self._state.plans))
        return found[1:]

    def _idle_hardware(self, stage: int, figures: Figures) -> Iterator[_Finding]:
        fill, threads = figures["vector_fill"], self._target.threads
        if 0 < fill <= 1 / 2:
            words = "short vectors: {} fills {:.0%} of each register"
            words = "scalar code: {} is not vectorized" if figures["lanes"] == 1 else words
            yield _Finding(words, stage, self._in_core(stage) * (1 - fill), fill)
        if figures["imbalance"] > NOTABLE_FACTOR:
            tasks = round(figures["tasks_per_thread"] * threads / figures["imbalance"])
            words = f"too few tasks: {{}} has {{}} for {threads} threads"
            words = words if tasks > 1 else f"too few tasks: {{}} runs on 1 of {threads} threads"
            lost = self._shares[stage] * (1 - 1 / figures["imbalance"])
            yield _Finding(words, stage, lost, tasks)

    def _traffic(self) -> Iterator[_Finding]:
        """Traffic is a fault only beyond what the inputs and outputs themselves take."""
        threads, state = self._target.threads, self._state
        moved = sum(
            x["l2_traffic"] * threads / (x["imbalance"] or 1) for x in self._figures.values()
        )
        shares = {stage: self._share(stage, _FAR_TRAFFIC) for stage in self._figures}
        busiest, share = max(shares, key=shares.__getitem__, default=0), sum(shares.values())
        amounts = f"{moved / 1e6:,.1f} MB come from beyond the L2 cache"
        if moved <= NOTABLE_FACTOR * self._needed_bytes:
            if share > 1 / 2:
                words = f"memory traffic: {amounts}, which its inputs and outputs need"
                yield _Finding(words, busiest, share)
            return
        words = f"memory traffic: {amounts}, where {self._needed_bytes / 1e6:,.1f} MB would do, "
        stored = [x for x in shares if not (self._figures[x]["is_attached"] or state.is_output(x))]
        stored.sort(key=lambda stage: -state.plans[stage].definition.outputs[0].bytes)
        share *= 1 - self._needed_bytes / moved
        if stored and state.plans[stored[0]].definition.outputs[0].bytes > self._target.l2_bytes:
            words += f"since {{1}} {'are' if stored[1:] else 'is'} stored whole"
            yield _Finding(words, busiest, share, self.names(stored))
        else:
            yield _Finding(words + "mostly in {}", busiest, share)


def _points(stage: Definition) -> int:
    return math.prod(usual_extent(stage, axis) for axis in (*stage.axes, *stage.reduce_axes))


def _operations(stage: Definition) -> int:
    exprs = stage.reduction.terms if stage.reduction else stage.results
    each = sum(map(is_element_operation, postorder(exprs))) + bool(stage.reduction)
    return each * _points(stage)
