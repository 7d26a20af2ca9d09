"""Reading a log, whatever state it is in, and adding to it."""

import os
import warnings
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO

from tensorsched import limits
from tensorsched.errors import ComputeError, Error
from tensorsched.records import files
from tensorsched.records.graphs import GraphRecord, any_record_from
from tensorsched.records.record import LINE_START, Record, to_line

PathLike = str | os.PathLike[str]


class LogWarning(UserWarning):
    """Part of a tuning log was passed over."""


@dataclass
class Contents:
    """What a log holds. A line from a newer version has None for its record."""

    entries: list[tuple[bytes, Record | GraphRecord | None]] = field(default_factory=list)
    damaged: int = 0
    first_damage: str = ""

    @property
    def records(self) -> list[Record]:
        return [record for _, record in self.entries if isinstance(record, Record)]

    @property
    def graphs(self) -> list[GraphRecord]:
        return [record for _, record in self.entries if isinstance(record, GraphRecord)]

    @property
    def is_log(self) -> bool:
        """False if every line is damaged, since the file is then probably not a log at all."""
        return bool(self.entries) or not self.damaged

    def take(self, line: bytes, place: str) -> None:
        if len(line) > limits.LOG_LINE_BYTES:
            self._note(place, f"it is longer than the limit of {limits.LOG_LINE_BYTES:,} bytes")
        elif (line := files.trimmed(line)) in (b"[", b"{") or line.startswith(b"[{"):
            self._note(place, "a log has one JSON object a line, not indented and in no array")
        elif line and (fault := self._add(line)):
            # `cat` puts two records on one line when the first log lacks its last line end.
            first, *others = line.split(LINE_START)
            parts = [files.trimmed(part) for part in (first, *(LINE_START + o for o in others))]
            faults = [fault if part == line else self._add(part) for part in parts if part]
            for each in filter(None, faults):
                self._note(place, each)

    def _add(self, line: bytes) -> str:
        """Add a line's record. If the line is damaged, give the reason instead."""
        try:
            self.entries.append((line, any_record_from(line)))
        except (ValueError, RecursionError, ComputeError) as error:
            ours = type(error) in (ValueError, ComputeError)
            return str(error).rstrip(".")[:200] if ours else "it is cut short, or not JSON"
        return ""

    def _note(self, place: str, fault: str) -> None:
        self.damaged += 1
        self.first_damage = self.first_damage or place + fault

    def warn(self, path: Path) -> None:
        """One warning for all that was passed over."""
        parts = []
        if self.damaged:
            skipped = f"Skipped {_lines(self.damaged)} that cannot be read ({self.first_damage})."
            parts += [skipped, *["`tensorsched best --prune` removes such lines."] * self.is_log]
        if newer := sum(record is None for _, record in self.entries):
            parts.append(f"Skipped {_lines(newer)} in a newer format; upgrade tensorsched for it.")
        if parts:
            warnings.warn(f"tuning log {str(path)!r}: {' '.join(parts)}", LogWarning, stacklevel=3)


def _lines(count: int) -> str:
    return f"{count:,} line{'s' * (count != 1)}"


def contents_of(file: IO[bytes], containing: Sequence[bytes] = ()) -> Contents:
    contents = Contents()
    for number, line in enumerate(files.lines_of(file, containing), 1):
        contents.take(line, "" if containing else f"line {number}: ")
    return contents


def load(path: Path, containing: Sequence[bytes] = ()) -> Contents:
    """All of a log, or only the lines that hold every one of some texts."""
    with files.opened(path, "read") as file:
        contents = contents_of(file, containing)
    contents.warn(path)
    return contents


def read(path: PathLike) -> list[Record]:
    """Every whole record, oldest first, with one warning if anything else is there."""
    return load(Path(path)).records


def append(path: PathLike, records: Iterable[Record | GraphRecord]) -> None:
    """Add to the log, making it if need be. With no records, this checks that it can be written."""
    lines, refusals = [], []
    for record in records:
        try:
            lines.append(to_line(record) if isinstance(record, Record) else record.to_line())
        except Error as error:
            refusals.append(error)  # The other records are still written.
    with files.opened(Path(path), "extend") as file:
        files.extend(file, lines)
    if refusals:
        raise refusals[0]
