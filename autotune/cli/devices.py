"""`tensorsched devices`: where operators can be placed, or kernels tuned."""

from typing import Any

import typer

from autotune.cli import terminal
from autotune.cluster import choice, connect
from autotune.report.summary import printable
from tensorsched.graph.placement import devices
from tensorsched.target import resolve_target


def run(target: str, cluster: str | None, as_json: bool) -> None:
    if cluster is not None and target != "cpu":
        raise typer.BadParameter("--cluster lists every device.", param_hint="--target")
    rows = _here(target) if cluster is None else _of_workers(cluster)
    if as_json:
        terminal.print_json(rows)
    elif rows:
        cells = [[printable(str(cell or "")) for cell in row.values()] for row in rows]
        terminal.print_table(list(rows[0]), cells)
    else:
        terminal.say(f"No worker can serve. Start one with `dask worker {cluster}`.")


def _here(target: str) -> list[dict[str, Any]]:
    return [
        {"device": spec.to_string(), "target": name, "chip": resolve_target(name).chip}
        for spec, name in devices(target)
    ]


def _of_workers(address: str) -> list[dict[str, Any]]:
    with connect(address) as cluster:
        found = cluster.devices()
        silent = dict.fromkeys(cluster.unanswered, "it has not answered yet.")
        for line in choice.explained(cluster.problems | silent):
            terminal.note(line)
    return [
        {"device": each.spec.to_string(), "target": each.target.name, "chip": each.target.chip}
        | {"threads": None if each.target.gpu else each.target.threads, "worker": each.worker}
        for each in found
    ]
