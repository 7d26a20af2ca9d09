"""Gives each kernel of a graph sizes of its own, as few and as plain as it can have.

A dense layer on `[batch, tokens, 384]` never tells batches from tokens. With one axis of
`batch * tokens` rows in their place, its tiles have one edge instead of one for each batch, and it
needs versions for one size instead of two. The memory is the same, so the call does not change:

    y[b, t, j] = sum(x[b, t, k] * w[k, j])            y[r, j] = sum(x[r, k] * w[k, j])

A batch of 1 is joined too, so that it shares its tuning records with a batch of any size.

Likewise, a late layer of a convolutional network knows its image's height only as `(h + 31) // 32`.
That becomes a size, so that the versions are for the extents that its loops really have.
"""

import itertools
from collections.abc import Sequence
from dataclasses import replace
from typing import TypeVar

from tensorsched import limits
from tensorsched.graph.structure import can_fault
from tensorsched.ir import index
from tensorsched.ir.expr import ZERO, Buffer, Expr, Read, SizeVar, Var
from tensorsched.ir.extents import as_extent, is_fixed, typical
from tensorsched.ir.walk import reads_in, replace_nodes, rewrite
from tensorsched.language.definition import Array, Computation, Definition
from tensorsched.language.local_sizes import LocalSize
from tensorsched.language.resizing import Resizer

_T = TypeVar("_T")
Pair = tuple[int, int]


def with_own_sizes(computation: Computation) -> tuple[Computation, list[Expr]]:
    """The same kernel, and for each of its sizes the value in terms of the graph's."""
    if not computation.sizes:
        return computation, []
    while joined := next(
        filter(None, (_joined(computation, x) for x in _pairs(computation))), None
    ):
        computation = joined
    meanings: dict[Expr, Expr] = {}
    # A local size is a plain one to its kernel. Equal kernels in different loops get equal names.
    for n, local in enumerate(x for x in computation.sizes if isinstance(x, LocalSize)):
        meanings[SizeVar(f"#{n}", local.lo, local.hi, local.typical)] = local
    locals_of = dict(meanings)
    if meanings:
        computation = Resizer({x: own for own, x in meanings.items()}).computation(computation)
    for atom in _atoms(computation):
        hi = min(atom.hi, limits.TENSOR_ELEMENTS)
        size = SizeVar(str(atom), atom.lo, hi, max(typical(as_extent(atom)), 1))
        renamed = Resizer({atom: size}).computation(computation)
        if atom.sizes.isdisjoint(renamed.sizes) and renamed.constants == computation.constants:
            computation, meanings[size] = renamed, replace_nodes([atom], locals_of)[0]
    return computation, [meanings.get(size, size) for size in computation.distinct_sizes]


def _shapes(computation: Computation) -> list[tuple[int, ...]]:
    stages = computation.definitions
    over = [tuple(axis.extent for axis in stage.reduce_axes) for stage in stages]
    return [*(array.shape for array in computation.inputs), *(x.shape for x in stages), *over]


def _pairs(computation: Computation) -> list[Pair]:
    pairs = (pair for shape in _shapes(computation) for pair in itertools.pairwise(shape))
    return [
        (a, b) for a, b in dict.fromkeys(pairs) if (a == 1 or not is_fixed(a)) and not is_fixed(b)
    ]


def _atoms(computation: Computation) -> list[Expr]:
    extents = dict.fromkeys(extent for shape in _shapes(computation) for extent in shape)
    atoms = (atom for each in extents for atom in index.terms_of(index.as_index(each))[0])
    return [atom for atom in dict.fromkeys(atoms) if atom.args and atom.lo >= 0]


def _places(shape: Sequence[int], pair: Pair) -> list[int]:
    """Where the pair starts, from the last place to the first, with no two overlapping."""
    found: list[int] = []
    for n in reversed(range(len(shape) - 1)):
        if tuple(shape[n : n + 2]) == pair and n + 1 not in found:
            found.append(n)
    return found


def _merged(items: Sequence[_T], places: Sequence[int], new: Sequence[_T]) -> tuple[_T, ...]:
    merged = list(items)
    for n, item in zip(places, new, strict=True):
        merged[n : n + 2] = [item]
    return tuple(merged)


def _joined(computation: Computation, pair: Pair) -> Computation | None:
    """With one axis wherever the pair stands, or None if anything tells its two axes apart."""
    arrays: dict[Buffer, Array] = {}
    for array in computation.inputs:
        places = _places(array.shape, pair)
        shape = _merged(array.shape, places, [pair[0] * pair[1]] * len(places))
        arrays[array] = replace(array, shape=shape)
    for stage in computation.definitions:
        if (new := _joined_stage(stage, pair, arrays)) is None:
            return None
        arrays.update(zip(stage.outputs, new.outputs, strict=True))
    return Computation(
        *([arrays[x] for x in each] for each in (computation.inputs, computation.outputs))
    )


def _joined_stage(stage: Definition, pair: Pair, arrays: dict[Buffer, Array]) -> Definition | None:
    whole: dict[tuple[Expr, ...], Var] = {}

    def joined_axes(axes: tuple[Var, ...]) -> tuple[Var, ...]:
        places = _places([axis.extent for axis in axes], pair)
        for n in places:
            whole[axes[n : n + 2]] = Var(f"{axes[n].name}_{axes[n + 1].name}", pair[0] * pair[1])
            if pair[0] == 1:  # Reads have a 0 in the place of such an axis.
                whole[ZERO, axes[n + 1]] = whole[axes[n : n + 2]]
        return _merged(axes, places, [whole[axes[n : n + 2]] for n in places])

    def joined_read(node: Expr) -> Expr:
        if not isinstance(node, Read) or node.buffer not in arrays:
            return node
        places, at = _places(node.buffer.shape, pair), node.indices
        flat = [
            whole.get(at[n : n + 2]) or index.flatten(at[n : n + 2], [pair[1], 1]) for n in places
        ]
        return Read(arrays[node.buffer], _merged(at, places, flat))

    # An error's message names an axis by its number.
    if stage.scan_var or stage.update or can_fault(stage):
        return None
    axes, over = joined_axes(stage.axes), joined_axes(stage.reduce_axes)
    # In `b[k, j]` the pair's axes are different loops. With one flat index, `b` cannot be packed.
    for read in reads_in(stage.expressions):
        for at in (read.indices[n : n + 2] for n in _places(read.buffer.shape, pair)):
            if at not in whole and all(isinstance(each, Var) and each.vars for each in at):
                return None
    new = stage.map_expressions(lambda exprs: rewrite(exprs, joined_read, lambda x: x.reads))
    parts = {var for each in whole for var in each}
    if any(not parts.isdisjoint(expr.vars) for expr in new.expressions):
        return None
    kind = replace(new.reduction, axes=over) if new.reduction else new.kind
    return replace(new, axes=axes, kind=kind).with_new_outputs()
