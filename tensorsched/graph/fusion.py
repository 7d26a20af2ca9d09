"""Fusion: cuts a graph into kernels, so that few intermediate arrays go through memory.

The scheduling rules make most of the decision. Whatever they would inline, or run piece by piece
inside a consumer, becomes one kernel. Two steps then merge those clusters further: element-wise
siblings that read the same array become one kernel with several outputs, and a tiny producer or a
reduction's element-wise operand joins its only consumer.

    np.maximum(x @ w + 1, 0) @ w       2 kernels: (matmul, add, maximum) and (matmul)
    x + 1, x * 2                       1 kernel: (add, multiply)

Siblings stay apart if their shapes differ, if there are too many, or if another kernel must run
between them. Work that runs at load time is never merged with work that runs in every call.
`sketch/inlining.py` and `sketch/groups.py` say where the rules themselves give up.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence, Set
from dataclasses import dataclass

from tensorsched.graph.in_place import readers_first, with_hazards_stored
from tensorsched.graph.ir import Graph
from tensorsched.graph.kernels import FusedKernel
from tensorsched.graph.structure import is_elementwise
from tensorsched.ir.expr import SizeVar, Var, is_op
from tensorsched.ir.walk import postorder, reads_in
from tensorsched.language.definition import Array, Definition, definitions_of
from tensorsched.language.local_sizes import LocalSize
from tensorsched.language.overlaps import is_in_step, reshaped_from
from tensorsched.language.resizing import Resizer
from tensorsched.language.tensor import Tensor
from tensorsched.lowering import costs
from tensorsched.schedule import Schedule
from tensorsched.sketch import Knobs
from tensorsched.sketch.block_sums import find_block_sums
from tensorsched.sketch.context import Context
from tensorsched.sketch.cpu import TINY
from tensorsched.sketch.groups import find_group, is_contraction
from tensorsched.sketch.inlining import MAX_NODES, inline_stages
from tensorsched.sketch.pipelines import find_pipeline
from tensorsched.sketch.sizes import usual_aim
from tensorsched.sketch.windows import expand_windows
from tensorsched.target import Target

# Each output is a stream of stores, and a core can follow only a few. This limit is set by hand.
_MAX_SIBLINGS = 6

# Fusion gains most at large sizes, so a small first call must not decide against it for all.
_LEAST_AIM = 64


def unfused(graph: Graph) -> list[FusedKernel]:
    return readers_first([FusedKernel(graph, [x], x.outputs) for x in graph.definitions])


def fused(graph: Graph, target: Target) -> list[FusedKernel]:
    """The graph's kernels, in an order in which they can run."""
    if graph.sizes:
        return readers_first(_fused_like_a_stand_in(graph, target))
    groups = (_gpu_groups if target.gpu else _cpu_groups)(graph, target)
    return readers_first(_kernels(graph, groups))


def _fused_like_a_stand_in(graph: Graph, target: Target) -> list[FusedKernel]:
    """The rules need numbers. Any way to cut a graph is right at every size."""
    resizer = Resizer({x: _stand_in_for(x) for x in graph.sizes})
    stand_in = graph.resized(resizer)
    vars(stand_in)["known"] = {resizer.array(array) for array in graph.known}
    original = {new: old for old, new in resizer.arrays.items() if isinstance(old, Array)}
    symbolic = {
        axis
        for stage in stand_in.definitions
        if stage.outputs[0] not in stand_in.known
        for axis in stage.variables
    }
    stored, kernels = set[Array](), []
    for each in _kernels(stand_in, _cpu_groups(stand_in, target, symbolic)):
        own = {original.get(x, x) for stage in each.operators for x in stage.outputs}
        outputs = [original.get(array, array) for array in each.outputs]
        kernel = FusedKernel(graph, definitions_of(outputs, given=stored - own), outputs)
        kernels += with_hazards_stored(kernel)
        stored.update(outputs)
    return kernels


def _stand_in_for(size: SizeVar) -> int:
    """A loop's index keeps its typical value, since one near its end may empty a slice."""
    if isinstance(size, LocalSize):
        return size.typical or size.lo
    return min(max(usual_aim(size), _LEAST_AIM), size.hi)


def _kernels(graph: Graph, groups: Sequence[list[Definition]]) -> list[FusedKernel]:
    clusters = _Clusters(graph, groups)
    for cluster in clusters.in_order():
        _merge_siblings(clusters, cluster)
    for cluster in reversed(clusters.in_order()):
        _join_consumer(clusters, cluster)
    return [clusters.kernel(cluster) for cluster in clusters.in_order()]


