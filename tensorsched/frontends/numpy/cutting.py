"""Cuts a finished trace into a flow: a graph for each stretch, with the regions between them.

An operator stays in the stretch that declared it, so arrays live as long as they do in NumPy. One
that needs only constants *floats*: each graph that reads it gets a copy, which it can inline or
compute at load time. The cut runs backwards from the outputs, and leaves out what nothing needs.
"""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from tensorsched.errors import ComputeError
from tensorsched.frontends.numpy.notes import Notes
from tensorsched.graph.flow import Flow, Line
from tensorsched.graph.ir import Graph, Origin
from tensorsched.graph.structure import can_fault, redirected
from tensorsched.ir import control
from tensorsched.ir.control import Body, Branch, Loop, Measure, Region, Require, Step
from tensorsched.ir.expr import Buffer, SizeVar
from tensorsched.ir.extents import sizes_in
from tensorsched.language.definition import Array, Definition, definitions_of
from tensorsched.language.local_sizes import LocalSize

# An operator with sizes runs in every call. It floats only if it is as cheap as this many nodes.
_FLOATING_NODES = 16


def placeholder_like(array: Buffer) -> Array:
    return Array(array.name, array.shape, array.dtype)


class Cutter:
    """`finished` makes the last changes to each graph. `kept` and `read` then have the trace's
    own operators that are in the flow, and its arrays that the regions take."""

    def __init__(self, gathered: Notes, finished: Callable[[Graph], Graph]) -> None:
        self._notes, self._finished = gathered, finished
        self._names: dict[Array, Array] = {}  # the placeholder for each array that is passed on
        self._params: dict[Array, Array] = {}  # inside a branch, what stands for each init
        self._writes: defaultdict[int, list[tuple[Array, Array]]] = defaultdict(list)
        self._live: set[Buffer | SizeVar] = set()
        self._floats: dict[Array, bool] = {}
        self.kept: dict[Definition, None] = {}
        self.read: list[Array] = []

    def flow(self, inputs: Sequence[Array], outputs: Sequence[Array]) -> Graph | Flow:
        body = self._body(Body((), tuple(self._notes.scope.steps), tuple(outputs)), ())
        results: Any = body.results
        _refuse_escapes(body, set(inputs))
        (first, *others) = body.steps
        if not others and isinstance(first, Line) and first.writes == results:
            return Graph(inputs, first.graph.outputs, first.graph.origins)
        return Flow(inputs, results, body.steps)

    def _stretch_of(self, array: Array) -> int | None:
        origin = self._notes.origins.get(array.producer) if array.producer else None
        return origin.stretch if origin else None

    def _is_floating(self, array: Array) -> bool:
        if array.producer is None:
            return array.data is not None
        for stage in definitions_of([array], given=self._floats):
            is_cheap = not stage.sizes or (stage.is_map and stage.node_count <= _FLOATING_NODES)
            floats = all(map(self._is_floating, stage.inputs)) and is_cheap and not can_fault(stage)
            self._floats.update(dict.fromkeys(stage.outputs, floats))
        return self._floats[array]

    def _name(self, array: Array) -> Array:
        """The placeholder by which a later step reads an array."""
        if array in self._params:
            return self._params[array]
        if array.producer and array not in self._names:
            self._names[array] = placeholder_like(array)
            self._writes[self._stretch_of(array) or 0].append((array, self._names[array]))
        self._live.add(array)
        self.read.append(array)
        return self._names.get(array, array)

    def _copy(self, array: Array, stretch: int) -> Array:
        self._writes[stretch].append((array, name := placeholder_like(array)))
        self.read.append(array)
        return name

    def _stored(self, array: Any, stretch: int) -> Array:
        return self._copy(array, stretch) if self._is_floating(array) else self._name(array)

    def _body(self, body: Body, passed_on: Sequence[Sequence[Buffer]]) -> Body:
        """Each result is an array of the body's own, or one of the params in `passed_on` for it."""
        stretches = [step for step in body.steps if isinstance(step, int)]
        own = {x for step in body.steps if isinstance(step, Region) for x in step.outputs}
        results: list[Buffer] = []
        array: Any
        for n, array in enumerate(body.results):
            is_own = array in own or self._stretch_of(array) in stretches
            is_passed = bool(passed_on) and self._params.get(array, array) in passed_on[n]
            is_usable = is_passed or (is_own and not self._is_floating(array))
            if not is_usable or (name := self._name(array)) in results:
                name = self._copy(array, stretches[-1])
            results.append(name)
        steps: list[Step] = []
        for step in reversed(body.steps):
            if isinstance(step, int):
                steps += self._line(stretches.pop())
            elif isinstance(step, Measure) and step.size in self._live:
                steps.append(Measure(step.size, self._stored(step.source, stretches[-1])))
            elif isinstance(step, Require):
                self._live.update(step.condition.sizes)
                steps.append(step)
            elif isinstance(step, Region):
                steps += self._region(step, stretches[-1])
        return Body(body.params, tuple(reversed(steps)), tuple(results))

    def _region(self, region: Region, stretch: int) -> list[Region]:
        has_checks = any(isinstance(step, Require) for step in control.steps_in([region]))
        if not has_checks and self._live.isdisjoint(region.outputs):
            return []
        self._live.update(
            sizes_in([*region.expressions, *(n for x in region.outputs for n in x.shape)])
        )
        if isinstance(region, Branch):
            region = self._branch(region)
        else:
            (body,) = region.bodies
            region = replace(region, bodies=(self._body(body, [body.params] * len(body.params)),))
        inits = tuple(each and self._stored(each, stretch) for each in region.inits)
        return [replace(region, inits=inits)]

    def _branch(self, branch: Branch) -> Branch:
        """A trace reads an init directly. Here its param stands in, to be changed in place."""
        live = [n for n, output in enumerate(branch.outputs) if output in self._live]
        inits: list[Any] = [branch.inits[n] for n in live]
        inits = [
            x if x and not self._is_floating(x) and x not in inits[:n] else None
            for n, x in enumerate(inits)
        ]
        outputs, bodies, outer = [branch.outputs[n] for n in live], [], self._params
        for body in branch.bodies:
            params = [*map(placeholder_like, outputs)]
            self._params = outer | {x: param for x, param in zip(inits, params, strict=True) if x}
            # A side that raises has no results.
            results = [body.results[n] for n in live] if body.results else params
            traced = Body(tuple(params), body.steps, tuple(results))
            bodies.append(self._body(traced, [[param] for param in params]))
        self._params = outer
        return replace(branch, inits=tuple(inits), outputs=tuple(outputs), bodies=tuple(bodies))

    def _line(self, stretch: int) -> list[Line]:
        if not (pairs := self._writes.pop(stretch, None)):
            return []
        arrays, names = zip(*pairs, strict=True)
        outside = _Outside(
            lambda x: (
                self._stretch_of(x) not in (None, stretch)
                and x not in self._notes.repeated
                and not self._is_floating(x)
            )
        )
        stages = definitions_of(arrays, given=outside)
        made = {array for stage in stages for array in stage.outputs}
        reads = dict.fromkeys([*(x for stage in stages for x in stage.inputs), *arrays])
        own = {x: self._name(x) for x in reads if x not in made and x.data is None}
        inputs, origins = [*dict.fromkeys(own.values())], dict[Definition, Origin]()
        own = {array: name for array, name in own.items() if name is not array}
        for stage in stages:
            copy = redirected(stage, own)
            if copy is stage and stage in self.kept:  # Each graph has its own copy of what floats.
                copy = stage.with_new_outputs()
            own.update(zip(stage.outputs, copy.outputs, strict=True) if copy is not stage else ())
            if origin := self._notes.origins.get(stage):
                origins[copy] = origin
            if rows := self._notes.means.get(stage.outputs[0]):
                self._notes.means[copy.outputs[0]] = rows
        self.kept |= dict.fromkeys(stages)
        graph = self._finished(Graph(inputs, [own.get(x, x) for x in arrays], origins))
        self._live.update(graph.sizes)
        return [Line(graph, names)]


class _Outside:
    def __init__(self, test: Callable[[Array], bool]) -> None:
        self._test = test

    def __contains__(self, array: Any) -> bool:
        return self._test(array)


def _refuse_escapes(body: Body, around: set[Any]) -> None:
    """Each array and local size must come from an earlier step of its body, or from around it."""
    known = around | set(body.params)
    used: list[Any]
    made: list[Any]
    for step in (*body.steps, None):
        if isinstance(step, Line):
            used, made = [*step.graph.inputs, *step.graph.sizes], [*step.writes]
        elif isinstance(step, Region):
            used, made = [*filter(None, step.inits), *sizes_in(step.expressions)], [*step.outputs]
            for inner in step.bodies:
                _refuse_escapes(inner, known | {step.index} if isinstance(step, Loop) else known)
        elif step is None:
            used, made = [*body.results], []
        else:
            used = [*control.arrays_of(step), *sizes_in(control.expressions_of(step))]
            made = [control.size_bound_by(step)]
        if any(x not in known for x in used if isinstance(x, Buffer | LocalSize)):
            raise ComputeError(
                "a value from inside a loop or a branch is used after it, or one from another "
                "trace. Give it as one of the results of the body, and store it nowhere else."
            )
        known.update(made)
