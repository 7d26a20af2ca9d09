"""Element-wise operators. Operands are converted as PyTorch would, so NumPy promotes nothing."""

import math
from functools import partial
from typing import Any

import numpy as np
import torch
import torch._inductor.inductor_prims  # defines prims.fma, which compiled optimisers call

from tensorsched import ops
from tensorsched.errors import ComputeError
from tensorsched.frontends.numpy.ufuncs import full, mapped
from tensorsched.frontends.numpy.variables import Variable, is_weak, size_as_operand
from tensorsched.frontends.torch.operators.table import Lowering, cast, lowers, number
from tensorsched.frontends.torch.tensors import TYPE_NAMES
from tensorsched.ir.extents import ceil_div
from tensorsched.language import Tensor, compute, erf, where
from tensorsched.language.sizes import Size, at_least, is_one
from tensorsched.ops.elements import working_type


def _is_float(x: Any) -> bool:
    return "float" in str(x.dtype)


def _scaled(x: Any, alpha: Any) -> Any:
    return x if not isinstance(alpha, Tensor) and alpha == 1 else x * alpha


def _divisor(b: Any) -> Any:
    """PyTorch raises for an integer divisor of 0, which would give 0 in our language.

    Here it makes an index out of range. The segment then has PyTorch raise its own error.
    """
    if _is_float(b):
        return b
    if not isinstance(b, Tensor):
        if b == 0:
            raise ComputeError("an integer is divided by zero")
        return b
    one_row = ops.reshape(b, (1, *b.shape))
    return compute(b.shape, lambda *i: one_row[(b[i] == 0).astype("int64"), *i], name="divisor")


def _was_floored(a: Any, b: Any) -> Any:
    """Where an integer quotient is negative and not whole."""
    return (a % b != 0) & ((a < 0) != (b < 0))


def _divide(a: Any, b: Any, *, rounding_mode: str | None = None) -> Any:
    b = _divisor(b)
    if rounding_mode == "trunc":
        return np.trunc(a / b) if _is_float(a) else a // b + _was_floored(a, b)
    return a // b if rounding_mode == "floor" else a / b


def _fmod(a: Any, b: Any) -> Any:
    if _is_float(a):
        return np.copysign(abs(a) % abs(b), a)
    b = _divisor(b)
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
    copysign cos cosh exp exp2 expm1 floor fmax fmin log log10 log1p log2 logaddexp
    maximum minimum reciprocal round sin sinh sqrt tan tanh trunc
"""
_ARITHMETIC: dict[str, Lowering] = {
    **{name: getattr(np, name) for name in _SAME_IN_NUMPY.split()},
    "neg": np.negative,
    "fmod": _fmod,
    "prims.fma": lambda a, b, c: a * b + c,
    **{"relu": ops.relu, "sigmoid": ops.sigmoid, "silu": ops.silu, "gelu": ops.gelu},
    "remainder": lambda a, b: a % _divisor(b),
    "bitwise_left_shift __lshift__": np.left_shift,
    "bitwise_right_shift __rshift__": np.right_shift,
    "erf": partial(mapped, "erf", erf),
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "sign": _sign,
}
_SCALINGS: dict[str, Lowering] = {
    "mul": np.multiply,
    "div true_divide": _divide,
    "floor_divide": partial(_divide, rounding_mode="floor"),
}
_WITH_CHECKED_NUMBERS: dict[str, Lowering] = {
    "clamp": _clamp,
    "clamp_min": np.maximum,
    "clamp_max": np.minimum,
}
_SUMS: dict[str, Lowering] = {
    "add": lambda a, b, alpha: a + _scaled(b, alpha),
    "sub": lambda a, b, alpha: a - _scaled(b, alpha),
    "rsub": lambda a, b, alpha: b - _scaled(a, alpha),
}
_COMPARISONS = {
    **{"eq": np.equal, "ne": np.not_equal, "lt": np.less},
    **{"le": np.less_equal, "gt": np.greater, "ge": np.greater_equal},
}
_TESTS = "isinf isnan logical_and logical_not logical_or logical_xor"


def _operand(x: Any, dtype: str) -> Any:
    """Rounded to the result's type. 16-bit floats are then worked on in float32."""
    return cast(cast(x, dtype), working_type(dtype))


def _arithmetic(function: Lowering, dtype: str, *operands: Any, **options: Any) -> Any:
    return cast(function(*(_operand(x, dtype) for x in operands), **options), dtype)


