"""Times each kernel's best schedules again inside its model, and logs that as their last final.

There a kernel finds its weights in memory and its inputs in another core's cache, so a schedule
that won alone may lose.
"""

import dataclasses
import os
from collections import defaultdict
from collections.abc import Hashable, Sequence
from pathlib import Path

from autotune.budget import Budget
from autotune.space import trace_text
from autotune.steps import Call, Step, one_round, steps_of
from tensorsched import records
from tensorsched.builder import schedule_for
from tensorsched.records.record import now

_MOST_RIVALS = 6
_LEAST_ROUNDS, _MOST_ROUNDS = 5, 60


def rematch(calls: Sequence[Call], kernels: Sequence[Step], log: Path, budget: Budget) -> None:
    """`kernels` has a step for each distinct one. Those with no records here stay as they are."""
    fields = {step.key: field for step in kernels if len(field := _field(step, log)) > 1}
    models: list[list[Step]] = []
    half = budget.remaining / 2
    # Model n has each kernel's nth rival. The first two decide the most, and are always built.
    for n in range(max(map(len, fields.values()), default=0)):
        if n >= 2 and budget.remaining < half:
            break
        traces = {key: field[n % len(field)].trace for key, field in fields.items()}
        models.append(steps_of(calls, traces))
    times: defaultdict[tuple[Hashable, int], list[float]] = defaultdict(list)
    for turn in range(_MOST_ROUNDS if models else 0):
        if turn >= _LEAST_ROUNDS and budget.remaining < half / 4:
            break
        for n, steps in enumerate(models):
            one_round(steps)  # so that the caches hold what they would for this model alone
            uses: defaultdict[Hashable, list[float]] = defaultdict(list)
            for step, seconds in zip(steps, one_round(steps), strict=True):
                uses[step.key].append(seconds)
            for key, field in fields.items():
                if n < len(field):
                    times[key, n].append(float(f"{sum(uses[key]) / len(uses[key]):.5g}"))
    final = {"final": True, "run": os.urandom(6).hex(), "date": now(), "message": "in its model"}
    results = [
        dataclasses.replace(fields[key][n], times=seconds, **final)  # type: ignore[arg-type]
        for (key, n), seconds in times.items()
    ]
    records.append(log, results)


def _field(step: Step, log: Path) -> list[records.Record]:
    """The best record, the untuned schedule's, and then the next best."""
    if step.target.gpu or not log.exists():
        return []
    found = records.find(step.computation, step.target, log)
    own = [record for record in found if records.standing(record, step.target) == "own"]
    distinct: dict[str, records.Record] = {}
    for record in own:
        distinct.setdefault(trace_text(record.trace), record)
    if not distinct:
        return []
    untuned = trace_text(schedule_for(step.computation, None, step.target).trace)
    order = dict.fromkeys([next(iter(distinct)), untuned, *distinct])
    return [distinct[text] for text in order if text in distinct][:_MOST_RIVALS]
