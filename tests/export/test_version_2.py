"""Exports in version 2 of the format open for ever. Never write these files again.

With `y = x @ (2 * w)`, each computes `y - y.sum(axis=0)` and `table[at]`. `x` has up to 100,000
rows, and `at` is no longer than `x`.
"""

import shutil

import numpy as np
import pytest

import tensorsched as ts
from tests.export.toolchain import BASELINE, HERE, HOST, call, compiled

SAMPLES = HERE / "version_2"


def cases():
    for rows, n in (0, 0), (1, 1), (7, 2), (50_000, 9):
        x, at = np.eye(3, dtype="float32")[np.arange(rows) % 3], np.arange(n) % 3
        y = x @ (np.arange(120, dtype="float32") % 7 * 2).reshape(3, 40)
        yield (x, at), [y - y.sum(axis=0), 100 * (at + 1).astype("float32")]


def test_this_machines_sample_loads():
    kernel = ts.load(SAMPLES, name=HOST)
    for given, wanted in cases():
        np.testing.assert_equal(list(kernel(*given)), wanted)
    x, at = given
    with pytest.raises(IndexError, match="index 3 is out of range"):
        kernel(x, at + 1)
    with pytest.raises(ValueError, match="rows = 2, n = 9 breaks the condition"):
        kernel(x[:2], at)
    with pytest.raises(ValueError, match="from 0 to 100000"):
        kernel(np.tile(x, (3, 1)), at)


@pytest.mark.parametrize("arch", BASELINE)
def test_each_sample_links(tmp_path, arch):
    shutil.copytree(SAMPLES, tmp_path, dirs_exist_ok=True)
    compiled(arch, tmp_path / f"lib{arch}.so", "-shared", tmp_path / f"{arch}.o")
    for given, wanted in cases():
        got = call(tmp_path, arch, BASELINE[arch], *given, out=[*map(np.empty_like, wanted)])
        np.testing.assert_equal(got, wanted)
