"""The command line that the generators of random programs share."""

import argparse
import collections
import itertools
import sys
import traceback

_PROGRESS_SEEDS = 100


def parser_for(description, count):
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    parser.add_argument("--count", type=int, default=count, help="how many programs to check")
    return parser


def run(check, options, uncounted=None):
    """Calls `check` with one seed after another, and exits with status 1 if any call raises.

    It may name its outcome by returning a string. The next seed replaces an `uncounted` outcome.
    """
    outcomes = collections.Counter(agreed=0, failed=0)

    def summary():
        return ", ".join(f"{n:,} {outcome}" for outcome, n in outcomes.items())

    for seed in itertools.count(options.first):
        if outcomes.total() - outcomes[uncounted] >= options.count:
            break
        try:
            outcome = check(seed)
        except Exception:
            outcome = "failed"
            traceback.print_exc(limit=-4)
        outcomes[outcome if isinstance(outcome, str) else "agreed"] += 1
        if (seed + 1) % _PROGRESS_SEEDS == 0:
            print(f"At seed {seed}: {summary()}", flush=True)
    print(f"From seed {options.first}: {summary()}")
    sys.exit(bool(outcomes["failed"]))
