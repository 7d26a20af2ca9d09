"""The reduction behind online softmax. Its state is a peak, a sum of weights and a weighted sum.

Both sums are relative to the peak: a score `x` has the weight `exp(x - peak)`.
"""

from functools import cache

import numpy as np

from tensorsched.ir import make
from tensorsched.ir.expr import Const, Expr, Monoid, Var
from tensorsched.ir.types import DType


def finite(peak: Expr) -> Expr:
    """Raises -inf to the lowest float, so that a fully masked piece has weights of 0, not NaN."""
    return make.op("max", peak, Const(float(np.finfo(peak.dtype.numpy).min), peak.dtype))


@cache
def rescaling(dtype: DType) -> Monoid:
    """Combines two states, scaling down the side with the lower peak."""
    left, right = (tuple(Var(side, 1, dtype) for _ in range(3)) for side in "ab")
    zero, one = Const(0, dtype), Const(1, dtype)
    gap = make.op("sub", finite(left[0]), finite(right[0]))
    less, shrink = make.op("lt", gap, zero), make.op("exp", make.op("neg", make.op("abs", gap)))
    scales = make.select(less, shrink, one), make.select(less, one, shrink)
    sums = (
        make.op("add", make.op("mul", a, scales[0]), make.op("mul", b, scales[1]))
        for a, b in zip(left[1:], right[1:], strict=True)
    )
    combined = make.op("max", left[0], right[0]), *sums
    return Monoid(left, right, combined, (Const(dtype.lowest, dtype), zero, zero))


def single_terms(score: Expr, factor: Expr) -> tuple[Expr, Expr, Expr]:
    """The state for one score alone. Its weight is 1 unless the score is not finite."""
    weight = make.op("exp", make.op("sub", score, finite(score)))
    return score, weight, make.op("mul", weight, factor)
