"""Sums of products."""

import numpy as np

from tensorsched import ops
from tensorsched.errors import ComputeError
from tensorsched.frontends.onnx.operators.registry import operator
from tensorsched.frontends.onnx.operators.shapes import broadcast
from tensorsched.frontends.onnx.values import Data, cast, dtype_of, tensor, widened
from tensorsched.ops.elements import working_type


@operator("MatMul")
def matmul(a: Data, b: Data) -> Data:
    return ops.matmul(tensor(a), tensor(b))


@operator("Gemm")
def gemm(
    a: Data,
    b: Data,
    c: Data = None,
    *,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> Data:
    if b.ndim != 2:
        raise ComputeError(f"B must be a matrix, got the shape {b.shape}")
    a, b = (
        x.mT if flip and x.ndim > 1 else x for x, flip in ((tensor(a), transA), (tensor(b), transB))
    )
    y: Data = ops.matmul(a, b, out_dtype=working_type(a.dtype))
    y = y if alpha == 1 else y * alpha
    if c is not None and beta:
        y = np.add(y, c if beta == 1 else widened(c) * beta)
    return cast(y, np.promote_types(dtype_of(a), dtype_of(b)))


@operator("Einsum")
def einsum(*operands: Data, equation: str) -> Data:
    return ops.einsum(equation, *map(tensor, operands))


@operator("Det")
def determinant(x: Data) -> Data:
    """By elimination, one column a step, with the largest element as the pivot."""
    if x.ndim < 2 or x.shape[-1] != x.shape[-2]:
        raise ComputeError(f"it takes square matrices, got the shape {x.shape}")
    rest, product = tensor(widened(x)), broadcast(np.ones((), dtype_of(x)), x.shape[:-2])
    while rest.shape[-1]:
        best = np.argmax(abs(rest[..., :1]), -2, keepdims=True)
        row = np.take_along_axis(rest, best, -2)
        others = np.where(
            np.arange(1, rest.shape[-1])[:, None] == best, rest[..., :1, :], rest[..., 1:, :]
        )
        pivot = row[..., :1]
        product = product * np.where(best == 0, pivot, -pivot)[..., 0, 0]
        rest = others[..., 1:] - np.where(pivot == 0, 0, others[..., :1] / pivot) * row[..., 1:]
    return cast(product, dtype_of(x))
