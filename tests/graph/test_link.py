"""A graph's kernels are modules of their own, called in turn in one arena."""

import numpy as np
import pytest

import tensorsched as ts

GOOD = np.array([0, 1, -1])


def lookups(a, b, c, i, j, k):
    """Unfused, three gathers that are alike but for their names, among other kernels."""
    x = np.cumsum(a[i])
    y = np.cumsum(b[j] + x.sum())
    return np.cumsum(c[k] + y.sum())


@pytest.fixture(scope="module")
def looking_up(tmp_path_factory):
    jitted, tables = ts.jit(lookups, log=False, passes={"fusion": False}), [np.arange(5.0)] * 3
    jitted.export(folder := tmp_path_factory.mktemp("export"), *tables, GOOD, GOOD, GOOD)
    return {"jitted": jitted, "exported": ts.load(folder)}, tables


@pytest.mark.parametrize("how", ["jitted", "exported"])
@pytest.mark.parametrize(("which", "index"), [(0, 5), (1, -6), (2, 1 << 40), (2, -(1 << 40))])
def test_a_fault_names_its_own_kernels_tensor_and_index(looking_up, how, which, index):
    functions, tables = looking_up
    indices = [np.array([0, index, 1]) if n == which else GOOD for n in range(3)]
    with pytest.raises(IndexError, match=rf"index {index} .*\b{'abc'[which]}\b"):
        functions[how](*tables, *indices)
    arguments = *tables, GOOD, GOOD, GOOD
    np.testing.assert_array_equal(functions[how](*arguments), lookups(*arguments))


def test_equal_kernels_share_code_and_equal_uses_of_a_weight_share_its_packing(compiled, normal):
    v, w = normal(256, 256) / 16, normal(256, 256) / 16
    graph = compiled(lambda x: np.tanh(np.tanh(np.tanh(x @ v) @ w) @ v), normal(8, 256))
    calls = graph._parts[0].module.calls
    assert (len(calls.parts), len(calls.setup), len(calls.run)) == (1, 2, 3)


@pytest.mark.parametrize(
    "function",
    [
        lambda x, w: ((y := x @ w).reshape(-1), y.reshape(4, -1), y),
        lambda x, w: ((y := (x @ w).reshape(-1)).reshape(4, -1), np.cumsum(y)),
        lambda x, w: (x.reshape(-1), np.cumsum(x.reshape(4, -1), 1), w),
        lambda x, w: ((y := np.cumsum(x, 0)) + 1) @ w + y.reshape(-1).reshape(x.shape),
        lambda x, w: ((y := np.cumsum(x, 0)) + y.reshape(-1)[::-1].reshape(x.shape)) @ w,
        lambda x, w: np.cumsum((y := np.cumsum(x, 0)) * 2, 1) - np.cumsum(y + 1, 0),
        lambda x, w: (np.ones(3) * 2, x + np.cumsum(np.ones_like(x), 0)),
    ],
)
@pytest.mark.parametrize("passes", [None, {"fusion": False}])
def test_reshapes_and_overwriting_spoil_nothing_that_is_still_needed(
    compiled, normal, function, passes
):
    x, w = normal(8, 12), normal(12, 12)
    before = x.copy()
    compiled(function, x, w, passes=passes)
    np.testing.assert_array_equal(x, before)
