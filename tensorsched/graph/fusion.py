"""Cuts a graph into kernels.

The scheduling rules decide: what they would inline, or run piece by piece inside a consumer, is
one kernel. This adds only what a single computation has no need of, which is sibling outputs.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

from tensorsched.graph.ir import Graph
from tensorsched.graph.kernels import FusedKernel
from tensorsched.graph.structure import is_elementwise, is_in_step, reshaped_from
from tensorsched.ir.expr import is_op
from tensorsched.ir.walk import postorder, reads_in
from tensorsched.language.definition import Array, Definition, definitions_of
from tensorsched.language.tensor import Tensor
from tensorsched.schedule import Schedule
from tensorsched.sketch import Knobs, costs, derive
from tensorsched.sketch.cpu import TINY
from tensorsched.sketch.groups import find_group, is_contraction
from tensorsched.sketch.inlining import MOST_NODES, inline_stages
from tensorsched.sketch.work import Context
from tensorsched.target import Target

# Each output is a stream of stores, and the hardware follows only so many.
_MOST_SIBLINGS = 6


def unfused(graph: Graph) -> list[FusedKernel]:
    return [FusedKernel(graph, [stage], stage.outputs) for stage in graph.definitions]


def fused(graph: Graph, target: Target) -> list[FusedKernel]:
    """In an order in which they can run."""
    parts = _Parts(graph, (_nests if target.gpu else _groups)(graph, target))
    for part in parts.in_order():
        _merge_siblings(parts, part)
    for part in reversed(parts.in_order()):
        _join_consumer(parts, part)
    return [parts.kernel(part) for part in parts.in_order()]


def _groups(graph: Graph, target: Target) -> list[list[Definition]]:
    """The stages that are left after inlining, by the nest that they run in.

    This takes only the rules' first steps, since equal kernels need the others just once.
    """
    context = Context(Schedule([*map(Tensor, graph.outputs)]), Knobs(None), target)
    ends = {source for stage in graph.definitions if (source := _product_reshaped(graph, stage))}
    inline_stages(context, {context.state.producers[array] for array in ends})
    rank = {number: n for n, number in enumerate(context.state.stages())}
    groups = []
    for anchor in reversed(rank):
        if anchor not in context.scheduled:
            stage = context.definition(anchor)
            is_alone = costs.points(stage) < TINY or reshaped_from(stage) in ends
            members = [anchor] if is_alone else list(find_group(context, anchor, rank).ties)
            context.scheduled.update(members)
            groups.append([context.definition(number) for number in reversed(members)])
    return groups[::-1]


def _product_reshaped(graph: Graph, stage: Definition) -> Array | None:
    """A product's finished result, if `stage` only joins axes of it, as of attention's heads.

    Stored as it is, it keeps the axes along which the product is cut, and the reshape is free.
    """
    result = source = reshaped_from(stage)
    if not any(is_op(x, "floordiv", "mod") for r in reads_in(stage.results) for x in r.indices):
        return None
    while source and source.producer and graph.uses[source] == 1:
        if not is_elementwise(source.producer):
            return result if is_contraction(source.producer) else None
        source = next((a for a in source.producer.inputs if a.size == source.size), None)
    return None


def _nests(graph: Graph, target: Target) -> list[list[Definition]]:
    """The same from a whole schedule: a GPU's rules know what fits only once they have tried."""
    state = derive([*map(Tensor, graph.outputs)], target)[0]._state
    anchors: dict[int, int] = {}
    groups: dict[int, list[Definition]] = {}
    for number in reversed(state.stages()):
        plan = state.plans[number]
        # A stage that the rules have added, as for partial sums, goes with its consumer.
        is_anchor = plan.computed_at is None and any(
            a in graph.uses for a in plan.definition.outputs
        )
        anchors[number] = number if is_anchor else anchors[state.consumers(number)[0]]
        groups.setdefault(anchors[number], []).insert(0, plan.definition)
    return list(groups.values())[::-1]


@dataclass(eq=False)
class _Part:
    """A kernel in the making. Its stages still read and write the graph's arrays."""

    stages: list[Definition]
    position: int

    @property
    def writes(self) -> list[Array]:
        return [array for stage in self.stages for array in stage.outputs]

    @property
    def reads(self) -> list[Array]:
        own = set(self.writes)
        return list(dict.fromkeys(a for stage in self.stages for a in stage.inputs if a not in own))


