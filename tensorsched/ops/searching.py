"""Binary search in a sorted row, as one expression."""

from collections.abc import Callable

from tensorsched.ir.extents import most
from tensorsched.language import Value
from tensorsched.language import functions as f
from tensorsched.language.sizes import extent_of
from tensorsched.language.value import as_value


def count_leading(length: int, holds: Callable[[Value], Value]) -> Value:
    """For how many positions from 0 `holds`, given that it fails for all later ones.

    The count is found one bit at a time. There is no branch, so many searches share a vector.
    """
    count = as_value(0).astype("int64")
    for bit in reversed(range(most(extent_of(length)).bit_length())):
        longer = count + (1 << bit)
        is_inside = longer <= length
        count = f.where(f.where(is_inside, holds(longer - 1), False), longer, count)
    return count
