"""Writes short windows out term by term, so that the rules for stencils see them as maps.

A filter is declared either as a sum of shifted reads or as a reduction over its taps. Both should
get the same schedule. Written out, a window can also be inlined, share loads between rows, and be
computed in narrow integers:

    B[y, x] = sum(w[k] * A[y + k, x] for k in range(3))
    B[y, x] = w[0] * A[y, x] + w[1] * A[y + 1, x] + w[2] * A[y + 2, x]

So is a sum over the channels of a pixel, as in a colour matrix. A convolution with many filters
stays a reduction, since a register tile reuses its loads across those.
"""

import math

from tensorsched.ir import index
from tensorsched.ir.expr import Expr, Var
from tensorsched.ir.walk import reads_in
from tensorsched.language.definition import Definition
from tensorsched.lowering import costs
from tensorsched.lowering.storage import MOST_CHANNELS
from tensorsched.sketch.context import Context

# These are hand-set limits. Up to the first many operations a window is written out by default,
# and up to the second the tuner may try that.
_USUAL_OPERATIONS, _MOST_OPERATIONS = 260, 700
# A smaller stage has too few vectors to repay the longer code.
_LEAST_RESULTS = 256
# A block of this many terms fills a vector by itself.
_LEAST_BLOCK = 16


def expand_windows(context: Context) -> None:
    for number in context.state.stages():
        stage = context.definition(number)
        if not stage.reduction or not context.symbolic.isdisjoint(stage.reduce_axes):
            continue
        terms = math.prod(axis.extent for axis in stage.reduce_axes)
        operations = terms * costs.operations_per_point(stage)
        if not 0 < operations <= _MOST_OPERATIONS or math.prod(stage.shape) < _LEAST_RESULTS:
            continue
        if _is_window(stage, terms) and not _reuses_loads(stage):
            pays = operations <= _USUAL_OPERATIONS and not _has_deep_pixels(stage)
            if context.knob(number, "expand", [False, True], pays):
                context.stage(number).expand()


def _is_window(stage: Definition, terms: int) -> bool:
    indices = [x for read in reads_in(stage.expressions) for x in read.indices]
    sliding = (x for x in indices if not x.vars.isdisjoint(stage.reduce_axes))
    windows = (x for x in sliding if not x.vars.isdisjoint(stage.axes))
    return terms <= MOST_CHANNELS or not all(_is_block(x, stage) for x in windows)


def _is_block(position: Expr, stage: Definition) -> bool:
    """Whether an index is like `b * 32 + k`, with long runs of terms that do not overlap.

    Where two terms share a byte, it is like `b * 16 + k // 2`.
    """
    terms = math.prod(axis.extent for axis in stage.reduce_axes if axis in position.vars)
    steps = (index.stride(position, axis) for axis in position.vars.intersection(stage.axes))
    return terms >= _LEAST_BLOCK and all(abs(step or 0) * 2 >= terms for step in steps)


def _reuses_loads(stage: Definition) -> bool:
    """Whether two reads each stay the same along some long axis, as in a matmul."""
    assert stage.reduction is not None
    long = {axis for axis in stage.axes if axis.extent > MOST_CHANNELS}
    varying: list[set[Var]] = [long & read.vars for read in reads_in(stage.reduction.terms)]
    return any(a - b and b - a for a in varying for b in varying)


def _has_deep_pixels(stage: Definition) -> bool:
    """Whether the last axis is long and has no window, as in a network's pool. Tiles suit that."""
    last = stage.axes[-1]
    indices = [x for read in reads_in(stage.expressions) for x in read.indices]
    windows = [x for x in indices if not x.vars.isdisjoint(stage.reduce_axes) and len(x.vars) > 1]
    sliding = {var for x in windows for var in x.vars}
    return last.extent > MOST_CHANNELS and last not in sliding and len(sliding & {*stage.axes}) > 1
