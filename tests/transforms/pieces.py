"""What the random programs call. Each works on NumPy's arrays, and the same on traced ones."""

import random

import numpy as np

import tensorsched as ts


def declared(declare, *arrays):
    """`declare` takes tensors. NumPy's arrays go through the reference evaluator."""
    if any(isinstance(each, ts.Tensor) for each in arrays):
        return declare(*(x if isinstance(x, ts.Tensor) else ts.constant(x) for x in arrays))
    inputs = [ts.placeholder(np.shape(each), each.dtype) for each in arrays]
    return ts.evaluate(inputs, declare(*inputs))(*map(np.array, arrays))


def op(name, *arrays, **options):
    return declared(lambda *tensors: getattr(ts.ops, name)(*tensors, **options), *arrays)


def _index(dice, variables, extent):
    """A random index, and the test that it lies within the extent."""
    chosen = dice.sample(variables, dice.randint(0, min(3, len(variables))))
    position = sum((x * dice.choice([1, 1, 1, -1, 2, 3, -2]) for x in chosen), dice.randint(-1, 2))
    match dice.randrange(8) if chosen else 0:
        case 0:
            return position % extent, True
        case 1:
            return ts.minimum(ts.maximum(position, 0), extent - 1), True
        case 2:
            position = position // dice.choice([2, 3])
        case 3:
            position = dice.choice([abs(position), position % 3, position * chosen[0]])
    return position, (position >= 0) & (position < extent)


def _element(dice, x, variables, otherwise):
    indices, inside = [], True
    for extent in x.shape:
        position, test = _index(dice, variables, extent)
        indices, inside = [*indices, position], inside & test
    return ts.where(inside, x[indices], otherwise)


def indexed(seed, x, y):
    """A stage of any kind, with random index expressions."""

    def declare(x, y):
        dice = random.Random(seed)
        shape = dice.choices([1, 2, 3, 5, 8], k=dice.randint(0, 2))
        over = [ts.reduce_axis(dice.choice([1, 2, 3, 6])) for _ in range(dice.randint(1, 2))]
        kind = dice.choice(["map", "sum", "sum", "sum", "max", "prod", "own", "scan", "update"])

        def term(*i):  # A scan's step is called several times, and must be the same each time.
            own = random.Random(seed)
            return _element(own, x, list(i), 0.25) * _element(own, y, list(i), 0)

        if kind == "map":
            return ts.compute(shape, term)
        if kind == "scan":
            return ts.scan(
                (*shape, 4),
                lambda s, *i: (ts.tanh(s[1] * term(*i)) + s[0] / 2, s[0] - term(*i)),
                axis=dice.randint(0, len(shape)),
                init=lambda *i: (term(*i), 0.5),
            )[dice.randrange(2)]
        if kind == "update":
            own = random.Random(seed + 1)
            return ts.update(
                x,
                shape,
                lambda *i: ([_index(own, list(i), n)[0] % n for n in x.shape], term(*i)),
                combine=dice.choice([None, "add", "mul", "max", "min"]),
            )
        if kind == "own":
            pair = ts.reducer(lambda a, b: (a[0] * b[0], a[1] * b[0] + a[0] * b[1]), (1, 0))
            return ts.compute(shape, lambda *i: pair((ts.cos(v := term(*i, *over)), v), over)[1])
        reduce = getattr(ts, kind)
        return ts.compute(shape, lambda *i: ts.sin(reduce(ts.tanh(term(*i, *over)), over)))

    return declared(declare, x, y)


def triangular(x):
    def declare(x):
        def element(i):
            k = ts.reduce_axis(i + 1)
            return ts.sum(x[k] * x[i - k], k)

        return ts.compute(x.shape, element)

    return declared(declare, x.ravel()[:40])


def softmax(x, axis):
    powers = np.exp(x - x.max(axis, keepdims=True))
    return powers / powers.sum(axis, keepdims=True)


def log_sum_exp(x, axis):
    peak = x.max(axis, keepdims=True)
    return np.log(np.exp(x - peak).sum(axis, keepdims=True)) + peak


def stepped(x, y, trips):
    for t in range(trips):
        x = x + 0.05 * np.sin(x * y + t)
    return x


def recurrent(x, y):
    weights, rows = y.T @ y / len(y), np.zeros_like(x)

    def step(t, state):
        h, rows = np.tanh(state[0] @ weights + x[t]), state[1].copy()
        rows[t] = h
        return h, rows

    return ts.fori_loop(0, len(x), step, (x[0] * 0, rows))[1]


def leapfrog(x, y):
    old, new, unused = x, x * 0.5, y.sum()
    for t in range(40, 2, -2):
        old, new, unused = new, np.cos(old) * y.mean() + 0.5 * new, np.sqrt(unused * 0 + t)
    return old - new


def swept(x):
    """Scalar steps in a triangular nest."""
    a = np.atleast_2d(x).reshape(-1, np.atleast_1d(x).shape[-1])[:6, :6].copy()
    for i in range(1, len(a)):
        a = ts.fori_loop(0, min(i, a.shape[1]), lambda j, a, i=i: _relaxed(a, i, j), a)
    return ts.fori_loop(0, len(a), lambda i, a: ts.fori_loop(0, i, _row_step(i), a), a)


def _relaxed(a, i, j):
    a = a.copy()
    a[i, j] += np.sin(a[i - 1, j]) * a[i, 0] / 2
    return a


def _row_step(i):
    def step(j, a):
        a = a.copy()
        a[i] -= 0.25 * np.tanh(a[j]) * a[j].mean()
        return a

    return step


def branched(x, y):
    if x.sum() > y.sum() + 0.1:
        x = np.tanh(x) * y.mean()
    elif y.max() > 0.5:
        x = stepped(x, y.min(), 17)
    return x


def branches_in_a_loop(x, y):
    x = x.copy()
    for t in range(18):
        if np.sin(x.sum() + t) > 0:
            x *= 0.9
        else:
            x += 0.1 * np.cos(x) * y.mean()
    return x


def shrunk(x, y):
    while np.abs(x).max() > 0.31:
        x = 0.6 * np.sin(x) * np.cos(y.mean())
    return x


def searched(x):
    for t in range(30):
        x = np.cos(x) * 0.9
        if x.mean() * t > 2.01:
            break
    return x
