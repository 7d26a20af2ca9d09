"""Rounding floats to small integers, and products with weights that are quantised in blocks."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from tensorsched.ir.extents import ceil_div
from tensorsched.language import (
    Tensor,
    Value,
    compute,
    maximum,
    minimum,
    reduce_axis,
    reducer,
    where,
)
from tensorsched.language import functions as f
from tensorsched.ops.elements import Index, greatest, total, widened, working_type
from tensorsched.ops.rows import Rows

# Leaving out -128 makes the range symmetric, which some chips' instructions need.
_LARGEST = 127
_span = reducer(lambda a, b: (minimum(a[0], b[0]), maximum(a[1], b[1])), (math.inf, -math.inf))


def bit_field(packed: Tensor, indices: Sequence[Index], bits: int) -> Value:
    """An unsigned integer from bytes that each hold several along the last axis, low bits first."""
    *others, last = indices
    count = 8 // bits
    byte: Value = packed[(*others, last // count)]
    return byte if count == 1 else (byte >> bits * (last % count)) & (2**bits - 1)


def _nearest(x: Value, low: int, high: int, dtype: str) -> Value:
    """NaN gives 0. The bounds are written out, so that the rules can see the range."""
    return minimum(maximum(f.rint(x), low), high).astype(dtype)


@dataclass(frozen=True)
class Rounded:
    """A tensor as `(codes - zero) * scale`, with a scale and a zero point for each of `rows`."""

    codes: Tensor
    rows: Rows
    scale: Tensor
    zero: Tensor | None = None

    def element(self, indices: Sequence[Index], dtype: str) -> Value:
        row, code = self.rows.of(indices), self.codes[indices].astype(dtype)
        if self.zero is not None:
            code = code - _element(self.zero, row).astype(dtype)
        found: Value = code * _element(self.scale, row).astype(dtype)
        return found


def _element(x: Tensor, indices: Sequence[Index]) -> Value:
    """Outside a body, indexing a traced tensor that has no axes would give a tensor."""
    return Tensor.__getitem__(x, indices)


def symmetric(x: Tensor, axes: Sequence[int]) -> Rounded:
    """In int8, with one scale for all the elements that differ only along `axes`."""
    rows = Rows(x.shape, axes)
    peak = rows.reduced(greatest, lambda i: abs(widened(x[i])), f"{x.name}.peak")
    scale = compute(rows.shape, lambda *i: peak[i] / _LARGEST, name=f"{x.name}.scale")

    def code(*i: Value) -> Value:
        return _nearest(widened(x[i]) / scale[rows.of(i)], -_LARGEST, _LARGEST, "int8")

    return Rounded(compute(x.shape, code, name=f"{x.name}.rounded"), rows, scale)


def with_zero_point(x: Tensor, axes: Sequence[int], highest: int = 255) -> Rounded:
    """As `symmetric`, but in uint8, with steps that span the elements and 0."""
    rows = Rows(x.shape, axes)

    def ends(*row: Value) -> tuple[Value, Value]:
        along = rows.running()
        value = widened(x[rows.element(row, along)])
        found: tuple[Value, Value] = _span(
            (value, value), [k for k in along if isinstance(k, Value)]
        )
        return found

    low, high = compute(rows.shape, ends, name=f"{x.name}.span")

    def parameters(*row: Value) -> tuple[Value, Value, Value]:
        least = minimum(low[row], 0)
        step = (maximum(high[row], 0) - least) / highest
        return step, 1 / step, _nearest(-least / step, 0, highest, "uint8")

    scale, inverse, zero = compute(rows.shape, parameters, name=f"{x.name}.scale")

    def code(*i: Value) -> Value:
        row = rows.of(i)
        return _nearest(widened(x[i]) * inverse[row] + zero[row], 0, highest, "uint8")

    return Rounded(compute(x.shape, code, name=f"{x.name}.rounded"), rows, scale, zero)


@dataclass(frozen=True)
class BlockWeights:
    """A matrix whose element `[n, k]` is `(code(n, k) - zero(n, b)) * scale[n, b]`.

    Here `b` is `k // block`. The codes have 8 bits or fewer, and fill the last block of each row.
    """

    code: Callable[[Index, Index], Value]
    zero: Callable[[Index, Index], Value | int]
    scale: Tensor
    block: int

    def element(self, n: Index, k: Index, dtype: str, block: Index | None = None) -> Value:
        b = k // self.block if block is None else block
        centred = self.code(n, k).astype(dtype) - _as(self.zero(n, b), dtype)
        found: Value = centred * self.scale[n, b].astype(dtype)
        return found


def in_four_bits(matrix: Tensor, block: int) -> BlockWeights:
    columns, depth = matrix.shape

    def element(n: Value, b: Value, j: Value) -> Value:
        return where(b * block + j < depth, matrix[n, b * block + j], 0)

    blocks = compute((columns, ceil_div(depth, block), block), element, name=matrix.name)
    rounded = with_zero_point(blocks, [2], highest=15)
    codes, zero = rounded.codes, rounded.zero
    assert zero is not None

    def pair(n: Value, k: Value) -> Value:
        low, high = (codes[n, k // (block // 2), k % (block // 2) * 2 + half] for half in (0, 1))
        found: Value = low | high << 4
        return found

    packed = compute((columns, blocks.shape[1] * block // 2), pair, name=f"{matrix.name}.packed")
    return BlockWeights(
        lambda n, k: bit_field(packed, (n, k), 4), lambda n, b: zero[n, b], rounded.scale, block
    )


def _as(zero: Value | int, dtype: str) -> Value | int:
    return zero.astype(dtype) if isinstance(zero, Value) else zero


def block_matmul(x: Tensor, weights: BlockWeights, *, name: str = "matmul") -> Tensor:
    """`x @ weights.T`, in the working type of `x`."""
    k, dtype = reduce_axis(x.shape[-1], name="k"), working_type(x.dtype)

    def element(*i: Value) -> Value:
        return total(widened(x[(*i[:-1], k)]) * weights.element(i[-1], k, dtype), [k])

    return compute((*x.shape[:-1], weights.scale.shape[0]), element, name=name)


def rounded_block_matmul(x: Tensor, weights: BlockWeights, *, name: str = "matmul") -> Tensor:
    """As `block_matmul`, with each block of `x` rounded to 8 bits, so that integers are summed."""
    *rows, depth = x.shape
    size, dtype = weights.block, working_type(x.dtype)
    blocks, columns = ceil_div(depth, size), weights.scale.shape[0]
    j, b = reduce_axis(size, name="j"), reduce_axis(blocks, name="b")

    def filled(row: Sequence[Value], k: Value) -> Value:
        return where(k < depth, widened(x[(*row, k)]), 0)

    def step(*i: Value) -> Value:
        return greatest(abs(filled(i[:-1], i[-1] * size + j)), [j]) / _LARGEST

    steps = compute((*rows, blocks), step, name=f"{name}.step")
    inverses = compute(steps.shape, lambda *i: 1 / steps[i], name=f"{name}.inverse")

    def code(*i: Value) -> Value:
        # A block of zeros gives NaN here, which the conversion turns into 0.
        scaled = filled(i[:-1], i[-1]) * inverses[(*i[:-1], i[-1] // size)]
        return _nearest(scaled, -_LARGEST, _LARGEST, "int8")

    codes = compute((*rows, blocks * size), code, name=f"{name}.rounded")

    def activation(row: Sequence[Value], block: Value) -> Value:
        found: Value = codes[(*row, block * size + j)].astype("int32")
        return found

    def dot(*i: Value) -> Value:
        weight = weights.code(i[-2], i[-1] * size + j).astype("int32")
        return total(activation(i[:-2], i[-1]) * weight, [j])

    def block_sum(*i: Value) -> Value:
        return total(activation(i[:-1], i[-1]), [j]).astype(dtype)

    dots = compute((*rows, columns, blocks), dot, name=f"{name}.dots")
    sums = compute(steps.shape, block_sum, name=f"{name}.sums")

    def element(*i: Value) -> Value:
        block, n = (*i[:-1], b), i[-1]
        centred = dots[(*i, b)].astype(dtype) - _as(weights.zero(n, b), dtype) * sums[block]
        return total(centred * steps[block] * weights.scale[n, b].astype(dtype), [b])

    return compute((*rows, columns), element, name=name)
