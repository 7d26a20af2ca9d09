"""Integers of fewer than 8 bits, and products with weights that are quantised in blocks."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from tensorsched.ir.extents import ceil_div
from tensorsched.language import Tensor, Value, compute, maximum, minimum, reduce_axis, where
from tensorsched.language import functions as f
from tensorsched.ops.elements import Index, greatest, total, widened, working_type

# Leaving out -128 makes the range symmetric, which some chips' instructions need.
_LARGEST_ACTIVATION = 127


def bit_field(packed: Tensor, indices: Sequence[Index], bits: int) -> Value:
    """An unsigned integer from bytes that each hold several along the last axis, low bits first."""
    *others, last = indices
    count = 8 // bits
    byte: Value = packed[(*others, last // count)]
    return byte if count == 1 else (byte >> bits * (last % count)) & (2**bits - 1)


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
        return greatest(abs(filled(i[:-1], i[-1] * size + j)), [j]) / _LARGEST_ACTIVATION

    steps = compute((*rows, blocks), step, name=f"{name}.step")
    inverses = compute(steps.shape, lambda *i: 1 / steps[i], name=f"{name}.inverse")

    def code(*i: Value) -> Value:
        # A block of zeros gives NaN here, which the conversion turns into 0.
        scaled = f.rint(filled(i[:-1], i[-1]) * inverses[(*i[:-1], i[-1] // size)])
        return minimum(maximum(scaled, -_LARGEST_ACTIVATION), _LARGEST_ACTIVATION).astype("int8")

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
