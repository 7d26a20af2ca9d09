"""Batcher's bitonic sorting network, for short rows of a fixed length.

In each stage, every element is compared with one partner and keeps the lower or the higher of the
two. The partner depends on the indices alone, so a stage is vector code with no branch, and the
rules run the stages one after another on a few rows that stay in the cache.
"""

from collections.abc import Callable, Sequence

from tensorsched.language import Tensor, Value, compute, maximum, minimum, where
from tensorsched.ops.sorting.keys import bits_of, highest

# The network has 78 stages at this length. It would be faster than radix sort for longer rows too,
# but it would take too long to compile.
LONGEST_ROW = 4096


def sorted_keys(keys: Tensor, name: str) -> Tensor:
    (found,) = _sorted(keys, lambda key, _: (key,), name)
    return compute(keys.shape, lambda *i: found[i], name=f"{name}.sorted")


def stable_order(keys: Tensor, name: str) -> Tensor:
    """A network is not stable, so each key's position is compared along with it."""
    bits = bits_of(keys.dtype)
    word, shift = ("uint32", 16) if bits <= 16 else ("uint64", 32)

    def with_position(key: Value, position: Value) -> tuple[Value, ...]:
        if bits > shift:
            return key, position.astype(word)
        return (key.astype(word) << shift | position.astype(word),)

    *_, last = _sorted(keys, with_position, name)
    mask = (1 << shift) - 1
    return compute(keys.shape, lambda *i: (last[i] & mask).astype("int64"), name=f"{name}.order")


def _sorted(
    keys: Tensor, words: Callable[[Value, Value], tuple[Value, ...]], name: str
) -> Sequence[Tensor]:
    """Sorts the `words` of each key and its position, in rows that are padded to a power of two."""
    *rows, length = keys.shape
    levels = max(length - 1, 0).bit_length()

    def padded(*i: Value) -> tuple[Value, ...]:
        return words(where(i[-1] < length, keys[i], highest(keys.dtype)), i[-1])

    columns = compute((*rows, 1 << levels), padded, name=f"{name}.padded")
    for level in range(levels):
        for step in reversed(range(level + 1)):
            columns = _exchanged(columns, 1 << step, step == level, f"{name}.exchange")
    return columns


def _exchanged(
    columns: Sequence[Tensor], half: int, is_mirrored: bool, name: str
) -> tuple[Tensor, ...]:
    """Compares the two halves of each run of `2 * half` elements, and moves the lower ones left.

    A merge starts with two rising halves, and so first pairs them from the outside inwards.
    """
    run = 2 * half

    def element(*i: Value) -> tuple[Value, ...]:
        offset = run - 1 - i[-1] % run if is_mirrored else (i[-1] + half) % run
        partner, is_right = (*i[:-1], i[-1] // run * run + offset), i[-1] // half % 2 > 0
        own, other = [x[i] for x in columns], [x[partner] for x in columns]
        if len(columns) == 1:
            return (where(is_right, maximum(own[0], other[0]), minimum(own[0], other[0])),)
        is_lower = (own[0] < other[0]) | ((own[0] == other[0]) & (own[1] < other[1]))
        return tuple(where(is_lower ^ is_right, a, b) for a, b in zip(own, other, strict=True))

    return compute(columns[0].shape, element, name=name)
