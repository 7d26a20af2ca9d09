"""What a tuner may ask of a jitted function, a model or a compiled graph. This is not public.

It can list the graphs that a call runs, take them apart into kernels that run one at a time, try
other schedules for those, and point a model at another log. Nothing outside `tensorsched` should
read those objects' private fields. These are functions and not methods, so that the objects that
users hold get no new attributes.
"""

import contextlib
import functools
import sys
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from tensorsched import records
from tensorsched.builder import Trace, build, first_that_fits
from tensorsched.codegen.module import Module
from tensorsched.errors import RAISABLE
from tensorsched.frontends.generalization import Reach
from tensorsched.frontends.jit import Jitted
from tensorsched.frontends.numpy.tracing import tracing
from tensorsched.frontends.trees import Examples
from tensorsched.graph.choices import Choices, has_choices, key_of
from tensorsched.graph.compiled import Compiled, Part, recorded_choices
from tensorsched.graph.flow import Flow
from tensorsched.graph.ir import Graph
from tensorsched.graph.kernel_calls import MemoryPlan
from tensorsched.graph.kernel_sizes import with_own_sizes
from tensorsched.graph.kernels import FusedKernel
from tensorsched.graph.link import is_small
from tensorsched.ir.expr import SizeVar
from tensorsched.ir.extents import as_extent, evaluated, sizes_in
from tensorsched.language.arguments import size_sources
from tensorsched.language.definition import Array, Computation
from tensorsched.language.elementwise import Values
from tensorsched.language.resizing import shapes_at, specialized
from tensorsched.language.tensor import Tensor
from tensorsched.runtime import stepper
from tensorsched.runtime.entry import HostArray
from tensorsched.schedule import Schedule
from tensorsched.target import Target

if TYPE_CHECKING:
    from tensorsched.frontends.onnx.model import Model


@dataclass(frozen=True, eq=False)
class GraphCall:
    """One call of a compiled graph that a model makes, with an array for each input.

    Where the caller gave a placeholder, that is in `arrays`, and the call cannot run as it is.
    """

    function: Jitted
    graph: Compiled
    arrays: list[Any]

    @property
    def computation(self) -> Computation:
        """The whole graph."""
        return self.graph._graph

    @property
    def has_control_flow(self) -> bool:
        return isinstance(self.computation, Flow)

    @property
    def choices(self) -> Choices:
        return self.graph._choices

    @property
    def kernels(self) -> list[FusedKernel]:
        return [kernel for part in self.graph._parts for kernel in part.kernels]

    def run(self) -> tuple[Any, ...]:
        return self.graph._run(*self.arrays)

    def allows(self, sizes: Mapping[str, int]) -> bool:
        """Whether the graph is right at these sizes. Its trace may have put limits on them."""
        return self._reach.includes(shapes_at(self.computation.inputs, sizes))

    @property
    def is_served(self) -> bool:
        """Whether the graph is right for the shapes of `arrays`."""
        return self._reach.includes([array.shape for array in self.arrays])

    @property
    def _reach(self) -> Reach:
        return Reach(self.graph._graph, self.graph._guard)


@dataclass(frozen=True)
class BoundKernel:
    """A kernel of a model, bound to its buffers so that `run` calls it alone.

    `arguments` are the values that reach it, or that reach the first kernel with the same `key`.
    `sizes` has the value in this call of each size of `computation`. `repeats` is about how often
    the loops around it run it. `schedule` gives the one that the model's log or the rules have.
    """

    kernel: FusedKernel
    key: Hashable
    computation: Computation
    arguments: list[Values] | None
    device: str
    target: Target
    run: Callable[[], object]
    schedule: Callable[[], Schedule]
    sizes: Mapping[str, int] = field(default_factory=dict)
    repeats: int = 1


class Structure(NamedTuple):
    """A graph whose layouts and fusion can be searched, its key, and what a log has for it."""

    traced: Graph
    key: str
    target: Target
    recorded: Choices


def structure_of(call: GraphCall, log: records.Log) -> Structure | None:
    """None unless the call is one straight line of fixed shapes on a CPU, and writes no input."""
    graph, (part, *others) = call.graph, call.graph._parts
    traced, options = graph._traced, graph._options
    is_plain = not (others or part.target.gpu or part._changed or options.debug)
    if is_plain and isinstance(traced, Graph) and has_choices(traced) and has_choices(graph._graph):
        recorded = recorded_choices(traced, options._replace(log=log))
        return Structure(traced, key_of(traced, options.passes), part.target, recorded)
    return None


