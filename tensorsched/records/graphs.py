"""What was chosen for a whole graph, above its kernels' schedules, and its line in a log."""

import dataclasses
import json
from collections.abc import Mapping, Sequence
from typing import Any

from tensorsched.records.record import VALID_FIELDS, NewerVersion, Record, from_line, now

# These lines are the whole of the log's version 2. A kernel's record is still written as version 1.
GRAPH_VERSION = 2
# Only lines with this text are parsed when a graph is looked up.
GRAPH_FIELD = b'"graph"'


@dataclasses.dataclass(frozen=True, kw_only=True)
class GraphRecord:
    """docs/records.md says what each field means."""

    graph: str
    choices: Mapping[str, Sequence[int]]
    times: Sequence[float]
    chip: str
    target: str
    isa: str
    threads: int
    date: str = dataclasses.field(default_factory=now)

    def to_line(self) -> bytes:
        fields = {"record": GRAPH_VERSION, **dataclasses.asdict(self)}
        return json.dumps(fields, separators=(",", ":"), allow_nan=False).encode()


def any_record_from(line: bytes) -> Record | GraphRecord | None:
    """None for a line that a later release wrote. A damaged one raises as in `from_line`."""
    try:
        return from_line(line)
    except NewerVersion as newer:
        is_graph = newer.fields.get("record") == GRAPH_VERSION and "graph" in newer.fields
        return _graph_record_from(newer.fields) if is_graph else None


def _graph_record_from(fields: Mapping[str, Any]) -> GraphRecord:
    checks = VALID_FIELDS | {"graph": lambda key: type(key) is str, "choices": _are_choices}
    names = [field.name for field in dataclasses.fields(GraphRecord)]
    for name in names:
        if name not in fields or not checks[name](fields[name]):
            raise ValueError(f'"{name}" is {"not valid" if name in fields else "missing"}')
    return GraphRecord(**{name: fields[name] for name in names})


def _are_choices(choices: Any) -> bool:
    return type(choices) is dict and all(
        type(numbers) is list and all(type(n) is int and n >= 0 for n in numbers)
        for numbers in choices.values()
    )
