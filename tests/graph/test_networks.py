"""Random small networks, which bring out what the passes and the rules do with layouts."""

import os
import random

import numpy as np
import pytest

import tensorsched as ts
from tensorsched import ops

COUNT = int(os.environ.get("NETWORKS", 8))


def convolution(x, dice, weights):
    groups = dice.choice([n for n in (1, 1, 2, 4, x.shape[1]) if x.shape[1] % n == 0])
    filters = dice.choice([1, 1, 2] if groups == x.shape[1] else [4, 5, 8, 17, 32])
    size = dice.choice([1, 3, 3, 5])
    w = weights(groups * filters, x.shape[1] // groups, size, size)
    options = {"stride": dice.choice([1, 1, 2]), "padding": size // 2, "groups": groups}
    return ops.conv(x, w, weights(w.shape[0]) if dice.random() < 0.7 else None, **options)


def attention(x, dice, weights):
    n, c, h, w = x.shape
    heads, width = dice.choice([1, 2, 3]), dice.choice([4, 16, 20])
    tokens = x.reshape(n, c, h * w).transpose(0, 2, 1)
    q, k, v = (
        (tokens @ weights(heads * width, c).T).reshape(n, -1, heads, width).transpose(0, 2, 1, 3)
        for _ in range(3)
    )
    mixed = ops.softmax(q @ k.transpose(0, 1, 3, 2) / 4) @ v
    joined = mixed.transpose(0, 2, 1, 3).reshape(n, h * w, -1) @ weights(c, heads * width).T
    return x + joined.transpose(0, 2, 1).reshape(x.shape)


def shuffle(x, dice, weights):
    n, c, h, w = x.shape
    groups = 2 if c % 2 == 0 else 1
    return x.reshape(n, groups, -1, h, w).transpose(0, 2, 1, 3, 4).reshape(x.shape)


LAYERS = [
    *[convolution] * 4,
    attention,
    shuffle,
    lambda x, dice, weights: np.maximum(x, 0),
    lambda x, dice, weights: x * weights(x.shape[1], 1, 1) + weights(x.shape[1], 1, 1),
    lambda x, dice, weights: x + ops.conv(x, weights(x.shape[1], x.shape[1], 3, 3), padding=1),
    lambda x, dice, weights: np.concatenate([x, np.tanh(x)], axis=1),
    lambda x, dice, weights: ops.max_pool(x, 3, stride=dice.choice([1, 2]), padding=1),
    lambda x, dice, weights: x * x.mean((2, 3), keepdims=True),
    lambda x, dice, weights: ops.softmax(x.transpose(0, 2, 3, 1)).transpose(0, 3, 1, 2),
]


@pytest.mark.parametrize("seed", range(COUNT))
def test_a_network_means_what_the_reference_says(seed):
    def network(x):
        dice, rng = random.Random(seed), np.random.default_rng(seed)

        def weights(*shape):
            scale = np.float32(np.prod(shape[1:]) ** -0.5)
            return ts.constant(rng.standard_normal(shape, "float32") * scale)

        for _ in range(dice.randint(2, 5)):
            x = dice.choice(LAYERS)(x, dice, weights)
        return x

    dice = random.Random(-seed)
    shape = (
        dice.choice([1, 1, 2]),
        dice.choice([3, 8, 32]),
        dice.randint(3, 14),
        dice.randint(3, 14),
    )
    image = np.random.default_rng(0).standard_normal(shape, "float32")
    jitted = ts.jit(network, log=False, passes={"winograd": seed % 2 == 1})
    traced = jitted.graph(image)._traced
    tensors = ([*map(ts.Tensor, arrays)] for arrays in (traced.inputs, traced.outputs))
    (wanted,) = ts.evaluate(*tensors)(image)
    np.testing.assert_allclose(jitted(image), wanted, atol=1e-4 * np.abs(wanted).max())
