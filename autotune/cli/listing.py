"""The `best` command."""

from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from autotune.cli import terminal
from autotune.cli.lookup import paths_of, read_all
from autotune.report.summary import Summary, printable, summarise, title
from autotune.report.units import counted, duration, rate
from tensorsched import records
from tensorsched.records.places import shipped_logs
from tensorsched.target import Target, resolve_target

_WHY_NOT = {
    "too few threads": "no: too few threads",
    "other instructions": "no: other instructions",
}
_WHY = {
    "own": "yes",
    "other threads": "yes, from another thread count",
    "foreign": "yes, from another chip",
}


def run(
    logs: Sequence[Path], merge: Path | None, keep: int | None, target_name: str, as_json: bool
) -> None:
    target, paths = resolve_target(target_name), paths_of(logs)
    changes: dict[str, Any] = {"merged": None, "pruned": []}
    notes = []
    if merge:
        changes["merged"] = records.merge(paths, merge := merge.expanduser())
        notes.append(f"Added {counted(changes['merged'], 'record')} to {merge}.")
        paths = [merge]
    for path in paths if keep else []:
        if logs or merge or path not in shipped_logs():
            pruned = records.prune(path, keep=keep or 1)
            changes["pruned"].append({"log": str(path), **pruned._asdict()})
            damaged = f" and {counted(pruned.damaged, 'damaged line')}" * bool(pruned.damaged)
            removed = counted(pruned.removed, "record") + damaged
            notes.append(f"Removed {removed} from {path}, and kept {pruned.kept:,}.")
    rows = _rows(summarise(read_all(paths)), target)
    if as_json:
        terminal.print_json({"logs": list(map(str, paths)), **changes, "best": rows})
        return
    for note in notes:
        terminal.say(note)
    if not rows:
        terminal.say("There are no records. `tensorsched tune` makes them.")
    machines = defaultdict(list)
    for row in rows:
        machines[row["chip"], row["isa"], row["threads"]].append(_cells(row))
    for number, ((chip, _, threads), cells) in enumerate(machines.items()):
        gap = "\n" * bool(number or notes)
        terminal.say(f"{gap}{printable(chip)}, {counted(threads, 'thread')}", "bold")
        terminal.print_table([">key", "computation", ">a call", ">rate", ">records", "used"], cells)


def _rows(summaries: Sequence[Summary], target: Target) -> list[dict[str, Any]]:
    chosen: dict[object, records.Record] = {}
    for record in records.ranked((each.best for each in summaries if each.best), target):
        chosen.setdefault((record.key, record.ranges), record)
    return [
        {
            **{"key": each.sample.key, "workload": title(each.computation)},
            **{name: getattr(each.sample, name) for name in ("chip", "isa", "threads", "date")},
            **{"flops": each.work.flops, "bytes": each.work.bytes, "records": len(each.records)},
            "seconds": each.best and each.best.seconds,
            "standing": records.standing(each.sample, target),
            "used": chosen.get((each.sample.key, each.sample.ranges)) is each.sample,
        }
        for each in summaries
    ]


def _cells(row: dict[str, Any]) -> list[str]:
    if seconds := row["seconds"]:
        speed = [duration(seconds), rate(row["flops"], row["bytes"], seconds)]
        unused = _WHY_NOT.get(row["standing"], "no: outranked")
    else:
        speed, unused = ["", ""], "no: none ran correctly"
    used = _WHY[row["standing"]] if row["used"] else unused
    return [row["key"][:8], row["workload"], *speed, f"{row['records']:,}", used]
