"""A tensor compiler: declare with index expressions, schedule apart, run as native code."""

import importlib
from typing import TYPE_CHECKING

from tensorsched import ops
from tensorsched.builder import build, lower
from tensorsched.errors import ComputeError, DeviceError, Error, ScheduleError
from tensorsched.forks import NO_FORK as _NO_FORK
from tensorsched.language import (
    Tensor,
    abs,
    argmax,
    argmin,
    ceil,
    compute,
    constant,
    cos,
    erf,
    evaluate,
    exp,
    expm1,
    floor,
    isnan,
    log,
    log1p,
    max,
    maximum,
    min,
    minimum,
    placeholder,
    pow,
    prod,
    reduce_axis,
    reducer,
    rint,
    scan,
    sin,
    size,
    sqrt,
    sum,
    tanh,
    tf32,
    trunc,
    update,
    where,
)
from tensorsched.schedule import Schedule, instruction

if TYPE_CHECKING:
    from tensorsched.frontends.jit import jit
    from tensorsched.frontends.onnx import from_onnx
    from tensorsched.frontends.regions.functions import cond, fori_loop, while_loop
    from tensorsched.frontends.transforms.gradients import (
        grad,
        stop_gradient,
        value_and_grad,
        vjp,
    )
    from tensorsched.frontends.transforms.mapping import vmap
    from tensorsched.frontends.transforms.wrapping import to_torch
    from tensorsched.graph.devices import DeviceSpec, device
    from tensorsched.runtime.export import load
else:
    # These are loaded when they are first used.
    _LATER = {
        "DeviceSpec": "graph.devices",
        "cond": "frontends.regions.functions",
        "device": "graph.devices",
        "fori_loop": "frontends.regions.functions",
        "from_onnx": "frontends.onnx",
        "grad": "frontends.transforms.gradients",
        "jit": "frontends.jit",
        "load": "runtime.export",
        "stop_gradient": "frontends.transforms.gradients",
        "to_torch": "frontends.transforms.wrapping",
        "value_and_grad": "frontends.transforms.gradients",
        "vjp": "frontends.transforms.gradients",
        "vmap": "frontends.transforms.mapping",
        "while_loop": "frontends.regions.functions",
    }

    def __getattr__(name: str) -> object:
        if name not in _LATER:
            raise AttributeError(f"module 'tensorsched' has no attribute {name!r}")
        with _NO_FORK:
            module = importlib.import_module(f"tensorsched.{_LATER[name]}")
        return globals().setdefault(name, getattr(module, name))

    def __dir__() -> list[str]:
        return __all__


__all__ = [
    "ComputeError",
    "DeviceError",
    "DeviceSpec",
    "Error",
    "Schedule",
    "ScheduleError",
    "Tensor",
    "abs",
    "argmax",
    "argmin",
    "build",
    "ceil",
    "compute",
    "cond",
    "constant",
    "cos",
    "device",
    "erf",
    "evaluate",
    "exp",
    "expm1",
    "floor",
    "fori_loop",
    "from_onnx",
    "grad",
    "instruction",
    "isnan",
    "jit",
    "load",
    "log",
    "log1p",
    "lower",
    "max",
    "maximum",
    "min",
    "minimum",
    "ops",
    "placeholder",
    "pow",
    "prod",
    "reduce_axis",
    "reducer",
    "rint",
    "scan",
    "sin",
    "size",
    "sqrt",
    "stop_gradient",
    "sum",
    "tanh",
    "tf32",
    "to_torch",
    "trunc",
    "update",
    "value_and_grad",
    "vjp",
    "vmap",
    "where",
    "while_loop",
]
