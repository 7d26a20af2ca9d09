"""Means, variances and the normalisations that stand on them, for `ops` and every front end.

The moments come from the corrected two-pass algorithm (Chan, Golub and LeVeque, 1983). The first
pass only estimates the mean. The second adds up the deviations from that estimate beside their
squares. Their average is the estimate's error, which is then taken out of both the mean and the
variance. Without this, a row of equal values would have the rounding error of its sum as its only
deviation, and the normalisation would magnify it.

The estimate is the mean of a quarter of the row, which pays for the second sum. Whatever the row
holds, the square of its error is then at most three times the variance, so taking it out cancels
two bits at most. A single element would not do as the estimate, since it may be an outlier.

A row is all the elements that differ only along the given axes. A statistic has one element for
each row, so it lacks those axes, and it is float32 where the input has 16 bits.
"""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from tensorsched.errors import ComputeError
from tensorsched.ir.extents import ceil_div
from tensorsched.language import (
    Tensor,
    Value,
    compute,
    reducer,
    sqrt,
    where,
)
from tensorsched.language.derivatives import held_constant
from tensorsched.language.sizes import at_least, at_most, typical_of
from tensorsched.ops import checks
from tensorsched.ops.elements import Index, broadcast_read, total, widened
from tensorsched.ops.rows import Rows

# The share of a row that the estimate reads, and a multiple of every chip's number of lanes.
_SAMPLED_PART, _WHOLE_VECTORS = 4, 16
_sum_both = reducer(lambda a, b: (a[0] + b[0], a[1] + b[1]), (0, 0))


@dataclass(frozen=True)
class Moments:
    """The two passes over each row of `x`. Each method declares a result that shares them."""

    x: Tensor
    rows: Rows
    name: str
    estimate: Tensor
    # The averages of the deviations from the estimate, and of their squares.
    error: Tensor
    mean_square: Tensor

    def mean(self) -> Tensor:
        return compute(
            self.rows.shape,
            lambda *row: self.estimate[row] + self.error[row],
            name=f"{self.name}.mean",
        )

    def variance(self, *, correction: float = 0) -> Tensor:
        """The sum of squared deviations, over the row's length less `correction`."""
        length = self.rows.length

        def element(*row: Value) -> Value:
            biased = where(abs(self.error[row]) < math.inf, self._variance(row), math.nan)
            return (
                biased * length / (at_least(length - correction, 0) * 1.0) if correction else biased
            )

        return compute(self.rows.shape, element, name=f"{self.name}.variance")

    def inverse_deviation(self, eps: float) -> Tensor:
        """`1 / sqrt(variance + eps)`."""
        return compute(
            self.rows.shape,
            lambda *row: 1 / sqrt(self._variance(row) + eps),
            name=f"{self.name}.scale",
        )

    def centred(self) -> Tensor:
        """`x - mean`, in the type of the statistics."""

        def element(*i: Value) -> Value:
            row = self.rows.of(i)
            return widened(self.x[i]) - self.estimate[row] - self.error[row]

        return compute(self.x.shape, element, name=f"{self.name}.centred")

    def normalized(
        self, weight: Tensor | None = None, bias: Tensor | None = None, *, eps: float
    ) -> Tensor:
        """`(x - mean) / sqrt(variance + eps) * weight + bias`, in the type of `x`.

        `weight` and `bias` broadcast to the shape of `x`, as in NumPy.
        """

        def factors(*row: Value) -> tuple[Value, Value, Value]:
            # One float cannot hold a large mean as finely as the deviations need it. What its
            # rounding loses is added after scaling.
            estimate, error = self.estimate[row], self.error[row]
            mean, scale = estimate + error, 1 / sqrt(self._variance(row) + eps)
            return mean, scale, (mean - estimate - error) * scale

        mean, scale, offset = compute(self.rows.shape, factors, name=f"{self.name}.factors")

        def element(*i: Value) -> Value:
            row = self.rows.of(i)
            y = (widened(self.x[i]) - mean[row]) * scale[row] + offset[row]
            return _affine(y, weight, bias, i).astype(self.x.dtype)

        return compute(self.x.shape, element, name=self.name)

    def _variance(self, row: Sequence[Index]) -> Value:
        # Squares that overflow must give infinity, and rounding must not give less than zero.
        excess, most = self.error[row] * self.error[row], float(np.finfo(self.error.dtype).max)
        difference = self.mean_square[row] - where(excess < most, excess, most)
        return where(difference < 0, 0, difference)


