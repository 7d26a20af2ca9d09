"""Which computation and which record a command means."""

import datetime
import math
import re
from collections.abc import Sequence
from pathlib import Path

from autotune.cli.workload import Spec, declare, usage_error
from autotune.measure.probes import with_size_inputs
from tensorsched import records
from tensorsched.errors import Error
from tensorsched.language import serial
from tensorsched.language.definition import Computation
from tensorsched.records import Record
from tensorsched.records.choose import by_merit
from tensorsched.target import Target


def paths_of(logs: Sequence[Path]) -> list[Path]:
    """The logs that were named, each once, or else the usual ones."""
    paths = [path for log in logs for path in records.log_paths(log)] or records.log_paths(None)
    return list({path.resolve(): path for path in paths}.values())


def read_all(paths: Sequence[Path]) -> list[Record]:
    return [record for path in paths for record in records.read(path)]


def look_up(spec: Spec, log: Path | None, target: Target) -> tuple[Computation, list[Record]]:
    """The computation and its records, best first; other machines' only if a record was named."""
    if spec.names_operator or spec.names_function:
        computation = declare(spec)
        return computation, records.find(computation, target, log)
    spec.refuse_model_options()
    word = spec.words[0] if spec.words else ""
    if word.endswith(".jsonl") or (word and Path(word).is_file()):
        log, word = Path(word), ""
    elif not re.fullmatch(r"[0-9a-f]*", word):
        declare(spec)  # explains what may stand here
    if spec.words[1:] or spec.settings or spec.constants or spec.dtype:
        raise usage_error("a key or a log stands alone, with no operands, --set or --dtype.")
    named = [r for r in read_all(paths_of([log] if log else [])) if r.key.startswith(word)]
    found = by_merit(named)
    if not found:
        raise Error(
            f"there is no timed record{word and f' whose key starts with {word}'}. "
            "`tensorsched best` lists the records, and `tensorsched tune` makes them."
        )
    if word and len({record.key for record in found}) > 1:
        raise Error(f"several keys start with {word}. Give more of the one that you mean.")
    timed = {(record.key, record.ranges) for record in found}
    # Dates are whole seconds; of two with one date, the later line is the later record.
    latest = max((r for r in reversed(named) if (r.key, r.ranges) in timed), key=_moment)
    found = [r for r in found if (r.key, r.ranges) == (latest.key, latest.ranges)]
    found = records.ranked(found, target) or found
    return with_size_inputs(serial.from_json(found[0].computation)), found


def _moment(record: Record) -> float:
    try:
        return datetime.datetime.fromisoformat(record.date).timestamp()
    except (ValueError, OverflowError):
        return -math.inf
