"""The steps that were written only after the rules."""

import numpy

from benchmarks.gradients.catalog import cross_entropy, dense, labels, normal, step


def _skip_gram(rng, batch):
    words = 20 * batch
    tables = [normal(rng, words, 128, scale=0.1) for _ in range(2)]
    return tables, labels(rng, words, batch), labels(rng, words, batch, 6)


@step(_skip_gram, 4, 1024)
def embedding(lib, tables, words, contexts):
    """Word vectors by negative sampling: of each word's contexts, the first is real."""
    np, signs = lib.np, numpy.float32([1, -1, -1, -1, -1, -1])
    scores = np.einsum("bd,bkd->bk", tables[0][words], tables[1][contexts])
    return np.logaddexp(0, -scores * signs).sum(1).mean()


def _sequences(rng, width):
    parameters = [dense(rng, 32, 4 * width), normal(rng, width, 4 * width, scale=width**-0.5)]
    return [*parameters, dense(rng, width, 10)], normal(rng, 50, 32, 32), labels(rng, 10, 32)


@step(_sequences, 4, 128)
def recurrent(lib, parameters, x, y):
    """An LSTM reads 50 steps, and its last state is classified."""
    np, ((w, b), u, (out, bias)) = lib.np, parameters

    def advance(t, state):
        h, c = state
        i, f, g, o = np.split(x[t] @ w + h @ u + b, 4, 1)
        c = lib.sigmoid(f) * c + lib.sigmoid(i) * np.tanh(g)
        return lib.sigmoid(o) * np.tanh(c), c

    start = np.zeros((x.shape[1], len(u)), "float32")
    return cross_entropy(lib, lib.fori_loop(0, len(x), advance, (start, start))[0] @ out + bias, y)


def _blurred(rng, n):
    kernel = rng.random((7, 7), "float32")
    return [rng.random((n, n), "float32")], kernel / kernel.sum(), rng.random((n, n), "float32")


@step(_blurred, 12, 1024)
def deblurring(lib, parameters, kernel, seen):
    """The image whose blur is nearest to what was seen, with a penalty on its total variation."""
    np, (image,) = lib.np, parameters
    blurred = lib.blur(image, kernel)
    across, down = image[:-1, 1:] - image[:-1, :-1], image[1:, :-1] - image[:-1, :-1]
    variation = np.sqrt(across * across + down * down + 1e-4).mean()
    return ((blurred - seen) ** 2).mean() + 0.05 * variation
