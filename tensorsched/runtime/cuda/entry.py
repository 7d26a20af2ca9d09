"""The Python side of entry.ll: describes a module to the native entry, and binds the two."""

import ctypes
import functools
import sys
from collections.abc import Callable
from ctypes import POINTER, c_int64
from typing import Any

from tensorsched.runtime.cuda import streams
from tensorsched.runtime.cuda.arrays import DeviceArray, form_of
from tensorsched.runtime.cuda.borrowing import NATIVE_KINDS
from tensorsched.runtime.cuda.call import DeviceCall
from tensorsched.runtime.cuda.launcher import raise_trouble
from tensorsched.runtime.cuda.native import NAMES, OBJECTS, Native, native
from tensorsched.runtime.cuda.program import DeviceModule
from tensorsched.runtime.entry import Layout
from tensorsched.runtime.fallback import refuse_names


class _Plan(ctypes.Structure):
    _fields_ = (
        ("inputs", c_int64),
        ("outputs", c_int64),
        ("single", c_int64),
        ("device", ctypes.c_int32),
        ("layouts", POINTER(Layout)),
    )


def entry_for(program: DeviceModule, single: bool) -> Callable[..., Any]:
    """A built-in function that runs the module. With `single`, its result is not a tuple."""

    def fallback(*given: object, out: object = None, **others: object) -> Any:
        refuse_names(others)
        with program.gpu.current():
            program.gpu.tidy()
            results = DeviceCall(program).run(given, out)
        return results[0] if single else tuple(results)

    module = program.module
    layouts = [Layout(form_of(x), bytes=x.bytes) for x in (*module.inputs, *module.outputs)]
    counts = len(module.inputs), len(module.outputs)
    plan = _Plan(*counts, single, program.gpu.number, (Layout * len(layouts))(*layouts))
    raiser = functools.partial(raise_trouble, module.faults)
    return _initialized().bind((ctypes.addressof(plan), fallback, raiser, program.routes, plan))


@functools.cache
def _initialized() -> Native:
    objects = {
        "array_type": DeviceArray,
        "current_stream": streams.current_stream,
        "kinds": NATIVE_KINDS,
        "modules": sys.modules,
    }
    native().initialize((*(objects[name] for name in OBJECTS), *map(sys.intern, NAMES)))
    return native()
