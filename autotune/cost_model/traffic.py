"""Estimates the bytes that come into each cache, from the footprints of the loops.

A cache that holds all the data of one iteration keeps it for the next, and so fetches the loop's
footprint only once. A smaller cache fetches each iteration's data anew.
"""

import math
from collections.abc import Iterable, Set
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from autotune.cost_model.instructions import Interiors
from tensorsched.ir import index
from tensorsched.ir.expr import Buffer, Expr, Linear, Read, Var, is_op
from tensorsched.lowering.costs import CACHE_LINE
from tensorsched.target import Target

LEVELS = "l1", "l2", "l3"
# No cache is fully associative. It starts to miss when data fills the first of these shares of it,
# and misses always from the second. They are set by hand, and the model learns what they get wrong.
FIRST_MISSES, ONLY_MISSES = 0.5, 1.25

Levels = NDArray[np.float64]
# The accesses to a buffer whose indices differ only by constants. For each dimension, the part of
# the index that varies maps to the constants that are added to it.
_Boxes = dict[tuple[Expr, ...], tuple[set[int], ...]]


def capacities_of(target: Target) -> Levels:
    return np.array([target.l1_bytes, target.l2_bytes, target.l3_bytes], float)


def missed(footprint: float | Levels, capacities: Levels) -> Levels:
    """The share of data of this size that each cache has lost when it is used again."""
    shares = (footprint / capacities - FIRST_MISSES) / (ONLY_MISSES - FIRST_MISSES)
    return np.asarray(shares.clip(0, 1))


@dataclass
class Use:
    """How some statements use one buffer. `run` is how many of its bytes they touch in a row."""

    boxes: _Boxes = field(default_factory=dict)
    variables: set[Var] = field(default_factory=set)
    readers: set[int] = field(default_factory=set)
    writers: set[int] = field(default_factory=set)
    footprint: int = 0
    run: int = 0
    inner_run: int = 0  # as far as the innermost rolled loop that moves, which a prefetcher follows
    own_share: float = 1.0  # of the footprint, for the busiest thread
    traffic: Levels = field(default_factory=lambda: np.zeros(len(LEVELS)))
    # The sum over the traffic into the L2 cache of one over its run, since each run starts cold.
    starts: float = 0.0


class Traffic:
    """The uses of a statement, with the variables of the loops that it holds."""

    def __init__(self) -> None:
        self.uses: dict[Buffer, Use] = {}
        self.varying: set[Var] = set()

    @classmethod
    def of(
        cls, reads: Iterable[Read], writes: Iterable[Read], stage: int, interiors: Interiors
    ) -> "Traffic":
        found = cls()
        for accesses, is_write in ((reads, False), (writes, True)):
            for access in accesses:
                use = found.uses.get(access.buffer) or found.uses.setdefault(access.buffer, Use())
                (use.writers if is_write else use.readers).add(stage)
                parts = [_apart(interiors[position]) for position in access.indices]
                moving = tuple(part for part, _ in parts)
                if moving not in use.boxes:
                    use.boxes[moving] = tuple(set() for _ in parts)
                    use.variables |= access.vars
                for offsets, (_, offset) in zip(use.boxes[moving], parts, strict=True):
                    offsets.add(offset)
        for buffer, use in found.uses.items():
            use.footprint, use.run = _footprint(buffer, use.boxes, set())
            use.traffic += use.footprint
            use.starts = use.footprint / use.run
        return found

    @property
    def footprint(self) -> int:
        return sum(use.footprint for use in self.uses.values())

    def add(self, other: "Traffic", odds: float = 1.0) -> None:
        """Add a statement that follows, and runs with these odds."""
        self.varying |= other.varying
        for buffer, theirs in other.uses.items():
            theirs.traffic, theirs.starts = odds * theirs.traffic, odds * theirs.starts
            if (use := self.uses.setdefault(buffer, theirs)) is theirs:
                continue
            # What one statement has just used is taken to be in the caches for the next, unless
            # their common loop turns out not to fit.
            use.boxes = theirs.boxes | use.boxes
            use.inner_run = use.inner_run or theirs.inner_run
            use.variables |= theirs.variables
            use.readers |= theirs.readers
            use.writers |= theirs.writers
            use.footprint, use.run = max((use.footprint, use.run), (theirs.footprint, theirs.run))
            use.traffic, use.starts = use.traffic + theirs.traffic, use.starts + theirs.starts

    def repeat(self, var: Var, share: float, capacities: Levels, is_rolled: bool) -> None:
        """Put the statement in a loop, of which the busiest thread runs this share."""
        lost = missed(self.footprint, capacities)
        self.varying.add(var)
        for buffer, use in self.uses.items():
            if var in use.variables:
                use.footprint, use.run = _footprint(buffer, use.boxes, self.varying)
                use.own_share *= share
                if is_rolled and not use.inner_run:
                    use.inner_run = use.run
            once = use.footprint * use.own_share
            turns = var.extent * share
            use.traffic = (1 - lost) * once + lost * turns * use.traffic
            starts = (1 - lost[0]) * once / use.run + lost[0] * turns * use.starts
            use.starts = min(starts, use.traffic[1] / CACHE_LINE)


def _apart(position: Expr) -> tuple[Expr, int]:
    """The part of an index that varies, and its constant. A ring's wrapping is left out."""
    if is_op(position, "mod") and position.lo == 0:
        position = position.args[0]
    if isinstance(position, Linear):
        return Linear(position.args, position.coefficients, 0), position.offset
    return (position, 0) if position.vars else (index.as_index(0), position.lo)


def _footprint(buffer: Buffer, boxes: _Boxes, varying: Set[Var]) -> tuple[int, int]:
    """The bytes of the cache lines touched over all values of `varying`, and of each run of them.

    Of several boxes only the largest counts, since they usually overlap.
    """
    largest = CACHE_LINE, CACHE_LINE
    for moving, constants in boxes.items():
        run, runs, is_whole = buffer.dtype.bytes, 1, True
        dimensions = zip(moving, constants, buffer.shape, buffer.strides, strict=True)
        for position, offsets, extent, step in reversed([*dimensions]):
            if step * buffer.dtype.bytes <= CACHE_LINE:  # One channel brings the others with it.
                run, is_whole = step * buffer.dtype.bytes, True
            reach = _reach(position, varying) + 1
            if not is_whole:  # Rows that a stride skips are not touched.
                reach = min(reach, math.prod(var.extent for var in position.vars & varying))
            reach = min(reach + max(offsets) - min(offsets), reach * len(offsets), extent)
            run, runs = (run * reach, runs) if is_whole else (run, runs * reach)
            is_whole = is_whole and reach == extent
        run += -run % CACHE_LINE
        largest = max(largest, (runs * run, run))
    return largest


def _reach(position: Expr, varying: Set[Var]) -> int:
    """About how far an index moves."""
    if position.vars.isdisjoint(varying):
        return 0
    if isinstance(position, Linear):
        pairs = zip(position.args, position.coefficients, strict=True)
        return sum(abs(factor) * _reach(atom, varying) for atom, factor in pairs)
    if is_op(position, "floordiv") and not position.reads:
        return _reach(position.args[0], varying) // position.args[1].lo
    if is_op(position, "mod") and not position.reads:
        return min(_reach(position.args[0], varying), position.hi)
    return position.hi - position.lo
