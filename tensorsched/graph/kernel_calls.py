"""Turns the kernels of a graph or a flow into calls, with a buffer for each argument.

Where an output is the new value of an argument that the function changes, a call may *donate* that
argument: it passes the same memory for both. The code is right with or without that.

In a region, an output, its param and if possible its init and its result are one buffer.
"""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from typing import NamedTuple

from tensorsched.graph.flow import Flow, Line, as_flow
from tensorsched.graph.ir import Graph
from tensorsched.graph.kernel_sizes import with_own_sizes
from tensorsched.graph.kernels import FusedKernel
from tensorsched.graph.sharing import Boundary, ControlNode, Node, Sharing
from tensorsched.graph.structure import can_fault
from tensorsched.ir import control
from tensorsched.ir.control import Body, Loop, Region, Require, Step
from tensorsched.ir.expr import Buffer, Expr, SizeVar
from tensorsched.ir.extents import as_extent, evaluated, sizes_in
from tensorsched.language.definition import Computation

# What a loop that data ends is taken to run, where its work must be weighed.
_USUAL_TRIPS = 64


class KernelCall(NamedTuple):
    """One call of a kernel, and its buffers. Calls with equal keys can share their code."""

    key: Hashable
    computation: Computation
    inputs: list[Buffer]
    outputs: list[Buffer]
    constants: list[Buffer]
    overwrites: dict[Buffer, Buffer]  # outputs that may take the memory of an input
    runs_at_load: bool
    sizes: list[Expr]  # the value of each of the kernel's sizes, in terms of the graph's


