"""Merging and pruning logs. Lines move as they are, so fields that we do not know survive."""

from collections import Counter
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from tensorsched.errors import Error
from tensorsched.records import files
from tensorsched.records.choose import by_merit, contest_of
from tensorsched.records.log import PathLike, contents_of, load


class Pruned(NamedTuple):
    kept: int
    removed: int
    damaged: int


def merge(sources: Iterable[PathLike], into: PathLike) -> int:
    """Append the sources' lines that `into` lacks, and count them."""
    lines = dict.fromkeys(line for path in sources for line, _ in load(Path(path)).entries)
    with files.opened(Path(into), "extend") as file:
        file.seek(0)
        for line in files.lines_of(file):
            lines.pop(files.trimmed(line), None)
        files.extend(file, lines)
    return len(lines)


def prune(path: PathLike, *, keep: int = 1) -> Pruned:
    """Keep the best `keep` traces of each computation, range of sizes, chip and thread count.

    Records of wrong answers stay, as they bar a trace for good, and so do newer versions' lines.
    Of a graph's records, the latest stays.
    """
    if keep < 1:
        raise Error(f"keep is {keep}, but must be at least 1.")
    with files.opened(Path(path), "replace") as file:
        contents = contents_of(file)
        if not contents.is_log:
            raise Error(f"{str(path)!r} holds no tuning record, so it was left as it is.")
        places: Counter[object] = Counter()
        chosen: dict[object, int] = {}
        for record in by_merit(contents.records):
            group = contest_of(record)
            if places[group] < keep and (group, record.steps) not in chosen:
                places[group] += 1
                chosen[group, record.steps] = id(record)
        graphs = sorted(contents.graphs, key=lambda record: record.date)
        latest = {(x.graph, x.chip, x.isa, x.threads): id(x) for x in graphs}
        best = {*chosen.values(), *latest.values()}
        best |= {id(record) for record in contents.records if record.status == "wrong"}
        lines = dict.fromkeys(
            line for line, record in contents.entries if record is None or id(record) in best
        )
        files.replace(Path(path), file, lines)
    return Pruned(len(lines), len(contents.entries) - len(lines), contents.damaged)
