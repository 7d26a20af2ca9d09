"""Convolutions and pools, against NumPy on channels-first arrays."""

import numpy as np
import pytest

import tensorsched as ts
from tensorsched import ops


def per_axis(value, x):
    return np.broadcast_to(value, x.ndim - 2)


def padded(x, padding, fill=0):
    widths = padding if np.ndim(padding) == 2 else [(n, n) for n in per_axis(padding, x)]
    return np.pad(x, [(0, 0), (0, 0), *widths], constant_values=fill)


def windows(x, kernel, stride, dilation=1):
    """For each position in the window, the slices of `x` that it visits."""
    kernel, stride, dilation = (per_axis(each, x) for each in (kernel, stride, dilation))
    stops = x.shape[2:] - (kernel - 1) * dilation
    for tap in np.ndindex(*kernel):
        yield tap, (..., *map(slice, tap * dilation, tap * dilation + stops, stride))


def numpy_conv(x, w, stride=1, padding=0, dilation=1, groups=1):
    x, y = padded(x, padding), 0
    for tap, part in windows(x, w.shape[2:], stride, dilation):
        pairs = zip(np.split(x[part], groups, 1), np.split(w[(..., *tap)], groups), strict=True)
        y += np.concatenate([np.einsum("ni...,oi->no...", *pair) for pair in pairs], 1)
    return y


def numpy_conv_transpose(x, w, stride=1, padding=0, output_padding=0, dilation=1, groups=1):
    sizes = np.subtract(x.shape[2:], 1) * stride + np.subtract(w.shape[2:], 1) * dilation + 1
    y = np.zeros((len(x), w.shape[1] * groups, *sizes))
    for tap, part in windows(y, w.shape[2:], stride, dilation):
        pairs = zip(np.split(x, groups, 1), np.split(w[(..., *tap)], groups), strict=True)
        y[part] += np.concatenate([np.einsum("ni...,io->no...", *pair) for pair in pairs], 1)
    y = padded(y, [(0, n) for n in per_axis(output_padding, x)])
    cut = per_axis(padding, x)
    return y[(..., *map(slice, cut, y.shape[2:] - cut))]


def channels_last(x):
    return np.moveaxis(x, 1, -1)


@pytest.mark.parametrize("layout", ["NCHW", "NHWC"])
@pytest.mark.parametrize(
    ("image", "weight", "options"),
    [
        ((2, 3, 9), (4, 3, 3), {"stride": 2, "padding": 1}),
        ((1, 3, 8, 7), (5, 3, 3, 2), {"padding": (1, 0), "dilation": (1, 2)}),
        ((1, 4, 5, 5), (3, 4, 1, 1), {}),
        ((2, 6, 6, 6), (4, 3, 3, 3), {"groups": 2, "padding": [(0, 1), (2, 0)]}),
        ((1, 5, 7, 7), (5, 1, 3, 3), {"groups": 5, "padding": 1, "stride": 2}),
        ((1, 3, 6, 6), (6, 1, 2, 2), {"groups": 3}),
        ((1, 2, 4, 5, 6), (3, 2, 2, 3, 2), {"stride": (1, 2, 3), "padding": 1}),
    ],
)
def test_conv(check, normal, image, weight, options, layout):
    x, w, bias = normal(*image), normal(*weight), normal(weight[0])
    y = numpy_conv(x, w, **options) + bias.reshape(-1, *[1] * (x.ndim - 2))
    if layout == "NHWC":
        x, w, y = channels_last(x), np.moveaxis(w, (0, 1), (-1, -2)), channels_last(y)
    check(y, ops.conv, x, w, bias, layout=layout, **options)


def test_conv_padding_by_name(check, normal):
    x, w = normal(1, 2, 6, 7), normal(3, 2, 4, 3)
    check(numpy_conv(x, w, padding=[(1, 2), (1, 1)]), ops.conv, x, w, padding="same")
    check(numpy_conv(x, w), ops.conv, x, w, padding="valid")


def test_conv_widens_before_it_multiplies(check, normal):
    x, w = (normal(1, 8, 5, 5) * 40).astype("int8"), (normal(4, 8, 3, 3) * 40).astype("int8")
    y = numpy_conv(x.astype("int32"), w, padding=1)
    check(y, ops.conv, x, w, padding=1, out_dtype="int32", dtype="int32")


def test_conv_stages_are_plain(stages):
    found = stages(ops.conv, (1, 8, 8, 4), (3, 3, 4, 6), (6,), padding=1, layout="NHWC")
    assert list(found) == ["conv.padded", "conv.sum", "conv"]
    assert [axis.name for axis in found["conv.sum"].reduce_axes] == ["kh", "kw", "kc"]
    (depthwise,) = stages(ops.conv, (1, 4, 8, 8), (4, 1, 3, 1), groups=4).values()
    assert [axis.name for axis in depthwise.reduce_axes] == ["kh"]
    for stage in (found["conv.sum"], depthwise):
        assert not set("/%") & set(str(stage.expressions))


