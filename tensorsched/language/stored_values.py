"""Intervals of integers that pass through stored tensors.

`ir.intervals` knows only the type of what is read. But if a tensor was computed as `q & 15`, then
every read of it lies between 0 and 15, however it is scheduled.
"""

import weakref
from collections.abc import Callable

from tensorsched.ir.expr import Buffer, Expr, Read
from tensorsched.ir.intervals import Interval, interval_from
from tensorsched.ir.walk import postorder
from tensorsched.language.definition import Array


def whole_type(array: Buffer) -> Interval:
    return Interval(array.dtype.lowest, array.dtype.highest)


class StoredValues:
    """`of_source` gives the interval of an integer tensor that no map or reduction computes.

    A reduction's total may be anything, but what its stage then does with it counts.
    """

    def __init__(self, of_source: Callable[[Buffer], Interval] = whole_type) -> None:
        self._of_source = of_source
        self._known = weakref.WeakKeyDictionary[Buffer, Interval]()

    def interval(self, expr: Expr) -> Interval:
        return self.intervals(expr)[expr]

    def intervals(self, *roots: Expr) -> dict[Expr, Interval]:
        """The interval of each root, and of each node below it."""
        found: dict[Expr, Interval] = {}
        for node in postorder(roots):
            if isinstance(node, Read) and node.dtype.is_integer:
                found[node] = self._of_array(node.buffer)
            else:
                found[node] = interval_from(node, [found[arg] for arg in node.args])
        return found

    def _of_array(self, wanted: Buffer) -> Interval:
        pending = [wanted]  # A chain of stages may be too long for recursion.
        while pending:
            array = pending[-1]
            stage = array.producer if isinstance(array, Array) else None
            if array in self._known:
                pending.pop()
            elif not stage or not (stage.is_map or stage.reduction) or array not in stage.outputs:
                self._known[array] = self._of_source(array)
            elif needed := [x for x in stage.inputs if x.dtype.is_integer and x not in self._known]:
                pending += needed
            else:
                self._known[array] = self.interval(stage.results[stage.outputs.index(array)])
        return self._known[wanted]


# What follows from the definitions alone. It ignores constants' data, since they share their code.
BY_DEFINITION = StoredValues()
