"""Arguments to time and check a kernel with."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from tensorsched.ir.expr import Buffer, is_op
from tensorsched.ir.walk import postorder, reads_in
from tensorsched.language.definition import Computation

Values = NDArray[Any]

_INTEGER_RANGE = 16


def example_inputs(computation: Computation, seed: int) -> list[Values]:
    """Standard normal floats and small integers. Those that index a tensor stay within it."""
    rng = np.random.default_rng(seed)
    extents = _indexed_extents(computation)
    arrays = []
    for array in computation.inputs:
        dtype = array.dtype
        if dtype.is_float:
            values: Values = rng.standard_normal(array.shape, "f8" if dtype.bits > 32 else "f4")
        else:
            low = 0 if array in extents else max(int(dtype.lowest), -_INTEGER_RANGE)
            high = min(max(extents.get(array, _INTEGER_RANGE) - 1, 0), int(dtype.highest))
            values = rng.integers(low, high, array.shape, dtype.numpy, endpoint=True)
        arrays.append(aligned(values.astype(dtype.numpy, copy=False)))
    return arrays


def aligned(array: Values) -> Values:
    """A copy that starts on a cache line, so that times do not depend on the allocator's luck."""
    raw = np.empty(array.nbytes + 64, np.uint8)
    copy = raw[-raw.ctypes.data % 64 :][: array.nbytes].view(array.dtype).reshape(array.shape)
    copy[...] = array
    return copy


def _indexed_extents(computation: Computation) -> dict[Buffer, int]:
    """For each tensor whose values are used as indices, the shortest axis that they index."""
    extents: dict[Buffer, int] = {}
    for definition in computation.definitions:
        for node in postorder(definition.expressions, lambda node: node.reads):
            if is_op(node, "clamp"):
                data, extent = node.args
                for read in reads_in([data]):
                    extents[read.buffer] = min(extents.get(read.buffer, extent.lo), extent.lo)
    return extents
