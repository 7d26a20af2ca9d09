"""Callables on the native entry. The arguments that it passes on are converted, or refused."""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NoReturn

import numpy as np

from tensorsched.codegen.module import Module, Parameter
from tensorsched.ir.expr import Buffer
from tensorsched.ir.printer import quote
from tensorsched.ir.types import ELEMENT_TYPES
from tensorsched.language.arguments import input_arrays, output_targets
from tensorsched.runtime.dlpack import as_bfloat16
from tensorsched.runtime.entry import HostArray, Plan, bind, make_plan, new_array, raise_fault
from tensorsched.runtime.sizing import for_arguments


class Fallback:
    """Calls `direct`, a native entry, with plain arrays that stand for any other arguments."""

    def __init__(
        self,
        direct: Callable[..., Any],
        inputs: Sequence[Parameter],
        outputs: Sequence[Parameter],
        single: bool,
    ) -> None:
        self._direct, self._single, self._parameters = direct, single, outputs
        self._inputs, self._outputs = buffers_of(inputs), buffers_of(outputs)

    def __call__(self, /, *given: object, out: Any = None, **others: object) -> Any:
        refuse_names(others)
        arrays = [
            array if _is_plain(array) else array.astype(array.dtype.newbyteorder("="), order="C")
            for array in input_arrays(self._inputs, [*map(as_bfloat16, given)])
        ]
        if out is None:
            return self._direct(*arrays)
        results = tuple(out) if isinstance(out, tuple | list) else (out,)
        targets = output_targets(self._outputs, [*map(as_bfloat16, results)])
        check_apart(self._outputs, targets)
        written = []
        for parameter, target in zip(self._parameters, targets, strict=True):
            overlaps = any(np.may_share_memory(target, array) for array in arrays)
            written.append(target if _is_plain(target) and not overlaps else new_array(parameter))
        self._direct(*arrays, out=written[0] if self._single else written)
        for target, result in zip(targets, written, strict=True):
            if result is not target:
                np.copyto(target, result)
        return results[0] if self._single else results


def callable_for(plan: Plan, module: Module, *, keep: object) -> Callable[..., Any]:
    """A native entry that runs `plan`, and has any arguments that it cannot take converted."""
    entry = functools.partial(
        bind, plan, raise_fault=functools.partial(raise_fault, module.faults), keep=keep
    )
    # Two entries, since one that its own fallback called would be a cycle and be freed late.
    direct = entry(fallback=refuse)
    if not module.sizes:
        return entry(fallback=Fallback(direct, module.inputs, module.outputs, bool(plan.single)))

    def at_their_sizes(*given: object, **options: Any) -> Any:
        fixed = for_arguments(module, plan.sizing, given)
        return Fallback(direct, fixed.inputs, fixed.outputs, bool(plan.single))(*given, **options)

    return entry(fallback=at_their_sizes)


def bound(
    module: Module, function: int, buffers: Sequence[int | None], threads: int, keep: object = None
) -> Callable[[], object]:
    """One of `module`'s entries, with all its buffers at these addresses."""
    closed = dataclasses.replace(module, inputs=(), outputs=(), donors=())
    plan = make_plan(closed, function, buffers, threads, single=False)
    fault = functools.partial(raise_fault, module.faults)
    return bind(plan, fallback=refuse, raise_fault=fault, keep=keep)


def refuse_names(others: Mapping[str, object]) -> None:
    if others:
        raise TypeError(
            f"a kernel takes its inputs by position and only `out` by name, got {min(others)!r}"
        )


def refuse(*given: object, out: object = None) -> NoReturn:
    """The fallback of an entry whose arguments have been checked already."""
    raise ValueError("an argument's shape, type or flags changed during the call")


def buffers_of(parameters: Sequence[Parameter]) -> list[Buffer]:
    return [Buffer(each.name, each.shape, ELEMENT_TYPES[each.dtype]) for each in parameters]


def check_apart(outputs: Sequence[Buffer], targets: Sequence[HostArray]) -> None:
    """Refuses what no temporary can put right: two results that must share one place."""
    named = [(quote(each.name), target) for each, target in zip(outputs, targets, strict=True)]
    for name, target in named:
        steps = zip(target.shape, target.strides, strict=True)
        if target.size and any(extent > 1 and stride == 0 for extent, stride in steps):
            raise ValueError(f"out ({name}) must have a place for each element, got a broadcast")
    for (name, target), (other_name, other) in itertools.combinations(named, 2):
        if np.shares_memory(target, other):
            raise ValueError(f"out ({name}) and out ({other_name}) must not overlap, but they do")


def _is_plain(array: HostArray) -> bool:
    flags = array.flags
    return flags.c_contiguous and flags.aligned and array.dtype.isnative