def with_choices(call: GraphCall, choices: Choices) -> GraphCall:
    """The same call of another graph, which the model itself does not come to use."""
    with tracing():  # A user's pass may use NumPy's functions on tensors too.
        graph = Compiled(call.graph._traced, call.graph._options, choices=choices)
    return replace(call, graph=graph)


def calls_of(
    model: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]
) -> list[GraphCall]:
    """The graphs that `model(*args, **kwargs)` runs. A PyTorch model is called to find them."""
    if isinstance(model, Jitted):
        return [GraphCall(model, *model._prepared(args, kwargs))]
    if not ("torch" in sys.modules and hasattr(model, "_torchdynamo_orig_callable")):
        raise TypeError(
            "expected a model from ts.from_onnx or torch.compile, or a function under @ts.jit, "
            f"got {type(model).__name__}"
        )
    from tensorsched.frontends import torch

    found = torch.calls_of(model, args, kwargs)
    return [GraphCall(jitted, *jitted._prepared(arrays, {})) for jitted, arrays in found]


def bound_kernels(
    calls: Sequence[GraphCall], traces: Mapping[Hashable, Trace] | None = None
) -> list[BoundKernel]:
    """Run the calls once, and give their kernels in order.

    CPU kernels whose keys are in `traces` use those schedules in place of their records.
    """
    bound: list[BoundKernel] = []
    for call in calls:
        compiled = call.graph
        values: dict[Array, Values] = dict(zip(compiled._graph.inputs, call.arrays, strict=True))
        for part in compiled._parts:
            inputs = [values[array] for array in part.segment.reads]
            if part.target.gpu:
                bound += _built_separately(part, part.arguments(inputs))
            elif call.has_control_flow:
                bound += _on_made_up_values(part, inputs)
            else:
                bound += _from_module(part, inputs, traces)
            if part is not compiled._parts[-1]:
                values |= zip(part.segment.writes, part.loaded()(*inputs), strict=True)
    return bound


def runs_here(calls: Sequence[GraphCall]) -> bool:
    """Whether this machine can run all of the calls' code."""
    return all(part.target.runs_here for call in calls for part in call.graph._parts)


def unrunnable_kernels(calls: Sequence[GraphCall]) -> list[BoundKernel]:
    """The kernels alone, as for a chip that is elsewhere: with no arguments, and an idle `run`."""
    return [
        _bound(part, kernel, _sizes_of(part, call.arrays), lambda: None)
        for call in calls
        for part in call.graph._parts
        for kernel in part.kernels_of_a_call
    ]


def computations_of(graph: Compiled) -> list[Computation]:
    """Each kernel that a call runs, in order, as the computation under which it is tuned."""
    kernels = [kernel for part in graph._parts for kernel in part.kernels_of_a_call]
    return [with_own_sizes(kernel.declared({})[0])[0] for kernel in kernels]


def arena_bytes(call: GraphCall) -> int:
    """The memory that the call needs beyond its arguments and results."""
    if not call.computation.sizes:
        return call.graph.arena_bytes
    (part,) = call.graph._parts
    module = stepper.for_call(part.module, call.arrays)
    return module.scratch_bytes(part.target.threads_here)


def general_call(
    model: Jitted, stand_ins: Sequence[Any], arguments: Sequence[Any]
) -> tuple[GraphCall, Callable[[], Any]]:
    """The graph for `stand_ins`, called with `arguments`, and a function that makes the call."""
    entry = model._exact_entry(model._signature(stand_ins, {}, given := Examples(), True))
    real = (x for x, other in zip(arguments, stand_ins, strict=True) if isinstance(other, Tensor))
    arrays = [next(real) if isinstance(each, Tensor) else each for each in given]
    return GraphCall(model, entry.compiled, arrays), lambda: entry.call(*arrays)


def take_records_from(function: Jitted, log: records.Log) -> None:
    """From now on, let the function compile with the records in `log`."""
    function._take_records_from(log)


def specialized_inputs(model: "Model") -> frozenset[str]:
    """The inputs of an ONNX model whose values, and not just shapes, decide what is compiled."""
    return model._fixed


def _sizes_of(part: Part, inputs: Sequence[Values]) -> dict[SizeVar, int]:
    """The graph's sizes in a call with these inputs. Only a graph of one part has any."""
    sources = size_sources(part.graph.inputs, part.graph.distinct_sizes)
    values = {x.name: inputs[x.argument].shape[x.axis] for x in sources}
    return {size: values[size.name] for size in part.graph.sizes}


