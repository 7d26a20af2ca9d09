"""Weights of a few bits each, with a scale for each block of them."""

from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from tensorsched import ops
from tensorsched.errors import ComputeError
from tensorsched.frontends.onnx.operators.registry import operator
from tensorsched.frontends.onnx.operators.shapes import reshaped
from tensorsched.frontends.onnx.sub_byte import SubByte, held
from tensorsched.frontends.onnx.values import (
    Data,
    Known,
    Unsupported,
    cast,
    dtype_of,
    is_constant,
    is_float,
    known,
    replaced,
    tensor,
    widened,
)
from tensorsched.ir.extents import ceil_div
from tensorsched.language import Value, compute, reduce_axis
from tensorsched.language import functions as f
from tensorsched.ops.elements import Index, total, within
from tensorsched.ops.quantization import (
    BlockWeights,
    bit_field,
    block_matmul,
    rounded_block_matmul,
)

# The accuracy_level at which a file lets the activations be rounded to 8 bits.
_INT8_LEVEL = 4
# What the 16 codes stand for in the two formats of bitsandbytes, FP4 and NF4.
_FP4 = np.array([0, 0.0625, 8, 12, 4, 6, 2, 3]) / 12
# fmt: off
_NF4 = [
    -1.0, -0.6961928009986877, -0.5250730514526367, -0.39491748809814453,
    -0.28444138169288635, -0.18477343022823334, -0.09105003625154495, 0.0,
    0.07958029955625534, 0.16093020141124725, 0.24611230194568634, 0.33791524171829224,
    0.44070982933044434, 0.5626170039176941, 0.7229568362236023, 1.0,
]
# fmt: on
_CODE_BOOKS = np.array([[*_FP4, *-_FP4], _NF4], np.float32)


def _check_format(bits: int, block_size: int) -> None:
    if bits not in (2, 4, 8):
        raise Unsupported(f"bits={bits} is not supported, only 2, 4 and 8")
    if block_size < 1 or block_size * bits % 8:
        raise ComputeError(f"a block of {block_size} does not fill whole bytes")


def _shaped(x: Data, what: str, *shape: int) -> Data:
    """Older files have their scales and zero points flat."""
    if x.size != np.prod(shape):
        raise ComputeError(f"its attributes call for {what} of the shape {shape}, got {x.shape}")
    return tensor(reshaped(x, shape))


def _check_depth(a: Data, depth: int) -> None:
    if not a.ndim or a.shape[-1] != depth:
        raise ComputeError(f"the last size of its input must be {depth}, got the shape {a.shape}")


def _zero_points(given: Data, columns: int, blocks: int, bits: int) -> Data:
    """One for each block. Constant ones are unpacked here, to be packed as the scales are."""
    if is_float(given):
        return _shaped(given, "zero points", columns, blocks)
    packed = _shaped(given, "zero points", columns, ceil_div(blocks * bits, 8))
    zeros = compute((columns, blocks), lambda *i: bit_field(packed, i, bits), name="zeros")
    return tensor(known(zeros, "the zero points") if is_constant(zeros) else zeros)


