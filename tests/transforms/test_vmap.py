import numpy as np
import pytest

import tensorsched as ts
from tests.transforms.test_gradients import RNG, close, evaluated, refused

A, W = RNG.standard_normal((4, 3)), RNG.standard_normal((3, 5))


def test_axes():
    def layer(x, p, *, bias):
        return {"y": np.tanh(x @ p["w"] * p["gain"] + bias), "w": p["w"].sum()}, 2.0

    mapped = ts.vmap(layer, (1, {"w": None, "gain": -1}), ({"y": -1, "w": None}, 0))
    found, twos = mapped(A.T, {"w": W, "gain": A[:, 0]}, bias=A[:, 1])
    close(found["y"], np.tanh(A @ W * A[:, :1] + A[:, 1:2]).T)
    close(found["w"], W.sum())
    assert twos.tolist() == [2] * 4


def test_a_mapped_vector_product_is_one_matrix_product():
    assert len(ts.vmap(lambda x, w: x @ w, (0, None)).graph(A, W).kernels) == 1


def test_nested():
    pairs = ts.vmap(ts.vmap(lambda a, b: np.sort(a - b).cumsum(), (None, 0)), (0, None))
    close(evaluated(pairs, A, A)[0], np.sort(A[:, None] - A).cumsum(-1))


def test_a_jacobian_and_gradients_for_each_example():
    def jacobian(x):
        return ts.vmap(ts.vjp(lambda x: np.sin(x @ W), x)[1])(np.eye(5))

    close(evaluated(jacobian, A[0])[0], (np.cos(A[0] @ W) * W).T)
    each = ts.vmap(ts.grad(lambda table, at: table[at].sum()), (None, 0))
    close(evaluated(each, W[0], np.int32([[0, 0], [4, 1]]))[0], [[2, 0, 0, 0, 0], [0, 1, 0, 0, 1]])


def test_a_stated_derivative_survives():
    held = ts.grad(lambda x: ts.vmap(lambda v: ts.stop_gradient(v) * np.arctan(v))(x).sum())
    close(evaluated(held, A)[0], A / (1 + A * A))


def test_slices_that_take_different_ways():
    def steps(x):
        count = 0
        while x.sum() < 9:
            x, count = np.abs(x) * 2, count + 1
        return count

    assert ts.vmap(steps)(A).tolist() == [*map(steps, A)]


def test_bare_tensors():
    x, w = ts.placeholder((ts.size("n"), 3), "float64"), ts.placeholder(W.shape, "float64")
    close(ts.evaluate([x, w], ts.vmap(ts.ops.matmul, (0, None))(x, w))(A, W), A @ W)
    assert ts.vmap(lambda _, row: row, (None, 1))(2.0, w).shape == (5, 3)


def test_refusals():
    assert "4 and 3 slices" in refused(ts.vmap(np.dot), A, W)
    assert "no argument to slice" in refused(ts.vmap(np.sin, None), A)
    assert "the axis 2" in refused(ts.vmap(np.sin, 2), A)
    assert "one for each" in refused(ts.vmap(np.add, (0,)), A, A)
    assert "differs between slices" in refused(ts.vmap(np.sin, out_axes=None), A)
    assert "data decides the shape" in refused(ts.vmap(lambda x: x[x > 0]), A)
    assert "all slices share" in refused(ts.vmap(lambda x, y: y.__iadd__(x), (0, None)), A, W[:, 0])
    with pytest.raises(TypeError, match="whole numbers or None"):
        ts.vmap(np.sin, 0.5)(A)