def moments(x: Tensor, axes: Sequence[int], *, name: str) -> Moments:
    """Of the floats in `x`, over `axes`, which count from 0."""
    rows = Rows(x.shape, axes)
    sample = Rows(_sampled_shape(x.shape, axes), axes)

    def finite_average(value: Value, along: Iterable[Index]) -> Value:
        # Deviations from an infinity would be NaN, where the mean is that infinity.
        average = total(value, along) * (1 / at_least(sample.length, 1))
        return where(abs(average) < math.inf, average, 0)

    estimate = sample.reduced(finite_average, lambda i: widened(x[i]), f"{name}.estimate")
    held_constant(estimate)  # The second pass corrects any estimate.

    def deviations(*row: Value) -> tuple[Value, Value]:
        along = rows.running()
        deviation = widened(x[rows.element(row, along)]) - estimate[row]
        loops = [each for each in along if isinstance(each, Value)]
        plain, squared = _sum_both((deviation, deviation * deviation), loops)
        return plain / rows.length, squared / rows.length

    error, mean_square = compute(rows.shape, deviations, name=f"{name}.deviations")
    return Moments(x, rows, name, estimate, error, mean_square)


def _sampled_shape(shape: Sequence[int], axes: Sequence[int]) -> list[int]:
    """The outermost of `axes` that is long enough is cut, so that inner loops stay whole."""
    sampled = list(shape)
    if long := [axis for axis in sorted(axes) if typical_of(shape[axis]) >= _SAMPLED_PART]:
        step = _WHOLE_VECTORS if long[0] == len(shape) - 1 else 1
        size = shape[long[0]]
        sampled[long[0]] = at_most(ceil_div(size, _SAMPLED_PART * step) * step, size)
    return sampled


def rms_normalized(
    x: Tensor, axes: Sequence[int], weight: Tensor | None = None, *, eps: float, name: str
) -> Tensor:
    """`x / sqrt(mean(x * x) + eps) * weight`, in the type of `x`. `weight` broadcasts."""
    rows = Rows(x.shape, axes)
    squares = rows.reduced(total, lambda i: widened(x[i]) * widened(x[i]), f"{name}.squares")
    scale = compute(
        rows.shape, lambda *row: 1 / sqrt(squares[row] / rows.length + eps), name=f"{name}.scale"
    )

    def element(*i: Value) -> Value:
        return _affine(widened(x[i]) * scale[rows.of(i)], weight, None, i).astype(x.dtype)

    return compute(x.shape, element, name=name)


def _affine(y: Value, weight: Tensor | None, bias: Tensor | None, i: Sequence[Index]) -> Value:
    y = y if weight is None else y * broadcast_read(weight, i)
    return y if bias is None else y + broadcast_read(bias, i)


def layer_norm(
    x: Tensor,
    /,
    normalized_shape: int | Sequence[int],
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    *,
    eps: float = 1e-5,
    name: str = "layer_norm",
) -> Tensor:
    """Zero mean and unit variance over the last axes, then times `weight` plus `bias`."""
    checks.floats("layer_norm", input=x)
    what = "layer_norm's normalized_shape"
    shape = tuple(checks.extent(size, what) for size in checks.listed(normalized_shape))
    if not shape or x.shape[-len(shape) :] != shape:
        raise ComputeError(f"{what} {shape} must be the end of the input's shape {x.shape}.")
    checks.optional("layer_norm", shape, weight=weight, bias=bias)
    eps = checks.real(eps, "layer_norm's eps")
    axes = range(x.ndim - len(shape), x.ndim)
    return moments(x, axes, name=name).normalized(weight, bias, eps=eps)