@operator("com.microsoft.MatMulNBits", note="2, 4 or 8 bits")
def matmul_n_bits(
    a: Data,
    packed: Data,
    scales: Data,
    zeros: Data = None,
    groups: Data = None,
    bias: Data = None,
    *,
    K: int,
    N: int,
    block_size: int,
    bits: int = 4,
    accuracy_level: int = 0,
    weight_prepacked: int = 0,
) -> Data:
    _check_format(bits, block_size)
    _check_depth(a, K)
    if weight_prepacked:
        raise Unsupported("its weights are packed for one GPU's kernel")
    blocks = ceil_div(K, block_size)
    codes = _shaped(packed, "weights", N, blocks * block_size * bits // 8)
    zeros = None if zeros is None else _zero_points(zeros, N, blocks, bits)

    def zero(n: Index, block: Index) -> Any:
        return 2 ** (bits - 1) if zeros is None else zeros[n, block]

    scales = _shaped(scales, "scales", N, blocks)
    weights = BlockWeights(lambda n, k: bit_field(codes, (n, k), bits), zero, scales, block_size)
    y: Data
    if groups is not None:  # Each column names its block, as after GPTQ has reordered them.
        groups, dtype = tensor(groups), widened(a).dtype.name
        matrix = compute(
            (K, N), lambda k, n: weights.element(n, k, dtype, groups[k]), name="weights"
        )
        y = ops.matmul(tensor(a), matrix)
    else:
        product = rounded_block_matmul if accuracy_level == _INT8_LEVEL else block_matmul
        y = product(tensor(a), weights)
    return cast(tensor(y) if bias is None else tensor(y) + bias, dtype_of(a))


@operator("com.microsoft.MatMulBnb4")
def matmul_bitsandbytes(
    a: Data,
    packed: Data,
    scales: Data,
    *,
    K: int,
    N: int,
    block_size: int,
    quant_type: int,
    transB: int = 1,
    training_mode: int = 0,
) -> Data:
    """Blocks run on from one row to the next, and a byte has its first code in the high bits."""
    _check_format(4, block_size)
    if quant_type not in (0, 1):
        raise ComputeError(f"quant_type must be 0 for FP4 or 1 for NF4, got {quant_type}")
    codes = _shaped(packed, "weights", ceil_div(N * K, 2))
    scales = _shaped(scales, "scales", ceil_div(N * K, block_size))
    # With whole blocks in each row, the rules can pack the codes and the scales by columns.
    rows = N if K % block_size == 0 else 1
    codes, scales = (tensor(reshaped(x, (rows, x.size // rows))) for x in (codes, scales))
    _check_depth(a, K if transB else N)
    x, term = widened(tensor(a)), reduce_axis(a.shape[-1], name="k")

    def element(*i: Value) -> Value:
        n, k = (i[-1], term) if transB else (term, i[-1])
        row, at = (n, k) if rows == N else (0, n * K + k)
        code = (codes[row, at // 2] >> 4 - 4 * (at % 2)) & 15
        weight = _looked_up(_CODE_BOOKS[quant_type], code) * scales[row, at // block_size]
        return total(x[(*i[:-1], term)] * weight, [term])

    y = compute((*a.shape[:-1], N if transB else K), element, name="matmul")
    return cast(tensor(y), dtype_of(a))


def _looked_up(book: Known, code: Value) -> Any:
    """`book[code]`, by a choice for each bit. The rules unpack arithmetic, but not a gather."""
    if (half := len(book) // 2) == 0:
        return book[0]
    return f.where(code & half != 0, _looked_up(book[half:], code), _looked_up(book[:half], code))


@operator("com.microsoft.GatherBlockQuantized", note="integers")
def gather_blocks(
    data: Data,
    indices: Data,
    scales: Data,
    zeros: Data = None,
    *,
    bits: int = 4,
    block_size: int = 128,
    gather_axis: int = 0,
    quantize_axis: int = 1,
) -> Data:
    """Unlike in a Gather, an index that is out of range gives zeros."""
    _check_format(bits, block_size)
    width, default = (8, 0) if isinstance(data, SubByte) else (bits, 2 ** (bits - 1))
    codes, zeros, indices, scales = (tensor(held(x)) for x in (data, zeros, indices, scales))
    shape = (*codes.shape[:-1], codes.shape[-1] * 8 // width)
    picked, blocked = (normalize_axis_index(x, len(shape)) for x in (gather_axis, quantize_axis))
    count = shape[picked]

    def element(*i: Value) -> Value:
        index = indices[i[picked : picked + indices.ndim]]
        at = (*i[:picked], within(index, count), *i[picked + indices.ndim :])
        block = replaced(at, blocked, at[blocked] // block_size)
        zero = default if zeros is None else bit_field(zeros, block, width).astype("float32")
        value = (bit_field(codes, at, width).astype("float32") - zero) * scales[block]
        return f.where((index >= -count) & (index < count), value, 0).astype(scales.dtype)

    return compute(replaced(shape, picked, *indices.shape), element, name="gather")
