"""Exports in version 1 of the format open for ever. Never write these files again.

Each computes `x @ (2 * w)` and `table[at]`. `2 * w` is derived on opening, and the CPU has threads.
"""

import shutil

import numpy as np
import pytest

import tensorsched as ts
from tensorsched.runtime.export import manifest, weights
from tensorsched.runtime.export.header import header_text
from tensorsched.target import resolve_target
from tests.export.toolchain import BASELINE, HERE, HOST, call, compiled

SAMPLES = HERE / "version_1"
X, AT = np.array([[1, 0, 0], [0, 1, 2]], "float32"), np.array([-1, 0])
WANTED = [[[0, 2, 4, 6], [40, 46, 52, 58]], [300, 100]]


def test_this_machines_sample_loads():
    kernel = ts.load(SAMPLES, name=HOST)
    assert [each.tolist() for each in kernel(X, AT)] == WANTED
    with pytest.raises(IndexError, match=r"index 3 .*table"):
        kernel(X, AT + 3)


@pytest.mark.parametrize("arch", BASELINE)
def test_each_sample_links(tmp_path, arch):
    shutil.copytree(SAMPLES, tmp_path, dirs_exist_ok=True)
    compiled(arch, tmp_path / f"lib{arch}.so", "-shared", tmp_path / f"{arch}.o")
    assert [each.tolist() for each in call(tmp_path, arch, BASELINE[arch], X, AT)] == WANTED


def test_a_fixed_export_still_gets_the_same_header():
    module = manifest.read(SAMPLES / "x86_64.tensorsched.json").module
    written = header_text("x86_64", module, resolve_target(BASELINE["x86_64"]))
    assert written == (SAMPLES / "x86_64.h").read_text("utf-8")


def test_the_gpus_sample_opens():
    assert repr(ts.load(SAMPLES, name="cuda")).endswith("found: float32[2]) for cuda:sm_80>")
    saved = manifest.read(SAMPLES / "cuda.tensorsched.json")
    assert [each.name for each in saved.module.launches.run] == ["y", "found"]
    placed = zip(saved.module.constants, saved.offsets, strict=True)
    w, table = weights.read(SAMPLES / "cuda.weights", saved.weights_header, placed)
    assert (w.ravel().tolist(), table.tolist()) == ([*range(12)], [100, 200, 300])
