"""Lowers `prefetch` to one hint for each cache line that a later iteration will read.

A core can wait for only a few cache misses at once, so a long burst of hints would stall it. The
hints are therefore spread over the serial loops inside the one that the schedule names. This
schedule

    for i in range(64):
      prefetch A, 1 ahead
      for j in range(256):
        C[i, j] = A[i, j] * 2.0

becomes

    for i in range(64):
      for j in range(256):
        prefetch(A[i + 1, j // 16 * 16])
        C[i, j] = A[i, j] * 2.0

The lines are those of one box around all the reads, as in bounds inference. Nothing is prefetched
if an index comes from data, or if the box depends on sizes. If there is no serial loop to spread
the hints over, they are all issued at the start of the iteration.
"""

import math
from collections.abc import Sequence

from tensorsched.ir import index
from tensorsched.ir.expr import ZERO, Expr, Read, Var
from tensorsched.ir.extents import is_fixed, typical
from tensorsched.ir.stmt import NOTHING, LoopKind, Prefetch, Stmt, loop
from tensorsched.ir.walk import reads_in, substitute
from tensorsched.schedule.plan import Lookahead, Loop
from tensorsched.schedule.regions import Geometry, cover

_CACHE_LINE = 64
_BURST = 8  # This many lines may be prefetched at once.


def prefetch_for(
    ahead: Lookahead, geometry: Geometry, nest: Sequence[Geometry]
) -> tuple[Loop, Stmt]:
    """The loop in which the hints are issued, and the statement that issues one iteration's."""
    array, step, plan = ahead.array, geometry.variables[ahead.loop], geometry.plan
    still = geometry.variables_around(ahead.loop)
    inside = [each for each in nest if each is geometry or step in each.enclosing]
    accesses = [access for each in inside for access in each.accesses([array], still)]
    if not accesses or not array.shape or not array.size:
        return ahead.loop, NOTHING
    definitions = [each.plan.definition for each in inside]
    reads = reads_in(expr for each in definitions for expr in each.expressions)
    if any(x.reads for read in reads if read.buffer is array for x in read.indices):
        return ahead.loop, NOTHING  # The addresses of a later gather are not known yet.
    region = cover(accesses, array.shape)
    starts = list(substitute([x.start for x in region], _advanced(ahead, geometry)))
    sizes, strides = [part.extent for part in region], list(array.strides)
    if not is_fixed(*sizes):
        return ahead.loop, NOTHING
    moving = [n for n, part in enumerate(region) if step in part.start.vars]
    for n in moving if len(moving) == 1 else ():
        advance = index.stride(region[n].start, step) or 0
        if 0 < advance < sizes[n]:  # The other rows came with earlier iterations.
            starts[n], sizes[n] = index.add(starts[n], sizes[n] - advance), advance
    while len(sizes) > 1 and sizes[-1] == strides[-2]:  # Whole rows are contiguous.
        sizes[-2:], strides[-2:] = [sizes[-2] * sizes[-1]], [1]
    strides[-1] = _CACHE_LINE // array.dtype.bytes
    sizes[-1] = -(-sizes[-1] // strides[-1])
    lines = math.prod(sizes)

    issuing, iterations = ahead.loop, 1
    iteration: Expr = ZERO
    for each in plan.order[plan.order.index(issuing) + 1 :]:
        if lines <= _BURST * iterations or plan.kind(each) != "serial":
            break
        # Hints that a shorter loop leaves out, or that a longer one adds, do no harm.
        extent = max(typical(geometry.extents[each]), 1)
        issuing, iteration = each, index.add(index.mul(iteration, extent), geometry.values[each])
        iterations *= extent
    burst = Var("line", -(-lines // iterations))
    line = index.floordiv(iteration, 1 << max((iterations // lines).bit_length() - 1, 0))
    line = index.add(index.mul(line, burst.extent), burst)

    offset: Expr = ZERO
    for n in reversed(range(len(sizes))):
        offset = index.add(offset, index.mul(index.mod(line, sizes[n]) if n else line, strides[n]))
        line = index.floordiv(line, sizes[n])
    body = Prefetch(Read(array, (*starts[:-1], index.add(starts[-1], offset))))
    kind: LoopKind = "unrolled" if burst.extent <= _BURST else "serial"
    if burst.extent == 1:
        return issuing, body
    return issuing, loop(burst, ZERO, index.as_index(burst.extent), kind, body)


def _advanced(ahead: Lookahead, geometry: Geometry) -> dict[Var, Expr]:
    """The loops' values `distance` iterations from now.

    A reduction loop wraps around and carries into the loop outside it, so that the end of one
    reduction prefetches for the start of the next.
    """
    order = geometry.plan.order
    found: dict[Var, Expr] = {}
    carry = index.as_index(ahead.distance)
    for each in reversed(order[: order.index(ahead.loop) + 1]):
        var = geometry.variables[each]
        moved = index.add(geometry.values[each], carry)
        if not each.is_reduction or each is order[0]:
            return found | {var: moved}
        found[var], carry = index.mod(moved, var.extent), index.floordiv(moved, var.extent)
    return found
