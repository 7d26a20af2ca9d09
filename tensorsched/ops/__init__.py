"""The operator library. Each function declares stages, as users do with `ts.compute`."""

from tensorsched.ops.activations import gelu, leaky_relu, relu, sigmoid, silu
from tensorsched.ops.contractions import einsum, matmul
from tensorsched.ops.convolutions import conv, conv_transpose
from tensorsched.ops.movement import pad, reshape, transpose
from tensorsched.ops.normalization import layer_norm
from tensorsched.ops.pooling import avg_pool, max_pool
from tensorsched.ops.random import normal, uniform
from tensorsched.ops.rows import attention, log_softmax, softmax
from tensorsched.ops.sorting.operators import argsort, median, sort, top_k

__all__ = [
    "argsort",
    "attention",
    "avg_pool",
    "conv",
    "conv_transpose",
    "einsum",
    "gelu",
    "layer_norm",
    "leaky_relu",
    "log_softmax",
    "matmul",
    "max_pool",
    "median",
    "normal",
    "pad",
    "relu",
    "reshape",
    "sigmoid",
    "silu",
    "softmax",
    "sort",
    "top_k",
    "transpose",
    "uniform",
]