def _with_offsets(part: Part, module: Module, sizes: Mapping[SizeVar, int]) -> Module:
    """The graph's module, with the places that its temporaries have at these sizes."""
    assert module.calls
    sequence = part.linked().sequence(module.calls.parts)
    starts, _ = sequence.placement
    offsets = tuple(evaluated(starts.get(x, 0), sizes) for x in sequence.program.temporaries)
    return replace(module, calls=replace(module.calls, offsets=offsets))


def _from_module(
    part: Part, inputs: list[Values], traces: Mapping[Hashable, Trace] | None
) -> list[BoundKernel]:
    module = part.linked().module(traces) if traces else part.module
    if sizes := _sizes_of(part, inputs):
        module = _with_offsets(part, stepper.for_call(module, inputs), sizes)
    kernels = [_bound(part, kernel, sizes, lambda: None) for kernel in part.kernels_of_a_call]
    own_sizes = [[*each.sizes.values()] for each in kernels]
    steps = stepper.steps_of(module, part.constants, inputs, part.target.threads_here, own_sizes)
    bound, arguments = [], dict[Hashable, list[HostArray]]()
    for kernel, step in zip(kernels, steps, strict=True):
        if kernel.key not in arguments:
            arguments[kernel.key] = [array.copy() for array in step.inputs]
        step.run()
        bound.append(replace(kernel, arguments=arguments[kernel.key], run=step.run))
    return bound


def _on_made_up_values(part: Part, inputs: list[Values]) -> list[BoundKernel]:
    """A flow cannot be stepped through. So each kernel is built alone, and gets arrays of ones or
    zeros, with the typical value of each local size."""
    sizes, bound = _sizes_of(part, inputs), []
    for kernel, repeats in MemoryPlan(part.graph, part.kernels).repeats(sizes).items():
        each = _bound(part, kernel, sizes, lambda: None)
        own = each.computation
        built = specialized(own, each.sizes) if own.sizes else own
        given = [*map(Tensor, built.inputs)], [*map(Tensor, built.outputs)]
        arguments = [np.full(x.shape, x.dtype.is_float, x.dtype.numpy) for x in built.inputs]
        run = functools.partial(
            _run_anyway, build(*given, target=part.target.name, log=part.log), arguments
        )
        # A small kernel is inlined, so the time of a call says nothing about it.
        bound.append(replace(each, run=run, repeats=1 if is_small(own) else repeats))
    return bound


def _run_anyway(kernel: Callable[..., object], arguments: Sequence[Values]) -> None:
    """Made-up values may fail the program's own checks."""
    with contextlib.suppress(*RAISABLE.values()):
        kernel(*arguments)


def _built_separately(part: Part, inputs: Sequence[Values]) -> list[BoundKernel]:
    """For a GPU, each kernel is built alone and is given the results of those before it."""
    values = dict(zip(part.graph.inputs, inputs, strict=True))
    values |= zip(part.graph.constants, part.constants, strict=True)
    bound, called = [], set(part.kernels_of_a_call)
    for kernel in part.kernels:
        computation, arrays = kernel.declared(values)
        placeholders, outputs = (
            [*map(Tensor, computation.inputs)],
            [*map(Tensor, computation.outputs)],
        )
        built = build(placeholders, outputs, target=part.target.name, log=part.log)
        arguments = [values[array] for array in arrays[: len(computation.inputs)]]
        results = built(*arguments)
        values |= zip(kernel.outputs, results, strict=True)
        if kernel in called:
            run = functools.partial(built, *arguments, out=results)
            bound.append(
                replace(_bound(part, kernel, {}, run), computation=computation, arguments=arguments)
            )
    return bound


def _bound(
    part: Part, kernel: FusedKernel, sizes: Mapping[SizeVar, int], run: Callable[[], object]
) -> BoundKernel:
    """With no arguments yet. `sizes` are the graph's."""
    computation, meanings = with_own_sizes(kernel.declared({})[0])
    pairs = zip(computation.distinct_sizes, meanings, strict=True)
    sizes = {x: x.typical or x.lo for x in sizes_in(meanings)} | dict(sizes)
    own = {size.name: evaluated(as_extent(meaning), sizes) for size, meaning in pairs}
    device = part.segment.device.spec.to_string()
    key = kernel.key(computation)

    def schedule() -> Schedule:
        return first_that_fits(computation, part.target, part.log, lambda trace, plan: plan())

    return BoundKernel(kernel, key, computation, None, device, part.target, run, schedule, own)
