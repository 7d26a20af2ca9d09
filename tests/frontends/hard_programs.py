"""Random NumPy programs on flat, huge, tiny and equal values, that keep state in containers.

python -m tests.frontends.hard_programs --first 0 --count 2000

No one tolerance suits such values. Most steps are correctly rounded in NumPy and here alike, so
their results must have the very same values, NaN and infinities included. A step that may round
differently ends its chain, and is held to a bound that follows from its own operand.
"""

import copy
import random
import warnings

import numpy as np

import tensorsched as ts
from tests import campaigns

# x and y are arrays of one shape, n is a Python int, c is a Python float, and k is a literal.
EXACT = [
    *("x + y", "x - y", "x * y", "x / y", "x * x - y * y", "x * y - y * x", "-(x * x) + y * y"),
    *(
        "x * k + y * -k",
        "x * c - y * c",
        "c * c - x * x",
        "x * y + x",
        "y - x * k",
        "x * x + y * y",
    ),
    *("np.sqrt(x * x - y * y)", "np.sqrt(x)", "np.square(x) - x * y", "np.reciprocal(x * 1.0)"),
    *("(x * k).max(-1, keepdims=True) - x * k", "x * k - (x * k).min(0)", "x - x[:, :1]"),
    *("np.maximum(x, y)", "np.minimum(x, n)", "np.clip(x, n, None)", "np.where(x == y, n, x)"),
    *("x + n", "x * n", "x // n", "x % n", "n - x", "x / n", "x * (n - 1)", "x * (c / n)"),
    *("np.abs(x)", "-x", "np.sign(x)", "np.floor(x)", "np.rint(x)", "np.fmax(x, y)", "x[::-1]"),
    *("x % y", "x // y", "np.fmod(x, y)", "np.where(x > y, x, y * k)", "x * (x == y)"),
    *(
        "np.cumsum(x * k, 0)",
        "np.cumprod(x, 1)",
        "x.argmax(-1)[:, None] + x",
        "np.roll(x, 1, 1) - x",
    ),
    *("x.astype('float64') * y", "x.astype('float32') - y", "x.astype('float16') + y"),
]
# For each: the template, and the error that it may have in units of the result's epsilon, given
# the operand x and the exact result r, both in float64.
ROUNDED = [
    ("x.sum(-1)", lambda x, r: np.abs(x).sum(-1) * 8),
    ("x.mean(-1)", lambda x, r: np.abs(x).mean(-1) * 8),
    ("x.var(-1)", lambda x, r: r * 16 + np.abs(x).max(-1) * np.sqrt(r) * 4),
    ("x.std(-1)", lambda x, r: r * 16 + np.abs(x).max(-1) * 4),
    ("np.linalg.norm(x, axis=-1)", lambda x, r: r * 8),
    ("x @ x.T", lambda x, r: np.abs(x) @ np.abs(x).T * 8),
    *((f"np.{name}(x)", lambda x, r: np.abs(r) * 8) for name in ("tanh", "exp", "log", "sin")),
    *((f"np.{name}(x)", lambda x, r: np.abs(r) * 8) for name in ("expm1", "log1p", "arctan")),
    *((f"np.{name}(x)", lambda x, r: np.abs(r) * 8) for name in ("sinh", "cosh", "log2", "exp2")),
]
# What a program does with its newest value v.
STATE = [
    *("state['x'] = v", "state['new'] = v", "history.append(v)", "history[0] = v"),
    *("state['inner']['y'] = v", "state['n'] += 1", "state['c'] = state['c'] * 0.5"),
    *("history.insert(0, history.pop())", "state['inner'] = {'y': v, 'old': state['inner']['y']}"),
    *("state['x'], history[0] = history[0], state['x']", "state.pop('new', None)"),
]
TYPES = ["float32"] * 5 + ["float64"] * 2 + ["float16", "int32", "int8", "uint8", "int64"]


