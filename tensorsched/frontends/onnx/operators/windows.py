"""Convolutions and pools."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from tensorsched import ops
from tensorsched.frontends.onnx.operators.reductions import greatest, total
from tensorsched.frontends.onnx.operators.registry import operator
from tensorsched.frontends.onnx.values import (
    Data,
    Unsupported,
    cast,
    dtype_of,
    integers,
    tensor,
    widened,
)
from tensorsched.ir.extents import ceil_div
from tensorsched.language import Value, compute, reduce_axis, reductions
from tensorsched.language import functions as f
from tensorsched.language.sizes import at_least, at_most
from tensorsched.ops import checks
from tensorsched.ops.movement import inside
from tensorsched.ops.windows import Layout, Slide, slides_of, with_padding

Sizes = Sequence[int]
_AUTO_PADS = "NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER", ""


def slides(
    x: Data,
    kernel_shape: Sizes,
    strides: Sizes = (),
    dilations: Sizes = (),
    pads: Sizes = (),
    auto_pad: str = "NOTSET",
) -> list[Slide]:
    """The window's way along each spatial axis, from the attributes that all of these share."""
    checks.choice(auto_pad, _AUTO_PADS, "auto_pad")
    image = Layout("the operator", x, "NCHW")
    found = slides_of("the operator", image, kernel_shape, strides or 1, dilations or 1)
    if auto_pad.startswith("SAME"):
        found = with_padding("the operator", found, "same")
        is_upper = auto_pad == "SAME_UPPER"
        return [s if is_upper else replace(s, before=s.after, after=s.before) for s in found]
    if auto_pad == "VALID" or not pads:
        return found
    widths = list(zip(pads[: len(found)], pads[len(found) :], strict=True))
    return with_padding("the operator", found, widths)


def _options(found: Sequence[Slide]) -> dict[str, Any]:
    return {
        "stride": [each.stride for each in found],
        "dilation": [each.dilation for each in found],
        "padding": [(each.before, each.after) for each in found],
    }


@operator("Conv", note="1 to 3 spatial axes")
def conv(
    x: Data, w: Data, b: Data = None, *, group: int = 1, kernel_shape: Sizes = (), **window: Any
) -> Data:
    options = _options(slides(x, w.shape[2:], **window))
    return ops.conv(tensor(x), tensor(w), tensor(b), groups=group, **options)


@operator("ConvTranspose", note="1 to 3 spatial axes")
def conv_transpose(
    x: Data,
    w: Data,
    b: Data = None,
    *,
    group: int = 1,
    kernel_shape: Sizes = (),
    output_padding: Sizes = (),
    output_shape: Sizes = (),
    auto_pad: str = "NOTSET",
    **window: Any,
) -> Data:
    checks.choice(auto_pad, _AUTO_PADS, "auto_pad")
    found = slides(x, w.shape[2:], auto_pad="VALID" if auto_pad == "VALID" else "", **window)
    extra = list(output_padding or [0] * len(found))
    if not output_shape and auto_pad.startswith("SAME"):
        output_shape = [each.size * each.stride for each in found]
    for n, size in enumerate(output_shape[-len(found) :]):
        spare = (found[n].size - 1) * found[n].stride + found[n].reach + extra[n] - size
        extra[n], spare = extra[n] + max(-spare, 0), max(spare, 0)
        before = spare // 2 if auto_pad == "SAME_UPPER" else spare - spare // 2
        found[n] = replace(found[n], before=before, after=spare - before)
    operands = tensor(x), tensor(w), tensor(b)
    return ops.conv_transpose(*operands, groups=group, output_padding=extra, **_options(found))


def _rounded_up(slide: Slide) -> Slide:
    """With room for a last window that hangs over the end, unless it starts in the padding."""
    places = ceil_div(slide.before + slide.size + slide.after - slide.reach, slide.stride) + 1
    starting_before = ceil_div(slide.before + slide.size, slide.stride)
    return slide.with_places(at_least(at_most(places, starting_before), places - 1))


def _pooled(found: Sequence[Slide], lead: Sizes, element: Callable[..., Any], name: str) -> Data:
    """`element` gets the leading indices, the positions in the unpadded input, and the taps."""
    taps = [reduce_axis(each.kernel, name=each.tap) for each in found]

    def window(*i: Value) -> Any:
        triples = zip(found, i[len(lead) :], taps, strict=True)
        positions = [place * s.stride + tap * s.dilation - s.before for s, place, tap in triples]
        return element(i[: len(lead)], positions, taps)

    return compute([*lead, *(each.places for each in found)], window, name=name)


def _window_sums(x: Data, found: Sequence[Slide], name: str) -> Data:
    def element(lead: Any, positions: Any, taps: Any) -> Value:
        return reductions.sum(
            f.where(inside(positions, x.shape[2:]), x[(*lead, *positions)], 0), taps
        )

    return _pooled(found, x.shape[:2], element, name)


