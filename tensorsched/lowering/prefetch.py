"""Prefetches, spread evenly over inner loops so that they never fill the core's queue of misses."""

import math
from collections.abc import Sequence

from tensorsched.ir import index
from tensorsched.ir.expr import ZERO, Expr, Read, Var
from tensorsched.ir.stmt import NOTHING, LoopKind, Prefetch, Stmt, loop
from tensorsched.ir.walk import reads_in, substitute
from tensorsched.schedule.plan import Lookahead, Loop
from tensorsched.schedule.regions import Geometry, cover

_CACHE_LINE = 64
_BURST = 8  # lines


def prefetch_for(
    ahead: Lookahead, geometry: Geometry, nest: Sequence[Geometry]
) -> tuple[Loop, Stmt]:
    """The loop whose iterations do the asking, and what each of them does."""
    array, step, plan = ahead.array, geometry.variables[ahead.loop], geometry.plan
    still = geometry.variables_around(ahead.loop)
    inside = [each for each in nest if each is geometry or step in each.enclosing]
    accesses = [access for each in inside for access in each.accesses([array], still)]
    if not accesses or not array.shape or not array.size:
        return ahead.loop, NOTHING
    definitions = [each.plan.definition for each in inside]
    reads = reads_in(expr for each in definitions for expr in each.expressions)
    if any(x.reads for read in reads if read.buffer is array for x in read.indices):
        return ahead.loop, NOTHING  # Where a gather goes next is not known.
    region = cover(accesses, array.shape)
    starts = list(substitute([x.start for x in region], _advanced(ahead, geometry)))
    sizes, strides = [part.extent for part in region], list(array.strides)
    while len(sizes) > 1 and sizes[-1] == strides[-2]:  # whole rows are one run
        sizes[-2:], strides[-2:] = [sizes[-2] * sizes[-1]], [1]
    strides[-1] = _CACHE_LINE // array.dtype.bytes
    sizes[-1] = -(-sizes[-1] // strides[-1])
    lines = math.prod(sizes)

    host, turns = ahead.loop, 1
    turn: Expr = ZERO
    for each in plan.order[plan.order.index(host) + 1 :]:
        if lines <= _BURST * turns or plan.kind(each) != "serial":
            break
        extent = geometry.extents[each]
        host, turn = each, index.add(index.mul(turn, extent), geometry.values[each])
        turns *= extent
    burst = Var("line", -(-lines // turns))
    line = index.floordiv(turn, 1 << max((turns // lines).bit_length() - 1, 0))
    line = index.add(index.mul(line, burst.extent), burst)

    offset: Expr = ZERO
    for n in reversed(range(len(sizes))):
        offset = index.add(offset, index.mul(index.mod(line, sizes[n]) if n else line, strides[n]))
        line = index.floordiv(line, sizes[n])
    body = Prefetch(Read(array, (*starts[:-1], index.add(starts[-1], offset))))
    kind: LoopKind = "unrolled" if burst.extent <= _BURST else "serial"
    if burst.extent == 1:
        return host, body
    return host, loop(burst, ZERO, index.as_index(burst.extent), kind, body)


def _advanced(ahead: Lookahead, geometry: Geometry) -> dict[Var, Expr]:
    """Where the loops will stand. After a reduction's last pass comes the next one's first."""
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
