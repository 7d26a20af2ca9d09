"""Linear algebra, written with loops and slices."""

import numpy as np

from benchmarks.programs.catalog import definite, program


@program(lambda rng, n: [definite(rng, n)], 30, 600)
def cholesky(a):
    n = a.shape[0]
    for i in range(n):
        for j in range(i):
            a[i, j] -= np.dot(a[i, :j], a[j, :j])
            a[i, j] /= a[j, j]
        a[i, i] = np.sqrt(a[i, i] - np.dot(a[i, :i], a[i, :i]))


@program(lambda rng, n: [rng.random((n, n))], 30, 500)
def lu_with_pivots(a):
    n = len(a)
    order = np.arange(n)
    for k in range(n - 1):
        p = k + np.argmax(np.abs(a[k:, k]))
        if p != k:
            row = a[k].copy()
            a[k] = a[p]
            a[p] = row
            order[k], order[p] = order[p], order[k]
        a[k + 1 :, k] /= a[k, k]
        a[k + 1 :, k + 1 :] -= np.outer(a[k + 1 :, k], a[k, k + 1 :])
    return order


@program(lambda rng, n: [definite(rng, n), rng.random(n)], 30, 2000)
def forward_substitution(lower, b):
    x = np.empty_like(b)
    for i in range(len(b)):
        x[i] = (b[i] - lower[i, :i] @ x[:i]) / lower[i, i]
    return x


@program(lambda rng, n: [1.5, rng.random((n, n)), rng.random((n, n + 20))], 20, 250)
def triangular_product(alpha, a, b):
    for i in range(b.shape[0]):
        for j in range(b.shape[1]):
            b[i, j] += np.sum(a[i + 1 :, i] * b[i + 1 :, j])
    b *= alpha


@program(lambda rng, n: [rng.random((n + 40, n))], 20, 240)
def gram_schmidt(a):
    q, r = np.zeros_like(a), np.zeros((a.shape[1], a.shape[1]))
    for k in range(a.shape[1]):
        r[k, k] = np.sqrt(np.dot(a[:, k], a[:, k]))
        q[:, k] = a[:, k] / r[k, k]
        for j in range(k + 1, a.shape[1]):
            r[k, j] = np.dot(q[:, k], a[:, j])
            a[:, j] -= q[:, k] * r[k, j]
    return q, r


@program(lambda rng, n: [rng.random(n), rng.random(n) + 3, rng.random(n), rng.random(n)], 40, 10**6)
def thomas(below, diagonal, above, d):
    n = len(d)
    c, x = np.zeros(n), np.zeros(n)
    c[0], x[0] = above[0] / diagonal[0], d[0] / diagonal[0]
    for i in range(1, n):
        pivot = diagonal[i] - below[i] * c[i - 1]
        c[i] = above[i] / pivot
        x[i] = (d[i] - below[i] * x[i - 1]) / pivot
    for i in range(n - 2, -1, -1):
        x[i] -= c[i] * x[i + 1]
    return x


def _sparse(rng, n):
    lengths = rng.integers(1, 16, n)
    lengths[:: max(n // 10, 1)] = min(n, 1000)
    starts = np.concatenate([[0], np.cumsum(lengths)])
    return [starts, rng.integers(n, size=starts[-1]), rng.random(starts[-1]), rng.random(n)]


@program(_sparse, 40, 200_000)
def csr_product(starts, columns, values, x):
    y = np.empty(starts.size - 1)
    for i in range(starts.size - 1):
        first, last = starts[i], starts[i + 1]
        y[i] = values[first:last] @ x[columns[first:last]]
    return y


@program(lambda rng, n: [definite(rng, n) - 1.8 * n * np.eye(n), rng.random(n)], 30, 1000)
def conjugate_gradients(a, b):
    x = np.zeros_like(b)
    r = b - a @ x
    p, error = r.copy(), r @ r
    for _ in range(len(b)):
        ap = a @ p
        alpha = error / (p @ ap)
        x += alpha * p
        r -= alpha * ap
        new_error = r @ r
        if np.sqrt(new_error) < 1e-10:
            break
        p = r + new_error / error * p
        error = new_error
    return x
