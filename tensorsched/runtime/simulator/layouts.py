"""Hopper's layouts of shared memory, from the PTX manual. Addresses count bytes from its start.

Nothing here is shared with the compiler, so that a mistake there cannot be repeated here.
"""

from functools import lru_cache
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

Addresses = NDArray[np.int64]


def swizzled(addresses: Addresses, width: int) -> Addresses:
    """Bits 7 to 9 of an address flip its bits 4 to 6. A narrower swizzle uses fewer of them."""
    return addresses ^ ((addresses >> 3) & max(width - 16, 0))


class Descriptor(NamedTuple):
    start: int
    leading_offset: int
    stride_offset: int
    width: int

    @classmethod
    def decoded(cls, bits: int, origin: int = 0) -> "Descriptor":
        """`origin` is the address at which shared memory starts."""
        start, leading, stride = ((bits >> at & 0x3FFF) << 4 for at in (0, 16, 32))
        return cls((start - origin) % (1 << 18), leading, stride, (0, 128, 64, 32)[bits >> 62])


@lru_cache(maxsize=1024)
def matrix_addresses(matrix: Descriptor, first: int, count: int, is_transposed: bool) -> Addresses:
    """Where the 16 terms lie of `count` lines from `first` on, if each has two bytes."""
    line, term = np.ogrid[first : first + count, :16]
    start, leading, stride, width = matrix
    if is_transposed:
        plain = (
            2 * line // width * leading + 2 * line % width + term // 8 * stride + term % 8 * width
        )
    else:
        plain = line // 8 * stride + line % 8 * width + 2 * term
    return swizzled(start + plain, width)
