"""A flow is a function with control flow: straight-line graphs, with regions around them.

Passes and fusion see one graph at a time, and know nothing of loops. An array that goes from one
step to another is a placeholder, which the graphs that read it have among their inputs.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from tensorsched.caching import cached_property
from tensorsched.errors import ComputeError
from tensorsched.graph.ir import Graph
from tensorsched.ir import control
from tensorsched.ir.control import Loop, Measure, Region, Require, Step
from tensorsched.ir.expr import Buffer, SizeVar
from tensorsched.ir.extents import sizes_in
from tensorsched.ir.printer import format_buffer, quote
from tensorsched.language.definition import Array, Computation, Definition
from tensorsched.language.local_sizes import LocalSize
from tensorsched.language.resizing import Resizer


@dataclass(frozen=True, eq=False)
class Line:
    """A graph, and the arrays by which later steps know its outputs."""

    graph: Graph
    writes: tuple[Array, ...]


class Flow(Computation):
    """Its `sizes` are those that a call's arguments give, without the local ones."""

    def __init__(
        self, inputs: Sequence[Array], outputs: Sequence[Array], steps: Sequence[Step]
    ) -> None:
        self.inputs, self.outputs, self.steps = tuple(inputs), tuple(outputs), tuple(steps)
        self.graphs = [x.graph for x in control.steps_in(steps) if isinstance(x, Line)]
        self.definitions: list[Definition] = [x for g in self.graphs for x in g.definitions]
        self.constants = tuple(dict.fromkeys(x for g in self.graphs for x in g.constants))

    @cached_property
    def sizes(self) -> tuple[SizeVar, ...]:
        tests = [x for step in control.steps_in(self.steps) for x in control.expressions_of(step)]
        found = sizes_in([*super().sizes, *tests])
        return tuple(x for x in found if not isinstance(x, LocalSize))

    def with_graphs(self, change: Callable[[Graph], Graph]) -> Flow:
        """`change` must keep each graph's inputs."""
        steps = control.with_work(self.steps, lambda x: [Line(change(x.graph), x.writes)])
        return Flow(self.inputs, self.outputs, [*steps])

    def resized(self, resizer: Resizer) -> Flow:
        def resized(line: Line) -> list[Line]:
            return [Line(line.graph.resized(resizer), tuple(map(resizer.array, line.writes)))]

        steps = control.renamed(self.steps, resizer.array, lambda x: resizer.expressions([x])[0])
        inputs, outputs = ([*map(resizer.array, each)] for each in (self.inputs, self.outputs))
        return Flow(inputs, outputs, [*control.with_work(steps, resized)])

    def outline(self, graph_text: Callable[[Graph], str]) -> str:
        """The steps as text, with what `graph_text` gives for each graph."""
        return "\n".join(_Outline(graph_text).of(self))

    def __str__(self) -> str:
        return self.outline(str)


def as_flow(program: Graph | Flow) -> Flow:
    if isinstance(program, Flow):
        return program
    return Flow(program.inputs, program.outputs, [Line(program, program.outputs)])


class StraightLineOnly(ComputeError):
    """A flow was asked for where there can only be a graph."""

    def __init__(self, what: str) -> None:
        super().__init__(
            f"{what} cannot have a loop that data ends, a size that comes from data, or a `raise` "
            "that data decides. Give the loop a fixed number of trips, or run this part on a CPU."
        )
        self.what = what


def straight(program: Graph | Flow, what: str) -> Graph:
    if isinstance(program, Flow):
        raise StraightLineOnly(what)
    return program


def with_graphs(program: Graph | Flow, change: Callable[[Graph], Graph]) -> Graph | Flow:
    return program.with_graphs(change) if isinstance(program, Flow) else change(program)


def text_of(program: Graph | Flow, graph_text: Callable[[Graph], str]) -> str:
    return program.outline(graph_text) if isinstance(program, Flow) else graph_text(program)


class _Outline:
    """Numbers the arrays that pass between steps, so that the text tells them all apart."""

    def __init__(self, graph_text: Callable[[Graph], str]) -> None:
        self._graph_text, self._numbers = graph_text, dict[Buffer, int]()

    def of(self, flow: Flow) -> Iterator[str]:
        for array in flow.inputs:
            yield f"input {self._names([array])}: {format_buffer(array)}"
        yield from self._steps(flow.steps)
        yield f"return {self._names(flow.outputs)}"

    def _names(self, arrays: Sequence[Buffer | None]) -> str:
        numbers = (x and self._numbers.setdefault(x, len(self._numbers)) for x in arrays)
        return ", ".join("anything" if n is None else f"%{n}" for n in numbers)

    def _steps(self, steps: Sequence[Step]) -> Iterator[str]:
        for step in steps:
            if isinstance(step, Line):
                reads = self._names([*step.graph.inputs, *step.graph.constants])
                yield f"{self._names(step.writes)} = graph({reads}):"
                yield from (f"  {line}" for line in self._graph_text(step.graph).splitlines())
            elif isinstance(step, Measure):
                yield f"size {_ranged(step.size)} = {self._names([step.source])}"
            elif isinstance(step, Require):
                yield f"require {step.condition}, or else {step.error!r}"
            else:
                yield from self._region(step)

    def _region(self, region: Region) -> Iterator[str]:
        given = ", ".join(map(str, region.expressions))
        head = f"if {given}"
        if isinstance(region, Loop):
            head = f"for {_ranged(region.index)} in range({given}, {region.step})"
            if region.going is not None:
                head += f" while {self._names([region.bodies[0].params[region.going]])}"
        inits = self._names(region.inits)
        yield f"{self._names(region.outputs)} = {head}, from {inits}:  # {region.place}"
        for body in region.bodies:
            types = ", ".join(f"{x.dtype.name}{list(x.shape)}" for x in body.params)
            yield f"  body({self._names(body.params)}):  # {types}"
            yield from (f"    {line}" for line in self._steps(body.steps))
            yield f"    yield {self._names(body.results)}"


def _ranged(size: SizeVar) -> str:
    return f"{quote(size.name)} in [{size.lo}, {size.hi}]"