def _scaling(function: Lowering, dtype: str, a: Any, b: Any, **options: Any) -> Any:
    """A factor or a divisor that is a single value is not rounded to 16 bits first."""
    is_single = all(map(is_one, getattr(b, "shape", ())))
    b = cast(b, working_type(dtype)) if is_single else _operand(b, dtype)
    return cast(function(_operand(a, dtype), b, **options), dtype)


def _with_checked_numbers(function: Lowering, dtype: str, *operands: Any) -> Any:
    return _arithmetic(function, dtype, *(number(x, dtype) for x in operands))


def _sum(function: Lowering, dtype: str, a: Any, b: Any, alpha: Any = 1) -> Any:
    return _arithmetic(function, dtype, a, b, number(alpha, dtype))


def _comparison(function: Lowering, _: str, *operands: Any) -> Any:
    operands = tuple(map(size_as_operand, operands))
    dtype = TYPE_NAMES[torch.result_type(*map(_probe, operands))]
    return function(*(cast(x, dtype) for x in operands))


def _probe(x: Any) -> Any:
    """PyTorch's promotion tells tensors with axes from those without, and both from numbers."""
    if not isinstance(x, Variable):
        return x
    return x.kind() if is_weak(x) else torch.empty([1] * x.ndim, dtype=getattr(torch, x.dtype))


def _test(function: Lowering, _: str, *operands: Any) -> Any:
    return function(*operands)


for _rule, _table in (
    (_arithmetic, _ARITHMETIC),
    (_scaling, _SCALINGS),
    (_with_checked_numbers, _WITH_CHECKED_NUMBERS),
    (_sum, _SUMS),
    (_comparison, _COMPARISONS),
):
    for _names, _function in _table.items():
        lowers(_names)(partial(_rule, _function))
for _name in _TESTS.split():
    lowers(_name)(partial(_test, getattr(np, _name)))


@lowers("pow")
def _pow(dtype: str, x: Any, exponent: Any) -> Any:
    if "float" not in dtype and isinstance(exponent, int | Size) and exponent < 0:
        raise ComputeError("an integer is raised to a negative power")
    return _with_checked_numbers(_power, dtype, x, exponent)


@lowers("leaky_relu")
def _leaky_relu(_: str, x: Any, slope: float = 0.01) -> Any:
    return ops.leaky_relu(x, negative_slope=slope)


@lowers("where.self")
def _where(dtype: str, condition: Any, x: Any, y: Any) -> Any:
    return mapped("where", where, condition, cast(x, dtype), cast(y, dtype))


@lowers("_to_copy alias clone detach lift_fresh_copy prims.convert_element_type prims.device_put")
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
    is_tensor = isinstance(value, Tensor) and not is_weak(value)
    return full(size, _convert(to, value) if is_tensor else number(value, to), to)


@lowers("empty empty_permuted empty_strided")
def _empty(to: str, size: Any, *_: Any, **__: Any) -> Any:
    return _full(to, size, 0)


@lowers("new_empty_strided")
def _new_empty(to: str, _: Any, size: Any, *__: Any, **___: Any) -> Any:
    return _full(to, size, 0)


@lowers("scalar_tensor")
def _scalar(to: str, value: Any, **_: Any) -> Any:
    return _full(to, (), cast(value, to) if "float" in to else value)


def _int_if_whole(x: Any) -> Any:
    return int(x) if isinstance(x, float) and x.is_integer() else x


@lowers("arange.start_step")
def _arange(to: str, start: Any, end: Any, step: Any = 1, **_: Any) -> Any:
    if any(isinstance(each, Size) for each in (start, end, step)):
        start, end, step = map(_int_if_whole, (start, end, step))
    is_whole = all(isinstance(each, int | Size) for each in (start, end, step))
    if not is_whole and "float" not in to:
        raise ComputeError("integers between bounds that are floats are not supported")
    if is_whole:
        count = at_least(
            ceil_div(end - start, step) if step > 0 else ceil_div(start - end, -step), 0
        )
    else:
        count = math.ceil(float(end - start) / float(step))
    return compute(count, lambda i: (start + i * step).astype(to), name="arange")


@lowers("prims.iota")
def _iota(to: str, length: int, *, start: int, step: int, **_: Any) -> Any:
    return _arange(to, start, start + length * step, step)
