"""Sums of products."""

import numpy as np

from tensorsched import ops
from tensorsched.errors import ComputeError
from tensorsched.frontends.onnx.operators.registry import operator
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
    if a.ndim != 2 or b.ndim != 2:
        raise ComputeError(f"it takes two matrices, got the shapes {a.shape} and {b.shape}")
    a, b = (
        ops.transpose(tensor(x)) if flip else tensor(x) for x, flip in ((a, transA), (b, transB))
    )
    y: Data = ops.matmul(a, b, out_dtype=working_type(a.dtype))
    y = y if alpha == 1 else y * alpha
    if c is not None and beta:
        y = np.add(y, c if beta == 1 else widened(c) * beta)
    return cast(y, dtype_of(a))


@operator("Einsum")
def einsum(*operands: Data, equation: str) -> Data:
    return ops.einsum(equation, *map(tensor, operands))
