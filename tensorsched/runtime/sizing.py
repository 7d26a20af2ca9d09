"""Asks a module with sizes for the shapes and the scratch memory of one call."""

import ctypes
import dataclasses
import itertools
from collections.abc import Mapping, Sequence

from tensorsched import limits
from tensorsched.codegen.module import TOO_LARGE, Module, answer_count
from tensorsched.ir.printer import quote
from tensorsched.language.arguments import CallSizes

_SIZING = ctypes.PYFUNCTYPE(ctypes.c_int64, ctypes.c_void_p, ctypes.c_void_p)


def at_sizes(module: Module, sizing: int, sizes: Mapping[str, int]) -> Module:
    """The module's description for these sizes. `sizing` is the address of its `ts_sizes`."""
    given = (ctypes.c_int64 * len(module.sizes))(*(sizes[each.name] for each in module.sizes))
    answers = (ctypes.c_int64 * answer_count(module))()
    if status := _SIZING(sizing)(given, answers):
        listed = ", ".join(f"{quote(name)} = {value}" for name, value in sizes.items())
        if status == TOO_LARGE:
            raise ValueError(
                f"with {listed}, a tensor would have more than {limits.TENSOR_ELEMENTS:,} "
                "elements, which is the limit. Work on it in parts"
            )
        raise ValueError(
            f"{listed} breaks the condition that this code was traced under: {module.condition}"
        )
    arena_bytes, thread_bytes, *rest = answers
    extents = iter(rest)
    inputs, outputs = (
        tuple(
            dataclasses.replace(x, shape=(*itertools.islice(extents, len(x.shape)),)) for x in each
        )
        for each in (module.inputs, module.outputs)
    )
    return dataclasses.replace(
        module, inputs=inputs, outputs=outputs, arena_bytes=arena_bytes, thread_bytes=thread_bytes
    )


def for_arguments(module: Module, sizing: int, given: Sequence[object]) -> Module:
    """As `at_sizes`, for the sizes of these arguments. They must agree with each other."""
    sizes = CallSizes(module.inputs, module.sizes, given)
    fixed = at_sizes(module, sizing, sizes.values)
    sizes.refuse_others([each.shape for each in fixed.inputs])
    return fixed
