"""The rematch: times each kernel's best schedules again inside its model.

There a kernel finds its weights in main memory and its inputs in another core's cache, so a
schedule that won alone may lose. The times are logged as a new final, which supersedes the kernel's
earlier one.
"""

import dataclasses
import os
from collections import defaultdict
from collections.abc import Hashable, Sequence
from pathlib import Path

from autotune.models.profiler import time_each
from autotune.search.budget import Budget
from autotune.search.space import trace_text
from tensorsched import records
from tensorsched.builder import schedule_for
from tensorsched.frontends.inspection import BoundKernel, GraphCall, bound_kernels
from tensorsched.records.record import now

_MOST_RIVALS = 6
_LEAST_ROUNDS, _MOST_ROUNDS = 5, 60


def rematch(
    calls: Sequence[GraphCall], kernels: Sequence[BoundKernel], log: Path, budget: Budget
) -> None:
    """`kernels` has each distinct kernel once. One with fewer than two records is left alone."""
    rivals_of = {
        kernel.key: rivals for kernel in kernels if len(rivals := _rivals(kernel, log)) > 1
    }
    models: list[list[BoundKernel]] = []
    half = budget.remaining / 2
    # Version n of the model uses each kernel's nth rival. The first two versions matter most,
    # and are built even if time is short.
    for n in range(max(map(len, rivals_of.values()), default=0)):
        if n >= 2 and budget.remaining < half:
            break
        traces = {key: rivals[n % len(rivals)].trace for key, rivals in rivals_of.items()}
        models.append(bound_kernels(calls, traces))
    times: defaultdict[tuple[Hashable, int], list[float]] = defaultdict(list)
    for round_number in range(_MOST_ROUNDS if models else 0):
        if round_number >= _LEAST_ROUNDS and budget.remaining < half / 4:
            break
        for n, model in enumerate(models):
            time_each(model)  # This run only warms the caches for this version.
            uses: defaultdict[Hashable, list[float]] = defaultdict(list)
            for kernel, seconds in zip(model, time_each(model), strict=True):
                uses[kernel.key].append(seconds)
            for key, rivals in rivals_of.items():
                if n < len(rivals):
                    times[key, n].append(float(f"{sum(uses[key]) / len(uses[key]):.5g}"))
    final = {"final": True, "run": os.urandom(6).hex(), "date": now(), "message": "in its model"}
    results = [
        dataclasses.replace(rivals_of[key][n], times=seconds, **final)  # type: ignore[arg-type]
        for (key, n), seconds in times.items()
    ]
    records.append(log, results)


def _rivals(kernel: BoundKernel, log: Path) -> list[records.Record]:
    """The best record, the untuned schedule's, and then the next best."""
    if kernel.target.gpu or not log.exists():
        return []
    found = records.find(kernel.computation, kernel.target, log)
    own = [record for record in found if records.standing(record, kernel.target) == "own"]
    distinct: dict[str, records.Record] = {}
    for record in own:
        distinct.setdefault(trace_text(record.trace), record)
    if not distinct:
        return []
    untuned = trace_text(schedule_for(kernel.computation, None, kernel.target).trace)
    order = dict.fromkeys([next(iter(distinct)), untuned, *distinct])
    return [distinct[text] for text in order if text in distinct][:_MOST_RIVALS]