class MemoryPlan:
    """The first outputs are the new values of the inputs at the positions `changed`."""

    def __init__(
        self, program: Graph | Flow, kernels: Sequence[FusedKernel], changed: Sequence[int] = ()
    ) -> None:
        flow = as_flow(program)
        self._kernels: defaultdict[Graph, list[FusedKernel]] = defaultdict(list)
        for kernel in kernels:
            self._kernels[kernel.graph].append(kernel)
        self._known: set[Buffer] = {array for graph in flow.graphs for array in graph.known}
        self._sharing: dict[FusedKernel, Sharing] = {}
        self._same: dict[Buffer, Buffer] = {}
        self._is_flow = isinstance(program, Flow)
        offers = [(n, flow.inputs[position]) for n, position in enumerate(changed)]
        whole = Body(flow.inputs, flow.steps, flow.outputs)
        self._steps, donated = self._planned(whole, offers, _may_fault if changed else _never)
        self.outputs = tuple(map(self._buffer_of, flow.outputs))
        # For each output, the position of the input whose own memory a call may pass for it, or -1.
        self.donors = tuple(changed[n] if n in donated else -1 for n in range(len(flow.outputs)))

    @property
    def kernels(self) -> list[FusedKernel]:
        """Those that have work to do, in order."""
        return [step for step in control.steps_in(self._steps) if control.is_work(step)]

    def repeats(self, sizes: Mapping[SizeVar, int]) -> dict[FusedKernel, int]:
        """About how often a call with these sizes runs each kernel."""
        found = {kernel: 1 for kernel in self.kernels if not kernel.runs_at_load}
        for loop in (step for step in control.steps_in(self._steps) if isinstance(step, Loop)):
            for step in control.steps_in([loop]):
                if step in found:
                    found[step] *= usual_trips(loop, sizes)
        return found

    def steps(self) -> list[Step]:
        steps = control.renamed(self._steps, self._buffer_of, lambda expr: expr)
        return [*control.with_work(steps, lambda kernel: [self._call(kernel)])]

    def _planned(
        self, body: Body, offers: Sequence[tuple[int, Buffer]], may_fault: Callable[[Node], bool]
    ) -> tuple[list[Step], dict[int, Buffer]]:
        nodes = [node for step in body.steps for node in self._nodes(step)]
        lines = [step for step in body.steps if isinstance(step, Line)]
        names: dict[Buffer, Buffer] = {
            name: array
            for line in lines
            for name, array in zip(line.writes, line.graph.outputs, strict=True)
        }
        made = {*names, *(array for node in nodes for array in node.outputs)}
        inputs = {*body.params, *(x for node in nodes for x in node.reads if x not in made)}
        boundary = Boundary(inputs, body.results, self._known, names)
        sharing = Sharing(boundary, nodes, offers, may_fault)
        self._sharing |= {node: sharing for node in nodes if isinstance(node, FusedKernel)}
        for array in made:
            self._join(array, sharing.buffer_of(array))
        for node in sharing.running:
            # The arena may or may not give an output the place of a temporary. In a flow the two
            # become one buffer, since they may also be on the stack or on the heap.
            for new, old in sharing.overwritten_by(node).items() if self._is_flow else ():
                if old not in inputs:
                    self._join(new, old)
        steps = [x if isinstance(x, FusedKernel) else self._inside(x.step) for x in sharing.running]
        return steps, sharing.donated

    def _inside(self, step: Step) -> Step:
        """A region with its bodies planned."""
        if not isinstance(step, Region):
            return step
        planned = []
        for body in step.bodies:
            offers = [*enumerate(body.params)]
            if isinstance(step, Loop):  # It can pass a buffer on to another of its values.
                offers += [
                    (n, other)
                    for n, own in enumerate(body.params)
                    for other in body.params
                    if other is not own and other.shape and other.bytes == own.bytes
                ]
            steps, donated = self._planned(body, offers, _never)
            planned.append(steps)
            for n, param in donated.items():
                self._join(body.results[n], param)
            for param, output in zip(body.params, step.outputs, strict=True):
                self._join(param, output)
        return step.with_steps(lambda _: planned.pop(0))

    def _nodes(self, step: Step) -> Sequence[Node]:
        if isinstance(step, Line):
            return self._kernels[step.graph]
        if not isinstance(step, Region):
            return [ControlNode(step, control.arrays_of(step))]
        reads = [*filter(None, step.inits), *dict.fromkeys(_read_from_outside(step))]
        return [ControlNode(step, reads, step.outputs)]

    def _join(self, array: Buffer, owner: Buffer) -> None:
        if (array := self._buffer_of(array)) is not (owner := self._buffer_of(owner)):
            self._same[array] = owner

    def _buffer_of(self, array: Buffer) -> Buffer:
        path = []
        while array in self._same:
            path.append(array)
            array = self._same[array]
        self._same.update(dict.fromkeys(path, array))
        return array

    def _call(self, kernel: FusedKernel) -> KernelCall:
        computation, arrays = kernel.declared({})
        computation, sizes = with_own_sizes(computation)
        arguments = [*map(self._buffer_of, arrays)]
        first, last = len(computation.inputs), len(arrays) - len(computation.outputs)
        passed = arguments[:first], arguments[last:], arguments[first:last]
        pairs = self._sharing[kernel].overwritten_by(kernel).items()
        overwrites = {self._buffer_of(new): self._buffer_of(old) for new, old in pairs}
        key = kernel.key(computation)
        return KernelCall(key, computation, *passed, overwrites, kernel.runs_at_load, sizes)


def _may_fault(node: Node) -> bool:
    if isinstance(node, FusedKernel):
        return any(map(can_fault, node.operators))
    steps = [*control.steps_in([node.step])]
    stages = (x for step in steps if isinstance(step, Line) for x in step.graph.definitions)
    return any(isinstance(step, Require) for step in steps) or any(map(can_fault, stages))


def _never(node: Node) -> bool:
    return False


def usual_trips(loop: Loop, sizes: Mapping[SizeVar, int]) -> int:
    """With the typical value for each size that is not given."""
    known = {x: x.typical or x.lo for x in sizes_in(loop.expressions)} | dict(sizes)
    start, stop = (evaluated(as_extent(each), known) for each in loop.expressions)
    trips = max(len(range(start, stop, loop.step)), 1)
    return trips if loop.going is None else min(trips, _USUAL_TRIPS)


def _read_from_outside(region: Region) -> Iterator[Buffer]:
    steps = [step for body in region.bodies for step in control.steps_in(body.steps)]
    own: set[Buffer] = {param for body in region.bodies for param in body.params}
    for step in steps:
        if isinstance(step, Line):
            own.update(step.writes)
        elif isinstance(step, Region):
            own.update(step.outputs, *(body.params for body in step.bodies))
    for step in steps:
        read = step.graph.inputs if isinstance(step, Line) else control.arrays_of(step)
        yield from (array for array in read if array not in own)
