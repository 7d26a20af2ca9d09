"""A user's own quantised arithmetic becomes products of 8-bit integers, with the same answer."""

import numpy as np
import pytest

import tensorsched as ts
from tensorsched.graph.structure import operands_of
from tensorsched.language import Tensor

RNG = np.random.default_rng(0)
OFF = {"integer_products": False, "requantize": False}


def codes(*shape, dtype="uint8"):
    """With both ends of the range."""
    info = np.iinfo(dtype)
    values = RNG.integers(info.min, info.max + 1, shape).astype(dtype)
    values.flat[:2] = info.min, info.max
    return values


def real(q, zero, scale):
    """Traced even for a constant, which NumPy would otherwise work out at once."""
    q = q if isinstance(q, Tensor) else np.positive(ts.constant(q))
    return (q.astype("float32") - zero) * np.float32(scale)


def rounded(x, zero, scale):
    return (np.rint(x / np.float32(scale)) + zero).astype("uint8")


def graph_of(function, *args, **passes):
    return ts.jit(function, passes=passes).graph(*args)._graph


def evaluated(graph, *args):
    return ts.evaluate([*map(Tensor, graph.inputs)], Tensor(graph.outputs[0]))(*args)


def products(graph):
    """The types of the operands of each sum of products."""
    pairs = filter(None, map(operands_of, graph.definitions))
    return [tuple(read.dtype.name for read in pair) for pair in pairs]


def checked(function, *args):
    graph, wanted = graph_of(function, *args), evaluated(graph_of(function, *args, **OFF), *args)
    found = evaluated(graph, *args)
    if found.dtype.kind == "f":
        np.testing.assert_allclose(
            found, wanted, atol=1e-5 * abs(wanted[np.isfinite(wanted)]).max()
        )
    else:
        steps = abs(found.astype(int) - wanted)
        assert steps.max() <= 1 and steps.mean() < 0.01 and len(np.unique(wanted)) > 9
    return graph


@pytest.mark.parametrize("dtype", ["uint8", "int8"])
@pytest.mark.parametrize("has_zero", [False, True])
def test_zero_points_and_scales_leave_a_matmul(dtype, has_zero):
    w, zeros, scales = (
        codes(7, 20, dtype=dtype),
        codes(7, 1, dtype=dtype) * has_zero,
        RNG.random((7, 1)),
    )

    def f(a, zero, scale):
        return ((a.astype("float32") - zero) * scale) @ real(w, zeros, scales).T

    graph = checked(f, codes(2, 3, 20), codes(2, 3, 1), np.float32(RNG.random((3, 1))))
    assert products(graph) == [("uint8", dtype)]
    assert any(stage.name == "matmul.rows" for stage in graph.definitions) == has_zero


@pytest.mark.parametrize("groups", [1, pytest.param(2, marks=pytest.mark.long), 8])
def test_a_padded_convolution_stays_in_8_bits(groups, compiled):
    w, bias = codes(8, 8 // groups, 3, 3, dtype="int8"), np.float32(RNG.random((8, 1, 1)))

    def f(x):
        y = ts.ops.conv(real(x, 77, 0.1037), real(w, 3, 0.001), padding=1, groups=groups)
        y = real(rounded(np.clip(y + bias, -2, 6), 90, 0.04113), 90, 0.04113)
        y = real(rounded(ts.ops.max_pool(y, 3, stride=1, padding=1), 90, 0.04113), 90, 0.04113)
        return rounded(y + real(x, 77, 0.1037), 100, 0.2171)

    graph = checked(f, x := codes(1, 8, 5, 6))
    assert products(graph) == [("uint8", "int8")]
    assert not [x for x in graph.definitions if x.reduction and x.outputs[0].dtype.is_float]
    assert " / " not in str(graph)
    compiled(f, x, reference=lambda x: evaluated(graph, x), tolerance=0)


W = codes(12, 5, dtype="int8")
LEFT_ALONE = {
    "a scale along the sum": lambda a: real(a, 3, 0.1) @ real(W, 0, np.arange(12)[:, None]),
    "a zero point that is no integer": lambda a: real(a, 3.5, 0.1) @ real(W, 0, 0.1),
    "a zero point outside the type": lambda a: real(a, -3, 0.1) @ real(W, 0, 0.1),
    "padding with another number": lambda a: (
        np.pad(real(a, 3, 0.1), [(1, 1), (0, 0)], constant_values=1) @ real(W, 0, 0.1)
    ),
    "a rounding on the way": lambda a: real(a, 3, 0.1).astype("float16") @ real(W, 0, 0.1),
}


@pytest.mark.parametrize("why", LEFT_ALONE)
def test_other_sums_are_left_alone(why):
    assert "uint8" not in products(checked(LEFT_ALONE[why], codes(4, 12)))[0]


def test_a_subtraction_that_wraps_still_wraps():
    checked(lambda a: (a - np.uint8(100)).astype("float32") @ real(W, 0, 0.1), codes(4, 12))


def test_a_sum_that_int32_cannot_hold_stays_in_floats():
    a = np.full((1, 40_000), 255, "uint8")
    graph = checked(lambda a: real(a, 0, 1) @ real(a, 0, 1).T, a)
    assert products(graph) == [("float32", "float32")]


@pytest.mark.parametrize(("scale", "padding"), [(-0.5, 0), (0.5, 2)])
def test_pools_that_integers_would_get_wrong(scale, padding):
    checked(lambda x: ts.ops.max_pool(real(x, 9, scale), 2, padding=padding), codes(1, 2, 4, 4))


def test_ties_round_as_they_did():
    x = np.arange(256, dtype="uint8")
    found = ts.jit(lambda x: rounded(real(x, 10, 0.25), 7, 0.5))(x)
    assert found.tolist() == (np.rint((x - 10.0) / 2) + 7).tolist()


@pytest.mark.parametrize("taps", [3, pytest.param(7, marks=pytest.mark.long)])
def test_a_short_window_is_filled_with_zeros(taps, compiled):
    w = codes(16, 3, taps, taps, dtype="int8")

    def f(x):
        return ts.ops.conv(real(x, 77, 1), real(w, 0, 1), stride=2, padding=1)

    graph = checked(f, x := codes(1, 3, 9, 11))
    assert f"kw < {taps + 1})" in str(graph)
    compiled(f, x, reference=lambda x: evaluated(graph, x), tolerance=0)


def test_exact_ties_of_a_plain_mean_stay_exact():
    def mean(a, b):
        return np.rint((a.astype("float32") * 3 + b) / 10)

    a, b = np.mgrid[:256, :10].astype("uint8")
    assert np.array_equal(evaluated(graph_of(mean, a, b), a, b), mean(a, b))
