"""One stage computed by NumPy, a block of bounded size at a time."""

import itertools
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, assert_never

import numpy as np

from tensorsched.ir import index
from tensorsched.ir.expr import Expr, Var, is_op
from tensorsched.ir.walk import postorder, rewrite
from tensorsched.language.definition import Definition
from tensorsched.language.elementwise import Values
from tensorsched.language.interpret import Interpreter, Memory, interpret
from tensorsched.language.kinds import Map, Reduction, Scan, Update
from tensorsched.language.ranges import is_unbounded, stop_of

# Small enough that a block's intermediates stay in cache, large enough to hide Python's cost.
BLOCK_POINTS = 2**17

Block = tuple[slice, ...]
State = tuple[Values, ...]


class Grid:
    """Points to evaluate at. Each dimension lists the values of variables that move together."""

    def __init__(self, dimensions: Iterable[Mapping[Var, range | Values]]) -> None:
        self.dimensions = list(dimensions)
        self.shape = [len(next(iter(each.values()))) for each in self.dimensions]
        self.vars = [var for each in self.dimensions for var in each]

    @staticmethod
    def over(axes: Iterable[Var]) -> "Grid":
        return Grid({axis: range(axis.extent)} for axis in axes)

    def __add__(self, other: "Grid") -> "Grid":
        return Grid(self.dimensions + other.dimensions)

    def coordinates(self, block: Block) -> list[Values]:
        """The values of `vars`, as arrays that broadcast to `squeezed(block)`."""
        found, after = [], len(squeezed(block))
        for dimension, part in zip(self.dimensions, block, strict=True):
            long = part.stop - part.start > 1
            after -= long
            for values in dimension.values():
                own = np.arange(part.start, part.stop) if type(values) is range else values[part]
                found.append(np.reshape(own, (-1, *[1] * after) if long else ()))
        return found


def squeezed(block: Block) -> tuple[int, ...]:
    """A block's shape without the ones, which keeps it under NumPy's limit on dimensions."""
    return tuple(part.stop - part.start for part in block if part.stop - part.start > 1)


def block_shape(shape: Sequence[int], points: int = BLOCK_POINTS) -> list[int]:
    """A block of at most `points`, as near to a cube as may be, which reuses operands the most."""
    sizes = [max(size, 1) for size in shape]
    while math.prod(sizes) > points:
        longest = sizes.index(max(sizes))
        sizes[longest] = (sizes[longest] + 1) // 2
    return sizes


def blocks(shape: Sequence[int], sizes: Sequence[int]) -> Iterator[Block]:
    cuts = [
        [slice(start, min(start + size, extent)) for start in range(0, extent, size)]
        for extent, size in zip(shape, sizes, strict=True)
    ]
    return itertools.product(*cuts)


def compute_stage(definition: Definition, grid: Grid, memory: Memory) -> list[Values]:
    """The stage's outputs in the shape of `grid`, which for a scan must be over all its axes.

    An update's output is always computed whole.
    """
    if isinstance(kind := definition.kind, Update):
        return [_updated(definition, kind, memory)]
    outputs = [np.empty(grid.shape, result.dtype.numpy) for result in definition.results]
    match kind:
        case Map():
            found = _mapped(definition.results, grid, memory)
        case Reduction():
            found = _reduced(definition.results, kind, grid, memory)
        case Scan():
            found = _scanned(definition, kind, memory)
        case _:
            assert_never(kind)
    for block, values in found:
        view: Any = (*block, ...)
        for output, each in zip(outputs, values, strict=True):
            output[view].squeeze()[...] = each
    return outputs


def _mapped(
    exprs: Sequence[Expr], grid: Grid, memory: Memory, written: str = ""
) -> Iterator[tuple[Block, State]]:
    results = Interpreter(exprs, grid.vars, memory, written)
    for block in blocks(grid.shape, block_shape(grid.shape)):
        yield block, results(*grid.coordinates(block))


def _updated(definition: Definition, update: Update, memory: Memory) -> Values:
    base, grid = update.base, Grid.over(definition.axes)
    exprs = update.mask, index.flatten(update.target, base.strides), *definition.results
    mask, places, values = columns = [np.empty(grid.shape, x.dtype.numpy) for x in exprs]
    for block, found in _mapped(exprs, grid, memory, base.name):
        view: Any = (*block, ...)
        for column, each in zip(columns, found, strict=True):
            column[view].squeeze()[...] = each
    # A stable sort brings the writes to each element together, and keeps them in order.
    order = np.argsort(places[mask], kind="stable")
    places, values = places[mask][order], values[mask][order]
    result = np.zeros(base.shape, values.dtype)
    result[...] = memory.get(base, result)
    flat, is_last = result.reshape(-1), np.diff(places, append=-1) != 0
    if monoid := update.monoid:
        combine, step = Interpreter(monoid.combined, (*monoid.left, *monoid.right), memory), 1
        # Each pass doubles the number of writes that a value stands for.
        while (same := np.flatnonzero(places[step:] == places[:-step])).size:
            (values[same + step],) = combine(values[same], values[same + step])
            step *= 2
        (values[is_last],) = combine(flat[places[is_last]], values[is_last])
    flat[places[is_last]] = values[is_last]
    return result


