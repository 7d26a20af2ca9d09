"""The kinds of step that random programs are made of.

A step adds one stage or a few to a value. It gives the result and a few words that describe it, or
None if it does not suit the value. Floats stay near 1, so that no time depends on subnormals.
"""

import functools
import itertools
import math
import operator
import random
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

import tensorsched as ts

# An axis shorter than this is not filtered or resampled.
_SHORTEST_AXIS = 16
BORDERS = ("clamped", "clamped", "mirrored", "zero-padded", "valid")
# The type in which sums of each type are taken.
_WIDER = {"uint8": "int16", "int16": "int32", "uint16": "int32"}


@dataclass(frozen=True)
class Value:
    """A tensor, and which of its axes holds channels, if any. The others are spatial."""

    tensor: ts.Tensor
    channel: int | None = None

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(map(int, self.tensor.shape))

    @property
    def dtype(self) -> str:
        return str(self.tensor.dtype)

    @property
    def is_float(self) -> bool:
        return self.dtype.startswith("float")

    @property
    def long_axes(self) -> list[int]:
        return [n for n, x in enumerate(self.shape) if n != self.channel and x >= _SHORTEST_AXIS]

    def wide(self, *at: Any) -> Any:
        """An element, in a type that has room for a sum of several."""
        return self.tensor[at].astype(_WIDER.get(self.dtype, self.dtype))

    def real(self, *at: Any) -> Any:
        return self.tensor[at] if self.is_float else self.tensor[at].astype("float32") * (1 / 256)

    def mean(self, total: Any, count: int) -> Any:
        """About `total / count`, in this value's type. Integers are shifted, as is usual."""
        if self.is_float:
            return total * (1 / count)
        return (total >> (count - 1).bit_length()).astype(self.dtype)


@dataclass
class Draft:
    """A program under construction."""

    rng: random.Random
    inputs: list[ts.Tensor] = field(default_factory=list)
    values: list[Value] = field(default_factory=list)
    stages: int = 0

    def argument(self, shape: Sequence[int], dtype: str) -> ts.Tensor:
        self.inputs.append(ts.placeholder(tuple(shape), dtype, name=f"in{len(self.inputs)}"))
        return self.inputs[-1]

    def weights(self, shape: Sequence[int], dtype: str) -> ts.Tensor:
        """Small positive numbers, which are a constant or an argument."""
        if self.rng.random() < 1 / 3:
            return self.argument(shape, dtype)
        values = np.random.default_rng(self.rng.getrandbits(32)).integers(1, 4, shape)
        return ts.constant(values.astype(dtype))

    def stage(
        self, like: Value, name: str, body: Callable[..., Any], shape: Sequence[int] | None = None
    ) -> Value:
        self.stages += 1
        shape = like.shape if shape is None else tuple(shape)
        return replace(like, tensor=ts.compute(shape, body, name=f"{name}{self.stages}"))


Made = tuple[Value, str] | None
Step = Callable[[Draft, Value], Made]
_Window = Callable[[Sequence[Any], Sequence[Any]], Any]


def put(items: Sequence[Any], axis: int, *new: Any) -> tuple[Any, ...]:
    return (*items[:axis], *new, *items[axis + 1 :])


def _insert(items: Sequence[Any], axis: int, new: Any) -> tuple[Any, ...]:
    return (*items[:axis], new, *items[axis:])


def total_of(terms: Sequence[Any]) -> Any:
    return functools.reduce(operator.add, terms)


def window_of(
    x: Value, axes: Sequence[int], width: int, border: str, stride: int = 1
) -> tuple[_Window, list[int]]:
    """A function from a position and an offset in its window to an element, and the new shape."""
    margin, shape = 0 if border == "valid" else (width - 1) // 2, list(x.shape)
    for axis in axes:
        shape[axis] = (shape[axis] - (width if border == "valid" else 1)) // stride + 1

    def read(position: Sequence[Any], offsets: Sequence[Any]) -> Any:
        at, tests = list(position), []
        for axis, offset in zip(axes, offsets, strict=True):
            i, last = position[axis] * stride + offset - margin, x.shape[axis] - 1
            tests += [i >= 0, i <= last]
            if border == "clamped":
                i = ts.minimum(ts.maximum(i, 0), last)
            elif border == "mirrored":
                i = last - ts.abs(last - ts.abs(i))
            at[axis] = i
        if border == "zero-padded":
            return ts.where(functools.reduce(operator.and_, tests), x.wide(*at), 0)
        return x.wide(*at)

    return read, shape


