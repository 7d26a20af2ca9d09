"""Element-wise operators. Operands are converted as PyTorch would, so NumPy promotes nothing."""

import math
from functools import partial
from typing import Any

import numpy as np
import torch

from tensorsched import ops
from tensorsched.errors import ComputeError
from tensorsched.frontends.numpy.ufuncs import full, mapped
from tensorsched.frontends.torch.operators.table import Lowering, cast, lowers
from tensorsched.frontends.torch.tensors import TYPE_NAMES
from tensorsched.language import Tensor, compute, erf, where
from tensorsched.ops.elements import working_type


def _is_float(x: Any) -> bool:
    return "float" in str(x.dtype)


def _scaled(x: Any, alpha: float) -> Any:
    return x if alpha == 1 else x * cast(alpha, str(x.dtype))


def _was_floored(a: Any, b: Any) -> Any:
    """Where an integer quotient is negative and not whole."""
    return (a % b != 0) & ((a < 0) != (b < 0))


def _divide(a: Any, b: Any, *, rounding_mode: str | None = None) -> Any:
    if rounding_mode == "trunc":
        return np.trunc(a / b) if _is_float(a) else a // b + _was_floored(a, b)
    return a // b if rounding_mode == "floor" else a / b


def _fmod(a: Any, b: Any) -> Any:
    if _is_float(a):
        return np.copysign(abs(a) % abs(b), a)
    return a % b - b * _was_floored(a, b)


def _power(x: Any, exponent: Any) -> Any:
    if isinstance(exponent, Tensor) or not _is_float(x) or abs(exponent) not in (0.5, 1, 2, 3):
        return np.power(x, exponent)
    power = np.sqrt(x) if abs(exponent) == 0.5 else math.prod([x] * int(abs(exponent) - 1), start=x)
    return power if exponent > 0 else 1 / power


def _clamp(x: Any, min: Any = None, max: Any = None) -> Any:
    x = x if min is None else np.maximum(x, min)
    return x if max is None else np.minimum(x, max)


def _sign(x: Any) -> Any:
    """Of NaN it is 0."""
    return x if x.dtype == "bool" else cast(x > 0, x.dtype) - cast(x < 0, x.dtype)


_SAME_IN_NUMPY = """
    abs acos acosh asin asinh atan atanh bitwise_and bitwise_not bitwise_or bitwise_xor ceil
    copysign cos cosh exp exp2 expm1 floor floor_divide fmax fmin log log10 log1p log2 logaddexp
    maximum minimum reciprocal remainder round sin sinh sqrt tan tanh trunc
"""
_ARITHMETIC: dict[str, Lowering] = {
    **{name: getattr(np, name) for name in _SAME_IN_NUMPY.split()},
    **{"mul": np.multiply, "div": _divide, "neg": np.negative, "fmod": _fmod, "pow": _power},
    **{"clamp": _clamp, "clamp_min": np.maximum, "clamp_max": np.minimum},
    **{"relu": ops.relu, "sigmoid": ops.sigmoid, "silu": ops.silu, "gelu": ops.gelu},
    "add": lambda a, b, alpha=1: a + _scaled(b, alpha),
    "sub": lambda a, b, alpha=1: a - _scaled(b, alpha),
    "bitwise_left_shift __lshift__": np.left_shift,
    "bitwise_right_shift __rshift__": np.right_shift,
    "erf": partial(mapped, "erf", erf),
    "leaky_relu": lambda x, slope=0.01: ops.leaky_relu(x, negative_slope=slope),
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "sign": _sign,
}
_COMPARISONS = {
    **{"eq": np.equal, "ne": np.not_equal, "lt": np.less},
    **{"le": np.less_equal, "gt": np.greater, "ge": np.greater_equal},
}
_TESTS = "isinf isnan logical_and logical_not logical_or logical_xor"


def _arithmetic(function: Lowering, dtype: str, *operands: Any, **options: Any) -> Any:
    """16-bit floats are worked on in float32, and rounded once."""
    return cast(function(*(cast(x, working_type(dtype)) for x in operands), **options), dtype)


def _comparison(function: Lowering, _: str, *operands: Any) -> Any:
    # PyTorch's promotion tells tensors with axes from those without, and both from numbers.
    probes = [
        torch.empty([1] * x.ndim, dtype=getattr(torch, x.dtype)) if isinstance(x, Tensor) else x
        for x in operands
    ]
    return function(*(cast(x, TYPE_NAMES[torch.result_type(*probes)]) for x in operands))


def _test(function: Lowering, _: str, *operands: Any) -> Any:
    return function(*operands)


for _names, _function in _ARITHMETIC.items():
    lowers(_names)(partial(_arithmetic, _function))
for _name, _function in _COMPARISONS.items():
    lowers(_name)(partial(_comparison, _function))
for _name in _TESTS.split():
    lowers(_name)(partial(_test, getattr(np, _name)))


@lowers("where.self")
def _where(dtype: str, condition: Any, x: Any, y: Any) -> Any:
    return mapped("where", where, condition, cast(x, dtype), cast(y, dtype))


@lowers("_to_copy alias clone detach lift_fresh_copy prims.convert_element_type")
def _convert(to: str, x: Any, *_: Any, **__: Any) -> Any:
    """Where a tensor lies in memory is settled when it leaves the graph."""
    if _is_float(x) and to in ("int8", "int16", "uint8", "uint16"):
        x = cast(x, "int64")  # so that it wraps, as in PyTorch, and does not saturate
    return cast(x, to)


@lowers("copy fill full_like")
def _fill(to: str, like: Any, value: Any, *_: Any, **__: Any) -> Any:
    return _full(to, like.shape, value)


@lowers("full")
def _full(to: str, size: Any, value: Any, **_: Any) -> Any:
    return full(size, _convert(to, value) if isinstance(value, Tensor) else cast(value, to), to)


@lowers("empty empty_permuted empty_strided")
def _empty(to: str, size: Any, *_: Any, **__: Any) -> Any:
    return _full(to, size, 0)


@lowers("scalar_tensor")
def _scalar(to: str, value: Any, **_: Any) -> Any:
    return _full(to, (), value)


@lowers("arange.start_step")
def _arange(to: str, start: Any, end: Any, step: Any = 1, **_: Any) -> Any:
    is_whole = all(isinstance(each, int) for each in (start, end, step))
    if not is_whole and "float" not in to:
        raise ComputeError("integers between bounds that are floats are not supported")
    count = len(range(start, end, step)) if is_whole else math.ceil((end - start) / step)
    return compute(count, lambda i: (start + i * step).astype(to), name="arange")


@lowers("prims.iota")
def _iota(to: str, length: int, *, start: int, step: int, **_: Any) -> Any:
    return _arange(to, start, start + length * step, step)
