"""The steps that the rules were developed on."""

import numpy

from benchmarks.gradients.catalog import cross_entropy, dense, labels, normal, step


def _digits(rng, batch):
    return normal(rng, batch, 784), labels(rng, 10, batch)


@step(lambda rng, n: (dense(rng, 784, 10), *_digits(rng, n)), 4, 256)
def softmax_regression(lib, parameters, x, y):
    w, b = parameters
    return cross_entropy(lib, x @ w + b, y)


@step(lambda rng, n: ([dense(rng, 784, 4 * n), dense(rng, 4 * n, 10)], *_digits(rng, n)), 4, 128)
def two_layers(lib, parameters, x, y):
    (w1, b1), (w2, b2) = parameters
    return cross_entropy(lib, lib.np.maximum(x @ w1 + b1, 0) @ w2 + b2, y)


def _convolutional(rng, batch):
    filters = [
        (normal(rng, 3, 3, ins, outs, scale=(9 * ins) ** -0.5), normal(rng, outs, scale=0.1))
        for ins, outs in ((1, 32), (32, 64))
    ]
    images = normal(rng, batch, 28, 28, 1)
    return [*filters, dense(rng, 7 * 7 * 64, 10)], images, labels(rng, 10, batch)


@step(_convolutional, 2, 64)
def convolutional(lib, parameters, x, y):
    *filters, (w, b) = parameters
    for weight, bias in filters:
        x = lib.np.maximum(lib.conv(x, weight) + bias, 0)
        n, height, width, channels = x.shape
        x = x.reshape(n, height // 2, 2, width // 2, 2, channels).max((2, 4))
    return cross_entropy(lib, x.reshape(len(x), -1) @ w + b, y)


def _transformer(rng, n):
    width = 2 * n
    parameters = {name: dense(rng, width, width) for name in ("q", "k", "v", "out")}
    parameters |= {"up": dense(rng, width, 4 * width), "down": dense(rng, 4 * width, width)}
    parameters |= {x: (1 + normal(rng, width) / 9, normal(rng, width) / 9) for x in ("one", "two")}
    return parameters, normal(rng, 8, n, width), normal(rng, 8, n, width)


@step(_transformer, 4, 128)
def transformer(lib, parameters, x, target):
    np, (batch, length, width) = lib.np, x.shape

    def linear(name, y):
        return y @ parameters[name][0] + parameters[name][1]

    def norm(name, y):
        centred = y - y.mean(-1, keepdims=True)
        scale = 1 / np.sqrt((centred * centred).mean(-1, keepdims=True) + 1e-5)
        return centred * scale * parameters[name][0] + parameters[name][1]

    y = norm("one", x)
    q, k, v = (linear(name, y).reshape(batch, length, 4, -1).swapaxes(1, 2) for name in "qkv")
    scores = q @ k.swapaxes(2, 3) * (width / 4) ** -0.5
    mixed = lib.softmax(np.where(numpy.tri(length, dtype=bool), scores, -1e9)) @ v
    x = x + linear("out", mixed.swapaxes(1, 2).reshape(x.shape))
    y = linear("up", norm("two", x))
    x = x + linear("down", 0.5 * y * (1 + np.tanh(0.7978846 * (y + 0.044715 * y * y * y))))
    return ((x - target) ** 2).mean()


def _reaction(rng, n):
    constants = {"du": 0.16, "dv": 0.08, "feed": 0.035, "kill": 0.06}
    parameters = {name: numpy.array(value, "float32") for name, value in constants.items()}
    u, v, seen = (rng.random((n, n), "float32") * top for top in (1, 0.3, 0.3))
    return parameters, u, v, seen


@step(_reaction, 8, 128)
def simulation(lib, p, u, v, seen):
    """The constants of a Gray-Scott reaction, from its state after 100 steps."""
    np = lib.np

    def laplacian(a):
        return np.roll(a, 1, 0) + np.roll(a, -1, 0) + np.roll(a, 1, 1) + np.roll(a, -1, 1) - 4 * a

    def advance(_, state):
        u, v = state
        rate = u * v * v
        return (
            u + p["du"] * laplacian(u) - rate + p["feed"] * (1 - u),
            v + p["dv"] * laplacian(v) + rate - (p["feed"] + p["kill"]) * v,
        )

    return ((lib.fori_loop(0, 100, advance, (u, v))[1] - seen) ** 2).mean()
