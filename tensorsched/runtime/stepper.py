"""A graph's module, run one kernel at a time in the very memory that a whole call uses."""

from collections.abc import Callable, Sequence

from tensorsched.codegen.module import Module, Parameter
from tensorsched.runtime.entry import Array, new_array
from tensorsched.runtime.linker import Library
from tensorsched.runtime.sources import HUGE_PAGE
from tensorsched.runtime.weights import bound, prepared


def steps_of(
    module: Module, constants: Sequence[Array], inputs: Sequence[Array], threads: int
) -> list[Callable[[], object]]:
    """One for each of `module.calls.run`. Call them in order."""
    assert (calls := module.calls) is not None
    libraries = [Library(each.code, each.entries) for each in calls.parts]
    held = prepared(module, constants, libraries, threads)
    passed = [*map(new_array, (*module.inputs, *module.outputs))]
    for own, given in zip(passed, inputs, strict=False):
        own[...] = given
    held[: len(passed)] = passed
    arena = new_array(Parameter("arena", (max(module.arena_bytes, HUGE_PAGE),), "uint8"))
    addresses = [None if array is None else array.ctypes.data for array in held]
    addresses += [arena.ctypes.data + offset for offset in calls.offsets]
    return [
        bound(
            calls.parts[call.part],
            libraries[call.part].address(call.entry),
            [addresses[slot] if slot >= 0 else None for slot in call.slots],
            threads,
            keep=(libraries, held, arena),
        )
        for call in calls.run
    ]
