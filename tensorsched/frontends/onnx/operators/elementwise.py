"""Operators on single elements."""

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from tensorsched import ops
from tensorsched.frontends.numpy.ufuncs import mapped
from tensorsched.frontends.onnx import sub_byte
from tensorsched.frontends.onnx.operators.registry import operator
from tensorsched.frontends.onnx.values import (
    Data,
    Unsupported,
    cast,
    dtype_of,
    is_float,
    number,
    numpy_type,
    scalar,
    tensor,
)
from tensorsched.ir import make
from tensorsched.ir.types import ELEMENT_TYPES
from tensorsched.language import Value
from tensorsched.language import functions as f
from tensorsched.ops import checks
from tensorsched.ops.elements import widened

_FLOAT32_MAX = float(np.finfo(np.float32).max)
_UFUNCS: dict[str, np.ufunc] = {
    **{"Abs": np.absolute, "Neg": np.negative, "Sign": np.sign, "Reciprocal": np.reciprocal},
    **{"Floor": np.floor, "Ceil": np.ceil, "Round": np.rint, "Sqrt": np.sqrt, "IsNaN": np.isnan},
    **{"Exp": np.exp, "Expm1": np.expm1, "Log": np.log, "Log1p": np.log1p},
    **{"Sin": np.sin, "Cos": np.cos, "Tan": np.tan},
    **{"Asin": np.arcsin, "Acos": np.arccos, "Atan": np.arctan},
    **{"Sinh": np.sinh, "Cosh": np.cosh, "Tanh": np.tanh},
    **{"Asinh": np.arcsinh, "Acosh": np.arccosh, "Atanh": np.arctanh},
    **{"Add": np.add, "Sub": np.subtract, "Mul": np.multiply, "Equal": np.equal},
    **{"Less": np.less, "LessOrEqual": np.less_equal},
    **{"Greater": np.greater, "GreaterOrEqual": np.greater_equal},
    **{"And": np.logical_and, "Or": np.logical_or, "Xor": np.logical_xor, "Not": np.logical_not},
    **{"BitwiseAnd": np.bitwise_and, "BitwiseOr": np.bitwise_or, "BitwiseXor": np.bitwise_xor},
    "BitwiseNot": np.invert,
}


def _folded(ufunc: np.ufunc, *operands: Data) -> Data:
    return functools.reduce(ufunc, operands)


def _exactly(ufunc: np.ufunc) -> Callable[..., Data]:
    """A ufunc itself would take one more operand, and write its result there."""
    return (lambda x, /: ufunc(x)) if ufunc.nin == 1 else (lambda a, b, /: ufunc(a, b))


for _name, _ufunc in _UFUNCS.items():
    operator(_name)(_exactly(_ufunc))
for _name, _ufunc in {"Sum": np.add, "Max": np.maximum, "Min": np.minimum}.items():
    operator(_name)(functools.partial(_folded, _ufunc))


def _of_floats(name: str) -> Callable[[Callable[..., Value]], Callable[..., Value]]:
    """Registers a formula of one element, which is worked out in 32 bits or more."""

    def register(formula: Callable[..., Value]) -> Callable[..., Value]:
        @operator(name)
        @functools.wraps(formula)
        def function(x: Data, **attributes: Any) -> Data:
            def element(v: Value) -> Value:
                return formula(widened(v), **attributes).astype(v.dtype)

            return mapped(name.lower(), element, x)

        return formula

    return register


@_of_floats("Erf")
def erf(x: Value) -> Value:
    return f.erf(x)


@_of_floats("Elu")
def elu(x: Value, alpha: float = 1.0) -> Value:
    return f.where(x < 0, alpha * f.expm1(x), x)


@_of_floats("HardSigmoid")
def hard_sigmoid(x: Value, alpha: float = 0.2, beta: float = 0.5) -> Value:
    return f.maximum(f.minimum(alpha * x + beta, 1), 0)


@_of_floats("Softplus")
def softplus(x: Value) -> Value:
    return f.maximum(x, 0) + f.log1p(f.exp(-abs(x)))


@operator("Relu")
def relu(x: Data) -> Data:
    return ops.relu(tensor(x))


@operator("LeakyRelu")
def leaky_relu(x: Data, *, alpha: float = 0.01) -> Data:
    return ops.leaky_relu(tensor(x), negative_slope=alpha)


@operator("PRelu")
def prelu(x: Data, slope: Data) -> Data:
    return mapped("prelu", lambda v, factor: f.where(v < 0, v * factor, v), x, slope)


