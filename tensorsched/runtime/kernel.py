"""Turns a compiled module into a callable."""

import functools
import os
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NoReturn

from tensorsched.codegen.module import Module, Parameter
from tensorsched.errors import Error
from tensorsched.ir.printer import quote
from tensorsched.runtime.entry import HostArray, make_plan
from tensorsched.runtime.fallback import callable_for
from tensorsched.runtime.linker import Library
from tensorsched.runtime.mapped import MappedFile, files_of
from tensorsched.runtime.weights import prepared
from tensorsched.target import Target, resolve_target

if TYPE_CHECKING:
    from tensorsched.codegen.emit import Emitted


class Kernel:
    """A compiled computation. `kernel(*inputs, out=None)` gives an array, or a tuple of them."""

    # With `__call__` in a slot, a call goes straight to the native entry, with no Python frame.
    __slots__ = ("__call__", "__weakref__", "_export", "_signature", "_source")

    def __init__(
        self, call: Callable[..., Any], source: Callable[[str], str], signature: str
    ) -> None:
        self.__call__: Callable[..., Any] = call
        self._source = source
        self._signature = signature
        self._export: Callable[[str | os.PathLike[str], str], None] = _refuse_export

    def source(self, kind: str) -> str:
        """The kernel's code as "loops", "llvm" or "asm", which for a GPU is also called "ptx"."""
        return self._source(kind)

    def export(self, folder: str | os.PathLike[str], *, name: str = "kernel") -> None:
        """Write what `ts.load` opens and a C program links. `name` starts each file and symbol."""
        self._export(folder, name)

    def __repr__(self) -> str:
        return f"<Kernel {self._signature}>"


def load(
    module: Module,
    constants: Sequence[HostArray],
    target: Target,
    *,
    single: bool,
    source: Callable[[str], str],
    emitted: "Callable[[], Emitted] | None" = None,
) -> Kernel:
    """A kernel that runs `module`. With `single`, its one output stands outside a tuple.

    It can be exported if `emitted` gives its code again.
    """
    kernel = _loaded(module, constants, target, single, source)
    if emitted:
        kernel._export = functools.partial(_export, emitted, constants, target, single)
    return kernel


def _export(
    emitted: "Callable[[], Emitted]",
    constants: Sequence[HostArray],
    target: Target,
    single: bool,
    folder: str | os.PathLike[str],
    name: str,
) -> None:
    from tensorsched.runtime.export import export

    export(folder, name, emitted(), constants, target, single)


def _refuse_export(folder: object, name: str) -> NoReturn:
    raise Error("this kernel was loaded, and has no source to export. Copy its folder instead.")


def _loaded(
    module: Module,
    constants: Sequence[HostArray],
    target: Target,
    single: bool,
    source: Callable[[str], str],
) -> Kernel:
    signature = signature_of(module, target.name)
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


def _entry(
    module: Module, constants: Sequence[HostArray], threads: int, single: bool
) -> Callable[..., Any]:
    parts = module.calls.parts if module.calls else (module,)
    libraries = [Library(each.code, each.entries) for each in parts]
    held = prepared(module, constants, libraries, threads)
    if module.calls:
        imports = {f"part{n}.ts_run": each.address("ts_run") for n, each in enumerate(libraries)}
        libraries.append(Library(module.code, ["ts_run"], imports))
    buffers = [None if array is None else array.ctypes.data for array in held]
    run = make_plan(module, libraries[-1].address("ts_run"), buffers, threads, single=single)
    return _checking(files_of(held), callable_for(run, module, keep=(libraries, held)))


def _checking(files: Sequence[MappedFile], call: Callable[..., Any]) -> Callable[..., Any]:
    def checked(*inputs: object, **options: object) -> Any:
        for file in files:
            file.check()
        return call(*inputs, **options)

    return checked if files else call


def _refuse_target(target: Target, /, *inputs: object, **options: object) -> NoReturn:
    host = resolve_target("cpu")
    missing = ", ".join(sorted(target.features - host.features))
    reason = f"lacks {missing}" if host.arch == target.arch else f"is {host.arch}"
    raise Error(
        f"this kernel is built for {target.name} and cannot run on this machine, which {reason}. "
        'Build it with target="cpu".'
    )


def signature_of(module: Module, chip: str) -> str:
    return f"({_listed(module.inputs)}) -> ({_listed(module.outputs)}) for {chip}"


def _listed(parameters: Sequence[Parameter]) -> str:
    return ", ".join(f"{quote(each.name)}: {each.dtype}{list(each.shape)}" for each in parameters)
