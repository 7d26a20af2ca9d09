"""Integers that stand for floats by a scale and a zero point.

Products are written as the standard defines them. The pass `integer_products` then moves the zero
points out of the sums.
"""

from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from tensorsched import ops
from tensorsched.errors import ComputeError
from tensorsched.frontends.numpy.ufuncs import mapped
from tensorsched.frontends.onnx.operators.reductions import greatest, least
from tensorsched.frontends.onnx.operators.registry import operator
from tensorsched.frontends.onnx.operators.windows import conv
from tensorsched.frontends.onnx.sub_byte import SubByte, held, sub_byte_type
from tensorsched.frontends.onnx.values import (
    Data,
    along,
    cast,
    dtype_of,
    numpy_type,
    replaced,
    scalar,
    tensor,
    widened,
)
from tensorsched.ir.extents import ceil_div
from tensorsched.language import Value, compute
from tensorsched.language import functions as f

_TYPES = "integers of 2 to 32 bits"


def spread(parameter: Data, x: Data, axis: int, block_size: int = 0) -> Data:
    """A scale or a zero point for all of `x`, for each index along an axis, or for each block."""
    if parameter.size == 1:
        return scalar(parameter)
    axis = normalize_axis_index(axis, x.ndim)
    if not block_size:
        return along(parameter, axis, x.ndim) if parameter.ndim == 1 else parameter
    blocks = tensor(parameter)
    if blocks.shape != (wanted := replaced(x.shape, axis, ceil_div(x.shape[axis], block_size))):
        raise ComputeError(
            f"blocks of {block_size} along axis {axis} of {x.shape} need scales and zero points "
            f"of the shape {wanted}, got {blocks.shape}"
        )
    return compute(
        x.shape, lambda *i: blocks[replaced(i, axis, i[axis] // block_size)], name="block"
    )


def _centred(x: Data, zero: Data, axis: int, block_size: int = 0) -> Data:
    wide = tensor(x).astype(np.int32)
    return wide if zero is None else wide - cast(spread(zero, x, axis, block_size), np.int32)


def saturated(scaled: Data, zero: Data, divisor: Data = None) -> Data:
    """The nearest integer plus the zero point, within the range of the zero point's type."""
    kind, dtype = zero.type if isinstance(zero, SubByte) else None, dtype_of(held(zero))
    is_zero = isinstance(held(zero), np.ndarray) and not held(zero).any()

    def element(x: Value, offset: Value, step: Value | None = None) -> Value:
        x = x if step is None else x / step
        y = f.rint(x.astype("float64" if x.dtype == "float64" else "float32"))
        y = y if is_zero else y + offset.astype(y.dtype)
        return (f.minimum(f.maximum(y, kind.lowest), kind.highest) if kind else y).astype(dtype)

    y = mapped("quantize", element, scaled, held(zero), *([] if divisor is None else [divisor]))
    return SubByte(y, kind) if kind else y


@operator("com.microsoft.QuantizeLinear")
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
    kind = zero.type if isinstance(zero, SubByte) else sub_byte_type(output_dtype)
    if zero is None:
        zero = np.zeros(
            (), kind.holder if kind else numpy_type(output_dtype) if output_dtype else "uint8"
        )
    dtype = numpy_type(precision) if precision else dtype_of(scale)
    scale, zero = (spread(each, x, axis, block_size) for each in (scale, held(zero)))
    return saturated(cast(x, dtype), SubByte(zero, kind) if kind else zero, cast(scale, dtype))


@operator("com.microsoft.DequantizeLinear")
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
    dtype = numpy_type(output_dtype) if output_dtype else dtype_of(scale)

    def element(q: Value, step: Value, offset: Value | None = None) -> Value:
        centred = (
            q.astype("int32") if offset is None else q.astype("int32") - offset.astype("int32")
        )
        return (centred.astype("float32") * step).astype(dtype)

    parameters = [spread(each, x, axis, block_size) for each in (scale, zero) if each is not None]
    return mapped("dequantize", element, x, *parameters)


@operator("DynamicQuantizeLinear")
def dynamic_quantize(x: Data) -> Data:
    """As in ONNX Runtime, a tensor of zeros gets the scale 1."""
    axes = tuple(range(x.ndim))
    low, high = np.minimum(least(x, axes, False), 0), np.maximum(greatest(x, axes, False), 0)
    scale = np.where(high == low, 1, (high - low) / 255)
    zero = saturated(-low, np.zeros((), np.uint8), scale)
    return saturated(x, zero, scale), scale, zero


@operator("com.microsoft.MatMulInteger16")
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
    factor = widened(spread(a_scale, a, -2)) * widened(spread(b_scale, sums, -1))
    factor = factor / widened(spread(y_scale, sums, -2))
    return saturated(sums * factor, spread(y_zero, sums, -2))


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
    factor = scalar(x_scale) * spread(w_scale, sums, 1) / scalar(y_scale)
    return saturated(sums * factor, scalar(y_zero))
