"""Tells the rules what the values of constant weights allow, without changing any result.

A kernel's code is shared between constants, so its rules see their types but not their values. This
pass looks at the values, and writes what it finds into the expressions:

    x[i, k] * w[k, j]          x[i, k] * min(max(w[k, j], -8), 7)         if w is in that range
    x[i, k] * w[k, j]          x[i, k] * float32(bfloat16(w)[k, j])       if that loses no bit

The rules can then pack `w` in 4 or 16 bits, or choose an instruction that needs small operands.
The limits and the conversion run only once, as the weights are packed.
"""

from collections.abc import Container, Iterator, Sequence

import numpy as np

from tensorsched.graph.ir import Graph
from tensorsched.graph.structure import (
    array_of,
    as_defined,
    changed,
    declared,
    is_depthwise,
    operands_of,
)
from tensorsched.ir import make
from tensorsched.ir.expr import Buffer, Const, Expr, Read
from tensorsched.ir.intervals import Interval
from tensorsched.ir.types import BFLOAT16, FLOAT16, FLOAT32, DType
from tensorsched.ir.walk import reads_in
from tensorsched.language.definition import Array, Definition
from tensorsched.language.elementwise import Values
from tensorsched.language.stored_values import StoredValues, whole_type
from tensorsched.lowering.setup import widens
from tensorsched.runtime.mapped import hand_back
from tensorsched.schedule.operands import factors_of

# The ranges that make a difference, narrowest first. There are few, so that kernels stay equal. The
# third is the widest whose products with bytes can be added in pairs in 16 bits.
_NIBBLES = Interval(0, 15), Interval(-8, 7)
_RANGES = *_NIBBLES, Interval(-64, 64), Interval(-128, 127), Interval(0, 255), Interval(-255, 255)
# These are hand-set. Smaller integer weights gain nothing, and smaller floats stay in the L2 cache.
_LEAST_INTEGERS, _LEAST_FLOATS = 256, 1 << 16
# Most weights that do not fit are told by the first few, so those are a piece of their own.
_FIRST_PIECE, _PIECE = 1 << 10, 1 << 20


def narrow_weights(graph: Graph) -> Graph:
    values, known, halves = StoredValues(_range_of), set(graph.known), dict[Array, Array | None]()

    def narrowed(stage: Definition) -> Sequence[Array] | None:
        is_product = bool(stage.reduction and factors_of(stage.reduction))
        if known.issuperset(stage.inputs) and not stage.sizes:
            known.update(stage.outputs)
        if not is_product and not widens(stage):
            return None
        reads = reads_in(stage.reduction.terms if stage.reduction else stage.results)
        weights = {read: found for read in reads if (found := _of_weights(read, known))}

        if (pair := operands_of(stage)) and stage.reduce_axes[1:] and len(weights) == 1:
            own, other = pair if pair[0] in weights else pair[::-1]
            if own.vars & {*stage.axes} and is_depthwise(stage, own, other):
                return None  # No instruction serves it, and its loop would apply the limits.

        def rule(node: Expr) -> Expr:
            if not isinstance(node, Read) or node not in weights:
                return node
            if node.dtype.is_integer:
                return _limited(node, values.interval(node), _RANGES if is_product else _NIBBLES)
            if not is_product:
                return node
            if (array := array_of(weights[node])) not in halves:
                halves[array] = _in_16_bits(array)
            half = halves[array]
            return make.cast(Read(half, weights[node].indices), node.dtype) if half else node

        result = changed(stage, rule) if weights else stage
        if known.issuperset(stage.inputs) and not stage.sizes:
            known.update(result.outputs)
        return None if result is stage else result.outputs

    return graph.rewritten(narrowed)


def _of_weights(read: Read, known: Container[Array]) -> Read | None:
    """The same element as a read of a known array. A loop reaches its layer's through a slice."""
    while array_of(read) not in known:
        if (source := as_defined(read)) is read or not isinstance(source, Read):
            return None
        read = source
    return read if read.buffer.size >= _LEAST_INTEGERS else None


def _pieces(data: Values) -> Iterator[Values]:
    flat, start = data.reshape(-1), 0
    while start < flat.size:
        yield (piece := flat[start : start + (_PIECE if start else _FIRST_PIECE)])
        start += piece.size
        hand_back(piece)


def _range_of(array: Buffer) -> Interval:
    data, found = array.data if isinstance(array, Array) else None, Interval(0, 0)
    if data is None:
        return whole_type(array)
    useful = [each for each in _RANGES if each.hi - each.lo < 2**array.dtype.bits - 1]
    for piece in _pieces(data):
        found = Interval(min(found.lo, int(piece.min())), max(found.hi, int(piece.max())))
        if not any(_holds(each, found) for each in useful):
            return whole_type(array)
    return found


def _holds(outer: Interval, inner: Interval) -> bool:
    return outer.lo <= inner.lo and inner.hi <= outer.hi


def _limited(read: Read, values: Interval, ranges: Sequence[Interval]) -> Expr:
    found = next((each for each in ranges if _holds(each, values)), None)
    if found is None or _holds(found, whole := whole_type(read.buffer)):
        return read
    lo, hi = (Const(int(x), read.dtype) for x in (max(found.lo, whole.lo), min(found.hi, whole.hi)))
    return make.op("min", make.op("max", read, lo), hi)


def _in_16_bits(array: Array) -> Array | None:
    """A copy in 16 bits, if the elements are those of a constant and lose nothing by that."""
    source = array
    while (stage := source.producer) and stage.is_map and isinstance(stage.results[0], Read):
        if len(stage.results) > 1:
            return None
        source = array_of(stage.results[0])
    if source.data is None or array.dtype is not FLOAT32 or array.size < _LEAST_FLOATS:
        return None
    dtype = next((x for x in (BFLOAT16, FLOAT16) if _fits(source.data, x)), None)
    if dtype is None:
        return None
    return declared(
        f"{array.name}.{dtype}", array.shape, lambda i: make.cast(Read(array, i), dtype)
    )


def _fits(data: Values, dtype: DType) -> bool:
    if dtype is BFLOAT16:  # It is the upper half of a float32.
        return not any((piece.view(np.uint32) & 0xFFFF).any() for piece in _pieces(data))
    with np.errstate(over="ignore", invalid="ignore"):
        return all(np.array_equal(piece.astype(dtype.numpy), piece) for piece in _pieces(data))
