"""Places the temporaries between nests in one block of memory, by their lifetimes."""

import bisect
from collections.abc import Sequence

from tensorsched.ir.expr import Buffer

_ALIGNMENT = 64


def rounded_up(size: int) -> int:
    return max(size + -size % _ALIGNMENT, _ALIGNMENT)


def place(steps: Sequence[Sequence[Buffer]]) -> tuple[dict[Buffer, int], int]:
    """The offset of each buffer and the bytes in all, given those that each step uses."""
    last_use = {buffer: n for n, used in enumerate(steps) for buffer in used}
    offsets: dict[Buffer, int] = {}
    gaps: list[tuple[int, int]] = []  # where each starts and ends, in order
    total = 0
    for n, used in enumerate(steps):
        for buffer in used:
            if buffer in offsets:
                continue
            size = rounded_up(buffer.bytes)
            # The gap at the end can grow to any size.
            fit = next((gap for gap in gaps if gap[1] - gap[0] >= size or gap[1] == total), None)
            start, end = fit or (total, total)
            if fit:
                at = gaps.index(fit)
                gaps[at : at + 1] = [(start + size, end)] if start + size < end else []
            offsets[buffer], total = start, max(total, start + size)
        for buffer in used:
            if last_use[buffer] == n:
                _release(gaps, offsets[buffer], offsets[buffer] + rounded_up(buffer.bytes))
    return offsets, total


def _release(gaps: list[tuple[int, int]], start: int, end: int) -> None:
    at = bisect.bisect(gaps, (start, end))
    if at < len(gaps) and gaps[at][0] == end:
        end = gaps.pop(at)[1]
    if at and gaps[at - 1][1] == start:
        at -= 1
        start = gaps.pop(at)[0]
    gaps.insert(at, (start, end))
