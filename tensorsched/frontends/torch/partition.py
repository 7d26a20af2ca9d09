"""Cuts an ATen graph into as few segments of ours as the operators of PyTorch's allow.

Views and arithmetic on sizes cost nothing, so they belong to neither side: each repeats those that
it needs. A segment thus gives only tensors with memory of their own, and the views of them that
leave it have the strides and the aliases that they would have without us.
"""

import operator
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

from torch.fx import Graph, GraphModule, Node, map_arg

from tensorsched.frontends.torch import report
from tensorsched.frontends.torch.devices import gpu_of
from tensorsched.frontends.torch.nodes import (
    REPLACES,
    example_of,
    is_arithmetic,
    is_formula,
    is_view,
    maker_of,
    obstacle,
)
from tensorsched.frontends.torch.segment import Segment
from tensorsched.frontends.torch.tensors import is_dense
from tensorsched.graph.compiled import Options


def partitioned(module: GraphModule, options: Options, refused: Mapping[Node, str]) -> Any:
    """A function that runs the graph. `refused` has more operators to leave, with the reasons."""
    plan = _Plan(module.graph, refused)
    report.operators(plan.reasons)
    whole, traced = _Copy(plan.free), {node for node in plan.free if not is_formula(node)}
    for node in module.graph.find_nodes(op="placeholder"):
        whole.add(node)

    for node in module.graph.nodes if plan.reasons else ():  # PyTorch may read the old value later.
        node.meta.pop(REPLACES, None)

    def detour(part: GraphModule, more: Mapping[Node, str]) -> Any:
        return partitioned(part, options, more)

    for level, nodes in sorted(plan.by_level().items(), reverse=True):
        if not _is_ours(level):
            for node in nodes:
                whole.add(node)
        elif results := [node for node in nodes if plan.is_needed_after(node, level)]:
            part = _Copy(traced)
            results.sort(key=lambda node: REPLACES not in node.meta)
            for node in nodes:
                part.add(node)
            segment = Segment(part.finished(module, results), options, detour)
            call = whole.graph.call_function(segment.run, tuple(map(whole.get, part.inputs)))
            for n, node in enumerate(results):
                whole.copies[node] = whole.graph.call_function(operator.getitem, (call, n))
    return whole.finished(module, module.graph.output_node().args[0]).forward


def _is_ours(level: int) -> bool:
    return level % 2 == 1


class _Plan:
    """Levels count back from the graph's output, and are PyTorch's and ours in turn.

    Each operator runs as late as it can, which keeps work on weights with what reads them.
    PyTorch's keep their order, since they may draw random numbers or have other effects.
    """

    def __init__(self, graph: Graph, refused: Mapping[Node, str]) -> None:
        self.reasons: dict[Node, str] = {}
        self.free: set[Node] = set()
        self._levels: dict[Node, int] = {graph.output_node(): 0}
        self._read_at: dict[Node, set[int]] = {}
        earliest_of_theirs, gpu = 0, gpu_of(graph)
        for node in reversed(graph.nodes):
            self._read_at[node] = {level for user in node.users for level in self._levels_of(user)}
            if node.op == "get_attr":
                self.free.add(node)
            if node.op != "call_function" or node.target is operator.getitem:
                continue
            level = max(self._read_at[node], default=0)
            if reason := refused.get(node) or obstacle(node, gpu) or self._has_gaps(node):
                self.reasons[node] = reason
                level = max(level + _is_ours(level), earliest_of_theirs)
                self._levels[node] = earliest_of_theirs = level
            elif is_view(node) or is_arithmetic(node):
                self.free.add(node)
            else:
                self._levels[node] = level + (not _is_ours(level))
        self._nodes = [node for node in graph.nodes if node.op == "call_function"]
        self.free.update(node for node in self._nodes if maker_of(node) in self.free)

    def _levels_of(self, node: Node) -> set[int]:
        return {self._levels[node]} if node in self._levels else self._read_at[node]

    def _has_gaps(self, node: Node) -> str | None:
        """PyTorch may count on the strides that it has worked out, and ours are always dense."""
        value = example_of(node)
        is_seen = hasattr(value, "stride") and not all(map(_is_ours, self._read_at[node]))
        has_gaps = is_seen and not is_view(node) and not is_dense(value)
        return "its result has gaps in memory" if has_gaps else None

    def by_level(self) -> dict[int, list[Node]]:
        found = defaultdict(list)
        for node in self._nodes:
            if node not in self.free:
                found[self._levels[maker_of(node)]].append(node)
        return found

    def is_needed_after(self, node: Node, level: int) -> bool:
        is_one = not isinstance(example_of(node), list | tuple)
        return is_one and any(other != level for other in self._read_at[node])


class _Copy:
    """A new graph of some nodes of an old one. What they read from outside becomes its inputs."""

    def __init__(self, free: set[Node]) -> None:
        self.graph, self._free = Graph(), free
        self.copies: dict[Node, Node] = {}
        self.inputs: list[Node] = []

    def add(self, node: Node) -> None:
        missing = [node]
        while missing:  # A chain of views may be too long for recursion.
            before = [x for x in missing[-1].all_input_nodes if x not in self.copies]
            if free := next((each for each in before if each in self._free), None):
                missing.append(free)
            else:
                last = missing.pop()
                self.copies[last] = self.graph.node_copy(last, self.get)

    def get(self, node: Node) -> Node:
        if node not in self.copies and node in self._free:
            self.add(node)
        elif node not in self.copies:
            with self.graph.inserting_before():
                self.copies[node] = self.graph.placeholder(node.name)
            self.copies[node].meta = dict(node.meta)
            self.inputs.insert(0, node)
        return self.copies[node]

    def finished(self, owner: GraphModule, results: Sequence[Any]) -> Any:
        self.graph.output(map_arg(results, self.get))
        return GraphModule(owner, self.graph)
