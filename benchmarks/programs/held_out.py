"""A third of the list, which was written only after the compiler's rules were done."""

import math

import numpy as np

from benchmarks.programs.catalog import definite, program


@program(lambda rng, n: [definite(rng, n)], 20, 300)
def gauss_jordan(a):
    n = a.shape[0]
    inverse = np.eye(n)
    for column in range(n):
        scale = a[column, column]
        a[column] /= scale
        inverse[column] /= scale
        for row in range(n):
            if row != column:
                factor = a[row, column]
                a[row] -= factor * a[column]
                inverse[row] -= factor * inverse[column]
    return inverse


@program(lambda rng, n: [definite(rng, n) - 2 * n * np.eye(n)], 18, 80)
def jacobi_eigenvalues(a):
    n = len(a)
    while np.sum(np.triu(a, 1) ** 2) > 1e-18:
        for p in range(n - 1):
            for q in range(p + 1, n):
                if abs(a[p, q]) < 1e-14:
                    continue
                angle = 0.5 * math.atan(2 * a[p, q] / (a[q, q] - a[p, p]))
                c, s = math.cos(angle), math.sin(angle)
                first, second = a[p].copy(), a[q].copy()
                a[p], a[q] = c * first - s * second, s * first + c * second
                first, second = a[:, p].copy(), a[:, q].copy()
                a[:, p], a[:, q] = c * first - s * second, s * first + c * second
    return np.sort(np.diag(a))


@program(lambda rng, n: [*rng.random((3, n, n + 40)), rng.random(100)], 20, 300)
def maxwell(ex, ey, hz, source):
    for t in range(len(source)):
        ey[0, :] = source[t]
        ey[1:, :] -= 0.5 * (hz[1:, :] - hz[:-1, :])
        ex[:, 1:] -= 0.5 * (hz[:, 1:] - hz[:, :-1])
        hz[:-1, :-1] -= 0.7 * (ex[:-1, 1:] - ex[:-1, :-1] + ey[1:, :-1] - ey[:-1, :-1])


@program(lambda rng, n: [rng.random((n, n)), 1e-4], 20, 200)
def red_black(u, tolerance):
    n, sweeps = u.shape[0], 0
    while True:
        largest = 0.0
        for colour in range(2):
            for i in range(1, n - 1):
                for j in range(1 + (i + colour) % 2, n - 1, 2):
                    step = 0.25 * (u[i - 1, j] + u[i + 1, j] + u[i, j - 1] + u[i, j + 1]) - u[i, j]
                    u[i, j] += 1.9 * step
                    largest = max(largest, abs(step))
        sweeps += 1
        if largest < tolerance:
            return sweeps


@program(lambda rng, n: [rng.random((n, n)) + 0.01, 3], 30, 2000)
def dijkstra(weights, source):
    n = len(weights)
    distance, is_done = np.full(n, np.inf), np.zeros(n, np.bool_)
    distance[source] = 0
    for _ in range(n):
        nearest = np.argmin(np.where(is_done, np.inf, distance))
        is_done[nearest] = True
        distance = np.minimum(distance, distance[nearest] + weights[nearest])
    return distance


@program(
    lambda rng, n: [-rng.random((40, 40)), -rng.random((40, 9)), rng.integers(9, size=n)], 30, 5000
)
def viterbi(moves, emissions, seen):
    steps, states = len(seen), len(moves)
    score, came_from = emissions[:, seen[0]].copy(), np.zeros((steps, states), np.int64)
    for t in range(1, steps):
        new = np.empty(states)
        for state in range(states):
            options = score + moves[:, state]
            came_from[t, state] = np.argmax(options)
            new[state] = options[came_from[t, state]] + emissions[state, seen[t]]
        score = new
    path = np.empty(steps, np.int64)
    path[-1] = np.argmax(score)
    for t in range(steps - 1, 0, -1):
        path[t - 1] = came_from[t, path[t]]
    return path


@program(lambda rng, n: [rng.random(n), rng.random(n + 9), 60], 70, 3000)
def time_warping(a, b, window):
    cost = np.full((len(a) + 1, len(b) + 1), np.inf)
    cost[0, 0] = 0
    for i in range(1, len(a) + 1):
        for j in range(max(1, i - window), min(len(b), i + window) + 1):
            best = min(cost[i - 1, j], cost[i, j - 1], cost[i - 1, j - 1])
            cost[i, j] = (a[i - 1] - b[j - 1]) ** 2 + best
    return cost[-1, -1]


@program(
    lambda rng, n: [
        rng.choice([-1, 1], (64, 64)),
        rng.integers(64, size=(n, 2)),
        rng.random(n),
        0.4,
    ],
    99,
    10**6,
)
def ising(spins, sites, draws, beta):
    n, flips = len(spins), 0
    for step in range(len(draws)):
        i, j = sites[step, 0], sites[step, 1]
        around = spins[i - 1, j] + spins[(i + 1) % n, j] + spins[i, j - 1] + spins[i, (j + 1) % n]
        change = 2 * spins[i, j] * around
        if change <= 0 or draws[step] < np.exp(-beta * change):
            spins[i, j] = -spins[i, j]
            flips += 1
    return flips


@program(
    lambda rng, n: [rng.standard_normal((n, 30)), rng.integers(2, size=n) * 1.0, 5, 32], 320, 16_000
)
def logistic_descent(x, labels, epochs, batch):
    w, losses = np.zeros(x.shape[1]), np.zeros(epochs)
    for epoch in range(epochs):
        for start in range(0, len(x), batch):
            rows, wanted = x[start : start + batch], labels[start : start + batch]
            p = 1 / (1 + np.exp(-(rows @ w)))
            w -= 0.05 * (rows.T @ (p - wanted)) / len(rows)
            losses[epoch] -= np.sum(wanted * np.log(p) + (1 - wanted) * np.log(1 - p))
    return w, losses


@program(lambda rng, n: [100.0, 105.0, 0.03, 0.25, n], 30, 3000)
def american_option(spot, strike, rate, volatility, steps):
    up = math.exp(volatility * math.sqrt(1 / steps))
    growth = math.exp(rate / steps)
    p = (growth - 1 / up) / (up - 1 / up)
    prices = spot * up ** (2.0 * np.arange(steps + 1) - steps)
    values = np.maximum(strike - prices, 0.0)
    for level in range(steps, 0, -1):
        prices[:level] *= up
        kept = (p * values[1 : level + 1] + (1 - p) * values[:level]) / growth
        values[:level] = np.maximum(kept, strike - prices[:level])
    return values[0]
