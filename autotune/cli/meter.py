"""A search's progress on standard error: a bar on a terminal, elsewhere a line for each gain."""

import contextlib
import math
import sys
from collections.abc import Iterator

from rich.file_proxy import FileProxy
from rich.progress import BarColumn, Progress, SpinnerColumn, TextColumn

import autotune
from autotune.cli import terminal
from autotune.measure.roofline import FlopsAndBytes
from autotune.report.units import counted, duration, rate


class Meter:
    """`latest` is the last report, which after a whole run has the times of its final."""

    def __init__(self, work: FlopsAndBytes, seconds: float | None, trials: int | None) -> None:
        self._work, self._budget = work, (seconds or math.inf, trials or math.inf)
        self.latest, self._reported = autotune.Progress(0, 0, 0, 0), math.inf
        console = terminal.console(stderr=True)
        columns = SpinnerColumn("line"), BarColumn(20), TextColumn("{task.description}")
        self._bar = Progress(
            *columns,
            console=console,
            transient=True,
            refresh_per_second=2,  # drawing takes a core from the kernel that is being timed
            redirect_stderr=False,
            disable=not console.is_interactive,
        )
        self._task = self._bar.add_task("starting", total=1)

    @contextlib.contextmanager
    def showing(self) -> Iterator[None]:
        if self._bar.disable:
            yield
            return
        with self._bar, contextlib.redirect_stderr(_AboveTheBar(self._bar.console, sys.stderr)):
            yield

    def say(self, text: str) -> None:
        self._bar.update(self._task, description=text, refresh=True)

    def update(self, progress: autotune.Progress) -> None:
        self.latest = progress
        text = f"{progress.elapsed:3.0f} s, {counted(progress.trials, 'trial')}"
        best = progress.best_seconds or math.inf
        if math.isfinite(best):
            text += f", best {duration(best)} = {rate(self._work.flops, self._work.bytes, best)}"
        share = max(progress.elapsed / self._budget[0], progress.trials / self._budget[1])
        self._bar.update(self._task, description=text, completed=min(share, 0.999))
        if self._bar.disable and best < 0.98 * self._reported:
            self._reported = best
            terminal.say(text, stderr=True)


class _AboveTheBar(FileProxy):
    """Takes whole lines, such as warnings. The compiler's own counter would fight with the bar."""

    def isatty(self) -> bool:
        return False
