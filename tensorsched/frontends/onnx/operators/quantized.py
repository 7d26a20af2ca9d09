"""Integers that stand for floats by a scale and a zero point."""

from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from tensorsched import ops
from tensorsched.frontends.onnx.operators.registry import operator
from tensorsched.frontends.onnx.operators.windows import conv
from tensorsched.frontends.onnx.values import (
    Data,
    along,
    cast,
    dtype_of,
    numpy_type,
    scalar,
    tensor,
    widened,
)

_TYPES = "integers of 8 bits or more"


def _spread(parameter: Data, x: Data, axis: int, block_size: int = 0) -> Data:
    """A scale or a zero point for all of `x`, for each index along an axis, or for each block."""
    if parameter.size == 1:
        return scalar(parameter)
    axis = normalize_axis_index(axis, x.ndim)
    if not block_size:
        return along(parameter, axis, x.ndim) if parameter.ndim == 1 else parameter
    repeated = np.repeat(tensor(parameter), block_size, axis)
    return repeated[(*[slice(None)] * axis, slice(x.shape[axis]))]


def _centred(x: Data, zero: Data, axis: int, block_size: int = 0) -> Data:
    wide = cast(x, np.int32)
    return wide if zero is None else wide - cast(_spread(zero, x, axis, block_size), np.int32)


def _saturated(scaled: Data, zero: Data, dtype: np.dtype[Any]) -> Data:
    # A traced cast saturates, where NumPy's own does not.
    return cast(tensor(np.rint(widened(scaled)) + cast(zero, np.float32)), dtype)


@operator("QuantizeLinear", note=_TYPES)
def quantize(
    x: Data,
    scale: Data,
    zero: Data = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
    precision: int = 0,
    saturate: int = 1,
) -> Data:
    if zero is None:
        zero = np.zeros((), numpy_type(output_dtype) if output_dtype else np.uint8)
    dtype = numpy_type(precision) if precision else dtype_of(scale)
    scaled = cast(x, dtype) / cast(_spread(scale, x, axis, block_size), dtype)
    return _saturated(scaled, _spread(zero, x, axis, block_size), dtype_of(zero))


@operator("DequantizeLinear", note=_TYPES)
def dequantize(
    x: Data,
    scale: Data,
    zero: Data = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
) -> Data:
    y = cast(_centred(x, zero, axis, block_size), np.float32) * _spread(scale, x, axis, block_size)
    return cast(y, numpy_type(output_dtype) if output_dtype else dtype_of(scale))


@operator("MatMulInteger")
def matmul_integer(a: Data, b: Data, a_zero: Data = None, b_zero: Data = None) -> Data:
    return ops.matmul(tensor(_centred(a, a_zero, -2)), tensor(_centred(b, b_zero, -1)))


@operator("ConvInteger")
def conv_integer(x: Data, w: Data, x_zero: Data = None, w_zero: Data = None, **window: Any) -> Data:
    return conv(_centred(x, x_zero, 1), _centred(w, w_zero, 0), **window)


@operator("QLinearMatMul", note=_TYPES)
def quantized_matmul(
    a: Data,
    a_scale: Data,
    a_zero: Data,
    b: Data,
    b_scale: Data,
    b_zero: Data,
    y_scale: Data,
    y_zero: Data,
) -> Data:
    sums = cast(matmul_integer(a, b, a_zero, b_zero), np.float32)
    factor = widened(_spread(a_scale, a, -2)) * widened(_spread(b_scale, sums, -1))
    factor = factor / widened(_spread(y_scale, sums, -2))
    return _saturated(sums * factor, _spread(y_zero, sums, -2), dtype_of(y_zero))


@operator("QLinearConv")
def quantized_conv(
    x: Data,
    x_scale: Data,
    x_zero: Data,
    w: Data,
    w_scale: Data,
    w_zero: Data,
    y_scale: Data,
    y_zero: Data,
    bias: Data = None,
    **window: Any,
) -> Data:
    sums = cast(conv(_centred(x, x_zero, 1), _centred(w, w_zero, 0), bias, **window), np.float32)
    factor = scalar(x_scale) * _spread(w_scale, sums, 1) / scalar(y_scale)
    return _saturated(sums * factor, scalar(y_zero), dtype_of(y_zero))
