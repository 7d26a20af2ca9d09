"""Writes into the arrays that a function makes, and arrays whose lengths come from data."""

import numpy as np
import pytest

import tensorsched as ts
from tests.frontends.control.cases import A, B, K, X, Y, assert_agrees, recorder

CASES, case = recorder()


@case(X)
def into_new_arrays(x):
    a, b, c, d = np.zeros(8), np.empty(8), np.eye(3), np.arange(6.0) * 2
    a[1], b[:], c[0, 1:], d[::2] = x[1], x[:8], x[:2], x[0]
    return a, b, c, d


@case(X)
def into_an_empty_selection(x):
    a = np.zeros(8)
    a[a > 0] += x[0]
    return a


@case(X)
def through_views_and_aliases(x):
    a = np.zeros((4, 6))
    same, row, flat, turned, box = a, a[1], a.reshape(-1), a.T, {"a": a[:, ::-2]}
    row += x[:6]
    turned[2, 3] = x[7]
    flat[5] = 9
    return same * 2, flat + 1, box["a"].copy(), np.concatenate([row, turned[2]]), box.get("a").sum()


def fill(out, x):
    np.multiply(x, 2, out=out)
    np.add.at(out, [0, 0, 1], x[:3])


@case(X)
def by_callees_and_functions(x):
    a, b, c = np.empty(40), np.ones((3, 3)), np.zeros(4, np.float32)
    fill(a, x)
    np.fill_diagonal(b, x[:3])
    c.fill(x[0])
    return a, b, c, np.ones(40).dot(x)


@case(X)
def untouched_arrays_stay_numpys(x):
    window = np.zeros(40)
    window[:5] = 1
    assert isinstance(window, np.ndarray)
    return x * np.fft.fft(window).real + window.tolist()[0]


@case(X)
def conversions(x):
    return (
        np.asarray(x),
        np.array([[x[0], 1], [2, x[1]]], "float32"),
        np.array(x, int),
        np.int32(x[3]),
    )


@case(X, Y)
def selections(x, y):
    picked = x[x > 0]
    return (
        picked,
        picked * y[x > 0],
        len(picked),
        picked.max(),
        picked[::2],
        np.sort(picked),
        x[x > 9],
    )


@case(A, X[:20])
def selected_rows_and_columns(a, x):
    return a[x > 0], a[:, x > 0], a[a > 1], a[x > 0, 2], a[x > 0][:, x < 0], a[x > 0].T @ x[x > 0]


@case(A, X[:20])
def statistics_of_selections(a, x):
    rows = a[x > 0]
    return (
        rows.sum(),
        rows.mean(axis=0),
        rows.std(0),
        np.sum(rows, axis=1),
        np.median(a[a > 0]),
        rows.shape[0],
    )


@case(X, Y)
def selections_are_written(x, y):
    x[x > 0] = np.cumsum(x[x > 0])
    picked = y[y < 0]
    picked[0] = 5
    picked *= 2
    y[np.where(y > 1)] = 0
    return picked


@case(A, B)
def masks_beside_other_indices(a, b):
    a[b[:, 0] > 0, np.flatnonzero(b[:, 0] > 0)] = 7
    return a[b[0] > 0, b[0] > 0]


@case(A, K)
def positions(a, k):
    return np.nonzero(a > 1), np.where(k > 9), np.argwhere(a < -1), k.nonzero(), np.argwhere(a > 9)


@case(K, np.array([1, np.nan, 0, 1, np.nan]))
def distinct_elements(k, x):
    grid = k.reshape(20, 2) % 3
    return (
        np.unique(k),
        np.unique(grid, True, True, True),
        np.unique(x),
        np.unique(grid, True, True, True, 0),
    )


@case(K, X)
def other_lengths_from_data(k, x):
    return (
        *(np.compress(k > 5, x), np.extract(k % 2, x), np.bincount(k), np.repeat(x, k % 3)),
        *(np.union1d(k[:9], k[30:]), np.intersect1d(k[:9], k[20:]), np.setdiff1d(k[:9], k[20:])),
        *(np.trim_zeros(k * (k > 17)), np.arange(k[0]), np.arange(x[0], 3, 0.25), np.zeros(k[1])),
        *(x[: k[2]], np.linspace(0, 1, k[3]), np.unique_counts(k).counts),
    )


@case(A, K)
def deleting_and_inserting(a, k):
    return (
        *(np.delete(a, k[0], 1), np.delete(a, k[:9], 0), np.delete(a, [1, -1]), np.delete(k, -2)),
        *(np.insert(a, k[0], a[0], 1), np.insert(k, -1, [7, 8]), np.insert(a, 20, 0.5, axis=0)),
    )


@case(X)
def lists_of_traced_values(x):
    return np.mean([x[0], 2]), np.linalg.norm((x[1], x[2])), np.exp([x[0], 0]), x[:2] * [x[3], 1]


@case(A, K)
def segments(a, k):
    return (
        np.add.reduceat(a, k),
        np.maximum.reduceat(a, np.sort(k), axis=1),
        np.add.reduceat(k, [0, 9]),
    )


@case(X)
def lengths_within_a_loop(x):
    out = np.zeros(30)
    for i in range(30):
        near = x[abs(x - x[i]) < 0.5]
        out[i] = near.max() - np.diff(near).sum() + near.size
    return out


@case(X)
def a_loop_over_a_selection(x):
    total = 0.0
    for v in x[x > 0]:
        total = total / 2 + v
    return total


@pytest.mark.parametrize("name", CASES)
def test_a_function_does_what_it_does_in_python(name):
    assert_agrees(*CASES[name])


@pytest.mark.long
def test_one_compilation_serves_every_length_from_data():
    def split(x):
        high = x[x > 0]
        return np.concatenate([high * 2, x[x <= 0]]), high.reshape(-1, 1), np.unique(high)

    jitted = ts.jit(split)
    for x in X, abs(X), -abs(X), np.where(np.arange(40) == 3, 1.0, -1.0), X[:7], X[:0], X[:1]:
        assert_agrees(split, [x], jitted=jitted)
