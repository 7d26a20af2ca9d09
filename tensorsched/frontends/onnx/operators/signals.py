"""Fourier transforms, as products with a matrix, and mel filters."""

import math

import numpy as np
from numpy.lib.array_utils import normalize_axis_index
from numpy.lib.stride_tricks import sliding_window_view

from tensorsched.frontends.onnx.operators.registry import operator
from tensorsched.frontends.onnx.values import Data, cast, dtype_of, number, numpy_type, tensor
from tensorsched.language import Value, compute
from tensorsched.language import functions as f

_DIRECT = "a product with a matrix in float64, not a fast transform"


@operator("DFT", since=20, note=_DIRECT)
def dft(
    x: Data, length: Data = None, axis: Data = -2, *, inverse: int = 0, onesided: int = 0
) -> Data:
    """The last axis holds the real part, and the imaginary one if there is one."""
    along = normalize_axis_index(-2 if axis is None else number(axis, "the axis"), x.ndim)
    size, gives_reals = x.shape[along], bool(inverse and onesided)
    usual = 2 * (size - 1) if gives_reals else size
    period = usual if length is None else number(length, "the length")
    half = period // 2 + 1
    used, made = min(size, half if gives_reals else period), half if onesided > inverse else period

    def factor(k: Value, part: Value, j: Value, result_part: Value) -> Value:
        # A quarter turn gives a rounding error and no exact 0, as in any fast transform. Vocoders
        # rely on that, since they divide a bin's two parts to get its phase.
        turn = 4 * (j * (k if inverse else -k) % period) + (part - result_part) * period
        value = f.cos(turn * (math.pi / 2 / period))
        value = f.where((k == 0) | (2 * k == period), value, 2 * value) if gives_reals else value
        return value / period if inverse else value

    matrix = compute((used, x.shape[-1], made, 2 - gives_reals), factor, name="dft.matrix")
    rows = np.moveaxis(cast(tensor(x), np.float64), along, -2)[..., :used, :]
    return cast(np.moveaxis(np.tensordot(rows, tensor(matrix), 2), -2, along), dtype_of(x))


@operator("DFT", note=_DIRECT)
def dft_along_first(x: Data, length: Data = None, *, axis: int = 1, **options: int) -> Data:
    return dft(x, length, axis, **options)


@operator("STFT", note=_DIRECT)
def stft(
    x: Data, step: Data, window: Data = None, length: Data = None, *, onesided: int = 1
) -> Data:
    x = (
        x[..., None] if x.ndim == 2 else x
    )  # PyTorch exports a real signal with no axis for its parts.
    usual = x.shape[1] if window is None else window.shape[0]
    size = usual if length is None else number(length, "the frame length")
    frames = sliding_window_view(tensor(x), size, 1)[:, :: number(step, "the frame step")]
    return dft((frames if window is None else frames * window).mT, onesided=onesided)


@operator("MelWeightMatrix")
def mel_weights(
    bins: Data, length: Data, rate: Data, lowest: Data, highest: Data, *, output_datatype: int = 1
) -> Data:
    count, size, rate, *hertz = (
        number(x, "each input") for x in (bins, length, rate, lowest, highest)
    )
    low, high = np.log1p(np.array(hertz) / 700)
    edges = (size + 1) * 700 * np.expm1(np.linspace(low, high, count + 2, endpoint=False)) // rate
    left, peak, right, row = edges[:-2], edges[1:-1], edges[2:], np.arange(size // 2 + 1)[:, None]
    slopes = np.where(row < peak, (row - left) / (peak - left), (right - row) / (right - peak))
    return np.where(row == peak, 1, np.maximum(slopes, 0)).astype(numpy_type(output_datatype))
