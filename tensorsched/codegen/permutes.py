"""Replaces a gather by plain loads and permutes, where its lanes lie in a short window of memory.

That holds at a clamped or mirrored border, in a row that is being resized, and in a small table.
For `A[min(x + lane, 99)]` with 8 lanes:

    first = the least of the lanes' indices
    if the others are below first + 8, and A has 8 elements from there on:
      permute(A[first : first + 8], indices - first)
    else:
      gather, in a function that all such loads share

The window's length is only a guess, since the test makes any guess safe.
"""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from tensorsched.codegen import shuffles
from tensorsched.codegen.lanes import Access
from tensorsched.codegen.text import Code, Val, literal, literals, memory_type
from tensorsched.codegen.unit import ZERO_BYTES, ZEROS, Unit
from tensorsched.codegen.values import Values
from tensorsched.ir import index
from tensorsched.ir.borders import interior
from tensorsched.ir.bounds import span
from tensorsched.ir.expr import Buffer, Expr, Read, Var, is_op
from tensorsched.ir.extents import ceil_div, is_fixed, typical
from tensorsched.ir.walk import reads_in
from tensorsched.language.interpret import interpret
from tensorsched.target import Target


class Permute(NamedTuple):
    """An instruction that picks `units` pieces of `size` bytes out of as many, by a vector."""

    intrinsic: str
    feature: str
    size: int
    units: int


# The first that the target has, and whose units divide an element, is used.
_PERMUTES = (
    Permute("x86.avx512.permvar.di.512", "avx512f", 8, 8),
    Permute("x86.avx512.permvar.si.512", "avx512f", 4, 16),
    Permute("x86.avx512.permvar.hi.512", "avx512bw", 2, 32),
    Permute("x86.avx512.permvar.qi.512", "avx512vbmi", 1, 64),
    Permute("x86.avx2.permd", "avx2", 4, 8),
    Permute("x86.ssse3.pshuf.b.128", "ssse3", 1, 16),
    Permute("aarch64.neon.tbl1.v16i8", "neon", 1, 16),
)
# A gather takes about as long for this many lanes as one permute does with its load and its blend.
_LANES_PER_PERMUTE = 2


