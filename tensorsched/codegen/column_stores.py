"""Replaces scatters to neighbouring columns by a transpose in registers and a store for each row.

When the lanes run across the rows of a matrix, a store writes one element of every row. If the
same statements go on to write the next columns, each row gets a short contiguous run:

    for i in vectorized(8):            rows = transpose(a, b, c, d)
      C[i, j] = a                      C[0, j : j + 4] = rows[0]
      C[i, j + 1] = b                  C[1, j : j + 4] = rows[1]
      C[i, j + 2] = c                  ...
      C[i, j + 3] = d                  C[7, j : j + 4] = rows[7]

The earlier stores wait for the last, so their order must not matter. Rows that are only a few
elements long are left to `interleaving.py`.
"""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from tensorsched.codegen import shuffles
from tensorsched.codegen.access import Memory
from tensorsched.codegen.interleaving import MOST_WAYS
from tensorsched.codegen.lanes import Access, access_of
from tensorsched.codegen.text import Code, Val, memory_type
from tensorsched.ir import index
from tensorsched.ir.expr import Buffer, Read, Var
from tensorsched.ir.walk import substitute
from tensorsched.lowering.costs import CACHE_LINE


class ColumnStores:
    """Emits stores, and holds back those of the `unordered` places that can be joined."""

    def __init__(self, memory: Memory, unordered: Sequence[Read]) -> None:
        self._memory, self._lane = memory, memory.values.lane
        self._groups = _groups(unordered, self._lane)
        self._held: dict[Read, Val] = {}

    def store(self, place: Read, value: Val, streaming: bool) -> None:
        # Where the columns fill whole rows, as channels do, the stores are interleaved instead.
        if place not in self._groups or place in self._memory.weaves:
            self._memory.store(place, value, streaming)
            return
        code, group = self._memory.code, self._groups[place]
        value = code.convert("zext", value, memory_type(place.dtype))
        self._held[place] = code.splat(value, self._lane.extent)
        if all(each in self._held for each in group):
            rows = _rows(code, [self._held.pop(each) for each in group], place.dtype.bytes)
            for n, row in enumerate(rows):
                self._store_row(group[0], n, row, streaming)

    def _store_row(self, first: Read, lane: int, row: Val, streaming: bool) -> None:
        """Stores the elements that one lane has for the columns from `first` on."""
        column = Var("column", row.lanes)
        *indices, mask = substitute(first.args, {self._lane: index.as_index(lane)})
        place = Read(first.buffer, (*indices[:-1], index.add(indices[-1], column)), mask)
        with self._memory.values.on_lanes(column):
            self._memory.store(
                place, row, streaming and row.lanes * first.dtype.bytes >= CACHE_LINE
            )


def _groups(places: Sequence[Read], lane: Var) -> dict[Read, Sequence[Read]]:
    """For each place that can be stored with its neighbours, all of them from left to right."""
    scattered = defaultdict[tuple[Buffer, Access], dict[int, Read]](dict)
    for place in places:
        if any(lane in x.vars for x in place.indices[:-1]) and lane not in place.indices[-1].vars:
            access = access_of(place, lane)
            if not access.offsets or abs(access.offsets[1] - access.offsets[0]) > MOST_WAYS:
                scattered[place.buffer, access._replace(shift=0)][access.shift] = place
    found: dict[Read, Sequence[Read]] = {}
    for (buffer, _), columns in scattered.items():
        most = min(lane.extent, CACHE_LINE // buffer.dtype.bytes)
        for group in shuffles.neighbours(columns, most).values():
            found |= dict.fromkeys(group, group)
    return found


class _Vector(NamedTuple):
    value: Val
    sources: list[tuple[int, int]]  # the row and the column of each lane


def _rows(code: Code, columns: Sequence[Val], size: int) -> list[Val]:
    """The transpose of a power of two of vectors. There are no more of them than they have lanes.

    Each round zips pairs of vectors, which doubles the length of the runs that belong to one row.
    Shuffles are cheapest within 16-byte blocks, so the runs stay in theirs until they fill them.
    """
    lanes, run = columns[0].lanes, 1
    vectors = [_Vector(x, [(row, n) for row in range(lanes)]) for n, x in enumerate(columns)]
    while run < len(columns):
        block = shuffles.BLOCK_BYTES // size
        block = min(block, lanes) if run < block else lanes
        low = [
            start + offset + side + n
            for start in range(0, lanes, block)
            for offset in range(0, block // 2, run)
            for side in (0, lanes)
            for n in range(run)
        ]
        halves = low, [pick + block // 2 for pick in low]
        pairs = [(a, vectors[n + run]) for n, a in enumerate(vectors) if not n & run]
        vectors = [
            _Vector(
                code.shuffle(a.value, b.value, picks), [(a.sources + b.sources)[n] for n in picks]
            )
            for a, b in pairs
            for picks in halves
        ]
        run *= 2
    rows = {
        each.sources[start][0]: shuffles.part(code, each.value, start, run)
        for each in vectors
        for start in range(0, lanes, run)
    }
    return [rows[n] for n in range(lanes)]
