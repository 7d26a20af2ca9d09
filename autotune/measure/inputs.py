"""Arguments to time and check a kernel with."""

import re
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from autotune.measure.probes import Probe
from tensorsched.ir.expr import Buffer, is_op
from tensorsched.ir.types import ELEMENT_TYPES
from tensorsched.ir.walk import postorder, reads_in
from tensorsched.language.definition import Computation
from tensorsched.language.ranges import is_unbounded, range_tests
from tensorsched.language.tensor import Tensor, arrays_of, placeholder

Values = NDArray[Any]

_INTEGER_RANGE = 16


class Case(NamedTuple):
    """One call to check and time a kernel with. If it has no `arrays`, they are made up."""

    sizes: Probe
    arrays: list[Values] | None = None


def has_ranges_from_inputs(computation: Computation) -> bool:
    """Whether the inputs' values decide how long some reduction is, as a sparse matrix's do."""
    return any(
        read.buffer not in computation.constants
        for stage in computation.definitions
        if stage.reduction and any(map(is_unbounded, stage.reduce_axes))
        for read in reads_in(range_tests(stage.reduction))
    )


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


def example_of(tensor: Tensor, seed: int) -> Values:
    """Random contents of this tensor's shape and type."""
    like = placeholder(tensor.shape, tensor.dtype)
    return example_inputs(Computation(arrays_of(like, "inputs"), []), seed)[0]


def plausible(name: str, like: Tensor, seed: int) -> tuple[Values, str]:
    """Make up a model's input, and say how.

    Indices are 0, which every table has, and masks are 1, which hides nothing.
    """
    dtype = ELEMENT_TYPES[str(like.dtype)]
    is_mask = "mask" in name.lower() or dtype.numpy.kind == "b"
    is_length = dtype.is_integer and re.search(r"len(gth)?s?(?![a-z])", name.lower())
    if is_length or (is_mask and "pad" not in name.lower()):
        return aligned(np.ones(like.shape, dtype.numpy)), "ones"
    if is_mask or (dtype.is_integer and dtype.bits > 8):
        return aligned(np.zeros(like.shape, dtype.numpy)), "zeros"
    return example_of(like, seed), "random"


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
            elif is_op(node, "checked") and node.args[2].lo == 1:
                data, extent = node.args[1:3]  # A clamp to one element has folded to 0.
            else:
                continue
            for read in reads_in([data]):
                extents[read.buffer] = min(extents.get(read.buffer, extent.lo), extent.lo)
    return extents
