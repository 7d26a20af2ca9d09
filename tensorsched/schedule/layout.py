"""Layouts for `cache_read`. Each index of the copy is a mixed-radix digit of an original index."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from tensorsched import limits
from tensorsched.errors import ScheduleError
from tensorsched.ir import index
from tensorsched.ir.expr import Expr, Var, is_op
from tensorsched.ir.extents import ceil_div, most
from tensorsched.ir.printer import quote
from tensorsched.ir.types import INDEX
from tensorsched.language.definition import Array
from tensorsched.language.value import Value, as_value

_MEND = (
    "Each new index must be an old one, perhaps divided or taken modulo by a number, and together "
    "they must tell all elements apart, as in lambda k, j: (j // 32, k, j % 32)."
)


class Digit(NamedTuple):
    """`indices[axis] // divisor % modulus`, where a modulus of 0 stands for none."""

    axis: int
    divisor: int = 1
    modulus: int = 0

    def of(self, indices: Sequence[Expr]) -> Expr:
        high = index.floordiv(indices[self.axis], self.divisor)
        return index.mod(high, self.modulus) if self.modulus else high

    def extent(self, shape: Sequence[int]) -> int:
        return self.modulus or ceil_div(shape[self.axis], self.divisor)


def digits_of(layout: Callable[..., Any] | None, array: Array) -> list[Digit]:
    """Traces a user's layout function. The indices get huge ranges, so that no division folds."""
    if layout is None:
        return [Digit(axis) for axis in range(len(array.shape))]
    axes = [Var(f"i{n}", limits.TENSOR_ELEMENTS) for n in range(len(array.shape))]
    what = f"the layout of {quote(array.name)}"
    try:
        given = layout(*map(Value, axes))
    except TypeError as error:
        raise ScheduleError(f"{what} must be a function of {len(axes)} indices: {error}") from None
    digits = []
    for each in given if isinstance(given, tuple | list) else [given]:
        expr, steps = as_value(each)._expr, []
        if expr.dtype is INDEX and expr.lo == expr.hi == 0:  # as `j % 1` is
            digits.append(Digit(0, 1, 1))
            continue
        while expr.dtype is INDEX and is_op(expr, "floordiv", "mod"):
            steps.append(expr)
            expr = expr.args[0]
        divisor, modulus, whole = 1, 0, expr in axes
        for step in reversed(steps):
            n = step.args[1].lo
            whole = whole and modulus % n == 0
            divisor, modulus = (divisor, n) if is_op(step, "mod") else (divisor * n, modulus // n)
        if not whole or not isinstance(expr, Var):
            raise ScheduleError(f"{what} has the index {as_value(each)}. {_MEND}")
        digits.append(Digit(axes.index(expr), divisor, modulus))
    return digits


def check_digits(digits: Sequence[Digit], array: Array) -> None:
    """Each axis's digits must leave no gap, must not overlap, and must cover the whole axis."""
    fits = all(digit.axis < len(array.shape) for digit in digits)
    for axis, size in enumerate(array.shape):
        reach = 1
        for digit in sorted(d for d in digits if d.axis == axis and d.modulus != 1):
            fits = fits and digit.divisor == reach
            reach *= digit.modulus
        fits = fits and (reach == 0 or reach >= most(size))
    if not fits:
        raise ScheduleError(f"the layout of {quote(array.name)} loses or repeats a part. {_MEND}")


def source_indices(digits: Sequence[Digit], axes: Sequence[Var], rank: int) -> tuple[Expr, ...]:
    pairs = list(zip(digits, axes, strict=True))
    return tuple(
        index.weighted_sum((var, digit.divisor) for digit, var in pairs if digit.axis == axis)
        for axis in range(rank)
    )
