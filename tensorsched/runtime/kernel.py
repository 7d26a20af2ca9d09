"""Turns a compiled module into a callable."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import numpy as np

from tensorsched.codegen.module import Module, Parameter
from tensorsched.errors import Error
from tensorsched.ir.printer import quote
from tensorsched.ir.types import ELEMENT_TYPES
from tensorsched.runtime.entry import Array, bind, make_plan, new_array
from tensorsched.runtime.fallback import Fallback, refuse
from tensorsched.runtime.linker import Library
from tensorsched.target import Target, resolve_target

_INDEX_BITS = 48


class Kernel:
    """A compiled computation. `kernel(*inputs, out=None)` gives an array, or a tuple of them."""

    # With `__call__` in a slot, a call goes straight to the native entry, with no Python frame.
    __slots__ = ("__call__", "__weakref__", "_signature", "_source")

    def __init__(
        self, call: Callable[..., Any], source: Callable[[str], str], signature: str
    ) -> None:
        self.__call__: Callable[..., Any] = call
        self._source = source
        self._signature = signature

    def source(self, kind: str) -> str:
        """The kernel's code as "loops", "llvm" or "asm", which for a GPU is also called "ptx"."""
        return self._source(kind)

    def __repr__(self) -> str:
        return f"<Kernel {self._signature}>"


def load(
    module: Module,
    constants: Sequence[Array],
    target: Target,
    *,
    single: bool,
    source: Callable[[str], str],
) -> Kernel:
    """A kernel that runs `module`. With `single`, its one output stands outside a tuple."""
    signature = f"({_describe(module.inputs)}) -> ({_describe(module.outputs)}) for {target.name}"
    if target.gpu and target.gpu.simulated:
        from tensorsched.runtime.simulator import SimulatedKernel

        return SimulatedKernel(module, constants, single, source, signature)
    if target.gpu:
        from tensorsched.runtime.cuda import GpuKernel

        return GpuKernel(module, constants, target, single, source, signature)
    if target.runs_here:
        call = _entry(module, constants, target.threads, single)
    else:
        call = functools.partial(_refuse_target, target)
    return Kernel(call, source, signature)


def _entry(
    module: Module, constants: Sequence[Array], threads: int, single: bool
) -> Callable[..., Any]:
    library = Library(module.code, ["ts_run", "ts_setup"] if module.derived else ["ts_run"])
    held = [_aligned(*pair) for pair in zip(module.constants, constants, strict=True)]
    held += map(new_array, module.derived)
    passed = len(module.inputs) + len(module.outputs)
    plan = functools.partial(
        make_plan,
        buffers=[*[None] * passed, *(array.ctypes.data for array in held)],
        arena_bytes=module.arena_bytes + threads * module.thread_bytes,
        threads=threads,
    )
    entry = functools.partial(
        bind, raise_fault=functools.partial(raise_fault, module.faults), keep=(library, held)
    )
    if module.derived:
        entry(plan(library.address("ts_setup"), (), (), single=False), fallback=refuse)()
    run = plan(library.address("ts_run"), module.inputs, module.outputs, single=single)
    # Two entries, since one that its own fallback called would be a cycle and be freed late.
    fallback = Fallback(entry(run, fallback=refuse), module.inputs, module.outputs, single)
    return entry(run, fallback=fallback)


def _aligned(parameter: Parameter, array: Array) -> Array:
    if (array.shape, array.dtype) != (parameter.shape, ELEMENT_TYPES[parameter.dtype].numpy):
        raise ValueError(
            f"a constant must be {_describe([parameter])}, got {array.dtype}{list(array.shape)}"
        )
    if array.flags.c_contiguous and array.ctypes.data % 64 == 0:
        return array
    copy = new_array(parameter)
    np.copyto(copy, array)
    return copy


def raise_fault(faults: Sequence[str], word: int) -> NoReturn:
    number, index = divmod(word, 1 << _INDEX_BITS)
    if index >> (_INDEX_BITS - 1):
        index -= 1 << _INDEX_BITS
    raise IndexError(f"index {index} {faults[number - 1]}")


def _refuse_target(target: Target, /, *inputs: object, **options: object) -> NoReturn:
    host = resolve_target("cpu")
    missing = ", ".join(sorted(target.features - host.features))
    reason = f"lacks {missing}" if host.arch == target.arch else f"is {host.arch}"
    raise Error(
        f"this kernel is built for {target.name} and cannot run on this machine, which {reason}. "
        'Build it with target="cpu".'
    )


def _describe(parameters: Sequence[Parameter]) -> str:
    return ", ".join(f"{quote(each.name)}: {each.dtype}{list(each.shape)}" for each in parameters)
