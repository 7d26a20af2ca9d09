"""Linear interpolation, as a weighted sum of two neighbours along each axis in turn.

PyTorch's decomposition adds a share of their difference instead, which is NaN beside an infinity.
"""

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np

from tensorsched.errors import ComputeError
from tensorsched.frontends.numpy.variables import variable
from tensorsched.frontends.torch.operators.table import cast, lowers
from tensorsched.language import Tensor, Value, compute, maximum, minimum
from tensorsched.language.sizes import at_least, is_number
from tensorsched.ops.elements import widened, working_type


def _places(old: int, new: int, align_corners: bool, scale: float | None, dtype: str) -> Any:
    """Where each new element lies among the old ones, rounded as in PyTorch's kernels."""
    counts: Any = (
        np.arange(new, dtype=dtype)
        if is_number(old, new)
        else compute(new, lambda i: i.astype(dtype), name="arange")
    )
    if new == old:  # whatever the scale is
        return counts
    if align_corners:
        return counts * (cast(old - 1, dtype) / cast(at_least(new - 1, 1), dtype))
    step = cast(1 / scale, dtype) if scale else cast(old, dtype) / cast(new, dtype)
    return np.maximum((counts + 0.5) * step - 0.5, 0)


def _neighbours(old: int, places: Any) -> tuple[Tensor, ...]:
    """For each new element, the old ones before and after it, and the share of the second."""
    before = np.minimum(places.astype(np.int32), last := cast(old - 1, "int32"))
    after = np.minimum(before + bool(places.shape[0] != old), last)
    share = np.minimum(places - before.astype(places.dtype), 1)
    return variable(before), variable(after), variable(share)


@lowers("upsample_linear1d.default upsample_bilinear2d.default upsample_trilinear3d.default")
def _linear(dtype: str, x: Any, size: Sequence[int], align_corners: bool, *scales: Any) -> Any:
    if "float" not in dtype:
        raise ComputeError("interpolating integers is not supported")
    tables = [
        _neighbours(old, _places(old, new, align_corners, scale, working_type(dtype)))
        for old, new, scale in itertools.zip_longest(x.shape[2:], size, scales)
    ]

    def element(*i: Value) -> Value:
        def blended(*picked: Value) -> Value:
            """Along the axes after those whose indices are picked."""
            if (axis := len(picked)) == x.ndim:
                return widened(x[picked])
            *places, share = (table[i[axis]] for table in tables[axis - 2])
            # The places are in range already. Clamping lets the compiler see that, and check none.
            before, after = (minimum(maximum(each, 0), x.shape[axis] - 1) for each in places)
            return blended(*picked, before) * (1 - share) + blended(*picked, after) * share

        return blended(*i[:2]).astype(dtype)

    return compute((*x.shape[:2], *size), element, name="interpolate")