def _filter(
    draft: Draft, x: Value, axes: Sequence[int], width: int, border: str, stride: int = 1
) -> Value:
    """A weighted mean of a window: written out if it is small, or else as a reduction."""
    read, shape = window_of(x, axes, width, border, stride)
    taps = list(itertools.product(range(width), repeat=len(axes)))
    if len(taps) <= 9 and draft.rng.random() < 0.75:
        factors = [draft.rng.choice((1, 1, 2, 3)) for _ in taps]

        def written_out(*at: Any) -> Any:
            terms = [read(at, tap) * factor for tap, factor in zip(taps, factors, strict=True)]
            return x.mean(total_of(terms), sum(factors))

        return draft.stage(x, "filter", written_out, shape)
    weights = draft.weights([width] * len(axes), _WIDER.get(x.dtype, x.dtype))
    over = tuple(ts.reduce_axis(width) for _ in axes)

    def reduced(*at: Any) -> Any:
        return x.mean(ts.sum(read(at, over) * weights[over], axis=over), 2 * len(taps))

    return draft.stage(x, "filter", reduced, shape)


def stencil(draft: Draft, x: Value) -> Made:
    if not (axes := x.long_axes[-2:]):
        return None
    width, border = draft.rng.choice((3, 3, 3, 5, 7)), draft.rng.choice(BORDERS)
    return _filter(draft, x, axes, width, border), f"{border} stencil of {width}"


def star(draft: Draft, x: Value) -> Made:
    """A finite difference along every long axis, as in a heat equation."""
    if len(axes := x.long_axes) < 2:
        return None
    radius, border = draft.rng.choice((1, 1, 2)), draft.rng.choice(BORDERS)
    read, shape = window_of(x, axes, 2 * radius + 1, border)
    centre = [radius] * len(axes)
    taps = sorted({put(centre, n, k) for n in range(len(axes)) for k in range(2 * radius + 1)})
    y = draft.stage(
        x, "star", lambda *at: x.mean(total_of([read(at, tap) for tap in taps]), len(taps)), shape
    )
    return y, f"{border} star of {len(taps)} points"


def separable(draft: Draft, x: Value) -> Made:
    if not (axes := x.long_axes):
        return None
    width, border = draft.rng.choice((3, 3, 5, 5, 7, 9, 13)), draft.rng.choice(BORDERS)
    for axis in draft.rng.sample(axes, len(axes)):
        x = _filter(draft, x, [axis], width, border)
    return x, f"{border} separable filter of {width}"


def morphology(draft: Draft, x: Value) -> Made:
    if not (axes := x.long_axes[-2:]):
        return None
    width, border = draft.rng.choice((3, 5, 7)), draft.rng.choice(BORDERS)
    extreme = draft.rng.choice((ts.max, ts.min))

    def along(x: Value, axes: Sequence[int]) -> Value:
        read, shape = window_of(x, axes, width, border)
        over = [ts.reduce_axis(width) for _ in axes]
        return draft.stage(
            x, "extreme", lambda *at: extreme(read(at, over), axis=over).astype(x.dtype), shape
        )

    for group in [axes] if draft.rng.random() < 0.4 else [[axis] for axis in axes]:
        x = along(x, group)
    return x, f"{border} morphology of {width}"


def downsample(draft: Draft, x: Value) -> Made:
    if not (axes := x.long_axes[-2:]):
        return None
    width, border = draft.rng.choice((2, 3, 4, 5)), draft.rng.choice(BORDERS)
    for group in [axes] if width < 4 else [[axis] for axis in axes]:
        x = _filter(draft, x, group, width, border, stride=2)
    return x, f"{border} downsampling of {width}"