@operator("Sigmoid")
def sigmoid(x: Data) -> Data:
    return ops.sigmoid(tensor(x))


@operator("Gelu")
def gelu(x: Data, *, approximate: str = "none") -> Data:
    return ops.gelu(tensor(x), approximate=approximate)


@operator("Mean")
def mean(*operands: Data) -> Data:
    return cast(_folded(np.add, *operands) / len(operands), dtype_of(operands[0]))


@operator("Div")
def divide(a: Data, b: Data) -> Data:
    """Integers are truncated."""
    if is_float(a):
        return a / b
    rounds_down = (a % b != 0) & ((a < 0) != (b < 0))
    return np.where(rounds_down, a // b + 1, a // b)


@operator("Mod")
def modulo(a: Data, b: Data, *, fmod: int = 0) -> Data:
    return np.fmod(a, b) if fmod else np.remainder(a, b)


@operator("Pow")
def power(x: Data, y: Data) -> Data:
    is_literal = isinstance(y, np.ndarray) and y.size == 1 and y.ndim <= x.ndim
    whole = int(y.item()) if is_literal and y.item() in (1, 2, 3, 4) else None

    def element(base: Value, exponent: Value) -> Value:
        if whole:
            return math.prod([widened(base)] * (whole - 1), start=widened(base)).astype(base.dtype)
        if is_float(x) or not is_float(y):
            return f.pow(widened(base), exponent.astype(widened(base).dtype)).astype(base.dtype)
        return f.pow(base.astype("float64"), exponent.astype("float64")).astype(base.dtype)

    return mapped("power", element, x, scalar(y) if is_literal else y)


@operator("BitShift")
def bit_shift(x: Data, y: Data, *, direction: str) -> Data:
    checks.choice(direction, ("LEFT", "RIGHT"), "direction")
    return np.left_shift(x, y) if direction == "LEFT" else np.right_shift(x, y)


@operator("IsInf")
def is_inf(x: Data, *, detect_negative: int = 1, detect_positive: int = 1) -> Data:
    def element(v: Value) -> Value:
        return (v == -math.inf) & bool(detect_negative) | (v == math.inf) & bool(detect_positive)

    return mapped("isinf", element, x)


@operator("Clip", since=11)
def clip(x: Data, low: Data = None, high: Data = None) -> Data:
    x = x if low is None else np.maximum(x, scalar(low))
    return x if high is None else np.minimum(x, scalar(high))


@operator("Clip")
def clip_by_attributes(x: Data, *, min: float = -_FLOAT32_MAX, max: float = _FLOAT32_MAX) -> Data:
    return clip(x, np.array(min, dtype_of(x)), np.array(max, dtype_of(x)))


@operator("Where")
def where(condition: Data, x: Data, y: Data) -> Data:
    return np.where(condition, x, y)


@operator("Cast")
def cast_to(x: Data, *, to: int, saturate: int = 1, round_mode: str = "up") -> Data:
    """The other attributes are for 8-bit floats."""
    kind = sub_byte.sub_byte_type(to)
    return sub_byte.converted(x, kind) if kind else cast(x, numpy_type(to))


@operator("CastLike")
def cast_like(x: Data, like: Data, *, saturate: int = 1, round_mode: str = "up") -> Data:
    if isinstance(like, sub_byte.SubByte):
        return sub_byte.converted(sub_byte.held(x), like.type)
    return cast(sub_byte.held(x), dtype_of(like))


@operator("BitCast")
def bit_cast(x: Data, *, to: int) -> Data:
    dtype = numpy_type(to)
    if dtype.itemsize != dtype_of(x).itemsize:
        raise Unsupported(f"the bits of {x.dtype} cannot be taken as {dtype}")
    if dtype.kind in "biu" and not is_float(x):
        return cast(x, dtype)
    return mapped("bitcast", lambda v: Value(make.bitcast(v._expr, ELEMENT_TYPES[dtype.name])), x)


@operator("Identity")
def identity(x: Data) -> Data:
    return x


@operator("Dropout", since=10, note="not while training")
def dropout(x: Data, ratio: Data = None, training: Data = None, *, seed: int = 0) -> Data:
    is_training = training is not None and number(training, "training_mode")
    if is_training and (ratio is None or number(ratio, "the ratio")):
        raise Unsupported("in training mode it draws random numbers")
    return x, np.full_like(tensor(x), True, bool)


@operator("Dropout")
def dropout_with_numbers_as_mask(x: Data, *, ratio: float = 0.5) -> Data:
    return x, np.ones_like(tensor(x))
