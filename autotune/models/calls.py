"""Turns a model's call with placeholders into calls that can run."""

import dataclasses
from collections.abc import Sequence

from autotune.measure.inputs import plausible
from autotune.measure.probes import Probe, probes_of
from tensorsched.frontends.inspection import GraphCall
from tensorsched.language.resizing import shapes_at
from tensorsched.language.tensor import Tensor, placeholder


def at_each_probe(call: GraphCall) -> list[GraphCall]:
    """The typical call comes first. For fixed shapes, it is the only one."""
    return [_filled(call, probe) for probe in probes_of(call.computation, call.allows)]


def typical_calls(calls: Sequence[GraphCall]) -> list[GraphCall]:
    return [_filled(call, probes_of(call.computation, call.allows)[0]) for call in calls]


def _filled(call: GraphCall, probe: Probe) -> GraphCall:
    """With a made-up array in the place of each placeholder."""
    inputs, arrays = call.computation.inputs, [*call.arrays]
    for n, (declared, shape) in enumerate(zip(inputs, shapes_at(inputs, probe), strict=True)):
        if isinstance(arrays[n], Tensor):
            arrays[n], _ = plausible(declared.name, placeholder(shape, declared.dtype.name), n)
    return dataclasses.replace(call, arrays=arrays)