def load_nearby(
    values: Values, pointers: Mapping[Buffer, Val], place: Read, access: Access, mask: Val
) -> Val | None:
    """The vector at `place`, with any value where `mask` fails. None if a gather is faster."""
    code, spread, size, lanes = values.code, access.spread, place.dtype.bytes, mask.lanes
    like = Val("poison", memory_type(place.dtype), lanes)
    if values.index_type(1, 2 * spread.lo, 2 * spread.hi) != "i32":
        return None
    if known := access.offsets:  # Only the mask is unknown, so a constant shuffle does.
        first, window, fits = literal(min(known)), max(known) - min(known) + 1, literal(1, "i1")
        if window > min(shuffles.WIDEST_SPAN * lanes, ZERO_BYTES // size):
            return None
    else:
        window = _likely_window(place, spread, values.lane)
        if not (how := permute_for(values.unit.target, size, lanes, window)):
            return None
        per_register = how.units * how.size // size
        window = min(ceil_div(window, per_register) * per_register, spread.hi - spread.lo + 1)
        first, picks, fits = _window_of(values, spread, window)
    pointer, base = pointers[place.buffer], values(index.add(access.base, access.shift))
    start, room = code.binary("add", base, first), values(index.sub(place.buffer.size, window))
    for low, high in (literal(0), start), (start, room):
        fits = code.binary("and", fits, code.compare("icmp sle", low, high))
    near = code.select(fits, code.offset(pointer, like.element, start), ZEROS)
    if known:
        found = shuffles.picked(code, near, like.element, size, [x - min(known) for x in known])
    else:
        assert how is not None
        found = _permuted(code, how, near, like, size, window, picks)
    offsets = values(spread)

    def gather() -> Val:
        function = _gather_function(values.unit, like, size)
        return code.call(function, like, code.offset(pointer, like.element, base), offsets, mask)

    return code.rarely(code.binary("xor", fits, 1), gather, found)


def _window_of(values: Values, spread: Expr, window: int) -> list[Val]:
    """Where the window starts, each lane's place in it, and whether all lanes have one.

    The rows of a stencil, and the channels of a pixel, share all three.
    """
    code, offsets = values.code, values(spread)
    keys = [(offsets, window, n) for n in range(3)]
    if keys[0] not in values.known:
        offsets, first, fits = code.freeze(offsets), literal(spread.lo, "i32"), literal(1, "i1")
        if moves := window <= spread.hi - spread.lo:
            # At the end of a row the window starts earlier, and so stays inside the buffer.
            lowest = code.across("smin", offsets)
            first = code.call("llvm.smin", first, lowest, first.like(spread.hi + 1 - window))
        picks = code.binary("sub", offsets, code.splat(first, offsets.lanes))
        if moves:
            fits = code.across("and", code.compare("icmp ult", picks, window))
        values.known.update(zip(keys, [code.resize(first, "i64"), picks, fits], strict=True))
    return [values.known[key] for key in keys]


def _gather_function(unit: Unit, like: Val, size: int) -> str:
    code, base = Code(), Val("%base", "ptr")
    offsets, mask = Val("%offsets", "i32", like.lanes), Val("%mask", "i1", like.lanes)
    pointers = code.offset(base, like.element, offsets)
    code.do(f"ret {shuffles.gathered(code, pointers, like, size, mask)}")
    return unit.define("gather", like.type, f"({base}, {offsets}, {mask}) cold #0 {{\n{code}\n}}")


def permute_for(target: Target, size: int, lanes: int, window: int) -> Permute | None:
    """The instruction to use for elements of `size` bytes, if that beats a gather."""
    for each in _PERMUTES:
        if target.has(each.feature) and each.size <= size:
            register = each.size * each.units
            needed = ceil_div(window * size, register) * ceil_div(lanes * size, register)
            # A pick has the type of a unit, and must tell all the window's units apart.
            can_address = window * size // each.size <= 1 << 8 * each.size
            return each if needed * _LANES_PER_PERMUTE <= lanes and can_address else None
    return None


def _likely_window(place: Read, spread: Expr, lane: Var) -> int:
    """About how many elements lie from the lowest lane to the highest.

    `spread` is the part of the flat index that depends on the lane.
    """
    whole = spread.hi - spread.lo + 1
    if not spread.reads and not any(is_op(x, "clamp") for x in index.terms_of(spread)[0]):
        usual = typical(span(interior(spread), spread.vars - {lane}).extent)
        # Where a border cuts through a pixel, the other channels of that pixel are read too.
        return min(usual + 2 * (max(map(abs, index.terms_of(spread)[0].values())) - 1), whole)
    widths = [
        abs(factor) * _reach(atom, lane, len(place.indices))
        for atom, factor in index.terms_of(spread)[0].items()
    ]
    return min(sum(widths) + 1, whole)


def _reach(atom: Expr, lane: Var, rank: int) -> int:
    """About how far one term of an index moves from the first lane to the last."""
    whole = atom.hi - atom.lo
    if atom.sizes:
        return whole
    if not atom.reads:  # It is computed from the loops' variables, so try it halfway through them.
        halfway = {x: np.arange(x.extent) if x is lane else np.array(x.hi // 2) for x in atom.vars}
        return int(np.ptp(interpret([atom], halfway)[0])) + 1
    # A list of positions that serves every row most likely rises evenly, as for a resize.
    # It may have a few positions for each element, as the taps of a filter do.
    lists = [_list_length(read, lane) for read in reads_in([atom])]
    if rank > 1 and all(lists):
        return math.ceil(lane.extent * whole / lists[0]) + 1
    return whole


def _list_length(read: Read, lane: Var) -> int:
    """The extent of the one axis along which a read of a table moves, or else 0."""
    moving = [n for x, n in zip(read.indices, read.buffer.shape, strict=True) if x.vars]
    is_list = len(read.indices) == 1 or (len(moving) == 1 and lane in read.vars)
    length = (moving or read.buffer.shape)[0] if is_list else 0
    return length if is_fixed(length) else 0


def _permuted(
    code: Code, how: Permute, first: Val, like: Val, size: int, window: int, picks: Val
) -> Val:
    """`first[pick]` in each lane, for picks below `window`. It reads the window and no more."""
    unit, parts = f"i{8 * how.size}", size // how.size
    picks = code.resize(picks, unit)
    if parts > 1:
        picks = code.shuffle(picks, None, [n // parts for n in range(picks.lanes * parts)])
        within = literals([n % parts for n in range(picks.lanes)], unit)
        picks = code.binary("add", code.binary("mul", picks, parts), within)
    starts = range(0, window * parts, how.units)
    blocks = [_block(code, how, first, start, window * parts) for start in starts]
    pieces = [
        _from_blocks(code, how, blocks, _lanes(code, picks, start, how.units))
        for start in range(0, picks.lanes, how.units)
    ]
    found = _lanes(code, shuffles.joined(code, pieces), 0, picks.lanes)
    return code.let(f"bitcast {found} to {like.type}", like.element, like.lanes)


def _block(code: Code, how: Permute, first: Val, start: int, stop: int) -> Val:
    count = min(how.units, stop - start)
    loaded = shuffles.load(code, first, f"i{8 * how.size}", how.size, count * (count > 1), start)
    return _lanes(code, loaded, 0, how.units) if count > 1 else code.splat(loaded, how.units)


def _from_blocks(code: Code, how: Permute, blocks: Sequence[Val], picks: Val) -> Val:
    within = code.binary("and", picks, how.units - 1)
    found, *others = (code.call(f"llvm.{how.intrinsic}", x, x, within) for x in blocks)
    for n, other in enumerate(others, 1):
        found = code.select(code.compare("icmp uge", picks, n * how.units), other, found)
    return found


def _lanes(code: Code, vector: Val, start: int, count: int) -> Val:
    """So many lanes from `start` on. Past the vector's end, its lanes repeat."""
    if (start, count) == (0, vector.lanes):
        return vector
    return code.shuffle(vector, None, [(start + n) % vector.lanes for n in range(count)])
