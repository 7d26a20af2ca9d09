"""Radix sort, for long rows and for rows whose length is a size.

There is one pass for each byte of the keys, starting with the lowest, so the number of stages does
not depend on the length. A pass is a stable counting sort by that byte, which is called the digit.

The usual counting sort reads and advances a counter for each element. An update cannot read what it
has written, so here a row is cut into blocks. A table says where each block's elements with each
digit end, and comparing the digits within a block tells how far before that end an element goes.
"""

import numpy as np

from tensorsched.ir.extents import ceil_div, most
from tensorsched.language import Tensor, Value, compute, constant, reduce_axis, scan, update, where
from tensorsched.language.reductions import sum as total
from tensorsched.language.sizes import extent_of
from tensorsched.ops.elements import within
from tensorsched.ops.sorting.counting import scattered
from tensorsched.ops.sorting.keys import bits_of

_DIGITS = 256
# A longer block takes more comparisons, and a shorter one a larger table. This is the longest power
# of two whose counts fit in a byte.
_BLOCK = 128


def sorted_keys(keys: Tensor, name: str) -> Tensor:
    for shift in range(0, bits_of(keys.dtype), 8):
        keys = _sorted_by_digit(keys, shift, name)
    return keys


def stable_order(keys: Tensor, name: str) -> Tensor:
    """Each position is sorted in one word with as many bytes of its key as fit above it.

    The key's other bytes are fetched in later rounds. That moves less memory than a second array
    would, and misses the cache less often than fetching each digit would.
    """
    *_, length = keys.shape
    low, bits = 32 if most(extent_of(length)) <= 2**32 else 40, bits_of(keys.dtype)

    def position(words: Tensor, i: tuple[Value, ...]) -> Value:
        return words[i] & ((1 << low) - 1)

    def with_next_bytes(words: Tensor | None, done: int) -> Tensor:
        def word(*i: Value) -> Value:
            at = i[-1] if words is None else within(position(words, i), length)
            return (keys[(*i[:-1], at)] >> done).astype("uint64") << low | at.astype("uint64")

        return compute(keys.shape, word, name=f"{name}.words")

    words = with_next_bytes(None, 0)
    for done in range(0, bits, 8):
        if done and not done % (64 - low):
            words = with_next_bytes(words, done)
        words = _sorted_by_digit(words, low + done % (64 - low), name)
    return compute(keys.shape, lambda *i: position(words, i).astype("int64"), name=f"{name}.order")


def _sorted_by_digit(words: Tensor, shift: int, name: str) -> Tensor:
    digits = _digits(words, shift, name)
    ends, j = _ends(digits, name), reduce_axis(_BLOCK, name="j")

    def equal_from_here_on(*i: Value) -> Value:
        is_later = j.astype("uint8") >= i[-1].astype("uint8")
        return total(is_later & (digits[(*i[:-1], j)] == digits[i]), j, dtype="uint8")

    distances = compute(digits.shape, equal_from_here_on, name=f"{name}.distances")

    def place(*i: Value) -> Value:
        at = (*i[:-1], i[-1] // _BLOCK, i[-1] % _BLOCK)
        return ends[(*at[:-1], within(digits[at], _DIGITS))] - distances[at]

    return scattered(words.shape, words.dtype, place, lambda *i: words[i], f"{name}.pass")


def _digits(words: Tensor, shift: int, name: str) -> Tensor:
    """In blocks. The last is filled up with the highest digit, which displaces no element."""
    *rows, length = words.shape
    # Read from a table, the shift is no part of the code, so the passes share their kernels.
    # Folding would turn a table of one element back into a literal.
    bits = constant(np.array([shift, shift + 8], "uint8"), name="bits")

    def digit(*i: Value) -> Value:
        at = i[-2] * _BLOCK + i[-1]
        return where(at < length, (words[(*i[:-2], at)] >> bits[0]).astype("uint8"), _DIGITS - 1)

    return compute((*rows, ceil_div(length, _BLOCK), _BLOCK), digit, name=f"{name}.digits")


def _ends(digits: Tensor, name: str) -> Tensor:
    """For each block and digit, the place after the last element that it has with that digit."""
    *rows, blocks, _ = digits.shape
    table, b = (*rows, blocks, _DIGITS), reduce_axis(blocks, name="b")
    dtype = "uint32" if most(extent_of(blocks)) * _BLOCK < 2**32 else "int64"
    counts = update(
        compute(table, lambda *i: np.uint8(0), name=f"{name}.zeros"),
        digits.shape,
        lambda *i: ((*i[:-1], within(digits[i], _DIGITS)), 1),
        combine="add",
        name=f"{name}.counts",
    )
    totals = compute(
        (*rows, _DIGITS),
        lambda *i: total(counts[(*i[:-1], b, i[-1])], b, dtype=dtype),
        name=f"{name}.totals",
    )
    sums = scan(totals.shape, lambda below, *i: below + totals[i], axis=-1, name=f"{name}.sums")
    ends: Tensor = scan(
        table,
        lambda end, *i: end + counts[i],
        axis=-2,
        init=lambda *i: sums[i] - totals[i],
        name=f"{name}.ends",
    )
    return ends
