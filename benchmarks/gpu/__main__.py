"""On a real GPU: run its tests, then time the suite beside PyTorch. It needs no network.

Each result is written as soon as it is known, and the same command goes on where it stopped.
The status is 0 if all is well, 1 if anything failed, and else 3 if there is more to do.
"""

import argparse
import os
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.gpu import ROOT, wheels


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu", description=__doc__)
    add = parser.add_argument
    add("--output", type=Path, default=Path("gpu-results"), help="the folder of the results")
    add("--wheels", type=Path, help="take the packages that are missing from this folder")
    add("--cases", nargs="*", help="the names of the cases to time; all by default")
    add(
        "--tests", nargs="+", dest="files", metavar="FILE", help="all that can use a GPU by default"
    )
    add("--seconds", type=float, default=15, help="of tuning for each case; 0 for none")
    add("--minutes", type=float, default=9, help="stop within this time")
    add("--patience", type=float, default=120, help="seconds until a test or case counts as hung")
    add("--log", type=Path, help="keep the tuning records here, and not with the results")
    add("--retry", action="store_true", help="run again what has failed")
    add("--no-tests", dest="files", action="store_const", const=[])
    add("--no-pytorch", dest="pytorch", action="store_false")
    options = parser.parse_args()
    deadline = time.monotonic() + 60 * options.minutes
    with tempfile.TemporaryDirectory() as site:
        if options.wheels:
            wheels.install_missing(options.wheels, site)
        sys.path.insert(0, site)
        paths = site, str(ROOT), os.environ.get("PYTHONPATH")
        os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, paths))
        try:
            from benchmarks.gpu.cases import CASES
            from benchmarks.gpu.session import Session
        except ImportError as error:
            parser.error(f"{error}. Give --wheels, or install the extras `test` and `cuda`.")
        options.cases = list(CASES) if options.cases is None else options.cases
        if unknown := set(options.cases) - set(CASES):
            parser.error(f"there is no case {min(unknown)}. Choose from: {', '.join(CASES)}.")
        return Session(options, deadline).run()


if __name__ == "__main__":
    raise SystemExit(main())
