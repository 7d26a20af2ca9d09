"""Joins gathers of neighbouring elements into one gather of wider ones.

A gather takes about as long whatever the width of its elements. An interpolation reads `A[i]` and
`A[i + 1]` in each lane, so one gather of 64 bits and two shuffles replace two gathers of 32.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence

from tensorsched.codegen import shuffles
from tensorsched.codegen.lanes import Access
from tensorsched.codegen.text import Code, Val, vector_type
from tensorsched.ir.expr import Buffer, Read

_WIDEST_BYTES = 8


def neighbouring_gathers(gathers: Mapping[Read, Access]) -> dict[Read, Sequence[Read]]:
    """For each read that can be gathered with others, all of them in the order of memory."""
    columns = defaultdict[tuple[Buffer, Access], dict[int, Read]](dict)
    for read, access in gathers.items():
        columns[read.buffer, access._replace(shift=0)][access.shift] = read
    found: dict[Read, Sequence[Read]] = {}
    for (buffer, _), reads in columns.items():
        for run in shuffles.neighbours(reads, _WIDEST_BYTES // buffer.dtype.bytes).values():
            found |= dict.fromkeys(run, run)
    return found


def gathered_together(
    code: Code, pointers: Val, like: Val, size: int, mask: Val, count: int
) -> list[Val]:
    """One vector for each of the `count` elements from each pointer on."""
    wide = shuffles.gathered(
        code, pointers, like._replace(element=f"i{8 * size * count}"), size, mask
    )
    lanes = like.lanes * count
    parts = code.let(f"bitcast {wide} to {vector_type(like.element, lanes)}", like.element, lanes)
    return [code.shuffle(parts, None, range(n, lanes, count)) for n in range(count)]
