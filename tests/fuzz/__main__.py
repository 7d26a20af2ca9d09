"""Check random programs under random schedules against the reference, for as long as you like."""

import argparse
import functools
import json
import math
import multiprocessing
import signal
import sys
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path

from tests.fuzz.campaign import run_case, summary, worker
from tests.fuzz.cases import ALL_KINDS, KINDS


def parse():
    parser = argparse.ArgumentParser(prog="python -m tests.fuzz", description=__doc__)
    add = parser.add_argument
    add("--cases", type=int, default=1000)
    add("--seed", type=int, default=0)
    add("--jobs", type=int, default=1)
    add("--first", type=int, default=0, help="the number of the first case")
    add("--kinds", nargs="+", choices=ALL_KINDS, default=list(KINDS))
    add("--optimized", type=int, default=100, help="the percentage that LLVM optimises")
    add("--seconds", type=float, default=math.inf, help="stop after this long")
    add("--failures", type=int, default=10, help="stop after this many")
    add("--tally", type=Path, help="go on from the runs counted in this file, and add to them")
    add("--no-shrink", dest="shrink", action="store_false")
    options = parser.parse_args()
    if min(options.cases, options.jobs, options.failures) < 1:
        parser.error("--cases, --jobs and --failures must be at least 1")
    if not 0 <= options.optimized <= 100:
        parser.error("--optimized is a percentage, from 0 to 100")
    if options.tally and options.first:
        parser.error("--tally counts each seed's cases from 0, so leave out --first")
    return options


def results(run, numbers, jobs):
    """In order, so that the count of finished cases tells where to go on."""
    if jobs == 1:
        yield from map(run, numbers)
        return
    spawn = multiprocessing.get_context("spawn")
    with spawn.Pool(jobs, signal.signal, (signal.SIGINT, signal.SIG_IGN)) as pool:
        yield from pool.imap(run, numbers)


def save(path, tallies):
    if path:
        draft = path.with_name(f"{path.name}.draft")
        draft.write_text(json.dumps(tallies, indent=1))
        draft.replace(path)


def main():
    options = parse()
    path, end = options.tally, time.monotonic() + options.seconds
    stored = json.loads(path.read_text()) if path and path.exists() else {}
    tallies = {name: Counter(counts) for name, counts in stored.items()}
    kinds = [kind for kind in ALL_KINDS if kind in options.kinds]
    tally = tallies.setdefault(f"seed {options.seed}: {' '.join(kinds)}", Counter())
    numbers = range(options.first + tally["cases"], options.first + options.cases)
    run = functools.partial(run_case, options.seed, kinds, options.optimized, options.shrink)
    failures_left = options.failures
    with suppress(KeyboardInterrupt):
        for counts, report in results(run, numbers, options.jobs):
            tally.update(counts)
            if report:
                print(report, flush=True)
                failures_left -= 1
            if tally["cases"] % 100 == 0:
                save(path, tallies)
            if tally["cases"] % 1000 == 0:
                print(f"{tally['cases']:,} cases, {tally['failed']} failed", file=sys.stderr)
            if not failures_left or time.monotonic() > end:
                break
    save(path, tallies)
    worker().close()
    total = sum(tallies.values(), Counter())
    print(summary(total))
    return int(total["failed"] > 0)


if __name__ == "__main__":
    raise SystemExit(main())
