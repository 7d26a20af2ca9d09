"""The `tune` command."""

import contextlib
import math
import shlex
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from rich.progress import BarColumn, Progress, SpinnerColumn, TextColumn

import autotune
from autotune.cli import speeds, terminal
from autotune.cli.workload import Spec, declare
from autotune.report.script import tensors
from autotune.report.units import counted, duration, rate
from autotune.work import Work, work_of
from tensorsched import records
from tensorsched.compute.serial import key_of
from tensorsched.target import resolve_target

_USUAL_SECONDS = 30.0
_TIMING_SECONDS = 0.4


def run(
    spec: Spec,
    seconds: float | None,
    trials: int | None,
    log: Path | None,
    target_name: str,
    seed: int,
    as_json: bool,
) -> None:
    target, computation, path = resolve_target(target_name), declare(spec), records.destination(log)
    if seconds is None and trials is None:
        seconds = _USUAL_SECONDS
    if not as_json:
        terminal.say(f"Tuning {speeds.heading(computation, target)}", "bold")
    meter = _Meter(work_of(computation), seconds, trials)
    try:
        with meter.showing() as progress:
            result = autotune.tune(
                tensors(computation.inputs),
                tensors(computation.outputs),
                target=target_name,
                seconds=seconds,
                trials=trials,
                log=log,
                seed=seed,
                progress=progress,
            )
            meter.say("timing the winner")
            timed = speeds.measure(spec, computation, result.schedule, target, _TIMING_SECONDS)
    except KeyboardInterrupt:
        terminal.say(f"Stopped. Finished trials are in {path}; run again to go on.", stderr=True)
        raise
    if as_json:
        run_facts = {"trials": meter.trials, "elapsed": meter.elapsed, "log": str(path)}
        schedule = {"trace": result.schedule.trace, "loops": str(result.schedule)}
        terminal.print_json(speeds.as_data(computation, target, timed) | run_facts | schedule)
        return
    terminal.say(f"\nThe best of {counted(meter.trials, 'schedule')} in {meter.elapsed:.0f} s:\n")
    terminal.print_code(str(result.schedule), "python")
    terminal.say()
    speeds.print_speeds(computation, timed)
    option = f" --log {shlex.quote(str(log))}" if log else ""
    reader = f"ts.build(..., log={str(log)!r})" if log else "ts.build"
    terminal.say(f"\nRecorded in {path}, where {reader} finds it.")
    terminal.say(f"  As a script:  tensorsched show {key_of(computation)[:8]}{option}", "dim")
    terminal.say(f"  As charts:    tensorsched report{option}", "dim")


class _Meter:
    """Progress on standard error: a bar on a terminal, elsewhere a line for each clear gain."""

    def __init__(self, work: Work, seconds: float | None, trials: int | None) -> None:
        self._work, self._budget = work, (seconds or math.inf, trials or math.inf)
        self.trials, self.elapsed, self._reported = 0, 0.0, math.inf
        console = terminal.console(stderr=True)
        columns = SpinnerColumn("line"), BarColumn(20), TextColumn("{task.description}")
        self._bar = Progress(
            *columns,
            console=console,
            transient=True,
            refresh_per_second=2,  # drawing takes a core from the kernel that is being timed
            disable=not console.is_interactive,
        )
        self._task = self._bar.add_task("starting", total=1)

    @contextlib.contextmanager
    def showing(self) -> Iterator[Callable[[Any], None]]:
        with contextlib.nullcontext() if self._bar.disable else self._bar:
            yield self._update

    def say(self, text: str) -> None:
        self._bar.update(self._task, description=text, refresh=True)

    def _update(self, progress: Any) -> None:
        self.trials, self.elapsed = progress.trials, progress.elapsed
        text = f"{self.elapsed:3.0f} s, {counted(self.trials, 'trial')}"
        best = progress.best_seconds or math.inf
        if math.isfinite(best):
            text += f", best {duration(best)} = {rate(self._work.flops, self._work.bytes, best)}"
        share = max(self.elapsed / self._budget[0], self.trials / self._budget[1])
        self._bar.update(self._task, description=text, completed=min(share, 0.999))
        if self._bar.disable and best < 0.98 * self._reported:
            self._reported = best
            terminal.say(text, stderr=True)
