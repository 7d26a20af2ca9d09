"""`tensorsched devices`: where operators can be placed."""

from autotune.cli.terminal import print_json, print_table
from tensorsched.graph.placement import devices
from tensorsched.target import resolve_target


def run(target: str, as_json: bool) -> None:
    rows = [
        {"device": spec.to_string(), "target": name, "chip": resolve_target(name).chip}
        for spec, name in devices(target)
    ]
    if as_json:
        print_json(rows)
    else:
        print_table(list(rows[0]), [list(row.values()) for row in rows])
