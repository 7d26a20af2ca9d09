"""Operators on 8-bit tensors. Each is the float operator between a dequantise and a quantise."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from tensorsched.errors import ComputeError
from tensorsched.frontends.onnx.operators import (
    elementwise,
    quantized,
    recurrent,
    reductions,
    windows,
)
from tensorsched.frontends.onnx.operators.microsoft.fused import on_channels_first, plus
from tensorsched.frontends.onnx.operators.quantized import dequantize, quantize, spread
from tensorsched.frontends.onnx.operators.registry import operator, translation
from tensorsched.frontends.onnx.values import Data, cast, dtype_of, tensor


def _requantized(y: Data, scale: Data, zero: Data, like: Data) -> Data:
    return quantize(y, scale, np.zeros((), dtype_of(like)) if zero is None else zero)


def _unary(
    function: Callable[..., Data],
    x: Data,
    scale: Data,
    zero: Data,
    y_scale: Data,
    y_zero: Data = None,
    *,
    channels_last: int = 0,
    **attributes: Any,
) -> Data:
    y = on_channels_first(
        partial(function, **attributes), dequantize(x, scale, zero), channels_last
    )
    return _requantized(y, y_scale, y_zero, x)


def _binary(function: Callable[[Data, Data], Data], *inputs: Data) -> Data:
    """Each operand comes with its scale and its zero point, and the result's two come last."""
    if len(inputs) not in (7, 8):
        raise ComputeError(f"it has {len(inputs)} inputs for its operands and result, not 7 or 8")
    return _unary(lambda a: function(a, dequantize(*inputs[3:6])), *inputs[:3], *inputs[6:])


def _softmax(x: Data, *, opset: int, axis: int = -1) -> Data:
    if not (found := translation("Softmax", opset)):
        raise ComputeError(f"Softmax has no opset {opset}")
    return found.function(x, axis=axis)


_UNARY: dict[str, Callable[..., Data]] = {
    "LeakyRelu": elementwise.leaky_relu,
    "Sigmoid": elementwise.sigmoid,
    "Softmax": _softmax,
    "AveragePool": windows.average_pool,
    "GlobalAveragePool": windows.global_average_pool,
    "ReduceMean": reductions.reduce_mean,
}
for _name, _function in _UNARY.items():
    operator(f"com.microsoft.QLinear{_name}")(partial(_unary, _function))
operator("com.microsoft.QLinearAdd")(partial(_binary, np.add))
operator("com.microsoft.QLinearMul")(partial(_binary, np.multiply))


@operator("com.microsoft.QLinearWhere")
def where(condition: Data, *others: Data) -> Data:
    return _binary(partial(elementwise.where, condition), *others)


@operator("com.microsoft.QLinearConcat")
def concat(y_scale: Data, y_zero: Data, *parts: Data, axis: int) -> Data:
    triples = zip(parts[::3], parts[1::3], parts[2::3], strict=True)
    return np.concatenate([quantize(dequantize(*x), y_scale, y_zero) for x in triples], axis)


@operator("com.microsoft.QLinearConv")
def conv(x: Data, *others: Data, channels_last: int = 0, **window: Any) -> Data:
    def convolved(image: Data) -> Data:
        return quantized.quantized_conv(image, *others, **window)

    return on_channels_first(convolved, x, channels_last)


def _scaled(sums: Data, a_scale: Data, b_scale: Data) -> Data:
    factor = tensor(spread(a_scale, sums, -2)) * spread(b_scale, sums, -1)
    return cast(tensor(sums), np.float32) * factor


@operator("com.microsoft.MatMulIntegerToFloat")
def matmul_to_float(
    a: Data,
    b: Data,
    a_scale: Data,
    b_scale: Data,
    a_zero: Data = None,
    b_zero: Data = None,
    bias: Data = None,
) -> Data:
    y = _scaled(quantized.matmul_integer(a, b, a_zero, b_zero), a_scale, b_scale)
    return cast(plus(y, bias), dtype_of(a_scale))


@operator("com.microsoft.DynamicQuantizeMatMul")
def dynamic_matmul(a: Data, b: Data, b_scale: Data, b_zero: Data = None, bias: Data = None) -> Data:
    codes, scale, zero = quantized.dynamic_quantize(a)
    return matmul_to_float(codes, b, scale, b_scale, zero, b_zero, bias)


@operator("com.microsoft.QGemm")
def gemm(
    a: Data,
    a_scale: Data,
    a_zero: Data,
    b: Data,
    b_scale: Data,
    b_zero: Data,
    bias: Data = None,
    y_scale: Data = None,
    y_zero: Data = None,
    *,
    alpha: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> Data:
    """The bias is an integer, in steps of the product of `alpha` and both scales."""
    a, b = (tensor(x).mT if flip else x for x, flip in ((a, transA), (b, transB)))
    sums = plus(quantized.matmul_integer(a, b, a_zero, b_zero), bias)
    y = _scaled(sums, a_scale * alpha, b_scale)
    return y if y_scale is None else _requantized(y, y_scale, y_zero, a)


@operator("com.microsoft.DynamicQuantizeLSTM", note="its activations stay floats")
def lstm(x: Data, w: Data, r: Data, *others: Data, **options: Any) -> Data:
    """`others` are the last five inputs of an LSTM, and a scale and zero point for `w` and `r`."""
    if len(others) != 9:
        raise ComputeError(f"it takes 12 inputs, got {len(others) + 3}")

    def weights(codes: Data, *parameters: Data) -> Data:
        scale, zero = (tensor(each).reshape(codes.shape[0], 1, -1) for each in parameters)
        return dequantize(codes, scale, zero).mT

    w, r = weights(w, *others[5:7]), weights(r, *others[7:])
    return recurrent.lstm(x, w, r, *others[:5], **options)
