"""Convolutions of one square NHWC image with constant HWIO weights."""

import functools
import math
import operator
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from benchmarks.families.base import Array, Case, Shapes, Way, Ways

NCHW = (0, 3, 1, 2)
OIHW = (3, 2, 0, 1)


def to_nhwc(y: Array) -> Array:
    return y.transpose(0, 2, 3, 1)


@dataclass(frozen=True, kw_only=True)
class Window(Case):
    """The geometry of a square window, padded by half its size."""

    size: int
    channels: int
    kernel: int
    stride: int = 1

    @property
    def pad(self) -> int:
        return self.kernel // 2

    @property
    def image_shape(self) -> tuple[int, ...]:
        return (1, self.size, self.size, self.channels)

    @property
    def out_size(self) -> int:
        return (self.size + 2 * self.pad - self.kernel) // self.stride + 1

    @property
    def flops(self) -> int:
        return 2 * self.out_size**2 * math.prod(self.shapes["w"])

    @property
    def pad_widths(self) -> list[tuple[int, int]]:
        return [(0, 0), (self.pad, self.pad), (self.pad, self.pad), (0, 0)]

    def windows(self, x: Array) -> Array:
        """A view indexed by batch, row, column, channel, window row and window column."""
        padded = np.pad(x, self.pad_widths) if self.pad else x
        view = sliding_window_view(padded, (self.kernel, self.kernel), axis=(1, 2))
        return view[:, :: self.stride, :: self.stride]

    def jax_conv(self, x: Any, w: Any, groups: int = 1) -> Any:
        from jax import lax

        return lax.conv_general_dilated(
            x,
            w,
            (self.stride, self.stride),
            self.pad_widths[1:3],
            dimension_numbers=("NHWC", "HWIO", "NHWC"),
            feature_group_count=groups,
        )

    def torch_ways(self, x: Array, w: Array, bias: Array | None, groups: int) -> Ways:
        """With a bias comes a ReLU."""
        import torch

        geometry = [self.pad] * 2, [self.stride] * 2, [1, 1], groups
        x, w = x.transpose(NCHW), w.transpose(OIHW)
        biases = [] if bias is None else [bias]

        def conv(x: Any, w: Any, bias: Any = None) -> Any:
            y = torch.conv2d(x, w, bias, self.stride, self.pad, 1, groups)
            return y if bias is None else y.relu_()

        channels_last = w.transpose(0, 2, 3, 1).copy().transpose(NCHW)
        yield Way("channels last", conv, [x], [channels_last, *biases], to_nhwc)
        yield Way("NCHW", conv, [x.copy()], [w.copy(), *biases], to_nhwc, eager_only=True)
        if torch.backends.mkldnn.is_available():  # type: ignore[no-untyped-call]
            onednn = torch.ops.mkldnn
            packed = onednn._reorder_convolution_weight(torch.tensor(w.copy()), *geometry, x.shape)
            fused = onednn._convolution_pointwise.default
            activation = "none" if bias is None else "relu"
            yield Way(
                "oneDNN, weights packed",
                lambda x, bias=None: fused(x, packed, bias, *geometry, activation, [], ""),
                [x],
                biases,
                to_nhwc,
                eager_only=True,
            )

    def onnx_conv(self, groups: int = 1) -> str:
        return f"Conv<pads={[self.pad] * 4}, strides={[self.stride] * 2}, group={groups}>"


