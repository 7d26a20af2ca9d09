"""Turns a compiled module into a callable."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

from tensorsched.codegen.module import Module
from tensorsched.errors import Error
from tensorsched.runtime.entry import HostArray, make_plan, make_sized_plan
from tensorsched.runtime.fallback import callable_for
from tensorsched.runtime.kernel import Kernel, signature_of
from tensorsched.runtime.linker import Library
from tensorsched.runtime.weights import prepared
from tensorsched.target import Target, resolve_target


def load(
    module: Module,
    constants: Sequence[HostArray],
    target: Target,
    *,
    single: bool,
    source: Callable[[str], str],
) -> Kernel:
    """A kernel that runs `module`. With `single`, its one output stands outside a tuple."""
    signature = signature_of(module.inputs, module.outputs, target.name)
    if target.gpu and target.gpu.simulated:
        from tensorsched.runtime.simulator import SimulatedKernel

        return SimulatedKernel(module, constants, single, source, signature)
    if target.gpu:
        from tensorsched.runtime.cuda import GpuKernel

        return GpuKernel(module, constants, target, single, source, signature)
    if target.runs_here:
        call = _entry(module, constants, target.threads_here, single)
    else:
        call = functools.partial(_refuse_target, target)
    return Kernel(call, source, signature)


def libraries_of(module: Module) -> list[Library]:
    """The code of each of the module's parts, and last its own, which has the inlined parts'."""
    if not module.calls:
        return [Library(module.code, module.entries)]
    parts = module.calls.parts
    apart = {n: Library(x.code, x.entries) for n, x in enumerate(parts) if not x.is_inlined}
    imports = {f"part{n}.{x}": apart[n].address(x) for n in apart for x in parts[n].entries}
    own = Library(module.code, [x for x in module.entries if x != "ts_setup"], imports)
    return [*(apart.get(n, own) for n in range(len(parts))), own]


def _entry(
    module: Module, constants: Sequence[HostArray], threads: int, single: bool
) -> Callable[..., Any]:
    libraries = libraries_of(module)
    held = prepared(module, constants, libraries, threads)
    buffers = [None if array is None else array.ctypes.data for array in held]
    run = libraries[-1].address("ts_run")
    if module.sizes:
        sizing = libraries[-1].address("ts_sizes")
        plan = make_sized_plan(module, run, sizing, buffers, threads, single=single)
    else:
        plan = make_plan(module, run, buffers, threads, single=single)
    return callable_for(plan, module, keep=(libraries, held))


def _refuse_target(target: Target, /, *inputs: object, **options: object) -> NoReturn:
    host = resolve_target("cpu")
    missing = ", ".join(sorted(target.features - host.features))
    reason = f"lacks {missing}" if host.arch == target.arch else f"is {host.arch}"
    raise Error(
        f"this kernel is built for {target.name} and cannot run on this machine, which {reason}. "
        'Build it with target="cpu".'
    )
