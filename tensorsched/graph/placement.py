"""Gives each operator a device, and cuts the graph where the device changes."""

import logging
from collections import defaultdict
from typing import NamedTuple

from tensorsched import driver
from tensorsched.errors import DeviceError
from tensorsched.graph.devices import DeviceSpec
from tensorsched.graph.flow import Flow, as_flow, straight
from tensorsched.graph.ir import Graph
from tensorsched.graph.structure import redirected
from tensorsched.ir.printer import format_buffer
from tensorsched.language.definition import Array, Definition, definitions_of
from tensorsched.target import resolve_target

_log = logging.getLogger("tensorsched.placement")


class Placement(NamedTuple):
    """A device's full name, and the target that compiles for it."""

    spec: DeviceSpec
    target: str


class Segment(NamedTuple):
    """Operators that run together. `reads` and `writes` are the whole graph's arrays."""

    device: Placement
    graph: Graph | Flow
    reads: list[Array]
    writes: list[Array]


def _local(kind: str, number: int, target: str) -> Placement:
    return Placement(DeviceSpec("localhost", 0, 0, kind, number), target)


def _default(target: str) -> Placement:
    gpu = resolve_target(target).gpu
    return _local("GPU", gpu.device or 0, target) if gpu else _local("CPU", 0, target)


def devices(target: str) -> list[Placement]:
    """This machine's devices, the target's first. A simulated or named GPU hides the real ones."""
    default, gpu = _default(target), resolve_target(target).gpu
    found = [default, _local("CPU", 0, "cpu")]
    if gpu is None or gpu.device is not None:
        try:
            count = driver.binding().device_count()
        except DeviceError:
            count = 0
        found += [_local("GPU", n, f"cuda:{n}") for n in range(count)]
    return [default, *(each for each in found if each.spec != default.spec)]


def _fits(device: Placement, wanted: DeviceSpec) -> bool:
    return device.spec.make_merged_spec(wanted) == device.spec


def _device_for(graph: Graph, stage: Definition, target: str, soft: bool) -> Placement:
    wanted, default = graph.origins[stage].device, _default(target)
    # Only a request for another GPU may start CUDA.
    for device in default, _local("CPU", 0, "cpu"):
        if _fits(device, wanted):
            return device
    present = devices(target)
    found = next((each for each in present if _fits(each, wanted)), default if soft else None)
    if found is None:
        raise DeviceError(
            f"{graph.label(stage)} asks for {wanted.to_string()}, and there is only "
            f"{', '.join(each.spec.to_string() for each in present)}. Pass soft_placement=True "
            'to run it where it can, or target="cuda-sim" for a simulated GPU.'
        )
    return found


def _placed(graph: Graph, target: str, soft: bool) -> dict[Definition, Placement]:
    """Give each operator the device that it asks for, or else the target's.

    An operator that reads only constants goes to the device of its reader, so that it can still run
    at load time.
    """
    by_request: dict[DeviceSpec, Placement] = {}
    places: dict[Definition, Placement] = {}
    reader_device: dict[Definition | None, Placement] = {}
    for stage in reversed(graph.definitions):
        wanted = graph.origins[stage].device
        if wanted not in by_request:
            by_request[wanted] = _device_for(graph, stage, target, soft)
        places[stage] = (
            reader_device[stage] if stage.outputs[0] in graph.known else by_request[wanted]
        )
        reader_device.update((array.producer, places[stage]) for array in stage.inputs)
    for stage in graph.definitions if _log.isEnabledFor(logging.INFO) else ():
        _log.info("%s: %s", graph.label(stage), places[stage].spec.to_string())
    return places


def segments(program: Graph | Flow, target: str, soft: bool) -> list[Segment]:
    """Cut the graph into segments, in an order in which they can run.

    Each operator runs as late as it can. Operators share a segment if they are on the same device,
    with the same number of device changes between them and the outputs.
    """
    graphs = as_flow(program).graphs
    places = {x: at for graph in graphs for x, at in _placed(graph, target, soft).items()}
    if len(used := set(places.values())) == 1:
        return [Segment(used.pop(), program, list(program.inputs), list(program.outputs))]
    graph = straight(program, "a function on several devices")
    # How many changes of device lie between an operator and the end.
    changes: defaultdict[Definition, int] = defaultdict(int)
    segment_of: dict[Definition, tuple[int, Placement]] = {}
    crossing = dict.fromkeys(graph.outputs)
    for stage in reversed(graph.definitions):
        segment_of[stage] = changes[stage], places[stage]
        for source in filter(None, (array.producer for array in stage.inputs)):
            later = changes[stage] + (places[source] != places[stage])
            changes[source] = max(changes[source], later)
    for stage in graph.definitions:
        for array in stage.inputs:
            if (
                array.producer
                and array not in graph.known
                and segment_of[array.producer] != segment_of[stage]
            ):
                crossing[array] = None
    written: defaultdict[tuple[int, Placement], list[Array]] = defaultdict(list)
    for array in crossing:
        assert array.producer is not None
        written[segment_of[array.producer]].append(array)
    order = sorted(written, key=lambda key: -key[0])
    given = {*graph.inputs, *crossing}
    return [_segment(graph, key[1], written[key], given, places) for key in order]


def _segment(
    graph: Graph,
    device: Placement,
    writes: list[Array],
    given: set[Array],
    places: dict[Definition, Placement],
) -> Segment:
    outside = given - set(writes)
    stages = definitions_of(writes, given=outside)
    reads = list(dict.fromkeys(a for stage in stages for a in stage.inputs if a in outside))
    own = {array: Array(array.name, array.shape, array.dtype) for array in reads}
    origins = {}
    for stage in stages:
        copy = redirected(stage, own)
        own.update(zip(stage.outputs, copy.outputs, strict=True))
        origins[copy] = graph.origins[stage]
    for array in reads:
        if array.producer and (source := places[array.producer]) != device:
            ends = source.spec.to_string(), device.spec.to_string()
            _log.info("copy of %s: from %s to %s", format_buffer(array), *ends)
    inputs, outputs = ([own[array] for array in each] for each in (reads, writes))
    return Segment(device, Graph(inputs, outputs, origins), reads, writes)
