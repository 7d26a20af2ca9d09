"""One system's process: answers requests, one JSON line each, to prepare a case or to time it."""

import functools
import importlib
import math
import statistics
import sys
import time
from typing import Any

import numpy as np

from benchmarks.cases import EVERY_CASE
from benchmarks.families.base import Array, Case, mismatch
from benchmarks.peers import PEERS, Call, Peer
from benchmarks.replies import serve

# Many short rounds give every system a share of a shared machine's quiet moments.
ROUND_SECONDS = 0.025
LEAST_CALLS = 3
# So many times slower than the fastest, and no luck in a later round would make it the fastest.
# A busy neighbour on a shared core alone can double a round's time.
HOPELESS = 3


def median_seconds(call: Call) -> float:
    """One round, less the first calls, which warm the caches and wake the threads."""
    clock = time.perf_counter
    times: list[float] = []
    deadline = clock() + ROUND_SECONDS
    while len(times) < LEAST_CALLS or clock() < deadline:
        start = clock()
        call()
        times.append(clock() - start)
    return statistics.median(times[len(times) // 4 :])


def hopeless(best_times: dict[str, float]) -> list[str]:
    fastest = min(best_times.values(), default=0)
    return [name for name, seconds in best_times.items() if seconds > HOPELESS * fastest]


def fastest_of(calls: dict[str, Call]) -> str:
    best = dict.fromkeys(calls, math.inf)
    for _ in range(4):
        if len(best) > 1:
            best = {name: min(best[name], median_seconds(calls[name])) for name in best}
            best = {name: best[name] for name in best if name not in hopeless(best)}
    return min(best, key=best.__getitem__)


def prepare_peer(
    peer: Peer, case: Case, operands: dict[str, Array], reference: Array, **options: Any
) -> tuple[Call, dict[str, Any]]:
    """The peer's fastest way among those that give the right answer."""
    calls, rejected, start = {}, {}, time.perf_counter()
    for way in getattr(case, peer.dialect)(*operands.values()):
        if way.eager_only and not peer.takes_eager_ways:
            continue
        try:
            call = peer.bind(way, **options)
            problem = mismatch(way.restore(peer.to_numpy(call())), reference)
        except Exception as error:  # Another version of the peer may lack this idiom.
            problem = f"{type(error).__name__}: {error}"
        if problem:
            rejected[way.name] = problem
        else:
            calls[way.name] = call
    if not calls:
        raise ValueError("; ".join(f"{name}: {why}" for name, why in rejected.items()))
    seconds, best = time.perf_counter() - start, fastest_of(calls)
    facts = {"way": best, "rejected": rejected, "build_seconds": seconds}
    return calls[best], facts | getattr(calls[best], "facts", {})


def prepare_ours(
    case: Case,
    operands: dict[str, Array],
    reference: Array,
    *,
    target: str,
    log: str | bool = False,
    tune: float | None = None,
) -> tuple[Call, dict[str, Any]]:
    import tensorsched as ts

    inputs, output = case.declare(operands)
    start = time.perf_counter()
    if tune is None:
        kernel = ts.build(inputs, output, target=target, log=log)
    else:
        import autotune

        kernel = autotune.tune(inputs, output, target=target, seconds=tune, log=log, seed=0).kernel
    seconds = time.perf_counter() - start
    arrays = case.arrays(operands)
    if problem := mismatch(np.asarray(kernel(*arrays)), reference, case.result_dtype):
        raise ValueError(problem)
    return functools.partial(kernel, *arrays), {"build_seconds": seconds}


class Server:
    """The requests that a worker answers."""

    call: Call

    def __init__(self, system: str) -> None:
        self.peer = PEERS.get(system)

    def start(self) -> dict[str, Any]:
        package = importlib.import_module(self.peer.packages[0] if self.peer else "tensorsched")
        if self.peer:
            self.peer.start()
        return {"version": getattr(package, "__version__", "")}

    def prepare(self, case: str, data: str, **options: Any) -> dict[str, Any]:
        with np.load(data) as arrays:
            operands = dict(arrays)
        reference = operands.pop("reference")
        prepare = functools.partial(prepare_peer, self.peer) if self.peer else prepare_ours
        self.call, facts = prepare(EVERY_CASE[case], operands, reference, **options)
        return facts

    def time(self) -> dict[str, Any]:
        return {"seconds": median_seconds(self.call)}


if __name__ == "__main__":
    serve(Server(sys.argv[1]))
