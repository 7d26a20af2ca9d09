"""Read-only copies of users' arrays. Equal large ones are held once in the whole process.

Each shape that a function is traced for takes its constants anew, and would otherwise keep a copy
of every weight.
"""

import contextlib
import itertools
import mmap
import weakref
from collections.abc import Hashable
from typing import Any

import numpy as np
from numpy.typing import NDArray

# A smaller array is not worth the search, or pages of its own.
_LEAST_SHARED_BYTES = 1 << 16
_SAMPLES = 64
_BYTES_COMPARED_AT_ONCE = 1 << 18

_held: weakref.WeakValueDictionary[Hashable, NDArray[Any]] = weakref.WeakValueDictionary()


def snapshot(array: NDArray[Any], dtype: np.dtype[Any]) -> NDArray[Any]:
    """The contents of `array` as they are now, in row-major order."""
    if array.nbytes < _LEAST_SHARED_BYTES:
        copy = np.array(array, dtype, order="C")
        copy.flags.writeable = False
        return copy
    # Pages of its own are aligned as kernels need, and go back to the system when they are freed.
    pages = mmap.mmap(-1, array.nbytes, flags=mmap.MAP_PRIVATE)
    with contextlib.suppress(OSError):  # Huge pages fill much faster, if the kernel has them.
        pages.madvise(mmap.MADV_HUGEPAGE)
    copy = np.ndarray(array.shape, dtype, pages)
    is_plain = array.flags.c_contiguous and array.dtype == dtype
    if not is_plain:
        copy[...] = array
    contents = array if is_plain else copy
    likeness = sample_of(contents)
    # A sample only says where to look: arrays that share one are told apart in full.
    for n in itertools.count():
        if (held := _held.get((likeness, n))) is None:
            break
        if are_equal(held, contents):
            return held
    if is_plain:
        copy[...] = array
    copy.flags.writeable = False
    _held[likeness, n] = copy
    return copy


def sample_of(array: NDArray[Any]) -> Hashable:
    """Quick to take, and equal for contiguous arrays with equal contents."""
    return array.shape, array.dtype, array.reshape(-1)[:: array.size // _SAMPLES + 1].tobytes()


def are_equal(first: NDArray[Any], second: NDArray[Any]) -> bool:
    """Whether two contiguous arrays of one size have the same bits."""
    a, b = (each.reshape(-1).view(np.uint8) for each in (first, second))
    step = _BYTES_COMPARED_AT_ONCE
    pieces = (slice(start, start + step) for start in range(0, a.size, step))
    return first is second or all(np.array_equal(a[piece], b[piece]) for piece in pieces)
