"""Turns strided stores that fill each other's gaps into shuffles and plain stores.

With lanes along the pixels of an interleaved image, each channel alone would be a scatter:

    C[3 * lane] = r                     C[0:4] = r0 g0 b0 r1
    C[3 * lane + 1] = g                 C[4:8] = g1 b1 r2 g2
    C[3 * lane + 2] = b                 C[8:12] = b2 r3 g3 b3
"""

from collections.abc import Sequence
from dataclasses import dataclass, field

from tensorsched.codegen import shuffles
from tensorsched.codegen.lanes import Access
from tensorsched.codegen.text import Code, Val
from tensorsched.ir import index
from tensorsched.ir.expr import TRUE, Read, Var
from tensorsched.ir.walk import substitute

# Each vector that is stored takes a shuffle for each of the strided ones.
MOST_WAYS = 8


@dataclass
class Weave:
    """The `places` of one store for each channel, in order. `first` is the first one's access."""

    places: Sequence[Read]
    first: Access
    _values: dict[Read, Val] = field(default_factory=dict)

    def add(
        self, code: Code, place: Read, value: Val, lane: Var, streaming: bool
    ) -> list[tuple[Access, Val]]:
        """Takes one channel's value. After the last, it gives the contiguous stores to make.

        LLVM has its best shuffles for one long store. A mask or a streaming store needs vectors.
        """
        self._values[place], ways, lanes = value, len(self.places), lane.extent
        if len(self._values) < ways:
            return []
        whole, stores = shuffles.joined(code, [self._values[x] for x in self.places]), []
        is_plain = self.first.varying is TRUE and all(self.first.active)
        is_one = is_plain and not (streaming and ways & (ways - 1))
        length = ways * lanes if is_one else lanes
        for start in range(0, ways * lanes, length):
            sources = [divmod(start + n, ways) for n in range(length)]
            pixel = index.floordiv(index.add(lane, start), ways)
            access = self.first._replace(
                shift=self.first.shift + start,
                spread=lane,
                offsets=tuple(range(length)),
                active=tuple(self.first.active[n] for n, _ in sources),
                varying=substitute([self.first.varying], {lane: pixel})[0],
            )
            stores.append((access, code.shuffle(whole, None, [c * lanes + n for n, c in sources])))
        return stores


def weaves_in(stores: Sequence[tuple[Read, Access]]) -> dict[Read, Weave]:
    """A weave delays its first stores, so the order of `stores` must not matter."""
    places = {(place.buffer, access): place for place, access in stores if _ways(access)}
    found: dict[Read, Weave] = {}
    for buffer, first in sorted(places, key=lambda each: each[1].shift):
        channels = [(buffer, first._replace(shift=first.shift + n)) for n in range(_ways(first))]
        if all(each in places for each in channels):
            weave = Weave([places.pop(each) for each in channels], first)
            found |= dict.fromkeys(weave.places, weave)
    return found


def _ways(access: Access) -> int:
    """The stride of the lanes if it is small, and else 0."""
    offsets = access.offsets or ()
    if len(offsets) < 2 or access.base.reads or access.everywhere.reads or access.varying.reads:
        return 0
    is_even = offsets == tuple(n * offsets[1] for n in range(len(offsets)))
    return offsets[1] if is_even and 1 < offsets[1] <= MOST_WAYS else 0
