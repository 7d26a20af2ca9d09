"""Which of a schedule's versions a call with given sizes runs."""

from collections.abc import Sequence
from typing import Any

from autotune.measure.probes import Probe, weights
from tensorsched.schedule.state import State
from tensorsched.schedule.trace import SPECIALIZE


def version_at(state: State, probe: Probe) -> State:
    """The first version whose ranges hold the sizes, or else the schedule itself."""
    for ranges, version in state.versions:
        if all(least <= probe[name] <= most for name, (least, most) in ranges.items()):
            return version
    return state


def steps_at(state: State, probes: Sequence[Probe]) -> list[list[Any]]:
    """For each probe, the steps that are its version's own."""
    traces = (version_at(state, probe).trace for probe in probes)
    return [[step for step in trace if step[0] != SPECIALIZE] for trace in traces]


def stand_ins(state: State, probes: Sequence[Probe]) -> list[tuple[State, float]]:
    """Each version that some probes run, fixed at the first of them, and their total weight."""
    if not state.sizes:
        return [(state, 1.0)]
    found: dict[State, tuple[Probe, float]] = {}
    for probe, weight in zip(probes, weights(len(probes)), strict=True):
        first, share = found.get(version := version_at(state, probe), (probe, 0.0))
        found[version] = first, share + weight
    return [
        (version.resized({size: probe[size.name] for size in version.sizes}), share)
        for version, (probe, share) in found.items()
    ]
