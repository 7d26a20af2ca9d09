"""A graph's module, run one kernel at a time in the very memory that a whole call uses."""

import ctypes
from collections.abc import Callable, Sequence
from typing import NamedTuple

from tensorsched.codegen.module import Module, Parameter
from tensorsched.runtime.entry import HostArray, new_array
from tensorsched.runtime.fallback import bound
from tensorsched.runtime.linker import Library
from tensorsched.runtime.loader import libraries_of
from tensorsched.runtime.sizing import at_sizes, for_arguments
from tensorsched.runtime.sources import HUGE_PAGE
from tensorsched.runtime.weights import prepared, viewed


class BoundCall(NamedTuple):
    """`inputs` hold the kernel's arguments only when its turn has come."""

    run: Callable[[], object]
    inputs: list[HostArray]


def for_call(module: Module, inputs: Sequence[HostArray]) -> Module:
    """A module with sizes, described with the shapes and the arena of a call with `inputs`."""
    libraries = libraries_of(module)
    return for_arguments(module, libraries[-1].address("ts_sizes"), inputs)


def steps_of(
    module: Module,
    constants: Sequence[HostArray],
    inputs: Sequence[HostArray],
    threads: int,
    sizes: Sequence[Sequence[int]],
) -> list[BoundCall]:
    """One for each of `module.calls.run`, to be run in order. `sizes` has each one's own.

    The module's own shapes, offsets and arena must be numbers: those of a call with `inputs`.
    """
    calls = module.calls
    assert calls is not None
    libraries = [Library(each.code, each.entries) for each in calls.parts]
    held = prepared(module, constants, libraries, threads)
    passed = [*map(new_array, (*module.inputs, *module.outputs))]
    for own, given in zip(passed, inputs, strict=False):
        own[...] = given
    held[: len(passed)] = passed
    arena = new_array(Parameter("arena", (max(module.arena_bytes, HUGE_PAGE),), "uint8"))
    held += [arena[offset:] for offset in calls.offsets]
    steps = []
    for call, values in zip(calls.run, sizes, strict=True):
        part, arrays = calls.parts[call.part], [held[n] if n >= 0 else None for n in call.slots]
        addresses = [None if array is None else array.ctypes.data for array in arrays]
        entry, table = libraries[call.part].address(call.entry), None
        if values:
            named = {size.name: value for size, value in zip(part.sizes, values, strict=True)}
            part = at_sizes(part, libraries[call.part].address("ts_sizes"), named)
            addresses.append(ctypes.addressof(table := (ctypes.c_int64 * len(values))(*values)))
        pairs = zip(arrays, part.inputs, strict=False)
        views = [viewed(array, parameter) for array, parameter in pairs if array is not None]
        run = bound(part, entry, addresses, threads, keep=(libraries, held, table))
        steps.append(BoundCall(run, views))
    return steps