@dataclass(frozen=True, kw_only=True)
class ConvBiasRelu(Window):
    filters: int

    constant_names: ClassVar[tuple[str, ...]] = ("w", "bias")

    @property
    def shapes(self) -> Shapes:
        weights = (self.kernel, self.kernel, self.channels, self.filters)
        return {"x": self.image_shape, "w": weights, "bias": (self.filters,)}

    @property
    def result_shape(self) -> tuple[int, ...]:
        return (1, self.out_size, self.out_size, self.filters)

    def define(self, x: Any, w: Any, bias: Any) -> Any:
        from tensorsched import ops

        return ops.relu(ops.conv(x, w, bias, stride=self.stride, padding=self.pad, layout="NHWC"))

    def numpy(self, x: Array, w: Array, bias: Array) -> Ways:
        def conv(x: Array, w: Array, bias: Array) -> Array:
            y: Array = self.windows(x).transpose(0, 1, 2, 4, 5, 3).reshape(-1, len(w)) @ w
            y += bias
            return np.maximum(y, 0, out=y).reshape(self.result_shape)

        yield Way("windows as a matrix", conv, [x], [w.reshape(-1, self.filters), bias])

    def torch(self, x: Array, w: Array, bias: Array) -> Ways:
        return self.torch_ways(x, w, bias, groups=1)

    def jax(self, x: Array, w: Array, bias: Array) -> Ways:
        from jax.nn import relu

        yield Way("NHWC", lambda x, w, bias: relu(self.jax_conv(x, w) + bias), [x], [w, bias])
        if self.kernel == self.stride == 1:
            yield Way("matmul", lambda x, w, bias: relu(x @ w + bias), [x], [w[0, 0], bias])

    def onnx(self, x: Array, w: Array, bias: Array) -> Ways:
        code = f"c = {self.onnx_conv()}(x0, x1, x2) \n y = Relu(c)"
        yield Way("NCHW", code, [x.transpose(NCHW).copy()], [w.transpose(OIHW), bias], to_nhwc)
        if self.kernel == self.stride == 1:
            yield Way(
                "Gemm",
                "c = Gemm(x0, x1, x2) \n y = Relu(c)",
                [x.reshape(-1, self.channels)],
                [w[0, 0], bias],
                lambda y: y.reshape(self.result_shape),
            )

    def tvm(self, x: Any, w: Any, bias: Any) -> Any:
        from tvm import topi

        return topi.nn.relu(topi.nn.conv2d_nhwc(x, w, self.stride, self.pad, 1) + bias)


class Depthwise(Window):
    constant_names = ("w",)

    @property
    def shapes(self) -> Shapes:
        return {"x": self.image_shape, "w": (self.kernel, self.kernel, 1, self.channels)}

    @property
    def result_shape(self) -> tuple[int, ...]:
        return (1, self.out_size, self.out_size, self.channels)

    def define(self, x: Any, w: Any) -> Any:
        from tensorsched import ops

        return ops.conv(
            x, w, stride=self.stride, padding=self.pad, groups=self.channels, layout="NHWC"
        )

    def shifted_sum(self, padded: Any, w: Any) -> Any:
        """One product for each weight position, which a compiler can fuse into one loop."""
        span = (self.out_size - 1) * self.stride + 1
        terms = [
            padded[:, i : i + span : self.stride, j : j + span : self.stride] * w[i, j, 0]
            for i in range(self.kernel)
            for j in range(self.kernel)
        ]
        return functools.reduce(operator.add, terms)

    def numpy(self, x: Array, w: Array) -> Ways:
        yield Way(
            "einsum",
            lambda x, w: np.einsum("nhwcij,ijc->nhwc", self.windows(x), w),
            [x],
            [w[:, :, 0]],
        )

    def torch(self, x: Array, w: Array) -> Ways:
        from torch.nn.functional import pad

        yield from self.torch_ways(x, w, None, groups=self.channels)
        widths = [0, 0, *[self.pad] * 4]
        yield Way("shifted sum", lambda x, w: self.shifted_sum(pad(x, widths), w), [x], [w])

    def jax(self, x: Array, w: Array) -> Ways:
        from jax.numpy import pad

        yield Way("NHWC", lambda x, w: self.jax_conv(x, w, self.channels), [x], [w])
        yield Way(
            "shifted sum", lambda x, w: self.shifted_sum(pad(x, self.pad_widths), w), [x], [w]
        )

    def onnx(self, x: Array, w: Array) -> Ways:
        code = f"y = {self.onnx_conv(self.channels)}(x0, x1)"
        yield Way("NCHW", code, [x.transpose(NCHW).copy()], [w.transpose(OIHW)], to_nhwc)

    def tvm(self, x: Any, w: Any) -> Any:
        from tvm import topi

        return topi.nn.depthwise_conv2d_nhwc(x, w, self.stride, self.pad, 1, kernel_layout="HWIO")
