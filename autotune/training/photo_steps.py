"""More steps for random programs: the non-linear filters and the resampling of photographs.

Their tiles hold many values at once, or read through computed indices, as no linear filter does.
"""

import functools
import itertools
from collections.abc import Sequence
from typing import Any

import tensorsched as ts
from autotune.training.steps import BORDERS, Draft, Made, Value, put, total_of, window_of


def _clamp(value: Any, lowest: float, highest: float) -> Any:
    return ts.minimum(ts.maximum(value, lowest), highest)


def rank_filter(draft: Draft, x: Value) -> Made:
    """Some rounds of a sorting network over a few neighbours."""
    if len(axes := x.long_axes[-2:]) < 2:
        return None
    rng = draft.rng
    width, border = rng.choice((3, 3, 5)), rng.choice(BORDERS)
    read, shape = window_of(x, axes, width, border)
    taps = rng.sample([*itertools.product(range(width), repeat=2)], rng.choice((3, 5, 7, 9)))

    def body(*at: Any) -> Any:
        values = [read(at, tap).astype(x.dtype) for tap in taps]
        for start in range(min(len(taps), 5)):
            for n in range(start % 2, len(taps) - 1, 2):
                values[n : n + 2] = ts.minimum(*values[n : n + 2]), ts.maximum(*values[n : n + 2])
        return values[len(taps) // 2]

    return draft.stage(x, "rank", body, shape), f"{border} rank filter of {len(taps)} points"


def selective_blur(draft: Draft, x: Value) -> Made:
    """A mean in which the centre stands in for each neighbour that is unlike it."""
    if len(axes := x.long_axes[-2:]) < 2:
        return None
    border = draft.rng.choice(BORDERS)
    read, shape = window_of(x, axes, 3, border)
    taps = draft.rng.sample([(i, j) for i in range(3) for j in range(3) if i * j != 1], 4)

    def body(*at: Any) -> Any:
        centre, limit = read(at, (1, 1)), 0.25 if x.is_float else 20
        near = [read(at, tap) for tap in taps]
        return x.mean(total_of([ts.where(abs(v - centre) < limit, v, centre) for v in near]), 4)

    return draft.stage(x, "selective", body, shape), f"{border} selective blur"


def envelope(draft: Draft, x: Value) -> Made:
    """Limits each pixel to the range of its neighbours, which is found along one axis first."""
    if len(axes := x.long_axes[-2:]) < 2:
        return None
    width, border = draft.rng.choice((3, 5)), draft.rng.choice(BORDERS[:3])
    first, second = draft.rng.sample(axes, 2)

    def extreme(pick: Any, y: Value, axis: int, *at: Any) -> Any:
        read, _ = window_of(y, [axis], width, border)
        return functools.reduce(pick, [read(at, [k]).astype(x.dtype) for k in range(width)])

    low, high = (
        draft.stage(x, "bound", functools.partial(extreme, pick, x, first))
        for pick in (ts.minimum, ts.maximum)
    )

    def body(*at: Any) -> Any:
        least, most = extreme(ts.maximum, low, second, *at), extreme(ts.minimum, high, second, *at)
        return ts.minimum(ts.maximum(x.tensor[at], least), most)

    return draft.stage(x, "limited", body), f"{border} envelope of {width}"


def _interpolated(x: Value, at: Sequence[Any], places: Sequence[tuple[int, Any]]) -> Any:
    """The value between pixels, where `places` has a real position along some axes."""
    if not places:
        return x.tensor[tuple(at)].astype("float32")
    (axis, place), *rest = places
    place = _clamp(place, 0, x.shape[axis] - 2)
    first = place.astype("int32")
    a, b = (_interpolated(x, put(at, axis, first + d), rest) for d in (0, 1))
    return a + (b - a) * (place - first.astype("float32"))


def rescale(draft: Draft, x: Value) -> Made:
    """Linear interpolation by any factor, along both axes at once or one after the other."""
    if not (axes := x.long_axes[-2:]):
        return None
    step = draft.rng.choice((0.8, 1.2, 1.5, 1.7, 2.5))

    def along(x: Value, axes: Sequence[int]) -> Value:
        def body(*at: Any) -> Any:
            places = [(n, at[n].astype("float32") * step) for n in axes]
            return _interpolated(x, at, places).astype(x.dtype)

        shape = [int(size / step) if n in axes else size for n, size in enumerate(x.shape)]
        return draft.stage(x, "scaled", body, shape)

    for group in [axes] if draft.rng.random() < 0.5 else [[axis] for axis in axes]:
        x = along(x, group)
    return x, f"rescaling by 1/{step}"


def rotate(draft: Draft, x: Value) -> Made:
    if len(axes := x.long_axes[-2:]) < 2:
        return None
    sine = draft.rng.choice((0.02, 0.3))

    def body(*at: Any) -> Any:
        v, u = (at[n].astype("float32") for n in axes)
        places = zip(axes, (0.95 * v + sine * u, 0.95 * u - sine * v), strict=True)
        return _interpolated(x, at, list(places)).astype(x.dtype)

    return draft.stage(x, "rotated", body), f"rotation by {sine}"


def colour_space(draft: Draft, x: Value) -> Made:
    """Each channel has a formula of its own, which a test of its index selects."""
    if (axis := x.channel) is None:
        return None
    count, is_halved = draft.rng.choice((3, 4)), draft.rng.random() < 0.3
    factors = [[draft.rng.randint(-90, 150) for _ in range(3)] for _ in range(count)]
    other = (
        draft.argument([(size + 1) // 2 for size in put(x.shape, axis)], x.dtype)
        if is_halved
        else None
    )

    def body(*at: Any) -> Any:
        colours = [x.tensor[put(at, axis, c)] for c in range(3)]
        if other is not None:  # One plane comes at half the resolution.
            colours[2] = other[tuple(i // 2 for i in put(at, axis))]
        colours = [v if x.is_float else v.astype("int32") for v in colours]
        sums = [total_of([v * k for v, k in zip(colours, row, strict=True)]) for row in factors]
        value = sums[-1]
        for c, each in enumerate(sums[:-1]):
            value = ts.where(at[axis] == c, each, value)
        return _clamp(value / 256 if x.is_float else value >> 8, 0, 255).astype(x.dtype)

    y = draft.stage(x, "colours", body, put(x.shape, axis, count))
    return y, f"conversion to {count} colours"
