"""A graph's module, run one kernel at a time in the very memory that a whole call uses."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from tensorsched.codegen.module import Module, Parameter
from tensorsched.runtime.entry import HostArray, new_array
from tensorsched.runtime.fallback import bound
from tensorsched.runtime.linker import Library
from tensorsched.runtime.sources import HUGE_PAGE
from tensorsched.runtime.weights import prepared, viewed


class BoundCall(NamedTuple):
    """`inputs` hold the kernel's arguments only when its turn has come."""

    run: Callable[[], object]
    inputs: list[HostArray]


def steps_of(
    module: Module, constants: Sequence[HostArray], inputs: Sequence[HostArray], threads: int
) -> list[BoundCall]:
    """One for each of `module.calls.run`, to be run in order."""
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
    for call in calls.run:
        part, arrays = calls.parts[call.part], [held[n] if n >= 0 else None for n in call.slots]
        addresses = [None if array is None else array.ctypes.data for array in arrays]
        entry = libraries[call.part].address(call.entry)
        pairs = zip(arrays, part.inputs, strict=False)
        views = [viewed(array, parameter) for array, parameter in pairs if array is not None]
        steps.append(
            BoundCall(bound(part, entry, addresses, threads, keep=(libraries, held)), views)
        )
    return steps