def _cpu_groups(
    graph: Graph, target: Target, symbolic: Set[Var] = frozenset()
) -> list[list[Definition]]:
    """The stages that are left after inlining, grouped by the loop nest that they will run in.

    Only inlining and grouping are run here. The other rules run later, once for each distinct
    kernel.
    """
    context = Context(
        Schedule([*map(Tensor, graph.outputs)]), Knobs(None), target, symbolic=set(symbolic)
    )
    reshaped_products = {
        source for stage in graph.definitions if (source := _reshaped_product(graph, stage))
    }
    expand_windows(context)
    inline_stages(context, {context.state.producers[array] for array in reshaped_products})
    rank = {number: n for n, number in enumerate(context.state.stages())}
    groups: dict[int, list[Definition]] = {}
    for anchor in reversed(rank):
        if anchor not in context.scheduled:
            stage = context.definition(anchor)
            is_alone = costs.points(stage) < TINY or reshaped_from(stage) in reshaped_products
            members = [anchor] if is_alone else _nest_of(context, anchor, rank)
            context.scheduled.update(members)
            # An update's start is no operator of the graph, so it stays in the update's kernel.
            update = context.state.update_started_by(anchor)
            group = groups.setdefault(anchor if update is None else update, [])
            group[:0] = map(context.definition, reversed(members))
    return list(groups.values())[::-1]


def _nest_of(context: Context, anchor: int, rank: Mapping[int, int]) -> list[int]:
    if sums := find_block_sums(context, anchor):
        return [anchor, sums.number]
    pipeline = find_pipeline(context, anchor, rank)
    return list(pipeline.stages if pipeline else find_group(context, anchor, rank).axes)


def _reshaped_product(graph: Graph, stage: Definition) -> Array | None:
    """If `stage` only merges axes of a contraction's result, after its epilogue, that result.

    Attention merges its heads in this way. If the result is stored before the reshape, the
    contraction keeps the axes along which it is cut into pieces, and the reshape is a free alias.
    """
    result = source = reshaped_from(stage)
    if not any(is_op(x, "floordiv", "mod") for r in reads_in(stage.results) for x in r.indices):
        return None
    while source and source.producer and graph.uses[source] == 1:
        if not is_elementwise(source.producer):
            return result if is_contraction(source.producer) else None
        source = next((a for a in source.producer.inputs if a.size == source.size), None)
    return None


def _gpu_groups(graph: Graph, target: Target) -> list[list[Definition]]:
    """As `_cpu_groups`, but the GPU's rules must try a group to know whether it fits."""
    from tensorsched.sketch.gpu import gpu_rules

    context = Context(Schedule([*map(Tensor, graph.outputs)]), Knobs(None), target)
    gpu_rules(context, only_groups=True)
    state = context.state
    anchors: dict[int, int] = {}
    groups: dict[int, list[Definition]] = {}
    for number in reversed(state.stages()):
        plan = state.plans[number]
        # A stage that the rules have added, as for partial sums, goes with its consumer.
        is_anchor = plan.computed_at is None and any(
            a in graph.uses for a in plan.definition.outputs
        )
        is_anchor = is_anchor and state.update_started_by(number) is None
        anchors[number] = number if is_anchor else anchors[state.consumers(number)[0]]
        groups.setdefault(anchors[number], []).insert(0, plan.definition)
    return list(groups.values())[::-1]


@dataclass(eq=False)
class _Cluster:
    """Stages that will become one kernel. `position` is its place in the order of execution."""

    stages: list[Definition]
    position: int

    @property
    def writes(self) -> list[Array]:
        return [array for stage in self.stages for array in stage.outputs]

    @property
    def reads(self) -> list[Array]:
        own = set(self.writes)
        return list(dict.fromkeys(a for stage in self.stages for a in stage.inputs if a not in own))


