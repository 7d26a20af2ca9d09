"""Turns running sums, products and extremes into reductions, which threads can share.

A scan's steps would run in one thread. So each row is cut into short pieces, the totals of the
pieces are scanned in the same way, and each element adds the start of its own piece to those:

    y[i] = y[i - 1] + x[i]       totals[c] = sum(x[16 * c : 16 * c + 16])
                                 through = scan of totals
                                 y[i] = through[i // 16 - 1] + sum(x[i // 16 * 16 : i + 1])

The terms are regrouped, as those of a reduction may be. A scan with any other step stays as it is.
"""

import math
from collections.abc import Sequence

from tensorsched.graph.ir import Graph
from tensorsched.graph.structure import array_of, can_fault, declared, reduced, stored
from tensorsched.ir import index, make
from tensorsched.ir.expr import Expr, Op, Read, Var
from tensorsched.ir.walk import substitute
from tensorsched.language.definition import Array, Definition
from tensorsched.language.kinds import Scan
from tensorsched.language.reductions import monoid_of

# These are hand-set estimates. With pieces of this length, reading each term again from the L1
# cache takes about as long as fetching it once from memory.
_PIECE = 16
# Up to this many terms in all, each element combines all that come before it, in one launch.
_MOST_DIRECT_TERMS = 1 << 22
# With this many rows side by side in memory, a thread for each occupies a GPU well enough.
_MANY_ROWS = 1 << 14


def split_scans(graph: Graph) -> Graph:
    return graph.rewritten(_split)


def _split(stage: Definition) -> Sequence[Array] | None:
    kind, (step, *others) = stage.kind, stage.results
    if not isinstance(kind, Scan) or others or not isinstance(step, Op) or can_fault(stage):
        return None
    is_narrow = step.dtype.kind == "bool" or (step.dtype.is_float and step.dtype.bits < 32)
    if step.name not in ("add", "mul", "max", "min") or is_narrow:
        return None
    terms = [x for x in step.args if x is not kind.state[0]]
    axis, length = kind.scan_axis, stage.shape[kind.scan_axis]
    if len(terms) != 1 or kind.state[0] in terms[0].vars or length <= _PIECE:
        return None
    rows = math.prod(stage.shape) // length
    if not rows or (rows >= _MANY_ROWS and math.prod(stage.shape[axis + 1 :]) >= _PIECE):
        return None

    def at(expr: Expr, axes: Sequence[Expr]) -> Expr:
        return substitute([expr], dict(zip(stage.axes, axes, strict=True)))[0]

    source = declared(f"{stage.name}.terms", stage.shape, lambda i: at(terms[0], i))
    through = _running(stage.name, source, axis, step.name)
    return [
        declared(
            stage.name,
            stage.shape,
            lambda i: make.op(step.name, at(kind.initial[0], i), Read(through, i)),
        )
    ]


def _running(name: str, source: Array, axis: int, combine: str) -> Array:
    length, (identity,) = source.shape[axis], monoid_of(combine, source.dtype).identity
    axes = tuple(Var(f"i{n}", extent) for n, extent in enumerate(source.shape))
    own = axes[axis]

    def moved(position: Expr) -> tuple[Expr, ...]:
        return (*axes[:axis], position, *axes[axis + 1 :])

    def term(position: Expr, last: Expr | int) -> Expr:
        return make.select(index.at_most(position, last), Read(source, moved(position)), identity)

    if length <= _PIECE or source.size * length <= _MOST_DIRECT_TERMS:
        k = Var("k", length)
        return array_of(reduced(f"{name}.before", axes, term(k, own), [k], combine))
    piece, k, number = Var("piece", length // _PIECE), Var("k", _PIECE), index.floordiv(own, _PIECE)
    whole = Read(source, moved(index.add(index.mul(piece, _PIECE), k)))
    outer = (*axes[:axis], piece, *axes[axis + 1 :])
    totals = array_of(reduced(f"{name}.pieces", outer, whole, [k], combine))
    earlier = Read(_running(name, totals, axis, combine), moved(index.sub(number, 1)))
    start = make.select(index.less(0, number), earlier, identity)
    rest = term(index.add(index.mul(number, _PIECE), k), own)
    both = make.op(combine, start, reduced(f"{name}.before", axes, rest, [k], combine))
    return array_of(stored(f"{name}.through", axes, both))
