"""Searches a graph's layouts and fusion, before its kernels are tuned.

Each change is compiled as a whole model, checked against the model so far and raced against it.
The kernels that a change leaves alone come from the cache. Like operators change together, as the
layers of a network should, so that the gain is large enough to measure.
"""

import math
import statistics
from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from pathlib import Path

import numpy as np

from autotune.measure import timing
from autotune.measure.check import relative_tolerance
from autotune.measure.inputs import Values
from autotune.measure.roofline import flops_and_bytes
from autotune.search.budget import Budget
from autotune.search.space import Space
from tensorsched import records
from tensorsched.errors import Error
from tensorsched.frontends import inspection
from tensorsched.frontends.inspection import GraphCall
from tensorsched.graph.choices import Choices, with_joined, with_stored
from tensorsched.graph.ir import Graph
from tensorsched.graph.kernels import FusedKernel
from tensorsched.graph.passes.layout import convolutions_in
from tensorsched.language.definition import Computation
from tensorsched.target import Target

# These are set by hand.
# A change must make the whole model faster by this share.
LEAST_GAIN = 0.02
# A change of fusion is measured unless the cost model expects it to slow the kernels that it
# touches by this factor. Of each kernel, only so many changes are estimated and measured.
TOLERATED_LOSS, MOST_ESTIMATED, MOST_MEASURED = 1.1, 8, 2
# The results of a deep model may differ by this many times what one of its kernels' may.
DEPTH_ALLOWANCE = 30


def search_structure(call: GraphCall, log: Path, budget: Budget) -> GraphCall:
    """The call with the best choices found. If they are new, they are added to `log`."""
    if (facts := inspection.structure_of(call, log)) is None:
        return call
    # The model will take its records from `log`, so that log's choices are the ones to beat.
    if call.choices != facts.recorded:
        call = inspection.with_choices(call, facts.recorded)
    search = _Search(call, facts.target, budget)
    for numbers in _like_convolutions(facts.traced):
        kept = {*search.choices.kept_layouts}.symmetric_difference(numbers)
        search.try_out(Choices(kept_layouts=tuple(sorted(kept))))  # Operators change positions.
    for field, numbers in search.changes_of_fusion():
        search.try_out(search.choices.toggled(field, numbers))
    if search.best is not call:
        target, choices = facts.target, search.choices._asdict()
        record = records.GraphRecord(
            graph=facts.key,
            choices={name: list(numbers) for name, numbers in choices.items() if numbers},
            times=[float(f"{seconds:.5g}") for seconds in search.times],
            chip=target.chip,
            target=target.name,
            isa=records.isa_of(target),
            threads=target.threads,
        )
        records.append(log, [record])
    return search.best


def _like_convolutions(graph: Graph) -> list[list[int]]:
    """All the convolutions, and then those of each shape, with the most work first."""
    alike: dict[tuple[int, ...], list[int]] = defaultdict(list)
    for number, stage in enumerate(stages := convolutions_in(graph)):
        alike[tuple(axis.extent for axis in stage.variables)].append(number)
    order = sorted(alike, key=lambda extents: -math.prod(extents) * len(alike[extents]))
    everything = [[*range(len(stages))]] if len(alike) > 1 else []
    return everything + [alike[extents] for extents in order]


class _Search:
    def __init__(self, call: GraphCall, target: Target, budget: Budget) -> None:
        self.best, self._target, self._budget = call, target, budget
        self.times: list[float] = []
        self._expected: Sequence[Values] | None = None
        self._estimates: dict[Hashable, float] = {}
        self._trial_seconds = 0.0

    @property
    def choices(self) -> Choices:
        return self.best.choices

    def try_out(self, choices: Choices) -> None:
        if self._budget.remaining <= self._trial_seconds:
            return
        start, self._expected = self._budget.elapsed, self._expected or self.best.run()
        try:
            challenger = inspection.with_choices(self.best, choices)
            is_right = _agree(challenger.run(), self._expected, self.best.computation)
        except Error:  # A kernel that has been joined may be beyond a limit.
            return
        if is_right:
            times, ratio = timing.race(challenger.run, self.best.run)
            if ratio <= 1 - LEAST_GAIN:
                self.best, self.times = challenger, [statistics.median(times)]
        self._trial_seconds = self._budget.elapsed - start

    def changes_of_fusion(self) -> Iterator[tuple[str, list[int]]]:
        """Fields of `Choices` with operators to add to them, for the largest kernels first."""
        kernels = self.best.kernels
        positions = {stage: n for n, stage in enumerate(self.best.computation.definitions)}
        alike: dict[Hashable, list[FusedKernel]] = defaultdict(list)
        for kernel in kernels:
            if not (kernel.runs_at_load or kernel.reshapes) and self._budget.remaining > 0:
                alike[kernel.key(_declared(kernel))].append(kernel)
        for group in sorted(alike.values(), key=lambda group: -len(group) * _work(group[0])):
            found, operators = [], group[0].operators
            # The last operator's result is stored already, and the others are not.
            for n in range(len(operators))[::-1][:MOST_ESTIMATED]:
                if self._budget.remaining <= self._trial_seconds:
                    return
                array, is_last = operators[n].outputs[0], n == len(operators) - 1
                if changed := (with_joined if is_last else with_stored)(kernels, array):
                    loss = self._seconds(changed, kernels) / self._seconds(kernels, changed)
                    numbers = [positions[x.operators[n]] for x in group if n < len(x.operators)]
                    found.append((loss, "joined" if is_last else "stored", numbers))
            for loss, field, numbers in sorted(found)[:MOST_MEASURED]:
                if loss < TOLERATED_LOSS:
                    yield field, numbers

    def _seconds(self, kernels: Sequence[FusedKernel], others: Sequence[FusedKernel]) -> float:
        """The estimated time of those of `kernels` that are not among `others`."""
        total = 0.0
        for kernel in {*kernels} - {*others}:
            if (key := kernel.key(computation := _declared(kernel))) not in self._estimates:
                space = Space(computation, self._target, None)
                estimate = space.estimate(space.untuned().trace)
                self._estimates[key] = estimate.seconds if estimate else math.inf
            total += self._estimates[key]
        return total


def _declared(kernel: FusedKernel) -> Computation:
    return kernel.declared({})[0]


def _work(kernel: FusedKernel) -> int:
    """A byte is taken to cost as much as an operation, which serves to order the kernels."""
    work = flops_and_bytes(_declared(kernel))
    return work.flops + work.bytes


def _agree(found: Sequence[Values], expected: Sequence[Values], graph: Computation) -> bool:
    tolerance = DEPTH_ALLOWANCE * relative_tolerance(graph)
    for ours, theirs, declared in zip(found, expected, graph.outputs, strict=True):
        if not declared.dtype.is_float:
            if not np.array_equal(ours, theirs):
                return False
            continue
        ours, theirs = ours.astype(np.float64), theirs.astype(np.float64)
        largest = np.abs(theirs[np.isfinite(theirs)]).max(initial=0)
        if not np.allclose(ours, theirs, rtol=0, atol=tolerance * largest, equal_nan=True):
            return False
    return True
