"""Operators that read or write at indices that come from data."""

import numpy as np

from tensorsched.frontends.numpy.indexing import take
from tensorsched.frontends.onnx.operators.registry import operator
from tensorsched.frontends.onnx.values import Data


@operator("Gather")
def gather(x: Data, indices: Data, *, axis: int = 0) -> Data:
    if isinstance(x, np.ndarray) and isinstance(indices, np.ndarray):
        return np.take(x, indices, axis)
    return take(x, indices, axis)
