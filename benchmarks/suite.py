"""Time tensorsched beside NumPy, PyTorch, Inductor, XLA and ONNX Runtime."""

import argparse
import json
import math
import sys
from collections.abc import Callable, Collection, Sequence
from pathlib import Path

from benchmarks import report
from benchmarks.cases import CASES, LISTS
from benchmarks.peers import LIBRARIES, PEERS
from benchmarks.runner import Options, Runner


def _names_from(known: Collection[str]) -> Callable[[str], list[str]]:
    def parse(text: str) -> list[str]:
        names = list(dict.fromkeys(name.strip() for name in text.split(",")))
        if unknown := [name for name in names if name not in known]:
            raise argparse.ArgumentTypeError(f"no {unknown[0]!r}; choose from {', '.join(known)}")
        return names

    return parse


def parse_arguments(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.suite", description=__doc__)
    add = parser.add_argument
    add("--list", choices=[*LISTS, "all"], default="suite", help="which cases (default: suite)")
    add("--cases", type=_names_from(CASES), metavar="A,B", help="only these, from either list")
    add(
        "--peers",
        type=_names_from([*LIBRARIES, "none"]),
        default=list(LIBRARIES),
        metavar="A,B",
        help=f"some of {', '.join(LIBRARIES)}; or none",
    )
    add("--tune", type=float, metavar="SECONDS", help="also tune each case, from no records")
    add(
        "--log",
        type=Path,
        metavar="FILE",
        help="with --tune, add the records to this log; without, build the tuned column from it",
    )
    add("--tvm-python", type=Path, metavar="PYTHON", help="add MetaSchedule, run by this Python")
    add("--tvm-seconds", type=float, default=150, help="its least tuning time (default: 150)")
    add("--target", default="cpu", help="ours and the peak's, such as cpu:x86-64-v3")
    add("--rounds", type=int, default=8, help="steady rounds for each case (default: 8)")
    add("--json", type=Path, metavar="FILE", help="write every figure here")
    add("--resume", action="store_true", help="keep the cases that the --json file already has")
    arguments = parser.parse_args(argv)
    if arguments.rounds < 1:
        parser.error("--rounds must be at least 1")
    for flag, seconds in (("--tune", arguments.tune), ("--tvm-seconds", arguments.tvm_seconds)):
        if seconds is not None and not 0 < seconds < math.inf:
            parser.error(f"{flag} must be a positive number of seconds")
    if arguments.tvm_python and not arguments.tvm_python.is_file():
        parser.error(f"there is no {arguments.tvm_python}; see benchmarks/metaschedule.py")
    if arguments.target.partition(":")[0] != "cpu":
        parser.error("--target must be cpu or cpu:NAME")
    if arguments.log and not arguments.tune and not arguments.log.is_file():
        parser.error(f"there is no log {arguments.log}; add --tune SECONDS to make it")
    for path in (arguments.log, arguments.json):
        if path and (path.is_dir() or not path.parent.is_dir()):
            parser.error(f"cannot write {path}: name a file in a folder that exists")
    if arguments.resume and not arguments.json:
        parser.error("--resume needs the --json FILE of the run to go on with")
    return arguments


def _tell(message: str) -> None:
    print(message, file=sys.stderr, flush=True)


def installed(names: Sequence[str]) -> tuple[str, ...]:
    """Those of these peers that can run, with a hint for each of the rest."""
    found = []
    for name in names:
        if missing := PEERS[name].missing_packages():
            _tell(f"Skipping {PEERS[name].title}. To add it: pip install {' '.join(missing)}")
        else:
            found.append(name)
    return tuple(found)


def earlier_run(path: Path, settings: report.Json) -> report.Json:
    """The run in this file, which must have been made in the same way."""
    try:
        run = dict(json.loads(path.read_text()))
    except (TypeError, ValueError):
        raise SystemExit(f"cannot resume: {path} is not a run's JSON. Name another file.") from None
    for key, value in settings.items():
        if run.get(key) != value:
            raise SystemExit(
                f"cannot resume: {path} has {key} {run.get(key)}, and this run {value}. "
                "Give the same options, or another file."
            )
    return run


def main(argv: Sequence[str] | None = None) -> int:
    """Returns 1 if one of our own kernels failed or was wrong."""
    arguments = parse_arguments(argv)
    names = arguments.cases or list(LISTS.get(arguments.list, CASES))
    options = Options(
        peers=installed([name for name in arguments.peers if name != "none"]),
        rounds=arguments.rounds,
        target=arguments.target,
        tune=arguments.tune,
        log=arguments.log and arguments.log.resolve(),
        tvm_python=arguments.tvm_python and arguments.tvm_python.absolute(),
        tvm_seconds=arguments.tvm_seconds,
    )
    settings = {
        "hardware": report.hardware(),
        "target": options.target,
        "systems": options.systems,
        "tune_seconds": options.tune,
    }
    run: report.Json = {**settings, "cases": {}}
    if arguments.resume and arguments.json.exists():
        run = earlier_run(arguments.json, settings)
    with Runner(options) as runner:
        for number, name in enumerate(names, 1):
            if name in run["cases"]:
                continue
            run |= report.summarise(run["cases"] | {name: runner.measure(name)})
            run["versions"] = runner.versions
            _tell(f"[{number}/{len(names)}] {name}: {report.progress(run['cases'][name])}")
            # After every case, so that an interrupted run keeps what it measured.
            if arguments.json:
                draft = arguments.json.with_name(f"{arguments.json.name}.partial")
                draft.write_text(json.dumps(run, indent=1) + "\n")
                draft.replace(arguments.json)
    print(report.markdown(run))
    failed = any(
        "error" in facts and system not in PEERS
        for case in run["cases"].values()
        for system, facts in case["systems"].items()
    )
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
