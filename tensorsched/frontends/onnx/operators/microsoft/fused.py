"""Activations, alone or joined with a bias, a product or a convolution."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tensorsched import ops
from tensorsched.frontends.onnx.operators import elementwise, products, windows
from tensorsched.frontends.onnx.operators.recurrent import activation_named
from tensorsched.frontends.onnx.operators.registry import operator
from tensorsched.frontends.onnx.values import Data, tensor


def plus(x: Data, *others: Data) -> Data:
    """The sum of those that are not left out."""
    return sum((each for each in others if each is not None), tensor(x))


def channels_first(x: Data) -> Data:
    return np.moveaxis(tensor(x), -1, 1)


def on_channels_first(function: Callable[[Data], Data], x: Data, is_last: int = 1) -> Data:
    """Applies a function of images with the channels first to one that may have them last."""
    return np.moveaxis(tensor(function(channels_first(x))), 1, -1) if is_last else function(x)


def _activated(x: Data, name: str, parameters: Sequence[float | None]) -> Data:
    if name == "Clip":
        return elementwise.clip(x, *(np.array(each, x.dtype) for each in parameters))
    given = [[] if each is None else [each] for each in (*parameters, None, None)]
    return activation_named(name, [*map(iter, given)])(x) if name else x


@operator("com.microsoft.Gelu")
@operator("com.microsoft.BiasGelu")
def gelu(x: Data, bias: Data = None) -> Data:
    return ops.gelu(plus(x, bias))


@operator("com.microsoft.FastGelu")
def fast_gelu(x: Data, bias: Data = None) -> Data:
    return ops.gelu(plus(x, bias), approximate="tanh")


@operator("com.microsoft.QuickGelu")
def quick_gelu(x: Data, *, alpha: float = 1.702) -> Data:
    return ops.silu(tensor(x)) if alpha == 1 else tensor(x) * elementwise.sigmoid(x * alpha)


@operator("com.microsoft.BiasSplitGelu")
def gated_gelu(x: Data, bias: Data) -> Data:
    value, gate = np.split(plus(x, bias), 2, -1)
    return value * gelu(gate)


@operator("com.microsoft.BiasAdd")
def bias_add(x: Data, bias: Data, skip: Data) -> Data:
    return plus(x, bias, skip)


@operator("com.microsoft.GemmFastGelu")
def matmul_fast_gelu(x: Data, weights: Data, bias: Data = None) -> Data:
    return fast_gelu(products.matmul(x, weights), bias)


@operator("com.microsoft.TransposeMatMul")
@operator("com.microsoft.FusedMatMul")
def fused_matmul(
    a: Data,
    b: Data,
    *,
    alpha: float = 1.0,
    transA: int = 0,
    transB: int = 0,
    transBatchA: int = 0,
    transBatchB: int = 0,
) -> Data:
    def arranged(x: Data, moves_first_axis: int, is_transposed: int) -> Data:
        x = np.moveaxis(tensor(x), 0, -2) if moves_first_axis else tensor(x)
        return x.mT if is_transposed and x.ndim > 1 else x

    y = arranged(a, transBatchA, transA) @ arranged(b, transBatchB, transB)
    return y if alpha == 1 else y * alpha


@operator("com.microsoft.FusedGemm")
def fused_gemm(
    a: Data,
    b: Data,
    c: Data = None,
    *,
    activation: str = "",
    activation_alpha: float | None = None,
    activation_beta: float | None = None,
    activation_gamma: float | None = None,
    **options: Any,
) -> Data:
    y = tensor(products.gemm(a, b, c, **options))
    if activation == "Selu":
        alpha, gamma = (
            activation_alpha or 1.6732632423543772,
            activation_gamma or 1.0507009873554805,
        )
        return _activated(y, "Elu", [alpha]) * gamma
    return _activated(y, activation, [activation_alpha, activation_beta])


@operator("com.microsoft.FusedConv")
def fused_conv(
    x: Data,
    w: Data,
    bias: Data = None,
    skip: Data = None,
    *,
    activation: str = "",
    activation_params: Sequence[float] = (),
    **window: Any,
) -> Data:
    y = plus(windows.conv(x, w, bias, **window), skip)
    return _activated(y, activation, activation_params)


@operator("com.microsoft.NhwcConv")
def channels_last_conv(x: Data, w: Data, bias: Data = None, **window: Any) -> Data:
    return on_channels_first(lambda y: windows.conv(y, channels_first(w), bias, **window), x)


@operator("com.microsoft.NhwcMaxPool")
def channels_last_max_pool(x: Data, **window: Any) -> Data:
    return on_channels_first(lambda y: windows.max_pool(y, outputs=(), **window), x)
