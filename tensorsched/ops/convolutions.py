"""Convolution and its transpose, in 1 to 3 dimensions."""

import itertools
import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple, TypeVar

from tensorsched.errors import ComputeError
from tensorsched.language import Tensor, Value, where
from tensorsched.language.sizes import at_least, surely
from tensorsched.ops import checks
from tensorsched.ops.elements import Index, result_type, running_over, stage, sum_of_products
from tensorsched.ops.movement import inside
from tensorsched.ops.windows import (
    Layout,
    Padding,
    PerAxis,
    Slide,
    refuse_misfits,
    slides_of,
    with_padding,
    with_widths,
)

_T = TypeVar("_T")


class _Filters:
    """The weights and the bias of a convolution, checked against its input."""

    def __init__(
        self, x: Tensor, weight: Tensor, bias: Tensor | None, groups: int, layout: str, back: bool
    ) -> None:
        function = "conv_transpose" if back else "conv"
        checks.tensors(function, input=x, weight=weight)
        self.layout = image = Layout(function, x, layout)
        self.weight, self.bias, self._back = weight, bias, back
        groups = checks.integer(groups, f"{function}'s groups", 1)
        names = self.order("in", "out", image.labels)
        sizes = dict(zip(names, weight.shape, strict=False))
        self.outputs = sizes.get("out", 0) * (groups if back else 1)
        fits = weight.ndim == x.ndim and sizes["in"] * (1 if back else groups) == image.channels
        if not fits or image.channels % groups or self.outputs % groups:
            ins, outs = ("in", "out / groups") if back else ("in / groups", "out")
            raise ComputeError(
                f"{function}'s weight of shape {weight.shape} does not fit the {layout} input "
                f"{x.shape} with groups={groups}. Its axes must be "
                f"({', '.join(self.order(ins, outs, image.labels))}), where in is "
                f"{image.channels} and groups divides in and out."
            )
        checks.optional(function, (self.outputs,), bias=bias)
        self.kernel = [sizes[label] for label in image.labels]
        self.depth, self._filters = image.channels // groups, at_least(self.outputs // groups, 1)

    def order(self, source: _T, target: _T, spatial: Iterable[_T]) -> list[_T]:
        """Input channel, output channel and window position, in the order of the weights' axes."""
        if self.layout.channels_last:
            return [*spatial, source, target]
        return [source, target, *spatial] if self._back else [target, source, *spatial]

    def summed(self, taps: dict[str, int]) -> dict[str, Index]:
        """The indices of the sum, in the order in which the weights lie in memory."""
        depth = {"kc": self.depth}
        return running_over(taps | depth if self.layout.channels_last else depth | taps)

    def factors(
        self, x: Tensor, at: dict[str, Index], positions: Sequence[Index], taps: Sequence[Index]
    ) -> tuple[Value, Value]:
        channel = at["c"] // self._filters * self.depth + at["kc"]
        pair = (channel, at["c"] % self._filters) if self._back else (at["kc"], at["c"])
        pixel = x[self.layout.image(at["n"], channel, positions)]
        return pixel, self.weight[self.order(*pair, taps)]

    def finished(self, total: Value, channel: Index, dtype: str) -> Value:
        if self.bias is not None:
            total = total + self.bias[channel].astype(total.dtype)
        return total.astype(dtype)

    def result_type(self, function: str, x: Tensor, out_dtype: object) -> str:
        biases = [] if self.bias is None else [self.bias]
        return result_type(function, [x, self.weight, *biases], out_dtype)


def conv(
    x: Tensor,
    /,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    stride: PerAxis = 1,
    padding: Padding = 0,
    dilation: PerAxis = 1,
    groups: int = 1,
    layout: str = "NCHW",
    out_dtype: object = None,
    name: str = "conv",
) -> Tensor:
    """PyTorch's conv1d, conv2d or conv3d. Weights are OIHW with "NCHW", and HWIO with "NHWC"."""
    filters = _Filters(x, weight, bias, groups, layout, back=False)
    image, dtype = filters.layout, filters.result_type("conv", x, out_dtype)
    slides = slides_of("conv", image, filters.kernel, stride, dilation)
    slides = with_padding("conv", slides, padding)
    refuse_misfits("conv", slides)
    padded = image.padded(x, [(each.before, each.after) for each in slides], 0, name)
    summed = filters.summed({each.tap: each.kernel for each in slides})
    axes = image.axes(filters.outputs, [each.places for each in slides])

    def total(at: dict[str, Index]) -> Value:
        at |= summed
        positions, taps = [s.position(at) for s in slides], [at[s.tap] for s in slides]
        return sum_of_products(filters.factors(padded, at, positions, taps), summed.values(), dtype)

    if bias is None:
        return stage(axes, lambda at: total(at).astype(dtype), name)
    sums = stage(axes, total, f"{name}.sum")
    return stage(axes, lambda at: filters.finished(sums[list(at.values())], at["c"], dtype), name)


