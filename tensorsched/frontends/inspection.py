"""What a tuner may ask of a jitted function, a model or a compiled graph. This is not public.

It can list the graphs that a call runs, take them apart into kernels that run one at a time, try
other schedules for those, and point a model at another log. Nothing outside `tensorsched` should
read those objects' private fields. These are functions and not methods, so that the objects that
users hold get no new attributes.
"""

import functools
import sys
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from tensorsched import records
from tensorsched.builder import Trace, build
from tensorsched.frontends.jit import Jitted
from tensorsched.graph.compiled import Compiled, Part
from tensorsched.graph.kernels import FusedKernel
from tensorsched.language.definition import Array, Computation
from tensorsched.language.elementwise import Values
from tensorsched.language.tensor import Tensor
from tensorsched.runtime import stepper
from tensorsched.target import Target

if TYPE_CHECKING:
    from tensorsched.frontends.onnx.model import Model


@dataclass(frozen=True, eq=False)
class GraphCall:
    """One call of a compiled graph that a model makes, with an array for each input."""

    function: Jitted
    graph: Compiled
    arrays: list[Any]


@dataclass(frozen=True)
class BoundKernel:
    """A kernel of a model, bound to its buffers so that `run` calls it alone.

    `arguments` are the values that reach it, or that reach the first kernel with the same `key`.
    """

    kernel: FusedKernel
    key: Hashable
    computation: Computation
    arguments: list[Values] | None
    device: str
    target: Target
    run: Callable[[], object]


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
                bound += _built_separately(part, inputs)
            else:
                bound += _from_module(part, inputs, traces)
            if part is not compiled._parts[-1]:
                values |= zip(part.segment.writes, part.loaded()(*inputs), strict=True)
    return bound


def runs_here(calls: Sequence[GraphCall]) -> bool:
    """Whether this machine can run all of the calls' code."""
    return all(part.target.runs_here for call in calls for part in call.graph._parts)


def unrunnable_kernels(calls: Sequence[GraphCall]) -> list[BoundKernel]:
    """The kernels for a chip that is elsewhere. They have no arguments, and `run` does nothing."""
    return [
        _bound(part, kernel, kernel.declared({})[0], None, lambda: None)
        for call in calls
        for part in call.graph._parts
        for kernel in part.kernels_of_a_call
    ]


def computations_of(graph: Compiled) -> list[Computation]:
    """Each kernel that a call runs, in order, as the computation under which it is tuned."""
    return [kernel.declared({})[0] for part in graph._parts for kernel in part.kernels_of_a_call]


def take_records_from(function: Jitted, log: records.Log) -> None:
    """From now on, let the function compile with the records in `log`."""
    function._take_records_from(log)


def specialized_inputs(model: "Model") -> frozenset[str]:
    """The inputs of an ONNX model whose values, and not just shapes, decide what is compiled."""
    return model._fixed


def _from_module(
    part: Part, inputs: list[Values], traces: Mapping[Hashable, Trace] | None
) -> list[BoundKernel]:
    module = part.linked().module(traces) if traces else part.module
    native_calls = stepper.steps_of(module, part.constants, inputs, part.target.threads_here)
    bound, arguments = [], dict[Hashable, list[Values]]()
    for kernel, native in zip(part.kernels_of_a_call, native_calls, strict=True):
        computation, _ = kernel.declared({})
        if (key := kernel.key(computation)) not in arguments:
            arguments[key] = [array.copy() for array in native.inputs]
        native.run()
        bound.append(_bound(part, kernel, computation, arguments[key], native.run))
    return bound


def _built_separately(part: Part, inputs: list[Values]) -> list[BoundKernel]:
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
            bound.append(_bound(part, kernel, computation, arguments, run))
    return bound


def _bound(
    part: Part,
    kernel: FusedKernel,
    computation: Computation,
    arguments: list[Values] | None,
    run: Callable[[], object],
) -> BoundKernel:
    device = part.segment.device.spec.to_string()
    return BoundKernel(
        kernel, kernel.key(computation), computation, arguments, device, part.target, run
    )
