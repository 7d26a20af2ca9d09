"""A model's call, taken apart into kernels that can be run and timed one at a time."""

import functools
import sys
import time
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from autotune.inputs import Values
from tensorsched.builder import Trace, build
from tensorsched.frontends.jit import Jitted
from tensorsched.graph.compiled import Compiled, Part
from tensorsched.graph.kernels import FusedKernel
from tensorsched.language.definition import Array, Computation
from tensorsched.language.tensor import Tensor
from tensorsched.runtime import stepper
from tensorsched.target import Target


class Call(NamedTuple):
    """A graph that a model runs, and the arrays that it gets."""

    jitted: Jitted
    compiled: Compiled
    arrays: list[Any]


@dataclass(frozen=True)
class Step:
    """`arguments` are the values that reach this kernel, or an equal one before it."""

    kernel: FusedKernel
    key: Hashable
    computation: Computation
    arguments: list[Values] | None
    device: str
    target: Target
    run: Callable[[], object]


def calls_of(model: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> list[Call]:
    if isinstance(model, Jitted):
        return [Call(model, *model._prepared(args, kwargs))]
    if not ("torch" in sys.modules and hasattr(model, "_torchdynamo_orig_callable")):
        raise TypeError(
            "expected a model from ts.from_onnx or torch.compile, or a function under @ts.jit, "
            f"got {type(model).__name__}"
        )
    from tensorsched.frontends import torch

    found = torch.calls_of(model, args, kwargs)
    return [Call(jitted, *jitted._prepared(arrays, {})) for jitted, arrays in found]


def steps_of(calls: Sequence[Call], traces: Mapping[Hashable, Trace] | None = None) -> list[Step]:
    """`traces` stand in for the records of the processor's kernels that have those keys."""
    steps: list[Step] = []
    for _, compiled, arrays in calls:
        values: dict[Array, Values] = dict(zip(compiled._graph.inputs, arrays, strict=True))
        for part in compiled._parts:
            inputs = [values[array] for array in part.segment.reads]
            steps += _apart(part, inputs) if part.target.gpu else _in_place(part, inputs, traces)
            if part is not compiled._parts[-1]:
                values |= zip(part.segment.writes, part.loaded()(*inputs), strict=True)
    return steps


def runs_here(calls: Sequence[Call]) -> bool:
    return all(part.target.runs_here for call in calls for part in call.compiled._parts)


def outlines_of(calls: Sequence[Call]) -> list[Step]:
    """Steps that cannot be run and have no arguments, for a chip that is elsewhere."""
    return [
        _step(part, kernel, kernel.declared({})[0], None, lambda: None)
        for call in calls
        for part in call.compiled._parts
        for kernel in part.kernels_of_a_call
    ]


def _in_place(
    part: Part, inputs: list[Values], traces: Mapping[Hashable, Trace] | None
) -> list[Step]:
    module = part.linked().module(traces) if traces else part.module
    natives = stepper.steps_of(module, part.constants, inputs, part.target.threads_here)
    steps, arguments = [], dict[Hashable, list[Values]]()
    for kernel, native in zip(part.kernels_of_a_call, natives, strict=True):
        computation, _ = kernel.declared({})
        if (key := kernel.key(computation)) not in arguments:
            arguments[key] = [array.copy() for array in native.inputs]
        native.run()
        steps.append(_step(part, kernel, computation, arguments[key], native.run))
    return steps


def _apart(part: Part, inputs: list[Values]) -> list[Step]:
    """Each kernel is built alone, and gets what those before it gave."""
    values = dict(zip(part.graph.inputs, inputs, strict=True))
    values |= zip(part.graph.constants, part.constants, strict=True)
    steps, called = [], set(part.kernels_of_a_call)
    for kernel in part.kernels:
        computation, arrays = kernel.declared(values)
        built = build(*tensors_of(computation), target=part.target.name, log=part.log)
        arguments = [values[array] for array in arrays[: len(computation.inputs)]]
        results = built(*arguments)
        values |= zip(kernel.outputs, results, strict=True)
        if kernel in called:
            run = functools.partial(built, *arguments, out=results)
            steps.append(_step(part, kernel, computation, arguments, run))
    return steps


def _step(
    part: Part,
    kernel: FusedKernel,
    computation: Computation,
    arguments: list[Values] | None,
    run: Callable[[], object],
) -> Step:
    device = part.segment.device.spec.to_string()
    return Step(kernel, kernel.key(computation), computation, arguments, device, part.target, run)


def tensors_of(computation: Computation) -> tuple[list[Tensor], list[Tensor]]:
    return [*map(Tensor, computation.inputs)], [*map(Tensor, computation.outputs)]


def one_round(steps: Sequence[Step]) -> list[float]:
    """In turn, so that each finds the caches as the one before has left them."""
    times = []
    for step in steps:
        start = time.perf_counter()
        step.run()
        times.append(time.perf_counter() - start)
    return times
