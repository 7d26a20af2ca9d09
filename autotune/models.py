"""Tunes a whole graph: one budget, spent on the kernels where the total time can gain most."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from autotune.budget import Budget
from autotune.cluster import Cluster, connect
from autotune.profiler import Profile, profile, timed
from autotune.rematch import rematch
from autotune.search import Progress
from autotune.steps import Step, calls_of, outlines_of, runs_here, steps_of, tensors_of
from autotune.tuner import tune
from autotune.work import work_of
from tensorsched import records
from tensorsched.errors import Error

if TYPE_CHECKING:
    import distributed

    from tensorsched.graph.devices import DeviceSpec

USUAL_SECONDS = 300.0
# A shorter run would spend most of its time starting workers and timing the default.
_LEAST_SECONDS = 3.0
# The share of a kernel's time that is hoped for even at the roofline, which is only an estimate.
_LEAST_HOPE = 0.05
# Below this share of the whole time, a hope is not worth a run.
_NEGLIGIBLE = 0.001
_REMATCH_SHARE = 0.15


@dataclass(eq=False)
class Task:
    """A distinct kernel. `hope` is the time that tuning might still save in all its uses."""

    step: Step
    uses: int = 0
    seconds: float = 0
    hope: float = 0
    untuned: float = 0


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

    The model takes its records from `log` from then on. Gives its profile with them, which is this
    machine's even with a `cluster`, and empty if this machine cannot run the model's target. The
    times that `progress` gets are of the whole model.
    """
    budget = Budget(USUAL_SECONDS if seconds is None else seconds, None)
    if (path := records.destination(log)) is None:
        raise Error("a model finds its tuned kernels in a log. Give a path, or None for your own.")
    calls = calls_of(model, args, kwargs)
    is_elsewhere = not runs_here(calls)
    if is_elsewhere and cluster is None:
        raise Error("this machine cannot run the model's target. Give cluster=, or tune there.")
    tasks, trials = _tasks(outlines_of(calls) if is_elsewhere else steps_of(calls), is_elsewhere), 0
    untuned = sum(task.seconds for task in tasks)

    def run(task: Task, allowed: float) -> float:
        step, latest, earlier = task.step, task.seconds, trials

        def share_left(report: Progress) -> float:
            # Alone, or on another machine, a kernel takes another time than in its model.
            return report.best_seconds / report.default_seconds if report.default_seconds else 1

        def note(report: Progress) -> None:
            nonlocal latest, trials
            latest, trials = task.untuned * share_left(report), earlier + report.trials
            if progress:
                best = sum(each.seconds for each in tasks) - max(task.seconds - latest, 0)
                progress(Progress(budget.elapsed, trials, best, untuned))

        tune(
            *tensors_of(step.computation),
            target=step.target.name,
            seconds=allowed,
            log=log,
            seed=seed,
            example=step.arguments,
            progress=note,
            cluster=connection,
            device=device,
        )
        return latest / task.uses

    try:
        with contextlib.nullcontext() if cluster is None else connect(cluster) as connection:
            searching = budget.remaining * (1 if connection else 1 - _REMATCH_SHARE)
            spend(Budget(max(searching, _LEAST_SECONDS / 10), None), tasks, run)
        if connection is None:
            rematch(calls, [task.step for task in tasks], path, budget)
    finally:  # What was found before an interrupt counts too.
        for call in calls if path.exists() else ():
            call.jitted._take_records_from(log)
    return Profile((), 0) if is_elsewhere else profile(model, *args, **kwargs)


def _tasks(steps: Sequence[Step], is_elsewhere: bool) -> list[Task]:
    tasks: dict[Hashable, Task] = {}
    times = (
        [*map(_guessed, steps)] if is_elsewhere else [(k.seconds, k.roofline) for k in timed(steps)]
    )
    for step, (seconds, roofline) in zip(steps, times, strict=True):
        if step.target.gpu and step.target.gpu.simulated:
            continue
        task = tasks.setdefault((step.key, step.target), Task(step))
        task.uses += 1
        task.seconds = task.untuned = task.seconds + seconds
        task.hope += seconds * max(1 - (roofline or 0), _LEAST_HOPE)
    return list(tasks.values())


def _guessed(step: Step) -> tuple[float, float | None]:
    """A time that only serves to share out the budget."""
    work = work_of(step.computation)
    return work.flops / 1e11 + work.bytes / 1e10, None


def spend(budget: Budget, tasks: Sequence[Task], run: Callable[[Task, float], float]) -> None:
    """`run` tunes a task for at most so many seconds, and gives the time of one use of it.

    The most hopeful task is next, for its share of what is left. Afterwards it is hoped to gain
    half as much again as it just did, so one that gained nothing is done.
    """
    negligible, is_first = _NEGLIGIBLE * sum(task.seconds for task in tasks), True
    while hopeful := [task for task in tasks if task.hope > negligible]:
        if budget.remaining < _LEAST_SECONDS and not is_first:
            return
        task, is_first = max(hopeful, key=lambda task: task.hope), False
        share = budget.remaining * task.hope / sum(each.hope for each in hopeful)
        now = task.uses * run(task, max(share, min(_LEAST_SECONDS, budget.seconds)))
        task.hope, task.seconds = min(task.seconds - now, task.hope) / 2, min(task.seconds, now)
