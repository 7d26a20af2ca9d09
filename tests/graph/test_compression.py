"""The passes that round a float model's weights and activations, or skip its zero weights."""

import numpy as np
import pytest

import tensorsched as ts
from tensorsched.language import Tensor

RNG = np.random.default_rng(0)
W, FILTERS = (
    RNG.standard_normal((208, 120), "float32"),
    RNG.standard_normal((24, 20, 3, 3), "float32"),
)
W[:, 5] = 0  # A column with no scale.
X = RNG.standard_normal((2, 5, 208), "float32")
X[1, 2] = 0


def dense(x):
    return np.maximum(x @ W + 1, 0)


def convolution(x):
    return ts.ops.conv(x, ts.constant(FILTERS), padding=1)


def jitted(function, *passes, **options):
    return ts.jit(function, passes=dict.fromkeys(passes, True), log=False, **options)


def evaluated(function, x):
    graph = function.graph(x)._graph
    return ts.evaluate(Tensor(graph.inputs[0]), Tensor(graph.outputs[0]))(x)


def error(found, exact):
    return np.linalg.norm(found - exact) / np.linalg.norm(exact)


def weight_bytes(function, x):
    (part,) = function.graph(x)._parts
    return sum(each.bytes for each in part.module.derived)


# Rounding to n steps within about 2.5 deviations each way costs 5 / n / sqrt(12) of a deviation.
@pytest.mark.parametrize(
    ("passes", "least", "most", "share"),
    [
        (["int8_weights"], 0.003, 0.008, 0.35),
        (["int4_weights"], 0.05, 0.1, 0.25),
        (["int8_activations"], 0.004, 0.01, 0.35),
        (["int4_weights", "int8_activations"], 0.05, 0.1, 0.25),
    ],
)
def test_a_dense_layer_is_rounded(passes, least, most, share):
    f = jitted(dense, *passes)
    assert least < error(f(X), dense(X)) < most
    assert weight_bytes(f, X) < share * W.nbytes


@pytest.mark.long
@pytest.mark.parametrize("name", ["int4_weights", "int8_activations"])
def test_a_convolution_takes_8_bits(name):
    x, f = RNG.standard_normal((2, 20, 5, 5), "float32"), jitted(convolution, name)
    assert 0.003 < error(evaluated(f, x), evaluated(jitted(convolution), x)) < 0.012
    assert ("int32(" in f.graph(x).source("graph")) == (name == "int8_activations")


def test_a_row_does_not_depend_on_the_others():
    f = jitted(dense, "int8_activations")
    assert np.array_equal(evaluated(f, X * np.float32([[[1]], [[1e6]]]))[0], evaluated(f, X)[0])


def test_a_vector_is_one_row():
    f = jitted(dense, "int8_activations")
    assert np.array_equal(evaluated(f, X[0, 0]), evaluated(f, X)[0, 0])


def test_what_is_no_layer_stays_exact():
    def f(x):
        return (x @ x.mT) @ W[:5, :9]

    assert "int8" not in jitted(f, "int8_activations", "sparse_weights").graph(X).source("graph")


def test_two_widths_of_weights_are_refused():
    with pytest.raises(ts.Error, match="exclude each other"):
        jitted(dense, "int8_weights", "int4_weights")


PRUNED = W * (RNG.random(W.shape) < np.linspace(0, 0.3, 120))


def pruned(x):
    return x @ PRUNED + 1


@pytest.mark.parametrize("rows", [(), (3,), (2, 35)])
def test_zero_weights_are_skipped(rows):
    x, f = RNG.standard_normal((*rows, 208), "float32"), jitted(pruned, "sparse_weights")
    np.testing.assert_allclose(f(x), pruned(x), atol=1e-5)
    assert sum(array.bytes for array in f.graph(x)._graph.constants) < 0.4 * W.nbytes


def test_zero_weights_are_skipped_on_a_gpu():
    found = jitted(pruned, "sparse_weights", target="cuda-sim")(X)
    np.testing.assert_allclose(np.asarray(found), pruned(X), atol=1e-4)


def test_a_dense_layer_is_not_made_sparse():
    assert "starts" not in jitted(dense, "sparse_weights").graph(X).source("graph")


@pytest.mark.long
@pytest.mark.parametrize("passes", [["sparse_weights"], ["int8_activations"], ["int4_weights"]])
def test_with_any_number_of_rows(passes):
    f, fixed = jitted(pruned, *passes, dynamic=True), jitted(pruned, *passes)
    for rows in 40, 1, 7:
        x = RNG.standard_normal((rows, 208), "float32")
        assert error(f(x), evaluated(fixed, x)) < 1e-3
