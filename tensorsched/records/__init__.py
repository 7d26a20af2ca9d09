"""The tuning log: what was measured, kept as versioned JSON Lines, and found again by `build`."""

from tensorsched.records.choose import find, graph_records, ranked, standing
from tensorsched.records.graphs import GraphRecord
from tensorsched.records.log import LogWarning, append, read
from tensorsched.records.places import Log, destination, log_paths
from tensorsched.records.record import Record, isa_of
from tensorsched.records.upkeep import merge, prune

__all__ = [
    "GraphRecord",
    "Log",
    "LogWarning",
    "Record",
    "append",
    "destination",
    "find",
    "graph_records",
    "isa_of",
    "log_paths",
    "merge",
    "prune",
    "ranked",
    "read",
    "standing",
]
