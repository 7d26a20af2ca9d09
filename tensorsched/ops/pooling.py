"""The maximum or the mean of each window."""

import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from tensorsched.language import Tensor, Value, argmax, maximum, minimum, where
from tensorsched.language.sizes import at_least, at_most
from tensorsched.ops import checks
from tensorsched.ops.elements import Index, greatest, running_over, stage, total, widened
from tensorsched.ops.windows import (
    Layout,
    Padding,
    PerAxis,
    Slide,
    refuse_misfits,
    slides_of,
    with_padding,
)


def max_pool(
    x: Tensor,
    /,
    kernel_size: PerAxis,
    *,
    stride: PerAxis | None = None,
    padding: Padding = 0,
    dilation: PerAxis = 1,
    ceil_mode: bool = False,
    layout: str = "NCHW",
    name: str = "max_pool",
) -> Tensor:
    """Each window's greatest element, in 1 to 3 dimensions. The stride defaults to the window."""
    image, slides = _max_windows(x, kernel_size, stride, padding, dilation, ceil_mode, layout)
    lowest = -math.inf if "float" in x.dtype else 0 if x.dtype == "bool" else np.iinfo(x.dtype).min
    return _pooled(x, image, slides, greatest, lowest, name)


def first_maxima(x: Tensor, kernel_size: PerAxis, **window: Any) -> Tensor:
    """As `max_pool` of floats, but only the first of a window's equal maxima gets a gradient."""
    image, slides = _max_windows(x, kernel_size, layout="NCHW", **window)

    def first(value: Value, taps: Iterable[Index]) -> Value:
        number: Index = 0
        for tap, slide in zip(taps := [*taps], slides, strict=True):
            number = number * slide.kernel + tap
        loops = [each for each in taps if isinstance(each, Value)]
        winner = argmax(value, loops).astype("int32") if loops else 0
        return total(where(winner == number, value, 0), taps)

    return _pooled(x, image, slides, first, -math.inf, "max_pool")


def _max_windows(
    x: Tensor,
    kernel_size: PerAxis,
    stride: PerAxis | None,
    padding: Padding,
    dilation: PerAxis,
    ceil_mode: bool,
    layout: str,
) -> tuple[Layout, list[Slide]]:
    checks.tensors("max_pool", input=x)
    image = Layout("max_pool", x, layout)
    stride = kernel_size if stride is None else stride
    slides = slides_of("max_pool", image, kernel_size, stride, dilation)
    return image, _placed("max_pool", with_padding("max_pool", slides, padding), ceil_mode)


def avg_pool(
    x: Tensor,
    /,
    kernel_size: PerAxis,
    *,
    stride: PerAxis | None = None,
    padding: Padding = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    layout: str = "NCHW",
    name: str = "avg_pool",
) -> Tensor:
    """Each window's mean, in 1 to 3 dimensions. The stride defaults to the window."""
    checks.floats("avg_pool", input=x)
    image = Layout("avg_pool", x, layout)
    stride = kernel_size if stride is None else stride
    slides = with_padding("avg_pool", slides_of("avg_pool", image, kernel_size, stride, 1), padding)
    placed = _placed("avg_pool", slides, ceil_mode)
    sums = _pooled(x, image, placed, lambda v, taps: total(widened(v), taps), 0, f"{name}.sum")

    def counted(slide: Slide, place: Index) -> Value:
        start = place * slide.stride - slide.before
        low, beyond = (-slide.before, slide.after) if count_include_pad else (0, 0)
        return maximum(minimum(start + slide.kernel, slide.size + beyond) - maximum(start, low), 0)

    def mean(at: dict[str, Index]) -> Value:
        count = math.prod(counted(slide, at[slide.label]) for slide in slides)
        return (sums[list(at.values())] / count).astype(x.dtype)

    return stage(image.axes(image.channels, [each.places for each in placed]), mean, name)


def _placed(function: str, slides: list[Slide], ceil_mode: bool) -> list[Slide]:
    if ceil_mode:
        slides = [each.with_places(_places_rounded_up(each)) for each in slides]
    refuse_misfits(function, slides)
    return slides


def _places_rounded_up(slide: Slide) -> int:
    """A last window may hang over the end, if it starts before the padding there."""
    overhanging = slide.places * slide.stride
    uneven = (slide.before + slide.size + slide.after - slide.reach) % slide.stride
    room = slide.before + slide.size - overhanging
    return slide.places + at_least(at_most(at_most(uneven, room), 1), 0)


def _pooled(
    x: Tensor,
    image: Layout,
    slides: Sequence[Slide],
    reduce: Callable[[Value, Iterable[Index]], Value],
    fill: float,
    name: str,
) -> Tensor:
    padded = image.padded(x, [(each.before, each.after) for each in slides], fill, name)
    taps = running_over({each.tap: each.kernel for each in slides})

    def element(at: dict[str, Index]) -> Value:
        positions = [each.position(at | taps) for each in slides]
        return reduce(padded[image.image(at["n"], at["c"], positions)], taps.values())

    return stage(image.axes(image.channels, [each.places for each in slides]), element, name)
