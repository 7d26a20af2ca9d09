"""Work that runs across the grain of a matrix, for `python -m benchmarks.graphs --directions`.

These are reductions down columns, scans along rows, and products of an array with itself.
"""

import numpy


def log_sum_exp(np, x):
    peak = x.max(axis=0)
    return peak + np.log(np.exp(x - peak).sum(axis=0))


def softmax(np, x):
    powers = np.exp(x - x.max(axis=0))
    return powers / powers.sum(axis=0)


def variance(np, x):
    return x.var(axis=0)


def argmax(np, x):
    return x.argmax(axis=0).astype("float32")


def cumsum(np, x):
    return x.cumsum(axis=1)


def running_maximum(np, x):
    return np.maximum.accumulate(x, axis=1)


def integral_image(np, x):
    return x.cumsum(axis=1).cumsum(axis=0)


def product(np, a, b):
    return a @ b


def square(np, a):
    return a @ a


def gram(np, a):
    return a.T @ a


_IMAGE, _TALL, _NARROW, _WIDE = (1536, 2560), (20_000, 200), (300_000, 10), (32, 100_000)
_SQUARE = 1500, 1500
_CASES = [
    *((each, x) for each in (log_sum_exp, softmax) for x in (_IMAGE, _TALL, _NARROW, _WIDE)),
    *((each, _TALL) for each in (variance, argmax)),
    *((each, _IMAGE) for each in (cumsum, running_maximum, integral_image)),
    *((each, _SQUARE) for each in (product, square, gram)),
]
_SHAPES = {f"{each.__name__}_{x[0]}x{x[1]}": (each, x) for each, x in _CASES}
FUNCTIONS = {name: function for name, (function, _) in _SHAPES.items()}


def arguments(name):
    function, shape = _SHAPES[name]
    count = 2 if function is product else 1
    return [*numpy.random.default_rng(0).standard_normal((count, *shape), "float32")]
