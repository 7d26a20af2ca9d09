"""Places the temporaries between nests in one block of memory, by their lifetimes."""

import bisect
import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from tensorsched.ir.expr import Buffer

_ALIGNMENT = 64
# Sorting by size takes quadratic time, so it is tried only for a gain of this share.
_WORTH_SORTING = 0.02


@dataclass(eq=False)
class _Block:
    """Memory that is in use from step `first` to step `last`."""

    size: int
    first: int
    last: int


def rounded_up(size: int) -> int:
    return max(size + -size % _ALIGNMENT, _ALIGNMENT)


def place(
    steps: Sequence[Sequence[Buffer]], overwrites: Mapping[Buffer, Buffer]
) -> tuple[dict[Buffer, int], int]:
    """The offset of each buffer and the bytes in all, given those that each step uses.

    A buffer takes over the memory of the one that it `overwrites`, if that is needed no longer.
    """
    last_use = {buffer: n for n, used in enumerate(steps) for buffer in used}
    homes: dict[Buffer, _Block] = {}
    for n, used in enumerate(steps):
        for buffer in used:
            if buffer in homes:
                continue
            home = homes.get(overwrites.get(buffer, buffer))
            if home is None or home.last != n:
                home = _Block(rounded_up(buffer.bytes), n, n)
            homes[buffer], home.last = home, last_use[buffer]
    blocks = list(dict.fromkeys(homes.values()))
    offsets = _in_order_of_use(blocks)
    if _end(offsets) > _peak(blocks) * (1 + _WORTH_SORTING):
        offsets = min(offsets, _largest_first(blocks), key=_end)
    return {buffer: offsets[home] for buffer, home in homes.items()}, _end(offsets)


def _end(offsets: Mapping[_Block, int]) -> int:
    return max((start + block.size for block, start in offsets.items()), default=0)


def _peak(blocks: Sequence[_Block]) -> int:
    changes = [change for b in blocks for change in ((b.first, b.size), (b.last + 1, -b.size))]
    return max(itertools.accumulate(size for _, size in sorted(changes)), default=0)


def _in_order_of_use(blocks: Sequence[_Block]) -> dict[_Block, int]:
    offsets: dict[_Block, int] = {}
    gaps: list[tuple[int, int]] = []  # where each starts and ends, in order
    leaving, total = sorted(blocks, key=lambda block: -block.last), 0
    for block in blocks:
        while leaving[-1].last < block.first:
            gone = leaving.pop()
            _release(gaps, offsets[gone], offsets[gone] + gone.size)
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
