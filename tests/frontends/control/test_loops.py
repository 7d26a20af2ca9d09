"""Python's own loops and branches."""

import dataclasses
import functools
import itertools
import math

import numpy as np
import pytest

from benchmarks.programs import PROGRAMS
from tests.frontends.control.cases import A, B, K, X, Y, assert_agrees, recorder

CASES, case = recorder()
TABLE = np.linspace(0, 1, 20)
PRIMES = [2, 3, 5, 7, 11]


@case(X, loops=1)
def early_return(x):
    for i in range(len(x)):
        if x[i] > 1:
            return i, x[i]
    return -1, x[0]


@case(A, loops=2)
def return_from_a_nest(a):
    for i in range(20):
        for j in range(20):
            if a[i, j] > 2:
                return i * 20 + j
    return -1


@case(X, loops=1)
def break_continue_and_else(x):
    total = 0
    for i, v in enumerate(x, 3):
        if v < 0:
            continue
        if total > 5:
            break
        total += v * i
    else:
        total = -1.0
    return total, i


@case(X, loops=1)
def assigned_in_some_trips(x):
    for i in range(40):
        if x[i] > 1:
            last = i
    return last


@case(X, loops=1)
def first_trip_differs(x):
    best = None
    for v in x:
        if best is None or v > best:
            best = v
    return best


@case(A, loops=1)
def total_starts_as_a_number(a):
    total = 0
    for row in a:
        total = total + row
    return total


@case(K.astype("uint8") + 200, loops=1)
def total_wraps(k):
    total = 0
    for v in k:
        total += v
    return total


@case(27, loops=1)
def collatz(n):
    steps = 0
    while n != 1:
        n = 3 * n + 1 if n % 2 else n // 2
        steps += 1
    return steps


@case(np.sort(X), 0.3, loops=1)
def bisect(x, wanted):
    low, high = 0, len(x)
    while low < high:
        middle = (low + high) // 2
        if x[middle] < wanted:
            low = middle + 1
        else:
            high = middle
    return low


@case(X, loops=2)
def insertion_sort(x):
    for i in range(1, len(x)):
        key, j = x[i], i - 1
        while j >= 0 and x[j] > key:
            x[j + 1] = x[j]
            j -= 1
        x[j + 1] = key


@case(X, loops=2)
def bubble_sort(x):
    swapped = True
    while swapped:
        swapped = False
        for i in range(len(x) - 1):
            if x[i] > x[i + 1]:
                x[i], x[i + 1] = x[i + 1], x[i]
                swapped = True


@case(X, loops=1)
def newton(x):
    root = abs(x) + 1
    while True:
        step = (root * root - abs(x)) / (2 * root)
        root -= step
        if np.abs(step).max() < 1e-12:
            return root


@case(A, B, 21, loops=1)
def buffers_trade_places(u, v, steps):
    for _ in range(steps):
        v[1:-1] = 0.5 * (u[2:] + u[:-2])
        u, v = v, u
    return u.sum()


@case(X, loops=1)
def three_levels_in_time(x):
    old, now, new = x.copy(), x * 0.9, np.zeros_like(x)
    for _ in range(50):
        new[1:-1] = 2 * now[1:-1] - old[1:-1] + 0.1 * np.diff(now, 2)
        old, now, new = now, new, old
    return now, old


@case(X, loops=1)
def overlapping_writes(x):
    for i in range(1, 30):
        x[i:] += x[:-i] * 0.1
        x[: i + 1] = x[i::-1]


@case(A, loops=1)
def view_outlives_the_loop(a):
    row = a[3]
    for i in range(20):
        a[i] += row
    return row


@case(A, loops=1)
def rows_are_views(a):
    for row in a:
        row -= row.mean()


@case(A @ A.T + 20 * np.eye(20), loops=3)
def sums_of_generators(a):
    n = len(a)
    lower = np.zeros((n, n))
    for i in range(n):
        for j in range(i + 1):
            rest = a[i, j] - sum(lower[i, k] * lower[j, k] for k in range(j))
            lower[i, j] = math.sqrt(rest) if i == j else rest / lower[j, j]
    return lower


@case(X, Y, loops=4)
def other_folds(x, y):
    return (
        max(abs(a - b) for a, b in zip(x, y, strict=True)),
        any(v > 1 for v in x),
        all(x[i] < 9 for i in reversed(range(40))),
        sum([v for v in x if v > 0]),
    )


@case(A, loops=2)
def products_of_ranges(a):
    for i, j in itertools.product(range(1, 20), range(0, 20, 3)):
        a[i, j] += a[i - 1, j]
    for i, j in np.ndindex(a.shape):
        a[i, j] -= i * j


