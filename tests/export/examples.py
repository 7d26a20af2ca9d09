"""What the tests export."""

import numpy as np

import tensorsched as ts

AWKWARD_NAME = 'größe */ #error "a\\\n??/ /* \0 \u202e $x {y} %s'


def product(target):
    """In parallel on any machine, with packed weights that move each column one place on."""
    x, k = ts.placeholder((8, 512), name="x"), ts.reduce_axis(512)
    w = ts.constant(np.roll(np.eye(512, dtype="float32"), 1, axis=1))
    sums = ts.compute((8, 512), lambda i, j: ts.sum(x[i, k] * w[k, j], axis=k))
    y = ts.compute((8, 512), lambda i, j: sums[i, j] + 1, name="y")
    s = ts.Schedule(y)
    s.cache_read(w, scope="global", layout=lambda k, j: (j // 8, k, j % 8))
    i, j = s[sums].axes
    outer, inner = s[sums].split(j, 8)
    s[sums].reorder(outer, i, *s[sums].reduce_axes, inner)
    s[sums].vectorize(inner)
    s[sums].parallel(outer)
    return ts.build([x], y, schedule=s, target=target)


def lookup(target, scale=10):
    table = ts.constant(np.arange(5, dtype="float32") * scale, name=AWKWARD_NAME)
    at = ts.placeholder(3, "int64", name=AWKWARD_NAME + "!")
    found = ts.compute(3, lambda i: table[at[i]], name="int")
    return ts.build([at], [found, ts.compute(3, lambda i: found[i] > 25)], target=target)


def network(target):
    """A small image classifier, an image, and NumPy's answer."""
    rng = np.random.default_rng(0)
    shapes = (2, 12, 12, 3), (3, 3, 3, 16), (16,), (1600, 32), (32, 10)
    image, filters, bias, hidden, last = (rng.normal(0, 0.2, x).astype("float32") for x in shapes)

    def classify(x):
        windows = [x[:, i : i + 10, j : j + 10] for i in range(3) for j in range(3)]
        x = np.maximum(np.concatenate(windows, axis=3) @ filters.reshape(27, 16) + bias, 0)
        scores = np.exp(np.tanh(x.reshape(2, -1) @ hidden) @ last)
        return scores / scores.sum(axis=1, keepdims=True)

    return ts.jit(classify, target=target), image, classify(image)


def encoder():
    """One layer of attention in NumPy, with the inputs and the output of a BERT model."""
    rng = np.random.default_rng(0)
    shapes = (100, 24), (64, 24), (2, 24), (24, 24), (24, 24), (24, 24)
    words, places, kinds, *weights = (rng.normal(0, 0.3, x).astype("float32") for x in shapes)

    def encode(ids, mask, types):
        table = np.asarray if type(ids) is np.ndarray else ts.constant
        x = table(words)[ids] + table(places)[: ids.shape[1]] + table(kinds)[types]
        q, k, v = (x @ each for each in weights)
        scores = np.exp(q @ k.transpose(0, 2, 1)) * mask[:, None, :].astype("float32")
        return x + scores / scores.sum(axis=2, keepdims=True) @ v

    return encode
