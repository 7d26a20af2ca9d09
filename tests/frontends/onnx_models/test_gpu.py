"""Whole models on the GPU's simulator."""

import numpy as np

import tensorsched as ts
from tests.frontends.onnx_models.helpers import evaluated, floats, parsed

# As exporters write attention: both operands are scaled, and rows that see no key become zeros.
TRANSFORMER = """
    layer (int64[batch, 16] tokens, bool[batch, 1, 16, 16] mask) => (float[batch, 16, 32] y) {
        heads = Constant<value = int64[4] {0, 0, 2, 16}>()
        joined = Constant<value = int64[3] {0, 0, 32}>()
        half = Constant<value = float {0.5}>()
        zero = Constant<value = float {0}>()
        x = Gather(table, tokens)
        product = MatMul(x, w)
        biased = Add(product, b)
        split = Reshape(biased, heads)
        v = Transpose<perm = [0, 2, 1, 3]>(split)
        turned = Transpose<perm = [0, 2, 3, 1]>(split)
        q = Mul(v, half)
        k = Mul(turned, half)
        scores = MatMul(q, k)
        masked = Where(mask, scores, lowest)
        weights = Softmax(masked)
        undefined = IsNaN(weights)
        cleaned = Where(undefined, zero, weights)
        mixed = MatMul(cleaned, v)
        tokens_first = Transpose<perm = [0, 2, 1, 3]>(mixed)
        whole = Reshape(tokens_first, joined)
        sum = Add(whole, x)
        y = LayerNormalization(sum, b, b)
    }
"""
CONVOLUTIONAL = """
    net (float[1, 8, 9, 9] x) => (float[1, 16, 1, 1] y) {
        strided = Conv<strides = [2, 2], pads = [1, 1, 1, 1]>(x, w)
        normal = BatchNormalization(strided, b, b, b, variance)
        hidden = Relu(normal)
        pooled = MaxPool<kernel_shape = [3, 3], pads = [1, 1, 1, 1]>(hidden)
        both = Concat<axis = 1>(hidden, pooled)
        y = GlobalAveragePool(both)
    }
"""


def simulated(proto, **inputs):
    """Gives the kernels of a call, each as the names of its operators."""
    model = ts.from_onnx(proto, target="cuda-sim")
    (wanted,) = evaluated(ts.from_onnx(proto), **inputs)
    np.testing.assert_allclose(model(**inputs), wanted, rtol=1e-4, atol=1e-4)
    return [[label.split()[0] for label in kernel] for kernel in model.graph(**inputs).kernels]


def test_a_transformer():
    weights = {"table": floats(20, 32), "w": floats(32, 32) / 6, "b": floats(32)}
    proto = parsed(TRANSFORMER, lowest=np.array(-np.inf, "float32"), **weights)
    mask = floats(2, 1, 16, 16) > -0.5
    mask[1, 0, 3] = False
    kernels = simulated(proto, tokens=np.arange(32).reshape(2, 16) % 20, mask=mask)
    (attention,) = [each for each in kernels if "softmax.exp" in each]
    assert attention.count("matmul") == 2


def test_a_convolutional_network():
    weights = {"w": floats(8, 8, 3, 3), "b": floats(8), "variance": abs(floats(8)) + 0.5}
    assert len(simulated(parsed(CONVOLUTIONAL, **weights), x=floats(1, 8, 9, 9))) <= 3
