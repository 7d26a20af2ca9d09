"""Sorting by counting the keys that come before each one, for short rows whose length is a size.

It takes quadratic time, but has no cost for each row as radix sort has, and needs no fixed length
as a network does.
"""

from collections.abc import Callable, Sequence

from tensorsched.ir.expr import Buffer
from tensorsched.language import Tensor, Value, compute, reduce_axis
from tensorsched.language.declare import update_of
from tensorsched.language.promotion import element_type
from tensorsched.language.reductions import sum as total
from tensorsched.language.tensor import checked_shape
from tensorsched.ops.elements import within

# At about this length, radix sort of 32-bit keys was measured to take as long.
LONGEST_ROW = 255


def sorted_keys(keys: Tensor, name: str) -> Tensor:
    places = _places(keys, name)
    return scattered(keys.shape, keys.dtype, lambda *i: places[i], lambda *i: keys[i], name)


def stable_order(keys: Tensor, name: str) -> Tensor:
    places = _places(keys, name)
    return scattered(keys.shape, "int64", lambda *i: places[i], lambda *i: i[-1], name)


def _places(keys: Tensor, name: str) -> Tensor:
    j = reduce_axis(keys.shape[-1], name="j")

    def place(*i: Value) -> Value:
        own, other = keys[i], keys[(*i[:-1], j)]
        is_earlier = j.astype(keys.dtype) < i[-1].astype(keys.dtype)
        return total((other < own) | ((other == own) & is_earlier), j, dtype=keys.dtype)

    return compute(keys.shape, place, name=f"{name}.places")


def scattered(
    shape: Sequence[int],
    dtype: str,
    place: Callable[..., Value],
    element: Callable[..., Value],
    name: str,
) -> Tensor:
    """Puts each element at its place in its row. The places of a row must all differ."""

    def point(*i: Value) -> tuple[tuple[Value, ...], Value]:
        return (*i[:-1], within(place(*i), shape[-1])), element(*i)

    blank = Buffer(name, checked_shape(shape, name), element_type(dtype))
    return update_of(blank, shape, point, None, name)