class _Clusters:
    """All of a graph's clusters, and which of them write and read each array."""

    def __init__(self, graph: Graph, groups: Sequence[list[Definition]]) -> None:
        self.graph, self.outputs = graph, set(graph.outputs)
        self._owners = {
            stage: cluster
            for cluster in map(_Cluster, groups, range(len(groups)))
            for stage in cluster.stages
        }
        self._producers = {array: stage for stage in self._owners for array in stage.outputs}
        self._readers: defaultdict[Array, list[Definition]] = defaultdict(list)
        for stage in self._owners:
            for array in stage.inputs:
                self._readers[array].append(stage)

    def in_order(self) -> list[_Cluster]:
        return sorted(dict.fromkeys(self._owners.values()), key=lambda cluster: cluster.position)

    def producers(self, arrays: Iterable[Array]) -> Iterator[_Cluster]:
        return (
            self._owners[self._producers[array]] for array in arrays if array in self._producers
        )

    def readers(self, arrays: Iterable[Array]) -> Iterator[_Cluster]:
        return (self._owners[stage] for array in arrays for stage in self._readers[array])

    def runs_at_load(self, cluster: _Cluster) -> bool:
        return self.graph.known.issuperset(cluster.writes)

    def merge(self, into: _Cluster, other: _Cluster, position: int) -> None:
        into.stages, into.position = other.stages + into.stages, position
        self._owners.update(dict.fromkeys(other.stages, into))
        other.stages = []

    def kernel(self, cluster: _Cluster) -> FusedKernel:
        """The kernel has the operators from before inlining, so the tuner may decide otherwise."""
        outputs = [
            array
            for array in cluster.writes
            if array in self.outputs or any(each is not cluster for each in self.readers([array]))
        ]
        return FusedKernel(self.graph, definitions_of(outputs, given=set(cluster.reads)), outputs)


def _merge_siblings(clusters: _Clusters, cluster: _Cluster) -> None:
    """Merge element-wise clusters of one shape that share an array, so that it is read once."""
    if not _is_map(cluster.stages):
        return
    same_shape = [array for array in cluster.reads if array.shape == cluster.stages[0].shape]
    for other in dict.fromkeys([*clusters.producers(same_shape), *clusters.readers(same_shape)]):
        if other.position >= cluster.position or clusters.runs_at_load(
            other
        ) != clusters.runs_at_load(cluster):
            continue
        stages = other.stages + cluster.stages
        if not _is_map(stages) or not _is_small(stages):
            continue
        # The merged cluster runs at the later position if no reader of `other` lies between
        # them, or at the earlier one if no producer of `cluster` does.
        later_readers = [
            each for each in clusters.readers(other.writes) if each not in (cluster, other)
        ]
        if all(each.position > cluster.position for each in later_readers):
            clusters.merge(cluster, other, cluster.position)
        elif all(each.position <= other.position for each in clusters.producers(cluster.reads)):
            clusters.merge(cluster, other, other.position)


def _is_map(stages: Sequence[Definition]) -> bool:
    """Whether the stages have one shape, and read each other only at the element they write."""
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
    return len(results) <= _MAX_SIBLINGS and len(postorder(results)) <= MAX_NODES


def _started_from(cluster: _Cluster) -> Sequence[Array]:
    """The arrays that the start of a cluster's update reads."""
    update = cluster.stages[-1].update
    assert update is not None
    return [x for stage in cluster.stages if update.base in stage.outputs for x in stage.inputs]


def _join_consumer(clusters: _Clusters, cluster: _Cluster) -> None:
    """Merge a cluster into its only consumer, if it is tiny or is the operand of a reduction.

    The rules can then compute such an operand as they pack it, or a task's part at a time.
    """
    consumers = [
        each for each in dict.fromkeys(clusters.readers(cluster.writes)) if each is not cluster
    ]
    if len(consumers) != 1 or not clusters.outputs.isdisjoint(cluster.writes):
        return
    (consumer,), written = consumers, set(cluster.writes)
    reading = [stage for stage in consumer.stages if not written.isdisjoint(stage.inputs)]
    is_operand = len(cluster.stages) == 1 and _is_map(cluster.stages)
    is_operand = is_operand and all(stage.reduction or stage.update for stage in reading)
    if cluster.stages[-1].update:
        return
    # An update could not overwrite its base if its own kernel still had to read that.
    if consumer.stages[-1].update and not set(cluster.reads).isdisjoint(_started_from(consumer)):
        return
    # Nor could an update before the consumer, if the consumer still had to read its base.
    others = (each for each in clusters.readers(cluster.reads) if each is not consumer)
    for update in (each for each in others if each.stages[-1].update):
        is_between = update.position < consumer.position
        if is_between and not set(cluster.reads).isdisjoint(_started_from(update)):
            return
    is_tiny = all(costs.points(stage) < TINY for stage in cluster.stages)
    if (is_operand or is_tiny) and clusters.runs_at_load(cluster) == clusters.runs_at_load(
        consumer
    ):
        clusters.merge(consumer, cluster, consumer.position)
