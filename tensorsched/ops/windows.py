"""The geometry that convolutions and pools share: layouts, strides and padding."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import TypeVar

from tensorsched.errors import ComputeError
from tensorsched.ir.extents import ceil_div
from tensorsched.language import Tensor
from tensorsched.language.sizes import at_least, is_number, surely
from tensorsched.ops import checks
from tensorsched.ops.elements import Index
from tensorsched.ops.movement import Widths, pad

PerAxis = int | Sequence[int]
Padding = int | Sequence[int | Sequence[int]] | str
_T = TypeVar("_T")


class Layout:
    """Where the batch, the channels and the spatial axes of an operator's input lie."""

    def __init__(self, function: str, x: Tensor, layout: str) -> None:
        checks.choice(layout, ("NCHW", "NHWC"), f"{function}'s layout")
        if not 3 <= x.ndim <= 5:
            raise ComputeError(
                f"{function}'s input needs a batch axis, a channel axis and 1 to 3 spatial axes, "
                f"got the shape {x.shape}."
            )
        self.channels_last = layout == "NHWC"
        self.batch, self.channels = x.shape[0], x.shape[-1 if self.channels_last else 1]
        self.sizes = x.shape[1:-1] if self.channels_last else x.shape[2:]
        self.labels = "dhw"[-len(self.sizes) :]

    def image(self, batch: _T, channel: _T, spatial: Iterable[_T]) -> list[_T]:
        return [batch, *spatial, channel] if self.channels_last else [batch, channel, *spatial]

    def axes(self, channels: int, sizes: Iterable[int]) -> dict[str, int]:
        """The named axes of a result."""
        spatial = zip(self.labels, sizes, strict=True)
        return dict(self.image(("n", self.batch), ("c", channels), spatial))

    def padded(self, x: Tensor, widths: Widths, fill: float, name: str) -> Tensor:
        if all(is_number(width) and not width for pair in widths for width in pair):
            return x
        widths = self.image((0, 0), (0, 0), widths)
        return pad(x, widths, constant_values=fill, name=f"{name}.padded")


@dataclass(frozen=True)
class Slide:
    """A window's way along one spatial axis."""

    label: str
    size: int
    kernel: int
    stride: int
    dilation: int
    before: int = 0
    after: int = 0

    @property
    def reach(self) -> int:
        return (self.kernel - 1) * self.dilation + 1

    @property
    def places(self) -> int:
        return (self.before + self.size + self.after - self.reach) // self.stride + 1

    @property
    def tap(self) -> str:
        """The name of the index within the window."""
        return f"k{self.label}"

    def position(self, at: dict[str, Index]) -> Index:
        """Where a window's element lies in the padded input."""
        return at[self.label] * self.stride + at[self.tap] * self.dilation

    def with_places(self, places: int) -> "Slide":
        """With as much more padding at the end as that many windows need."""
        needed = (places - 1) * self.stride + self.reach - self.before - self.size
        return replace(self, after=at_least(needed, self.after))


def slides_of(
    function: str, layout: Layout, kernel: PerAxis, stride: PerAxis, dilation: PerAxis
) -> list[Slide]:
    given = {"kernel size": kernel, "stride": stride, "dilation": dilation}
    rank = len(layout.sizes)
    columns = [checks.integers(x, rank, f"{function}'s {what}", 1) for what, x in given.items()]
    return list(map(Slide, layout.labels, layout.sizes, *columns))


def with_widths(function: str, slides: Sequence[Slide], padding: Padding) -> list[Slide]:
    """For each axis, or for all, `padding` has one width or `(before, after)`."""
    what = f"{function}'s padding"
    widths = [
        [checks.extent(width, what, 0) for width in checks.repeated(pair, 2, what)]
        for pair in checks.repeated(padding, len(slides), what)
    ]
    return [replace(s, before=b, after=a) for s, (b, a) in zip(slides, widths, strict=True)]


def with_padding(function: str, slides: Sequence[Slide], padding: Padding) -> list[Slide]:
    """As `with_widths`, or by name."""
    if not isinstance(padding, str):
        return with_widths(function, slides, padding)
    checks.choice(padding, ("valid", "same"), f"{function}'s padding, if not numbers,")
    if padding == "same":
        slides = [each.with_places(ceil_div(each.size, each.stride)) for each in slides]
    return [replace(s, before=s.after // 2, after=(s.after + 1) // 2) for s in slides]


def refuse_misfits(function: str, slides: Sequence[Slide]) -> None:
    for each in slides:
        if surely(each.places < 1):
            raise ComputeError(
                f"{function}'s window spans {each.reach} elements, but the padded input has only "
                f"{each.before + each.size + each.after}. Pad more, or check layout=."
            )
