"""The method: check every system against float64, then time them in interleaved rounds."""

import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np
from threadpoolctl import threadpool_limits

from autotune import machine
from benchmarks.cases import EVERY_CASE
from benchmarks.peers import METASCHEDULE
from benchmarks.process import Worker

UNTUNED, TUNED = "untuned", "tuned"

# Below this share of the best peak seen, something else had the cores during a round.
STEADY_SHARE = 0.9


@dataclass(frozen=True)
class Options:
    peers: tuple[str, ...]
    rounds: int = 5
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
        self.peak = 0.0
        self.versions: dict[str, str] = {}
        self._scratch = tempfile.TemporaryDirectory(prefix="tensorsched-benchmark-")
        self._workers: dict[str, Worker] = {}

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
        rounds, steady = self._time_rounds(systems)
        for system, facts in systems.items():
            if "error" not in facts:
                facts["rounds_us"] = [times[system] * 1e6 for times in rounds]
                facts["us"] = min(facts["rounds_us"])
        if self.options.tune:
            # Nothing that the tuner learnt or started may carry over to the next case.
            self._workers.pop(TUNED).close()
        return {
            "scored": case.scored,
            "flops": case.flops,
            "bytes": case.bytes_read + case.bytes_written,
            "bandwidth": machine.bandwidth(case.bytes_read, case.bytes_written),
            "steady": steady,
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

    def _time_rounds(
        self, systems: dict[str, dict[str, Any]]
    ) -> tuple[list[dict[str, float]], bool]:
        """The steady rounds and True; or, if the machine was never steady, all and False."""
        wanted = self.options.rounds
        rounds: list[tuple[float, dict[str, float]]] = []
        steady: list[dict[str, float]] = []
        before = self._probe_peak()
        while len(steady) < wanted and len(rounds) < 2 * wanted:
            times = {}
            for system, facts in systems.items():
                if "error" in facts:
                    continue
                reply = self._workers[system].ask("time")
                if "error" in reply:
                    facts.update(reply)
                else:
                    times[system] = reply["seconds"]
            after = self._probe_peak()
            rounds.append((min(before, after), times))
            before = after
            steady = [times for peak, times in rounds if peak >= STEADY_SHARE * self.peak]
        return steady or [times for _, times in rounds], bool(steady)

    def _probe_peak(self) -> float:
        peak = machine.multiply_add_peak(self.options.target)
        self.peak = max(self.peak, peak)
        return peak


def append_lines(path: Path, lines: bytes) -> None:
    """Add to a log, on a new line even if its last one was cut short."""
    ending = path.read_bytes()[-1:] if path.exists() else b""
    with path.open("ab") as log:
        log.write(lines if ending in (b"", b"\n") else b"\n" + lines)
