"""Estimates the register pressure of a tile that has no totals, such as a stencil's.

The unrolled copies run one after another. A value that several of them share is computed by the
first, and must be kept until the last one has used it.
"""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from tensorsched.ir.expr import Expr, Op


class Pressure(NamedTuple):
    peak: int  # the most values that are live at once
    spills: float  # how many values go to the stack and back


def pressure_of(hashes: Mapping[Expr, Any], copies: Sequence[int], registers: int) -> Pressure:
    """`hashes` has each node after its operands, with a hash for each of the unrolled `copies`."""
    order = {node: n for n, node in enumerate(hashes)}
    pairs = [
        (n, order[x])
        for node, n in order.items()
        if isinstance(node, Op)
        for x in node.args
        if x in order
    ]
    if not pairs:
        return Pressure(0, 0)
    table = np.empty((*copies, len(order)), np.int64)
    for node, n in order.items():
        table[..., n] = hashes[node]
    # A place in the flattened table is also the time at which that copy of that node would run.
    _, first, values = np.unique(table.ravel(), return_index=True, return_inverse=True)
    starts = np.arange(0, table.size, len(order))[:, None]
    users, used = ((starts + column).ravel() for column in np.array(pairs).T)
    runs = first[values[users]] == users
    last = first.copy()
    np.maximum.at(last, values[used[runs]], users[runs])
    live = np.cumsum(np.bincount(first, None, table.size) - np.bincount(last, None, table.size))
    # The allocator spills the values that wait longest, and a short-lived one never.
    excess = np.maximum(live - registers, 0) / np.maximum(live, 1)
    waits = last - first > registers
    return Pressure(int(live.max()), float(excess[(first + last)[waits] // 2].sum()))
