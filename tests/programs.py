"""Small computations that between them use every kind of node and stage."""

import numpy as np

import tensorsched as ts
from tensorsched.language.tensor import computation_of


def matmul(n=6, dtype="float32", name="C", constant=False, scale=1.5):
    a, k = ts.placeholder((n, n), dtype, name=name + "a"), ts.reduce_axis(n, name=name + "k")
    b = ts.constant(np.ones((n, n), dtype)) if constant else ts.placeholder((n, n), dtype)
    c = ts.compute((n, n), lambda i, j: ts.sum(a[i, k] * b[k, j], axis=k) * scale, name=name)
    return computation_of([a] if constant else [a, b], c)


def convolution():
    x, w, r = ts.placeholder(9), ts.constant(np.ones(3, "float32")), ts.reduce_axis(3)

    def element(i):
        at = 2 * i + r - 1
        return ts.sum(ts.where((at >= 0) & (at < 9), x[at], 0) * w[r], axis=r)

    return computation_of([x], ts.compute(5, element, name='"odd"\n名'))


def softmax_and_position():
    x, k = ts.placeholder((3, 5), "float16"), ts.reduce_axis(5)
    top = ts.compute(3, lambda i: ts.max(x[i, k], axis=k))
    e = ts.compute((3, 5), lambda i, j: ts.exp(x[i, j] - top[i]))
    y = ts.compute((3, 5), lambda i, j: e[i, j] / ts.sum(e[i, k], axis=k))
    return computation_of([x], [y, ts.compute(3, lambda i: ts.argmax(x[i, k], axis=k)), x])


def gather():
    x, rows = ts.placeholder((4, 1)), ts.constant(np.array([3, -1, 0], "int32"))
    return computation_of([x], ts.compute(3, lambda i: x[rows[i], rows[i] * 0]))


def recurrence():
    x = ts.placeholder((2, 7), "int32")
    init = lambda i: (x[i, 0], 1)  # noqa: E731
    both = ts.scan((2, 7), lambda p, i, t: (p[1] + x[i, t], p[0] ^ 5), axis=1, init=init)
    return computation_of([x], list(both))


def literals():
    x, unused = ts.placeholder(12, "float64"), ts.placeholder((), "bool")

    def element(i):
        special = ts.where(x[i] < 0, float("nan"), ts.where(i % 5 == 1, -0.0, float("-inf")))
        index = ts.minimum(i * i // 7, 11 - abs(i - 4) % 3)
        return special, x[index].astype("uint64") | (2**64 - 1), (x[i] > 1) ^ True

    return computation_of([unused, x], list(ts.compute(12, element)))


def guarded_reductions():
    x, k = ts.placeholder((4, 3)), ts.reduce_axis(3)
    kept = ts.compute(4, lambda i: ts.where(i > 0, ts.sum(x[i - 1, k], axis=k), 0))
    hoisted = ts.compute(
        (4, 3), lambda i, j: ts.where(i < 3, ts.sum(x[i + 1, k], axis=k), 0) + x[i, j]
    )
    return computation_of([x], [kept, hoisted])


PROGRAMS = [
    *(matmul, convolution, softmax_and_position, gather, recurrence, literals),
    *(guarded_reductions, lambda: matmul(0), lambda: matmul(1, "int8", scale=2)),
]
