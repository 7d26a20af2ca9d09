"""Memory planning: places temporaries in one arena, so that those never alive together share it.

A buffer is alive from the first step that uses it to the last. Take four steps that use the buffers
[A], [A, B], [B, C] and [C], each of 64 bytes. Apart, they would take 192 bytes. But A is dead when
C is first written, so they are placed like this, in 128:

    A at 0, B at 64, C at 0

Buffers are placed in order of first use, each in the first gap that fits. If that takes noticeably
more than the most bytes ever alive at once, placing the largest first is tried too, and the smaller
arena is kept. Both are heuristics. The best placement is NP-hard to find, and they may miss it.

With sizes, the buffers are placed for the typical ones. That fixes which lie below which. At any
sizes, a buffer then starts where the last of those below it ends, among those alive beside it.
"""

import bisect
import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from tensorsched.ir.expr import Buffer
from tensorsched.ir.extents import ceil_div, greatest, is_fixed, larger, typical

_ALIGNMENT = 64
# Placing the largest first takes quadratic time, so it is tried only if it could save this share.
_WORTH_SORTING = 0.02


@dataclass(eq=False)
class _Block:
    """Memory that is in use from step `first` to step `last`."""

    size: int  # at the typical sizes
    first: int
    last: int
    real_size: int


def rounded_up(size: int) -> int:
    return larger(ceil_div(size, _ALIGNMENT), 1) * _ALIGNMENT


def place(
    steps: Sequence[Sequence[Buffer]], overwrites: Mapping[Buffer, Buffer]
) -> tuple[dict[Buffer, int], int]:
    """Each buffer's offset and the arena's size, given the buffers that each step uses.

    A buffer takes over the memory of the one that it `overwrites`, if no later step uses that one.
    """
    last_use = {buffer: n for n, used in enumerate(steps) for buffer in used}
    block_of: dict[Buffer, _Block] = {}
    for n, used in enumerate(steps):
        for buffer in used:
            if buffer in block_of:
                continue
            block = block_of.get(overwrites.get(buffer, buffer))
            if block is None or block.last != n:
                size = rounded_up(buffer.bytes)
                block = _Block(typical(size), n, n, size)
            block_of[buffer], block.last = block, last_use[buffer]
    blocks = list(dict.fromkeys(block_of.values()))
    offsets = _in_order_of_use(blocks)
    if _end(offsets) > _peak(blocks) * (1 + _WORTH_SORTING):
        offsets = min(offsets, _largest_first(blocks), key=_end)
    end = _end(offsets)
    if not is_fixed(*(block.real_size for block in blocks)):
        offsets, end = _stacked(offsets)
    return {buffer: offsets[block] for buffer, block in block_of.items()}, end


def _stacked(typical_offsets: Mapping[_Block, int]) -> tuple[dict[_Block, int], int]:
    """The offsets and the end at any sizes."""
    beside: dict[_Block, list[_Block]] = {block: [] for block in typical_offsets}
    alive: list[_Block] = []
    for block in sorted(beside, key=lambda block: block.first):
        alive = [other for other in alive if other.last >= block.first]
        for other in alive:
            lower, upper = sorted((block, other), key=typical_offsets.__getitem__)
            beside[upper].append(lower)
        alive.append(block)
    offsets: dict[_Block, int] = {}
    ends: dict[_Block, int] = {}
    for block in sorted(beside, key=typical_offsets.__getitem__):
        # A block that lies below another of these cannot be the one that ends last.
        covered = {lower for other in beside[block] for lower in beside[other]}
        offsets[block] = greatest(ends[other] for other in beside[block] if other not in covered)
        ends[block] = offsets[block] + block.real_size
    covered = {lower for others in beside.values() for lower in others}
    return offsets, greatest(end for block, end in ends.items() if block not in covered)


def _end(offsets: Mapping[_Block, int]) -> int:
    return max((start + block.size for block, start in offsets.items()), default=0)


def _peak(blocks: Sequence[_Block]) -> int:
    changes = [change for b in blocks for change in ((b.first, b.size), (b.last + 1, -b.size))]
    return max(itertools.accumulate(size for _, size in sorted(changes)), default=0)


def _in_order_of_use(blocks: Sequence[_Block]) -> dict[_Block, int]:
    offsets: dict[_Block, int] = {}
    gaps: list[tuple[int, int]] = []  # The start and end of each free range, in order.
    by_last_use, total = sorted(blocks, key=lambda block: -block.last), 0
    for block in blocks:
        while by_last_use[-1].last < block.first:
            dead = by_last_use.pop()
            _release(gaps, offsets[dead], offsets[dead] + dead.size)
        # The gap at the end can grow to any size.
        fit = next((gap for gap in gaps if gap[1] - gap[0] >= block.size or gap[1] == total), None)
        start, end = fit or (total, total)
        if fit:
            at = gaps.index(fit)
            gaps[at : at + 1] = [(start + block.size, end)] if start + block.size < end else []
        offsets[block], total = start, max(total, start + block.size)
    return offsets


def _release(gaps: list[tuple[int, int]], start: int, end: int) -> None:
    at = bisect.bisect(gaps, (start, end))
    if at < len(gaps) and gaps[at][0] == end:
        end = gaps.pop(at)[1]
    if at and gaps[at - 1][1] == start:
        at -= 1
        start = gaps.pop(at)[0]
    gaps.insert(at, (start, end))


def _largest_first(blocks: Sequence[_Block]) -> dict[_Block, int]:
    offsets: dict[_Block, int] = {}
    for block in sorted(blocks, key=lambda block: -block.size):
        taken = [
            (start, start + other.size)
            for other, start in offsets.items()
            if other.first <= block.last and block.first <= other.last
        ]
        free = 0
        for start, end in sorted(taken):
            if start - free >= block.size:
                break
            free = max(free, end)
        offsets[block] = free
    return offsets
