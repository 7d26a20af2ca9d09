"""Stencils, sweeps and flows on grids."""

import numpy as np

from benchmarks.programs.catalog import program


@program(lambda rng, n: [100, rng.random((n, n)), rng.random((n, n))], 20, 400)
def jacobi(steps, a, b):
    for _ in range(steps):
        b[1:-1, 1:-1] = 0.2 * (
            a[1:-1, 1:-1] + a[1:-1, :-2] + a[1:-1, 2:] + a[2:, 1:-1] + a[:-2, 1:-1]
        )
        a[1:-1, 1:-1] = 0.2 * (
            b[1:-1, 1:-1] + b[1:-1, :-2] + b[1:-1, 2:] + b[2:, 1:-1] + b[:-2, 1:-1]
        )


@program(lambda rng, n: [20, rng.random((n, n)), rng.random((n, n))], 20, 400)
def gauss_seidel(sweeps, u, f):
    n, m = u.shape
    for _ in range(sweeps):
        for i in range(1, n - 1):
            for j in range(1, m - 1):
                u[i, j] = 0.25 * (u[i - 1, j] + u[i + 1, j] + u[i, j - 1] + u[i, j + 1] - f[i, j])


@program(lambda rng, n: [20, rng.random((n, n))], 20, 250)
def alternating_directions(steps, u):
    n, r = u.shape[0], 0.4
    v, p, q = np.zeros_like(u), np.zeros_like(u), np.zeros_like(u)
    for _ in range(steps):
        for j in range(1, n - 1):
            pivot = 1 + 2 * r - r * p[1:-1, j - 1]
            p[1:-1, j] = r / pivot
            right = r * u[j, :-2] + (1 - 2 * r) * u[j, 1:-1] + r * u[j, 2:]
            q[1:-1, j] = (right + r * q[1:-1, j - 1]) / pivot
        for j in range(n - 2, 0, -1):
            v[j, 1:-1] = p[1:-1, j] * v[j + 1, 1:-1] + q[1:-1, j]
        for j in range(1, n - 1):
            pivot = 1 + 2 * r - r * p[1:-1, j - 1]
            p[1:-1, j] = r / pivot
            right = r * v[:-2, j] + (1 - 2 * r) * v[1:-1, j] + r * v[2:, j]
            q[1:-1, j] = (right + r * q[1:-1, j - 1]) / pivot
        for j in range(n - 2, 0, -1):
            u[1:-1, j] = p[1:-1, j] * u[1:-1, j + 1] + q[1:-1, j]


def relax_pressure(p, b, h, sweeps):
    for _ in range(sweeps):
        old = p.copy()
        p[1:-1, 1:-1] = (
            old[1:-1, 2:] + old[1:-1, :-2] + old[2:, 1:-1] + old[:-2, 1:-1] - h**2 * b[1:-1, 1:-1]
        ) / 4
        p[:, -1] = p[:, -2]
        p[0, :] = p[1, :]
        p[:, 0] = p[:, 1]
        p[-1, :] = 0


def transport(w, u, v, h, nu):
    centre = w[1:-1, 1:-1]
    carried = u[1:-1, 1:-1] * (centre - w[1:-1, :-2]) + v[1:-1, 1:-1] * (centre - w[:-2, 1:-1])
    spread = w[1:-1, 2:] + w[1:-1, :-2] + w[2:, 1:-1] + w[:-2, 1:-1] - 4 * centre
    return nu * spread / h**2 - carried / h


@program(lambda rng, n: [*np.zeros((3, n, n)), 2 / (n - 1), 5e-4, 0.1, 30], 20, 61)
def cavity(u, v, p, h, dt, nu, sweeps):
    b, change, steps = np.zeros_like(p), 1.0, 0
    while change > 2e-3:
        un, vn = u.copy(), v.copy()
        ux, vy = (u[1:-1, 2:] - u[1:-1, :-2]) / (2 * h), (v[2:, 1:-1] - v[:-2, 1:-1]) / (2 * h)
        uy, vx = (u[2:, 1:-1] - u[:-2, 1:-1]) / (2 * h), (v[1:-1, 2:] - v[1:-1, :-2]) / (2 * h)
        b[1:-1, 1:-1] = (ux + vy) / dt - ux**2 - 2 * uy * vx - vy**2
        relax_pressure(p, b, h, sweeps)
        u[1:-1, 1:-1] += dt * (
            transport(un, un, vn, h, nu) - (p[1:-1, 2:] - p[1:-1, :-2]) / (2 * h)
        )
        v[1:-1, 1:-1] += dt * (
            transport(vn, un, vn, h, nu) - (p[2:, 1:-1] - p[:-2, 1:-1]) / (2 * h)
        )
        u[-1, :] = 1
        change = np.sum(np.abs(u - un)) / np.sum(np.abs(u))
        steps += 1
    return steps


@program(lambda rng, n: [rng.random((n, n + n // 2), "f4"), 0.25], 20, 1000)
def recursive_blur(image, alpha):
    out = np.empty_like(image)
    out[:, 0] = image[:, 0]
    for j in range(1, image.shape[1]):
        out[:, j] = np.float32(alpha) * image[:, j] + np.float32(1 - alpha) * out[:, j - 1]
    for i in range(1, image.shape[0]):
        out[i, :] = np.float32(alpha) * out[i, :] + np.float32(1 - alpha) * out[i - 1, :]
    for i in range(image.shape[0] - 2, -1, -1):
        out[i, :] = np.float32(alpha) * out[i, :] + np.float32(1 - alpha) * out[i + 1, :]
    return out


@program(lambda rng, n: [rng.random((8, n, n, 8), "f4"), rng.random((3, 3, 8, 16), "f4")], 20, 48)
def convolution_layer(images, weights):
    k = weights.shape[0]
    rows, columns = images.shape[1] - k + 1, images.shape[2] - k + 1
    out = np.empty((images.shape[0], rows, columns, weights.shape[3]), np.float32)
    for i in range(rows):
        for j in range(columns):
            window = np.expand_dims(images[:, i : i + k, j : j + k, :], 4)
            out[:, i, j, :] = (window * weights).sum(axis=1).sum(axis=1).sum(axis=1)
    return out
