"""Python's less usual ways, which converting a function must leave as they are."""

import collections
import contextlib
import copy
import itertools
import operator

import numpy as np
import pytest

import tensorsched as ts
from tests.frontends.control.cases import A, X, assert_agrees, recorder

CASES, case = recorder()


@case(X, loops=1)
def asking_for_types(x):
    total, flag = x[0], False
    for i, row in enumerate(np.ones((20, 40))):
        answers = (
            isinstance(row, np.ndarray),
            np.isscalar(i),
            hasattr(row[0], "__len__"),
            type(i) is int,
        )
        total += row @ x * sum(answers) * (2 if flag is True else 1)
        flag = not flag
    return total, isinstance(x, np.ndarray), isinstance(x[0], float)


@case(X, loops=0)
def a_counter_becomes_text(x):
    total, k = 0.0, 0
    for v in x:
        total, k = total + v * {"w3": 2, "w30": 5}.get(f"w{k}", 0), k + 1
    return total


class Box:
    def __init__(self, values):
        self.values, self.entered = values, 0

    def __getitem__(self, key):
        return self.values[key] * 2

    def __mul__(self, factor):
        return self.values * factor

    def __imul__(self, factor):
        self.values = self.values * factor
        return self

    def __enter__(self):
        self.entered += 1

    def __exit__(self, *_):
        pass


class Wider(Box):
    def __getitem__(self, key):
        return super().__getitem__(key) + 1


@case(X)
def unconverted_code_reads_a_written_array(x):
    parts = {"w": np.zeros(3), "b": np.zeros(3)}
    method, box = parts["w"].sum, Box(parts["b"])
    for part in parts.values():
        part += x[:3]
    return sum(parts.values()), method(), box * 2, copy.deepcopy(parts)


@case(X, loops=1)
def a_container_of_the_users(x):
    box, total = Wider(x), 0
    for i in range(40):
        total += box[i]
    return total


@case(np.int64(1))
def numpy_changes_a_table_between_reads(k):
    table = np.arange(20.0)
    first = table[k]
    table.flat[1] = 50
    return first, table[k]


@pytest.mark.parametrize(
    "effect",
    [
        lambda box, a, items, it: operator.imul(box, 1.1),
        lambda box, a, items, it: np.cumsum(a, 0, None, a),
        lambda box, a, items, it: np.dot(np.eye(3) / 2, a.copy(), a),
        lambda box, a, items, it: list.append(items, 1),
        lambda box, a, items, it: [*map(items.append, [1])],
        lambda box, a, items, it: [*itertools.islice(it, 1)],
        lambda box, a, items, it: object.__setattr__(box, "entered", box.entered + 1),
    ],
)
def test_an_effect_happens_in_each_trip(effect):
    def function(x):
        box, a, items, it = Box(2.0), np.ones(3), [], iter(range(99))
        for i in range(20):
            effect(box, a, items, it)
            x = x + a[2] * i
        return x * (box.values + box.entered + len(items) + next(it))

    assert_agrees(function, [X])


@case(X, loops=0)
def statements_with_effects(x):
    box, counts, seen = Box(1.0), {"a": 0}, collections.defaultdict(int)
    for _ in range(20):
        box *= 1.1
        x = x + 1
    for _ in range(20):
        with box:
            x = x + 1
    for _ in range(20):
        counts |= {"a": counts["a"] + 1}
        x = x + 1
    for _ in range(20):
        x = x + seen[len(seen)]
    return x * (box.values + box.entered + counts["a"] + len(seen))


@case(X)
def items_are_read_when_python_reads_them(x):
    for (_, v), k in zip(enumerate(x), [1, 2, 3, 4], strict=False):
        x[k] += v
    for a, b in itertools.product(x[:5], x[:5]):
        x[1] += a + b
    for i, _ in zip(itertools.count(), "ab"):
        x[i] *= 2
    for t in itertools.count(0.0, 0.1):
        if t >= 1:
            break
        x[9] += 1


@case(X, loops=0)
def wide_ints_from_the_index(x):
    total = 0.0
    for i in range(70):
        total += x[0] / 2**i + round(i * 0.005 + 2.67, 2)
    return total


@case(np.arange(150, 250, dtype="uint8"), np.arange(-9000, 9000, 180, dtype="int16"))
def python_ints_beside_narrow_ones(small, medium):
    capped = wrapped = mixed = 0
    best, out = 1000, np.zeros(100, int)
    for i, v in enumerate(small):
        capped += min(v, 100)
        wrapped += v if v > 200 else 1
        mixed += int(medium[i]) if medium[i] < 99999 else medium[i]
        best = min(best, v)
        left = small[i - 1] if i > 0 else 0
        out[i] = left - 151 + (max(medium[i], 0) + np.uint8(200) if medium[i] > 0 else 0)
    return capped, wrapped, mixed, best, out, int(max(small[0], 200) + 100)


@case({"t": 0}, np.ones(3), np.tile(A[:, :3], (7, 1))[:133], loops=2)
def a_counter_in_a_dict_in_a_nest(state, w, rows):
    for _ in range(200):
        for i in range(0, len(rows), 8):
            state["t"] += 1
            w -= rows[i : i + 8].sum(0) / (1 - 0.9 ** state["t"])
    return np.unravel_index(np.argmax(rows), rows.shape)


def test_only_the_ints_that_python_needs_are_compiled_apart():
    def function(shift, n, x):
        smooth = np.convolve(x, np.ones(n) / n, mode="valid")
        return smooth + shift, np.array([x[k] for k in range(n)]), np.mgrid[0:n, 0:2] * x[0]

    jitted = ts.jit(function)
    for shift, n in (1, 5), (2, 5), (3, 7), (4, 5):
        assert_agrees(function, [shift, n, X], jitted=jitted)
    assert len(jitted._entries.loaded()) == 2


@case(X)
def handlers(x):
    scale = 1.0
    try:
        if x[0] > 0:
            scale = 2.0
        scale = {}["a"]
    except KeyError as error:
        if error.args:
            x = x + 1
    with contextlib.suppress(IndexError):
        for i in range(50):
            x[i] += 1
    return x * scale


@case(X)
def folds_with_tests(x):
    return min(v for v in x if v > 0), x * any(len(x) == k for k in range(50))


@case(A, loops=1)
def writes_through_a_reshaped_argument(a):
    flat = a.ravel()
    for i in range(1, 400):
        flat[i] += a[i // 20 - 1, 0]


def test_a_reshaped_argument_must_be_dense_only_if_that_matters():
    with pytest.raises(ValueError, match="ascontiguousarray"):
        ts.jit(writes_through_a_reshaped_argument)(np.asfortranarray(A))
    assert_agrees(lambda a: a.__iadd__(a.ravel()[1]), [np.asfortranarray(A)])


def test_a_list_that_a_branch_chose_cannot_be_changed():
    def function(x):
        first, second = [1.0], [2.0]
        chosen = first if x[0] > 0 else second
        chosen[0] += 1
        return first

    with pytest.raises(ts.ComputeError, match="this list may or may not be another one"):
        ts.jit(function)(X)


@pytest.mark.parametrize("name", CASES)
def test_a_function_does_what_it_does_in_python(name):
    assert_agrees(*CASES[name])