def terms_grid(reduction: Reduction, grid: Grid, memory: Memory) -> Grid:
    """An axis whose range comes from data runs as far as any point of `grid` needs."""
    ranges = {axis: range(axis.extent) for axis in reduction.axes}
    for axis in filter(is_unbounded, reduction.axes):
        stop = stop_of(reduction, axis)
        assert stop is not None
        # The terms report a bad index in the range. The longest range must be found without.
        (stop,) = rewrite([stop], lambda node: node.args[0] if is_op(node, "checked") else node)
        around = grid + Grid({x: r} for x, r in ranges.items() if x in stop.vars)
        longest = (int(values[0].max()) for _, values in _mapped([stop], around, memory))
        ranges[axis] = range(max([1, *longest]))
    return Grid({axis: each} for axis, each in ranges.items())


def _reduced(
    exprs: Sequence[Expr], reduction: Reduction, grid: Grid, memory: Memory
) -> Iterator[tuple[Block, State]]:
    """Combines in a balanced tree, within a block and between blocks, so errors grow as log n."""
    monoid, inner = reduction.monoid, terms_grid(reduction, grid, memory)
    whole = inner + grid
    terms = Interpreter(reduction.terms, whole.vars, memory)
    combine = Interpreter(monoid.combined, (*monoid.left, *monoid.right), memory)
    results = Interpreter(exprs, (*grid.vars, *reduction.state), memory)
    identity = interpret(monoid.identity, {})
    sizes, split = block_shape(whole.shape), len(inner.shape)
    for block in blocks(grid.shape, sizes[split:]):
        totals: list[State] = []
        for count, part in enumerate(blocks(inner.shape, sizes[:split]), 1):
            shape, rows = squeezed(part + block), math.prod(squeezed(part))
            values = terms(*whole.coordinates(part + block))
            stacked = [np.broadcast_to(x, shape).reshape(rows, *squeezed(block)) for x in values]
            totals.append(_fold(combine, stacked))
            while count % 2 == 0:  # Merge totals that cover equally many blocks.
                totals[-2:] = [combine(*totals[-2], *totals[-1])]
                count //= 2
        total = identity
        while totals:
            total = combine(*total, *totals.pop())
        yield block, results(*grid.coordinates(block), *total)


def _fold(combine: Interpreter, values: Sequence[Values]) -> State:
    """Combine along the first axis."""
    while half := len(values[0]) // 2:
        merged = combine(*(x[:half] for x in values), *(x[half : 2 * half] for x in values))
        paired = [np.broadcast_to(x, (half, *values[0].shape[1:])) for x in merged]
        if len(values[0]) % 2:
            paired = [np.concatenate([x, odd[-1:]]) for x, odd in zip(paired, values, strict=True)]
        values = paired
    return tuple(x[0] for x in values)


def _scanned(definition: Definition, scan: Scan, memory: Memory) -> Iterator[tuple[Block, State]]:
    """Only what depends on the previous value is computed a step at a time."""
    along = definition.axes[scan.scan_axis]
    grid = Grid.over(axis for axis in definition.axes if axis is not along)
    whole = Grid.over([along]) + grid
    known = _known_ahead(definition.results, scan.state)
    initial = Interpreter(scan.initial, grid.vars, memory)
    ahead = Interpreter(known, whole.vars, memory)
    step = Interpreter(definition.results, (*scan.state, *known), memory)
    for block in blocks(grid.shape, block_shape(grid.shape)) if along.extent else ():
        state, shape = initial(*grid.coordinates(block)), squeezed(block)
        before = len(squeezed(block[: scan.scan_axis]))
        for (part,) in blocks([along.extent], [BLOCK_POINTS // math.prod(shape)]):
            run = (part.stop - part.start, *shape)
            given = [np.broadcast_to(x, run) for x in ahead(*whole.coordinates((part, *block)))]
            found = [np.empty(run, var.dtype.numpy) for var in scan.state]
            for n in range(run[0]):
                state = step(*state, *[x[n] for x in given])
                for x, value in zip(found, state, strict=True):
                    x[n] = value
            place = (*block[: scan.scan_axis], part, *block[scan.scan_axis :])
            yield place, tuple(np.moveaxis(x, 0, before).squeeze() for x in found)


def _known_ahead(results: Sequence[Expr], state: Sequence[Var]) -> list[Expr]:
    """The largest subexpressions that do not use the state, and so can be computed in advance.

    Checked reads are left out, since a select on the state may discard their errors.
    """
    waiting: dict[Expr, None] = dict.fromkeys(state)
    for node in postorder(results):
        if is_op(node, "checked") or any(arg in waiting for arg in node.args):
            waiting[node] = None
    parts = (*results, *(arg for node in waiting for arg in node.args))
    return [part for part in dict.fromkeys(parts) if part not in waiting]