def hard_array(rng, shape, dtype):
    if "int" in dtype:
        info = np.iinfo(dtype)
        choices = np.array([info.min, info.max, 0, 1, 3, info.max // 2], dtype)
        return np.broadcast_to(rng.choice(choices, shape[rng.integers(2) :]), shape).copy()
    info, noise = np.finfo(dtype), rng.standard_normal(shape)
    kinds = [
        np.full(shape, rng.choice([3.3, 0.3, 200.7, -0.0576])),
        noise + 0.1 / info.eps,
        noise * float(info.max) ** rng.choice([0.25, 0.5, 0.95]),
        noise * float(info.tiny) ** rng.choice([0.5, 1, 1.05]),
        rng.choice([0.0, -0.0, 1.0, np.inf, -np.inf, np.nan, 0.3], shape),
        noise,
    ]
    with np.errstate(over="ignore"):
        return kinds[rng.integers(len(kinds))].astype(dtype)


def arguments_of(seed):
    rng, dice = np.random.default_rng(seed), random.Random(seed)
    shape, dtype = (dice.choice([1, 3, 8]), dice.choice([1, 2, 7, 33, 384])), dice.choice(TYPES)
    x = hard_array(rng, shape, dtype)
    y = x.copy() if dice.random() < 0.6 else hard_array(rng, shape, dtype)
    n, c = dice.choice([3, 3, 1, 0, -2, 127, 300, 2**40]), dice.choice([0.3, 0.3, 1e30, -0.0])
    return {"x": x, "inner": {"y": y}, "n": n, "c": c}, [x.copy()]


def source_of(seed):
    """The function gives its exact values, and then a rounded step's operand and result."""
    dice, names = random.Random(-seed), ["a", "b"]
    lines = ["a, b, n, c = state['x'], state['inner']['y'], state['n'], state['c']"]
    for number in range(dice.randint(1, 4)):
        x, y = names[:2] if dice.random() < 0.4 else (names[-1], dice.choice(names))
        names.append(f"v{number}")
        lines.append(f"x, y, k = {x}, {y}, {dice.choice([0.3, 1.1, 3])}")
        lines.append(f"v = v{number} = {dice.choice(EXACT)}")
        lines += dice.sample(STATE, dice.choice([0, 1, 1, 2]))
    template, bound = dice.choice(ROUNDED)
    lines.append(f"x = {dice.choice(names)} * 1.0")
    lines.append(f"return [{', '.join(names[2:])}], x, {template}")
    return "\n    ".join(["def f(state, history):", *lines]), template, bound


def assert_same(found, wanted):
    assert type(found) is type(wanted)
    if isinstance(wanted, dict):
        assert list(found) == list(wanted)
        assert_same([*found.values()], [*wanted.values()])
    elif isinstance(wanted, list | tuple):
        for pair in zip(found, wanted, strict=True):
            assert_same(*pair)
    else:
        np.testing.assert_array_equal(found, wanted, strict=True)


def assert_accurate(found, numpys, operand, template, bound):
    """Gives the number of elements that were judged. Where NumPy's own result is not accurate,
    as when an intermediate value overflows or underflows, ours need not be."""
    assert (found.shape, found.dtype) == (numpys.shape, numpys.dtype)
    info, wide = np.finfo(found.dtype), operand.astype(np.longdouble)
    exact = eval(template, {"np": np, "x": wide})
    slack = bound(wide, exact) * info.eps + 4 * info.smallest_subnormal
    is_safe = np.abs(wide).max() < np.sqrt(info.max / wide.size) or "-1" not in template
    judged = np.isfinite(slack) & (np.abs(numpys - exact) <= slack / 2) & is_safe
    assert (np.abs(found - exact) <= slack)[judged].all(), (found, numpys)
    return int(judged.sum())


def outcome(function, arguments):
    try:
        return function(*arguments)
    except (OverflowError, ZeroDivisionError) as error:
        return isinstance(error, OverflowError)


def check(seed):
    """Calls the program twice, and gives the number of elements that were compared."""
    source, template, bound = source_of(seed)
    exec(source, scope := {"np": np})
    jitted, ours, compared = ts.jit(scope["f"], log=False), arguments_of(seed), 0
    theirs = copy.deepcopy(ours)
    try:
        with warnings.catch_warnings(action="ignore"):
            for _ in range(2):
                found, wanted = outcome(jitted, ours), outcome(scope["f"], theirs)
                if not isinstance(wanted, tuple):
                    assert found is wanted
                    break
                assert_same([found[:2], ours], [wanted[:2], theirs])
                compared += found[1].size
                compared += assert_accurate(found[2], wanted[2], wanted[1], template, bound)
    except Exception as error:
        error.add_note(f"seed {seed}, on {arguments_of(seed)[0]['x'].dtype}:\n{source}")
        raise
    return compared


if __name__ == "__main__":
    campaigns.run(check, campaigns.parser_for(__doc__, 2000).parse_args())
