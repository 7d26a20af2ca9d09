"""The choices about a whole graph that the tuner may make in the place of the rules.

They name convolutions and operators by their positions in the graph. Any numbers give a correct
program, since a choice that does not apply is passed over.
"""

from collections import Counter
from collections.abc import Mapping, Sequence
from functools import partial
from typing import NamedTuple

from tensorsched.graph.ir import Graph
from tensorsched.graph.kernels import FusedKernel
from tensorsched.graph.passes import LAYOUT, Pass, chosen
from tensorsched.graph.passes.layout import choose_layouts
from tensorsched.language import serial
from tensorsched.language.definition import Array, definitions_of


class Choices(NamedTuple):
    # The convolutions that keep the layout in which they were written.
    kept_layouts: tuple[int, ...] = ()
    # The operators whose results are stored, although the rules fuse them into their consumers.
    stored: tuple[int, ...] = ()
    # The operators whose kernels join their only consumer's, although the rules store their result.
    joined: tuple[int, ...] = ()

    @staticmethod
    def of(fields: Mapping[str, Sequence[int]]) -> "Choices":
        return Choices(*(tuple(fields.get(name, ())) for name in Choices._fields))

    def toggled(self, field: str, numbers: Sequence[int]) -> "Choices":
        """With some operators stored or joined. That undoes an earlier choice of the opposite."""
        other = "joined" if field == "stored" else "stored"
        undone = set(getattr(self, other)) & set(numbers)
        kept = tuple(n for n in getattr(self, other) if n not in undone)
        added = (*getattr(self, field), *(n for n in numbers if n not in undone))
        return self._replace(**{other: kept, field: added})

    def passes(self, usual: Mapping[str, Pass]) -> Mapping[str, Pass]:
        if not self.kept_layouts or LAYOUT not in usual:
            return usual
        return {**usual, LAYOUT: partial(choose_layouts, kept=self.kept_layouts)}

    def kernels(self, graph: Graph, usual: list[FusedKernel]) -> list[FusedKernel]:
        for numbers, change in (self.stored, with_stored), (self.joined, with_joined):
            for number in (n for n in numbers if n < len(graph.definitions)):
                usual = change(usual, graph.definitions[number].outputs[0]) or usual
        return usual


def has_choices(graph: object) -> bool:
    """Updates constrain the order of kernels, and sizes or loops leave no one call to time."""
    if not isinstance(graph, Graph) or graph.sizes:
        return False
    return not any(stage.update for stage in graph.definitions)


def key_of(traced: Graph, passes: Mapping[str, Pass]) -> str:
    """It names the passes that were switched on or off, since they move the operators."""
    return " ".join([serial.key_of(traced), *sorted(passes.keys() ^ chosen(None).keys())])


def with_stored(kernels: Sequence[FusedKernel], array: Array) -> list[FusedKernel] | None:
    """A new kernel computes `array`, and those that did so before now read it."""
    stage = array.producer
    hosts = [kernel for kernel in kernels if stage in kernel.operators]
    if not hosts or stage is None or stage.outputs[1:] or array in hosts[0].graph.known:
        return None
    graph, given = hosts[0].graph, set(hosts[0].reads)
    first = FusedKernel(graph, definitions_of([array], given), [array])
    outputs = {output for kernel in hosts for output in kernel.outputs}
    if any(not outputs.isdisjoint(each.outputs) for each in first.operators):
        return None
    changed: list[FusedKernel] = []
    for kernel in kernels:
        if kernel in hosts:
            changed += [first] * (kernel is hosts[0])
            operators = definitions_of(kernel.outputs, {*kernel.reads, array})
            kernel = FusedKernel(graph, operators, kernel.outputs)
        changed.append(kernel)
    return _without_unread(changed)


def with_joined(kernels: Sequence[FusedKernel], array: Array) -> list[FusedKernel] | None:
    """The kernel that stores `array` becomes a part of the only one that reads its results."""
    producer = next((kernel for kernel in kernels if array in kernel.outputs), None)
    if producer is None or producer.runs_at_load or producer.reshapes:
        return None
    graph, results = producer.graph, set(producer.outputs)
    readers = [kernel for kernel in kernels if not results.isdisjoint(kernel.reads)]
    if len(readers) != 1 or readers[0].reshapes or not results.isdisjoint(graph.outputs):
        return None
    (consumer,) = readers
    operators = definitions_of(consumer.outputs, {*producer.reads, *consumer.reads} - results)
    both = FusedKernel(graph, operators, consumer.outputs)
    return _without_unread([both if x is consumer else x for x in kernels if x is not producer])


def _without_unread(kernels: Sequence[FusedKernel]) -> list[FusedKernel]:
    uses = Counter(array for kernel in kernels for array in kernel.reads)
    uses.update(kernels[-1].graph.outputs)
    return [kernel for kernel in kernels if any(uses[array] for array in kernel.outputs)]
