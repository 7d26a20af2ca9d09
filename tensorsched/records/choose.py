"""Which record is best for a target."""

import contextlib
import functools
import math
import os
import warnings
from collections.abc import Iterable
from pathlib import Path
from typing import Literal

from tensorsched.errors import Error
from tensorsched.ir.expr import Buffer
from tensorsched.ir.extents import is_fixed
from tensorsched.language import serial
from tensorsched.language.definition import Computation
from tensorsched.records.graphs import GRAPH_FIELD, GraphRecord
from tensorsched.records.log import LogWarning, load
from tensorsched.records.places import Log, log_paths
from tensorsched.records.record import Ranges, Record, isa_of, ranges_of
from tensorsched.target import Target

Standing = Literal["own", "other threads", "foreign", "too few threads", "other instructions"]

_USABLE: list[Standing] = ["own", "other threads", "foreign"]
# A line is parsed only if it has the text of this many of the computation's array types. That
# skips nearly all the records of other computations cheaply.
_MAX_FILTERS = 4


def standing(record: Record | GraphRecord, target: Target) -> Standing:
    """How a record's machine relates to `target`. A record is usable if that is in `_USABLE`."""
    if record.isa != isa_of(target):
        return "other instructions"
    # Such a schedule may leave half the cores idle, which the untuned one would not.
    if record.threads * 2 <= target.threads:
        return "too few threads"
    if record.chip != target.chip:
        return "foreign"
    return "own" if record.threads == target.threads else "other threads"


def by_merit(records: Iterable[Record]) -> list[Record]:
    """The timed records whose trace was never wrong: finalists first, then by time."""
    records = list(records)
    wrong = {(record.key, record.steps) for record in records if record.status == "wrong"}
    timed = [record for record in records if record.status == "ok" and record.times]
    if wrong:
        timed = [record for record in timed if (record.key, record.steps) not in wrong]
    superseded = _superseded_finals(timed)
    return sorted(
        timed, key=lambda r: (not r.final, r.final and _final(r) in superseded, r.seconds)
    )


def contest_of(record: Record) -> tuple[object, ...]:
    """A key that is equal for the records that compete with each other by their times."""
    return record.key, record.ranges, record.chip, record.isa, record.threads


def _final(record: Record) -> tuple[object, ...]:
    """A key for the final, the last comparison of a tuning run, that a record belongs to."""
    return contest_of(record), record.run


def _superseded_finals(records: list[Record]) -> set[object]:
    """The finals whose winner was timed again in a later final.

    Only times from one final can be compared, so the later result counts even if the machine was
    slower on that day.
    """
    finals: dict[tuple[object, ...], list[Record]] = {}
    for record in sorted((r for r in records if r.final and r.run), key=lambda r: r.date):
        finals.setdefault(_final(record), []).append(record)
    last = {(final[:-1], r.steps): final for final, entrants in finals.items() for r in entrants}
    winners = {final: min(entrants, key=lambda r: r.seconds) for final, entrants in finals.items()}
    return {final for final, best in winners.items() if last[final[:-1], best.steps] != final}


def ranked(records: Iterable[Record], target: Target, ranges: Ranges = ()) -> list[Record]:
    """Those of one computation's records that suit `target`, best first.

    Those that were tuned for the nearest to `ranges` come before the others, whatever their times.
    """

    def place(record: Record) -> tuple[object, ...]:
        machine = _USABLE.index(standing(record, target)), abs(record.threads - target.threads)
        return *machine, *((_distance(record.ranges, ranges), record.ranges) if ranges else ())

    return sorted((r for r in by_merit(records) if standing(r, target) in _USABLE), key=place)


def _distance(tuned: Ranges, wanted: Ranges) -> tuple[float, ...]:
    """How far apart the typical values are, then the upper ends, and then the lower."""
    pairs = list(zip(tuned, wanted, strict=False))
    return tuple(
        sum(abs(math.log((one[n] + 1) / (other[n] + 1))) for one, other in pairs) for n in (2, 1, 0)
    )


def type_filter(array: Buffer) -> bytes:
    """Text that is in the line of every record whose computation has this array."""
    if is_fixed(*array.shape):
        return serial.type_text(array).encode()
    # In a record, an extent that depends on sizes is an "e" and a number.
    return serial.type_text(array, lambda x: x if is_fixed(x) else "e?").partition("?")[0].encode()


def find(computation: Computation, target: Target, log: Log = None) -> list[Record]:
    """The usable records of `computation`, best first."""
    arrays = (*computation.outputs, *computation.constants, *computation.inputs)
    filters = tuple(dict.fromkeys(map(type_filter, arrays)))
    candidates: list[Record] = []
    for path in log_paths(log):
        try:
            candidates += _candidates(path, stamp_of(path), filters[:_MAX_FILTERS])
        except Error as error:
            if log is not None:
                raise
            warnings.warn(f"{error} Going on without it.", LogWarning, stacklevel=2)
    if not candidates:
        return []
    key, ranges = serial.key_of(computation), ranges_of(computation.distinct_sizes)
    return ranked((record for record in candidates if record.key == key), target, ranges)


def graph_records(target: Target, log: Log) -> list[GraphRecord]:
    """The usable records of all graphs, with the nearest machine's first, and of those the latest.

    A log that cannot be read is passed over, since looking for the kernels' records reports it.
    """
    found: list[GraphRecord] = []
    with contextlib.suppress(Error):
        for path in log_paths(log):
            found += _graphs_in(path, stamp_of(path))
    usable = [record for record in found if standing(record, target) in _USABLE]
    latest = sorted(usable, key=lambda record: record.date)[::-1]
    return sorted(latest, key=lambda record: _USABLE.index(standing(record, target)))


@functools.lru_cache(maxsize=64)
def _graphs_in(path: Path, stamp: tuple[int, ...]) -> list[GraphRecord]:
    return load(path, [GRAPH_FIELD]).graphs


def stamp_of(path: Path) -> tuple[int, ...]:
    """A value that changes whenever the file does."""
    try:
        found = os.stat(path)
    except OSError:
        return ()  # The error is reported when the file is opened.
    return found.st_dev, found.st_ino, found.st_size, found.st_mtime_ns


@functools.lru_cache(maxsize=64)
def _candidates(path: Path, stamp: tuple[int, ...], filters: tuple[bytes, ...]) -> list[Record]:
    return load(path, filters).records