def _doubled(draft: Draft, x: Value, axis: int, extent: int, is_linear: bool) -> Value:
    def body(*at: Any) -> Any:
        def read(i: Any) -> Any:
            return x.wide(*put(at, axis, ts.minimum(ts.maximum(i, 0), x.shape[axis] - 1)))

        near, odd = at[axis] // 2, at[axis] % 2
        if not is_linear:
            return read(near).astype(x.dtype)
        return x.mean(read(near) * 3 + read(near - 1 + 2 * odd), 4)

    return draft.stage(x, "up", body, put(x.shape, axis, extent))


def upsample(draft: Draft, x: Value) -> Made:
    if not (axes := x.long_axes[-2:]) or math.prod(x.shape) > math.prod(draft.values[0].shape):
        return None
    is_linear = draft.rng.random() < 0.7
    for axis in draft.rng.sample(axes, len(axes)):
        x = _doubled(draft, x, axis, 2 * x.shape[axis], is_linear)
    return x, "linear upsampling" if is_linear else "nearest upsampling"


def laplacian(draft: Draft, x: Value) -> Made:
    """One level of a pyramid: the difference from a copy that is halved and doubled again."""
    if not (axes := x.long_axes[-2:]):
        return None
    y = _filter(draft, x, axes, 3, "clamped", stride=2)
    for axis in axes:
        y = _doubled(draft, y, axis, x.shape[axis], is_linear=True)
    return draft.stage(x, "detail", lambda *at: x.tensor[at] - y.tensor[at]), "pyramid level"


def pool(draft: Draft, x: Value) -> Made:
    if not (axes := x.long_axes[-2:]):
        return None
    width, border = draft.rng.choice(((2, "valid"), (3, "valid"), (3, "zero-padded")))
    read, shape = window_of(x, axes, width, border, stride=2)
    over = [ts.reduce_axis(width) for _ in axes]
    y = draft.stage(x, "pool", lambda *at: ts.max(read(at, over), axis=over).astype(x.dtype), shape)
    return y, f"{border} pool of {width}"


def pointwise(draft: Draft, x: Value) -> Made:
    formulas: dict[str, Callable[[Any], Any]] = {
        "threshold": lambda v: ts.where(v > 1, v, v * 2 + 1),
        "clip": lambda v: ts.minimum(ts.maximum(v * 3 + 1, 0), 100 if not x.is_float else 2),
    }
    if x.is_float:
        formulas["tanh"] = ts.tanh
        formulas["sigmoid"] = lambda v: 1 / (1 + ts.exp(-v))
        formulas["root"] = lambda v: ts.sqrt(v * v + 1)
    name = draft.rng.choice(list(formulas))
    return draft.stage(x, name, lambda *at: formulas[name](x.tensor[at])), name


def _byte(x: Value, *at: Any) -> Any:
    if x.dtype == "uint8":
        return x.tensor[at]
    return ts.minimum(ts.maximum(x.tensor[at] * (64 if x.is_float else 1), 0), 255).astype("uint8")


def convert(draft: Draft, x: Value) -> Made:
    if x.is_float or x.dtype == "int16":
        return draft.stage(x, "byte", functools.partial(_byte, x)), "to uint8"
    return draft.stage(x, "real", x.real), "to float32"


def lookup(draft: Draft, x: Value) -> Made:
    table = draft.weights([256], x.dtype)
    return draft.stage(x, "lookup", lambda *at: table[_byte(x, *at)]), "table lookup"


def transpose(draft: Draft, x: Value) -> Made:
    """Swap two spatial axes, or move the channels from one end to the other."""
    if (rank := len(x.shape)) < 2:
        return None
    if x.channel is None:
        order, name = [*range(rank - 2), rank - 1, rank - 2], "transpose"
    elif x.channel == 0:
        order, name = [*range(1, rank), 0], "interleaving"
    else:
        order, name = [rank - 1, *range(rank - 1)], "deinterleaving"
    y = draft.stage(
        x,
        "moved",
        lambda *at: x.tensor[tuple(at[order.index(n)] for n in range(rank))],
        [x.shape[n] for n in order],
    )
    return replace(y, channel=None if x.channel is None else order.index(x.channel)), name


