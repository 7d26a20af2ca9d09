"""Whole functions for `benchmarks.graphs`. Each takes the module that stands for NumPy."""

import math

import numpy


def gelu(np, x):
    return 0.5 * x * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x * x * x)))


def adam(np, weights, gradient, mean, square, step):
    mean = 0.9 * mean + 0.1 * gradient
    square = 0.999 * square + 0.001 * gradient * gradient
    change = (mean / (1 - 0.9**step)) / (np.sqrt(square / (1 - 0.999**step)) + 1e-8)
    return weights - 1e-3 * change, mean, square


def _softmax(np, x):
    powers = np.exp(x - x.max(axis=-1, keepdims=True))
    return powers / powers.sum(axis=-1, keepdims=True)


def softmax_regression(np, weights, bias, images, labels):
    """One step of training."""
    error = (_softmax(np, images @ weights + bias) - labels) / len(images)
    return weights - 0.5 * (images.T @ error), bias - 0.5 * error.sum(axis=0)


def two_layers(np, images, w1, b1, w2, b2):
    return _softmax(np, np.maximum(images @ w1 + b1, 0) @ w2 + b2)


def _layer_norm(np, x, scale, shift):
    centred = x - x.mean(axis=-1, keepdims=True)
    return (
        centred / np.sqrt((centred * centred).mean(axis=-1, keepdims=True) + 1e-5) * scale + shift
    )


def transformer_block(np, x, p):
    tokens, width = x.shape
    normed = _layer_norm(np, x, *p["norm1"])
    q, k, v = (
        (normed @ w + b).reshape(tokens, -1, 64).transpose(1, 0, 2) for w, b in p["projections"]
    )
    mixed = _softmax(np, q @ k.transpose(0, 2, 1) / 8) @ v
    x = x + mixed.transpose(1, 0, 2).reshape(tokens, width) @ p["out"][0] + p["out"][1]
    hidden = gelu(np, _layer_norm(np, x, *p["norm2"]) @ p["up"][0] + p["up"][1])
    return x + hidden @ p["down"][0] + p["down"][1]


def jacobi(np, u):
    """One sweep, with the boundary held at zero."""
    return np.pad(0.25 * (u[:-2, 1:-1] + u[2:, 1:-1] + u[1:-1, :-2] + u[1:-1, 2:]), 1)


def arguments(name):
    rng = numpy.random.default_rng(0)

    def normal(*shape):
        return rng.standard_normal(shape, "float32")

    def dense(inputs, outputs):
        return normal(inputs, outputs) / math.sqrt(inputs), normal(outputs)

    def block(width):
        return {
            "norm1": (normal(width), normal(width)),
            "projections": [dense(width, width) for _ in range(3)],
            "out": dense(width, width),
            "norm2": (normal(width), normal(width)),
            "up": dense(width, 4 * width),
            "down": dense(4 * width, width),
        }

    labels = numpy.eye(10, dtype="float32")[rng.integers(10, size=100)]
    return {
        "gelu": lambda: [normal(4 << 20)],
        "adam": lambda: [*normal(3, 1 << 20), abs(normal(1 << 20)), 10.0],
        "softmax_regression": lambda: [*dense(784, 10), normal(100, 784), labels],
        "two_layers": lambda: [normal(100, 784), *dense(784, 128), *dense(128, 10)],
        "transformer_block": lambda: [normal(128, 384), block(384)],
        "jacobi": lambda: [normal(2048, 2048)],
    }[name]()


FUNCTIONS = {
    each.__name__: each
    for each in (gelu, adam, softmax_regression, two_layers, transformer_block, jacobi)
}
