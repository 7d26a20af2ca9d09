"""Graphs, tables, signals and particles."""

import numpy as np

from benchmarks.programs.catalog import program


@program(lambda rng, n: [rng.integers(1, 1000, (n, n), "i4")], 30, 400)
def floyd_warshall(paths):
    for k in range(paths.shape[0]):
        paths[:] = np.minimum(paths, paths[:, k : k + 1] + paths[k : k + 1, :])


@program(
    lambda rng, n: [rng.integers(4, size=n, dtype="u1"), rng.integers(4, size=n, dtype="u1")],
    30,
    1500,
)
def edit_distance(a, b):
    table = np.zeros((len(a) + 1, len(b) + 1), np.int32)
    table[:, 0], table[0, :] = np.arange(len(a) + 1), np.arange(len(b) + 1)
    for i in range(1, len(a) + 1):
        for j in range(1, len(b) + 1):
            cost = 0 if a[i - 1] == b[j - 1] else 1
            table[i, j] = min(table[i - 1, j] + 1, table[i, j - 1] + 1, table[i - 1, j - 1] + cost)
    return table[-1, -1]


@program(lambda rng, n: [rng.integers(256, size=n, dtype="u1")], 100, 500_000)
def checksum(data):
    crc = 0xFFFF
    for byte in data:
        crc ^= int(byte)
        for _ in range(8):
            if crc & 1:
                crc = (crc >> 1) ^ 0x8408
            else:
                crc >>= 1
    return ~crc & 0xFFFF


@program(
    lambda rng, n: [np.array([0.2, 0.4, 0.2]), np.array([1, -0.4, 0.2]), rng.random(n)], 50, 10**6
)
def biquad(b, a, x):
    y = np.zeros_like(x)
    for n in range(2, len(x)):
        y[n] = b[0] * x[n] + b[1] * x[n - 1] + b[2] * x[n - 2] - a[1] * y[n - 1] - a[2] * y[n - 2]
    return y


def accelerations(positions, masses):
    x, y, z = positions[:, 0:1], positions[:, 1:2], positions[:, 2:3]
    dx, dy, dz = x.T - x, y.T - y, z.T - z
    pull = (dx**2 + dy**2 + dz**2 + 0.01) ** -1.5
    return np.hstack(((dx * pull) @ masses, (dy * pull) @ masses, (dz * pull) @ masses))


@program(
    lambda rng, n: [rng.random((n, 3)), np.zeros((n, 3)), rng.random((n, 1)) / n, 20, 0.01], 20, 300
)
def n_bodies(positions, velocities, masses, steps, dt):
    energies = np.empty(steps)
    pull = accelerations(positions, masses)
    for step in range(steps):
        velocities += pull * dt / 2
        positions += velocities * dt
        pull = accelerations(positions, masses)
        velocities += pull * dt / 2
        energies[step] = 0.5 * np.sum(masses * velocities**2)
    return energies


@program(lambda rng, n: [points := rng.random((n, 8)), points[:10].copy(), 20], 200, 20_000)
def k_means(points, centres, rounds):
    labels = np.zeros(len(points), np.int64)
    for _ in range(rounds):
        distances = ((np.expand_dims(points, 1) - centres) ** 2).sum(axis=2)
        labels = np.argmin(distances, axis=1)
        for k in range(len(centres)):
            members = points[labels == k]
            if len(members) > 0:
                centres[k] = members.sum(axis=0) / len(members)
    return labels