def mix_channels(draft: Draft, x: Value) -> Made:
    """A colour matrix, or a weighted mean of the colours."""
    if (axis := x.channel) is None or (count := x.shape[axis]) > 4:
        return None
    if draft.rng.random() < 0.5:

        def grey(*at: Any) -> Any:
            terms = [x.wide(*_insert(at, axis, c)) * (c + 1) for c in range(count)]
            return x.mean(total_of(terms), 2 * count)

        return Value(draft.stage(x, "grey", grey, put(x.shape, axis)).tensor), "grey"
    matrix = draft.weights([count, count], _WIDER.get(x.dtype, x.dtype))

    def mixed(*at: Any) -> Any:
        terms = [x.wide(*put(at, axis, c)) * matrix[at[axis], c] for c in range(count)]
        return x.mean(total_of(terms), 2 * count)

    return draft.stage(x, "colour", mixed), "colour matrix"


def broadcast(draft: Draft, x: Value) -> Made:
    axis = draft.rng.randrange(len(x.shape))
    gain, bias = (draft.weights([x.shape[axis]], x.dtype) for _ in range(2))
    y = draft.stage(x, "scaled", lambda *at: x.tensor[at] * gain[at[axis]] + bias[at[axis]])
    return y, f"broadcast along axis {axis}"


