"""Writes at traced indices and under traced masks, and the functions that stand on them."""

import ctypes
import mmap

import numpy as np
import pytest
from numpy.testing import assert_allclose

import tensorsched as ts

STATEMENTS = [
    "a[a < 0] *= 0.1",
    "a[b[:, 0] > 0, 2] = 0",
    "a[b[:, 0] > 0] = b[1]",
    "a[b > 0] = np.sqrt(b[b > 0])",
    "a[k[0] > 0] = 1; b[k[0] < 0] = 2; a[3][True] = 4",
    "a[:, k[0]] = b[:, 0]",
    "a[k] = b[:7]",
    "a[k, k] += 1",
    "a[k[1]][3:] -= 2",
    "np.add.at(a, k, b[:7])",
    "np.maximum.at(a[2], k, b[0, :7])",
    "a[1:9] = a[:8]",
    "np.fill_diagonal(a, b[0, :3])",
    "a[0, :9] = np.bincount(k + 4, b[0, :7], 9)",
    "a[0, :5], a[1, :6] = np.histogram(b, 5)",
    "a[0, :2] = np.histogram(b, [-1, 0, 0.5], weights=a)[0]",
    "a[...] = np.searchsorted(np.cumsum(b[0] ** 2), a * 9, 'right')",
    "a[...] = np.digitize(a, [1, 0, -1])",
    "a[...] = np.interp(a, [-1, 0, 2], b[0, :3], left=7)",
]


def arguments():
    rng = np.random.default_rng(0)
    return *rng.standard_normal((2, 30, 20)), np.array([3, -1, 3, 0, 2, -4, 3])


@pytest.mark.parametrize("statement", STATEMENTS)
def test_the_argument_changes_as_in_numpy(statement):
    exec(f"def f(a, b, k): {statement}", names := {"np": np})
    ours, theirs = arguments(), arguments()
    ts.jit(names["f"])(*ours)
    names["f"](*theirs)
    for found, right in zip(ours, theirs, strict=True):
        assert_allclose(found, right, atol=1e-12)


@ts.jit
def write_row(cache, position, row):
    cache[:, position] = row


def test_a_row_is_written_without_touching_the_others():
    """Each row is a page, and those after the first are unmapped."""
    cache = np.frombuffer(mmap.mmap(-1, 100 * mmap.PAGESIZE), "u1").reshape(1, 100, -1)
    others = ctypes.c_void_p(cache[0, 1:].ctypes.data), ctypes.c_size_t(cache[0, 1:].nbytes)
    assert ctypes.CDLL(None).mprotect(*others, 0) == 0
    write_row(cache, 0, np.ones((1, mmap.PAGESIZE), "u1"))
    assert cache[0, 0].all()


def test_a_bad_position_writes_nothing():
    cache = np.zeros((2, 100, 8))
    with pytest.raises(IndexError, match="index 100 is out of range for axis 1"):
        write_row(cache, 100, np.ones((2, 8)))
    assert not cache.any()


def test_an_argument_with_other_strides_is_changed_too():
    whole = np.zeros((2, 100, 16))
    write_row(whole[..., ::2], -1, np.ones((2, 8)))
    assert whole[:, 99, ::2].all() and whole.sum() == 16


def test_many_parts_are_joined():
    parts = [np.full((8, 64), n, "f4") for n in range(50)]
    assert_allclose(ts.jit(lambda xs: np.concatenate(xs, 1))(parts), np.concatenate(parts, 1))
