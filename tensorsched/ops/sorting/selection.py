"""Finds the elements of given ranks in each row, as a median or a quantile needs.

For a few ranks in a long row, nothing is sorted or moved. The key of rank r is the highest number
that at most r keys are below, so it can be found by bisection, with one count over the row in each
step. Those counts are vector code, and threads share them.
"""

import math
from functools import partial

import numpy as np

from tensorsched.ir.extents import most
from tensorsched.language import Tensor, Value, compute, constant, minimum, reduce_axis, where
from tensorsched.language import reductions as r
from tensorsched.language.derivatives import differentiated_like
from tensorsched.language.sizes import extent_of, is_number
from tensorsched.ops.elements import within
from tensorsched.ops.sorting import methods
from tensorsched.ops.sorting.keys import bits_of, element_of, exact_key, highest

# Each step finds this many bits. More would take more comparisons, and fewer more reads of the row.
_STEP_BITS = 2
# Up to about this length, or past this many ranks, sorting was measured to be as fast.
_SHORT_ROW, _MOST_RANKS = 256, 8


def neighbours(rows: Tensor, ranks: Tensor, name: str) -> tuple[Tensor, ...]:
    """The element of each rank, counted from 0, and the next higher one if there is any.

    A row runs along the last axis. `ranks` has the other axes of `rows`, perhaps after some of its
    own. A rank that is out of range gives any value.
    """
    keys = compute(rows.shape, lambda *i: exact_key(rows[i]), name=f"{name}.keys")
    length, each_row = rows.shape[-1], math.prod(ranks.shape[: ranks.ndim - rows.ndim + 1])
    is_short = is_number(length) and 0 < length <= _SHORT_ROW
    is_few = is_number(each_row) and each_row <= _MOST_RANKS
    pair = (_by_bisection if is_few and not is_short else _by_sorting)(keys, ranks, name)
    found = compute(
        ranks.shape, lambda *i: [element_of(x[i], rows.dtype) for x in pair], name=f"{name}.pair"
    )
    return tuple(
        differentiated_like(each, partial(_of_rank, above, name), rows, keys, ranks)
        for above, each in enumerate(found)
    )


def _of_rank(above: int, name: str, rows: Tensor, keys: Tensor, ranks: Tensor) -> Tensor:
    """One of `neighbours`, as a read of the row, so that it has a gradient."""
    order, length = methods.stable_order(keys, name), rows.shape[-1]

    def element(*i: Value) -> Value:
        row = _row_of(keys, i)
        return rows[(*row, within(order[(*row, within(ranks[i] + above, length))], length))]

    return compute(ranks.shape, element, name=name)


def _row_of(keys: Tensor, i: tuple[Value, ...]) -> tuple[Value, ...]:
    return i[len(i) - keys.ndim + 1 :]


def _by_sorting(keys: Tensor, ranks: Tensor, name: str) -> tuple[Tensor, ...]:
    ordered, length = methods.sorted_keys(keys, name), keys.shape[-1]

    def pair(*i: Value) -> list[Value]:
        places = [within(ranks[i] + step, length) for step in (0, 1)]
        return [where(length > 0, ordered[(*_row_of(keys, i), at)], 0) for at in places]

    return compute(ranks.shape, pair, name=f"{name}.picked")


def _by_bisection(keys: Tensor, ranks: Tensor, name: str) -> tuple[Tensor, ...]:
    low = compute(ranks.shape, lambda *_: np.dtype(keys.dtype).type(0), name=f"{name}.bound")
    for shift in reversed(range(0, bits_of(keys.dtype), _STEP_BITS)):
        low = _raised(low, 1 << shift, keys, ranks, name)
    j = reduce_axis(keys.shape[-1], name="j")

    def following(*i: Value) -> Value:
        key = keys[(*_row_of(keys, i), j)]
        through = r.sum(key <= low[i], j, dtype=_count_type(keys))
        above = r.min(where(key > low[i], key, highest(keys.dtype)), j)
        return where(through > minimum(ranks[i] + 1, keys.shape[-1] - 1), low[i], above)

    return low, compute(ranks.shape, following, name=f"{name}.following")


def _raised(low: Tensor, unit: int, keys: Tensor, ranks: Tensor, name: str) -> Tensor:
    """`low` plus as many units as leave no more keys below it than its rank."""
    # Read from a table, the unit is no part of the code, so the steps share their kernels.
    steps = constant(np.arange(1, 1 << _STEP_BITS, dtype=keys.dtype) * unit, name="steps")
    j = reduce_axis(keys.shape[-1], name="j")

    def below(*i: Value) -> Value:
        bound = low[i[:-1]] + steps[i[-1]]
        return r.sum(keys[(*_row_of(keys, i[:-1]), j)] < bound, j, dtype=_count_type(keys))

    counts = compute((*ranks.shape, *steps.shape), below, name=f"{name}.counts")

    def raised(*i: Value) -> Value:
        found = low[i]
        for n in range(steps.shape[0]):
            found = where(counts[(*i, n)] <= ranks[i], low[i] + steps[n], found)
        return found

    return compute(ranks.shape, raised, name=f"{name}.bound")


def _count_type(keys: Tensor) -> str:
    return "int32" if most(extent_of(keys.shape[-1])) < 2**31 else "int64"