def combine(draft: Draft, x: Value) -> Made:
    """Join with an earlier value, cropped if it is larger, or else with a new argument."""

    def covers(y: Value) -> bool:
        is_alike = y is not x and y.channel == x.channel and len(y.shape) == len(x.shape)
        return is_alike and all(a <= b < 2 * a for a, b in zip(x.shape, y.shape, strict=True))

    earlier = list(filter(covers, draft.values))
    y = draft.rng.choice(earlier) if earlier else Value(draft.argument(x.shape, x.dtype))
    margins = [(b - a) // 2 for a, b in zip(x.shape, y.shape, strict=True)]

    def body(*at: Any) -> Any:
        other = y.tensor[tuple(map(operator.add, at, margins))]
        return x.mean(x.wide(*at) * 3 - other.astype(x.dtype), 2)

    return draft.stage(x, "joined", body), f"join with {y.tensor.name}"


def gradients(draft: Draft, x: Value) -> Made:
    """Two differences, which are smoothed and multiplied, as corner detectors do."""
    if len(axes := x.long_axes[-2:]) < 2:
        return None
    border = draft.rng.choice(BORDERS)
    read, shape = window_of(x, axes, 3, border)
    dy = draft.stage(x, "dy", lambda *at: x.mean(read(at, (2, 1)) - read(at, (0, 1)), 2), shape)
    dx = draft.stage(x, "dx", lambda *at: x.mean(read(at, (1, 2)) - read(at, (1, 0)), 2), shape)
    if draft.rng.random() < 0.5:
        dy, dx = (_filter(draft, each, axes, 3, border) for each in (dy, dx))
    y = draft.stage(dx, "edge", lambda *at: x.mean(dx.wide(*at) * dy.wide(*at), 2))
    return y, f"{border} gradients"


def _reduced_axes(draft: Draft, x: Value) -> tuple[list[int], str]:
    last = len(x.shape) - 1
    ways = [([last], "rows"), ([last], "rows"), ([0], "columns"), ([*range(last + 1)], "all")]
    return draft.rng.choice(ways)


def _statistic(
    draft: Draft,
    x: Value,
    axes: Sequence[int],
    reduce: Callable[..., Any],
    term: Callable[..., Any],
) -> Callable[..., Any]:
    """Add a reduction over `axes`, and give a function that reads it at a position in `x`."""
    kept = [n for n in range(len(x.shape)) if n not in axes]
    over = {n: ts.reduce_axis(x.shape[n]) for n in axes}

    def body(*at: Any) -> Any:
        position = over | dict(zip(kept, at, strict=True))
        return reduce(term(*(position[n] for n in sorted(position))), axis=list(over.values()))

    draft.values.append(
        y := draft.stage(Value(x.tensor), "total", body, [x.shape[n] for n in kept])
    )
    return lambda *at: y.tensor[tuple(at[n] for n in kept)]


def reduction(draft: Draft, x: Value) -> Made:
    axes, where = _reduced_axes(draft, x)
    ways: dict[str, tuple[Callable[..., Any], Callable[..., Any]]] = {
        "sum": (ts.sum, x.real),
        "sum of squares": (ts.sum, lambda *at: x.real(*at) * x.real(*at)),
        "maximum": (ts.max, lambda *at: x.tensor[at]),
    }
    name = draft.rng.choice(list(ways))
    _statistic(draft, x, axes, *ways[name])
    return draft.values.pop(), f"{name} of {where}"


def normalization(draft: Draft, x: Value) -> Made:
    axes, where = _reduced_axes(draft, x)
    share = 1 / math.prod(x.shape[n] for n in axes)
    if draft.rng.random() < 0.4:
        top = _statistic(draft, x, axes, ts.max, x.real)
        power = draft.stage(x, "exp", lambda *at: ts.exp(x.real(*at) - top(*at)))
        total = _statistic(draft, x, axes, ts.sum, power.real)
        y = draft.stage(x, "softmax", lambda *at: power.tensor[at] / (total(*at) * share))
        return y, f"softmax of {where}"
    total = _statistic(draft, x, axes, ts.sum, x.real)
    centred = draft.stage(x, "centred", lambda *at: x.real(*at) - total(*at) * share)
    squares = _statistic(draft, x, axes, ts.sum, lambda *at: centred.real(*at) * centred.real(*at))
    y = draft.stage(x, "normal", lambda *at: centred.real(*at) / ts.sqrt(squares(*at) * share + 1))
    return y, f"normalisation of {where}"


def contraction(draft: Draft, x: Value) -> Made:
    """A product with a matrix, in either layout, or of a matrix with its own transpose."""
    if not x.is_float or x.shape[-1] < _SHORTEST_AXIS:
        return None
    depth, k = x.shape[-1], ts.reduce_axis(x.shape[-1])
    if len(x.shape) == 2 and draft.rng.random() < 0.2:
        y = draft.stage(
            Value(x.tensor),
            "gram",
            lambda i, j: ts.sum(x.real(i, k) * x.real(j, k), axis=k) * (1 / depth),
            [x.shape[0]] * 2,
        )
        return y, "product with its transpose"
    width, way = draft.rng.choice((1, 10, 48, 64, 100, 128, 256, 384)), draft.rng.choice((1, -1))
    matrix = draft.weights([depth, width][::way], x.dtype)

    def body(*at: Any) -> Any:
        return ts.sum(x.real(*at[:-1], k) * matrix[(k, at[-1])[::way]], axis=k) * (1 / depth)

    return draft.stage(x, "product", body, [*x.shape[:-1], width]), f"product to width {width}"


def convolution(draft: Draft, x: Value) -> Made:
    if (axis := x.channel) is None or not x.is_float or not (axes := x.long_axes):
        return None
    width, stride = draft.rng.choice(((1, 1), (3, 1), (3, 1), (3, 2), (5, 1)))
    border, count = (
        draft.rng.choice(("zero-padded", "valid")),
        draft.rng.choice((8, 16, 24, 32, 64)),
    )
    read, shape = window_of(x, axes, width, border, stride)
    c, over = ts.reduce_axis(x.shape[axis]), [ts.reduce_axis(width) for _ in axes]
    way = -1 if axis else 1  # The filters' output channels are last if the image's are.
    filters = draft.weights([count, x.shape[axis], *[width] * len(axes)][::way], x.dtype)

    def body(*at: Any) -> Any:
        product = read(put(at, axis, c), over) * filters[(at[axis], c, *over)[::way]]
        total = ts.sum(product, axis=[c, *over][::way])
        return ts.maximum(total * (1 / (x.shape[axis] * width ** len(axes))), 0)

    y = draft.stage(x, "convolution", body, put(shape, axis, count))
    return y, f"{border} convolution of {width} to {count} channels"


def scan(draft: Draft, x: Value) -> Made:
    if not x.long_axes:
        return None
    axis, (decay, name) = (
        draft.rng.choice(x.long_axes),
        draft.rng.choice(((1, "running sum"), (0.75, "recursive filter"))),
    )
    draft.stages += 1
    y = ts.scan(
        x.shape,
        lambda previous, *at: previous * decay + (x.real(*at) + 1) * (1 / x.shape[axis]),
        axis=axis,
        init=0.0,
        name=f"scan{draft.stages}",
    )
    return replace(x, tensor=y), f"{name} along axis {axis}"
