"""Chooses how a GPU runs each update of a graph.

| The update | Becomes |
|---|---|
| Small, or a slice that covers much of its base | A gather, which fuses with its neighbours |
| Overwrites, at many indices from data | An atomic maximum of points' numbers, then a gather |
| Adds narrow numbers, at many indices from data | The same in 32 bits, where that is atomic |
| Any other | Stays an update, in place where its base is dead |
"""

import math
from collections.abc import Sequence
from dataclasses import replace

from tensorsched.graph.ir import Graph
from tensorsched.graph.structure import declared
from tensorsched.ir import make
from tensorsched.ir.expr import Read
from tensorsched.ir.types import FLOAT32, INT32
from tensorsched.language.definition import Array, Definition
from tensorsched.language.gathers import as_gather, compared_points
from tensorsched.language.overlaps import colliding_axes
from tensorsched.language.reductions import monoid_of

# These are hand-set estimates. A GPU copies a base of this size in about the time of one launch.
_SMALL_BYTES = 1 << 20
# An update that writes more than this share of its base saves little by running in place.
_SPARSE = 0.25
# A thread may take this many points in turn, or compare its element with as many indices.
_FEW_POINTS = 64


def choose_scatters(graph: Graph) -> Graph:
    return graph.rewritten(lambda stage: _chosen(stage) if stage.update else None)


def _chosen(stage: Definition) -> Sequence[Array] | None:
    assert stage.update is not None
    (output,), compared = stage.outputs, compared_points(stage)
    is_sparse = output.bytes >= _SMALL_BYTES and math.prod(stage.shape) <= _SPARSE * output.size
    is_small = compared <= _FEW_POINTS and output.bytes < _SMALL_BYTES
    if is_small or (compared == 1 and not is_sparse):
        return [as_gather(stage)]
    if math.prod(axis.extent for axis in colliding_axes(stage)) <= _FEW_POINTS:
        return None
    return _widened(stage) if stage.update.monoid else [as_gather(stage, by_scatter=True)]


def _widened(stage: Definition) -> Sequence[Array] | None:
    """Integers wrap to the same result, and 16-bit floats are rounded once, as sums of them are."""
    update, dtype = stage.update, stage.outputs[0].dtype
    assert update is not None
    word = next((x for x in ("add", "max", "min") if update.monoid is monoid_of(x, dtype)), None)
    base, wide = update.base, FLOAT32 if dtype.is_float else INT32
    if dtype.bytes >= 4 or word is None or not isinstance(base, Array):
        return None
    start = declared(f"{stage.name}.wide", base.shape, lambda i: make.cast(Read(base, i), wide))
    kind = replace(update, base=start, monoid=monoid_of(word, wide))
    results = (make.cast(stage.results[0], wide),)
    (total,) = replace(stage, results=results, kind=kind).with_new_outputs().outputs
    return [declared(stage.name, base.shape, lambda i: make.cast(Read(total, i), dtype))]
