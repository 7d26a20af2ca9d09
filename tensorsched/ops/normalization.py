"""Means, variances and the normalisations that stand on them, for `ops` and every front end.

The moments come from the corrected two-pass algorithm (Chan, Golub and LeVeque, 1983). The first
pass only estimates the mean, since a long sum of floats is rounded at each step. The second adds
up the deviations from that estimate beside their squares. Their average is the estimate's error,
which is then taken out of both the mean and the variance. Without this, a row of equal values
would have that error as its only deviation, and the normalisation would magnify it.

A row is all the elements that differ only along the given axes. A statistic has one element for
each row, so it lacks those axes, and it is float32 where the input has 16 bits.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from tensorsched.errors import ComputeError
from tensorsched.language import (
    Tensor,
    Value,
    compute,
    isnan,
    maximum,
    minimum,
    reducer,
    sqrt,
    where,
)
from tensorsched.ops import checks
from tensorsched.ops.elements import Index, broadcast_read, total, widened
from tensorsched.ops.rows import Rows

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
        def element(*row: Value) -> Value:
            # A row with an infinity has that as its estimate, and NaN among its deviations.
            estimate, error = self.estimate[row], self.error[row]
            return where(isnan(error), estimate, estimate + error)

        return compute(self.rows.shape, element, name=f"{self.name}.mean")

    def variance(self, *, correction: float = 0) -> Tensor:
        """The sum of squared deviations, over the row's length less `correction`."""
        length = self.rows.length

        def element(*row: Value) -> Value:
            biased = self._variance(row)
            return biased * length / float(max(length - correction, 0)) if correction else biased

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
            # rounding loses is added after scaling, where a fused multiply-add makes that free.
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
        excess = minimum(self.error[row] * self.error[row], float(np.finfo(self.error.dtype).max))
        return maximum(self.mean_square[row] - excess, 0)


def moments(x: Tensor, axes: Sequence[int], *, name: str) -> Moments:
    """Of the floats in `x`, over `axes`, which count from 0."""
    rows = Rows(x.shape, axes)
    estimate = rows.reduced(
        lambda value, along: total(value, along) / rows.length,
        lambda i: widened(x[i]),
        f"{name}.estimate",
    )

    def deviations(*row: Value) -> tuple[Value, Value]:
        along = rows.running()
        deviation = widened(x[rows.element(row, along)]) - estimate[row]
        loops = [each for each in along if isinstance(each, Value)]
        plain, squared = _sum_both((deviation, deviation * deviation), loops)
        return plain / rows.length, squared / rows.length

    error, mean_square = compute(rows.shape, deviations, name=f"{name}.deviations")
    return Moments(x, rows, name, estimate, error, mean_square)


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
    shape = tuple(checks.integer(size, what) for size in checks.listed(normalized_shape))
    if not shape or x.shape[-len(shape) :] != shape:
        raise ComputeError(f"{what} {shape} must be the end of the input's shape {x.shape}.")
    checks.optional("layer_norm", shape, weight=weight, bias=bias)
    eps = checks.real(eps, "layer_norm's eps")
    axes = range(x.ndim - len(shape), x.ndim)
    return moments(x, axes, name=name).normalized(weight, bias, eps=eps)
