"""The Python side of entry.ll: describes a kernel to the native code and binds the two."""

import ctypes
import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from ctypes import POINTER, c_int64, c_void_p, py_object
from typing import Any, NoReturn

import numpy as np
from numpy.typing import NDArray

from tensorsched.codegen.module import Module, Parameter, answer_count
from tensorsched.codegen.native import compile_as_written
from tensorsched.errors import error_for
from tensorsched.forks import ProcessLock
from tensorsched.ir.stmt import FAULT_INDEX_BITS
from tensorsched.ir.types import ELEMENT_TYPES
from tensorsched.runtime.cache import cached_module
from tensorsched.runtime.linker import Library
from tensorsched.runtime.sources import HUGE_PAGE, LARGE_ARENA, entry_source, pool_source
from tensorsched.target import resolve_target

HostArray = NDArray[Any]
_LOADING = ProcessLock()


class Layout(ctypes.Structure):
    _fields_ = (
        ("dtype", py_object),
        ("ndim", c_int64),
        ("shape", POINTER(c_int64)),
        ("bytes", c_int64),
    )


class _Source(ctypes.Structure):
    _fields_ = (("argument", c_int64), ("axis", c_int64), ("least", c_int64), ("most", c_int64))


class Plan(ctypes.Structure):
    """All that the entry reads to run one function. It keeps its own tables alive."""

    _fields_ = (
        ("function", c_void_p),
        ("arena_bytes", c_int64),
        ("inputs", c_int64),
        ("outputs", c_int64),
        ("single", c_int64),
        ("buffer_count", c_int64),
        ("buffers", POINTER(c_void_p)),
        ("layouts", POINTER(Layout)),
        ("parallel_for", c_void_p),
        ("threads", c_int64),
        ("sizing", c_void_p),
        ("size_count", c_int64),
        ("sources", POINTER(_Source)),
        ("answer_count", c_int64),
        ("donors", POINTER(c_int64)),
    )


@dataclasses.dataclass(frozen=True)
class _Native:
    bind: Callable[[tuple[object, ...]], Callable[..., Any]]
    new_array: Callable[[Layout], HostArray]
    fingerprint: Callable[[tuple[object, ...]], bytes | None]
    parallel_for: int


def make_plan(
    module: Module, function: int, buffers: Sequence[int | None], threads: int, *, single: bool
) -> Plan:
    """For one of `module`'s entries. Each call's arguments replace the first of `buffers`."""
    inputs, outputs, arena_bytes = module.inputs, module.outputs, module.scratch_bytes(threads)
    layouts = [_layout(parameter) for parameter in (*inputs, *outputs)]
    if arena_bytes >= LARGE_ARENA:
        arena_bytes += -arena_bytes % HUGE_PAGE
    return Plan(
        function=function,
        arena_bytes=min(arena_bytes, 1 << 62),
        inputs=len(inputs),
        outputs=len(outputs),
        single=single,
        buffer_count=len(buffers),
        buffers=(c_void_p * len(buffers))(*buffers),
        layouts=(Layout * len(layouts))(*layouts),
        parallel_for=_native().parallel_for,
        threads=threads,
        donors=(c_int64 * len(outputs))(*(module.donors or [-1] * len(outputs))),
    )


def make_sized_plan(
    module: Module,
    run: int,
    sizing: int,
    buffers: Sequence[int | None],
    threads: int,
    *,
    single: bool,
) -> Plan:
    """From `ts_run` and `ts_sizes`. Each call makes a plan for its own sizes from this one."""
    passed = [
        [dataclasses.replace(each, shape=(1,) * len(each.shape)) for each in parameters]
        for parameters in (module.inputs, module.outputs)
    ]
    general = dataclasses.replace(module, inputs=tuple(passed[0]), outputs=tuple(passed[1]))
    plan = make_plan(general, run, [*buffers, None], threads, single=single)
    sources = [_Source(x.argument, x.axis, x.least, x.most) for x in module.sizes]
    plan.sizing, plan.answer_count = sizing, answer_count(module)
    plan.size_count, plan.sources = len(sources), (_Source * len(sources))(*sources)
    return plan


def bind(
    plan: Plan,
    *,
    fallback: Callable[..., Any],
    raise_fault: Callable[[int], None],
    keep: object,
) -> Callable[..., Any]:
    """A built-in function that runs `plan`, or gives `fallback` the arguments it cannot take."""
    return _native().bind((ctypes.addressof(plan), fallback, raise_fault, plan, keep))


def raise_fault(faults: Sequence[str], word: int) -> NoReturn:
    number, index = divmod(word, 1 << FAULT_INDEX_BITS)
    if index >> (FAULT_INDEX_BITS - 1):
        index -= 1 << FAULT_INDEX_BITS
    raise error_for(faults[number - 1], index)


def new_array(parameter: Parameter) -> HostArray:
    """An unfilled array that is aligned to 64 bytes, and on huge pages if it is large."""
    return _native().new_array(_layout(parameter))


def fingerprint(items: tuple[object, ...]) -> bytes | None:
    """The extents of plain arrays and the identities of their dtypes. None for any other items."""
    return _native().fingerprint(items)


def _layout(parameter: Parameter) -> Layout:
    dtype, shape = ELEMENT_TYPES[parameter.dtype].numpy, parameter.shape
    extents = (c_int64 * len(shape))(*shape)
    return Layout(dtype, len(shape), extents, math.prod(shape) * dtype.itemsize)


@functools.cache
def _native() -> _Native:
    with _LOADING.held():  # Threads that race here must agree on one pool.
        return _load_native()


@functools.cache
def _load_native() -> _Native:
    host = dataclasses.replace(resolve_target("cpu"), threads=1)
    source = pool_source(host.arch) + entry_source()
    # Optimising this code would add 0.12 s to a first build, and save a call some nanoseconds.
    module = cached_module(
        f"{host!r}\n{source}",
        lambda: Module(compile_as_written(source, host), (), (), (), (), 0, 0, ()),
    )
    names = "ts_initialize", "ts_bind", "ts_new_array", "ts_fingerprint", "ts_parallel_for"
    library = Library(module.code, names)
    library.keep_for_ever()  # Workers sleep in this code, and every output is freed through it.

    def function(name: str, result: Any, argument: Any) -> Any:
        return ctypes.PYFUNCTYPE(result, argument)(library.address(name))

    function("ts_initialize", None, py_object)(np._core.multiarray._ARRAY_API)  # type: ignore[attr-defined]
    return _Native(
        bind=function("ts_bind", py_object, py_object),
        new_array=function("ts_new_array", py_object, POINTER(Layout)),
        fingerprint=function("ts_fingerprint", py_object, py_object),
        parallel_for=library.address("ts_parallel_for"),
    )