class _Parts:
    def __init__(self, graph: Graph, groups: Sequence[list[Definition]]) -> None:
        self.graph, self.outputs = graph, set(graph.outputs)
        self._owners = {
            stage: part for part in map(_Part, groups, range(len(groups))) for stage in part.stages
        }
        self._makers = {array: stage for stage in self._owners for array in stage.outputs}
        self._readers: defaultdict[Array, list[Definition]] = defaultdict(list)
        for stage in self._owners:
            for array in stage.inputs:
                self._readers[array].append(stage)

    def in_order(self) -> list[_Part]:
        return sorted(dict.fromkeys(self._owners.values()), key=lambda part: part.position)

    def makers(self, arrays: Iterable[Array]) -> Iterator[_Part]:
        return (self._owners[self._makers[array]] for array in arrays if array in self._makers)

    def readers(self, arrays: Iterable[Array]) -> Iterator[_Part]:
        return (self._owners[stage] for array in arrays for stage in self._readers[array])

    def runs_at_load(self, part: _Part) -> bool:
        return self.graph.known.issuperset(part.writes)

    def merge(self, into: _Part, other: _Part, position: int) -> None:
        into.stages, into.position = other.stages + into.stages, position
        self._owners.update(dict.fromkeys(other.stages, into))
        other.stages = []

    def kernel(self, part: _Part) -> FusedKernel:
        """With the operators as they were declared, so that inlining stays open to the tuner."""
        outputs = [
            array
            for array in part.writes
            if array in self.outputs or any(each is not part for each in self.readers([array]))
        ]
        return FusedKernel(self.graph, definitions_of(outputs, given=set(part.reads)), outputs)


def _merge_siblings(parts: _Parts, part: _Part) -> None:
    """Element-wise parts of one shape that go over the same array make one pass of it."""
    if not _is_map(part.stages):
        return
    whole = [array for array in part.reads if array.shape == part.stages[0].shape]
    for other in dict.fromkeys([*parts.makers(whole), *parts.readers(whole)]):
        if other.position >= part.position or parts.runs_at_load(other) != parts.runs_at_load(part):
            continue
        stages = other.stages + part.stages
        if not _is_map(stages) or not _is_small(stages):
            continue
        # One of the two must be free to move to the other.
        waiting = [each for each in parts.readers(other.writes) if each not in (part, other)]
        if all(each.position > part.position for each in waiting):
            parts.merge(part, other, part.position)
        elif all(each.position <= other.position for each in parts.makers(part.reads)):
            parts.merge(part, other, other.position)


def _is_map(stages: Sequence[Definition]) -> bool:
    """Whether each place of the stages' one shape can be worked out alone."""
    own = {array for stage in stages for array in stage.outputs}
    return bool(stages) and all(
        is_elementwise(stage)
        and stage.shape == stages[0].shape
        and reshaped_from(stage) is None
        and all(is_in_step(read, stage) for read in reads_in(stage.results) if read.buffer in own)
        for stage in stages
    )


def _is_small(stages: Sequence[Definition]) -> bool:
    results = [result for stage in stages for result in stage.results]
    return len(results) <= _MOST_SIBLINGS and len(postorder(results)) <= MOST_NODES


def _join_consumer(parts: _Parts, part: _Part) -> None:
    """A few scalars go with their one consumer, and so does the operand of a reduction, which
    the rules may work out as they pack it or tile by tile."""
    consumers = [each for each in dict.fromkeys(parts.readers(part.writes)) if each is not part]
    if len(consumers) != 1 or not parts.outputs.isdisjoint(part.writes):
        return
    (consumer,), written = consumers, set(part.writes)
    reading = [stage for stage in consumer.stages if not written.isdisjoint(stage.inputs)]
    is_operand = (
        len(part.stages) == 1 and _is_map(part.stages) and all(s.reduction for s in reading)
    )
    is_tiny = all(costs.points(stage) < TINY for stage in part.stages)
    if (is_operand or is_tiny) and parts.runs_at_load(part) == parts.runs_at_load(consumer):
        parts.merge(consumer, part, consumer.position)
