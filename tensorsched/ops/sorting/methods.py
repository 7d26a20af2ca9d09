"""Chooses how to sort rows of keys, and how to find the lowest few keys of a row.

A row runs along a tensor's last axis. Each method has `sorted_keys`, and `stable_order`, which
gives the positions of the keys in that order.
"""

import math
from collections.abc import Callable

from tensorsched.ir.extents import ceil_div, most
from tensorsched.language import Tensor, Value, compute, reduce_axis, reductions, where
from tensorsched.language.sizes import at_least, at_most, extent_of, is_number, is_one, typical_of
from tensorsched.ops.elements import within
from tensorsched.ops.sorting import counting, network, radix
from tensorsched.ops.sorting.keys import highest

_Method = Callable[[Tensor, str], Tensor]

# These are hand-set. Narrowing a row down takes three sorts, so it needs groups of at least this
# width to pay.
_LEAST_WIDTH = 8
# Where the length is a size, the groups are made for a row of at least this length, since a long
# row has the most to lose. The candidates are then sorted at every size, so there must be few.
_LEAST_AIM, _MOST_CANDIDATES = 1 << 14, network.LONGEST_ROW


def sorted_keys(keys: Tensor, name: str) -> Tensor:
    if _suits_a_network(keys):
        return network.sorted_keys(keys, name)
    return _by_length(counting.sorted_keys, radix.sorted_keys, keys, name)


def stable_order(keys: Tensor, name: str) -> Tensor:
    if _suits_a_network(keys):
        return network.stable_order(keys, name)
    return _by_length(counting.stable_order, radix.stable_order, keys, name)


def _suits_a_network(keys: Tensor) -> bool:
    return is_number(length := keys.shape[-1]) and length <= network.LONGEST_ROW


def _by_length(if_short: _Method, if_long: _Method, keys: Tensor, name: str) -> Tensor:
    """Where the length is a size, both methods are declared, and a call gives one of them no rows.

    That needs no guard, so one trace or export serves every length.
    """
    *rows, length = keys.shape
    if most(extent_of(length)) <= counting.LONGEST_ROW:
        return if_short(keys, name)
    if is_number(length) or all(map(is_one, rows)):
        return if_long(keys, name)
    count = at_most(rows[0], rows[0] * (length // (counting.LONGEST_ROW + 1)))
    inner = keys.shape[1:]
    long = if_long(compute((count, *inner), lambda *i: keys[i], name=f"{name}.long"), name)
    rest = compute(
        (rows[0] - count, *inner), lambda i, *j: keys[(i + count, *j)], name=f"{name}.short"
    )
    short = if_short(rest, name)
    return compute(
        keys.shape,
        lambda i, *j: where(i < count, long[(i, *j)], short[(i - count, *j)]),
        name=f"{name}.either",
    )


def lowest(keys: Tensor, count: int, name: str) -> Tensor:
    """The start of `stable_order`: the positions of each row's `count` lowest keys."""
    *rows, length = keys.shape
    if is_number(count) and not count:
        return compute((*rows, 0), lambda *_: 0, name=f"{name}.none")
    if is_one(count):
        j = reduce_axis(length, name="j")
        return compute(
            (*rows, 1), lambda *i: reductions.argmin(keys[(*i[:-1], j)], j), name=f"{name}.first"
        )
    if (width := _group_width(length, count)) >= _LEAST_WIDTH:
        return _lowest_by_groups(keys, count, width, name)
    return _start_of(stable_order(keys, name), count, name)


def _start_of(order: Tensor, count: int, name: str) -> Tensor:
    return compute((*order.shape[:-1], count), lambda *i: order[i], name=f"{name}.start")


def _group_width(length: int, count: int) -> int:
    """The power of two that gives about as many groups as candidates."""
    if not is_number(count):
        return 1
    if is_number(length):
        return 1 << round(math.log2(length / count) / 2)
    aim = min(max(typical_of(length), _LEAST_AIM), most(extent_of(length)))
    width = min(math.sqrt(aim / count), _MOST_CANDIDATES / count)
    return 1 << max(int(width).bit_length() - 1, 0)


def _lowest_by_groups(keys: Tensor, count: int, width: int, name: str) -> Tensor:
    """The lowest keys lie in the `count` groups of neighbours whose own lowest keys are lowest.

    So only those groups' keys are candidates. They are kept in their order, for the sake of ties.
    """
    *rows, length = keys.shape
    groups, j = at_least(ceil_div(length, width), count), reduce_axis(width, name="j")

    def leader(*i: Value) -> Value:
        at = i[-1] * width + j
        return reductions.min(where(at < length, keys[(*i[:-1], at)], highest(keys.dtype)), j)

    leaders = compute((*rows, groups), leader, name=f"{name}.leaders")
    best = _lowest_of_few(leaders, count, name)
    chosen = sorted_keys(best, name)

    def position(row: tuple[Value, ...], candidate: Value) -> Value:
        group = within(chosen[(*row, candidate // width)], groups)
        return group * width + candidate % width

    def candidate(*i: Value) -> Value:
        at = position(i[:-1], i[-1])
        return where(at < length, keys[(*i[:-1], within(at, length))], highest(keys.dtype))

    candidates = compute((*rows, count * width), candidate, name=f"{name}.candidates")
    found = _lowest_of_few(candidates, count, name)
    return compute(
        found.shape,
        lambda *i: position(i[:-1], within(found[i], count * width)),
        name=f"{name}.positions",
    )


def _lowest_of_few(keys: Tensor, count: int, name: str) -> Tensor:
    """Narrowing down again triples the stages, so it is done only to avoid a radix sort."""
    if is_number(keys.shape[-1]) and not _suits_a_network(keys):
        return lowest(keys, count, name)
    return _start_of(stable_order(keys, name), count, name)
