"""How much of a producer a tile of a pipeline's last stage needs, for tiles of any size.

Bounds inference answers that for one schedule. The rules compare thousands of tiles, so they use
this linear model instead. The last stage is the *anchor*. If it reads `P[2 * y + 1]` and
`P[2 * y + 4]`, then that axis of `P` follows `y` at a scale of 2, and `n` rows need `2 * n + 2`.
"""

from collections.abc import Iterable, Mapping, Sequence
from fractions import Fraction
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from tensorsched.ir import index
from tensorsched.ir.borders import has_data, interior, without_data
from tensorsched.ir.expr import Buffer, Expr, Linear, Var, is_op
from tensorsched.ir.walk import reads_in, substitute
from tensorsched.language.definition import Definition

Numbers = NDArray[np.float64]


class Reach(NamedTuple):
    """An index lies between `scale * a + lo` and `scale * a + hi`.

    Here `a` is the anchor's index along its axis number `axis`. With no axis, the scale is 0.
    """

    axis: int | None
    scale: Fraction
    lo: float
    hi: float

    @property
    def halo(self) -> float:
        """How many more elements a tile needs than the next one moves by."""
        return self.hi - self.lo + 1 - self.scale

    def extent(self, tiles: Numbers, whole: int) -> Numbers:
        """For each row of `tiles`, which has a size for each of the anchor's axes."""
        moved = tiles[:, self.axis or 0] * float(self.scale)
        return np.clip(np.floor(moved + float(self.halo)), 1, max(whole, 1))


Footprint = tuple[Reach, ...]


def _between(lo: float, hi: float) -> Reach:
    return Reach(None, Fraction(0), lo, hi)


def own_footprint(anchor: Definition) -> Footprint:
    return tuple(Reach(n, Fraction(1), 0, 0) for n in range(len(anchor.axes)))


def footprints_read(stage: Definition, own: Footprint) -> dict[Buffer, Footprint]:
    """What a stage reads of each of its inputs, if it computes `own`."""
    known, found = dict(zip(stage.axes, own, strict=True)), dict[Buffer, list[Footprint]]()
    reaches: dict[Expr, Reach] = {}
    for read in reads_in(stage.expressions):
        for x in set(read.indices) - reaches.keys():
            reaches[x] = _with_borders(without_data(x) if has_data(x) else x, known)
        found.setdefault(read.buffer, []).append(tuple(map(reaches.__getitem__, read.indices)))
    return {array: union(each, array.shape) for array, each in found.items()}


def union(footprints: Iterable[Footprint], shape: Sequence[int]) -> Footprint:
    found = []
    for reaches, size in zip(zip(*footprints, strict=True), shape, strict=True):
        if len({(each.axis, each.scale) for each in reaches}) > 1:
            found.append(_between(0, size - 1))
        else:
            lo, hi = min(each.lo for each in reaches), max(each.hi for each in reaches)
            found.append(reaches[0]._replace(lo=lo, hi=hi))
    return tuple(found)


def _with_borders(position: Expr, known: Mapping[Var, Reach]) -> Reach:
    """A clamp strays from its interior by a few elements, and a periodic border by all of them."""
    usual = interior(position)
    reach = _reach(usual, known)
    if usual is position:
        return reach
    ends = ({x: index.as_index(x.hi * is_last) for x in position.vars} for is_last in (0, 1))
    strays = [0, *(substitute([index.sub(position, usual)], end)[0].lo for end in ends)]
    return reach._replace(lo=reach.lo + min(strays), hi=reach.hi + max(strays))


def _reach(position: Expr, known: Mapping[Var, Reach]) -> Reach:
    anywhere = _between(position.lo, position.hi)
    if isinstance(position, Var):
        return known.get(position, anywhere)
    if is_op(position, "floordiv"):
        (axis, scale, lo, hi), n = _reach(position.args[0], known), position.args[1].lo
        return Reach(axis, scale / n, (lo - n + 1) / n, hi / n)
    if not isinstance(position, Linear):
        return anywhere
    parts = list(zip((_reach(x, known) for x in position.args), position.coefficients, strict=True))
    axes = {part.axis for part, _ in parts} - {None}
    scale = sum((part.scale * factor for part, factor in parts), Fraction(0))
    if len(axes) > 1 or scale < 0:
        return anywhere
    ends = [sorted([part.lo * factor, part.hi * factor]) for part, factor in parts]
    lo, hi = (position.offset + sum(each) for each in zip(*ends, strict=True))
    return Reach(axes.pop() if scale else None, scale, lo, hi)