@operator("MaxPool", note="1 to 3 spatial axes")
def max_pool(
    x: Data, *, ceil_mode: int = 0, storage_order: int = 0, outputs: Sequence[str], **window: Any
) -> Data:
    x, found = tensor(x), slides(x, **window)
    found = [_rounded_up(each) if ceil_mode else each for each in found]
    y = ops.max_pool(x, [each.kernel for each in found], **_options(found))
    if not any(outputs[1:]):
        return y
    sizes = x.shape[2:]
    steps = [math.prod(sizes[:n] if storage_order else sizes[n + 1 :]) for n in range(len(sizes))]

    def first_best(lead: Any, positions: Any, taps: Any) -> Value:
        places = [
            (p - t * s.dilation + s.before) // s.stride
            for p, t, s in zip(positions, taps, found, strict=True)
        ]
        value, best = x[(*lead, *positions)], y[(*lead, *places)]
        return reductions.argmax(
            f.where(inside(positions, sizes), (value == best) | f.isnan(value), False), taps
        )

    chosen = _pooled(found, x.shape[:2], first_best, "max_pool.tap")

    def flat_index(*i: Value) -> Value:
        index: Value = (i[0] * x.shape[1] + i[1]) * math.prod(sizes)
        tap = chosen[i]
        for place, s, step in reversed(list(zip(i[2:], found, steps, strict=True))):
            index += (place * s.stride + tap % s.kernel * s.dilation - s.before) * step
            tap //= s.kernel
        return index

    return y, compute(y.shape, flat_index, name="max_pool.indices")


@operator("AveragePool", note="1 to 3 spatial axes")
def average_pool(x: Data, *, ceil_mode: int = 0, count_include_pad: int = 0, **window: Any) -> Data:
    x, given = tensor(x), slides(x, **window)
    options = _options(given)
    if set(options.pop("dilation")) == {1}:
        options.update(ceil_mode=bool(ceil_mode), count_include_pad=bool(count_include_pad))
        return ops.avg_pool(x, [each.kernel for each in given], **options)
    found = [_rounded_up(each) if ceil_mode else each for each in given]
    if count_include_pad and found != given:
        raise Unsupported(
            "ONNX's tests and ONNX Runtime disagree on how count_include_pad counts a dilated "
            "window that hangs over the end"
        )
    sums = _window_sums(tensor(widened(x)), found, "avg_pool.sum")

    def count(_: Any, positions: Any, taps: Any) -> Value:
        is_counted = inside(positions, x.shape[2:]) | bool(count_include_pad)
        return reductions.sum(is_counted, taps, dtype=sums.dtype)

    return cast(sums / _pooled(found, (), count, "avg_pool.count"), dtype_of(x))


@operator("LpPool", note="1 to 3 spatial axes")
def lp_pool(x: Data, *, p: int = 2, ceil_mode: int = 0, **window: Any) -> Data:
    found = [_rounded_up(each) if ceil_mode else each for each in slides(x, **window)]
    sums = _window_sums(abs(tensor(widened(x))) ** p, found, "lp_pool")
    return cast(sums ** (1 / p), dtype_of(x))


@operator("GlobalAveragePool")
def global_average_pool(x: Data) -> Data:
    return np.mean(tensor(x), tuple(range(2, x.ndim)), keepdims=True)


@operator("GlobalMaxPool")
def global_max_pool(x: Data) -> Data:
    return greatest(x, tuple(range(2, x.ndim)), True)


@operator("GlobalLpPool")
def global_lp_pool(x: Data, *, p: int = 2) -> Data:
    sums = total(abs(widened(x)) ** p, tuple(range(2, x.ndim)), True)
    return cast(sums ** (1 / p), dtype_of(x))


@operator("Col2Im", note="1 to 3 spatial axes")
def columns_to_image(x: Data, image_shape: Data, block_shape: Data, **window: Any) -> Data:
    sizes, block = integers(image_shape, "the image's shape"), integers(block_shape, "the block")
    lead = x.shape[0], x.shape[1] // math.prod(block)
    found = slides(np.empty((*lead, *sizes), []), block, **window)
    counts, taps = [each.places for each in found], [reduce_axis(size) for size in block]
    columns = tensor(x).reshape(*lead, *block, *counts)

    def element(*i: Value) -> Value:
        starts = [p + s.before - k * s.dilation for p, s, k in zip(i[2:], found, taps, strict=True)]
        places = [start // s.stride for start, s in zip(starts, found, strict=True)]
        is_hit = inside(places, counts)
        for start, s in zip(starts, found, strict=True):
            is_hit &= start % s.stride == 0
        return reductions.sum(f.where(is_hit, columns[(*i[:2], *taps, *places)], False), taps)

    return compute((*lead, *sizes), element, name="col2im")