@case(X, 3, 33, 4, loops=2)
def traced_steps(x, start, stop, step):
    for i in range(start, stop, step):
        x[i] += i
    for i in range(stop, start, -step):
        x[i] *= 2


@case(X, 0, loops=1)
def no_trips(x, n):
    y = x
    for _ in range(n):
        y = y * 2
    return y


@case(X, loops=1)
def scalar_functions(x):
    out = np.empty((40, 6))
    for i in range(40):
        t = i * 0.1
        out[i] = [
            math.sin(t),
            min(x[i], t, 1),
            round(x[i] * 9),
            int(x[i] * 3),
            math.floor(x[i]),
            float(i) / 3,
        ]
        out[i, 0] += math.hypot(x[i], 2) + math.log(t + 1, 2) + np.float32(i) + max(i - 5, 0)
    return out


@case(K, loops=1)
def tables_by_traced_indices(k):
    total = 0.0
    for i in range(40):
        total += TABLE[k[i]] * PRIMES[i % 5] + TABLE[i // 2]
    return total


@case(A, loops=2)
def neighbours_within_bounds(a):
    out = np.zeros_like(a)
    for i in range(20):
        for j in range(20):
            for di, dj in [(-1, 0), (1, 0), (0, 1)]:
                if 0 <= i + di < 20 and 0 <= j + dj < 20 and not a[i, j] < 0:
                    out[i, j] += a[i + di, j + dj]
    return out


@case(A, loops=2)
def clamped_windows(a):
    out = np.empty((20, 20))
    for i in range(20):
        for j in range(20):
            out[i, j] = a[max(i - 2, 0) : i + 3, max(0, j - 2) : min(j + 3, 20)].mean()
    return out


@case(X, loops=1)
def reversed_prefixes(r):
    y = np.empty_like(r)
    y[0] = -r[0]
    for k in range(1, 20):
        alpha = -(r[k] + np.dot(np.flip(r[:k]), y[:k])) / 9
        y[:k] += alpha * np.flip(y[:k])
        y[k] = alpha
    return y[:20]


@case(A, loops=1)
def householder(a):
    for k in range(19):
        v = a[k:, k].copy()
        v[0] += np.sign(v[0]) * np.linalg.norm(v)
        v /= np.linalg.norm(v)
        a[k:, k:] -= 2 * v[:, None] @ (v[None] @ a[k:, k:])


@case(A, X[:20], loops=2)
def elimination(a, b):
    n = len(b)
    both = np.hstack([a, b.reshape(-1, 1)])
    for k in range(n):
        p = k + int(np.abs(both[k:, k]).argmax())
        if both[p, k] == 0:
            raise ValueError(f"singular at {k}")
        both[[k, p]] = both[[p, k]]
        both[k + 1 :] -= both[k + 1 :, k, None] / both[k, k] * both[k]
    x = np.zeros(n)
    for k in range(n)[::-1]:
        x[k] = (both[k, -1] - both[k, k + 1 : n].dot(x[k + 1 :])) / both[k, k]
    return x


@case(A, loops=1)
def triangles_of_a_covariance(a):
    out = np.zeros((20, 20))
    for i in range(20):
        out[i:, i] = out[i, i:] = a[:, i] @ a[:, i:] / 19.0
    return out


@case(X, loops=1)
def reductions_of_prefixes(x):
    out = np.zeros((40, 7))
    for i in range(1, 40):
        part = x[:i]
        out[i] = (
            part.max(),
            part.std(),
            part.argmin(),
            np.cumsum(part)[-1],
            len(part),
            np.median(part),
            (part * np.arange(i)).sum(),
        )
    return out


@case({"u": X, "history": [Y, 0.0]}, loops=1)
def state_in_containers(state):
    for _ in range(30):
        state["u"] = np.tanh(state["u"] + state["history"][0])
        state["history"][1] += state["u"].sum()


@dataclasses.dataclass
class Particle:
    position: np.ndarray
    speed: np.ndarray

    @property
    def force(self):
        return -self.position

    def step(self, dt):
        self.speed += dt * self.force
        self.position = self.position + dt * self.speed


@case(X, loops=1)
def state_in_an_object(x):
    particle = Particle(x, np.zeros(40))
    for _ in range(100):
        particle.step(0.01)
    return particle.position, particle.speed


def runge_kutta(f, y, dt, steps):
    path = np.zeros((steps, *y.shape))
    for n in range(steps):
        a = f(y)
        y = y + dt * f(y + dt / 2 * a)
        path[n] = y
    return path


@case(X[:3], loops=1)
def callees_are_converted(start):
    def lorenz(sigma, state):
        x, y, z = state
        return np.array([sigma * (y - x), x * (28 - z) - y, x * y - 8 / 3 * z])

    return runge_kutta(functools.partial(lorenz, 10), start, 0.01, 200)


@case(X, loops=0)
def short_loops_unroll(x):
    for i in range(3):
        for j in range(4):
            x = x * 0.5 + i * j
    return x


@case(X, loops=0)
def appending_unrolls(x):
    parts = []
    for i in range(20):
        parts.append(x[i] * 2)
    return np.stack(parts)


@case(X, loops=0)
def growing_unrolls(x):
    for _ in range(18):
        x = np.concatenate([x, x[:1]])
    return x


@case([*A], loops=0)
def lists_of_arrays_unroll(rows):
    total = rows[0]
    for i in range(1, 20):
        total = total * 0.5 + rows[i]
    return total


@case(X, loops=0)
def a_counter_that_python_needs(x):
    count = 0
    for _ in range(20):
        x, count = x * 1.1, count + 1
    return x, "x" * count


@case(X, loops=0)
def ints_beyond_64_bits(x):
    total, factorial = x * 0, 1
    for n in range(1, 30):
        factorial *= n
        total += x**n / factorial
    return total


@case(X, loops=0)
def handlers_see_errors(x):
    for i in range(20):
        try:
            x = x + 1 / (i % 5)
        except ZeroDivisionError:
            x = x * 2
    return x


@case(X, loops=0)
def iterators_are_advanced_in_each_trip(x):
    numbers = iter(range(100))
    for _ in range(20):
        x = x * 0.9 + next(numbers)
    return x


@case(X, loops=0)
def enclosing_names_are_assigned(x):
    def step():
        nonlocal x
        x = x * 0.9 + 1

    for _ in range(20):
        step()
    return x


@case(X, loops=0)
def constants_stay_numpys(x):
    matrix = np.eye(40)
    for i in range(40):
        for j in range(i):
            matrix[i, j] = 1 / (i + j + 1)
    return np.linalg.inv(matrix) @ x


@case(X, loops=0)
def a_break_among_python_objects(x):
    for function in np.sin, np.exp, np.square, np.exp, np.cos:
        x = function(x)
        if x.max() > 3:
            break
    return x


@case(X, loops=1)
def a_wrapping_hash(x):
    state = 1
    for i in range(2000):
        state = (state * 6364136223846793005 + 1442695040888963407) % 2**31
        x[i % 40] += state % 10


@case(A, loops=1)
def changes_under_a_branch(a):
    for i in range(20):
        if a[i, 0] > 0:
            a[i] *= 2
        elif i % 3 == 0 or a[i, 1] > 1:
            a[:, i] = 0
        else:
            a += 0.01


@case(X, loops=0)
def branches_on_whole_arrays(x):
    assert x.ndim == 1 and x.max() < 100
    y = -x if x.sum() > 0 else x * 2
    return (y.min() > 0 and y[0]) or y[1], y


@case(K, loops=3)
def breadth_first(k):
    distance, queue = np.full(20, -1), np.zeros(20, int)
    head, tail, distance[0] = 0, 1, 0
    while head < tail:
        node, head = queue[head], head + 1
        for other in k[2 * node : 2 * node + 2]:
            if distance[other] < 0:
                distance[other], queue[tail] = distance[node] + 1, other
                tail += 1
    reached = 0
    while reached < 20 and distance[reached] >= 0:
        reached += 1
    return distance, queue[:tail], reached


@case(200, loops=1)
def sieve(n):
    is_prime = np.ones(200, bool)
    is_prime[:2] = False
    for p in range(2, int(n**0.5) + 1):
        if is_prime[p]:
            is_prime[p * p :: p] = False
    return np.flatnonzero(is_prime)


@case(K + 1, X**2, 30, loops=1)
def knapsack(weights, values, capacity):
    best = np.zeros(capacity + 1)
    for weight, value in zip(weights, values, strict=False):
        best[weight:] = np.maximum(best[weight:], best[:-weight] + value)
    return best


@case(A, loops=1)
def shifts_by_the_index(a):
    total = np.zeros((20, 20))
    for i in range(20):
        total += np.roll(a, i, axis=1) * np.eye(20, k=i)
    return total


@pytest.mark.parametrize("name", CASES)
def test_a_function_does_what_it_does_in_python(name):
    assert_agrees(*CASES[name])


@pytest.mark.parametrize("name", PROGRAMS)
def test_the_benchmarks_programs(name):
    function, arguments, small, _ = PROGRAMS[name]
    assert_agrees(function, arguments(np.random.default_rng(0), small))
