"""Check random programs under random schedules against the reference, for as long as you like."""

import argparse
import functools
import multiprocessing
import signal
import sys
from collections import Counter
from contextlib import suppress

from tests.fuzz.campaign import run_case, summary
from tests.fuzz.cases import KINDS


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.fuzz", description=__doc__)
    parser.add_argument("--cases", type=int, default=1000)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--jobs", type=int, default=1)
    parser.add_argument("--first", type=int, default=0, help="the number of the first case")
    parser.add_argument("--kinds", nargs="+", choices=KINDS, default=list(KINDS))
    parser.add_argument("--failures", type=int, default=10, help="stop after this many")
    parser.add_argument("--no-shrink", dest="shrink", action="store_false")
    options = parser.parse_args()
    if min(options.cases, options.jobs, options.failures) < 1:
        parser.error("--cases, --jobs and --failures must be at least 1")
    run = functools.partial(run_case, options.seed, options.kinds, options.shrink)
    numbers, tally = range(options.first, options.first + options.cases), Counter()
    spawn = multiprocessing.get_context("spawn")
    pool = spawn.Pool(options.jobs, signal.signal, (signal.SIGINT, signal.SIG_IGN))
    with pool, suppress(KeyboardInterrupt):
        for counts, report in pool.imap_unordered(run, numbers):
            tally.update(counts)
            if report:
                print(report, flush=True)
            if tally["cases"] % 1000 == 0:
                print(f"{tally['cases']:,} cases, {tally['failed']} failed", file=sys.stderr)
            if tally["failed"] >= options.failures:
                break
    print(summary(tally))
    return int(tally["failed"] > 0)


if __name__ == "__main__":
    raise SystemExit(main())
