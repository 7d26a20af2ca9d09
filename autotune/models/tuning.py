"""Tunes a whole graph: one budget, spent on the kernels where the total time can gain most."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from autotune.cluster import Cluster, connect
from autotune.measure.inputs import Case
from autotune.measure.probes import is_near
from autotune.measure.roofline import flops_and_bytes
from autotune.models.calls import at_each_probe
from autotune.models.profiler import Profile, profile, timed
from autotune.models.rematch import rematch
from autotune.models.structure import search_structure
from autotune.search.budget import Budget
from autotune.search.loop import Progress
from autotune.tuner import search
from tensorsched import records
from tensorsched.errors import Error
from tensorsched.frontends.inspection import (
    BoundKernel,
    bound_kernels,
    calls_of,
    runs_here,
    take_records_from,
    unrunnable_kernels,
)

if TYPE_CHECKING:
    import distributed

    from tensorsched.graph.devices import DeviceSpec

USUAL_SECONDS = 300.0
# The rest are set by hand.
# A shorter run would spend most of its time starting workers and timing the default.
_LEAST_SECONDS = 3.0
# The roofline is only an estimate, so even a kernel at it is expected to gain this share.
_LEAST_EXPECTED_GAIN = 0.05
# An expected gain below this share of the model's time is not worth a run.
_NEGLIGIBLE = 0.001
# The shares of the budget for the search of layouts and fusion, at most, and for the rematch.
_STRUCTURE_SHARE, _REMATCH_SHARE = 0.25, 0.15
# Operations and bytes a second of a generic chip, for a target that cannot be measured here.
_ASSUMED_FLOPS, _ASSUMED_BANDWIDTH = 1e11, 1e10


@dataclass(eq=False)
class Task:
    """A distinct kernel. Its times, and the gain expected of tuning, are summed over its uses."""

    kernel: BoundKernel
    uses: int = 0
    seconds: float = 0
    expected_gain: float = 0
    untuned: float = 0
    cases: list[Case] = field(default_factory=list)

    def add_case(self, kernel: BoundKernel) -> None:
        if not any(is_near(case.sizes, kernel.sizes) for case in self.cases):
            self.cases.append(Case(kernel.sizes, kernel.arguments))


def tune_model(
    model: Callable[..., Any],
    /,
    *args: Any,
    seconds: float = USUAL_SECONDS,
    log: records.Log = None,
    seed: int = 0,
    progress: Callable[[Progress], object] | None = None,
    cluster: str | distributed.Client | Cluster | None = None,
    device: str | DeviceSpec | None = None,
    **kwargs: Any,
) -> Profile:
    """Tune the kernels that `model(*args, **kwargs)` runs, within `seconds` of wall time.

    Arrays among the arguments have just their own shapes. Placeholders with `ts.size` extents may
    stand in for them, and the kernels are then tuned for those ranges of sizes.

    The model takes its records from `log` from then on. Gives its profile with them, which is this
    machine's even with a `cluster`, and empty if this machine cannot run the model's target. The
    times that `progress` gets are of the whole model.
    """
    budget = Budget(USUAL_SECONDS if seconds is None else seconds, None)
    if (path := records.destination(log)) is None:
        raise Error("a model finds its tuned kernels in a log. Give a path, or None for your own.")
    probed = [at_each_probe(call) for call in calls_of(model, args, kwargs)]
    calls = [typical for typical, *_ in probed]
    is_elsewhere = not runs_here(calls)
    if is_elsewhere and cluster is None:
        raise Error("this machine cannot run the model's target. Give cluster=, or tune there.")
    if cluster is None:
        allowed = budget.seconds * _STRUCTURE_SHARE / len(calls)
        calls = [search_structure(call, path, Budget(allowed, None)) for call in calls]
    kernels_of = unrunnable_kernels if is_elsewhere else bound_kernels
    others = (kernel for _, *rest in probed for call in rest for kernel in kernels_of([call]))
    tasks, trials = _tasks(kernels_of(calls), others, is_elsewhere), 0
    # A rematch steps through a model at one shape, so it suits no range of sizes and no loop.
    has_rematch = cluster is None and not any(
        x.computation.sizes or x.has_control_flow for x in calls
    )
    untuned = sum(task.seconds for task in tasks)

    def run(task: Task, allowed: float) -> float:
        kernel, latest, earlier = task.kernel, task.seconds, trials

        def share_left(report: Progress) -> float:
            # A kernel's time alone differs from its time in the model, so only the ratio is used.
            return report.best_seconds / report.default_seconds if report.default_seconds else 1

        def note(report: Progress) -> None:
            nonlocal latest, trials
            latest, trials = task.untuned * share_left(report), earlier + report.trials
            if progress:
                best = sum(each.seconds for each in tasks) - max(task.seconds - latest, 0)
                progress(Progress(budget.elapsed, trials, best, untuned))

        search(
            kernel.computation,
            task.cases,
            Budget(allowed, None),
            target=kernel.target.name,
            log=log,
            seed=seed,
            progress=note,
            cluster=connection,
            device=device,
        )
        return latest / task.uses

    try:
        with contextlib.nullcontext() if cluster is None else connect(cluster) as connection:
            searching = budget.remaining * (1 - _REMATCH_SHARE if has_rematch else 1)
            spend(Budget(max(searching, _LEAST_SECONDS / 10), None), tasks, run)
        if has_rematch:
            rematch(calls, [task.kernel for task in tasks], path, budget)
    finally:  # What was found before an interrupt counts too.
        for call in calls if path.exists() else ():
            take_records_from(call.function, log)
    return Profile((), 0) if is_elsewhere else profile(model, *args, **kwargs)


def _tasks(
    kernels: Sequence[BoundKernel], at_other_sizes: Iterable[BoundKernel], is_elsewhere: bool
) -> list[Task]:
    """`kernels` are those of the typical call, whose times divide the budget."""
    tasks: dict[Hashable, Task] = {}
    times = (
        [*map(_estimated_time, kernels)]
        if is_elsewhere
        else [(k.seconds, k.roofline) for k in timed(kernels)]
    )
    for kernel, (seconds, roofline) in zip(kernels, times, strict=True):
        if kernel.target.gpu and kernel.target.gpu.simulated:
            continue
        task = tasks.setdefault((kernel.key, kernel.target), Task(kernel))
        task.uses += 1
        task.seconds = task.untuned = task.seconds + seconds
        task.expected_gain += seconds * max(1 - (roofline or 0), _LEAST_EXPECTED_GAIN)
        task.add_case(kernel)
    for kernel in at_other_sizes:
        tasks[kernel.key, kernel.target].add_case(kernel)
    return list(tasks.values())


def _estimated_time(kernel: BoundKernel) -> tuple[float, float | None]:
    """A rough time, and no roofline. It serves only to divide the budget among the kernels."""
    work = flops_and_bytes(kernel.computation, [kernel.sizes])
    return work.flops / _ASSUMED_FLOPS + work.bytes / _ASSUMED_BANDWIDTH, None


def spend(budget: Budget, tasks: Sequence[Task], run: Callable[[Task, float], float]) -> None:
    """Divide the budget among the tasks, in proportion to their expected gains.

    `run` tunes a task for at most so many seconds, and gives the new time of one use of it. The
    task with the largest expected gain goes next. Afterwards it is expected to gain half of what it
    just did, so one that gained nothing is finished.
    """
    negligible, is_first = _NEGLIGIBLE * sum(task.seconds for task in tasks), True
    while promising := [task for task in tasks if task.expected_gain > negligible]:
        if budget.remaining < _LEAST_SECONDS and not is_first:
            return
        task, is_first = max(promising, key=lambda task: task.expected_gain), False
        share = (
            budget.remaining * task.expected_gain / sum(each.expected_gain for each in promising)
        )
        now = task.uses * run(task, max(share, min(_LEAST_SECONDS, budget.seconds)))
        task.expected_gain, task.seconds = (
            min(task.seconds - now, task.expected_gain) / 2,
            min(task.seconds, now),
        )