class _Phases(NamedTuple):
    """Some of a transposed convolution's phases along one axis, all with as many taps.

    Tap `k` takes input `i` to position `i * stride + k * dilation`. Taps that are `period` apart
    reach the same positions, from inputs that are `shift` apart. So each phase, which is the taps
    `phase + period * j`, is an ordinary convolution that fills `place * stride + phase * dilation`.
    """

    slide: Slide
    period: int
    shift: int
    phases: range
    taps: int

    @staticmethod
    def along(slide: Slide) -> list["_Phases"]:
        common = math.gcd(slide.stride, slide.dilation)
        period, shift = slide.stride // common, slide.dilation // common
        taps, longer = divmod(slide.kernel, period)
        kinds = [(range(longer), taps + 1), (range(longer, period), taps)]
        return [_Phases(slide, period, shift, *kind) for kind in kinds if all(kind)]

    @property
    def margin(self) -> int:
        return (self.taps - 1) * self.shift

    @property
    def label(self) -> str:
        return f"p{self.slide.label}"

    @property
    def axes(self) -> dict[str, int]:
        return {self.slide.label: self.slide.size + self.margin, self.label: len(self.phases)}

    def find(self, output: Index) -> dict[str, Index]:
        """The indices along `axes` that fill an output. They lie outside if none does."""
        slide = self.slide
        position, common = output + slide.before, slide.stride // self.period
        phase = position // common * pow(self.shift, -1, self.period) % self.period
        place = (position - phase * slide.dilation) // slide.stride
        off_grid = position % common * self.period
        return {slide.label: place, self.label: phase - self.phases.start + off_grid}


def conv_transpose(
    x: Tensor,
    /,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    stride: PerAxis = 1,
    padding: int | Sequence[int | Sequence[int]] = 0,
    output_padding: PerAxis = 0,
    dilation: PerAxis = 1,
    groups: int = 1,
    layout: str = "NCHW",
    out_dtype: object = None,
    name: str = "conv_transpose",
) -> Tensor:
    """PyTorch's conv_transpose1d to 3d. Weights are IOHW with "NCHW", and HWIO with "NHWC"."""
    function = "conv_transpose"
    filters = _Filters(x, weight, bias, groups, layout, back=True)
    image, dtype = filters.layout, filters.result_type(function, x, out_dtype)
    slides = slides_of(function, image, filters.kernel, stride, dilation)
    slides = with_widths(function, slides, padding)
    extra = checks.integers(output_padding, len(slides), f"{function}'s output_padding", 0)
    sizes = [
        (each.size - 1) * each.stride + each.reach - each.before - each.after + more
        for each, more in zip(slides, extra, strict=True)
    ]
    if any(surely(size < 1) for size in sizes):
        raise ComputeError(f"{function} would give the sizes {tuple(sizes)}. Use less padding.")
    kinds = [_Phases.along(each) for each in slides]
    margins = [longest.margin for longest, *_ in kinds]
    padded = image.padded(x, [(margin, margin) for margin in margins], 0, name)
    parts = [
        (kind, _phase_sums(padded, margins, filters, kind, dtype, f"{name}.sum{n or ''}"))
        for n, kind in enumerate(itertools.product(*kinds))
    ]

    def element(at: dict[str, Index]) -> Value:
        total: Value | bool = False  # zero in every type
        for kind, sums in parts:
            found = [i for each in kind for i in each.find(at[each.slide.label]).values()]
            indices = image.image(at["n"], at["c"], found)
            total = where(inside(indices, sums.shape), sums[indices], total)
        assert isinstance(total, Value)
        return filters.finished(total, at["c"], dtype)

    return stage(image.axes(filters.outputs, sizes), element, name)


def _phase_sums(
    padded: Tensor,
    margins: Sequence[int],
    filters: _Filters,
    kind: Sequence[_Phases],
    dtype: str,
    name: str,
) -> Tensor:
    summed = filters.summed({each.slide.tap: each.taps for each in kind})

    def total(at: dict[str, Index]) -> Value:
        at |= summed
        positions = [
            at[each.slide.label] + margin - at[each.slide.tap] * each.shift
            for each, margin in zip(kind, margins, strict=True)
        ]
        taps = [at[p.label] + p.phases.start + at[p.slide.tap] * p.period for p in kind]
        return sum_of_products(filters.factors(padded, at, positions, taps), summed.values(), dtype)

    image, spatial = filters.layout, [axis for each in kind for axis in each.axes.items()]
    axes = image.image(("n", image.batch), ("c", filters.outputs), spatial)
    return stage(dict(axes), total, name)
