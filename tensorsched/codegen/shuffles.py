"""Replaces gathers by plain loads and shuffles, where each lane's offset is a constant."""

from collections.abc import Mapping, Sequence
from typing import TypeVar

from tensorsched.codegen.text import Code, Val, vector_type

# With more vectors than this to pick from, a gather is no slower.
WIDEST_SPAN = 4
BLOCK_BYTES = 16

_Item = TypeVar("_Item")


def load(code: Code, pointer: Val, element: str, size: int, lanes: int, shift: int = 0) -> Val:
    place = code.offset(pointer, element, shift)
    return code.let(f"load {vector_type(element, lanes)}, {place}, align {size}", element, lanes)


def aligned(pointer: Val, size: int) -> str:
    return f"{pointer.type} align {size} {pointer.text}"


def gathered(code: Code, pointers: Val, like: Val, size: int, mask: Val) -> Val:
    zeros = like._replace(text="zeroinitializer")
    return code.call("llvm.masked.gather", zeros, aligned(pointers, size), mask, zeros)


def picked(code: Code, pointer: Val, element: str, size: int, picks: Sequence[int | None]) -> Val:
    """`pointer[pick]` in each lane. Nothing is read below 0 or past the greatest pick."""
    span = 1 + max(pick for pick in picks if pick is not None)
    if span == 1:  # LLVM can abort on a vector of one element
        return code.splat(load(code, pointer, element, size, 0), len(picks))
    width = min(len(picks), 1 << (span.bit_length() - 1))
    starts = [min(start, span - width) for start in range(0, span, width)]
    whole = joined(code, [load(code, pointer, element, size, width, start) for start in starts])
    # An unused lane repeats another lane, since an arbitrary value might be a slow subnormal.
    chosen = [pick or 0 for pick in picks]
    order = [pick // width * width + pick - starts[pick // width] for pick in chosen]
    return whole if order == list(range(whole.lanes)) else code.shuffle(whole, None, order)


def repeated(
    code: Code, pointer: Val, element: str, size: int, picks: Sequence[int | None]
) -> Val | None:
    """As `picked`, by one broadcast, if the lanes repeat a few neighbouring elements.

    That is the rows' operand of a dot-product instruction. Only Arm needs this form. For x86, LLVM
    finds the broadcast by itself, and with AVX-512 it may never finish compiling this one.
    """
    span = len(set(picks))
    count, word = len(picks) // span, f"i{span * size * 8}"
    if span == 1 or count == 1 or span * size > 4 or [*picks] != [*range(span)] * count:
        return None
    words = code.splat(code.let(f"load {word}, {pointer}, align {size}", word), count)
    return code.let(f"bitcast {words} to {vector_type(element, len(picks))}", element, len(picks))


def interleaved(
    code: Code, pointer: Val, element: str, size: int, picks: Sequence[int], ways: int
) -> Val:
    """`pointer[pick]` in each lane, where the lanes alternate among `ways` contiguous runs."""
    length = len(picks) // ways
    runs = [load(code, pointer, element, size, length, start) for start in picks[:ways]]
    order = [lane % ways * length + lane // ways for lane in range(len(picks))]
    return code.shuffle(joined(code, runs), None, order)


def runs_in(picks: Sequence[int]) -> int | None:
    """2 or 4 if the lanes alternate among that many contiguous runs, and else None."""
    for ways in (2, 4):
        if len(picks) > ways and all(b == a + 1 for a, b in zip(picks, picks[ways:], strict=False)):
            return ways
    return None


def part(code: Code, vector: Val, start: int, width: int) -> Val:
    """Some neighbouring lanes. One lane is a scalar, as LLVM can abort on a vector of one."""
    if width == 1:
        return code.let(f"extractelement {vector}, i32 {start}", vector.element)
    return code.shuffle(vector, None, range(start, start + width))


def joined(code: Code, parts: list[Val]) -> Val:
    """Concatenates vectors of one length. Their number is padded to a power of two with poison."""
    while len(parts) > 1:
        both = range(2 * parts[0].lanes)
        pairs = zip(parts[::2], [*parts[1::2], None], strict=False)
        parts = [code.shuffle(a, b, both) for a, b in pairs]
    return parts[0]


def neighbours(columns: Mapping[int, _Item], most: int) -> dict[int, list[_Item]]:
    """Runs of consecutive columns, by their first. Each is a power of two from 2 to `most` long."""
    found, left = {}, dict(columns)
    for start in sorted(columns):
        count = most
        while count > 1 and not all(start + n in left for n in range(count)):
            count //= 2
        if count > 1:
            found[start] = [left.pop(start + n) for n in range(count)]
    return found


def transposed(
    code: Code, rows: Sequence[tuple[Val, int]], element: str, size: int, count: int
) -> list[Val]:
    """One vector for each of `count` columns n, with `pointer[offset + n]` in each lane, given a
    pointer and an offset for each. The columns take up to 16 bytes.

    Shuffles are cheapest within 16-byte blocks, so the loads put each row into its block.
    """
    vectors = [
        joined(code, [load(code, at, element, size, count, row) for at, row in rows[n::count]])
        for n in range(count)
    ]
    half, lanes = count // 2, len(rows)
    low = [n // count * count + n % count // 2 + n % 2 * lanes for n in range(lanes)]
    high = [pick + half for pick in low]
    for _ in range(count.bit_length() - 1):
        pairs = zip(vectors[:half], vectors[half:], strict=True)
        vectors = [code.shuffle(a, b, picks) for a, b in pairs for picks in (low, high)]
    return vectors