@pytest.mark.parametrize(
    ("image", "weight", "options"),
    [
        ((2, 3, 5), (3, 4, 3), {}),
        ((1, 2, 5), (2, 2, 2), {"stride": 5, "output_padding": 3}),
        ((1, 2, 5), (2, 2, 5), {"stride": 6, "dilation": 4, "padding": 2}),
        ((1, 2, 5), (2, 2, 7), {"stride": 5, "dilation": 3}),
        ((1, 3, 4, 5), (3, 2, 3, 3), {"stride": 2, "padding": 1, "output_padding": 1}),
        ((1, 4, 4, 3), (4, 3, 4, 2), {"stride": 2, "dilation": (1, 2), "groups": 2}),
        ((1, 2, 2, 3, 3), (2, 2, 2, 3, 2), {"stride": (2, 2, 1)}),
    ],
)
def test_conv_transpose(check, normal, image, weight, options):
    x, w = normal(*image), normal(*weight)
    y = numpy_conv_transpose(x, w, **options)
    check(y, ops.conv_transpose, x, w, **options)
    x, w, bias = channels_last(x), np.moveaxis(w, (0, 1), (-2, -1)), normal(y.shape[1])
    check(channels_last(y) + bias, ops.conv_transpose, x, w, bias, layout="NHWC", **options)


def test_conv_transpose_spreads_nan_no_further_than_its_window(check, normal):
    x, w = normal(1, 1, 6), normal(1, 1, 3)
    x[0, 0, 2] = np.nan
    check(numpy_conv_transpose(x, w, stride=2), ops.conv_transpose, x, w, stride=2)


def stacked(x, *geometry):
    return np.stack([x[part] for _, part in windows(x, *geometry)])


def test_max_pool(check, normal):
    x = normal(2, 3, 7, 8) - 3
    x[0, 0, 3, 3] = np.nan
    check(stacked(x, 2, 2).max(0), ops.max_pool, x, 2)
    y = channels_last(stacked(padded(x, 1, -np.inf), (3, 2), 2, (1, 2)).max(0))
    options = {"stride": 2, "padding": 1, "dilation": (1, 2), "layout": "NHWC"}
    check(y, ops.max_pool, channels_last(x), (3, 2), **options)


def test_max_pool_pads_integers_with_their_lowest(check):
    x = np.array([[[-5, -7, -128, -9]]], np.int8)
    check([[[-5, -7, -9]]], ops.max_pool, x, 2, padding=1, dtype="int8")


def test_ceil_mode_adds_a_window_only_if_it_starts_inside(check):
    x = np.arange(5, dtype=np.float32).reshape(1, 1, 5)
    check([[[1, 3, 4]]], ops.max_pool, x, 2, ceil_mode=True)
    check([[[0, 2, 4]]], ops.max_pool, x, 2, padding=1, ceil_mode=True)
    check([[[0.5, 2.5, 4]]], ops.avg_pool, x, 2, ceil_mode=True)


def test_avg_pool(check, normal):
    x = normal(1, 2, 5, 6, 4)
    options = {"stride": 2, "padding": 1}
    check(stacked(padded(x, 1), 3, 2).mean(0), ops.avg_pool, x, 3, **options)
    y = np.nanmean(stacked(padded(x, 1, np.nan), 3, 2), 0)
    check(y, ops.avg_pool, x, 3, count_include_pad=False, **options)


@pytest.mark.parametrize(
    ("operator", "shapes", "options", "message"),
    [
        (ops.conv, [(3, 8), (4, 3)], {}, "1 to 3 spatial axes"),
        (ops.conv, [(1, 3, 8), (4, 2, 3)], {}, r"\(out, in / groups, w\), where in is 3"),
        (ops.conv, [(1, 3, 8), (4,)], {}, "does not fit"),
        (ops.conv, [(1, 4, 8), (3, 2, 3)], {"groups": 2}, "groups divides"),
        (ops.conv, [(1, 3, 8), (4, 3, 3), (3,)], {}, r"bias must have shape \(4,\)"),
        (ops.conv, [(1, 3, 2), (4, 3, 3)], {}, "spans 3 elements"),
        (ops.conv, [(1, 3, 8), (4, 3, 3)], {"stride": 0}, "stride must be at least 1"),
        (ops.conv, [(1, 3, 8), (4, 3, 3)], {"stride": 1.5}, "whole number"),
        (ops.conv, [(1, 3, 8), (4, 3, 3)], {"padding": (1, 1)}, "padding must be one"),
        (ops.conv, [(1, 3, 8), (4, 3, 3)], {"padding": "full"}, "'valid', 'same'"),
        (ops.conv, [(1, 3, 8), (4, 3, 3)], {"layout": "NCW"}, "'NCHW', 'NHWC'"),
        (ops.conv_transpose, [(1, 3, 2), (3, 4, 3)], {"padding": 2}, "less padding"),
        (ops.conv_transpose, [(1, 3, 2), (4, 3, 3)], {}, r"\(in, out / groups, w\)"),
        (ops.max_pool, [(1, 3, 2)], {"kernel_size": 3}, "spans 3 elements"),
    ],
)
def test_bad_arguments(operator, shapes, options, message):
    with pytest.raises(ts.ComputeError, match=message):
        operator(*map(ts.placeholder, shapes), **options)
