"""The method: check every system against float64, then time them in interleaved rounds."""

import tempfile
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np
from threadpoolctl import threadpool_limits

from autotune.measure import machine
from benchmarks.cases import EVERY_CASE
from benchmarks.peers import LIBRARIES, METASCHEDULE
from benchmarks.process import Worker
from benchmarks.worker import hopeless

UNTUNED, TUNED = "untuned", "tuned"

# Below this share of the best peak, something else had the cores.
STEADY_SHARE = 0.9
# How long one case may wait, in all, for the peak to come back.
PATIENCE_SECONDS = 15


class Round(NamedTuple):
    peaks: tuple[float, float]  # just before it and just after it
    seconds: dict[str, float]


def steady(rounds: list[Round], best: float) -> list[Round]:
    return [each for each in rounds if min(each.peaks) >= STEADY_SHARE * best]


def times_of(system: str, rounds: list[Round]) -> list[float]:
    return [each.seconds[system] for each in rounds if system in each.seconds]


@dataclass(frozen=True)
class Options:
    peers: tuple[str, ...]
    rounds: int = 8
    target: str = "cpu"
    tune: float | None = None
    log: Path | None = None
    tvm_python: Path | None = None
    tvm_seconds: float = 150

    @property
    def systems(self) -> list[str]:
        peers = [*self.peers, *([METASCHEDULE] if self.tvm_python else [])]
        return [*peers, UNTUNED, *([TUNED] if self.tune or self.log else [])]


class Runner:
    """Owns the workers and their scratch folder for the length of a `with` block."""

    def __init__(self, options: Options) -> None:
        self.options = options
        self.versions: dict[str, str] = {}
        self._scratch = tempfile.TemporaryDirectory(prefix="tensorsched-benchmark-")
        self._workers: dict[str, Worker] = {}
        self._peaks: list[float] = []

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        for worker in self._workers.values():
            worker.close()
        self._scratch.cleanup()

    def measure(self, name: str) -> dict[str, Any]:
        """One case's times and the figures behind its limit, ready for JSON."""
        case = EVERY_CASE[name]
        self._start_workers()
        systems = self._prepare(name)
        peaks = [peak for each in self._time_rounds(systems) for peak in each.peaks]
        if self.options.tune:
            # Nothing that the tuner learnt or started may carry over to the next case.
            self._workers.pop(TUNED).close()
        return {
            "scored": case.scored,
            "flops": case.flops,
            "bytes": case.bytes_read + case.bytes_written,
            "bandwidth": machine.bandwidth(case.bytes_read, case.bytes_written),
            "peak_flops": max(peaks),
            "systems": systems,
        }

    def _start_workers(self) -> None:
        """Start those that are missing or have died, side by side since imports are slow."""
        started = {}
        for system in self.options.systems:
            if (old := self._workers.get(system)) and old.alive:
                continue
            if old:
                old.close()
            cache = Path(tempfile.mkdtemp(dir=self._scratch.name))
            python = self.options.tvm_python if system == METASCHEDULE else None
            started[system] = self._workers[system] = Worker(system, cache, python)
            started[system].send("start")
        for system, worker in started.items():
            self.versions[system] = worker.receive().get("version", "")

    def _prepare(self, name: str) -> dict[str, dict[str, Any]]:
        options, case = self.options, EVERY_CASE[name]
        data = Path(self._scratch.name, "case.npz")
        fresh_log = Path(self._scratch.name, f"{name}.jsonl")
        operands: dict[str, Any] = case.operands()
        # This process is never stopped, so its BLAS must not leave threads spinning.
        with threadpool_limits(1):
            np.savez(data, reference=case.reference(operands), **operands)
        extra: dict[str, dict[str, Any]] = {
            METASCHEDULE: {"seconds": options.tvm_seconds},
            UNTUNED: {"target": options.target},
            TUNED: {
                "target": options.target,
                "tune": options.tune,
                "log": str(fresh_log if options.tune else options.log),
            },
        }
        systems = {
            system: self._workers[system].ask(
                "prepare", case=name, data=str(data), **extra.get(system, {})
            )
            for system in options.systems
        }
        if options.log and fresh_log.exists():
            append_lines(options.log, fresh_log.read_bytes())
        return systems

    def _peak(self) -> float:
        self._peaks.append(machine.multiply_add_peak(self.options.target))
        return self._peaks[-1]

    @property
    def _usual_peak(self) -> float:
        """Of the whole run. Not the very best, which may be a moment's boost of the clock."""
        while len(self._peaks) < 100:
            self._peak()
        return float(np.quantile(self._peaks, 0.95))

    def _time_rounds(self, systems: dict[str, dict[str, Any]]) -> list[Round]:
        """The rounds in which the peak held up, of at most twice as many as are wanted."""
        wanted, rounds = self.options.rounds, list[Round]()
        playing = [system for system, facts in systems.items() if "error" not in facts]
        usual, before, patience = self._usual_peak, self._peak(), float(PATIENCE_SECONDS)
        while len(steady(rounds, usual)) < wanted and len(rounds) < 2 * wanted:
            start = time.monotonic()
            while before < STEADY_SHARE * usual and time.monotonic() - start < patience:
                time.sleep(0.1)
                before = self._peak()
            patience -= time.monotonic() - start
            replies = {system: self._workers[system].ask("time") for system in playing}
            after = self._peak()
            for system, reply in replies.items():
                if "error" in reply:
                    systems[system].update(reply)
                    playing.remove(system)
            rounds.append(Round((before, after), {s: replies[s]["seconds"] for s in playing}))
            before = after
            if len(rounds) >= 2:
                libraries = {s: min(times_of(s, rounds)) for s in playing if s in LIBRARIES}
                playing = [system for system in playing if system not in hopeless(libraries)]
        # If the peak never came back, the rounds that are most alike will have to do.
        kept = steady(rounds, usual) or steady(rounds, max(min(each.peaks) for each in rounds))
        for system, facts in systems.items():
            if "error" not in facts:
                # A library that stopped early may have run in no round that is kept.
                times = times_of(system, kept) or times_of(system, rounds)
                facts["rounds_us"] = [seconds * 1e6 for seconds in times]
                facts["us"] = min(facts["rounds_us"])
        return kept


def append_lines(path: Path, lines: bytes) -> None:
    """Add to a log, on a new line even if its last one was cut short."""
    ending = path.read_bytes()[-1:] if path.exists() else b""
    with path.open("ab") as log:
        log.write(lines if ending in (b"", b"\n") else b"\n" + lines)
